"""Decoding of valid and invalid messages."""

import datetime
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamens
from streamens.codecs.inference import TableProfile
from streamens.codecs.text_values import (
    IgnoredColumnReason,
    canonicalize_value,
    read_text,
)
from streamens.codecs.times import read_time
from streamens.connector_api.contracts import Columns, Messages
from streamens.errors import REJECTION_REASONS, BadRecordError
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.pipeline import Pipeline
from streamens.pipeline.summary import build_summary
from streamens.storage import container
from tests.events import create_pipeline, feed_records, generate_events
from tests.streams import serialize_model


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"{oops", "bad_json"),
        (b"", "bad_json"),
        (b'{"a": "\xff"}', "bad_json"),
        (b'{"colour": "\\ud800", "a": NaN}', "bad_json"),
        (None, "empty_record"),
        (b"{}", "empty_record"),
        (b"null", "not_an_object"),
        (b"[7]", "not_an_object"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "too_deep"),
        (b"[" * 100_000, "too_deep"),
        ([{}] * 100_001, "too_long"),
        ({"a": "many", "label": "new"}, "not_a_number"),
        ({"a": "1,234", "label": "new"}, "ambiguous_number"),
        ({"a": 1, "label": ["up"]}, "bad_label"),
        ({"a": 1, "label": "x" * 2000}, "bad_label"),
        ({"a": 1, "learn_only": True}, "bad_label"),
        ({"a": 1, "id": math.inf}, "bad_id"),
        ({f"f{i}": i for i in range(11_000)}, "too_many_features"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_message_is_rejected_with_location_and_changes_no_state(message, reason):
    rows = generate_events(20)
    reference, pipeline = create_pipeline(), create_pipeline()
    expected = feed_records(reference, rows)
    outputs = feed_records(pipeline, [*rows[:10], message, *rows[10:]])
    (rejection,) = outputs.rejected
    assert rejection["reason"] == reason
    assert rejection["position"].startswith("message 10")
    assert len(json.dumps(rejection)) < 20_000
    assert outputs.predictions == expected.predictions
    assert serialize_model(pipeline.model) == serialize_model(reference.model)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["id", "label", "Class", "a", "t", "w", "learn_only", "$array"]), inner
        )
    ),
)


@given(
    st.lists(
        st.binary(max_size=20) | JSON_VALUES.map(lambda value: json.dumps(value).encode()),
        max_size=8,
    ),
    st.data(),
)
@settings(max_examples=400, derandomize=True, deadline=None)
def test_arbitrary_payloads_give_same_outputs_at_any_batch_size(messages, data):
    tables = data.draw(
        st.sampled_from([{}, {"data": {"time": "t", "weight": "w"}, "labels": {"wait": 5}}])
    )
    batched, unbatched = create_pipeline(**tables), create_pipeline(**tables)
    outputs, unbatched_outputs = (
        feed_records(batched, messages),
        feed_records(unbatched, messages, range(1, len(messages))),
    )
    assert all(
        rejection["reason"] in REJECTION_REASONS and rejection["message"]
        for rejection in outputs.rejected
    )
    assert outputs.predictions == unbatched_outputs.predictions
    assert [rejection["position"] for rejection in outputs.rejected] == [
        rejection["position"] for rejection in unbatched_outputs.rejected
    ]
    json.dumps(build_summary(batched).to_json_object(), allow_nan=False)


def test_arrays_nested_objects_and_quoted_numbers_match_flat_records():
    rows = generate_events(300)
    flat = [
        {"id": row["id"], "at.a": row["a"], "at.v.0": row["b"], "label": row["label"]}
        for row in rows
    ]
    nested = [
        {
            "key": {"n": row["id"]},
            "at": {"a": str(row["a"]), "v": [row["b"]]},
            "y": row["label"],
            "note": "x",
        }
        for row in rows
    ]
    pipeline = create_pipeline(data={"id": "key.n", "label": "y", "features": ["at"]})
    outputs = feed_records(pipeline, [nested[start : start + 50] for start in range(0, 300, 50)])
    assert outputs.predictions == feed_records(create_pipeline(), flat).predictions


def test_equivalent_labels_and_ids_are_normalized():
    pipeline = create_pipeline()
    feed_records(pipeline, [{"a": 1, "label": label} for label in (1, 1.0, "1", " 1.0 ")])
    assert pipeline.model.classes == [1]
    feed_records(
        pipeline, [{"id": "5", "a": 1}, {"id": 5.0, "label": "007"}, {"id": "05", "label": 2}]
    )
    assert pipeline.model.classes == [1, "007"]
    boolean_pipeline = create_pipeline()
    feed_records(
        boolean_pipeline, [{"a": 1, "label": label} for label in ("TRUE", True, "false", False)]
    )
    assert boolean_pipeline.model.classes == ["TRUE", "false"]


def test_pretrained_model_keeps_string_labels_and_numeric_categories():
    model = streamens.make("forest", seed=1)
    model.learn_many([{"zip": "10115"}, {"zip": "E1"}], ["0", "1"])
    feed_records(
        Pipeline(LearningConfig(), model, "test"),
        [{"zip": 10115, "label": 0}, {"zip": "7", "label": 1.0}],
    )
    assert (model.classes, model.features) == (["0", "1"], [("zip", "categorical")])


