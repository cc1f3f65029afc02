"""Learning pending rows early, when `labels.default` is set."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

from streamens.pipeline.join.early_learning import compute_default_weights
from streamens.pipeline.join.report_delays import ReportDelays
from streamens.storage import container
from tests.events import create_pipeline, feed_records
from tests.pipeline.joins import create_recording_pipeline, get_learned_pairs, save_and_restore
from tests.pipeline.segments import InMemorySegments

TIMEOUT = 3000


def create_tables(**labels):
    return {"data": {"time": "t"}, "labels": {"wait": TIMEOUT, "default": "honest"} | labels}


def generate_records(row_count, classes=("fraud",), start=0):
    """Return the records in time order, and each row's true label. One row in five is reported."""
    rng, records, true_labels = random.Random(start), [], []
    for number in range(start, start + row_count):
        label = rng.choice(classes) if rng.random() < 0.2 else "honest"
        true_labels.append(label)
        records.append({"id": number, "t": number, "a": rng.gauss(2 * (label != "honest"), 1)})
        report_time = number + rng.triangular(0, TIMEOUT, 0)
        if label != "honest" and report_time < start + row_count:
            records.append({"id": number, "t": report_time, "label": label})
    return sorted(records, key=lambda record: record["t"]), true_labels


def compute_rate_ratio(predictions, true_labels, label="fraud"):
    """Return the mean emitted probability of `label` over its frequency."""
    total = sum(prediction["probabilities"].get(label, 0) for prediction in predictions)
    return total / true_labels.count(label)


