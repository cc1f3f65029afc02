"""The mixture and its softmax combiner."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import streamens
from streamens.evaluation.ensemble import describe_ensemble
from streamens.models.combiner import (
    CombinerHyperparameters,
    allocate_combiner,
    predict_probabilities,
    update_weights,
)
from tests.streams import generate_separable_rows, serialize_model


def compute_softmax(scores):
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def run_combiner(evidence, labels, weights):
    n_classes, n_inputs = evidence.shape[1:]
    combiner = allocate_combiner(
        n_classes, CombinerHyperparameters((0.0,) * n_inputs, 1.0, 0.0, 0.0)
    )
    predictions = np.empty(evidence.shape[:2])
    for row, label in enumerate(labels):
        combiner.scratch.evidence[:] = evidence[row]
        predict_probabilities(combiner, predictions[row], True)
        update_weights(combiner, n_classes, label, weights[row])
    return combiner, predictions


def generate_softmax_rows(true_weights, n_rows, n_classes=3):
    rng = np.random.default_rng(0)
    evidence = rng.normal(size=(n_rows, n_classes, len(true_weights)))
    return evidence, [
        rng.choice(n_classes, p=probabilities)
        for probabilities in compute_softmax(evidence @ true_weights)
    ]


def test_combiner_takes_newton_steps_with_accumulated_curvature():
    evidence, labels = generate_softmax_rows([1.0, -0.5, 0.0, 2.0], 200)
    combiner, predictions = run_combiner(evidence, labels, np.ones(200))
    weights, curvature = np.zeros(4), np.eye(4)
    for row, label in enumerate(labels):
        probabilities = compute_softmax(evidence[row] @ weights)
        assert predictions[row] == pytest.approx(probabilities)
        true_probability = probabilities[label]
        gradient = evidence[row, label] - probabilities @ evidence[row]
        curvature += (
            np.outer(gradient, gradient)
            * max(true_probability, combiner.settings.min_curvature)
            / (1 - true_probability)
        )
        weights += np.linalg.solve(curvature, gradient)


def test_combiner_recovers_true_weights_at_any_row_weight_scale():
    evidence, labels = generate_softmax_rows([1.0, -0.5, 0.0], 2000)
    small_unit, large_unit = (
        run_combiner(evidence, labels, np.full(2000, unit))[0] for unit in (1e-9, 1e9)
    )
    assert small_unit.weights == pytest.approx([1.0, -0.5, 0.0], abs=0.1)
    assert large_unit.weights == pytest.approx(small_unit.weights)


@pytest.mark.parametrize("concept", ["plane", "squares", "noisy rule"])
def test_accuracy_matches_best_single_member_type(concept):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 6))
    y = {
        "plane": X.sum(axis=1) > 0,
        "squares": (np.floor(X[:, 0]) + np.floor(X[:, 1])) % 2 == 0,
        "noisy rule": (X[:, 0] > 0.5) ^ (rng.random(6000) < 0.2),
    }[concept]
    baselines = [streamens.make("forest", seed=1, member=member) for member in ("tree", "linear")]
    best_accuracy = max(np.mean(baseline.predict_learn_many(X, y) == y) for baseline in baselines)
    assert np.mean(streamens.make(seed=1).predict_learn_many(X, y) == y) > best_accuracy - 0.01


def test_confidence_matches_label_noise():
    model = streamens.make("mixture", seed=1)
    model.learn_many(*generate_separable_rows(6000, noise=0.2))
    confidence = model.predict_proba_many(generate_separable_rows(1000, seed=1)[0]).max(axis=1)
    assert np.median(confidence) == pytest.approx(0.8, abs=0.03)


def test_ensemble_summary_reports_replaced_members():
    X, y = generate_separable_rows(4000)
    model = streamens.make("mixture", seed=1, n_models=4)
    model.learn_many(X, np.concatenate([y[:2000], 1 - y[2000:]]))
    members, summary = model.members(), describe_ensemble(model)
    assert len(members) == model.n_members == summary.added_count - model.n_pruned == 17
    assert sum(member.vote_weight for member in members) == pytest.approx(1)
    assert any(2000 < member.born < 2200 for member in members)
    assert summary.pruned_by_reason["drift"] == model.n_pruned > 0
    assert 0 < summary.diversity < 0.5
    assert summary.feature_importance[0].feature == "0"


def generate_stationary_rows(n_rows):
    """Return rows whose log-odds are linear, so that short memories only add noise."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 6))
    return X, rng.random(n_rows) < 1 / (1 + np.exp(-2 * X.sum(axis=1)))


def test_adaptive_experts_are_suspended_on_stationary_stream_and_resume_on_drift():
    X, y = generate_stationary_rows(22_000)
    model = streamens.make(seed=1)
    model.predict_learn_many(X[:20_000], y[:20_000], delay=50)
    assert sum(member.vote_weight for member in model.members()[:-3]) == 0
    predictions = model.predict_learn_many(X[20_000:], ~y[20_000:], delay=50)
    assert sum(member.vote_weight for member in model.members()[:-3]) > 0.3
    assert np.mean(predictions[-500:] != y[-500:]) > 0.8


def test_suspension_is_independent_of_batches_and_restarts():
    X, y = generate_stationary_rows(22_000)
    y[20_000:] ^= True
    whole, resumed = streamens.make(seed=1), streamens.make(seed=1)
    whole.learn_many(X, y)
    for start in range(0, len(y), 3333):
        resumed.learn_many(X[start : start + 3333], y[start : start + 3333])
        resumed = resumed.clone(include_attributes=True)
    assert serialize_model(resumed) == serialize_model(whole)


def test_id_columns_without_signal_do_not_hurt():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(30_000, 4)))
    y = rng.random(30_000) < np.where((frame[0] > 1.3) & (frame[1] > 1), 0.6, 0.003)
    ids = {
        name: rng.integers(count, size=30_000).astype(str)
        for name, count in [("a", 300), ("b", 8000)]
    }
    scores = []
    for X in (frame, frame.assign(**ids)):
        model = streamens.make(seed=1)
        model.predict_learn_many(X[:20_000], y[:20_000], delay=500)
        probabilities = model.predict_proba_many(X[20_000:])[True]
        scores.append(metrics.log_loss(y[20_000:], probabilities))
    assert scores[1] < 1.05 * scores[0]
