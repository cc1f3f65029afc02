"""Gradient boosting and its binned window, against slow reference implementations."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import ensemble, metrics

import streamens
from streamens.jit.compilation import run_on_pool
from streamens.models.binning.arrays import CATEGORY, FAST_MEAN, MISSING_BIN, SLOW_MEAN
from streamens.models.binning.quantiles import compute_numeric_bins
from streamens.models.boosting import fitting
from streamens.models.boosting.loss import compute_softmax_derivatives
from tests.streams import generate_separable_rows, serialize_model


def generate_mixed_frame(n_rows, n_classes, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)))
    codes = rng.integers(40, size=n_rows)
    y = (1 * (frame[0] > 0) + (codes % 3) * (frame[1] > 0) + (rng.random(n_rows) < 0.1)) % n_classes
    frame.loc[rng.random(n_rows) < 0.2, 1] = np.nan
    return frame.assign(code=codes.astype(str)), y.to_numpy()


def fit_model(n_rows, n_classes, **parameters):
    model = streamens.make("gradient-boosting", seed=1, **parameters)
    model.learn_many(*generate_mixed_frame(n_rows, n_classes))
    return model, model._learner.window.arrays, model._learner.experts[1].arrays


def find_reference_leaf(trees, tree, bins):
    node = 1
    while node < trees.masks.shape[1]:
        node = 2 * node + (int(trees.masks[tree, node]) >> int(bins[trees.columns[tree, node]]) & 1)
    return node - trees.masks.shape[1]


@pytest.mark.parametrize("n_classes", [2, 4])
def test_window_scores_equal_sum_of_current_trees(n_classes):
    model, window, trees = fit_model(3000, n_classes, n_models=20, window=512)
    assert model.n_members == 20 < model.n_pruned
    for slot in np.flatnonzero(window.rows.weights)[::7]:
        bins = window.rows.bins[:, slot]
        leaves = [find_reference_leaf(trees, tree, bins) for tree in range(20)]
        expected = trees.leaf_scores[range(20), leaves].sum(axis=0)
        assert trees.scores[:, slot] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_derivatives_match_softmax(n_classes):
    _, window, trees = fit_model(1000, n_classes)
    offsets, n_slots = -np.arange(n_classes, dtype=np.float32), window.totals["n_slots"][0]
    run_on_pool(compute_softmax_derivatives, trees, window, offsets)
    probabilities = special.softmax(trees.scores[:n_classes, :n_slots] + offsets[:, None], axis=0)
    labels, weights = window.rows.labels[:n_slots], window.rows.weights[:n_slots]
    gradients = ((labels == np.arange(n_classes)[:, None]) - probabilities) * weights
    hessians = probabilities * (1 - probabilities) * weights
    assert trees.scratch.gradients[1:n_classes, :n_slots] == pytest.approx(gradients[1:], abs=1e-3)
    assert trees.scratch.hessians[1:n_classes, :n_slots] == pytest.approx(hessians[1:], abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_every_numeric_split_has_best_gain_of_its_rows(seed):
    _, window, trees = fit_model(600, 2, max_depth=3)
    n_slots, rng = window.totals["n_slots"][0], np.random.default_rng(seed)
    # With this fraction the sample holds every row, at weight 1.
    trees = trees._replace(settings=trees.settings._replace(max_sample_fraction=1e6, min_gain=0.0))
    gradients, hessians = trees.scratch.gradients[1], trees.scratch.hessians[1]
    gradients[:], hessians[:] = rng.choice([-0.5, 0.5], len(gradients)), 0.25
    columns = np.flatnonzero(window.columns.descriptions["role"] != CATEGORY)
    run_on_pool(fitting.fit_splits, trees, window, 0, columns, 2, seed)

    def compute_score(rows):
        return gradients[rows].sum() ** 2 / (hessians[rows].sum() + trees.settings.l2_penalty)

    rows_by_node = {1: np.arange(n_slots)}
    for node in range(1, 8):
        rows, best_gain = rows_by_node[node], 0.0
        for bins in window.rows.bins[columns][:, rows].astype(int):
            for keys in (bins, np.where(bins == MISSING_BIN, -1, bins)):
                for threshold in np.unique(keys):
                    left, right = rows[keys <= threshold], rows[keys > threshold]
                    if min(len(left), len(right)) * 0.25 > trees.settings.min_child_hessian:
                        gain = compute_score(left) + compute_score(right) - compute_score(rows)
                        best_gain = max(best_gain, gain)
        turns = trees.masks[0, node] >> window.rows.bins[trees.columns[0, node], rows] & 1
        left, right = rows_by_node[2 * node], rows_by_node[2 * node + 1] = (
            rows[turns == 0],
            rows[turns == 1],
        )
        assert compute_score(left) + compute_score(right) - compute_score(rows) >= best_gain - 1e-3


@pytest.mark.parametrize("seed", range(20))
def test_bins_separate_few_distinct_values_and_balance_many(seed):
    rng = np.random.default_rng(seed)
    values = np.sort(rng.lognormal(size=3000).round(seed % 5).astype(np.float32))
    bins = compute_numeric_bins(values, 0.0)
    indices = np.searchsorted(bins.edges, values)
    n_bins, n_distinct = indices.max() + 1, len(np.unique(values))
    assert n_bins <= MISSING_BIN
    assert np.searchsorted(bins.edges, bins.examples[:n_bins]).tolist() == list(range(n_bins))
    if n_distinct <= MISSING_BIN:
        assert n_bins == n_distinct
    else:
        assert np.bincount(indices).max() <= 0.03 * 3000 + 2 * np.unique_counts(values).counts.max()


def test_category_statistics_are_those_of_prediction_time():
    frame, y = generate_mixed_frame(400, 2)
    y = y ^ y[0]  # Class indices equal the labels.
    model, delay = streamens.make("gradient-boosting", seed=1), 50
    model.predict_learn_many(frame, y, delay=delay)
    window = model._learner.window.arrays
    residuals = y - y.cumsum() / np.arange(1, 401)
    for role, memory_rows in ((SLOW_MEAN, 100_000), (FAST_MEAN, 1000)):
        stored = window.rows.values[:, window.columns.descriptions["role"] == role][:, 0]
        for row in range(100, 400, 13):
            n_learned = row - delay
            earlier = np.flatnonzero(frame["code"][:n_learned] == frame["code"][row])
            decays = np.exp((earlier - n_learned) / memory_rows)
            expected = decays @ residuals[earlier] / (decays.sum() + 10)
            assert stored[row] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_log_loss_is_close_to_batch_boosting(n_classes):
    model, _, _ = fit_model(12_000, n_classes)
    (X, y), (test_X, test_y) = (generate_mixed_frame(12_000, n_classes, seed) for seed in (0, 1))
    as_matrix = lambda frame: frame.astype(float).to_numpy()  # noqa: E731
    reference = ensemble.HistGradientBoostingClassifier(max_iter=50, categorical_features=[3])
    expected = metrics.log_loss(
        test_y, reference.fit(as_matrix(X), y).predict_proba(as_matrix(test_X))
    )
    probabilities = model.predict_proba_many(test_X)[sorted(model.classes)]
    assert metrics.log_loss(test_y, probabilities) < 1.05 * expected
    assert min(model.feature_importance(), key=model.feature_importance().get) == 2


def test_bins_follow_a_shift_in_scale():
    X, y = generate_separable_rows(12_000)
    X[6000:] = 500 + X[6000:] / 100
    predictions = streamens.make("gradient-boosting", seed=1, window=2048).predict_learn_many(X, y)
    assert np.mean(predictions[-2000:] == y[-2000:]) > 0.95


def test_rare_class_rows_outlive_the_window_without_biasing_probabilities():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30_000, 2)), rng.random(30_000) < 0.01
    model = streamens.make("gradient-boosting", seed=1, window=2048)
    model.learn_many(X, y)
    rows = model._learner.window.arrays.rows
    assert np.count_nonzero(rows.labels[rows.weights > 0] == model.classes.index(True)) > 100
    assert model.predict_proba_many(X)[:, model.classes.index(True)].mean() == pytest.approx(
        0.01, rel=0.3
    )


def test_window_shrinks_when_rows_widen_independently_of_batches():
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(rng.normal(size=(300, 1500)))
    narrow = pd.DataFrame(rng.normal(size=(5000, 2)))
    serialized = []
    for batch_rows in (300, 70):
        model = streamens.make("gradient-boosting", seed=1)
        model.learn_many(narrow, narrow[0] > 0)
        for start in range(0, 300, batch_rows):
            model.learn_many(
                wide[start : start + batch_rows], wide[0][start : start + batch_rows] > 0
            )
            model = model.clone(include_attributes=True)
        serialized.append(serialize_model(model))
    assert serialized[0] == serialized[1]
    assert model.n_bytes < 24 << 20
    assert np.mean(model.predict_many(wide) == (wide[0] > 0)) > 0.95
