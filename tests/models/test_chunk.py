"""Chunk ensembles: test vectors, pruning, and member inspection."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import streamens
from streamens.members import Cart
from streamens.models.chunked.consult_and_vote import adjust_vote_weights
from tests.streams import (
    compute_accuracy,
    generate_evolving_stream,
    generate_separable_rows,
    run_row_loop,
    serialize_model,
)


def create_trained_model(name, n_rows=3000, **parameters):
    model = streamens.make(name, seed=1, **parameters)
    model.learn_many(*generate_separable_rows(n_rows, noise=0.1))
    return model


@pytest.mark.parametrize(("averaging", "weight"), [("lag", 0.8340), ("age", 0.5367)])
def test_nse_history_average_matches_test_vector(averaging, weight):
    model = create_trained_model("learnpp-nse", 250, averaging=averaging)
    for odds in (0.1, 0.2, 1.0):
        model._update_weights(model._learner, np.array([odds]))
        model._learner.loop.step[0] += 250
    assert model._learner.loop.members["weight"][0] == pytest.approx(weight, abs=1e-4)


def test_consult_and_vote_zeroes_voters_without_unanimous_class():
    class_mask, weights = np.array([[1, 1, 0]] * 3 + [[1, 1, 1]], bool), np.ones(4)
    adjust_vote_weights(np.array([0, 0, 0, 2]), np.arange(4), class_mask, weights, np.empty(3))
    assert weights.tolist() == [0, 0, 0, 1]


def test_cart_matches_scikit_learn():
    X, y = generate_separable_rows(250, noise=0.2)
    X, w = X.astype(np.float32).astype(float), np.random.default_rng(0).uniform(1, 2, 250)
    member = Cart(max_depth=2, min_leaf_rows=10, smoothing=0)
    model = streamens.make("learnpp-nse", calibrate=False, member=member, open_chunk=False)
    model.learn_many(X, y, w)
    reference = DecisionTreeClassifier(max_depth=2, min_samples_leaf=10).fit(X, y, w)
    expected = reference.predict_proba(X)[:, model.classes]
    assert model.predict_proba_many(X) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("policy", ["age", "error", "weight", "stale", "redundant", lambda _: 0])
def test_prune_policy_enforces_max_models_and_logs_reason(policy):
    model = create_trained_model("learnpp-nse", max_models=3, prune=policy, archive_size=0)
    reason = "custom" if callable(policy) else policy
    assert (model.n_members, model.member_counts()["pruned", reason]) == (3, 9)


def test_prune_none_disables_cap_and_max_bytes_prunes():
    assert create_trained_model("learnpp-nse", chunk_size=50, prune="none").n_members == 60
    assert (
        create_trained_model("learnpp-nse", max_bytes=30_000).member_counts()["pruned", "bytes"] > 0
    )


def test_member_with_unique_class_is_not_pruned():
    X, y = generate_separable_rows(3000)
    y[:50] = 2
    model = streamens.make("learnpp-nse", seed=1, max_models=3, prune="age")
    model.learn_many(X, y)
    assert [member.born for member in model.members()] == [250, 2750, 3000]


def test_recurring_concept_recalls_archived_members():
    X, y = generate_separable_rows(6250)
    y[2000:6000] = 1 - y[2000:6000]
    model = streamens.make("learnpp-nse", seed=1, max_models=4)
    model.learn_many(X, y)
    recalled = [event.born for event in model.member_events(0) if event.kind == "recalled"]
    assert recalled
    assert max(recalled) <= 2000


def test_scikit_learn_members_fit_chunks_and_are_rejected_online():
    model = create_trained_model("learnpp-nse", 600, member=LogisticRegression())
    assert compute_accuracy(model, *generate_separable_rows(300, seed=1)) > 0.9
    with pytest.raises(streamens.ConfigError, match="row by row"):
        streamens.make("forest", member=LogisticRegression())


@pytest.mark.parametrize("name", ["forest", "learnpp-nse", "accuracy-updated"])
def test_member_inspection_is_batch_independent_and_read_only(name):
    row_model, batch_model = (streamens.make(name, seed=1) for _ in range(2))
    run_row_loop(row_model, *generate_evolving_stream(1500))
    batch_model.learn_many(*generate_evolving_stream(1500))
    snapshot_before = serialize_model(row_model)
    assert row_model.member_events(0) == batch_model.member_events(0) != []
    assert sum(member.vote_weight for member in row_model.members()) == pytest.approx(1)
    assert sum(row_model.feature_importance().values()) == pytest.approx(1)
    assert 0 < row_model.diversity() < 1
    assert serialize_model(row_model) == snapshot_before
