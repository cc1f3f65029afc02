"""The online ensembles: resampling, drift handling and river members."""

import numpy as np
import pytest
from river import base, compose, linear_model, naive_bayes, preprocessing, tree

import streamens
from streamens.members import Tree
from streamens.models.vote_hyperparameters import DEFAULT_VOTE_HYPERPARAMETERS
from tests.streams import (
    compute_accuracy,
    generate_evolving_stream,
    generate_separable_rows,
    run_row_loop,
)

ADAPTIVE_MODELS = ["forest", "random-patches", "adwin-bagging", "leveraging-bagging"]


class RecordingClassifier(base.Classifier):
    """Records its inputs. It predicts the sign of feature 0, or the opposite if `is_inverted`."""

    _multiclass = True

    def __init__(self, seed=None):
        self.seed = seed
        self.weights, self.names, self.is_inverted = [], set(), False

    def learn_one(self, x, y, w=1.0):
        self.weights.append(w)
        self.names.update(x)

    def predict_one(self, x):
        return int((x.get(0, 1) > 0) != self.is_inverted)


@pytest.mark.parametrize("name", ADAPTIVE_MODELS)
def test_members_are_replaced_after_abrupt_drift_only(name):
    X, y = generate_separable_rows(9000)
    y[3000:] = 1 - y[3000:]
    model = streamens.make(name, seed=1, member="bayes")
    model.learn_many(X[:3000], y[:3000])
    assert model.n_pruned <= 1
    model.learn_many(X[3000:4000], y[3000:4000])
    n_pruned_after_drift = model.n_pruned
    assert n_pruned_after_drift >= 5
    assert compute_accuracy(model, X[4000:], y[4000:]) > 0.9
    model.learn_many(X[4000:], y[4000:])
    assert model.n_pruned <= n_pruned_after_drift + 1


@pytest.mark.parametrize("name", ADAPTIVE_MODELS)
def test_decreasing_label_noise_replaces_no_member(name):
    model = streamens.make(name, seed=1, subspace=1.0)
    model.learn_many(*generate_separable_rows(3000, noise=0.3))
    n_pruned_before = model.n_pruned
    model.learn_many(*generate_separable_rows(3000, seed=1))
    assert model.n_pruned == n_pruned_before


@pytest.mark.parametrize("name", ADAPTIVE_MODELS)
def test_member_with_rising_error_is_replaced(name):
    X, y = generate_separable_rows(1000)
    model = streamens.make(name, seed=1, n_models=2, member=RecordingClassifier(), subspace=1.0)
    model.learn_many(X[:500], y[:500])
    accurate_member, inverted_member = model._learner.pool.models
    inverted_member.is_inverted = True
    model.learn_many(X[500:], y[500:])
    assert model._learner.pool.models[0] is accurate_member
    assert model._learner.pool.models[1] is not inverted_member
    assert model.n_pruned == 1


@pytest.mark.parametrize(("name", "rate"), [("online-bagging", 1), ("leveraging-bagging", 6)])
def test_members_have_poisson_weights_and_distinct_seeds(name, rate):
    model = streamens.make(name, seed=1, n_models=3, member=RecordingClassifier())
    model.learn_many(*generate_separable_rows(2000), w=0.5)
    members = model._learner.pool.models
    for member in members:
        assert sum(member.weights) / 2000 == pytest.approx(0.5 * rate, rel=0.08)
    assert len({member.seed for member in members}) == 3


def test_random_patches_draws_distinct_feature_subsets():
    model = streamens.make("random-patches", seed=1, member=RecordingClassifier())
    model.learn_many(*generate_separable_rows(50, n_features=20))
    subsets = [frozenset(member.names) for member in model._learner.pool.models]
    assert {len(subset) for subset in subsets} == {12}
    assert len(set(subsets)) == 10


def test_boosting_upweights_misclassified_rows():
    X, y = generate_separable_rows(3000, noise=0.1)
    X[:, 1] = (X[:, 0] > 0) != y

    class SignedWeightRecorder(RecordingClassifier):
        def learn_one(self, x, y, w=1.0):
            self.weights.append(w * (1 if x[1] else -1))

    model = streamens.make("online-boosting", seed=1, n_models=2, member=SignedWeightRecorder())
    model.learn_many(X, y)
    first, second = (np.array(member.weights) for member in model._learner.pool.models)
    assert first[first > 0].sum() / abs(first).sum() == pytest.approx(0.1, abs=0.03)
    assert second[second > 0].sum() / abs(second).sum() == pytest.approx(0.5, abs=0.05)


