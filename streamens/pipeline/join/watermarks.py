"""The progress of event time: one watermark per partition, and their minimum.

No single record moves a watermark. A small step takes two records, and a jump beyond the tolerance
takes `JUMP_RECORD_COUNT`. A watermark that is too far ahead moves back after `REWIND_ROW_COUNT`.

A source delivers its partitions merged by time, and waits for any that is not at its end offset.
A partition without recent records therefore has no backlog of earlier ones, and counts as idle.
"""

import math
from dataclasses import dataclass, field

from streamens.storage.state import State

TOLERANCE_FRACTION = 0.25  # of `labels.wait`
JUMP_RECORD_COUNT = 8
REWIND_ROW_COUNT = 32
MIN_IDLE_RECORD_COUNT, IDLE_RECORDS_PER_PARTITION = 50, 4


@dataclass(slots=True)
class _Partition:
    """The event time of one partition.

    Attributes
    ----------
    candidate : the highest time within the tolerance, which a second record must confirm
    times_ahead : the times beyond the tolerance, since the last record within it
    rows_behind : the (time, key) of rows before the tolerance, since the last record within it
    last_record_number : the value of `Watermarks._record_count` at the last record
    """

    watermark: float = -math.inf
    candidate: float = -math.inf
    times_ahead: list[float] = field(default_factory=list)
    rows_behind: list[tuple[float, str]] = field(default_factory=list)
    last_record_number: int = 0


class Watermarks:
    """Tracks event time from the times of valid records.

    Attributes
    ----------
    minimum, maximum : over the partitions that are not idle; -inf while unknown
    """

    def __init__(self, timeout_seconds: float) -> None:
        self.minimum = self.maximum = -math.inf
        self._tolerance = TOLERANCE_FRACTION * timeout_seconds
        self._partitions: dict[str, _Partition] = {}
        self._record_count = 0

    def observe_time(self, name: str, time: float, row_key: str | None) -> list[str] | None:
        """Update the partition `name` with a record's finite time. A label has no `row_key`.

        If that moves the watermark back, return the keys of the rows that were behind it.
        """
        partition = self._partitions.get(name) or self._partitions.setdefault(name, _Partition())
        partition.last_record_number = self._record_count = self._record_count + 1
        watermark, tolerance, rewound_keys = partition.watermark, self._tolerance, None
        if watermark == -math.inf:
            partition.watermark, latest = sorted([time, partition.candidate])
            is_near = partition.watermark == -math.inf or latest <= partition.watermark + tolerance
            partition.candidate = latest if is_near else partition.watermark
        elif time > watermark + tolerance:
            self._observe_time_ahead(partition, time)
        elif time >= watermark - tolerance:
            if partition.times_ahead or partition.rows_behind:
                partition.times_ahead, partition.rows_behind = [], []
            if time > partition.candidate:
                partition.watermark, partition.candidate = partition.candidate, time
            elif time > watermark:
                partition.watermark = time
        elif row_key is not None:  # A label often has the time of its row, which is in the past.
            rewound_keys = self._observe_row_behind(partition, time, row_key)

        if len(self._partitions) == 1:
            self.minimum = self.maximum = partition.watermark
        elif self._record_count % len(self._partitions):
            self.minimum = min(self.minimum, partition.watermark)
            self.maximum = max(self.maximum, partition.watermark)
        else:
            self._update_extremes()
        return rewound_keys

    def _observe_time_ahead(self, partition: _Partition, time: float) -> None:
        partition.times_ahead.append(time)
        if len(partition.times_ahead) == JUMP_RECORD_COUNT:
            median = sorted(partition.times_ahead)[JUMP_RECORD_COUNT // 2]
            partition.watermark = partition.candidate = median
            limit = median + self._tolerance
            partition.times_ahead = [later for later in partition.times_ahead if later > limit]
            partition.rows_behind = []

    def _observe_row_behind(self, partition: _Partition, time: float, key: str) -> list[str] | None:
        partition.rows_behind.append((time, key))
        if len(partition.rows_behind) < REWIND_ROW_COUNT:
            return None
        rows, partition.rows_behind, partition.times_ahead = partition.rows_behind, [], []
        partition.watermark = partition.candidate = max(rows)[0]
        return [key for _, key in rows]

    def _update_extremes(self) -> None:
        partitions = self._partitions.values()
        idle_count = max(MIN_IDLE_RECORD_COUNT, IDLE_RECORDS_PER_PARTITION * len(partitions))
        threshold = self._record_count - idle_count
        watermarks = [each.watermark for each in partitions if each.last_record_number > threshold]
        self.minimum, self.maximum = min(watermarks), max(watermarks)

    def get_watermark(self, name: str) -> float:
        return self._partitions[name].watermark

    def get_row_start_time(self, name: str, time: float) -> float:
        """Return the time from which a row's timeout counts, after `observe_time`.

        It is the row's own time, unless that is NaN or too far behind its partition's watermark.
        """
        if math.isnan(time):
            return self.maximum
        watermark = self._partitions[name].watermark
        return time if time >= watermark - self._tolerance else watermark

    def get_state(self) -> State:
        return {
            "minimum": _store_time(self.minimum),
            "maximum": _store_time(self.maximum),
            "record_count": self._record_count,
            "partitions": [
                {
                    "name": name,
                    "watermark": _store_time(partition.watermark),
                    "candidate": partition.candidate,
                    "times_ahead": list(partition.times_ahead),
                    "rows_behind": list(partition.rows_behind),
                    "last_record_number": partition.last_record_number,
                }
                for name, partition in self._partitions.items()
            ],
        }

    def restore_state(self, state: State) -> None:
        self.minimum, self.maximum = _load_time(state["minimum"]), _load_time(state["maximum"])
        self._record_count = state["record_count"]
        for stored in state["partitions"]:
            self._partitions[stored["name"]] = _Partition(
                watermark=_load_time(stored["watermark"]),
                candidate=stored["candidate"],
                times_ahead=list(stored["times_ahead"]),
                rows_behind=[(time, key) for time, key in stored["rows_behind"]],
                last_record_number=stored["last_record_number"],
            )


def _store_time(time: float) -> float | None:
    return None if time == -math.inf else time


def _load_time(stored: float | None) -> float:
    return -math.inf if stored is None else stored
