"""Re-created, compacted and repartitioned topics, and two services on one state path."""

import json
import random
import signal
import zlib
from types import SimpleNamespace

import pytest
from kafka.partitioner import murmur2

from streamens.connector_api import CommittedOffset
from streamens_connectors.kafka.offsets import build_offsets, build_position, decode_snapshot_names
from streamens_connectors.kafka.routing import KeySample
from tests.events import (
    as_csv,
    build_file_service_config,
    create_label_record,
    generate_events,
    remove_label,
)
from tests.processes import read_json_lines, wait_until, write_toml

pytestmark = pytest.mark.xdist_group("kafka")


def recreate_topic(test_topics, topic):
    with test_topics.broker.open_admin_client() as admin:
        admin.delete_topics([topic])
        wait_until(lambda: topic not in admin.list_topics())
    test_topics.broker.create_topics([topic])


def read_events(test_topics, kind):
    events = test_topics.read(f"{test_topics.predictions}.events")
    return [event for event in events if event["event"] == kind]


def get_event_timestamp(service, kind):
    return service.get_metric(f'last_source_event_timestamp_seconds{{kind="{kind}"}}')


def test_topic_recreated_under_running_service_is_read_from_start(topics, start_service):
    test_topics, rows = topics(), generate_events(300)
    test_topics.send_with_late_labels(rows[:100])
    # The session outlasts the pause, so the consumer resumes fetching at its old offset.
    service = start_service(test_topics.config(source={"client": {"session_timeout_ms": 40_000}}))
    test_topics.assert_exactly_once(100)
    service.process.send_signal(signal.SIGSTOP)
    recreate_topic(test_topics, test_topics.events)
    test_topics.send_with_late_labels(rows[100:])
    service.process.send_signal(signal.SIGCONT)
    test_topics.assert_exactly_once(300)
    (event,) = read_events(test_topics, "topic_recreated")
    assert event["topic"] == test_topics.events
    assert get_event_timestamp(service, "topic_recreated") > 0


@pytest.mark.parametrize("sink_kind", ["file", "kafka"])
def test_topic_recreated_under_stopped_service_is_read_from_start(
    sink_kind, topics, start_service, streamens, tmp_path
):
    # Without ids, the rows of both topics are named by the same offsets.
    rows = [{key: row[key] for key in ("a", "b", "label")} for row in generate_events(300)]
    test_topics = topics()
    tables = test_topics.config(source={"topics": test_topics.events})
    if sink_kind == "file":
        tables["sink"] = {"kind": "file", "path": "out.jsonl"}

    def run_until_learned(new_rows, total_count):
        test_topics.send(test_topics.events, [json.dumps(row).encode() for row in new_rows])
        service = start_service(tables)
        wait_until(lambda: service.get_metric("learned_rows_total") == total_count)
        assert service.stop() == 0

    run_until_learned(rows[:100], 100)
    recreate_topic(test_topics, test_topics.events)
    if sink_kind == "kafka":  # The broker deleted the offsets, which held the only commit.
        config = write_toml(tmp_path / "config.toml", tables)
        error = streamens("run", config).error
        assert "no commit names one" in error
        assert streamens("restore", config, error.rstrip("`").split()[-1]).status == 0
    run_until_learned(rows[100:], 300)
    if sink_kind == "kafka":
        predictions, events = test_topics.read(), read_events(test_topics, "topic_recreated")
    else:
        predictions = read_json_lines(tmp_path / "out.jsonl")
        events = read_json_lines(tmp_path / "out.events.jsonl")
    assert len(predictions) == 300
    assert [event["event"] for event in events].count("topic_recreated") == 1


def test_offset_metadata_round_trip_ignores_outdated_entries():
    position = {"a/0": 5, "b/0": 7, "$topics": {"a": "id-a/1", "b": "id-b/1"}}
    offsets = {
        f"{partition.topic}/0": CommittedOffset(committed.offset, committed.metadata)
        for partition, committed in build_offsets(position, ["new", "old"]).items()
    }
    assert build_position(offsets) == position
    assert decode_snapshot_names(offsets["a/0"].metadata) == ["new", "old"]
    for metadata in ("", "streamens:new,old"):  # an external reset, and format 1
        actual = build_position(offsets | {"b/0": CommittedOffset(2, metadata)})
        assert actual == {"a/0": 5, "b/0": 2, "$topics": {"a": "id-a/1"}}


