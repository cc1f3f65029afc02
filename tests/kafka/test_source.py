"""`KafkaSource` against a real broker: compression codecs, and message keys and headers."""

import contextlib
import json
import time

import pytest
from kafka.record import MemoryRecords

from streamens.connector_api import ONLY_SHARD, Context, DataConfig, Delivery
from streamens_connectors.files.source import FileSource, FileSourceSettings
from streamens_connectors.kafka.source import KafkaSource, KafkaSourceSettings
from tests.events import generate_events
from tests.processes import write_toml

pytestmark = pytest.mark.xdist_group("kafka")

# The codec ids in the attributes of a record batch.
CODEC_IDS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}


def create_source(test_topics):
    settings = KafkaSourceSettings(
        bootstrap=test_topics.broker.address, topics=test_topics.events, group=test_topics.group
    )
    return KafkaSource(settings, Context(DataConfig()))


def read_batches(source, message_count):
    batches, deadline = [], time.monotonic() + 120
    with contextlib.closing(source):
        while sum(map(len, batches)) < message_count:
            assert time.monotonic() < deadline, f"read {sum(map(len, batches))} messages"
            for item in source.poll(200, 0.2):
                if isinstance(item, Delivery):
                    batches.append(item.records)
                elif item.shards:
                    source.seek(ONLY_SHARD, None)
    return batches


def collect_field(batches, field_name):
    return [value for batch in batches for value in getattr(batch, field_name)]


def read_stored_codec_ids(test_topics):
    """Return the codec ids of the record batches in the broker's log for the input topic."""
    (log_path,) = test_topics.broker.directory.glob(f"data/{test_topics.events}-0/*.log")
    records = MemoryRecords(log_path.read_bytes())
    return {batch.compression_type for batch in iter(records.next_batch, None)}


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_compressed_topic_is_read(topics, codec):
    test_topics = topics()
    payloads = [json.dumps(row).encode() for row in generate_events(1000)]
    with test_topics.open_producer(compression_type=codec, linger_ms=200) as producer:
        for payload in payloads:
            producer.send(test_topics.events, payload)
    batches = read_batches(create_source(test_topics), len(payloads))
    assert collect_field(batches, "payloads") == payloads
    assert CODEC_IDS[codec] in read_stored_codec_ids(test_topics)


def test_message_metadata_is_delivered_and_recorded(topics, streamens, tmp_path):
    test_topics = topics()
    expected = {
        "payloads": [b'{"a": 1}', b'{"a": 2}', None],
        "keys": [b"\xff\x00", None, b"deleted"],
        "headers": [[("trace", b"\x80"), ("trace", b"2")], [], [("empty", b"")]],
        "times": [1_700_000_000.5, 1_700_000_001.0, 1_700_000_002.0],
        "source_locations": [f"{test_topics.events}/0/{offset}" for offset in range(3)],
    }
    with test_topics.open_producer() as producer:
        for payload, key, headers, seconds, _ in zip(*expected.values(), strict=True):
            producer.send(test_topics.events, payload, key, headers, 0, int(1000 * seconds))
    config_path = write_toml(tmp_path / "config.toml", test_topics.config())
    assert streamens("record", config_path, "recording.jsonl").status == 0
    recording_settings = FileSourceSettings(path=str(tmp_path / "recording.jsonl"))

    for source in create_source(test_topics), FileSource(recording_settings, Context(DataConfig())):
        batches = read_batches(source, 3)
        actual = {name: collect_field(batches, name) for name in expected}
        actual["headers"] = list(map(list, actual["headers"]))
        assert actual == expected
