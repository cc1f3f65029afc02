"""A Kafka source, whose shards are distributed among the members of a consumer group."""

import contextlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, override

import kafka
import kafka.errors
from kafka.structs import TopicPartition
from pydantic import Field

from streamens.connector_api import (
    STRING_AS_LIST,
    Assignment,
    CommittedOffset,
    ConfigError,
    ConsumerGroup,
    Context,
    Delivery,
    Position,
    SnapshotError,
    Source,
    SourceEvent,
    UnavailableError,
)
from streamens_connectors.kafka.assignor import ShardAssignor, get_shard_name
from streamens_connectors.kafka.client import (
    REQUEST_TIMEOUT_MS,
    ConnectionSettings,
    TopicName,
    close_ignoring_errors,
    translate_kafka_errors,
)
from streamens_connectors.kafka.merging import PartitionBuffer, merge_by_time
from streamens_connectors.kafka.messages import build_messages
from streamens_connectors.kafka.offset_queries import query_offsets
from streamens_connectors.kafka.offsets import build_offsets, format_partition_name
from streamens_connectors.kafka.private_api import disable_topic_auto_creation
from streamens_connectors.kafka.rebalance import (
    PartitionsAssigned,
    PartitionsRevoked,
    RebalanceEvents,
    RebalanceListener,
)
from streamens_connectors.kafka.topic_monitor import TopicMonitor

logger = logging.getLogger(__name__)

END_OFFSETS_INTERVAL_SECONDS = 2.0
# The client discards a join that completes between two polls, so a joining consumer polls with a
# long timeout, several times in a row.
JOIN_POLL_TIMEOUT_MS, JOIN_POLL_COUNT = 1000, 5
MIN_JOIN_TIMEOUT_SECONDS = 30.0
MAX_POLL_INTERVAL_MS = 3_600_000
_CONSUMER_DEFAULTS = {
    "session_timeout_ms": 8000,
    "heartbeat_interval_ms": 1000,
    "max_poll_interval_ms": 60_000,
    "metadata_max_age_ms": 5000,
    "fetch_max_wait_ms": 100,
}


class KafkaSourceSettings(ConnectionSettings):
    topics: Annotated[list[TopicName], STRING_AS_LIST, Field(min_length=1)]
    group: Annotated[str, Field(min_length=1)]


