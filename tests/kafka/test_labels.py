"""The label join and the merge by time, through a real broker."""

import contextlib
import json
import random
import time
from types import SimpleNamespace

import pytest

from streamens.connector_api import (
    ONLY_SHARD,
    Context,
    DataConfig,
    Delivery,
    Outputs,
    SnapshotError,
)
from streamens_connectors.kafka.merging import PartitionBuffer, merge_by_time
from streamens_connectors.kafka.source import KafkaSource, KafkaSourceSettings
from tests.label_cases import LABEL_CASES, START_TIME
from tests.pipeline.joins import create_recording_pipeline, get_learned_pairs, get_nonzero_counts
from tests.processes import wait_until

pytestmark = pytest.mark.xdist_group("kafka")

TABLES = {"data": {"time": "t"}, "labels": {"wait": "1h", "default": "honest"}}


def send_records(test_topics, topic, records):
    with test_topics.open_producer() as producer:
        for record in records:
            producer.send(topic, json.dumps(record).encode(), str(record.get("id")).encode())


def consume_topics(test_topics, tables, message_count):
    """Run both input topics through a new pipeline. Return it and its encoded outputs."""
    pipeline, outputs = create_recording_pipeline(**tables), Outputs.create_empty()
    settings = KafkaSourceSettings(
        bootstrap=test_topics.broker.address, topics=test_topics.events, group=test_topics.group
    )
    data = DataConfig(**tables.get("data", {}))
    context = Context(data, observer=True, label_topics=[test_topics.labels])
    deadline = time.monotonic() + 120
    with contextlib.closing(KafkaSource(settings, context)) as source:
        while pipeline.decoder.record_count < message_count:
            assert time.monotonic() < deadline
            for item in source.poll(500, 0.2):
                if isinstance(item, Delivery):
                    pipeline.encoder.append_encoded(pipeline.process_input(item.records), outputs)
                elif item.shards:
                    source.seek(ONLY_SHARD, None)
    return pipeline, outputs


@pytest.mark.parametrize("case", LABEL_CASES.values(), ids=LABEL_CASES)
def test_messages_are_joined_as_expected(case, topics):
    test_topics = topics()
    send_records(test_topics, test_topics.events, case.records)
    pipeline, outputs = consume_topics(test_topics, case.tables, len(case.records))
    assert len(outputs.predictions) == case.predicted_count
    assert len(outputs.rejected) == case.rejected_count
    assert get_nonzero_counts(pipeline) == case.counts
    assert get_learned_pairs(pipeline) == case.learned


def create_tables(row_count):
    """Return transactions, and a chargeback 30 minutes later for 1 in 10 of the first half."""
    rows = [{"id": n, "a": n, "t": START_TIME + 20 * n} for n in range(row_count)]
    labels = [{"id": row["id"], "t": row["t"] + 1800} for row in rows[: row_count // 2 : 10]]
    return rows, labels


def test_backlog_is_merged_by_event_time_and_not_by_load_time(topics):
    test_topics, (rows, labels) = topics(3), create_tables(4000)
    rows[101]["t"] += 47 * 3600
    send_records(test_topics, test_topics.events, rows)
    send_records(test_topics, test_topics.labels, labels)
    label_keys = {"topics": [test_topics.labels], "value": "fraud"}
    tables = TABLES | {"labels": TABLES["labels"] | label_keys}
    pipeline, _ = consume_topics(test_topics, tables, len(rows) + len(labels))
    assert (pipeline.join.counts["joined"], pipeline.join.counts["late_labels"]) == (200, 0)
    assert len(pipeline.join.rows) < 200


def test_backfill_into_running_service_loses_no_label(topics, start_service):
    test_topics, (rows, labels) = topics(3), create_tables(2000)
    label_keys = {"topics": [test_topics.labels], "value": "fraud"}
    tables = TABLES | {"labels": TABLES["labels"] | label_keys}
    start_service(test_topics.config(source={"topics": [test_topics.events]}, **tables))
    send_records(test_topics, test_topics.events, rows)
    wait_until(lambda: test_topics.count_learned_rows() > 1500, step=0.3)
    send_records(test_topics, test_topics.labels, labels)

    def count_corrections():
        with contextlib.suppress(OSError, SnapshotError):
            states = test_topics.read_committed_states().values()
            return sum(
                state["pipeline"]["join"]["counts"]["learned_corrections"] for state in states
            )

    wait_until(lambda: count_corrections() == len(labels), step=0.3)


@pytest.mark.parametrize("wrong_timestamp", [-1, 3_600_000])
@pytest.mark.parametrize("wrong_offset", [0, 1, 40, 99])
def test_one_wrong_timestamp_does_not_reorder_backlog(wrong_timestamp, wrong_offset):
    rng, merged = random.Random(wrong_offset), []
    logs = [
        [
            SimpleNamespace(timestamp=2 * offset + n, offset=offset, serialized_value_size=1)
            for offset in range(100)
        ]
        for n in range(2)
    ]
    logs[0][wrong_offset].timestamp = wrong_timestamp
    buffers = [PartitionBuffer(0, 0, 100) for _ in logs]
    while len(merged) < 200:
        buffer, log = rng.choice(list(zip(buffers, logs, strict=True)))
        if fetched := log[buffer.fetch_offset : buffer.fetch_offset + rng.randint(1, 20)]:
            buffer.append_messages(fetched)
            buffer.fetch_offset += len(fetched)
        merged += merge_by_time(buffers, rng.randint(1, 30), DataConfig())
    timestamps = [message.timestamp for message in merged if message.timestamp != wrong_timestamp]
    assert timestamps == sorted(timestamps)
