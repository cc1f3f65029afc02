"""Rebalancing: the row weights that a learner receives, and the calibration of its output."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import streamens
from streamens.data.batch import Batch
from streamens.data.block import Block
from streamens.data.frames import read_labels, read_table
from streamens.members.pool import Shape
from streamens.models.rebalancing.rebalancer import DEFAULT_HYPERPARAMETERS, Rebalancer


def generate_imbalanced_stream(n_rows):
    rng = np.random.default_rng(0)
    y = (rng.random(n_rows) < 0.02).astype(int)
    return rng.normal(size=(n_rows, 3)) + y[:, None], y


@pytest.mark.parametrize("strength", [0.5, 1.0])
def test_row_weight_follows_inverse_class_frequency(strength):
    rng = np.random.default_rng(0)
    y, w = rng.choice(3, 300, p=[0.9, 0.09, 0.01]), rng.uniform(0.5, 2, 300)
    categorical = np.zeros(0, bool)
    block = Block(
        np.zeros((300, 0)), categorical, y, w.copy(), np.ones(300, bool), np.zeros((300, 3))
    )
    rebalancer, received_blocks = Rebalancer(strength), []
    rebalancer.allocate_arrays(
        Shape(n_members=0, n_features=0, n_classes=3, n_categories=0, n_rows=512)
    )
    rebalancer.wrap_runner(received_blocks.append, block)(block)
    decay, max_ratio = DEFAULT_HYPERPARAMETERS.count_decay, DEFAULT_HYPERPARAMETERS.max_class_ratio
    for row in range(300):
        counts = np.bincount(y[: row + 1], w[: row + 1] * decay ** np.arange(row, -1, -1))
        class_weight = min(counts.max() / counts[y[row]], max_ratio) ** strength
        assert received_blocks[0].w[row] == pytest.approx(w[row] * class_weight)
    assert (block.w == w).all()


@pytest.mark.parametrize("name", ["mixture", "forest", "accuracy-updated"])
def test_probabilities_are_calibrated(name):
    model = streamens.make(name, seed=1, rebalance=0.5)
    X, y = generate_imbalanced_stream(30_000)
    batch = Batch(read_table(X, ()), read_labels(y, len(y)), np.ones(len(y)), np.ones(len(y), bool))
    probabilities = model.process(batch).probabilities[:, model.classes.index(1)]
    assert probabilities.mean() == pytest.approx(y.mean(), rel=0.15)
    assert y[probabilities > 0.05].mean() == pytest.approx(
        probabilities[probabilities > 0.05].mean(), rel=0.25
    )
    assert average_precision_score(y, probabilities) > 4 * y.mean()


def test_strength_out_of_range_raises():
    with pytest.raises(streamens.ConfigError, match="rebalance = 2"):
        streamens.make(rebalance=2)
