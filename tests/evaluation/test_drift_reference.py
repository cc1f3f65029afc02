"""The feature drift detector against a reference implementation, and its stored state."""

import numpy as np
import pytest

from streamens.data.table import Column, Table
from streamens.evaluation.drift.detector import FeatureDriftDetector
from streamens.storage import container
from streamens.storage.migrations.format_1.drift import migrate_drift_detector


def compare_windows(before, after):
    """Return the effect size and direction of the difference between two windows."""
    values = [np.sort(window[~np.isnan(window)]) for window in (before, after)]
    size, direction = 0.0, "down"
    levels = (np.arange(32) + 0.5) / 32
    quantiles = [sample[(levels * len(sample)).astype(int)] for sample in values if len(sample)]
    if min(map(len, values)) >= 200:
        cdf_differences = [
            np.mean(quantiles[0] <= x) - np.mean(quantiles[1] <= x) for x in np.ravel(quantiles)
        ]
        size, direction = (
            max(map(abs, cdf_differences)),
            "up" if max(cdf_differences) > -min(cdf_differences) else "down",
        )
    if len(values[1]) >= 200 and quantiles[-1][0] == quantiles[-1][-1]:
        direction = "stuck"
    missing_rate_change = (np.isnan(after).mean() - np.isnan(before).mean()) * 0.25 / 0.15
    if abs(missing_rate_change) > size:
        return min(
            abs(missing_rate_change), 1.0
        ), "missing" if missing_rate_change > 0 else "present"
    return size, direction


def iter_reference_drift_events(values):
    """Yield the expected (row, effect size, direction) of each drift in one feature."""
    windows = values.reshape(-1, 500)
    reference, drift_window_count, stable_window_count = windows[0], 0, 0
    for index in range(1, len(windows)):
        size, direction = compare_windows(reference, windows[index])
        if drift_window_count < 2:
            drift_window_count = drift_window_count + 1 if size >= 0.25 else 0
            if drift_window_count == 2:
                yield 500 * index + 499, pytest.approx(size), direction
        else:
            is_stable = compare_windows(windows[index - 1], windows[index])[0] < 0.25
            stable_window_count = stable_window_count + 1 if is_stable else 0
            if stable_window_count == 2:
                reference, drift_window_count, stable_window_count = windows[index], 0, 0


def generate_drifting_feature(rng):
    segments = []
    for _ in range(20):
        values = rng.normal(rng.normal(), rng.choice([0, 1, 1, 1]), 1700).round(rng.choice([0, 3]))
        segments.append(np.where(rng.random(1700) < rng.choice([0, 0, 0.3, 0.7]), np.nan, values))
    return np.concatenate(segments)


def test_events_match_reference_implementation_across_batches_and_restores():
    rng = np.random.default_rng(0)
    X = np.column_stack([generate_drifting_feature(rng) for _ in range(6)])
    names, detector = list("abcdef"), FeatureDriftDetector()
    actual = {name: [] for name in names}
    for start in range(0, len(X), 1234):
        for event in detector.update(Table(names, X[start : start + 1234])):
            for entry in event["features"]:
                row = start + event["offset"]
                actual[entry["feature"]].append((row, entry["size"], entry["direction"]))
        ranking, saved = detector.rank_features(6), container.encode(detector.get_state())
        detector = FeatureDriftDetector()
        detector.restore_state(container.decode(saved, "state"))
        assert detector.rank_features(6) == ranking
    assert actual == {
        name: list(iter_reference_drift_events(X[:, column])) for column, name in enumerate(names)
    }
    directions = {direction for drifts in actual.values() for _, _, direction in drifts}
    assert directions == {"up", "down", "stuck", "missing", "present"}


def test_format_1_state_migrates_and_confirms_a_pending_drift():
    """The state is 2 rows into the third window. The second had only "b", and the first "a"."""
    drift_state = {
        "size": 1.0,
        "direction": "mix",
        "missing_rate": 0.0,
        "windows_over": 1,
        "windows_settled": 0,
        "rank_score": 0.0,
        "last_drift_row": None,
        "last_drift_size": None,
        "last_drift_direction": None,
    }
    tracker = {
        "counts": [["b", 2]],
        "seen": ["a", "b"],
        "reference": {"top": [["a", 1.0]], "missing_rate": 0.0},
        "previous": {"top": [["b", 1.0]], "missing_rate": 0.0},
        "had_new": True,
        "distinct_share": 0.002,
    }
    format_1_state = {
        "n_rows": 1002,
        "n_ready": 0,
        "watches": [["color", drift_state]],
        "names": [],
        "window": np.zeros((0, 2)),
        "references": np.zeros((0, 0)),
        "previous": np.zeros((0, 0)),
        "categories": [["color", tracker]],
    }

    def create_table(categories):
        return Table([], np.empty((len(categories), 0)), {"color": Column.from_values(categories)})

    migrated, uninterrupted = FeatureDriftDetector(), FeatureDriftDetector()
    migrated.restore_state(migrate_drift_detector(format_1_state))
    uninterrupted.update(create_table(["a"] * 500 + ["b"] * 502))
    assert container.encode(migrated.get_state()) == container.encode(uninterrupted.get_state())
    (event,) = migrated.update(create_table(["b"] * 498))
    assert (event["event"], event["feature"], event["offset"]) == ("feature_drift", "color", 497)