@pytest.mark.parametrize("classes", [("fraud",), ("fraud", "abuse")])
def test_probabilities_are_calibrated_before_and_after_first_timeout(classes):
    records, true_labels = generate_records(4 * TIMEOUT, classes)
    predictions = feed_records(create_pipeline(**create_tables()), records).predictions
    assert all(prediction["prediction"] for prediction in predictions[TIMEOUT // 3 :])
    for label in classes:
        for rows, tolerance in (slice(TIMEOUT // 2, TIMEOUT), 0.3), (slice(TIMEOUT, None), 0.1):
            ratio = compute_rate_ratio(predictions[rows], true_labels[rows], label)
            assert ratio == pytest.approx(1, abs=tolerance)


def test_predictions_are_scored_at_the_same_time_as_without_early_learning():
    records, _ = generate_records(2 * TIMEOUT)
    histories = []
    for learn_early in True, False:
        pipeline = create_recording_pipeline(**create_tables(learn_early=learn_early))
        scored = []

        def record_scores(row_numbers, labels, *rest, pipeline=pipeline, scored=scored):
            scored += zip(row_numbers, [pipeline.evaluator.classes[i] for i in labels], strict=True)
            return []

        pipeline.evaluator.score_predictions = record_scores
        feed_records(pipeline, records)
        assert bool(pipeline.join.counts.pop("provisional_labels")) == learn_early
        histories.append((scored, pipeline.join.counts, pipeline.models.learned_row_count))
    assert len(histories[0][0]) == TIMEOUT - 2
    assert histories[0] == histories[1]


@pytest.mark.parametrize("limits", [{}, {"max_waiting": 900}])
def test_results_are_independent_of_batch_splits_and_restarts(limits):
    rng, tables = random.Random(1), create_tables(**limits)
    records, _ = generate_records(5000, ("fraud", "abuse"))
    # Repeated records, replaced rows, and corrected and retracted reports.
    for record in rng.sample(records, 500):
        change = {"a": 0.5} if "a" in record else {"label": rng.choice(["honest", "abuse"])}
        records.append(record | change | {"t": min(record["t"] + rng.uniform(0, 900), 5000)})
    records.sort(key=lambda record: record["t"])
    reference, restarted = create_pipeline(**tables), create_pipeline(**tables)
    expected, actual, segments = feed_records(reference, records), [], InMemorySegments()
    split_indices = sorted(rng.sample(range(1, len(records)), 25))
    for start, stop in itertools.pairwise([0, *split_indices, len(records)]):
        actual += feed_records(restarted, records[start:stop]).predictions
        restarted = save_and_restore(restarted, segments, **tables)
    assert actual == expected.predictions
    assert restarted.join.counts == reference.join.counts
    assert container.encode(restarted.model.get_state()) == container.encode(
        reference.model.get_state()
    )
    stores = restarted.join.stores
    assert stores.scheduled_rows.entries
    assert stores.provisional_labels.entries
    assert {*stores.scheduled_rows.entries, *stores.provisional_labels.entries} <= {
        *stores.rows.entries
    }


@pytest.mark.parametrize("later_settings", [{}, {"learn_early": False}, {"wait": TIMEOUT + 1}])
def test_each_final_label_is_learned_once(later_settings):
    records, true_labels = generate_records(3 * TIMEOUT)
    records = [record | {"a": record["id"]} if "a" in record else record for record in records]
    pipeline = create_recording_pipeline(**create_tables())
    feed_records(pipeline, records[:3000])
    pipeline = save_and_restore(pipeline, InMemorySegments(), **create_tables(**later_settings))
    feed_records(pipeline, records[3000:])
    counts = Counter(get_learned_pairs(pipeline))
    assert set(counts.values()) == {1}
    assert all(counts[number, true_labels[number]] for number in range(TIMEOUT + 2000))
    assert all(label in ("honest", true_labels[int(number)]) for number, label in counts)


def test_model_trained_on_true_labels_stays_calibrated():
    records, true_labels = generate_records(TIMEOUT)
    rows = [record for record in records if "a" in record]
    model = create_pipeline().model
    for row, label in zip(rows, true_labels, strict=True):
        model.learn_one({"a": row["a"]}, label)
    pipeline = create_pipeline(model, **create_tables())
    records, true_labels = generate_records(3 * TIMEOUT, start=TIMEOUT)
    predictions = feed_records(pipeline, records).predictions
    assert pipeline.join.counts["provisional_labels"] > TIMEOUT
    # The model is unchanged until the delays have been observed for one timeout.
    assert predictions[TIMEOUT - 1]["model_version"] == f"test.{TIMEOUT}"
    for start in TIMEOUT, 2 * TIMEOUT:
        period = slice(start, start + TIMEOUT)
        ratio = compute_rate_ratio(predictions[period], true_labels[period])
        assert ratio == pytest.approx(1, abs=0.1)


def test_warm_start_continues_the_schedule():
    records, _ = generate_records(2 * TIMEOUT)
    records = [record | {"a": record["id"]} if "a" in record else record for record in records]
    first, segments = create_recording_pipeline(**create_tables()), InMemorySegments()
    feed_records(first, records[:4000])
    second = create_pipeline(first.model, **create_tables())
    state = first.join.export_pending_entries(segments.write)
    second.join.import_pending_entries(state, segments.read)
    feed_records(second, records[4000:])
    counts = Counter(get_learned_pairs(second))
    assert set(counts.values()) == {1}
    assert max(number for number, _ in counts) > 2 * TIMEOUT - 300


def test_default_weight_is_probability_of_no_later_report():
    probabilities = np.array([0.5, 0.5, 0.5, 1, 0], np.float32)
    weights = compute_default_weights(probabilities, np.array([1, 0.5, 0, 1, 1]))
    assert weights.tolist() == pytest.approx([0.5, 2 / 3, 1, 1, 1])


@pytest.mark.parametrize("growth", [0, 1 / 200])
def test_delay_estimate_is_unbiased_under_growing_traffic(growth):
    rng, delays, row_count = random.Random(0), ReportDelays(100), 0
    delays.start_observation(0, 0, can_extrapolate=True)
    for time in range(1, 2000):
        row_count += round(100 * math.exp(growth * time))
        for _ in range(20):
            age = rng.uniform(0, 100)
            delays.record_report(time - age, time, math.exp(growth * (time - age)))
        delays.update_estimate(time, row_count)
    assert delays.compute_survival(50) == pytest.approx(0.5, abs=0.03)
    assert len(delays.get_state()["sample_times"]) < 55
