"""The Kafka connector without failures: source and sink pairs, publishing, recording and TLS."""

import json
import random
from collections import Counter
from operator import itemgetter
from types import SimpleNamespace

import pytest
from kafka.partitioner import murmur2

from streamens.connector_api import DataConfig
from streamens_connectors.kafka.assignor import assign_shards
from streamens_connectors.kafka.json_arrays import pack_arrays
from streamens_connectors.kafka.merging import PartitionBuffer, merge_by_time
from streamens_connectors.kafka.partitioning import compute_partitions
from tests.events import (
    as_csv,
    build_file_service_config,
    create_label_record,
    generate_events,
    remove_label,
)
from tests.kafka.broker import PASSWORD, USER
from tests.processes import read_json_lines, wait_until, write_toml

pytestmark = pytest.mark.xdist_group("kafka")


def test_published_file_matches_replay_predictions(topics, start_service, streamens, tmp_path):
    test_topics = topics()
    (tmp_path / "rows.csv").write_text(
        as_csv(generate_events(2000)).replace(",", ";").replace(".", ",")
    )
    options = ["rows.csv", "--delay", 50]
    publish_result = streamens(
        "publish",
        *options,
        "--bootstrap",
        test_topics.broker.address,
        "--topic",
        test_topics.events,
    )
    assert publish_result.out == "Published 4,000 messages.\n"
    streamens("replay", *options, "--model", "forest", "--predictions", "expected.jsonl")
    start_service(test_topics.config())
    test_topics.assert_exactly_once(2000)
    assert test_topics.read() == read_json_lines(tmp_path / "expected.jsonl")


def test_recording_matches_live_run_without_joining_group(
    topics, start_service, streamens, tmp_path
):
    test_topics, rows = topics(3), generate_events(3000)
    with test_topics.open_producer() as producer:
        for index, row in enumerate(rows):
            key, timestamp_ms = str(row["id"]).encode(), 1_700_000_000_000 + 10 * index
            producer.send(
                test_topics.events,
                json.dumps(remove_label(row)).encode(),
                key,
                timestamp_ms=timestamp_ms,
            )
            producer.send(
                test_topics.labels,
                json.dumps(create_label_record(row)).encode(),
                key,
                timestamp_ms=timestamp_ms + 505,
            )
    test_topics.send(test_topics.events, [b"\xff not JSON", None])
    service = start_service(test_topics.config())
    test_topics.assert_exactly_once(3000)

    config = write_toml(tmp_path / "config.toml", test_topics.config())
    assert streamens("record", config, "night.jsonl.zst").out.startswith("Recorded 6,002 messages")
    assert streamens("record", config, "recent.jsonl", "--since", "1h").out.startswith(
        "Recorded 2 messages"
    )
    (result,) = streamens(
        "replay", "night.jsonl.zst", "--json", "--predictions", "replayed.jsonl"
    ).results
    assert read_json_lines(tmp_path / "replayed.jsonl") == sorted(
        test_topics.read(), key=itemgetter("id")
    )
    assert result["rejected_by_reason"] == {"bad_json": 1, "empty_record": 1}
    assert service.log.read_text().count("took over") == 1


def test_array_output_preserves_order_within_size_limits(topics, streamens, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(1000)))

    def run_service(state_path, **settings):
        test_topics = topics(3)
        sink = {
            "kind": "kafka",
            "topic": test_topics.predictions,
            "bootstrap": test_topics.broker.address,
        }
        tables = build_file_service_config(state={"path": state_path}) | {"sink": sink | settings}
        outcome = streamens("run", write_toml(tmp_path / "config.toml", tables))
        return list(test_topics.iter_messages()) if outcome.status == 0 else outcome.error

    unpacked_messages = sorted(run_service("singles"), key=lambda message: int(message.key))
    expected = [json.loads(message.value) for message in unpacked_messages]
    assert [(message.key, message.partition) for message in unpacked_messages] == [
        (key, (murmur2(key) & 0x7FFFFFFF) % 3) for key in (b"%d" % n for n in range(1000))
    ]
    assert [prediction["id"] for prediction in expected] == list(range(1000))

    by_count = run_service("by-count", array_size=64)
    by_size = run_service("by-size", array_size=64, client={"max_request_size": 2000})
    for messages in (by_count, by_size):
        assert {(message.key, message.partition) for message in messages} == {(None, 0)}
        assert [
            prediction for message in messages for prediction in json.loads(message.value)
        ] == expected
    assert max(len(json.loads(message.value)) for message in by_count) == 64
    assert 1500 < max(len(message.value) for message in by_size) < 2000
    assert "'sink.array_size' is wrong" in run_service("invalid", array_size=0)


