"""The exported Prometheus series: their names, values and cardinality."""

import re
from pathlib import Path

import numpy as np
from prometheus_client import generate_latest

import streamens
from streamens.pipeline.summary import build_summary
from streamens.service.prometheus import ServiceMetrics
from streamens.service.status import Status
from tests.evaluation.arrays import create_array_pipeline, feed_arrays
from tests.events import create_pipeline, delay_labels, feed_records, generate_events, remove_label


def test_series_count_is_bounded_as_members_classes_and_features_change():
    rng, status = np.random.default_rng(0), Status()
    registry, series_counts = ServiceMetrics(status).registry, []
    model = streamens.make("learnpp-nse", seed=1, chunk_size=10, max_models=5)
    pipeline = create_array_pipeline(model)
    for scale in (1, 2, 3):
        feed_arrays(pipeline, rng.random((4000, 30 * scale)), rng.integers(60 * scale, size=4000))
        status.publish_shard("all", build_summary(pipeline), None)
        series_counts.append(len(generate_latest(registry).splitlines()))
    assert model.n_pruned > 1000
    assert max(series_counts) - min(series_counts) <= 5


def test_last_label_timestamp_advances_only_on_true_labels(monkeypatch):
    pipeline = create_pipeline(data={"time": "time"}, labels={"wait": 10, "default": "down"})
    rows = [remove_label(row) | {"time": 1.7e9 + row["id"]} for row in generate_events(100)]
    status, timestamps = Status(), []
    for commit_time, records in enumerate([[], rows[:90], [{"id": 89, "label": "up"}], rows[90:]]):
        feed_records(pipeline, records)
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda: commit_time)
            status.publish_shard("all", build_summary(pipeline), None)
        timestamps.append(status.shards["all"].last_label_timestamp)
    assert pipeline.join.counts["defaulted"] > 50
    assert timestamps == [0, 0, 2, 2]


def test_exported_metrics_match_documentation_and_summary():
    pipeline, status = create_pipeline(), Status(lags={"all": 7})
    # The last 20 labels are withheld, so that the counters differ from each other.
    feed_records(pipeline, delay_labels(generate_events(1500), 20)[:-20])
    summary = build_summary(pipeline)
    status.publish_shard("all", summary, None)
    registry = ServiceMetrics(status).registry

    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    table = re.findall(r"^\|.*?\|(.*)", page.partition("## Metrics")[2], re.MULTILINE)
    exported_names = re.findall(r"# TYPE streamens_(\w+)", generate_latest(registry).decode())
    assert {name for name in exported_names if not name.endswith("_created")} == set(
        re.findall(r"`(\w+)`", "".join(table))
    )

    def get_value(name, **labels):
        return registry.get_sample_value(f"streamens_{name}", {"shard": "all"} | labels)

    assert [get_value(name) for name in ("rows_total", "learned_rows_total")] == [1500, 1480]
    assert [get_value(name) for name in ("waiting_rows", "lag_messages")] == [20, 7]
    assert get_value("rejected_records_total", reason="bad_json") == 0
    assert get_value("accuracy_ratio", window="overall") == summary.evaluation.overall.accuracy
    assert get_value("accuracy_ratio", window="recent") == summary.evaluation.recent.accuracy
