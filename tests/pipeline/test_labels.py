"""Which records are labels, which are duplicates, and what the join stores for them."""

import json

import pytest

from streamens.connector_api.contracts import Messages
from tests.events import as_json_lines, feed_records
from tests.label_cases import LABEL_CASES
from tests.pipeline.joins import create_recording_pipeline, get_learned_pairs, get_nonzero_counts
from tests.processes import write_toml


@pytest.mark.parametrize("batch_size", [1, 10_000])
@pytest.mark.parametrize("case", LABEL_CASES.values(), ids=LABEL_CASES)
def test_messages_are_joined_as_expected(case, batch_size):
    pipeline = create_recording_pipeline(**case.tables)
    outputs = feed_records(pipeline, case.records, range(batch_size, len(case.records), batch_size))
    assert len(outputs.predictions) == case.predicted_count
    assert len(outputs.rejected) == case.rejected_count
    assert get_nonzero_counts(pipeline) == case.counts
    assert get_learned_pairs(pipeline) == case.learned
    assert [name for name, _ in pipeline.model.features] == case.features


@pytest.mark.parametrize("name", LABEL_CASES)
def test_file_is_joined_as_expected(name, streamens, tmp_path):
    case = LABEL_CASES[name]
    (tmp_path / "rows.jsonl").write_text(as_json_lines(case.records))
    config_path = write_toml(tmp_path / "config.toml", case.tables)
    output = streamens(
        "replay", "rows.jsonl", "--json", "--model", "forest", "--config", config_path
    )
    result = json.loads(output.out)
    assert (result["rows"], result["learned"]) == (case.predicted_count, len(case.learned))
    assert case.counts.items() <= result["join"].items()


def create_rows(ids, **fields):
    return [{"id": n, "a": n, "ts": n, "kind": "web"} | fields for n in ids]


@pytest.mark.parametrize("fields", [{"ts": 5}, {"note": "x"}, {"ts": 5, "kind": "web"}, {"a": 1}])
def test_early_and_repeated_labels_with_extra_fields_are_not_rows(fields):
    pipeline = create_recording_pipeline()
    labels = [{"id": n, "label": "x"} | fields for n in range(100, 300)]
    repeated = [label | {"attempt": 2} for label in labels]
    feed_records(pipeline, [*create_rows(range(150)), *labels, *create_rows(range(150, 300))])
    feed_records(pipeline, repeated)
    assert get_nonzero_counts(pipeline) == {"joined": 200, "duplicate_labels": 200}
    assert pipeline.models.predicted_row_count == 300


def test_early_label_is_recognized_after_labelled_history():
    pipeline = create_recording_pipeline()
    label = {"id": 50, "label": "y", "source": "review"}
    feed_records(pipeline, [*create_rows(range(50), label="x"), label, *create_rows([50])])
    assert get_learned_pairs(pipeline)[50:] == [(50, "y")]


@pytest.mark.parametrize(
    "later_rows",
    [
        [{"id": n, "a": n, "label": "x"} for n in range(100, 200)],
        [{"id": n, "p": n, "q": n, "label": "x"} for n in range(100, 200)],
        [{"id": n, "a": n, f"word{n}": 1, "label": "x"} for n in range(100, 200)],
    ],
    ids=["missing", "renamed", "sparse"],
)
def test_labelled_rows_with_other_features_are_rows(later_rows):
    pipeline = create_recording_pipeline()
    feed_records(pipeline, [*create_rows(range(100), label="x"), *later_rows])
    assert pipeline.model.n_learned == 200


def test_unrelated_first_record_does_not_turn_all_rows_into_labels():
    pipeline = create_recording_pipeline()
    feed_records(pipeline, [{"id": "probe", "ping": 1}, *create_rows(range(300), label="x")])
    assert pipeline.model.n_learned == 200


