"""A sticky, balanced consumer group assignor that gives all partitions of a shard to one member."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from kafka.protocol.consumer.metadata import (
    ConsumerProtocolAssignment,
    ConsumerProtocolSubscription,
)

from streamens.connector_api import ONLY_SHARD

# The group generation of a member's last assignment, and the shards that it got then.
type PreviousAssignment = tuple[int, list[str]]


def get_shard_name(partition_number: int, shard_by: str) -> str:
    return ONLY_SHARD if shard_by == "none" else str(partition_number)


def assign_shards(
    shards: Sequence[str], previous_assignments: Mapping[str, PreviousAssignment]
) -> dict[str, str]:
    """Return the member id that owns each shard. `previous_assignments` has every member.

    Members keep their shards as far as balance allows, and a later generation takes precedence.
    """
    min_count, remainder = divmod(len(shards), len(previous_assignments))
    owners: dict[str, str] = {}
    shard_counts = dict.fromkeys(sorted(previous_assignments), 0)
    for member in sorted(shard_counts, key=lambda member: -previous_assignments[member][0]):
        max_count = min_count + (remainder > 0)
        for shard in previous_assignments[member][1]:
            if shard in shards and shard not in owners and shard_counts[member] < max_count:
                owners[shard] = member
                shard_counts[member] += 1
        remainder -= shard_counts[member] > min_count
    for shard in shards:
        if shard not in owners:
            owners[shard] = min(shard_counts, key=shard_counts.__getitem__)
            shard_counts[owners[shard]] += 1
    return owners


class ShardAssignor(AbstractPartitionAssignor):
    def __init__(self, shard_by: str) -> None:
        self._shard_by = shard_by
        self._previous_assignment: PreviousAssignment = (-1, [])

    @property
    def name(self) -> str:
        # With `shard_by` in the protocol name, the broker rejects a member with another value.
        return f"streamens-{self._shard_by}"

    def metadata(self, topics: Any) -> Any:
        user_data = json.dumps(self._previous_assignment).encode()
        return ConsumerProtocolSubscription(0, sorted(topics), user_data)

    def on_assignment(self, assignment: Any, generation: int) -> None:
        shards = {get_shard_name(number, self._shard_by) for _, number in assignment.partitions()}
        self._previous_assignment = (generation, sorted(shards))

    def assign(self, cluster: Any, members: Any) -> dict[str, Any]:
        partitions_by_shard = defaultdict(list)
        subscriptions = {member.member_id: set(member.metadata.topics) for member in members}
        for topic in set().union(*subscriptions.values()):
            for number in cluster.partitions_for_topic(topic) or ():
                partitions_by_shard[get_shard_name(number, self._shard_by)].append((topic, number))
        previous_assignments = {
            member.member_id: json.loads(bytes(member.metadata.user_data)) for member in members
        }
        owners = assign_shards(sorted(partitions_by_shard), previous_assignments)
        assignments: dict[str, dict[str, list[int]]] = {
            member_id: defaultdict(list) for member_id in subscriptions
        }
        for shard, member_id in owners.items():
            for topic, number in sorted(partitions_by_shard[shard]):
                # Subscriptions differ between members during a rolling config change.
                if topic in subscriptions[member_id]:
                    assignments[member_id][topic].append(number)
        return {
            member_id: ConsumerProtocolAssignment(0, sorted(numbers_by_topic.items()), b"")
            for member_id, numbers_by_topic in assignments.items()
        }
