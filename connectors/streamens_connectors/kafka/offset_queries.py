"""Offset queries that wait for the election of a partition's leader."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from streamens.connector_api import UnavailableError
from streamens_connectors.kafka.client import REQUEST_TIMEOUT_MS
from streamens_connectors.kafka.offsets import format_partition_name

RETRY_DELAY_SECONDS = 0.2


def query_offsets(
    query: Callable[[Sequence[Any], int], dict[Any, int]],
    partitions: Sequence[Any],
    timeout_ms: int = REQUEST_TIMEOUT_MS,
) -> dict[Any, int]:
    """Call a consumer's `beginning_offsets` or `end_offsets` until all `partitions` have a leader.

    kafka-python raises `KeyError` if only some of them have one.
    """
    deadline = time.monotonic() + timeout_ms / 1000
    while True:
        try:
            return query(partitions, timeout_ms)
        except KeyError as error:
            if error.args[0] not in partitions:
                raise
            if time.monotonic() >= deadline:
                name = format_partition_name(error.args[0])
                raise UnavailableError(f"Kafka: the partition {name} has no leader") from None
        time.sleep(RETRY_DELAY_SECONDS)
