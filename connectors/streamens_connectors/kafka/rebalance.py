"""Passing rebalance events from the client's I/O thread to the poll loop."""

from collections import deque
from typing import Any, NamedTuple

import kafka


class PartitionsAssigned(NamedTuple):
    partitions: set[Any]
    group_metadata: Any


class PartitionsRevoked:
    """All partitions were revoked or lost, and a new assignment is pending."""


class RebalanceListener(kafka.ConsumerRebalanceListener):
    """Queues rebalance events. It runs on the I/O thread, where blocking client calls raise."""

    def __init__(self, consumer: Any, events: RebalanceEvents) -> None:
        self._consumer = consumer
        self._events = events

    def on_partitions_revoked(self, revoked: Any) -> None:
        self._events.append(PartitionsRevoked())

    def on_partitions_assigned(self, assigned: Any) -> None:
        self._consumer.pause(*assigned)
        for partition in assigned:
            self._consumer.seek(partition, 0)  # A placeholder until the shard is recovered.
        # The metadata is captured here because a consumer that exceeds `max_poll_interval_ms`
        # later reports generation -1, and the broker does not fence commits with that generation.
        self._events.append(PartitionsAssigned(set(assigned), self._consumer.group_metadata()))


type RebalanceEvents = deque[PartitionsAssigned | PartitionsRevoked]