def test_ambiguous_label_column_is_rejected():
    outputs = feed_records(
        create_pipeline(), [{"id": 1, "class": "economy", "a": 1}, {"id": 1, "label": "late"}]
    )
    assert "set [data] label" in outputs.rejected[0]["message"]


def test_date_and_uuid_columns_are_ignored_with_reason():
    pipeline = create_pipeline()
    extra = {"at": "2024-01-05T10:00:00Z", "trace": "123e4567-e89b-12d3-a456-426614174000"}
    feed_records(pipeline, [row | extra for row in generate_events(10)])
    assert [name for name, _ in pipeline.model.features] == ["a", "b", "colour"]
    assert pipeline.decoder.schema.ignored_columns == {"at": "a date", "trace": "an id"}


def create_file_batch(**columns):
    return Columns(columns, ["rows.csv:2"], TableProfile(list(columns), "label"))


@pytest.mark.parametrize("is_restored", [False, True])
def test_header_matches_earlier_feature_name_in_any_case(is_restored):
    pipeline = create_pipeline()
    pipeline.process_input(create_file_batch(Amount=["1"], label=[None]))
    if is_restored:
        state = container.decode(container.encode(pipeline.get_state(lambda _: "")), "state")
        pipeline = create_pipeline()
        pipeline.restore_state(state, None)
    pipeline.process_input(create_file_batch(AMOUNT=["2"], label=["up"]))
    assert pipeline.model.features == [("Amount", "numeric")]


def test_rejected_record_adds_no_feature_name():
    pipeline = create_pipeline()
    feed_records(pipeline, [{"a": 1, "b": None}, {"c": 1, "d": "text", "label": ["up"]}])
    assert list(pipeline.decoder.schema.feature_names) == ["a"]


def test_predict_records_does_not_change_input_schema():
    pipeline = create_pipeline()
    expected = pipeline.decoder.get_state()
    payload = json.dumps({"new": 1, "at": "2024-01-05", "label": "TRUE"}).encode()
    assert len(list(pipeline.predict_records(Messages([payload], ["body"])))) == 1
    assert pipeline.decoder.get_state() == expected


def test_decision_threshold_selects_positive_class():
    rows = generate_events(1500)
    outputs = feed_records(create_pipeline(decision={"class": "up", "threshold": 0.05}), rows)
    for prediction in outputs.predictions[20:]:
        assert (prediction["prediction"] == "up") == (prediction["probabilities"]["up"] >= 0.05)


def test_weights_are_read_from_configured_column():
    rows = [row | {"w": 0 if row["label"] == "up" else "2.5"} for row in generate_events(50)]
    pipeline = create_pipeline(data={"weight": "w"})
    outputs = feed_records(pipeline, [*rows, rows[0] | {"w": -1}])
    assert pipeline.model.classes == ["down"]
    assert outputs.rejected[0]["reason"] == "bad_weight"


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        (" 12.5 ", None, 12.5),
        ("12,5", None, 12.5),
        ("0,125", None, 0.125),
        ("1,234.5", None, 1234.5),
        ("1.234,5", None, 1234.5),
        ("1\N{NO-BREAK SPACE}234,5", ",", 1234.5),
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234", ",", 1234),
        ("1,5E-3", ",", 0.0015),
        ("\N{MINUS SIGN}3.5", None, -3.5),
        ("(3.5)", None, -3.5),
        ("3.5-", None, -3.5),
        ("$1,200.00", None, 1200),
        ("N/A", None, None),
        ("#DIV/0!", None, None),
        ("1_000", None, "1_000"),
        ("10.0.0.1", None, "10.0.0.1"),
        ("31/01/2024", None, IgnoredColumnReason.DATE),
        ("31.01.2024 10:30", ",", IgnoredColumnReason.DATE),
        ("Jan 31, 2024", None, IgnoredColumnReason.DATE),
        ("Wed, 31 Jan 2024 10:30:00 GMT", None, IgnoredColumnReason.DATE),
    ],
)
def test_read_text_parses_numbers_missing_values_and_dates(text, decimal, expected):
    assert read_text(text, decimal, False) == expected


def test_long_numeric_ids_remain_distinct():
    assert canonicalize_value("12345678901234567891") != canonicalize_value("12345678901234567890")
    assert canonicalize_value(12345678901234567891) == canonicalize_value("12345678901234567891")
    assert canonicalize_value("1.10") != canonicalize_value("1.1")


@pytest.mark.parametrize(
    "value",
    [
        1706659200,
        1706659200000,
        "1706659200",
        "2024-01-31",
        "2024/01/31",
        "31 Jan 2024",
        "2024-01-31T01:00+01:00",
        datetime.date(2024, 1, 31),
    ],
)
def test_read_time_parses_epochs_and_dates(value):
    assert read_time(value, None) == 1706659200


def test_ambiguous_date_requires_time_format():
    with pytest.raises(BadRecordError, match="time_format"):
        read_time("01/02/2024", None)
    assert read_time("31/01/2024", "%d/%m/%Y") == 1706659200
