"""Member selection by each pruning policy, and the saving of custom policies."""

import numpy as np
import pytest

import streamens
from streamens.models import pruning
from streamens.models.inspection import MemberStatistics
from tests.streams import compute_accuracy, generate_separable_rows, serialize_model


def select_youngest(members):
    return min(range(len(members)), key=lambda index: members[index].age)


def generate_label_flips(n_rows=6000):
    X, y = generate_separable_rows(n_rows, noise=0.05)
    return X, y ^ (np.arange(n_rows) // 2000 % 2)


def get_prune_events(model):
    return [event for event in model.member_events() if event.kind == "pruned"]


def reference_redundancy(statistics):
    predicted_classes = statistics.predicted_classes
    return [
        max((member_classes == other).mean() for other in np.delete(predicted_classes, i, 0))
        for i, member_classes in enumerate(predicted_classes)
    ]


REFERENCE_SCORES = {
    "age": lambda statistics: -statistics.created_at_rows,
    "error": lambda statistics: statistics.errors,
    "weight": lambda statistics: -statistics.weights,
    # No member is idle, so errors break the tie.
    "stale": lambda statistics: statistics.errors,
    "redundant": reference_redundancy,
    select_youngest: lambda statistics: statistics.created_at_rows,
}


@pytest.mark.parametrize("policy", REFERENCE_SCORES)
def test_drift_replaces_member_selected_by_policy(policy, monkeypatch):
    selections, select_members = [], pruning.select_members_to_prune

    def record_selection(policy, statistics, count):
        indices, scores = (
            select_members(policy, statistics, count),
            REFERENCE_SCORES[policy](statistics),
        )
        assert scores[indices[0]] == max(scores)
        selections.extend(
            (statistics.learned_row_count, statistics.created_at_rows[index]) for index in indices
        )
        return indices

    monkeypatch.setattr(pruning, "select_members_to_prune", record_selection)
    model = streamens.make("random-patches", seed=1, member="bayes", subspace=1.0, prune=policy)
    model.learn_many(*generate_label_flips())
    assert (
        sorted(selections)
        == sorted((event.clock, event.born) for event in get_prune_events(model))
        != []
    )


@pytest.mark.parametrize("policy", pruning.POLICY_SCORES)
def test_bulk_selection_equals_sequential_selection(policy):
    rng = np.random.default_rng(0)
    for _ in range(100):
        created_at_rows, errors, weights, idle_rows = rng.integers(4, size=(4, 9))
        statistics = MemberStatistics(
            9,
            created_at_rows,
            errors,
            weights,
            idle_rows,
            rng.integers(2, size=(9, 6), dtype=np.int16),
        )
        class_mask, is_new = rng.random((9, 3)) < rng.random(), rng.random(9) < 0.2
        remaining, expected = list(range(9)), []
        for _ in range(rng.integers(1, 8)):
            scores = dict(
                zip(
                    remaining,
                    REFERENCE_SCORES[policy](statistics.select_members(remaining)),
                    strict=True,
                )
            )
            scores = idle_rows if policy == "stale" else scores
            is_unique_class = class_mask[remaining].sum(axis=0) == 1
            expected.append(
                min(
                    remaining,
                    key=lambda member: (
                        is_new[member],
                        class_mask[member, is_unique_class].any(),
                        -scores[member],
                        -errors[member],
                    ),
                )
            )
            remaining.remove(expected[-1])
        assert (
            pruning.select_members_to_prune(policy, statistics, len(expected), class_mask, is_new)
            == expected
        )


@pytest.mark.parametrize("name", ["adwin-bagging", "forest"])
@pytest.mark.parametrize("policy", ["drift", "none", "age", "redundant"])
def test_replacement_recovers_from_drift_and_is_batch_independent(name, policy):
    X, y = generate_label_flips(3500)
    single_batch_model, multi_batch_model = (
        streamens.make(name, seed=1, member="bayes", prune=policy, calibrate=False)
        for _ in range(2)
    )
    single_batch_model.learn_many(X, y)
    for rows in np.array_split(np.arange(len(y)), 37):
        multi_batch_model.learn_many(X[rows], y[rows])
    assert serialize_model(single_batch_model) == serialize_model(multi_batch_model)
    assert (
        (compute_accuracy(single_batch_model, X[2000:], y[2000:]) > 0.8)
        == bool(get_prune_events(single_batch_model))
        == (policy != "none")
    )


@pytest.mark.parametrize(
    ("name", "parameters"), [("adwin-bagging", {}), ("learnpp", {"max_models": 8})]
)
def test_callable_policy_is_saved_by_pickle(name, parameters, tmp_path):
    X, y = generate_label_flips()
    model = streamens.make(name, seed=1, prune=select_youngest, **parameters)
    model.learn_many(X[:2100], y[:2100])
    streamens.save(model, tmp_path / "model")
    with pytest.raises(streamens.SnapshotError, match="allow_pickle"):
        streamens.load(tmp_path / "model")
    loaded, n_pruned = streamens.load(tmp_path / "model", allow_pickle=True), model.n_pruned
    model.learn_many(X[2100:], y[2100:])
    loaded.learn_many(X[2100:], y[2100:])
    assert loaded.prune is select_youngest
    assert loaded.n_pruned > n_pruned
    assert serialize_model(loaded) == serialize_model(model)


def test_unpicklable_policy_raises_and_writes_no_file(tmp_path):
    with pytest.raises(streamens.SnapshotError, match="does not pickle"):
        streamens.save(streamens.make("learnpp", prune=lambda _: 0), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "parameters"), [("adwin-bagging", {}), ("learnpp", {"max_models": 8})]
)
def test_invalid_policy_result_or_name_raises(name, parameters):
    with pytest.raises(streamens.ConfigError, match="must return the index"):
        streamens.make(name, seed=1, prune=lambda _: 99, **parameters).learn_many(
            *generate_label_flips()
        )
    with pytest.raises(streamens.ConfigError, match="did you mean 'age'"):
        streamens.make(name, prune="aged")
