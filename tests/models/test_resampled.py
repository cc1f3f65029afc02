"""The `lda` member and the resampled ensembles, against reference and batch implementations."""

import numpy as np
import pytest
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import LogisticRegression

import streamens
from streamens.members import Lda
from streamens.models.chunked import resampled
from tests.streams import (
    compute_accuracy,
    generate_evolving_stream,
    generate_separable_rows,
    serialize_model,
)


def generate_twonorm(n_rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n_rows)
    return rng.normal(size=(n_rows, 20)) + (2 * y[:, None] - 1) * 2 / np.sqrt(20), y


def generate_three_classes(n_rows=300):
    rng = np.random.default_rng(0)
    y = np.arange(n_rows) % 3
    X = (rng.normal(size=(n_rows, 4)) + np.eye(4)[y]) @ rng.normal(size=(4, 4))
    return X.astype(np.float32).astype(float), y


def fit_single_chunk(name, X, y, w=1.0, seed=1, **parameters):
    model = streamens.make(name, seed=seed, chunk_size=len(y), calibrate=False, **parameters)
    model.learn_many(X, y, w)
    return model


def reference_lda(X, y, w, shrinkage, n_correlated):
    means = np.array([np.average(X[y == label], 0, w[y == label]) for label in range(3)])
    residuals, mean_offsets = X - means[y], means[y] - np.average(X, 0, w)
    effective_rows = w.sum() ** 2 / (w**2).sum()
    covariance = (residuals.T * w) @ residuals / w.sum()
    variances = covariance.diagonal() + np.average(mean_offsets**2, 0, w) / effective_rows**2
    correlations = np.tril(covariance / np.sqrt(np.outer(variances, variances)), -1)
    correlations[n_correlated:] = 0
    pairs = correlations[correlations != 0]
    shrinkage = shrinkage or ((1 - pairs**2) ** 2).sum() / effective_rows / (pairs**2).sum()
    shrunk = np.eye(4) + (1 - shrinkage) * (correlations + correlations.T)
    precision = np.linalg.inv(shrunk * np.sqrt(np.outer(variances, variances)))
    distances = [(((X - mean) @ precision) * (X - mean)).sum(axis=1) for mean in means]
    scores = np.exp(-0.5 * np.array(distances).T) * np.bincount(y, w)
    return scores / scores.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("shrinkage", "n_correlated"), [(None, 4), (0.3, 4), (0.01, 2)])
def test_lda_matches_reference(shrinkage, n_correlated):
    X, y = generate_three_classes()
    w, member = np.linspace(1, 3, len(y)), Lda(shrinkage=shrinkage, max_correlated=n_correlated)
    model = fit_single_chunk("bagging", X, y, w, member=member, n_models=1, replace=False, sample=1)
    expected = reference_lda(X, y, w, shrinkage, n_correlated)
    assert model.predict_proba_many(X) == pytest.approx(expected, abs=2e-3)


def test_incremental_lda_matches_reference_at_any_feature_scale():
    X, y = generate_three_classes(3000)
    model = streamens.make("voting", member="lda")
    model.learn_many(X * [1e-6, 1, 1e6, 1] + [0, 1e9, 0, 0], y)
    actual = model.predict_proba_many(X * [1e-6, 1, 1e6, 1] + [0, 1e9, 0, 0])
    assert np.abs(actual - reference_lda(X, y, np.ones(len(y)), None, 4)).mean() < 0.01


@pytest.fixture
def samples(monkeypatch):
    """The row weights of each fitted member's sample, in order."""
    recorded, reweight_rows = [], resampled.reweight_rows
    monkeypatch.setattr(
        resampled, "reweight_rows", lambda rows, w: recorded.append(w) or reweight_rows(rows, w)
    )
    return recorded


@pytest.mark.parametrize(
    ("replace", "n_draws", "out_of_bag_fraction"), [(True, 400, 0.368), (False, 200, 0.5)]
)
def test_bagging_sample_sizes_and_out_of_bag_errors(samples, replace, n_draws, out_of_bag_fraction):
    X, y = generate_separable_rows(400, noise=0.2)
    model = fit_single_chunk("bagging", X, y, n_models=20, replace=replace)
    assert np.sum(samples, axis=1).tolist() == [n_draws] * 20
    assert np.mean(np.equal(samples, 0)) == pytest.approx(out_of_bag_fraction, abs=0.02)
    is_wrong = np.array(model.classes)[model._learner.loop.predicted_classes[:20]] != y
    for member, member_is_wrong, copies in zip(model.members(), is_wrong, samples, strict=True):
        assert not member_is_wrong[copies > 0].any()
        assert member.error == pytest.approx(member_is_wrong[copies == 0].mean())


def test_random_subspace_draws_half_of_features():
    feature_mask = fit_single_chunk(
        "random-subspace", *generate_twonorm(100, 0), n_models=10
    )._learner.pool.feature_mask[:10]
    assert feature_mask.sum(axis=1).tolist() == [10] * 10
    assert len(np.unique(feature_mask, axis=0)) == 10


def test_ivotes_sample_is_half_out_of_bag_errors(samples):
    X, y = generate_twonorm(2000, 0)
    for method, error_fraction in [("ivotes", 0.5), ("rvotes", 0.08)]:
        samples.clear()
        model = fit_single_chunk("pasting", X, y, method=method, n_models=30, bite_size=200)
        is_correct = np.array(model.classes)[model._learner.loop.predicted_classes[:29]] == y
        is_wrong = ((2 * is_correct - 1) * np.equal(samples[:29], 0)).sum(axis=0) < 0
        assert samples[29].sum() == 200
        assert samples[29][is_wrong].sum() / 200 == pytest.approx(error_fraction, abs=0.15)


