"""The sparse linear expert and the network, against slow reference implementations."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from scipy import special

import streamens
from streamens.models.network.kernel import AVERAGED, CURRENT


def generate_category_rows(n_rows, n_classes=3):
    rng = np.random.default_rng(0)
    first, second = rng.integers(4, size=(2, n_rows))
    labels = np.where(rng.random(n_rows) < 0.1, 0, (first + second) % n_classes)
    return [{"a": f"a{a}", "b": f"b{b}"} for a, b in zip(first, second, strict=True)], labels


def test_sparse_linear_scores_match_adagrad_on_exact_keys():
    rows, labels = generate_category_rows(300)
    model = streamens.make("sparse-linear", seed=1)
    weights, accumulators = (defaultdict(lambda: np.zeros(3)) for _ in range(2))
    counts = np.zeros(3)
    for row, label in zip(rows, labels.tolist(), strict=True):
        model.learn_one(row, label)
        n_classes, index = len(model.classes), model.classes.index(label)
        keys = ["bias", row["a"], row["b"], (row["a"], row["b"])]
        scores = sum(weights[key] for key in keys)[:n_classes]
        assert model._learner.gate.rows.evidence[0, 1] == pytest.approx(scores, abs=1e-3)
        gradient = (
            special.softmax(scores + np.log(counts + 0.5)[:n_classes]) - np.eye(n_classes)[index]
        )
        counts[index] += 1
        impurity = min(2 * (1 - counts @ counts / (counts.sum() + 1) ** 2), 1)
        for key in keys:
            accumulators[key][:n_classes] += gradient**2
            rate = 0.05 * n_classes / 2 / np.sqrt(accumulators[key][:n_classes] + impurity)
            weights[key][:n_classes] -= rate * gradient


@pytest.mark.parametrize(("paired_features", "is_learned"), [(2, True), (0, False)])
def test_sparse_linear_learns_interaction_only_from_pairs(paired_features, is_learned):
    rows, labels = generate_category_rows(4000, n_classes=2)
    model = streamens.make("sparse-linear", seed=1, paired_features=paired_features)
    accuracy = np.mean(model.predict_learn_many(rows, labels)[2000:] == labels[2000:])
    assert accuracy > 0.9 if is_learned else accuracy < 0.65


@pytest.mark.parametrize("name", ["sparse-linear", "gradient-boosting"])
def test_signal_in_id_with_100_000_values_is_learned(name):
    rng = np.random.default_rng(0)
    ids = np.concatenate([rng.permutation(100_000) for _ in range(2)])
    frame, y = pd.DataFrame({"id": ids.astype(str)}), rng.integers(2, size=100_000)[ids]
    model = streamens.make(name, seed=1)
    assert np.mean(model.predict_learn_many(frame, y)[-30_000:] == y[-30_000:]) > 0.8


def test_network_evidence_matches_dense_forward_pass():
    rows, labels = generate_category_rows(600)
    model = streamens.make(seed=1)
    model.learn_many(rows, labels)
    model.predict_one(rows[0])
    stack = model._learner.stack
    network, window = stack.experts[3].arrays, stack.window.arrays
    scales = np.zeros(len(network.descriptions))
    scales[0] = 1.0
    for code_column in (0, 4):
        scales[network.category_rows[int(window.encoded.values[0, code_column])]] = 1.0
        mean_column = code_column + 1
        normal_score = window.columns.normal_scores[
            mean_column, window.encoded.bins[0, mean_column]
        ]
        scales[network.column_rows[mean_column]] = normal_score
    for version in (CURRENT, AVERAGED):
        hidden = np.maximum(scales @ network.embeddings[version], 0)
        expected = network.output_weights[version] @ hidden + network.biases[version]
        expected = np.maximum(
            expected, expected.max() - stack.gate.arrays.settings.max_evidence_range
        )
        assert stack.gate.rows.evidence[0, 3 + version] == pytest.approx(expected, abs=1e-4)
    # The label depends only on the pair of categories, which takes a trained hidden layer.
    assert stack.gate.arrays.input_errors[3 + CURRENT] < 0.3