class KafkaSource(Source, ConsumerGroup):
    Settings = KafkaSourceSettings
    has_times = True

    def __init__(self, settings: KafkaSourceSettings, context: Context) -> None:
        super().__init__(settings, context)
        settings.validate_client_options()
        self.group_id = settings.group
        self.topics = list(dict.fromkeys([*settings.topics, *context.label_topics]))
        self.bootstrap_servers, self.client_options = settings.bootstrap, settings.client
        self._consumer: Any = None
        self._group_metadata: Any = None  # None while there is no assignment
        self._rebalance_events: RebalanceEvents = deque()
        self._partitions: dict[str, list[Any]] = {}  # by shard
        self._buffers: dict[str, dict[Any, PartitionBuffer]] = {}  # by shard and partition
        self._end_offsets_at_seek: dict[Any, int] = {}
        self._poll_interval_ms = (_CONSUMER_DEFAULTS | settings.client)["max_poll_interval_ms"]
        self._last_poll_time = self._last_refresh_time = self._join_start_time = 0.0
        self._missing_topics: list[str] = []
        self._has_connected = False
        self._topic_monitor = TopicMonitor(settings, self.topics)

    def _connect_consumer(self) -> None:
        is_observer = self.context.observer
        try:
            self._consumer = consumer = self.settings.create_client(
                kafka.KafkaConsumer,
                _CONSUMER_DEFAULTS,
                group_id=None if is_observer else self.group_id,
                enable_auto_commit=False,
                auto_offset_reset="none",
                isolation_level="read_committed",
                partition_assignment_strategy=[ShardAssignor(self.context.shard_by)],
                max_poll_interval_ms=self._poll_interval_ms,
            )
        except UnavailableError as error:
            if self._has_connected:
                raise
            # A failure of the first connection is probably a wrong address, so it is not retried.
            raise ConfigError(str(error)) from None
        self._has_connected = True
        disable_topic_auto_creation(consumer)
        # A new queue, because the previous consumer's listener can still append to its own.
        self._rebalance_events = deque()
        listener = RebalanceListener(consumer, self._rebalance_events)
        self._last_poll_time = self._join_start_time = time.monotonic()
        with translate_kafka_errors("list topics"):
            self._missing_topics = self._find_missing_topics(self.topics)
            if not is_observer:
                consumer.subscribe(self.topics, listener=listener)
            elif self._missing_topics:
                raise ConfigError(f"there is no topic {self._missing_topics[0]}")
            else:
                partitions = [
                    TopicPartition(topic, number)
                    for topic in self.topics
                    for number in consumer.partitions_for_topic(topic)
                ]
                consumer.assign(partitions)
                listener.on_partitions_assigned(consumer.assignment())
        if self._missing_topics:
            logger.warning(
                "waiting for topics that do not exist yet", extra={"topics": self._missing_topics}
            )

    def _find_missing_topics(self, topics: list[str]) -> list[str]:
        existing_topics = self._consumer.topics()
        return [topic for topic in topics if topic not in existing_topics]

    @override
    def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        self._partitions, self._buffers, self._group_metadata = {}, {}, None
        self._topic_monitor.close()
        if consumer is not None:
            self._adjust_poll_interval()
            close_ignoring_errors(lambda: consumer.close(autocommit=False, timeout_ms=2000))

    def _adjust_poll_interval(self) -> float:
        """Return the milliseconds since the last poll, and raise the poll interval if it is less.

        Otherwise a batch that takes longer than the interval would be retried forever.
        """
        now = time.monotonic()
        gap_ms, self._last_poll_time = 1000 * (now - self._last_poll_time), now
        if gap_ms > self._poll_interval_ms:
            self._poll_interval_ms = min(int(3 * gap_ms), MAX_POLL_INTERVAL_MS)
            logger.warning(
                "raising the poll interval", extra={"milliseconds": self._poll_interval_ms}
            )
        return gap_ms

    @override
    def poll(self, max_records: int, timeout: float) -> Sequence[Assignment | Delivery]:
        if self._consumer is None:
            self._connect_consumer()
        gap_ms = self._adjust_poll_interval()
        active_interval_ms = self._consumer.config["max_poll_interval_ms"]
        if self._poll_interval_ms != active_interval_ms:
            raise UnavailableError(
                f"Kafka: {gap_ms:.0f} ms between polls exceeded "
                f"max_poll_interval_ms={active_interval_ms}; "
                f"reconnecting with max_poll_interval_ms={self._poll_interval_ms}"
            )
        if not self._rebalance_events:
            self._fill_buffers(max_records, timeout)
        if self._rebalance_events:
            self._wait_for_assignment()
            return [self._apply_rebalance_events()]
        self._refresh_end_offsets()
        deliveries = []
        for shard, buffers_by_partition in self._buffers.items():
            buffers, is_repeating = list(buffers_by_partition.values()), self.is_repeating(shard)
            max_messages = max(max_records // len(self._buffers), 1)
            if records := merge_by_time(buffers, max_messages, self.context.data):
                deliveries.append(Delivery(shard, build_messages(records), is_repeating))
            if is_repeating and all(
                buffer.next_offset >= (buffer.stop_offset or 0) for buffer in buffers
            ):
                for buffer in buffers:
                    buffer.stop_offset = None
        return deliveries

    def _get_all_buffers(self) -> dict[Any, PartitionBuffer]:
        return {
            partition: buffer
            for buffers in self._buffers.values()
            for partition, buffer in buffers.items()
        }

    def _fill_buffers(self, max_records: int, timeout: float) -> None:
        consumer, buffers = self._consumer, self._get_all_buffers()
        capacity = max(2 * max_records // max(len(buffers), 1), 500)
        full_partitions = {
            partition for partition, buffer in buffers.items() if buffer.is_full(capacity)
        }
        if self._group_metadata is None:
            timeout_ms: float = JOIN_POLL_TIMEOUT_MS
        elif any(buffer.is_blocking_merge for buffer in buffers.values()):
            timeout_ms = max(1000 * timeout, 10)  # The merge is blocked until that fetch returns.
        else:
            timeout_ms = (
                0 if any(buffer.messages for buffer in buffers.values()) else 1000 * timeout
            )
        try:
            with self._translate_poll_errors("read"):
                consumer.pause(*full_partitions)
                consumer.resume(*buffers.keys() - full_partitions)
                records_by_partition = consumer.poll(timeout_ms, max_records)
                if not self._rebalance_events:
                    self._topic_monitor.sample_keys(records_by_partition)
                    for partition, records in records_by_partition.items():
                        buffers[partition].append_messages(records)
                    for partition, buffer in buffers.items():
                        fetch_offset = consumer.position(partition, REQUEST_TIMEOUT_MS)
                        buffer.fetch_offset = fetch_offset or buffer.fetch_offset
        except UnavailableError, KeyError:
            # During a rebalance, calls for revoked partitions are expected to fail.
            if not self._rebalance_events:
                raise
        self._last_poll_time = time.monotonic()

    @contextlib.contextmanager
    def _translate_poll_errors(self, action: str) -> Iterator[None]:
        """Raise a fatal error where a retry cannot succeed, and otherwise `UnavailableError`."""
        with translate_kafka_errors(action):
            try:
                yield
            except kafka.errors.OffsetOutOfRangeError as error:
                self._topic_monitor.check_topic_ids()
                raise SnapshotError(
                    f"unread messages are no longer in Kafka ({error}). To continue without them, "
                    "reset the group's offsets and run `streamens restore CONFIG LATEST_SNAPSHOT`"
                ) from None
            except kafka.errors.InconsistentGroupProtocolError:
                raise ConfigError(
                    f"the group {self.group_id} has members with another shard_by, "
                    "or that are not streamens"
                ) from None
            except kafka.errors.UnsupportedCodecError as error:
                raise ConfigError(f"install the codec that the topic uses: {error}") from None

    def _wait_for_assignment(self) -> None:
        """Poll up to `JOIN_POLL_COUNT` times while the latest event is a revocation."""
        for _ in range(JOIN_POLL_COUNT):
            if isinstance(self._rebalance_events[-1], PartitionsRevoked):
                with self._translate_poll_errors("join the group"):
                    self._consumer.poll(JOIN_POLL_TIMEOUT_MS)
        self._last_poll_time = time.monotonic()

    def _apply_rebalance_events(self) -> Assignment:
        """Drain the event queue, discard all buffers, and return the latest assignment."""
        latest_event = None
        while self._rebalance_events:
            latest_event = self._rebalance_events.popleft()
        self._buffers, self._partitions = {}, defaultdict(list)
        self._topic_monitor.clear_shards()
        self._group_metadata, self._join_start_time = None, time.monotonic()
        if not isinstance(latest_event, PartitionsAssigned):
            return Assignment([], final=False)
        partitions, self._group_metadata = latest_event
        if self._group_metadata.generation_id < 0 and not self.context.observer:
            raise UnavailableError("Kafka: the worker was removed from its group while joining")
        for partition in sorted(partitions, key=self._get_merge_priority):
            shard = get_shard_name(partition.partition, self.context.shard_by)
            self._partitions[shard].append(partition)
        return Assignment(list(self._partitions))

    def _get_merge_priority(self, partition: Any) -> tuple[int, int]:
        """Return the sort key for equal timestamps: the order of `topics`, then the partition."""
        return self.topics.index(partition.topic), partition.partition

    def _refresh_end_offsets(self) -> None:
        """Update the lag periodically. This also detects a dead broker, which `poll` does not."""
        now = time.monotonic()
        if now - self._last_refresh_time < END_OFFSETS_INTERVAL_SECONDS:
            return
        if self._group_metadata is None:
            timeout = max(MIN_JOIN_TIMEOUT_SECONDS, self._poll_interval_ms / 1000 + 5)
            if now - self._join_start_time > timeout:
                raise UnavailableError(
                    f"Kafka: cannot join the consumer group {self.group_id} within {timeout:.0f} s"
                )
            return
        buffers = self._get_all_buffers()
        self._topic_monitor.check_topics()
        with translate_kafka_errors("reach the broker"):
            partitions = list(buffers) or [self._find_probe_partition()]
            end_offsets = query_offsets(
                self._consumer.end_offsets, partitions, REQUEST_TIMEOUT_MS // 2
            )
        for partition in end_offsets.keys() & buffers.keys():
            buffers[partition].end_offset = end_offsets[partition]
        self._last_refresh_time = self._last_poll_time = time.monotonic()

    def _find_probe_partition(self) -> Any:
        """Return an existing partition, with which a worker without shards checks the broker."""
        if self._missing_topics:
            self._missing_topics = self._find_missing_topics(self._missing_topics)
        for topic in self.topics:
            if topic not in self._missing_topics:
                return TopicPartition(topic, 0)
        raise UnavailableError(f"Kafka: there is no topic {self._missing_topics[0]} yet")

    @override
    def get_consumer_group(self) -> ConsumerGroup:
        return self

    @override
    def get_group_metadata(self) -> Any:
        return self._group_metadata

    @override
    def fetch_committed_offsets(self, shard: str) -> dict[str, CommittedOffset]:
        offsets = {}
        with translate_kafka_errors("read the group's offsets"):
            for partition in self._partitions[shard]:
                committed = self._consumer.committed(
                    partition, metadata=True, timeout_ms=3 * REQUEST_TIMEOUT_MS
                )
                if committed is not None:
                    name = format_partition_name(partition)
                    offsets[name] = CommittedOffset(committed.offset, committed.metadata)
        return offsets

    @override
    def prepare_commit(self) -> None:
        self._topic_monitor.check_topic_ids()

    @override
    def pop_events(self, shard: str) -> list[SourceEvent]:
        return self._topic_monitor.pop_events(shard)

    @override
    def acknowledge_commit(self, position: Position) -> None:
        # Only lag monitors read these offsets, so a failure is harmless.
        with contextlib.suppress(kafka.errors.KafkaError):
            self._consumer.commit(build_offsets(position), REQUEST_TIMEOUT_MS // 5)

    @override
    def seek(self, shard: str, position: Position | None, until: Position | None = None) -> None:
        consumer, partitions, buffers = self._consumer, self._partitions[shard], {}
        monitor = self._topic_monitor
        monitor.start_shard(shard, {partition.topic for partition in partitions}, until or position)
        offsets = monitor.select_valid_offsets(shard, position)
        stop_offsets = monitor.select_valid_offsets(shard, until)
        with translate_kafka_errors("find the partitions' offsets"):
            start_offsets = query_offsets(consumer.beginning_offsets, partitions)
            end_offsets = query_offsets(consumer.end_offsets, partitions)
            for partition in partitions:
                name = format_partition_name(partition)
                offset = offsets.get(name, start_offsets[partition])
                stop_offset = None if until is None else stop_offsets.get(name, offset)
                if stop_offset is not None:
                    # Expired messages can be skipped here, because their outputs are committed.
                    offset = min(max(offset, start_offsets[partition]), stop_offset)
                try:
                    consumer.seek(partition, offset)
                except ValueError, KeyError:
                    raise UnavailableError("Kafka: the group rebalanced during recovery") from None
                buffers[partition] = PartitionBuffer(
                    offset, offset, end_offsets[partition], stop_offset
                )
        self._buffers[shard] = buffers
        self._end_offsets_at_seek.update(end_offsets)

    @override
    def find_position_at_time(self, shard: str, seconds: float) -> Position:
        partitions = self._partitions[shard]
        with translate_kafka_errors("look up offsets by time"):
            # This waits for leaders first, because `offsets_for_times` omits a partition with none.
            end_offsets = query_offsets(self._consumer.end_offsets, partitions)
            timestamps = dict.fromkeys(partitions, max(1000 * seconds, 0))
            matches = self._consumer.offsets_for_times(timestamps)
        return {
            format_partition_name(partition): (
                match.offset if (match := matches.get(partition)) else end_offsets[partition]
            )
            for partition in partitions
        }

    @override
    def has_caught_up(self, shard: str) -> bool:
        return all(
            buffer.next_offset >= self._end_offsets_at_seek[partition]
            for partition, buffer in self._buffers[shard].items()
        )

    @override
    def get_position(self, shard: str) -> Position:
        return {
            format_partition_name(partition): buffer.next_offset
            for partition, buffer in self._buffers[shard].items()
        } | self._topic_monitor.get_position_entries(shard)

    @override
    def is_repeating(self, shard: str) -> bool:
        return any(buffer.stop_offset is not None for buffer in self._buffers[shard].values())

    @override
    def get_lag(self, shard: str) -> int:
        buffers = self._buffers[shard].values()
        return sum(max(buffer.end_offset - buffer.next_offset, 0) for buffer in buffers)
