"""The label join: late labels, duplicates, expiry, eviction and restarts."""

import itertools
import random

import numpy as np
import pytest

import streamens
from streamens.pipeline.summary import build_summary
from tests.events import (
    create_label_record,
    create_pipeline,
    delay_labels,
    feed_records,
    generate_events,
    remove_label,
)
from tests.pipeline.joins import get_nonzero_counts, save_and_restore
from tests.pipeline.segments import InMemorySegments
from tests.streams import serialize_model


def test_delayed_labels_match_reference_loop():
    rows, model = generate_events(800), streamens.make("forest", seed=1)
    features = [{key: row[key] for key in ("a", "b", "colour")} for row in rows]
    expected, contexts = [], []
    for index, x in enumerate(features):
        _, probabilities, context = model.predict_with_context(x)
        expected.append(probabilities)
        contexts.append(context)
        if index >= 30:
            model.learn_one(
                features[index - 30], rows[index - 30]["label"], context=contexts[index - 30]
            )
    pipeline = create_pipeline()
    outputs = feed_records(pipeline, delay_labels(rows, 30), [100, 101, 900])
    assert [prediction["probabilities"] for prediction in outputs.predictions] == expected
    is_correct = [
        prediction["prediction"] == row["label"]
        for prediction, row in zip(outputs.predictions, rows, strict=True)
    ]
    assert build_summary(pipeline).evaluation.overall.correct_count == np.sum(is_correct)
    assert [prediction["model_version"] for prediction in outputs.predictions[30:33]] == [
        "test.0",
        "test.1",
        "test.2",
    ]


def test_label_before_row_is_joined():
    rows = generate_events(50)
    pipeline, reference = create_pipeline(), create_pipeline()
    outputs = feed_records(pipeline, [*map(create_label_record, rows), *map(remove_label, rows)])
    assert outputs.predictions == feed_records(reference, rows).predictions
    assert get_nonzero_counts(pipeline) == {"joined": 50}


def test_labelled_record_joins_pending_row_whatever_its_features():
    rows, pipeline = generate_events(3), create_pipeline()
    labels = [create_label_record(rows[0]) | {"analyst": "ann"}, rows[1], rows[2] | {"a": 99}]
    outputs = feed_records(pipeline, [*map(remove_label, rows), *labels])
    assert [prediction["id"] for prediction in outputs.predictions] == [0, 1, 2]
    assert (get_nonzero_counts(pipeline), len(pipeline.model.features)) == ({"joined": 3}, 3)


def test_duplicates_and_corrections_are_counted_and_learned_once():
    row, other_row = generate_events(2)
    pipeline = create_pipeline()
    outputs = feed_records(
        pipeline,
        [
            remove_label(row),
            remove_label(row),
            {"id": 0, "label": "up"},
            {"id": 0, "label": "up"},
            {"id": 0, "label": "changed"},
            remove_label(row),
            {"id": 1, "label": "first"},
            {"id": 1, "label": "second"},
            remove_label(other_row),
        ],
    )
    assert len(outputs.predictions) == 4
    assert pipeline.model.classes == ["up", "second"]
    assert get_nonzero_counts(pipeline) == {
        "joined": 2,
        "duplicate_rows": 2,
        "duplicate_labels": 1,
        "corrected_labels": 2,
    }
    assert not pipeline.join.rows


def test_learn_only_record_is_not_predicted_or_scored():
    pipeline = create_pipeline()
    outputs = feed_records(pipeline, [row | {"learn_only": True} for row in generate_events(20)])
    assert (
        outputs.predictions,
        pipeline.models.learned_row_count,
        build_summary(pipeline).evaluation.overall.scored_count,
    ) == (
        [],
        20,
        0,
    )


def test_invalid_row_is_rejected_once_and_can_be_resent():
    pipeline = create_pipeline()
    feed_records(pipeline, generate_events(5, start=10))
    outputs = feed_records(
        pipeline,
        [
            {"id": 1, "a": "x"},
            {"id": 2, "a": "x"},
            {"id": 2, "a": 1},
            {"id": 1, "label": "up"},
            {"id": 2, "label": "up"},
        ],
    )
    assert [rejection["position"] for rejection in outputs.rejected] == ["message 0", "message 1"]
    assert pipeline.models.learned_row_count == 6


@pytest.mark.parametrize("split_indices", [[], [1], [1, 2]])
def test_pending_row_is_learned_although_its_text_feature_has_had_numbers_since(split_indices):
    numeric_rows = [{"a": index, "label": "up"} for index in range(20)]
    records = [{"id": "first", "a": "text"}, *numeric_rows, {"id": "first", "label": "up"}]
    pipeline = create_pipeline()
    assert not feed_records(pipeline, records, split_indices).rejected
    assert pipeline.model.n_learned == 21


@pytest.mark.parametrize("split_indices", [[], [1]])
def test_default_label_is_normalized_like_other_labels(split_indices):
    pipeline = create_pipeline(data={"time": "t"}, labels={"wait": 10, "default": False})
    records = [{"id": 1, "a": 1, "t": 0, "label": "FALSE"}, {"id": 2, "a": 1, "t": 0}]
    feed_records(pipeline, [*records, *[{"id": 3, "a": 1, "t": 60}] * 8], split_indices)
    assert (pipeline.model.classes, pipeline.model.n_learned) == (["FALSE"], 2)


