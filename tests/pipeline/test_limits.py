"""Junk labels and maps keyed by id in a pipeline: eviction, metrics and memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from streamens.connector_api.contracts import Messages
from streamens.data import classes
from streamens.evaluation.class_registry import EVICTED_LABEL
from streamens.pipeline.decoding import array_limits
from streamens.pipeline.join import result
from tests.data.test_eviction import generate_churning_stream, set_small_limits
from tests.events import as_json_lines, create_pipeline, delay_labels, feed_records, generate_events
from tests.streams import serialize_model


def create_junk_rows(row_count):
    return [{"a": 0.0, "label": f"junk{index}"} for index in range(row_count)]


@pytest.mark.parametrize("delay", [0, 60])
def test_outputs_and_metrics_through_evictions_are_independent_of_batch_size(monkeypatch, delay):
    set_small_limits(monkeypatch)
    monkeypatch.setattr(result, "MAX_FEATURE_CELLS", 200)
    rows, labels = generate_churning_stream(500, seed=3)
    records = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
    if delay:
        records = delay_labels([row | {"id": index} for index, row in enumerate(records)], delay)
    results = []
    for split_indices in ([], range(37, len(records), 37), range(1, len(records))):
        pipeline = create_pipeline()
        outputs = feed_records(pipeline, records, split_indices)
        summary = pipeline.evaluator.get_summary()
        events = [event | {"time": None} for event in outputs.events]
        results.append((outputs.predictions, events, summary.overall, summary.recent))
        results[-1] += (serialize_model(pipeline.model),)
    assert results[0] == results[1] == results[2]

    assert (len(outputs.predictions), outputs.rejected) == (len(rows), [])
    assert len(summary.overall.classes) == classes.MAX_CLASSES + 2
    pairs = [
        (output["prediction"], label)
        for output, label in zip(outputs.predictions, labels, strict=True)
        if output["prediction"] is not None
    ]
    assert summary.overall.correct_count == sum(predicted == label for predicted, label in pairs)
    assert sum(entry.scored_count for entry in summary.overall.classes) == len(pairs)
    up_metrics = next(entry for entry in summary.overall.classes if entry.label == "up")
    assert up_metrics.scored_count == sum(label == "up" for _, label in pairs)
    for output in outputs.predictions[delay + 1 :]:
        assert sum(output["probabilities"].values()) == pytest.approx(1.0, abs=1e-5)


def test_pending_prediction_of_evicted_class_is_not_credited_to_its_successor(monkeypatch):
    monkeypatch.setattr(classes, "MAX_CLASSES", 2)
    pipeline = create_pipeline()
    records = [{"a": 1, "label": "old"}, {"id": "pending", "a": 1}]
    records += [{"a": 1, "label": label} for label in ("second", "third", "new")]
    outputs = feed_records(pipeline, [*records, {"id": "pending", "label": "new"}])
    assert outputs.predictions[1]["prediction"] == "old"
    assert pipeline.evaluator.classes == ["new", "second", "third", EVICTED_LABEL]
    new_metrics = pipeline.evaluator.get_summary().overall.classes[0]
    assert (new_metrics.scored_count, new_metrics.predicted_count) == (2, 0)


@pytest.mark.parametrize("split_indices", [[], [1, 12, 13]])
def test_array_is_limited_by_class_count_at_its_position(monkeypatch, split_indices):
    monkeypatch.setattr(array_limits, "MAX_ARRAY_PROBABILITIES", 1000)
    array = [{"a": 1.0}] * 100
    records = [array, *create_junk_rows(10), array, {"a": 0.0, "label": "more"}, array, {"a": 2.0}]
    outputs = feed_records(create_pipeline(), records, split_indices)
    (rejection,) = outputs.rejected
    assert (rejection["position"], rejection["reason"]) == ("message 13", "too_long")
    assert "100 records times 11 classes" in rejection["message"]
    assert "at most 90 records" in rejection["message"]
    assert len(outputs.predictions) == 212


def test_request_is_limited_by_records_times_features(monkeypatch):
    monkeypatch.setattr(array_limits, "MAX_REQUEST_CELLS", 6000)
    pipeline = create_pipeline()
    feed_records(pipeline, generate_events(20))

    def predict_array(record_count):
        body = json.dumps([{"a": 1}] * record_count).encode()
        return list(pipeline.predict_records(Messages([body], ["body"])))

    assert len(predict_array(2000)) == 2000
    (rejection,) = predict_array(2001)
    assert "2001 records times 3 features" in rejection["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_input_is_processed_or_refused_under_2_gb_memory_limit():
    process = subprocess.run(
        [sys.executable, "-m", "tests.pipeline.memory_limit"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr


def test_replay_continues_after_burst_of_junk_labels(streamens, tmp_path):
    rows = [*generate_events(1000), *create_junk_rows(1010), *generate_events(300, start=5000)]
    (tmp_path / "rows.jsonl").write_text(as_json_lines(rows))
    arguments = "--model", "forest", "--set", "n_models=1", "--json"
    (summary,) = streamens("replay", "rows.jsonl", *arguments).results
    assert (summary["learned"], summary["rejected"]) == (len(rows), 0)
