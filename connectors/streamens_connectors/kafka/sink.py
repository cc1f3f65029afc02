"""A Kafka sink. A commit is one transaction, with the snapshot names in its offsets' metadata."""

import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Annotated, Any, override

import kafka
from kafka.structs import TopicPartition
from pydantic import Field

from streamens.connector_api import (
    ONLY_SHARD,
    Commit,
    ConfigError,
    ConfigSection,
    Context,
    Names,
    Options,
    Outputs,
    Sink,
    Source,
)
from streamens_connectors.kafka.client import (
    REQUEST_TIMEOUT_MS,
    ConnectionSettings,
    TopicName,
    close_ignoring_errors,
    close_producer,
    run_in_thread,
    translate_kafka_errors,
    wait_for_result,
)
from streamens_connectors.kafka.json_arrays import pack_arrays
from streamens_connectors.kafka.offsets import (
    build_offsets,
    build_position,
    decode_snapshot_names,
    format_partition_name,
)
from streamens_connectors.kafka.output_topics import OutputTopics, prepare_output_topics
from streamens_connectors.kafka.partitioning import compute_partitions

TRANSACTION_TIMEOUT_MS = 30_000
# The client's transaction calls have no timeout of their own.
COMMIT_TIMEOUT_SECONDS = 25.0
ABORT_TIMEOUT_SECONDS = 2.0
# An upper bound on the protocol overhead of a record batch with one record and its key.
BATCH_OVERHEAD_BYTES = 256


class KafkaSinkSettings(ConfigSection):
    """The `[sink]` table. With a Kafka source, the sink inherits the source's connection.

    array_size : if set, predictions are written as JSON arrays of up to this many items
    """

    topic: TopicName
    events: TopicName | None = None
    rejected: TopicName | None = None
    array_size: Annotated[int, Field(ge=1, strict=True)] | None = None
    bootstrap: Names | None = None
    client: Options = Field(default_factory=dict)