def test_rows_and_labels_expire_on_event_time():
    pipeline = create_pipeline(data={"time": "t"}, labels={"wait": "1m"})
    rows = [{"id": time, "a": 1, "t": time} for time in range(94)]
    feed_records(pipeline, [*rows[:31], {"id": "none", "label": "x", "t": 31}, *rows[31:]])
    feed_records(pipeline, [{"id": 40, "label": "x", "t": 93}, {"id": 1, "label": "x", "t": 93}])
    assert get_nonzero_counts(pipeline) == {"joined": 1, "expired": 33, "unmatched": 2}
    assert pipeline.join.counts["late_labels"] == 1


def test_future_timestamp_is_rejected_and_expires_nothing():
    pipeline = create_pipeline(data={"time": "t"}, labels={"wait": 60, "default": "fine"})
    outputs = feed_records(
        pipeline, [{"id": 1, "a": 1, "t": 0}, {"id": 2, "a": 1, "t": "2999-01-01"}]
    )
    assert outputs.rejected[0]["reason"] == "bad_time"
    assert get_nonzero_counts(pipeline) == {}


def generate_fraud_records(row_count):
    rng, records = random.Random(0), []
    for number in range(row_count):
        is_fraud = rng.random() < 0.1
        records.append({"id": number, "t": number, "a": rng.gauss(3 * is_fraud, 1)})
        records += [{"id": number, "t": number, "label": "fraud"}] * is_fraud
    return records


FRAUD_CONFIG = {"data": {"time": "t"}, "labels": {"wait": 1000, "default": "fine"}}


def test_explicit_labels_are_deferred_without_early_learning():
    pipeline = create_pipeline(
        data=FRAUD_CONFIG["data"], labels=FRAUD_CONFIG["labels"] | {"learn_early": False}
    )
    predictions = [
        prediction["prediction"]
        for prediction in feed_records(pipeline, generate_fraud_records(3000)).predictions
    ]
    assert set(predictions[:1000]) == {None}
    assert predictions[1000:1500].count("fraud") < 100
    assert (
        get_nonzero_counts(pipeline)["joined"] + get_nonzero_counts(pipeline)["defaulted"]
        == 1998  # The last row's time is not confirmed by a second record.
        == pipeline.models.learned_row_count
    )


def test_evicted_row_never_gets_default_label():
    pipeline = create_pipeline(
        data=FRAUD_CONFIG["data"], labels=FRAUD_CONFIG["labels"] | {"max_waiting": 60}
    )
    records = generate_fraud_records(20_000)
    feed_records(pipeline, records)
    counts = get_nonzero_counts(pipeline)
    assert counts["evicted"] > 15_000
    fraud_ids = {str(record["id"]) for record in records if "label" in record}
    for key, entry in pipeline.join.stores.learned_labels.entries.items():
        assert entry.payload.endswith(b"fraud") == (key in fraud_ids)
    assert counts["joined"] / (counts["joined"] + counts["defaulted"]) == pytest.approx(
        0.1, abs=0.04
    )


def test_full_buffer_joins_weighted_sample():
    pipeline, weights = create_pipeline(labels={"max_waiting": 500}), []
    process = pipeline.model.process

    def record_weights(batch):
        weights.extend(batch.weights[batch.learn])
        return process(batch)

    pipeline.model.process = record_weights
    feed_records(pipeline, delay_labels(generate_events(30_000), 4000))
    assert len(pipeline.join.rows) <= 500
    assert pipeline.models.learned_row_count > 30_000 / 8 / 2.5
    assert sum(weights) == pytest.approx(30_000, rel=0.15)


def test_never_labelled_rows_are_evicted_first():
    pipeline, rows = create_pipeline(labels={"max_waiting": 200}), generate_events(20_000)
    feed_records(
        pipeline,
        [record for record in delay_labels(rows, 20) if "a" in record or record["id"] % 10 == 0],
    )
    assert get_nonzero_counts(pipeline)["joined"] == 2000


@pytest.mark.parametrize(
    "labels",
    [
        {},
        {"max_waiting": 40, "remember": 10},
        {"wait": 150, "default": "down", "max_waiting_bytes": 4000},
    ],
)
def test_results_are_independent_of_batch_splits_and_restarts(labels):
    rng, rows = random.Random(1), generate_events(1500)
    arrivals = [(row["id"], remove_label(row)) for row in rows]
    arrivals += [
        (row["id"] + rng.randint(-20, 200), create_label_record(row))
        for row in rng.choices(rows, k=1400)
    ]
    records = [record | {"t": time} for time, record in sorted(arrivals, key=lambda pair: pair[0])]
    tables = {"data": {"time": "t"}, "labels": labels}
    reference, restarted, segments = (
        create_pipeline(**tables),
        create_pipeline(**tables),
        InMemorySegments(),
    )
    expected, actual = feed_records(reference, records), []
    split_indices = sorted(rng.sample(range(1, len(records)), 25))
    for start, stop in itertools.pairwise([0, *split_indices, len(records)]):
        actual += feed_records(restarted, records[start:stop]).predictions
        restarted = save_and_restore(restarted, segments, **tables)
    assert actual == expected.predictions
    assert build_summary(restarted) == build_summary(reference)
    assert serialize_model(restarted.model) == serialize_model(reference.model)
