"""Chunk ensembles against reference implementations of their papers."""

import math

import numpy as np
import pytest

import streamens
from streamens.data.block import Block
from streamens.models.chunked.learnpp import upweight_errors
from streamens.models.chunked.resampling import apply_smote
from streamens.models.event_log import ADDED, allocate_event_log, record_event
from streamens.models.inspection import read_events
from tests.streams import generate_separable_rows


def learn_chunks(model, n_chunks):
    """Learn a drifting stream, and yield each chunk's class indices and the ensemble's errors."""
    X, y = generate_separable_rows(n_chunks * model.chunk_size, noise=0.15)
    y[len(y) // 2 :] ^= 1
    for rows in np.split(np.arange(len(y)), n_chunks):
        is_misclassified = model.predict_learn_many(X[rows], y[rows]) != y[rows]
        yield np.array([model.classes.index(label) for label in y[rows]]), is_misclassified


def test_nse_weights_match_reference():
    model = streamens.make(
        "learnpp-nse", calibrate=False, seed=1, chunk_size=60, prune="none", open_chunk=False
    )
    histories = []
    for y, is_misclassified in learn_chunks(model, 20):
        row_weights = (
            np.where(is_misclassified, 1, is_misclassified.mean()) if histories else np.ones(60)
        )
        histories.append([])
        for member, history in enumerate(histories):
            error = min(
                np.average(model._learner.loop.predicted_classes[member] != y, weights=row_weights),
                0.5,
            )
            history.insert(0, error / (1 - error))
            sigmoid = [1 / (1 + math.exp(-0.5 * (11 - lag))) for lag in range(len(history))]
            weight = -math.log(max(np.average(history, weights=sigmoid), 0.01))
            assert model._learner.loop.members["weight"][member] == pytest.approx(weight)


def test_weighted_majority_weights_match_reference():
    model, weights = streamens.make("weighted-majority", seed=1, prune="none"), np.ones(1)
    for y, _ in learn_chunks(model, 40):
        predicted_classes = model._learner.loop.predicted_classes[: len(weights), -1]
        weights = np.where(predicted_classes == y[-1], weights, weights / 2)
        is_wrong = np.bincount(predicted_classes, weights).argmax() != y[-1]
        weights = np.append(weights / weights.max(), [1.0] * int(is_wrong))
        assert [member.vote_weight for member in model.members()] == pytest.approx(
            weights / sum(weights)
        )
    assert len(weights) > 3


def test_accuracy_updated_weights_match_reference():
    model = streamens.make("accuracy-updated", seed=1, chunk_size=100)
    for count, (y, _) in enumerate(learn_chunks(model, 6), 1):
        baseline_error = sum(prior * (1 - prior) ** 2 for prior in np.bincount(y) / 100)
        probabilities = model._learner.loop.true_class_probabilities[:count]
        errors = [np.mean((1 - row_values) ** 2) for row_values in probabilities]
        weights = 1 / (baseline_error + np.array([*errors, 0.0]))
        actual = [member.vote_weight for member in model.members()]
        assert actual == pytest.approx(weights / weights.sum(), abs=1e-6)


def test_learnpp_gives_misclassified_rows_half_of_distribution():
    is_wrong = np.arange(10) < 2
    assert upweight_errors(np.full(10, 0.1), is_wrong, 0.01)[is_wrong].sum() == pytest.approx(0.5)


def test_smote_interpolates_minority_rows():
    X, y = np.arange(40.0)[:, None] * [1, 2], (np.arange(40) >= 35).astype(int)
    rows = Block(X, np.zeros(2, bool), y, np.ones(40), None, np.empty((40, 2)))
    oversampled = apply_smote(rows, 3.0, 2, 256, np.random.default_rng(0))
    assert oversampled.y[40:].tolist() == [1] * 15
    assert ((oversampled.X[40:, 0] > 35) & (oversampled.X[40:, 0] < 39)).all()
    assert oversampled.X[:, 1] == pytest.approx(2 * oversampled.X[:, 0])


@pytest.mark.parametrize("seed", range(3))
def test_event_log_retains_latest_events_in_step_order(seed):
    event_log, steps = (
        allocate_event_log(8),
        np.random.default_rng(seed).integers(20, size=40).tolist(),
    )
    for created_at_row, step in enumerate(steps):
        record_event(event_log, ADDED, step, created_at_row, 0.0)
    expected = sorted((step, created_at_row) for created_at_row, step in enumerate(steps))[-8:]
    assert [(event.clock, event.born) for event in read_events(event_log, 0)] == expected
