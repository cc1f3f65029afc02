"""The drifting Learn++ models' use of the open chunk."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

import streamens
from streamens.errors import IncompatibleSnapshotError
from streamens.members import Neighbors
from streamens.models.chunked.open_chunk import layer
from streamens.models.combiner import allocate_combiner, predict_probabilities, update_weights
from streamens.models.persistence import get_model_state
from streamens.storage import container
from tests.streams import (
    generate_evolving_stream,
    generate_separable_rows,
    run_row_loop,
    serialize_model,
)

MAX_CLASS_WEIGHTS = {"learnpp-nse": 1.0, "learnpp-cds": 4.0, "learnpp-nie": math.inf}


def compute_neighbor_votes(codes, labels, weights, query, n_neighbors, n_classes):
    """Return the votes by distance and by rank. The rows are categorical, and newest first."""
    distances = (codes != query).sum(axis=1)
    nearest = distances.argsort(kind="stable")[:n_neighbors]
    by_distance = ((distances.min() + 1e-6) / (distances[nearest] + 1e-6)) ** 6
    by_rank = 1 / (np.arange(len(nearest)) + 4)
    votes = [
        np.bincount(labels[nearest], factors * weights[nearest], n_classes)
        for factors in (by_distance, by_rank)
    ]
    return [vote / vote.sum() for vote in votes]


@pytest.mark.parametrize(("name", "max_class_weight"), MAX_CLASS_WEIGHTS.items())
def test_probabilities_match_reference(name, max_class_weight, monkeypatch):
    # Without learned relevances, the distance between categorical rows is the Hamming distance.
    neighbors = Neighbors(n_neighbors=5, window=64, relevance_rate=0.0)
    hyperparameters = replace(
        layer.DEFAULT_HYPERPARAMETERS, neighbors=neighbors, short_horizons=(16,), count_decay=0.99
    )
    monkeypatch.setattr(layer, "DEFAULT_HYPERPARAMETERS", hyperparameters)
    rng = np.random.default_rng(0)
    codes, weights = rng.integers(3, size=(300, 5)), rng.choice([0.5, 1.0, 3.0], 300)
    # An unknown category is missing for prediction, so the first rows introduce all of them.
    codes[:3] = np.arange(3)[:, None]
    labels = np.where(rng.random(300) < 0.2, 0, codes[:, 0] > 0)
    labels[0], labels[1], labels[100::15] = 0, 1, 2
    stream = [dict(enumerate(map(str, row))) for row in codes], labels.tolist(), weights.tolist()
    actual, ensemble_votes = (
        run_row_loop(
            streamens.make(name, calibrate=False, seed=1, chunk_size=40, open_chunk=open_chunk),
            *stream,
        )
        for open_chunk in (True, False)
    )

    combiner, counts = allocate_combiner(3, hyperparameters.combiner), np.zeros(3)
    for row, label in enumerate(labels):
        counts = 0.99 * counts + (np.arange(3) == label)
        weights[row] *= min(counts.max() / counts[label], max_class_weight)
        if row == 0:
            continue
        # A row is predicted over the earlier classes, and learned over those and its own.
        n_classes = labels[: row + 1].max() + 1
        votes = [[ensemble_votes[row].get(index, 0.0) for index in range(n_classes)]]
        for horizon in (16, 64):
            recent = np.arange(row)[::-1][:horizon]
            votes += compute_neighbor_votes(
                codes[recent], labels[recent], weights[recent], codes[row], 5, n_classes
            )
        combiner.scratch.evidence[:n_classes] = 4 * np.sqrt(votes).T
        expected = np.empty(len(actual[row]))
        predict_probabilities(combiner, expected, True)
        assert row < 3 or list(actual[row].values()) == pytest.approx(expected, abs=1e-5), row
        predict_probabilities(combiner, np.empty(n_classes), False)
        update_weights(combiner, n_classes, label, weights[row])


@pytest.mark.parametrize("name", MAX_CLASS_WEIGHTS)
def test_concept_is_learned_before_its_chunk_is_full(name):
    X, y = generate_separable_rows(1240)
    X[1000:, 1] += 10
    y[1000:] = 2 + y[1000:]
    with_open_chunk, published = (
        streamens.make(name, calibrate=False, seed=1, **parameters).predict_learn_many(X, y)[1100:]
        == y[1100:]
        for parameters in ({}, {"open_chunk": False})
    )
    assert with_open_chunk.mean() > 0.8
    assert not published.any()


def test_members_still_decide_where_neighbors_are_inaccurate():
    X, y = generate_separable_rows(4000, n_features=60, noise=0.1)
    with_open_chunk, published = (
        np.mean(streamens.LearnPPNSE(seed=1, open_chunk=open_chunk).predict_learn_many(X, y) == y)
        for open_chunk in (True, False)
    )
    assert with_open_chunk > published - 0.01


@pytest.mark.parametrize("name", MAX_CLASS_WEIGHTS)
def test_members_do_not_depend_on_open_chunk(name):
    models = [streamens.make(name, seed=1, open_chunk=open_chunk) for open_chunk in (True, False)]
    for model in models:
        model.learn_many(*generate_evolving_stream(1500))
    assert models[0].members() == models[1].members() != []


@pytest.mark.parametrize(
    "member", ["tree", "river.naive_bayes.GaussianNB", "sklearn.naive_bayes.GaussianNB"]
)
def test_batches_and_reload_match_row_loop_with_any_member(member, tmp_path):
    X, y = generate_separable_rows(200, noise=0.1)
    rows = [dict(enumerate(row)) for row in X.tolist()]
    row_model, batch_model = (
        streamens.make("learnpp-nse", seed=1, chunk_size=50, member=member) for _ in range(2)
    )
    run_row_loop(row_model, rows, y.tolist())
    batch_model.learn_many(X[:70], y[:70])
    streamens.save(batch_model, tmp_path / "model")
    batch_model = streamens.load(tmp_path / "model", allow_pickle=True)
    batch_model.learn_many(X[70:], y[70:])
    assert (row_model.predict_proba_many(X) == batch_model.predict_proba_many(X)).all()


def test_window_shrinks_with_new_features_independently_of_batches():
    X, y = generate_separable_rows(1200, n_features=300)
    rows = [dict(enumerate(row[: 4 if index < 1100 else 300])) for index, row in enumerate(X)]
    whole, split = (streamens.make("learnpp-nse", seed=1) for _ in range(2))
    whole.learn_many(rows, y)
    for start in range(0, 1200, 70):
        split.learn_many(rows[start : start + 70], y[start : start + 70])
    assert serialize_model(whole) == serialize_model(split)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"short_horizons": [16, 32]}, "initial_weights has 5 entries; expected 7"),
        ({"short_horizons": [5000]}, "ascending order"),
    ],
)
def test_invalid_stored_hyperparameters_are_incompatible(changes, message, tmp_path):
    state = get_model_state(streamens.make("learnpp-nse"))
    state["state"]["layers"]["open_chunk"]["hyperparameters"] |= changes
    (tmp_path / "model").write_bytes(container.encode({"model": state}))
    with pytest.raises(IncompatibleSnapshotError, match=message):
        streamens.load(tmp_path / "model")
