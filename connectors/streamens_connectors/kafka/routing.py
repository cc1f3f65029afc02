"""Detection of producers that map the same key to different partitions.

A worker sees only its own shards, so it cannot look for a label's row in the others. Instead it
infers the partitioner from the keys of a shard, and counts the keys that it would send elsewhere.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streamens_connectors.kafka.partitioning import compute_partitions

SAMPLE_SIZE = 512  # keys per topic
MIN_MISROUTED_COUNT, MIN_MISROUTED_FRACTION = 3, 0.02
# The keys of an unrelated partitioner reach this with a probability under exp(-21), or 1e-9.
MIN_LOG_LIKELIHOOD_RATIO = 21.0


def _compute_crc32_partitions(keys: list[bytes], partition_count: int) -> list[int]:
    return [checksum % partition_count for checksum in map(zlib.crc32, keys)]


# The defaults of the Java client and kafka-python, and of librdkafka.
_PARTITIONERS: dict[str, Callable[[list[bytes], int], list[int]]] = {
    "murmur2": compute_partitions,
    "crc32": _compute_crc32_partitions,
}


class KeySample:
    """The recent message keys of each topic in the shard `partition_number`."""

    def __init__(self, partition_number: int) -> None:
        self._partition_number = partition_number
        self._keys: dict[str, deque[bytes]] = {}
        self._has_new_keys = False

    def add_messages(self, topic: str, messages: Sequence[Any]) -> None:
        # An odd stride includes both kinds of message if rows and labels alternate.
        sampled = messages[:: 2 * len(messages) // SAMPLE_SIZE | 1]
        keys = self._keys.setdefault(topic, deque(maxlen=SAMPLE_SIZE))
        keys.extend(message.key for message in sampled if message.key)
        self._has_new_keys = True

    def find_misrouted_keys(self, partition_counts: Mapping[str, int]) -> dict[str, Any] | None:
        """Return the details of the worst topic, or None if all agree or no message was added."""
        if not self._has_new_keys:
            return None
        self._has_new_keys = False
        keys_by_topic = {topic: list(set(keys)) for topic, keys in self._keys.items() if keys}
        match_counts = {
            (topic, name): partitioner(keys, partition_counts[topic]).count(self._partition_number)
            for topic, keys in keys_by_topic.items()
            for name, partitioner in _PARTITIONERS.items()
        }
        ratios = {
            (topic, name): _compute_log_likelihood_ratio(
                match_count, len(keys_by_topic[topic]), 1 / partition_counts[topic]
            )
            for (topic, name), match_count in match_counts.items()
        }
        if max(ratios.values(), default=0) < MIN_LOG_LIKELIHOOD_RATIO:
            return None
        reference_topic, partitioner_name = max(ratios, key=ratios.__getitem__)
        fractions = {
            topic: misrouted_count / len(keys)
            for topic, keys in keys_by_topic.items()
            if (misrouted_count := len(keys) - match_counts[topic, partitioner_name])
            >= max(MIN_MISROUTED_COUNT, MIN_MISROUTED_FRACTION * len(keys))
        }
        if not fractions:
            return None
        topic = max(fractions, key=fractions.__getitem__)
        return {
            "topic": topic,
            "fraction": round(fractions[topic], 3),
            "partitioner": partitioner_name,
            "reference_topic": reference_topic,
        }


def _compute_log_likelihood_ratio(match_count: int, key_count: int, chance: float) -> float:
    """Return the evidence that keys match more often than with the probability `chance`."""
    if match_count <= chance * key_count:
        return 0.0
    outcomes = (match_count, chance), (key_count - match_count, 1 - chance)
    return sum(
        count * math.log(count / key_count / probability)
        for count, probability in outcomes
        if count
    )
