"""Watermarks, corrections, and the parsing of times."""

import json

import pytest

from streamens.codecs.times import read_time
from streamens.connector_api.contracts import Messages
from streamens.errors import BadRecordError
from streamens.pipeline.join.watermarks import JUMP_RECORD_COUNT
from streamens.storage import container
from tests.events import feed_records
from tests.pipeline.joins import (
    create_recording_pipeline,
    get_learned_pairs,
    get_nonzero_counts,
    save_and_restore,
)
from tests.pipeline.segments import InMemorySegments

HOUR = 3600
TABLES = {"data": {"time": "t"}, "labels": {"wait": 100, "default": "honest"}}


def create_rows(ids, time_offset=0):
    return [{"id": n, "a": n, "t": 1_000_000 + n + time_offset} for n in ids]


def create_labels(ids, time_offset=50):
    return [{"id": n, "label": "fraud", "t": 1_000_000 + n + time_offset} for n in ids]


def get_pending_ids(pipeline):
    return sorted(map(int, pipeline.join.rows.entries))


@pytest.mark.parametrize("position", [0, 1, 2, 50])
@pytest.mark.parametrize("offset", [20, 9 * HOUR, 47 * HOUR, -47 * HOUR])
def test_one_wrong_time_does_not_change_expiry_of_other_rows(position, offset):
    pipeline, rows = create_recording_pipeline(**TABLES), create_rows(range(300))
    rows[position]["t"] += offset
    feed_records(pipeline, rows[:100])
    assert set(get_pending_ids(pipeline)) >= set(range(100)) - {position}
    feed_records(pipeline, rows[100:])
    assert set(get_pending_ids(pipeline)) - {position} == set(range(198, 300))


def test_real_gap_is_followed_and_rows_after_it_keep_their_timeout():
    pipeline, later_ids = create_recording_pipeline(**TABLES), range(50, 50 + JUMP_RECORD_COUNT)
    feed_records(pipeline, [*create_rows(range(50)), *create_rows(later_ids, 9 * HOUR)])
    assert get_pending_ids(pipeline) == list(later_ids)


def test_stream_with_gap_after_every_row_expires():
    pipeline = create_recording_pipeline(**TABLES)
    feed_records(pipeline, [{"id": n, "a": n, "t": n * HOUR} for n in range(100)])
    assert len(pipeline.join.rows) <= JUMP_RECORD_COUNT


def test_stored_watermark_that_is_too_far_ahead_recovers():
    pipeline, segments = create_recording_pipeline(**TABLES), InMemorySegments()
    wrong_rows = create_rows(range(1000, 1020), 47 * HOUR)
    feed_records(pipeline, [*create_rows(range(50)), *wrong_rows])
    for ids in range(50, 60), range(60, 100), range(100, 300):
        pipeline = save_and_restore(pipeline, segments, **TABLES)
        feed_records(pipeline, create_rows(ids))
    assert get_pending_ids(pipeline) == [*range(198, 300), *range(1000, 1020)]


def test_rows_that_format_1_dated_by_a_wrong_watermark_expire():
    pipeline, segments = create_recording_pipeline(**TABLES), InMemorySegments()
    wrong_time = 1_000_000 + 47 * HOUR
    feed_records(pipeline, [row | {"t": wrong_time} for row in create_rows(range(50))])
    state = container.decode(container.encode(pipeline.get_state(segments.write)), "state")
    state["join"] |= {
        "watermarks": None,
        "has_untimed_entries": True,
        "provisional_times": [wrong_time],
    }
    pipeline = create_recording_pipeline(**TABLES)
    pipeline.restore_state(state, segments.read)
    feed_records(pipeline, create_rows(range(50, 300)))
    assert get_pending_ids(pipeline) == list(range(198, 300))


def process_partition_records(pipeline, records):
    payloads = [json.dumps(record).encode() for _, record in records]
    locations = [f"rows/{partition}/0" for partition, _ in records]
    pipeline.process_input(Messages(payloads, locations, id_from_location=True))