def test_samme_matches_scikit_learn():
    X, y = generate_three_classes()
    model, reference = (
        fit_single_chunk("adaboost", X, y, n_models=12),
        AdaBoostClassifier(n_estimators=12).fit(X, y),
    )
    assert model._learner.loop.vote_weights[:12] == pytest.approx(reference.estimator_weights_)
    assert compute_accuracy(model, X, reference.predict(X)) == 1


def test_m1_equals_samme_for_two_classes_and_stops_at_weak_member():
    X, y = generate_twonorm(200, 0)
    m1, samme = (fit_single_chunk("adaboost", X, y, algorithm=name) for name in ("m1", "samme"))
    assert m1.members() == samme.members()
    ten_class_labels = np.argsort(X[:, 0]).argsort() // 20
    assert fit_single_chunk("adaboost", X, ten_class_labels, algorithm="m1").n_members == 1
    assert fit_single_chunk("adaboost", X, ten_class_labels).n_members == 50


@pytest.mark.parametrize(
    ("select", "selected_ranks"), [("trim", slice(10)), ("band", slice(5, 15))]
)
def test_selection_ranks_by_out_of_bag_error(select, selected_ranks):
    model = fit_single_chunk(
        "selective-bagging", *generate_twonorm(200, 0), n_models=20, keep=0.5, select=select
    )
    errors = sorted(event.error for event in model.member_events() if event.kind == "added")
    assert sorted(member.error for member in model.members()) == errors[selected_ranks]


def test_nice_selection_keeps_lowest_errors():
    model = fit_single_chunk("selective-bagging", *generate_twonorm(200, 0), select="nice")
    pruned_errors = [event.error for event in model.member_events() if event.kind == "pruned"]
    assert 3 <= model.n_members == 50 - len(pruned_errors)
    assert max(member.error for member in model.members()) <= min(pruned_errors)


def test_selective_bagging_outperforms_bagging_with_outliers():
    gains = []
    for seed in range(8):
        X, y = generate_twonorm(300, seed)
        X[:15] *= -5
        models = [
            fit_single_chunk(name, X, y, member="lda") for name in ("selective-bagging", "bagging")
        ]
        gains.append(
            np.subtract(*(compute_accuracy(model, *generate_twonorm(2000, 99)) for model in models))
        )
    assert np.mean(gains) > 0.01


def test_double_bagging_outperforms_bagging_on_twonorm():
    double_bagging, bagging = (
        fit_single_chunk(name, *generate_twonorm(300, 0)) for name in ("double-bagging", "bagging")
    )
    assert (
        compute_accuracy(double_bagging, *generate_twonorm(3000, 1))
        > compute_accuracy(bagging, *generate_twonorm(3000, 1)) + 0.02
    )


def test_second_stage_splits_on_first_stage_log_odds(samples):
    X, y = generate_three_classes()
    # With this common noise, no single feature separates the classes.
    X = X + 5 * np.random.default_rng(1).normal(size=(len(y), 1))
    model = fit_single_chunk("double-bagging", X, y, n_models=1, replace=False, member="stump")
    is_out_of_bag = samples[0] == 0
    probabilities = reference_lda(X[is_out_of_bag], y[is_out_of_bag], np.ones(150), None, 4)
    root = model._learner.pool.main.nodes[0, 0]
    label = int(root.feature) - 4
    assert label >= 0
    goes_right = (
        np.log(probabilities[:, label] / np.delete(probabilities, label, 1).max(axis=1))
        > root.threshold
    )
    expected = model._learner.pool.main.class_probabilities[0, 1 + goes_right, :3]
    assert model.predict_proba_many(X[is_out_of_bag]) == pytest.approx(expected, abs=2e-3)


def test_bundling_with_third_party_first_stage_resumes_after_load(tmp_path):
    rows, labels, _ = generate_evolving_stream(400)
    first_stages = ["lda", LogisticRegression()]
    model = streamens.make(
        "double-bagging", seed=1, n_models=2, chunk_size=100, helper=first_stages
    )
    model.learn_many(rows[:150], labels[:150])
    assert compute_accuracy(model, rows[150:200], labels[150:200]) > 0.7
    streamens.save(model, tmp_path / "model")
    loaded = streamens.load(tmp_path / "model", allow_pickle=True)
    expected = list(model.predict_learn_many(rows[150:], labels[150:]))
    assert list(loaded.predict_learn_many(rows[150:], labels[150:])) == expected


@pytest.mark.parametrize(
    "name",
    [
        "bagging",
        "random-subspace",
        "random-forest",
        "adaboost",
        "pasting",
        "double-bagging",
    ],
)
def test_member_count_is_bounded_and_accuracy_recovers_after_drift(name):
    X, y = generate_separable_rows(4000, noise=0.1)
    y[1500:] ^= 1
    model = streamens.make(name, seed=1, n_models=10)
    assert np.mean(model.predict_learn_many(X, y)[3000:] == y[3000:]) > 0.8
    assert model.n_members <= 10 < model.n_pruned
    assert serialize_model(model.clone(include_attributes=True)) == serialize_model(model)
