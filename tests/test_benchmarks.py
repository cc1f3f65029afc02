"""The benchmarks' imports, metrics, label delay and peer cache, on tiny inputs."""

import importlib
import pkgutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks import detectors, real
from benchmarks.peers import late_labels
from benchmarks.predictions import Predictions
from benchmarks.suite.resource_usage import MONITOR_ENTRY_POINT

ROOT = Path(__file__).parents[1]


def create_stream(labels, delay, first_scored_row):
    features = pd.DataFrame({"x": np.arange(len(labels), dtype=float)})
    return late_labels.DelayedStream(
        features, pd.Series(list(labels), dtype="category"), delay, first_scored_row
    )


def test_every_module_imports():
    for path in (ROOT / "benchmarks").rglob("*.py"):
        if path.stem != "quix_forest":  # It needs the `peers` extra.
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))


def test_internals_used_by_benchmarks_exist():
    assert callable(pkgutil.resolve_name(MONITOR_ENTRY_POINT))
    errors = detectors.generate_errors(0, [0.1, 0.6], [2000, 300])
    assert 2000 <= detectors.find_streamens_alarms(errors)[0] < 2100


def test_metrics_match_expected_values():
    probabilities = pd.DataFrame({"a": [1.0, 0.75, 0.25, 0.0], "b": [0.0, 0.25, 0.75, 0.0]})
    predictions = Predictions(probabilities, pd.Series(["b", "a", "a", "a"]))
    assert predictions.compute_accuracy_percent() == 25
    assert predictions.compute_log_loss(1e-6) == pytest.approx(
        -np.log([1e-6, 0.75, 0.25, 1e-6]).mean()
    )
    assert predictions.compute_calibration_error() == pytest.approx((1 + 2 * 0.25) / 4)


def test_class_frequencies_use_only_labels_that_have_arrived():
    frequencies = late_labels.compute_class_frequencies(create_stream("abbbbb", 2, 2))
    assert frequencies == pytest.approx(np.array([[0, 0], [1, 0], [1 / 2, 1 / 2], [1 / 3, 2 / 3]]))


def test_retraining_loop_uses_only_labels_that_have_arrived():
    calls = []

    def fit_and_predict(training_row_count, y, test_rows):
        calls.append((training_row_count, y.tolist(), test_rows))
        return [0.25, 0.75]

    run = late_labels.run_retraining_loop(create_stream("acacacab", 1, 2), 3, fit_and_predict)
    assert calls == [(3, [0, 1, 0], slice(4, 6)), (5, [0, 1, 0, 1, 0], slice(6, 8))]
    assert run.probabilities.tolist() == [[1, 0, 0], [0.5, 0, 0.5], *[[0.25, 0, 0.75]] * 4]


def test_peer_cache_is_reused_until_the_stream_changes(tmp_path, monkeypatch, capsys):
    arguments = [tmp_path, "--models", "--peers", "constant", "--cache", tmp_path / "cache.json"]
    monkeypatch.setattr(sys, "argv", ["real", *map(str, arguments)])

    def run_benchmark(row_pair_count):
        rows = "2020-01-01T00:00:00,a\n2020-01-02T05:00:00,b\n" * row_pair_count
        (tmp_path / "stream.csv").write_text(f"time,label\n{rows}")
        real.main()
        return capsys.readouterr()

    first, repeated, changed = map(run_benchmark, (6000, 6000, 6001))
    assert "| stream | 0.693" in first.out
    assert repeated.out == first.out
    assert ["cached" in output.err for output in (first, repeated, changed)] == [False, True, False]
