"""The `Model` facade, and the parts of river's private API that the adapters depend on."""

import pickle

import pytest
from river import compose, forest, linear_model, naive_bayes, preprocessing

import streamens
from streamens.members.adapters.river import is_multiclass
from streamens.models.river_model import make_river_model
from tests.streams import generate_evolving_stream, run_row_loop


@pytest.mark.parametrize("model_class", streamens.MODELS.values())
def test_class_is_at_most_three_levels_below_model(model_class):
    ancestors = [base for base in model_class.__mro__[1:] if issubclass(base, streamens.Model)]
    assert len(ancestors) <= 3


def test_schema_property_is_live_and_read_only():
    model = make_river_model({"kind": "river.dummy.PriorClassifier", "seed": 1}, [])
    schema = model.schema
    model.learn_many([{"amount": 1.0}], ["yes"])
    assert (schema.names, schema.classes) == (["amount"], ["yes"])
    with pytest.raises(AttributeError):
        model.schema = schema


def test_learner_without_members_has_empty_inspection_results():
    model = make_river_model({"kind": "river.dummy.PriorClassifier", "seed": 1}, [])
    model.learn_one({"amount": 1.0}, "yes")
    assert (model.members(), model.member_events(), model.feature_importance()) == ([], [], {})
    assert (model.diversity(), model.n_members, model.n_pruned) == (None, 1, 0)


def test_river_model_resumes_after_pickling():
    rows, labels, _ = generate_evolving_stream(200)
    model = make_river_model({"kind": "river.tree.HoeffdingTreeClassifier", "seed": 1}, [])
    run_row_loop(model, rows[:50], labels[:50])
    restored = pickle.loads(pickle.dumps(model))
    expected = run_row_loop(model, rows[50:100], labels[50:100])
    assert run_row_loop(restored, rows[50:100], labels[50:100]) == expected


def test_river_private_multiclass_flag_is_unchanged():
    assert is_multiclass(naive_bayes.GaussianNB())
    assert not is_multiclass(linear_model.LogisticRegression())


def test_river_private_get_params_exposes_nested_seeds():
    pipeline = compose.Pipeline(preprocessing.StandardScaler(), forest.ARFClassifier(seed=7))
    assert pipeline._get_params()["ARFClassifier"]["seed"] == 7
