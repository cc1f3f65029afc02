"""Voting and stacking, against their members run one at a time."""

import numpy as np
import pytest
from river import naive_bayes
from sklearn.linear_model import LogisticRegression

import streamens
from streamens.members.combining import RULES
from tests.streams import (
    compute_accuracy,
    convert_to_dicts,
    generate_evolving_stream,
    generate_separable_rows,
    run_row_loop,
)

MEMBERS = [{"kind": "linear", "learning_rate": 0.1}, "linear", "lda"]


def collect_probabilities(model, X, y):
    """Return test-then-train probabilities from row 2, when both classes have been learned."""
    predictions = run_row_loop(model, convert_to_dicts(X), y)[2:]
    return np.array([list(prediction.values()) for prediction in predictions])


@pytest.fixture(scope="module")
def stream():
    X, y = generate_separable_rows(300, noise=0.2)
    y[:2] = 0, 1
    member_votes = [
        collect_probabilities(streamens.make("voting", member=member, calibrate=False), X, y)
        for member in MEMBERS
    ]
    return X, y, np.array(member_votes)


@pytest.mark.parametrize("rule", RULES)
def test_combination_rule_matches_individual_member_votes(stream, rule):
    X, y, member_votes = stream
    one_hot_votes, weights = (
        np.eye(2)[member_votes.argmax(axis=2)],
        np.array([1, 1, 3])[:, None, None],
    )
    scores = {
        "sum": (member_votes * weights).sum(axis=0),
        "majority": one_hot_votes.sum(axis=0),
        "weighted-majority": (one_hot_votes * weights).sum(axis=0),
        "product": member_votes.prod(axis=0),
        "min": member_votes.min(axis=0),
        "max": member_votes.max(axis=0),
        "median": np.median(member_votes, axis=0),
        "trimmed-mean": member_votes.mean(axis=0),
    }[rule]
    model = streamens.make(
        "voting", calibrate=False, member=MEMBERS, combine=rule, weights=[1, 1, 3]
    )
    expected = scores / scores.sum(axis=1, keepdims=True)
    assert collect_probabilities(model, X, y)[30:] == pytest.approx(expected[30:], abs=0.01)


def test_weighted_majority_uses_recent_log_odds(stream):
    X, y, member_votes = stream
    model = streamens.make("voting", calibrate=False, member=MEMBERS, combine="weighted-majority")
    model.learn_many(X, y)
    is_wrong = np.insert(member_votes.argmax(axis=2) != y[2:], 0, True, axis=1)
    errors = np.average(is_wrong, axis=1, weights=0.995 ** np.arange(299)[::-1])
    weights = np.log((1 - errors) / errors)
    assert [member.error for member in model.members()] == pytest.approx(errors)
    assert [member.vote_weight for member in model.members()] == pytest.approx(
        weights / weights.sum()
    )


def test_stacking_outperforms_majority_of_weak_members():
    X, _ = generate_separable_rows(4000)
    y = (X[:, 0] * X[:, 1] > 0).astype(int)
    members = ["stump", "stump", "lda", "linear", "tree"]
    models = [
        streamens.make(name, seed=1, member=members, combine="majority")
        for name in ("stacking", "voting")
    ]
    for model in models:
        model.learn_many(X[:3000], y[:3000])
    stacking_accuracy, voting_accuracy = (
        compute_accuracy(model, X[3000:], y[3000:]) for model in models
    )
    assert stacking_accuracy > max(voting_accuracy + 0.1, 0.9)


def test_stacking_is_not_misled_by_overfitting_member():
    X, y = generate_separable_rows(2000, noise=0.25)
    overfitting_member = {"kind": "cart", "min_leaf_rows": 1, "smoothing": 0}
    model = streamens.make("stacking", seed=1, member=[overfitting_member, "lda"])
    model.learn_many(X, y)
    assert compute_accuracy(model, *generate_separable_rows(1000, seed=1)) > 0.85


def test_mixed_member_types_resume_after_load(tmp_path):
    rows, labels, _ = generate_evolving_stream(400)
    members = ["cart", naive_bayes.GaussianNB(), LogisticRegression()]
    rows = [{"a": row["a"], "late": row.get("late")} for row in rows]
    model = streamens.make("stacking", seed=1, member=members, meta=members[2], chunk_size=100)
    model.learn_many(rows[:110], labels[:110])
    streamens.save(model, tmp_path / "model")
    with pytest.raises(streamens.SnapshotError, match="allow_pickle"):
        streamens.load(tmp_path / "model")
    loaded = streamens.load(tmp_path / "model", allow_pickle=True)
    expected = list(model.predict_learn_many(rows[110:], labels[110:]))
    assert list(loaded.predict_learn_many(rows[110:], labels[110:])) == expected
    assert np.mean(np.equal(expected[:100], labels[110:210])) > 0.7


def test_n_models_cycles_through_member_list():
    model = streamens.make("voting", seed=1, member=["tree", "linear"], n_models=5)
    model.learn_many(*generate_separable_rows(500))
    assert len(model.members()) == 5
    assert max(model.feature_importance().items(), key=lambda item: item[1])[0] == 0


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"member": []}, "empty list"), ({"weights": [1]}, "1 weights"), ({"member": ["x"]}, "'x'")],
)
def test_invalid_parameter_error_names_value(parameters, message):
    with pytest.raises(streamens.ConfigError, match=message):
        streamens.make("voting", **parameters)
