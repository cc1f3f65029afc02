"""The join against a reference that is told which records are labels and has no clock."""

import itertools
import random
from collections import Counter, defaultdict

import pytest

from streamens.pipeline.join import early_learning
from streamens.pipeline.join.bulk import BulkMatcher
from streamens.storage import container
from tests.events import delay_labels, feed_records, generate_events
from tests.pipeline.joins import create_recording_pipeline, get_learned_pairs, save_and_restore
from tests.pipeline.segments import InMemorySegments

ROW_COUNT, TIMEOUT, START_TIME = 400, 100, 1_000_000
EXTRA_FIELDS = [{}, {"note": "dispute"}, {"b": 0.5}, {"b": 0.5, "source": "review"}]


def generate_stream(rng, max_label_delay):
    """Return (kind, record) pairs. Feature `a` of a row equals its id."""
    arrivals = []
    for number in range(ROW_COUNT):
        row = {"id": number, "a": number, "b": rng.random(), "c": rng.choice("pq")}
        label = {"id": number, "label": rng.choice(["fraud", "abuse"])}
        draw = rng.random()
        if draw < 0.2:
            arrivals.append((number, "labelled row", row | label))
            continue
        arrivals.append((number, "row", row))
        if draw < 0.8:
            delay = rng.uniform(-15 if number > 50 else 0.1, max_label_delay)
            fields = rng.choice([*EXTRA_FIELDS, row] if delay > 0 else EXTRA_FIELDS)
            arrivals.append((number + delay, "label", label | fields))
        if draw > 0.95:
            arrivals.append((number + 5, "invalid", row | {"a": "1,234"}))
    arrivals += [
        (time + rng.uniform(0.1, 150), kind, record)
        for time, kind, record in rng.choices(arrivals, k=150)
    ]
    stream = []
    for time, kind, record in sorted(arrivals, key=lambda arrival: arrival[0]):
        error = rng.choice([9 * 3600, 47 * 3600, -START_TIME]) if rng.random() < 0.03 else 0
        stream.append((kind, record | {"t": START_TIME + time + error}))
    return stream


def join_by_reference(stream):
    """Return the (id, label) pairs in the order in which both have arrived."""
    row_ids, labels, joined = set(), {}, {}
    for kind, record in stream:
        if kind in ("row", "labelled row"):
            row_ids.add(record["id"])
        if kind in ("label", "labelled row"):
            labels[record["id"]] = record["label"]
        if record["id"] in row_ids and record["id"] in labels:
            joined.setdefault(record["id"], labels[record["id"]])
    return list(joined.items())


def run_with_restarts(rng, records, tables):
    pipeline, segments = create_recording_pipeline(**tables), InMemorySegments()
    predictions = []
    split_indices = sorted(rng.sample(range(1, len(records)), rng.choice([2, 30])))
    for start, stop in itertools.pairwise([0, *split_indices, len(records)]):
        predictions += feed_records(pipeline, records[start:stop]).predictions
        if rng.random() < 0.4:
            pipeline = save_and_restore(pipeline, segments, **tables)
    return pipeline, predictions


def check_counts_add_up(pipeline, stream):
    kinds, join = Counter(kind for kind, _ in stream), pipeline.join
    counts = join.counts
    labelled_row_count = len({record["id"] for kind, record in stream if kind == "labelled row"})
    assert pipeline.rejections.counts.total() == kinds["invalid"]
    assert counts["received_labels"] == kinds["label"] + kinds["labelled row"]
    assert pipeline.models.predicted_row_count == kinds["row"] + kinds["labelled row"]
    row_outcomes = ("joined", "defaulted", "expired", "evicted", "duplicate_rows")
    assert pipeline.models.predicted_row_count == (
        labelled_row_count + len(join.rows) + sum(map(counts.get, row_outcomes))
    )
    label_outcomes = ("joined", "unmatched", "duplicate_labels", "corrected_labels")
    assert kinds["label"] == (
        len(join.labels) + len(join.stores.deferred_labels) + sum(map(counts.get, label_outcomes))
    )
    learned_outcomes = ("joined", "defaulted", "learned_corrections")
    final_label_count = labelled_row_count + sum(map(counts.get, learned_outcomes))
    assert pipeline.models.learned_row_count == final_label_count
    assert 0 <= pipeline.model.n_learned - final_label_count <= counts["provisional_labels"]


