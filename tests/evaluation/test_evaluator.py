"""Drift events against injected drifts, and the coverage of the accuracy interval."""

import numpy as np
import pytest
from scipy import stats

from streamens.data.table import Column, Table
from streamens.evaluation.drift.detector import FeatureDriftDetector
from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.evaluation.evaluator import Evaluator
from streamens.evaluation.intervals import History, bootstrap_interval
from streamens.pipeline.summary import build_summary
from tests.evaluation.arrays import create_array_pipeline, feed_arrays
from tests.events import create_pipeline, feed_records, generate_events
from tests.streams import generate_separable_rows


def run_forest(X, y):
    pipeline = create_array_pipeline()
    feed_arrays(pipeline, X, y)
    return pipeline


def get_drift_events(pipeline, event_type):
    events = build_summary(pipeline).evaluation.drift.recent_events
    return [event for event in events if event["event"] == event_type]


def score_predictions(true_labels, is_correct):
    """Return the events that an evaluator raises for predictions of three classes."""
    evaluator = Evaluator()
    evaluator.register_classes([0, 1, 2])
    classes = np.where(is_correct, true_labels, (true_labels + 1) % 3)
    zeros = np.zeros((len(classes), 3), np.float32)
    predictions = EmittedPredictionBatch(
        classes >= 0, classes, classes, classes, zeros, 0 * classes
    )
    events = evaluator.score_predictions(np.arange(len(classes)), true_labels, predictions, classes)
    return [{"event": event.kind, "offset": event.offset, **event.details} for event in events]


def detect_feature_drift(X, categorical_columns=None):
    """Return a detector that has seen the rows, and its events."""
    detector = FeatureDriftDetector()
    columns = {
        name: Column.from_values(list(values))
        for name, values in (categorical_columns or {}).items()
    }
    names = [f"x{index}" for index in range(X.shape[1])]
    return detector, detector.update(Table(names, X, columns))


def test_million_stationary_rows_raise_at_most_one_event():
    pipeline = run_forest(*generate_separable_rows(1_000_000, noise=0.1))
    event_counts = build_summary(pipeline).evaluation.drift.event_counts
    assert sum(event_counts.values()) <= 1, event_counts


@pytest.mark.parametrize("seed", range(5))
def test_abrupt_drift_raises_one_alarm_within_300_rows(seed):
    X, y = generate_separable_rows(10_000, seed, noise=0.1)
    _, noisy_labels = generate_separable_rows(5000, seed + 9, noise=0.1)
    _, clean_labels = generate_separable_rows(5000, seed + 9)
    is_flipped = noisy_labels ^ clean_labels
    y[5000:] = (X[5000:, 1] > 0) ^ is_flipped
    pipeline = run_forest(X, y)
    (event,) = get_drift_events(pipeline, "accuracy_drift")
    assert 5000 <= event["row"] <= 5300
    assert event["direction"] == "down"
    assert event["size"] > 0.15
    assert event["time"] > 0
    assert get_drift_events(pipeline, "class_drift") == []


def test_accuracy_increase_raises_no_alarm():
    rng = np.random.default_rng(0)
    true_labels = rng.integers(3, size=20_000)
    is_correct = rng.random(20_000) < np.repeat([0.5, 0.95], 10_000)
    assert score_predictions(true_labels, is_correct) == []


@pytest.mark.parametrize("base_error_rate", [0.0, 0.1])
def test_short_error_burst_raises_one_alarm(base_error_rate):
    rng = np.random.default_rng(0)
    error_rates = np.repeat([base_error_rate, 0.8, base_error_rate], [5010, 25, 5000])
    true_labels = rng.integers(3, size=len(error_rates))
    (event,) = score_predictions(true_labels, rng.random(len(error_rates)) >= error_rates)
    assert 5010 < event["offset"] < 5035
    assert event["before"] == pytest.approx(1 - base_error_rate, abs=0.02)


def test_recall_drop_of_rare_class_raises_one_class_drift():
    rng = np.random.default_rng(0)
    true_labels = rng.choice(3, 40_000, p=[0.7, 0.29, 0.01])
    has_drifted = (true_labels == 2) & (np.arange(40_000) > 20_000)
    events = score_predictions(true_labels, (rng.random(40_000) < 0.7) & ~has_drifted)
    assert [(event["event"], event["class"]) for event in events] == [("class_drift", 2)]