def test_boosted_stumps_outperform_bagged_stumps():
    X, _ = generate_separable_rows(6000)
    y = X.sum(axis=1) > 0
    scores = {}
    for name in ("online-boosting", "online-bagging"):
        model = streamens.make(name, seed=1, n_models=20, member=Tree(max_depth=1))
        scores[name] = np.mean(model.predict_learn_many(X, y)[3000:] == y[3000:])
    assert scores["online-boosting"] > scores["online-bagging"]


@pytest.mark.parametrize(
    "member",
    [
        tree.HoeffdingTreeClassifier(),
        naive_bayes.GaussianNB(),
        preprocessing.StandardScaler() | linear_model.LogisticRegression(),
        compose.Pipeline(preprocessing.StandardScaler(), linear_model.SoftmaxRegression()),
        {"kind": "river.tree.HoeffdingTreeClassifier", "grace_period": 50},
    ],
    ids=str,
)
def test_river_classifier_works_as_member(member):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=600)
    X, labels = np.eye(3)[y] + rng.normal(0, 0.2, (600, 3)), np.array(["a", "b", "c"])[y]
    model = streamens.make("adwin-bagging", seed=1, n_models=3, member=member)
    assert np.mean(model.predict_learn_many(X, labels)[300:] == labels[300:]) > 0.9


def test_river_members_receive_original_names_and_categories():
    class FeatureRecorder(RecordingClassifier):
        def learn_one(self, x, y, w=1.0):
            self.names.update(x.items())

    model = streamens.make("leveraging-bagging", seed=1, n_models=1, member=FeatureRecorder())
    model.learn_many([{"size": 2.5, "colour": "red", "gone": None}] * 3, [1, 1, 1])
    assert model._learner.pool.models[0].names == {("size", 2.5), ("colour", "red")}


def test_river_members_require_allow_pickle(tmp_path):
    rows, labels, _ = generate_evolving_stream(300)
    member = tree.HoeffdingTreeClassifier()
    model = streamens.make("forest", seed=1, n_models=2, member=member)
    model.learn_many(rows[:200], labels[:200])
    streamens.save(model, tmp_path / "model")
    with pytest.raises(streamens.SnapshotError, match="allow_pickle"):
        streamens.load(tmp_path / "model")
    loaded = streamens.load(tmp_path / "model", allow_pickle=True)
    assert run_row_loop(loaded, rows[200:], labels[200:]) == run_row_loop(
        model, rows[200:], labels[200:]
    )


def test_class_frequencies_are_predicted_when_all_members_abstain():
    class AbstainingClassifier(RecordingClassifier):
        def predict_one(self, x):
            return None

    model = streamens.make("online-bagging", calibrate=False, seed=1, member=AbstainingClassifier())
    model.learn_many([{}] * 4, ["a", "b", "a", "a"])
    assert model.predict_proba_one({}) == {"a": 0.75, "b": 0.25}


def test_majority_rule_gives_vote_fractions():
    X, y = generate_separable_rows(500, noise=0.2)
    model = streamens.make("forest", calibrate=False, seed=1, n_models=4, combine="majority")
    model.learn_many(X, y)
    vote_counts = 4 * model.predict_proba_many(X)
    tolerance = 4 * DEFAULT_VOTE_HYPERPARAMETERS.frequency_weight
    assert np.abs(vote_counts - vote_counts.round()).max() < tolerance


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("forrest", {}, "no model 'forrest'; did you mean 'forest'"),
        ("forest", {"n_model": 3}, "no parameter 'n_model'; did you mean 'n_models'"),
        ("forest", {"n_models": 0}, "n_models = 0 is not allowed"),
        ("forest", {"n_models": "ten"}, "n_models = 'ten' is not allowed"),
        ("forest", {"resample_rate": float("nan")}, "resample_rate = nan is not allowed"),
        ("forest", {"n_jobs": 0}, "n_jobs = 0 is not allowed"),
        ("forest", {"combine": "best"}, "combine = 'best' is not allowed"),
        ("forest", {"member": "shrub"}, "no member 'shrub'"),
        ("forest", {"member": {"kind": "tree", "grace": -1}}, "tree: grace = -1"),
        ("forest", {"member": "os.system"}, "not a river classifier"),
        ("forest", {"member": linear_model.LinearRegression()}, "member must be"),
    ],
)
def test_invalid_name_or_parameter_error_names_value(name, parameters, message):
    with pytest.raises(streamens.ConfigError, match=message):
        streamens.make(name, **parameters)