def test_rows_expire_on_minimum_watermark_until_partition_is_idle():
    pipeline = create_recording_pipeline(**TABLES)
    rows = [(n % 2, *create_rows([n], n % 2 * 9 * HOUR)) for n in range(90)]
    process_partition_records(pipeline, rows)
    assert get_nonzero_counts(pipeline) == {}
    process_partition_records(pipeline, [(1, row) for row in create_rows(range(90, 150), 9 * HOUR)])
    assert not any(n % 2 == 0 for n in get_pending_ids(pipeline) if n < 90)


def test_missing_message_timestamp_is_not_a_time():
    pipeline = create_recording_pipeline(labels=TABLES["labels"])
    payloads = [json.dumps({"id": n, "a": n}).encode() for n in range(60)]
    times = [-0.001] * 20 + [1_700_000_000.0] * 40
    pipeline.process_input(Messages(payloads, ["message"] * 60, times))
    assert len(pipeline.join.rows) == 60


@pytest.mark.parametrize("split_indices", [[], [1000]])
def test_label_after_default_is_learned_once_as_correction(split_indices):
    pipeline, labels = create_recording_pipeline(**TABLES), create_labels(range(1, 800, 10))
    feed_records(pipeline, [*create_rows(range(1000)), *labels, *labels], split_indices)
    assert get_learned_pairs(pipeline)[898:] == [(n, "fraud") for n in range(1, 800, 10)]
    counts = pipeline.join.counts
    assert (counts["late_labels"], counts["learned_corrections"]) == (80, 80)
    assert counts["duplicate_labels"] == 80
    assert pipeline.model.learned_rows[-1].context == [3, 791, 791]


@pytest.mark.parametrize("limit", [{"max_correctable": 200}, {"max_waiting": 302}])
def test_corrections_are_bounded(limit):
    pipeline = create_recording_pipeline(data=TABLES["data"], labels=TABLES["labels"] | limit)
    feed_records(pipeline, [*create_rows(range(1000)), *create_labels([697, 698])])
    assert get_learned_pairs(pipeline)[898:] == [(698, "fraud")]
    assert (pipeline.join.counts["late_labels"], pipeline.join.counts["evicted"]) == (2, 0)


def test_without_default_only_label_dated_within_timeout_is_learned_late():
    pipeline = create_recording_pipeline(data=TABLES["data"], labels={"wait": 100})
    labels = [*create_labels([1], 100), *create_labels([2], 101)]
    feed_records(pipeline, [*create_rows(range(500)), *labels])
    assert get_learned_pairs(pipeline) == [(1, "fraud")]


def test_labels_that_are_loaded_before_their_rows_are_joined():
    pipeline = create_recording_pipeline(**TABLES)
    feed_records(pipeline, [*create_labels(range(0, 800, 10)), *create_rows(range(1000))])
    assert get_nonzero_counts(pipeline) == {"joined": 80, "defaulted": 818}


@pytest.mark.parametrize(
    ("value", "time_format", "expected"),
    [
        (20240131, None, "2024-01-31"),
        ("20240131", None, "2024-01-31"),
        (20240131.0, None, "2024-01-31"),
        (202401311030, None, "2024-01-31T10:30"),
        ("20240131103005", None, "2024-01-31T10:30:05"),
        (20240131, "%s", "1970-08-23T06:15:31"),
        ("2024-01-31 10:30:00 EST", None, "2024-01-31T15:30"),
        ("2024-01-31 10:30:00.5 pst", None, "2024-01-31T18:30:00.5"),
        ("Jan 31, 2024 10:30 PM CET", None, "2024-01-31T21:30"),
        ("Jan 31, 2024 10:30 PM", None, "2024-01-31T22:30"),
        ("Wed, 31 Jan 2024 10:30:00 GMT", None, "2024-01-31T10:30"),
        ("31/01/2024 10:30 JST", "%d/%m/%Y %H:%M %Z", "2024-01-31T01:30"),
    ],
)
def test_compact_dates_and_zone_abbreviations_are_parsed(value, time_format, expected):
    assert read_time(value, time_format) == read_time(expected, None)


@pytest.mark.parametrize("zone", ["CST", "IST", "BST", "XYZ"])
def test_ambiguous_zone_abbreviation_is_refused(zone):
    with pytest.raises(BadRecordError, match=f"zone '{zone}'"):
        read_time(f"2024-01-31 10:30:00 {zone}", None)