@pytest.mark.parametrize(
    ("max_documents", "max_bytes", "arrays"),
    [
        (2, 100, [b"[1,22]", b"[333333,4]", b"[5]"]),
        (9, 6, [b"[1,22]", b"[333333]", b"[4,5]"]),
        (9, 5, [b"[1]", b"[22]", b"[333333]", b"[4,5]"]),
    ],
)
def test_pack_arrays_fills_up_to_limits(max_documents, max_bytes, arrays):
    assert list(pack_arrays(b"1 22 333333 4 5".split(), max_documents, max_bytes)) == arrays


@pytest.mark.parametrize("partition_count", [1, 12, 2**31 - 1])
def test_compute_partitions_matches_client_murmur2(partition_count):
    rng = random.Random(0)
    keys = [b"", b"\0", b"a\0\0\0\0", *(rng.randbytes(rng.randrange(70)) for _ in range(500))]
    expected = [(murmur2(key) & 0x7FFFFFFF) % partition_count for key in keys]
    assert compute_partitions(keys, partition_count) == expected


def test_backlog_is_merged_by_timestamp_within_max_waiting(topics, start_service):
    test_topics, rows = topics(2), generate_events(30_000)
    with test_topics.open_producer(batch_size=1 << 18, linger_ms=50) as producer:
        for topic, create_record, delay_ms in (
            (test_topics.labels, create_label_record, 100),
            (test_topics.events, remove_label, 0),
        ):
            for row in rows:
                producer.send(
                    topic,
                    json.dumps(create_record(row)).encode(),
                    partition=row["id"] % 2,
                    timestamp_ms=10**12 + row["id"] + delay_ms,
                )
    start_service(test_topics.config(labels={"max_waiting": 150}))
    test_topics.assert_exactly_once(30_000)


def test_aborted_input_is_skipped_without_blocking_other_topics(topics, start_service):
    test_topics, rows = topics(), generate_events(20)
    with test_topics.open_producer(transactional_id=test_topics.group) as producer:
        producer.init_transactions()
        for batch, action in ((rows[:10], "commit"), (rows[10:], "abort")):
            producer.begin_transaction()
            for row in batch:
                producer.send(test_topics.events, json.dumps(remove_label(row)).encode())
            producer.flush()
            getattr(producer, f"{action}_transaction")()
    test_topics.send(test_topics.labels, map(create_label_record, rows[:10]))
    service = start_service(test_topics.config())
    test_topics.assert_exactly_once(10)
    wait_until(lambda: service.get_metric("lag") == 0)


def test_kafka_to_file_and_file_to_kafka_resume_exactly_once(
    topics, start_service, streamens, tmp_path
):
    test_topics, rows = topics(), generate_events(300)
    sink = {"kind": "kafka", "topic": test_topics.events, "bootstrap": test_topics.broker.address}
    to_kafka = write_toml(
        tmp_path / "up.toml", build_file_service_config(state={"path": "up"}) | {"sink": sink}
    )
    to_file = test_topics.config(source={"topics": test_topics.labels}) | {
        "sink": {"kind": "file", "path": "out.jsonl"}
    }
    for start, stop in ((0, 100), (100, 300)):
        (tmp_path / "rows.csv").write_text(as_csv(rows[:stop]))
        assert streamens("run", to_kafka).status == 0
        test_topics.send(test_topics.labels, rows[start:stop])
        service = start_service(to_file)
        wait_until(lambda: service.get_metric("rows_total") == stop)
        service.kill()
    assert test_topics.read(test_topics.events) == read_json_lines(tmp_path / "out.jsonl")
    assert [prediction["id"] for prediction in test_topics.read(test_topics.events)] == list(
        range(300)
    )


