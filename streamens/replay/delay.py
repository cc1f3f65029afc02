"""Simulated label delay, by a number of rows or by each row's `data.label_time`."""

import abc
import heapq
import math
from collections import deque
from collections.abc import Iterable
from typing import override

import numpy as np

from streamens.codecs.config import DataConfig
from streamens.data.table import ABSENT, Column, Table
from streamens.data.values import Label
from streamens.errors import ConfigError, quote_value
from streamens.pipeline.label_aliases import LabelAliases
from streamens.pipeline.records import RecordBatch, RecordSource


class DelayQueue[Item]:
    """A FIFO queue that releases each row's item `delay_rows` rows later."""

    def __init__(self, delay_rows: int) -> None:
        self._delay_rows = delay_rows
        self._items: deque[Item | None] = deque()

    def push_items(self, items: Iterable[Item | None]) -> list[Item | None]:
        """Append one item per row, None for a row without one, and return the items now due.

        The result is aligned with the end of `items`: its last item is due after the last row.
        """
        queue = self._items
        queue.extend(items)
        return [queue.popleft() for _ in range(len(queue) - self._delay_rows)]

    def flush(self) -> list[Item]:
        """Remove and return the remaining items, at the end of the stream."""
        items = [item for item in self._items if item is not None]
        self._items.clear()
        return items


# A label's join key, its value, and its event time or NaN.
type DelayedLabel = tuple[str, Label, float]
# A label that is due, after the index of the record that it follows, which may be -1.
type DueLabel = tuple[int, DelayedLabel]


class LabelDelay(abc.ABC):
    """Moves the labels of decoded records into later, label-only records.

    Rows and labels are joined on generated keys, so the input's ids need not be unique.
    """

    def __init__(self) -> None:
        self._label_count = 0
        self._label_aliases = LabelAliases()

    @abc.abstractmethod
    def _schedule_labels(
        self, records: RecordBatch, rows: list[int], labels: list[tuple[str, Label] | None]
    ) -> list[DueLabel]:
        """Store the key and label of each of `rows`, and return the labels that are now due."""

    @abc.abstractmethod
    def _pop_remaining_labels(self) -> list[DelayedLabel]: ...

    def delay_labels(self, records: RecordBatch) -> RecordBatch:
        """Return `records` without their rows' labels, interleaved with the labels that are due."""
        self._label_aliases = records.label_aliases
        is_row = ~(records.label_only | records.learn_only)
        is_row[list(records.table.row_errors)] = False
        rows = np.flatnonzero(is_row).tolist()
        keys, labels = list(records.join_keys), records.labels.to_list()
        removed_labels: list[tuple[str, Label] | None] = []
        for row in rows:
            if (label := labels[row]) is None:
                removed_labels.append(None)
            else:
                self._label_count += 1
                keys[row], labels[row] = f"row {self._label_count}", None
                removed_labels.append((keys[row], label))
        due = self._schedule_labels(records, rows, removed_labels)
        keys += [label[0] for _, label in due]
        labels += [label[1] for _, label in due]

        # A label record copies its other fields from any valid row.
        record_count = len(records)
        positions = np.array([*range(record_count), *(row for row, _ in due)], np.int64)
        order = positions.argsort(kind="stable")
        source_rows = np.append(np.arange(record_count), np.array(rows[:1] * len(due), np.int64))
        delayed, is_due = records.select_rows(source_rows[order]), order >= record_count
        delayed.join_keys = list(map(keys.__getitem__, order.tolist()))
        delayed.labels = Column.from_values(labels).take(order)
        delayed.has_id &= ~(
            is_due | (is_row & (records.labels.codes != ABSENT))[source_rows[order]]
        )
        delayed.label_only |= is_due
        delayed.times = np.append(records.times, [label[2] for _, label in due])[order]
        delayed.get_source = lambda row: records.get_source(max(int(positions[order[row]]), 0))
        return delayed

    def flush(self) -> RecordBatch:
        """Return the remaining labels at the end of the stream, so that every row is scored."""
        remaining = self._pop_remaining_labels()
        keys, record_count = [key for key, _, _ in remaining], len(remaining)
        return RecordBatch(
            table=Table([], np.empty((record_count, 0))),
            ids=keys,
            join_keys=keys,
            has_id=np.zeros(record_count, np.bool_),
            labels=Column.from_values([label for _, label, _ in remaining]),
            label_only=np.ones(record_count, np.bool_),
            learn_only=np.zeros(record_count, np.bool_),
            times=np.array([time for _, _, time in remaining], np.float64),
            weights=np.ones(record_count),
            label_aliases=self._label_aliases,
            get_source=lambda _: RecordSource("the end of the input", ""),
        )


class RowCountDelay(LabelDelay):
    """The label of row i arrives directly after row i + `delay_rows`."""

    def __init__(self, delay_rows: int) -> None:
        super().__init__()
        self._queue = DelayQueue[tuple[str, Label]](delay_rows)

    @override
    def _schedule_labels(
        self, records: RecordBatch, rows: list[int], labels: list[tuple[str, Label] | None]
    ) -> list[DueLabel]:
        due = self._queue.push_items(labels)
        return [
            (row, (*label, math.nan))
            for row, label in zip(rows[len(rows) - len(due) :], due, strict=True)
            if label is not None
        ]

    @override
    def _pop_remaining_labels(self) -> list[DelayedLabel]:
        return [(*label, math.nan) for label in self._queue.flush()]


class LabelTimeDelay(LabelDelay):
    """A label arrives before the first later row whose time is at least its `data.label_time`.

    Without a label time, it never arrives.
    """

    def __init__(self) -> None:
        super().__init__()
        self._heap: list[tuple[float, int, DelayedLabel]] = []
        self._sequence = 0

    @override
    def _schedule_labels(
        self, records: RecordBatch, rows: list[int], labels: list[tuple[str, Label] | None]
    ) -> list[DueLabel]:
        assert records.label_times is not None
        heap, due = self._heap, []
        times, label_times = records.times[rows].tolist(), records.label_times[rows].tolist()
        for row, label, time, label_time in zip(rows, labels, times, label_times, strict=True):
            while heap and heap[0][0] <= time:
                due.append((row - 1, heapq.heappop(heap)[2]))
            if label is not None and not math.isnan(label_time):
                self._sequence += 1
                heapq.heappush(heap, (label_time, self._sequence, (*label, label_time)))
        return due

    @override
    def _pop_remaining_labels(self) -> list[DelayedLabel]:
        remaining, self._heap = sorted(self._heap), []
        return [label for _, _, label in remaining]


def create_label_delay(data: DataConfig, delay_rows: int) -> LabelDelay | None:
    """Return the delay that `data.label_time` or `delay_rows` specifies, if either does."""
    if data.label_time is None:
        return RowCountDelay(delay_rows) if delay_rows else None
    if delay_rows:
        raise ConfigError(
            "--delay and [data] label_time are mutually exclusive; "
            f"to use --delay, put {quote_value(data.label_time)} in [data] ignore"
        )
    if data.time is None:
        raise ConfigError("[data] label_time needs [data] time, the event time of each row")
    return LabelTimeDelay()