def test_invalid_extra_field_does_not_reject_label():
    pipeline = create_recording_pipeline()
    labels = [{"id": n, "label": "x", "a": "unknown"} for n in (1, 99)]
    outputs = feed_records(pipeline, [*create_rows(range(10)), *labels])
    assert get_learned_pairs(pipeline) == [(1, "x")]
    assert [rejection["position"] for rejection in outputs.rejected] == ["message 11"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"a": 7, "ts": 1, "kind": "app"}, 7),
        ({"label": None, "ts": 9}, 1),
        ({"a": 7, "ts": 1, "kind": "app", "n" * 5000: 1}, 1),
    ],
    ids=["update", "fragment", "unlearnable"],
)
def test_only_complete_row_replaces_pending_row(fields, expected):
    pipeline = create_recording_pipeline()
    records = [*create_rows(range(200)), {"id": 1} | fields, {"id": 1, "label": "x"}]
    feed_records(pipeline, records)
    assert get_learned_pairs(pipeline) == [(expected, "x")]


def test_position_ids_do_not_collide_with_real_ids():
    pipeline = create_recording_pipeline()
    records = [{"id": 1, "a": 1}, {"a": 2}, {"id": 1, "label": "x"}, {"id": 1, "label": "x"}]
    outputs = feed_records(pipeline, [*records, {"id": "#1", "label": "y"}])
    assert [prediction["id"] for prediction in outputs.predictions] == [1, "#1"]
    assert get_learned_pairs(pipeline) == [(1, "x"), (2, "y")]


def test_label_names_row_by_number_if_no_row_has_id():
    pipeline = create_recording_pipeline()
    records = [{"a": 5}, {"id": 0, "label": "x"}, {"id": 3, "label": "y"}, {"a": 6}]
    outputs = feed_records(pipeline, records)
    assert [prediction["id"] for prediction in outputs.predictions] == [0, 3]
    assert get_learned_pairs(pipeline) == [(5, "x"), (6, "y")]


def test_record_without_configured_id_is_rejected_but_can_be_predicted():
    pipeline = create_recording_pipeline(data={"id": "key"})
    (rejection,) = feed_records(pipeline, [{"key": 1, "a": 1, "label": "x"}, {"a": 2}]).rejected
    assert (rejection["reason"], "'key'" in rejection["message"]) == ("bad_id", True)
    (response,) = pipeline.predict_records(Messages([b'{"a": 2}'], ["body"]))
    assert json.loads(response)["prediction"] == "x"


def process_topic_records(pipeline, records):
    payloads = [json.dumps(record).encode() for _, record in records]
    locations = [f"{topic}/0/{offset}" for offset, (topic, _) in enumerate(records)]
    return pipeline.process_input(Messages(payloads, locations, id_from_location=True))


@pytest.mark.parametrize("value", ["fraud", None])
def test_every_record_of_label_topic_is_label(value):
    pipeline = create_recording_pipeline(labels={"topics": "reports", "value": value})
    records = [("reports", {"id": 1, "a": 9}), ("reports", {"id": 2, "a": 9, "label": "honest"})]
    records += [("reports", {"a": 9, "label": "honest"})]
    records += [("rows", {"id": n, "a": n}) for n in (1, 2)]
    output = process_topic_records(pipeline, records)
    reasons = [rejection.error.reason for rejection in output.rejections]
    assert reasons == ["bad_label"] * (value is None) + ["bad_id"]
    assert get_learned_pairs(pipeline) == [(1, value)] * bool(value) + [(2, "honest")]


@pytest.mark.parametrize("split_indices", [[], range(7, 1200, 7)])
def test_stored_predictions_count_in_byte_limit(split_indices):
    pipeline = create_recording_pipeline(labels={"max_waiting_bytes": 100_000})
    records = [{"a": 1, "label": n % 200} for n in range(600)]
    feed_records(pipeline, records + [{"id": n, "a": n} for n in range(600)], split_indices)
    entries = pipeline.join.rows.entries.values()
    stored_bytes = sum(len(e.key) + len(e.payload) + len(e.attachment) for e in entries)
    assert 95_000 < stored_bytes <= 100_000
