"""The Learn++ family against reference implementations of its papers."""

import itertools
import math

import numpy as np
import pytest
from msgspec.structs import replace

import streamens
from streamens.models.chunked import base, learnpp
from streamens.models.chunked.consult_and_vote import adjust_vote_weights
from streamens.models.pruning import compute_redundancy
from tests.streams import compute_accuracy


def compute_vote_weight(error):
    error = min(error, 0.5)
    return -math.log(max(error / (1 - error), 0.01))


def reference_consult_and_vote(predicted_classes, weights, class_sets):
    """Return the adjusted weights. `class_sets` has the learned classes of each voter."""
    support = {}
    for label in set().union(*class_sets):
        eligible_weight = sum(
            w for w, classes in zip(weights, class_sets, strict=True) if label in classes
        )
        supporting_weight = sum(
            w
            for w, predicted_class in zip(weights, predicted_classes, strict=True)
            if predicted_class == label
        )
        support[label] = supporting_weight / eligible_weight if eligible_weight else 0
    unanimous_classes = [label for label, fraction in support.items() if fraction > 1 - 1e-9]
    for pair in itertools.combinations(unanimous_classes, 2):
        if not any(set(pair) <= classes for classes in class_sets):
            support.update(dict.fromkeys(pair, 0))
    adjusted_weights = [
        weight
        * math.prod(1 - fraction for label, fraction in support.items() if label not in classes)
        for weight, classes in zip(weights, class_sets, strict=True)
    ]
    return adjusted_weights if any(adjusted_weights) else list(weights)


@pytest.fixture
def distributions(monkeypatch):
    """The distributions from which Learn++ has drawn samples, in order."""
    recorded, draw_bootstrap = [], learnpp.draw_bootstrap
    single_attempt = replace(base.DEFAULT_HYPERPARAMETERS, max_fit_attempts=1)
    monkeypatch.setattr(base, "DEFAULT_HYPERPARAMETERS", single_attempt)
    monkeypatch.setattr(
        learnpp,
        "draw_bootstrap",
        lambda distribution, rng: (
            recorded.append(distribution) or draw_bootstrap(distribution, rng)
        ),
    )
    return recorded


def generate_class_chunks(n_features=4):
    rng = np.random.default_rng(0)
    for classes in ([0, 1], [1, 2], [0, 2, 3], [0, 1, 2, 3]):
        y = np.resize(classes, 80)
        yield y[:, None] + rng.normal(0, 0.8, (80, n_features)), y


def assert_boosting_matches_reference(
    model, members, n_new, y, distributions, uses_consult_and_vote=False
):
    """Check the sampling distribution and weight of each of the last `n_new` of `members`."""
    state, distribution = model._learner.loop, np.full(len(y), 1 / len(y))
    for count in range(len(members) - n_new, len(members)):
        earlier, member = members[:count], members[count]
        class_sets = [set(np.flatnonzero(mask)) for mask in state.class_mask[earlier]]
        is_wrong = np.zeros(len(y), bool)
        for row in range(len(y) if count else 0):
            predicted_classes, weights = (
                state.predicted_classes[earlier, row],
                state.members["weight"][earlier],
            )
            weights = weights if weights.any() else np.ones(count)
            weights = (
                reference_consult_and_vote(predicted_classes, weights, class_sets)
                if uses_consult_and_vote
                else weights
            )
            is_wrong[row] = np.bincount(predicted_classes, weights).argmax() != y[row]
        if is_wrong.any():
            distribution = np.where(
                is_wrong,
                distribution,
                distribution * math.exp(-compute_vote_weight(distribution[is_wrong].sum())),
            )
            distribution /= distribution.sum()
        assert distributions.pop(0) == pytest.approx(distribution)
        error = distribution[state.predicted_classes[member] != y].sum()
        assert state.members["weight"][member] == pytest.approx(
            compute_vote_weight(error), abs=1e-9
        )