def test_new_class_event_has_label_and_row():
    X, y = generate_separable_rows(2000)
    y[1500] = 7
    events = get_drift_events(run_forest(X, y), "new_class")
    assert [(event["class"], event["row"]) for event in events] == [(7, 1500)]


@pytest.mark.parametrize(
    ("transform", "direction"),
    [
        (lambda values: values + 1, "up"),
        (lambda values: values - 1, "down"),
        (lambda values: values * 0, "stuck"),
        (lambda values: values * np.nan, "missing"),
        (lambda values: np.where(np.arange(len(values)) % 4, values, np.nan), "missing"),
    ],
)
def test_one_drifting_feature_of_50_is_reported_once_and_ranked_first(transform, direction):
    X = np.random.default_rng(0).normal(size=(20_000, 50))
    X[10_123:, 17] = transform(X[10_123:, 17])
    detector, (event,) = detect_feature_drift(X)
    assert (event["feature"], event["direction"], len(event["features"])) == ("x17", direction, 1)
    assert 10_123 < event["offset"] < 11_700
    assert detector.rank_features(1)[0].feature == "x17"


def test_negligible_shift_raises_no_event_and_degenerate_features_score_zero():
    X = np.random.default_rng(0).normal(size=(300_000, 4))
    X[100_000:, 0] += 0.02
    X[:, 2], X[1:, 3] = 5.0, np.nan
    detector, events = detect_feature_drift(X)
    assert events == []
    lowest_scores = [entry.score for entry in detector.rank_features(4)[2:]]
    assert lowest_scores == [pytest.approx(0, abs=0.01), 0]


def test_monotonically_increasing_feature_raises_one_event():
    _, events = detect_feature_drift(np.arange(50_000.0)[:, None])
    assert len(events) == 1


def test_new_category_and_category_distribution_shift_raise_events():
    rng = np.random.default_rng(0)
    colours = [
        *rng.choice(["red", "blue"], 5000),
        *rng.choice(["red", "blue", "pink"], 5000, p=[0.1, 0.88, 0.02]),
    ]
    shops = [f"shop{number}" for number in rng.zipf(1.3, 10_000)]
    _, events = detect_feature_drift(np.empty((10_000, 0)), {"colour": colours, "shop": shops})
    assert [(event["event"], event["feature"]) for event in events] == [
        ("new_category", "colour"),
        ("feature_drift", "colour"),
    ]
    assert events[0]["categories"] == ["pink"]


def test_prediction_drift_is_detected_without_labels():
    rows = generate_events(6000)
    pipeline = create_pipeline()
    feed_records(pipeline, rows[:3000] + [{"a": 3, "b": row["b"]} for row in rows[3000:]])
    assert len(get_drift_events(pipeline, "prediction_drift")) == 1


def test_effect_size_matches_kolmogorov_smirnov_statistic():
    rng = np.random.default_rng(0)
    reference = np.vstack([rng.normal(size=(5, 500)), rng.poisson(1, (5, 500))])
    current = np.vstack(
        [rng.normal(rng.random((5, 1)), 2, (5, 500)), rng.poisson(2 * rng.random((5, 1)), (5, 500))]
    )
    detector, _ = detect_feature_drift(np.hstack([reference, current]).T)
    sizes = {entry.feature: entry.effect_size for entry in detector.rank_features(10)}
    expected = stats.ks_2samp(reference, current, axis=1, method="asymp").statistic
    assert [sizes[f"x{index}"] for index in range(10)] == pytest.approx(expected, abs=1 / 32)


@pytest.mark.parametrize(("row_count", "run_length"), [(1000, 1), (20_000, 1), (20_000, 30)])
def test_bootstrap_interval_has_nominal_coverage(row_count, run_length):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(600):
        # A row's outcome is redrawn with probability 1 / run_length, and otherwise repeated.
        run_indices = np.cumsum(rng.random(row_count) < 1 / run_length)
        is_correct = (rng.random(row_count + 1) < 0.8)[run_indices]
        history = History(2)
        history.append_rows(np.column_stack([is_correct, is_correct]).astype(int))
        counts, sums = history.get_periods()
        lower, upper = bootstrap_interval(sums[:, 1], counts)
        is_covered.append(lower <= 0.8 <= upper)
    assert 0.92 <= np.mean(is_covered) <= 0.98
