"""The nearest-neighbour member, against a reference search that sorts all distances."""

import numpy as np
import pytest

import streamens
from streamens.members import Neighbors
from streamens.members.neighbors.kernel import DISTANCE_EPSILON, MAX_FEATURE_DISTANCE, RANK_OFFSET
from tests.streams import compute_accuracy, generate_separable_rows


def train_mixture(X, y, w=1.0, **parameters):
    """Train a mixture, whose neighbour window stores every row without resampling."""
    model = streamens.make("mixture", seed=1, n_models=1, **parameters)
    model.learn_many(X, y, w)
    return model


@pytest.mark.parametrize("weighting", ["rank", "distance"])
@pytest.mark.parametrize("n_rows", [5, 70, 333])
def test_vote_matches_reference_nearest_neighbor_search(weighting, n_rows):
    rng = np.random.default_rng(n_rows)
    X = rng.normal(size=(n_rows + 20, 3)) * [1e-3, 1, 1e3] + [0, 1.7e9, 0]
    y, w = np.arange(n_rows) % 3, rng.uniform(0.5, 2, n_rows)
    model = train_mixture(X[:n_rows], y, w, window=100)
    pool = model._learner.adaptive.pools.neighbors
    pool = pool._replace(settings=pool.settings._replace(by_distance=weighting == "distance"))
    relevances = np.exp(pool.axes["log_relevance"][0])
    window_rows, block, vote = (
        np.arange(n_rows)[-100:],
        model._estimator.get_row_buffer().block,
        np.empty(3, np.float32),
    )
    for query in X[n_rows:]:
        feature_distances = np.minimum(
            np.abs(X[window_rows] - query) / pool.axes["unit"][0], MAX_FEATURE_DISTANCE
        )
        distances = feature_distances @ relevances / relevances.mean() + DISTANCE_EPSILON
        order = np.argsort(distances)[: pool.settings.n_neighbors]
        vote_weights = distances[order] ** -6
        if weighting == "rank":
            vote_weights = 1 / (np.arange(len(order)) + RANK_OFFSET)
        counts = np.bincount(
            y[window_rows[order]], vote_weights * w[window_rows[order]], minlength=3
        )
        block.X[0] = query
        assert pool.predict_row(0, block, 0, vote)
        assert vote == pytest.approx(counts / counts.sum(), abs=1e-4)


def create_neighbors_model(**parameters):
    member = Neighbors(**parameters)
    return streamens.make(
        "online-bagging", seed=1, n_models=1, resample_rate=20, member=member, calibrate=False
    )


def test_relevance_learning_improves_accuracy_with_noise_features():
    X, y = generate_separable_rows(3000, n_features=20)
    adaptive_model, fixed_model = create_neighbors_model(), create_neighbors_model(relevance_rate=0)
    for model in (adaptive_model, fixed_model):
        model.learn_many(X[:2000], y[:2000])
    assert (
        compute_accuracy(adaptive_model, X[2000:], y[2000:])
        > compute_accuracy(fixed_model, X[2000:], y[2000:]) + 0.1
    )
    assert adaptive_model.feature_importance()[0] > 0.5


def test_rows_outside_window_do_not_affect_predictions():
    X, y = generate_separable_rows(1200, n_features=1)
    model = create_neighbors_model(window=200)
    model.learn_many(X, np.concatenate([y[:1000], 1 - y[1000:]]))
    assert compute_accuracy(model, X, 1 - y) > 0.95


def test_shrinking_window_keeps_newest_rows():
    model = create_neighbors_model(max_bytes=1024, n_neighbors=1)
    model.learn_many(np.arange(300.0)[:, None], np.arange(300) % 7)
    model.learn_one({0: 300.0, 1: 0.0, 2: 0.0, 3: 0.0}, 300 % 7)
    assert model._learner.pool.points.nbytes == 1024
    window_rows = np.arange(301 - 64, 301)
    assert list(model.predict_many(window_rows[:, None] + 0.1)) == list(window_rows % 7)
    assert model.predict_one({0: window_rows[0] - 1.0}) == window_rows[0] % 7