def test_sasl_ssl_connects_without_leaking_password(
    topics, start_service, streamens, tmp_path, monkeypatch
):
    test_topics = topics()
    client = {
        "security_protocol": "SASL_SSL",
        "ssl_cafile": str(test_topics.broker.certificate),
        "sasl_mechanism": "PLAIN",
        "sasl_plain_username": USER,
        "sasl_plain_password": "${KAFKA_PASSWORD}",
    }
    tables = test_topics.config(
        source={"bootstrap": test_topics.broker.secure_address, "client": client}
    )
    config = write_toml(tmp_path / "config.toml", tables)
    assert "KAFKA_PASSWORD is not set" in streamens("run", config).error
    monkeypatch.setenv("KAFKA_PASSWORD", "wrong-password")
    error = streamens(
        "run",
        write_toml(
            tmp_path / "short-timeout.toml",
            test_topics.config(
                source=tables["source"] | {"client": client | {"bootstrap_timeout_ms": 1500}}
            ),
        ),
    ).error
    assert ("SASL" in error, "wrong-password" in error) == (True, False)

    monkeypatch.setenv("KAFKA_PASSWORD", PASSWORD)
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(100)))
    publish_result = streamens(
        "publish",
        "rows.csv",
        "--config",
        config,
        "--topic",
        test_topics.events,
        "--label-topic",
        test_topics.labels,
    )
    assert publish_result.status == 0, publish_result.err
    service = start_service(tables)
    test_topics.assert_exactly_once(100)
    service.stop()
    assert not any(
        PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_missing_topic_is_awaited_and_mismatched_shard_by_is_rejected(
    topics, start_service, streamens, tmp_path
):
    test_topics = topics()
    tables = test_topics.config(source={"topics": [f"{test_topics.events}-later"]})
    service = start_service(tables)
    wait_until(lambda: "there is no topic" in service.probe_endpoint("/readyz").text)
    test_topics.send(f"{test_topics.events}-later", generate_events(5))
    wait_until(lambda: service.get_metric("rows_total") == 5)
    mismatched_tables = tables | {"state": {"path": "state", "shard_by": "partition"}}
    assert (
        "another shard_by"
        in streamens("run", write_toml(tmp_path / "other.toml", mismatched_tables)).error
    )


@pytest.mark.parametrize("seed", range(20))
def test_assign_shards_is_balanced_and_sticky(seed):
    rng = random.Random(seed)
    shards, owners = [str(n) for n in range(rng.randint(1, 12))], {}
    for generation in range(10):
        members = rng.sample("abcdef", rng.randint(1, 5))
        previous_assignments = {
            member: (generation, [shard for shard in owners if owners[shard] == member])
            for member in members
        }
        previous_owners, owners = owners, assign_shards(shards, previous_assignments)
        shard_counts = [Counter(owners.values())[member] for member in members]
        assert sorted(owners) == sorted(shards)
        assert max(shard_counts) - min(shard_counts) <= 1
        for member, (_, previous_shards) in previous_assignments.items():
            retained_count = sum(
                owners[shard] == previous_owners[shard] for shard in previous_shards
            )
            assert retained_count == min(len(previous_shards), Counter(owners.values())[member])


def test_assign_shards_prefers_latest_generation():
    assert assign_shards(["all"], {"a": (3, ["all"]), "b": (5, ["all"])}) == {"all": "b"}


@pytest.mark.parametrize("seed", range(10))
def test_merge_sorts_by_timestamp_for_any_fetch_order(seed):
    rng = random.Random(seed)
    timestamps = rng.sample(range(10_000), 300)
    logs = [
        [
            SimpleNamespace(timestamp=timestamp, offset=offset, serialized_value_size=1)
            for offset, timestamp in enumerate(sorted(timestamps[n::3]))
        ]
        for n in range(3)
    ]
    buffers, merged = [PartitionBuffer(0, 0, 100) for _ in logs], []
    while len(merged) < 300:
        buffer, log = rng.choice(list(zip(buffers, logs, strict=True)))
        if fetched := log[buffer.fetch_offset : buffer.fetch_offset + rng.randint(1, 40)]:
            buffer.append_messages(fetched)
            buffer.fetch_offset += len(fetched)
        merged += merge_by_time(buffers, rng.randint(1, 30), DataConfig())
    assert [message.timestamp for message in merged] == sorted(timestamps)
    assert [buffer.next_offset for buffer in buffers] == [100] * 3