def test_second_group_on_state_path_is_refused(topics, start_service, streamens, tmp_path):
    first_topics, second_topics = topics(), topics()
    start_service(first_topics.config()).wait_until_ready()
    second_topics.send_with_late_labels(generate_events(10))
    error = streamens("run", write_toml(tmp_path / "second.toml", second_topics.config())).error
    assert f"belongs to another service (sink 'kafka', group '{first_topics.group}'" in error
    first_topics.send_with_late_labels(generate_events(10))
    first_topics.assert_exactly_once(10)


def test_compacted_output_topics_get_unique_keys(topics, broker, streamens, tmp_path):
    test_topics = topics()
    topic = f"{test_topics.predictions}-compacted"
    output_topics = [topic, f"{topic}.events", f"{topic}.rejected"]
    broker.create_topics(output_topics, configs={"cleanup.policy": "compact"})
    rows = generate_events(400)
    rows[5]["a"] = rows[6]["a"] = "invalid"
    rows[-1]["label"] = "new"
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    sink = {"kind": "kafka", "topic": topic, "bootstrap": broker.address, "array_size": 100}
    tables = build_file_service_config(state={"give_up_after": 1}) | {"sink": sink}
    assert streamens("run", write_toml(tmp_path / "config.toml", tables)).status == 0
    for output_topic, min_count in zip(output_topics, (4, 1, 2), strict=True):
        keys = [message.key for message in test_topics.iter_messages(output_topic)]
        assert len(keys) == len(set(keys) - {None}) >= min_count


def test_other_partitioner_and_added_partitions_are_reported(topics, start_service):
    test_topics, rows = topics(2), generate_events(400)
    service = start_service(test_topics.config(state={"shard_by": "partition"}))
    test_topics.send(test_topics.events, map(remove_label, rows))
    with test_topics.open_producer() as producer:
        for row in rows:
            key, value = str(row["id"]).encode(), json.dumps(create_label_record(row)).encode()
            producer.send(test_topics.labels, value, key, partition=zlib.crc32(key) % 2)
    wait_until(lambda: get_event_timestamp(service, "keys_misrouted"))
    event, *_ = wait_until(lambda: read_events(test_topics, "keys_misrouted"))
    assert {event["topic"], event["reference_topic"]} == {test_topics.events, test_topics.labels}
    assert get_event_timestamp(service, "partition_counts_differ") == 0

    with test_topics.broker.open_admin_client() as admin:
        admin.create_partitions({test_topics.labels: 3})
    event, *_ = wait_until(lambda: read_events(test_topics, "partitions_added"), step=1)
    assert (event["topic"], event["before"], event["after"]) == (test_topics.labels, 2, 3)
    event, *_ = wait_until(lambda: read_events(test_topics, "partition_counts_differ"))
    assert event["topics"] == {test_topics.events: 2, test_topics.labels: 3}


PARTITIONERS = {
    "murmur2": lambda key, count: (murmur2(key) & 0x7FFFFFFF) % count,
    "crc32": lambda key, count: zlib.crc32(key) % count,
    "modulo": lambda key, count: int(key) % count,
}


@pytest.mark.parametrize("partition_count", [2, 4, 12])
@pytest.mark.parametrize("label_topic", ["rows", "labels"])
@pytest.mark.parametrize("row_partitioner", PARTITIONERS)
@pytest.mark.parametrize("label_partitioner", PARTITIONERS)
def test_misrouted_keys_are_found_only_if_partitioners_differ(
    partition_count, label_topic, row_partitioner, label_partitioner
):
    sample, rng = KeySample(1), random.Random(0)
    for topic, name in (("rows", row_partitioner), (label_topic, label_partitioner)):
        keys = [b"%d" % number for number in rng.sample(range(10**9), 200 * partition_count)]
        shard_keys = [key for key in keys if PARTITIONERS[name](key, partition_count) == 1]
        sample.add_messages(topic, [SimpleNamespace(key=key) for key in [*shard_keys, None]])
    details = sample.find_misrouted_keys({"rows": partition_count, "labels": partition_count})
    assert (details is None) == (row_partitioner == label_partitioner)