@pytest.mark.parametrize(("name", "parameters"), [("learnpp", {}), ("learnpp-nc", {"remember": 0})])
def test_learnpp_distributions_and_weights_match_reference(distributions, name, parameters):
    model = streamens.make(name, seed=1, member="cart", chunk_size=80, **parameters)
    for X, y in generate_class_chunks():
        model.learn_many(X, y)
        assert_boosting_matches_reference(
            model,
            model._learner.active_members,
            5,
            y,
            distributions,
            uses_consult_and_vote=name == "learnpp-nc",
        )
    assert model.n_members == 20


@pytest.mark.parametrize("seed", range(3))
def test_consult_and_vote_matches_reference(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        class_mask, predicted_classes = rng.random((4, 5)) < 0.3, rng.integers(5, size=4)
        class_mask[np.arange(4), predicted_classes] = True
        weights = rng.random(4)
        expected = reference_consult_and_vote(
            predicted_classes, weights, [set(np.flatnonzero(mask)) for mask in class_mask]
        )
        adjust_vote_weights(predicted_classes, np.arange(4), class_mask, weights, np.empty(5))
        assert weights == pytest.approx(expected)


def test_nc_replay_buffer_separates_classes_from_different_chunks():
    y = np.concatenate([np.resize(pair, 250) for pair in ([0, 1], [2, 3], [4, 5])])
    X = 4 * np.eye(6)[y] + np.random.default_rng(0).normal(size=(750, 6))
    models = [streamens.make("learnpp-nc", seed=1, remember=count) for count in (30, 0)]
    for model in models:
        model.learn_many(X, y)
    assert compute_accuracy(models[0], X, y) > max(0.95, compute_accuracy(models[1], X, y))


def collect_member_predictions(model, X, y):
    """Learn rows that do not complete a chunk, and return each member's predicted classes."""
    chunk_row = model.n_learned % model.chunk_size
    model.learn_many(X, y)
    return model._learner.loop.predicted_classes[
        model._learner.active_members, chunk_row : chunk_row + len(y)
    ]


@pytest.mark.parametrize("strict", [True, False])
def test_mf_votes_match_reference(strict):
    options = {"chunk_size": 80, "strict": strict, "combine": "weighted-majority"}
    model = streamens.make("learnpp-mf", calibrate=False, seed=1, members_per_chunk=6, **options)
    for X, y in generate_class_chunks(9):
        model.learn_many(X, y)
    feature_mask, weights = (
        model._learner.pool.feature_mask[model._learner.active_members, :9],
        model._learner.loop.vote_weights[:24],
    )
    assert (feature_mask.sum(axis=1) == 3).all()
    assert np.ptp(feature_mask.sum(axis=0)) <= 3
    X = np.where(np.random.default_rng(1).random(X.shape) < 0.5, np.nan, X)[:70]
    actual = model.predict_proba_many(X)
    for row, predicted_classes in enumerate(collect_member_predictions(model, X, y[:70]).T):
        n_missing = (feature_mask & np.isnan(X[row])).sum(axis=1)
        missing_score = n_missing if strict else n_missing == 3
        is_voting = missing_score == missing_score.min()
        voter_weights = weights[is_voting] if weights[is_voting].any() else None
        tally = np.bincount(predicted_classes[is_voting], voter_weights, minlength=4)
        assert actual[row] == pytest.approx(tally / tally.sum(), abs=2e-3)


def test_mf_outperforms_learnpp_on_missing_values():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1500)
    X = 2 * y[:, None] + rng.normal(size=(1500, 12))
    incomplete_rows = np.where(rng.random(X.shape) < 0.5, np.nan, X)[1000:]
    models = [streamens.make(name, seed=1) for name in ("learnpp-mf", "learnpp")]
    for model in models:
        model.learn_many(X[:1000], y[:1000])
    assert (
        compute_accuracy(models[0], incomplete_rows, y[1000:])
        > compute_accuracy(models[1], incomplete_rows, y[1000:])
        > 0.5
    )