def run_stream(rng, stream, labels_table):
    """Return the pipeline after `stream`, having checked its counts and batch independence."""
    tables = {"data": {"time": "t"}, "labels": labels_table}
    records = [record for _, record in stream]
    pipeline = create_recording_pipeline(**tables)
    expected_predictions = feed_records(pipeline, records).predictions
    restarted, predictions = run_with_restarts(rng, records, tables)
    assert predictions == expected_predictions
    assert restarted.model.learned_rows == pipeline.model.learned_rows
    assert restarted.join.counts == pipeline.join.counts
    check_counts_add_up(pipeline, stream)
    return pipeline


@pytest.mark.parametrize("seed", range(8))
def test_join_without_timeout_matches_reference(seed):
    rng = random.Random(seed)
    stream = generate_stream(rng, 200)
    assert get_learned_pairs(run_stream(rng, stream, {})) == join_by_reference(stream)


@pytest.mark.parametrize("max_label_delay", [0.9 * TIMEOUT, 3 * TIMEOUT])
@pytest.mark.parametrize("seed", range(8))
def test_join_with_default_learns_every_true_label_once(seed, max_label_delay):
    rng = random.Random(seed)
    stream = generate_stream(rng, max_label_delay)
    expected = dict(join_by_reference(stream))
    final_time = START_TIME + 100 * 3600
    stream += [("row", {"id": -1, "a": -1, "b": 0, "c": "p", "t": final_time})] * 10
    pipeline = run_stream(rng, stream, {"wait": TIMEOUT, "default": "honest", "learn_early": False})
    learned = defaultdict(list)
    for number, label in get_learned_pairs(pipeline):
        learned[number].append(label)
    for number in range(ROW_COUNT):
        if number not in expected:
            assert learned[number] == ["honest"]
        elif max_label_delay < TIMEOUT:
            assert learned[number] == [expected[number]]
        else:
            assert learned[number] in ([expected[number]], ["honest", expected[number]])


@pytest.mark.parametrize("max_label_delay", [0.9 * TIMEOUT, 3 * TIMEOUT])
@pytest.mark.parametrize("seed", range(8))
def test_early_learning_learns_every_true_label_once(seed, max_label_delay, monkeypatch):
    monkeypatch.setattr(early_learning, "RELEASE_INTERVAL_ROWS", 8)
    rng = random.Random(seed)
    stream = generate_stream(rng, max_label_delay)
    expected = dict(join_by_reference(stream))
    stream += [("row", {"id": -1, "a": -1, "b": 0, "c": "p", "t": START_TIME + 100 * 3600})] * 10
    pipeline = run_stream(rng, stream, {"wait": TIMEOUT, "default": "honest"})
    assert pipeline.join.counts["provisional_labels"] > 100
    learned = defaultdict(list)
    for number, label in get_learned_pairs(pipeline):
        learned[number].append(label)
    for number in range(ROW_COUNT):
        label = expected.get(number)
        assert learned[number] in ([[label], ["honest", label]] if label else [["honest"]])


@pytest.mark.parametrize("delay", [None, 0, 7, 300])
@pytest.mark.parametrize("labels_table", [{}, {"remember": 20, "max_waiting": 250}])
def test_bulk_matcher_gives_same_state_as_matcher(delay, labels_table, monkeypatch):
    rows = generate_events(700)
    records = rows if delay is None else delay_labels(rows, delay)
    records[400:400] = [records[390], {"id": 5, "a": "1,234"}, {"a": 1}][: 2 + bool(delay)]
    results = []
    for is_bulk in True, False:
        if not is_bulk:
            monkeypatch.setattr(BulkMatcher, "_are_new_keys", lambda *_: False)
        pipeline, segments = create_recording_pipeline(labels=labels_table), InMemorySegments()
        predictions = feed_records(pipeline, records, range(50, len(records), 50)).predictions
        state = container.encode(pipeline.join.get_state(segments.write))
        results.append((predictions, pipeline.model.learned_rows, state, segments))
    assert results[0] == results[1]
