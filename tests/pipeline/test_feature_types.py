"""Recovery of feature types, and `[data] classes`."""

import itertools

import numpy as np
import pydantic
import pytest

import streamens as library
from streamens.data.table import Table
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.decoding import feature_types
from streamens.pipeline.decoding.feature_types import MAX_BALANCE, FeatureTypes
from streamens.pipeline.pipeline import Pipeline
from tests.events import as_csv, create_pipeline, delay_labels, feed_records, generate_events


def create_country_rows(countries):
    return [
        {"id": index, "country": country, "label": "b" if country == "FR" else "a"}
        for index, country in enumerate(countries)
    ]


@pytest.mark.parametrize("has_late_labels", [False, True])
def test_one_number_before_text_rejects_nothing(has_late_labels):
    rows, pipeline = create_country_rows([0, *["DE", "FR"] * 20]), create_pipeline()
    outputs = feed_records(pipeline, delay_labels(rows, 3) if has_late_labels else rows)
    assert (outputs.rejected, pipeline.model.n_learned) == ([], 41)
    assert ("country", "categorical") in pipeline.model.features
    assert [output["prediction"] for output in outputs.predictions[-2:]] == ["a", "b"]


def test_text_after_two_numbers_does_not_replace_pending_row():
    records = [{"id": 0, "x": 1, "label": "a"}, {"id": 1, "x": 2}, {"id": 1, "x": "oops"}]
    pipeline = create_pipeline()
    (rejection,) = feed_records(pipeline, [*records, {"id": 1, "label": "b"}]).rejected
    assert (rejection["position"], rejection["reason"]) == ("message 2", "not_a_number")
    assert (pipeline.model.n_learned, pipeline.model.features) == (2, [("x", "numeric")])


@pytest.mark.parametrize("split_indices", [[], range(1, 700, 7)])
def test_established_numeric_feature_that_turns_to_text_recovers(split_indices):
    rows, pipeline = create_country_rows([*range(300), *["DE", "FR"] * 200]), create_pipeline()
    outputs = feed_records(pipeline, rows, split_indices)
    assert [rejection["position"] for rejection in outputs.rejected] == [
        f"message {index}" for index in range(300, 300 + MAX_BALANCE - 1)
    ]
    assert [output["prediction"] for output in outputs.predictions[-2:]] == ["a", "b"]


def test_stray_words_in_numeric_feature_are_all_rejected():
    countries = ["oops" if index % 5 == 4 else index for index in range(1500)]
    pipeline = create_pipeline()
    assert len(feed_records(pipeline, create_country_rows(countries)).rejected) == 300
    assert pipeline.model.features == [("country", "numeric")]


@pytest.mark.parametrize(("categorical", "rejected_count"), [([], 2), (["country"], 0)])
def test_categorical_setting_overrides_type_of_trained_model(categorical, rejected_count):
    model = library.make("forest", seed=1)
    model.learn_many([{"country": index} for index in range(50)], ["a"] * 50)
    config = LearningConfig.model_validate({"data": {"categorical": categorical}})
    outputs = feed_records(Pipeline(config, model, "test"), create_country_rows(["DE", "FR"]))
    assert len(outputs.rejected) == rejected_count


@pytest.mark.parametrize("seed", range(5))
def test_balances_are_bounded_and_independent_of_batch_size(monkeypatch, seed):
    monkeypatch.setattr(feature_types, "MAX_FEATURES", 6)
    monkeypatch.setattr(feature_types, "MAX_BALANCE", 5)
    monkeypatch.setattr(feature_types, "DECAY_INTERVAL_RECORDS", 15)
    rng = np.random.default_rng(seed)
    rows = [
        {
            f"f{index // 40 + rng.integers(8)}": "text" if rng.random() < 0.2 else 1.0
            for _ in range(rng.integers(4))
        }
        for index in range(400)
    ]
    results = []
    for batch_size in (1, 7, 400):
        types, rejected_rows = FeatureTypes(), []
        for index, batch_rows in enumerate(itertools.batched(rows, batch_size, strict=False)):
            table, restored = Table.from_dicts(batch_rows), FeatureTypes()
            restored.restore_state(types.get_state())
            (types := restored).validate_table(table, {"f3"}, ())
            rejected_rows += sorted(index * batch_size + row for row in table.row_errors)
            assert len(types.balances) <= 6
        results.append((rejected_rows, types.balances))
    assert results[0][0]
    assert results[0] == results[1] == results[2]


def test_undeclared_label_is_rejected_and_other_representations_are_accepted():
    labels = [1, "1", "TRUE", "junk", False, 1.0]
    pipeline = create_pipeline(data={"classes": ["1", True]})
    outputs = feed_records(pipeline, [{"a": 1, "label": label} for label in labels])
    assert [(rejection["position"], rejection["reason"]) for rejection in outputs.rejected] == [
        ("message 3", "bad_label"),
        ("message 4", "bad_label"),
    ]
    assert "'junk' is not in [data] classes" in outputs.rejected[0]["message"]
    assert pipeline.model.classes == [1, "TRUE"]


def test_default_label_must_be_declared():
    with pytest.raises(pydantic.ValidationError, match=r"default = 'ok' is not in \[data\]"):
        create_pipeline(data={"classes": ["a", "b"]}, labels={"wait": 1, "default": "ok"})


def test_replay_takes_classes_as_comma_separated_list(streamens, tmp_path):
    rows = generate_events(300)
    rows[100]["label"] = "sideways"
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    arguments = "--model", "forest", "--set", "data.classes=up,down", "--json"
    (result,) = streamens("replay", "rows.csv", *arguments).results
    assert result["rejected"] == 1
    assert {entry["class"] for entry in result["classes"]} == {"up", "down"}