def test_fusion_source_weights_match_reference(distributions):
    model = streamens.make("learnpp-fusion", seed=1, chunk_size=80, sources=[[0, 1, 2], [3]])
    for X, y in generate_class_chunks():
        model.learn_many(X, y)
        records, totals, expected = model._learner.loop.members, [], {}
        for source_mask in ([1, 1, 1, 0], [0, 0, 0, 1]):
            members = [
                member
                for member in model._learner.active_members
                if model._learner.pool.feature_mask[member].tolist() == source_mask
            ]
            assert_boosting_matches_reference(model, np.array(members), 5, y, distributions)
            error, weights = records["error"][members].mean(), records["weight"][members] + 1e-9
            totals.append(max(math.log((len(model.classes) - 1) * (1 - error) / error), 0))
            expected |= dict(zip(members, totals[-1] * weights / weights.sum(), strict=True))
        assert [member.vote_weight for member in model.members()] == pytest.approx(
            [expected[member] / sum(totals) for member in model._learner.active_members]
        )


def test_fusion_outperforms_each_source_and_tolerates_missing_sources():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=3000)
    X = 1.5 * y[:, None] + rng.normal(size=(3000, 3))
    rows = [{"eye.a": a, "ear.a": b, "nose.a": c} for a, b, c in X]
    model = streamens.make("learnpp-fusion", seed=1)
    model.learn_many(rows[:2000], y[:2000])
    source_accuracies = [
        compute_accuracy(model, [{name: row[name]} for row in rows[2000:]], y[2000:])
        for name in rows[0]
    ]
    assert (
        compute_accuracy(model, rows[2000:], y[2000:]) - 0.05
        > max(source_accuracies)
        >= min(source_accuracies)
        > 0.7
    )
    with pytest.raises(streamens.ConfigError, match="in two sources"):
        streamens.make("learnpp-fusion", sources=[["a"], ["a", "b"]])


def generate_imbalanced_rows(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    y = (np.arange(n_rows) % 10 == 9).astype(int)
    return 1.2 * y[:, None] + rng.normal(size=(n_rows, 3)), y


@pytest.mark.parametrize("measure", ["fm", "gm", "wrm"])
def test_nie_weights_match_reference(measure):
    model = streamens.make("learnpp-nie", seed=1, chunk_size=100, measure=measure, prune="none")
    histories = []
    for seed in range(8):
        X, y = generate_imbalanced_rows(100, seed)
        model.learn_many(X, y)
        histories.append([])
        for member, history in enumerate(histories):
            predictions = model._learner.loop.predicted_classes[member]
            minority_recall, majority_recall = (
                predictions[y == 1].mean(),
                1 - predictions[y == 0].mean(),
            )
            f1 = 2 * predictions[y == 1].sum() / (predictions.sum() + y.sum())
            score = {
                "fm": f1,
                "gm": math.sqrt(minority_recall * majority_recall),
                "wrm": (minority_recall + majority_recall) / 2,
            }[measure]
            history.insert(0, min(1 - score, 0.5) / max(score, 0.5))
            sigmoid = [1 / (1 + math.exp(-0.5 * (11 - lag))) for lag in range(len(history))]
            weight = -math.log(max(np.average(history, weights=sigmoid), 0.01))
            assert model._learner.loop.members["weight"][member] == pytest.approx(weight, abs=1e-9)


def test_nie_raises_minority_recall_and_skips_single_class_chunks():
    models = [
        streamens.make(name, calibrate=False, seed=1) for name in ("learnpp-nie", "learnpp-nse")
    ]
    X, y = generate_imbalanced_rows(2000)
    nie, nse = (model.predict_learn_many(X, y)[y == 1].astype(int).mean() for model in models)
    assert nie > nse + 0.15
    models[0].learn_many(X[y == 0][:250], y[y == 0][:250])
    assert models[0].n_members == 8


@pytest.mark.parametrize("shape", [(1, 5), (2, 0), (7, 40)])
def test_redundancy_matches_reference(shape):
    predicted_classes = np.random.default_rng(0).integers(-1, 3, shape).astype(np.int16)
    expected = [
        max(
            [
                (member_classes == other).sum() / max(shape[1], 1)
                for other in np.delete(predicted_classes, i, 0)
            ]
            + [0]
        )
        for i, member_classes in enumerate(predicted_classes)
    ]
    assert compute_redundancy(predicted_classes) == pytest.approx(expected)
