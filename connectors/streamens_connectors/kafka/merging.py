"""Merging of a shard's partitions by time, which keeps labels near their rows in a backlog."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamens.connector_api import DataConfig, read_message_times

MAX_BUFFER_BYTES = 2 << 20
# A message is merged at the earliest time among this many messages, starting with itself. A
# shorter run of messages that are dated ahead therefore cannot hold back their partition.
LOOKAHEAD_MESSAGES = 16

type Times = NDArray[np.float64]

_get_timestamp, _get_value_size = attrgetter("timestamp"), attrgetter("serialized_value_size")


@dataclass
class PartitionBuffer:
    """The messages of one partition that have been fetched but not yet delivered.

    next_offset : the next offset to deliver
    fetch_offset : the consumer's position, which also advances past transaction markers
    end_offset : the partition's end offset at the last query
    stop_offset : while committed messages are being repeated, the committed offset
    timestamps : Kafka's timestamp of each message, or NaN if it has none
    event_times : the `data.time` of each of the first messages, or NaN; parsed on demand
    has_event_times : whether any message so far had one
    """

    next_offset: int
    fetch_offset: int
    end_offset: int
    stop_offset: int | None = None
    messages: list[Any] = field(default_factory=list)
    timestamps: Times = field(default_factory=lambda: np.empty(0))
    event_times: Times = field(default_factory=lambda: np.empty(0))
    has_event_times: bool = False

    def append_messages(self, messages: list[Any]) -> None:
        timestamps = np.fromiter(map(_get_timestamp, messages), np.float64, len(messages))
        self.messages += messages
        self.timestamps = np.append(self.timestamps, np.where(timestamps < 0, np.nan, timestamps))

    def parse_event_times(self, data: DataConfig) -> None:
        """Extend `event_times` to all messages."""
        if payloads := [message.value for message in self.messages[len(self.event_times) :]]:
            times = read_message_times(payloads, data)
            self.event_times = np.append(self.event_times, times)
            self.has_event_times |= not np.isnan(times).all()

    def pop_messages(self, count: int) -> list[Any]:
        popped, self.messages = self.messages[:count], self.messages[count:]
        self.timestamps, self.event_times = self.timestamps[count:], self.event_times[count:]
        self.next_offset = self.messages[0].offset if self.messages else self.fetch_offset
        return popped

    def is_full(self, max_messages: int) -> bool:
        # Bytes are limited too, because one message can be an array of thousands of records.
        return (
            len(self.messages) >= max_messages
            or sum(map(_get_value_size, self.messages)) >= MAX_BUFFER_BYTES
        )

    def count_deliverable(self) -> int:
        """Return the number of messages before `stop_offset` whose merge time is final."""
        count = len(self.messages)
        if self.has_backlog:
            return 0 if self.is_blocking_merge else max(count - LOOKAHEAD_MESSAGES + 1, 1)
        if self.stop_offset is None:
            return count
        return sum(message.offset < self.stop_offset for message in self.messages)

    @property
    def has_backlog(self) -> bool:
        """Whether the broker has deliverable messages that have not been fetched."""
        limit = self.end_offset if self.stop_offset is None else self.stop_offset
        return self.fetch_offset < limit

    @property
    def is_blocking_merge(self) -> bool:
        """Whether nothing can be merged until more of this partition has been fetched."""
        return self.has_backlog and not self.is_full(LOOKAHEAD_MESSAGES)


def merge_by_time(
    buffers: Sequence[PartitionBuffer], max_messages: int, data: DataConfig
) -> list[Any]:
    """Pop the oldest messages, up to the time before which no unfetched message can fall."""
    if len(buffers) == 1 and buffers[0].stop_offset is None:
        return buffers[0].pop_messages(max_messages)
    if any(buffer.is_blocking_merge for buffer in buffers):
        for buffer in buffers:
            buffer.pop_messages(0)  # Advances `next_offset` past transaction markers.
        return []
    merge_times = [
        _compute_merge_times(times)[: buffer.count_deliverable()]
        for buffer, times in zip(buffers, _select_times(buffers, data), strict=True)
    ]
    watermark = min(
        (t[-1] for buffer, t in zip(buffers, merge_times, strict=True) if buffer.has_backlog),
        default=math.inf,
    )
    candidate_times = [times[times <= watermark][:max_messages] for times in merge_times]
    order = np.concatenate(candidate_times).argsort(kind="stable")[:max_messages]
    buffer_indices = np.repeat(np.arange(len(buffers)), list(map(len, candidate_times)))[order]
    counts = np.bincount(buffer_indices, minlength=len(buffers)).tolist()
    messages = [
        message
        for buffer, count in zip(buffers, counts, strict=True)
        for message in buffer.pop_messages(count)
    ]
    # Each buffer contributed a prefix, so a stable sort of those prefixes reproduces `order`.
    popped_times = np.concatenate(
        [times[:count] for times, count in zip(candidate_times, counts, strict=True)]
    )
    return [messages[index] for index in popped_times.argsort(kind="stable").tolist()]


def _select_times(buffers: Sequence[PartitionBuffer], data: DataConfig) -> list[Times]:
    """Return the event times if every partition with messages has any, or else the timestamps."""
    if data.time is not None:
        for buffer in buffers:
            buffer.parse_event_times(data)
        if all(buffer.has_event_times for buffer in buffers if buffer.messages):
            return [buffer.event_times for buffer in buffers]
    return [buffer.timestamps for buffer in buffers]


def _compute_merge_times(times: Times) -> Times:
    """Return ascending times, so that sorting by them preserves the partition's order."""
    padded = np.append(times, np.full(LOOKAHEAD_MESSAGES, np.nan))
    earliest = np.fmin.reduce(sliding_window_view(padded, LOOKAHEAD_MESSAGES), axis=1)[:-1]
    return np.maximum.accumulate(np.nan_to_num(earliest, nan=-math.inf))
