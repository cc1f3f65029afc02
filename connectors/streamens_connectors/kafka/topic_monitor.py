"""Detection of re-created input topics, and of partitioning that separates labels from rows."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import kafka.errors

from streamens.connector_api import (
    ONLY_SHARD,
    Position,
    SourceEvent,
    SourceEventKind,
    UnavailableError,
)
from streamens_connectors.kafka.client import (
    REQUEST_TIMEOUT_MS,
    ConnectionSettings,
    close_ignoring_errors,
    run_in_thread,
    wait_for_result,
)
from streamens_connectors.kafka.offsets import TOPICS_KEY, TopicVersion
from streamens_connectors.kafka.routing import KeySample

# An event about a persistent problem is repeated at this interval, so that its alert stays active.
EVENT_REPEAT_SECONDS = 1800.0


class TopicMonitor:
    """Tracks the version of `topics` that each shard's offsets refer to, and collects events."""

    def __init__(self, connection: ConnectionSettings, topics: list[str]) -> None:
        self._connection = connection
        self._topics = topics
        self._admin: Any = None
        self._last_event_times: dict[tuple[str, SourceEventKind], float] = {}
        self.clear_shards()

    def clear_shards(self) -> None:
        self._versions: dict[str, dict[str, TopicVersion]] = {}  # by shard and topic
        self._key_samples: dict[str, KeySample] = {}  # by shard
        self._events: dict[str, list[SourceEvent]] = defaultdict(list)  # by shard

    def close(self) -> None:
        self.clear_shards()
        admin, self._admin = self._admin, None
        if admin is not None:
            close_ignoring_errors(admin.close)

    def _fetch_versions(self) -> dict[str, TopicVersion]:
        """Return the existing topics. The consumer's own metadata can be several seconds old."""
        self._admin = self._admin or self._connection.create_admin_client()
        request = run_in_thread(functools.partial(self._admin.describe_topics, self._topics))
        return {
            topic["name"]: TopicVersion(str(topic.get("topic_id") or ""), len(topic["partitions"]))
            for topic in wait_for_result(request, REQUEST_TIMEOUT_MS / 1000, "describe the topics")
            if topic["error_code"] == kafka.errors.NoError.errno
        }

    def start_shard(self, shard: str, topics: set[str], position: Position | None) -> None:
        """Record the current versions of `topics`, and report changes since `position`."""
        current_versions = self._fetch_versions()
        if missing_topics := topics - current_versions.keys():
            raise UnavailableError(f"Kafka: the topic {min(missing_topics)} does not exist")
        self._versions[shard] = {topic: current_versions[topic] for topic in sorted(topics)}
        for topic, stored, current in self._pair_versions(shard, position):
            if stored.is_other_topic(current):
                details = {"topic": topic, "before": stored.topic_id, "after": current.topic_id}
                self._events[shard].append(SourceEvent(SourceEventKind.TOPIC_RECREATED, details))
            elif shard != ONLY_SHARD and stored.partition_count < current.partition_count:
                counts = {"before": stored.partition_count, "after": current.partition_count}
                event = SourceEvent(SourceEventKind.PARTITIONS_ADDED, {"topic": topic} | counts)
                self._events[shard].append(event)
        if shard != ONLY_SHARD:
            self._key_samples[shard] = KeySample(int(shard))

    def _pair_versions(
        self, shard: str, position: Position | None
    ) -> list[tuple[str, TopicVersion, TopicVersion]]:
        """Return (topic, stored version, current version) for the topics that have both."""
        stored_versions = (position or {}).get(TOPICS_KEY, {})
        return [
            (topic, TopicVersion.decode_text(stored_versions[topic]), version)
            for topic, version in self._versions[shard].items()
            if topic in stored_versions
        ]

    def select_valid_offsets(self, shard: str, position: Position | None) -> dict[str, int]:
        """Return the offsets of `position`, without those of topics that were since re-created."""
        prefixes = tuple(
            f"{topic}/"
            for topic, stored, current in self._pair_versions(shard, position)
            if stored.is_other_topic(current)
        )
        return {
            name: offset
            for name, offset in (position or {}).items()
            if not name.startswith(("$", *prefixes))
        }

    def get_position_entries(self, shard: str) -> dict[str, Any]:
        versions = self._versions[shard]
        return {TOPICS_KEY: {topic: version.encode_text() for topic, version in versions.items()}}

    def check_topic_ids(self) -> dict[str, TopicVersion]:
        """Return the current versions. Raise `UnavailableError` if a shard's topic was deleted.

        Fetches name their topic, so they continue in a re-created one at the old offset.
        """
        current_versions = self._fetch_versions() if self._versions else {}
        for versions in self._versions.values():
            for topic, version in versions.items():
                if topic not in current_versions:
                    raise UnavailableError(f"Kafka: the topic {topic} was deleted")
                if version.is_other_topic(current_versions[topic]):
                    raise UnavailableError(f"Kafka: the topic {topic} was re-created")
        return current_versions

    def sample_keys(self, messages_by_partition: Mapping[Any, Sequence[Any]]) -> None:
        for partition, messages in messages_by_partition.items():
            if sample := self._key_samples.get(str(partition.partition)):
                sample.add_messages(partition.topic, messages)

    def check_topics(self) -> None:
        """Call `check_topic_ids`, and report partitioning that separates labels from rows."""
        counts = {topic: item.partition_count for topic, item in self.check_topic_ids().items()}
        # Shard 0 always exists, so exactly one worker reports this.
        if "0" in self._key_samples and len(set(counts.values())) > 1:
            self._report_persistent(
                "0", SourceEventKind.PARTITION_COUNTS_DIFFER, {"topics": counts}
            )
        for shard, sample in self._key_samples.items():
            if details := sample.find_misrouted_keys(counts):
                self._report_persistent(shard, SourceEventKind.KEYS_MISROUTED, details)

    def _report_persistent(self, shard: str, kind: SourceEventKind, details: Any) -> None:
        now = time.monotonic()
        if now - self._last_event_times.get((shard, kind), -math.inf) >= EVENT_REPEAT_SECONDS:
            self._last_event_times[shard, kind] = now
            self._events[shard].append(SourceEvent(kind, details))

    def pop_events(self, shard: str) -> list[SourceEvent]:
        return self._events.pop(shard, [])