class KafkaSink(Sink):
    """Each shard has its own transactional id, so a new owner fences the previous one at once.

    If the source has no consumer group, the snapshot names are committed with a placeholder
    offset, for a group that has no members.
    """

    Settings = KafkaSinkSettings

    def __init__(self, settings: KafkaSinkSettings, context: Context, source: Source) -> None:
        super().__init__(settings, context, source)
        self._events_topic = settings.events or f"{settings.topic}.events"
        self._rejected_topic = settings.rejected or f"{settings.topic}.rejected"
        self._output_topics = [settings.topic, self._events_topic, self._rejected_topic]
        self._placeholder_partition = TopicPartition(settings.topic, 0)
        self._consumer_group = group = source.get_consumer_group()
        self._group_id = f"streamens.{settings.topic}" if group is None else group.group_id
        bootstrap, client = settings.bootstrap, settings.client
        if group is not None:
            if bootstrap not in (None, group.bootstrap_servers):
                raise ConfigError(
                    "[sink] bootstrap must equal [source] bootstrap: one transaction spans both"
                )
            if overlap := set(self._output_topics) & set(group.topics):
                raise ConfigError(f"the topic {overlap.pop()} is both an input and an output")
            bootstrap, client = group.bootstrap_servers, group.client_options | client
        elif bootstrap is None:
            raise ConfigError("'sink.bootstrap' is missing")
        # Validating again would reject the secrets, which have been expanded by now.
        self._connection = ConnectionSettings.model_construct(bootstrap=bootstrap, client=client)
        self._connection.validate_client_options()
        self._producers: dict[str, Any] = {}
        self._topic_facts = OutputTopics(cluster_id="", allows_null_keys=False)

    @override
    def get_identity(self) -> dict[str, str]:
        return {"group": self._group_id, "cluster": self._topic_facts.cluster_id}

    @override
    def recover_last_commit(self, shard: str) -> Commit:
        if not self._producers:  # A failure may be due to a deleted or reconfigured topic.
            self._topic_facts = prepare_output_topics(self._connection, self._output_topics)
        producer = self._producers[shard] = self._connection.create_client(
            kafka.KafkaProducer,
            {"transaction_timeout_ms": TRANSACTION_TIMEOUT_MS, "retry_backoff_ms": 20},
            transactional_id=f"streamens.{self._group_id}.{shard}",
        )
        initialization = run_in_thread(producer.init_transactions)
        wait_for_result(initialization, COMMIT_TIMEOUT_SECONDS, "start transactions")
        if self._consumer_group is None:
            return Commit(self._fetch_placeholder_snapshot_names(), None)
        offsets = self._consumer_group.fetch_committed_offsets(shard)
        name_lists = [decode_snapshot_names(committed.metadata) for committed in offsets.values()]
        # An offset without snapshot names was reset externally, so no snapshot matches it.
        newest_names = max(name_lists) if name_lists and all(name_lists) else []
        return Commit(newest_names, build_position(offsets))

    def _fetch_placeholder_snapshot_names(self) -> list[str]:
        consumer = self._connection.create_client(
            kafka.KafkaConsumer,
            {},
            group_id=self._group_id,
            enable_auto_commit=False,
            isolation_level="read_committed",
        )
        try:
            with translate_kafka_errors("read the last commit"):
                committed = consumer.committed(
                    self._placeholder_partition, metadata=True, timeout_ms=3 * REQUEST_TIMEOUT_MS
                )
        finally:
            close_ignoring_errors(consumer.close)
        return decode_snapshot_names(committed.metadata) if committed else []

    @override
    def commit(self, commits: Mapping[str, tuple[Commit, Outputs]]) -> None:
        deadline = time.monotonic() + COMMIT_TIMEOUT_SECONDS
        transactions = [
            functools.partial(self._run_transaction, shard, self._producers[shard], commit, outputs)
            for shard, (commit, outputs) in commits.items()
        ]
        for future in list(map(run_in_thread, transactions)):
            wait_for_result(future, max(deadline - time.monotonic(), 1), "commit")

    def _run_transaction(self, shard: str, producer: Any, commit: Commit, outputs: Outputs) -> None:
        if self._consumer_group is None:
            position = {format_partition_name(self._placeholder_partition): 0}
            group_metadata = self._group_id
        else:
            position, group_metadata = commit.position, self._consumer_group.get_group_metadata()
        offsets = build_offsets(position, commit.snapshots)
        producer.begin_transaction()
        try:
            # Offsets are sent first, so that a fenced worker fails before it writes any output.
            producer.send_offsets_to_transaction(offsets, group_metadata)
            self._send_outputs(shard, producer, outputs, commit.snapshots[0])
            producer.commit_transaction()
        except Exception:
            # Without an abort, `read_committed` consumers block until the transaction times out.
            with contextlib.suppress(Exception):
                run_in_thread(producer.abort_transaction).result(ABORT_TIMEOUT_SECONDS)
            raise

    def _send_outputs(self, shard: str, producer: Any, outputs: Outputs, snapshot: str) -> None:
        topic, array_size = self.settings.topic, self.settings.array_size
        # A compacted topic rejects null keys, and keeps one message per key, so keys are unique.
        key_prefix = snapshot.partition(".")[0]
        if array_size is None:
            _send_keyed_by_id(producer, topic, outputs.predictions, outputs.keys)
        else:
            max_bytes = min(producer.config["batch_size"], producer.config["max_request_size"])
            arrays = pack_arrays(outputs.predictions, array_size, max_bytes - BATCH_OVERHEAD_BYTES)
            array_key_prefix = None if self._topic_facts.allows_null_keys else key_prefix
            shard_number = 0 if shard == ONLY_SHARD else int(shard)
            _send_to_partition(producer, topic, list(arrays), shard_number, array_key_prefix)
        _send_to_partition(producer, self._events_topic, outputs.events, 0, f"{key_prefix}/event")
        _send_to_partition(
            producer, self._rejected_topic, outputs.rejected, 0, f"{key_prefix}/rejected"
        )

    @override
    def close(self) -> None:
        # Producers are not reused, because the client would include the offsets of an aborted
        # transaction in the next one.
        producers, self._producers = self._producers, {}
        for producer in producers.values():
            close_producer(producer)


def _count_partitions(producer: Any, topic: str) -> int:
    """Return the partition count. Unlike `send`, this raises if `topic` does not exist."""
    return len(producer.partitions_for(topic))


def _send_keyed_by_id(producer: Any, topic: str, values: list[bytes], ids: list[Any]) -> None:
    if values:
        keys = [str(record_id).encode() for record_id in ids]
        partitions = compute_partitions(keys, _count_partitions(producer, topic))
        send, timestamp_ms = producer.send, int(1000 * time.time())
        for value, key, partition in zip(values, keys, partitions, strict=True):
            send(topic, value, key, None, partition, timestamp_ms)


def _send_to_partition(
    producer: Any, topic: str, values: list[bytes], partition: int, key_prefix: str | None
) -> None:
    """Send `values` in order to `partition`, modulo the partition count of `topic`.

    Each key is "`key_prefix`/INDEX", or null if `key_prefix` is None.
    """
    if values:
        partition %= _count_partitions(producer, topic)
        for index, value in enumerate(values):
            key = None if key_prefix is None else f"{key_prefix}/{index}".encode()
            producer.send(topic, value, key, partition=partition)
