"""The stored forms of positions, and of the metadata of a committed offset.

A position maps "TOPIC/PARTITION" to an offset, and `TOPICS_KEY` to each topic's `TopicVersion`.
The metadata is "streamens:SNAPSHOT,SNAPSHOT,...", followed by ",topic=NAME/ID/PARTITION_COUNT" for
the offset's own topic and then the shard's others. Kafka deletes a topic's offsets with the topic,
so only the other offsets can show that it was re-created.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kafka.structs import OffsetAndMetadata, TopicPartition

from streamens.connector_api import CommittedOffset, Position

TOPICS_KEY = "$topics"  # A topic name cannot contain "$".
_METADATA_PREFIX = "streamens:"
_TOPIC_SEPARATOR = ",topic="
# This keeps the metadata within the broker's default limit of 4,096 bytes.
MAX_TOPICS_IN_METADATA = 8


class TopicVersion(NamedTuple):
    """What the offsets of a topic refer to. `topic_id` is empty if the broker has no topic ids."""

    topic_id: str
    partition_count: int

    def is_other_topic(self, other: TopicVersion) -> bool:
        return bool(self.topic_id and other.topic_id) and self.topic_id != other.topic_id

    def encode_text(self) -> str:
        return f"{self.topic_id}/{self.partition_count}"

    @classmethod
    def decode_text(cls, text: str) -> TopicVersion:
        topic_id, _, partition_count = text.rpartition("/")
        return cls(topic_id, int(partition_count))


def format_partition_name(partition: Any) -> str:
    """Return "TOPIC/PARTITION", a key of a position, for a `TopicPartition` or a message."""
    return f"{partition.topic}/{partition.partition}"


def _parse_partition_name(name: str) -> Any:
    topic, _, number = name.rpartition("/")
    return TopicPartition(topic, int(number))


def build_offsets(position: Position, snapshot_names: list[str] | None = None) -> dict[Any, Any]:
    """Convert `position` to the mapping that kafka-python's commit methods take."""
    offsets, versions = {}, position.get(TOPICS_KEY, {})
    for name, offset in position.items():
        if not name.startswith("$"):
            partition, metadata = _parse_partition_name(name), ""
            if snapshot_names is not None:
                topics = sorted(versions, key=partition.topic.__ne__)[:MAX_TOPICS_IN_METADATA]
                entries = [f"{topic}/{versions[topic]}" for topic in topics]
                metadata = _METADATA_PREFIX + _TOPIC_SEPARATOR.join(
                    [",".join(snapshot_names), *entries]
                )
            offsets[partition] = OffsetAndMetadata(offset, metadata)
    return offsets


def build_position(offsets: Mapping[str, CommittedOffset]) -> Position | None:
    """Return the position that `build_offsets` converted, or None if `offsets` is empty."""
    if not offsets:
        return None
    topics_with_offsets = {_parse_partition_name(name).topic for name in offsets}
    # Another offset's entry can be outdated, so it must never invalidate a topic's own offsets.
    versions = {
        topic: version
        for name, committed in offsets.items()
        for topic, version in _split_metadata(committed.metadata)[1].items()
        if topic == _parse_partition_name(name).topic or topic not in topics_with_offsets
    }
    return {name: committed.offset for name, committed in offsets.items()} | {TOPICS_KEY: versions}


def decode_snapshot_names(metadata: str | None) -> list[str]:
    """Return the names in `metadata`, or an empty list if streamens did not write it."""
    return _split_metadata(metadata)[0]


def _split_metadata(metadata: str | None) -> tuple[list[str], dict[str, str]]:
    """Return the snapshot names, and the encoded `TopicVersion` by topic."""
    if not metadata or not metadata.startswith(_METADATA_PREFIX):
        return [], {}
    names, *entries = metadata.removeprefix(_METADATA_PREFIX).split(_TOPIC_SEPARATOR)
    return names.split(","), dict(entry.split("/", 1) for entry in entries)
