"""The join's stores of rows and labels, and their size limits."""

import heapq
import itertools
from typing import Final

from streamens.pipeline.config import LabelsConfig
from streamens.pipeline.join.eviction import EvictionSampler
from streamens.storage.segmented_store import Entry, SegmentedStore, SegmentReader, SegmentWriter
from streamens.storage.state import State

# A key made from a record's position has this prefix. An id is stripped, so it cannot have it.
GENERATED_KEY_PREFIX: Final = " "
# The tags of learned labels: where the label came from.
FROM_LABEL_RECORD, FROM_LABELLED_ROW, FROM_DEFAULT = 0, 1, 2
# The tag of a pending row that another run predicted. That prediction is not scored.
IMPORTED = 1
MIN_HEAP_REBUILD_SIZE = 1024


class ExpiringStore(SegmentedStore):
    """A store that can also remove its entries in the order of their times."""

    def __init__(self) -> None:
        super().__init__()
        # (time, sequence, key), including those of removed entries. It is updated on demand.
        self._heap: list[tuple[float, int, str]] = []
        self._first_unqueued_sequence = 0

    def set_entry_time(self, entry: Entry, time: float) -> None:
        super().set_entry_time(entry, time)
        heapq.heappush(self._heap, (time, entry.sequence, entry.key))

    def pop_expired_entry(self, cutoff_time: float) -> Entry | None:
        """Remove and return the earliest entry, if its time is before `cutoff_time`."""
        if self._first_unqueued_sequence < self.next_sequence:
            self._update_heap()
        heap = self._heap
        while heap and heap[0][0] < cutoff_time:
            time, sequence, key = heapq.heappop(heap)
            entry = self.entries.get(key)
            if entry is not None and entry.sequence == sequence and entry.time == time:
                return self.pop_entry(key)
        return None

    def _update_heap(self) -> None:
        if len(self._heap) > 2 * len(self.entries) + MIN_HEAP_REBUILD_SIZE:
            self._heap, self._first_unqueued_sequence = [], 0
        for entry in reversed(self.entries.values()):
            if entry.sequence < self._first_unqueued_sequence:
                break
            heapq.heappush(self._heap, (entry.time, entry.sequence, entry.key))
        self._first_unqueued_sequence = self.next_sequence


class JoinStores:
    """All entries of a join, by key.

    Attributes
    ----------
    rows : the pending rows. An entry's attachment is its emitted prediction.
    labels : the labels whose row has not arrived
    deferred_labels : with a default label, the labels that are buffered until their row expires
    scheduled_rows : the keys of pending rows to learn early. An entry's time is when it is due.
    provisional_labels : the labels with which pending rows have been learned early
    expired_rows : the rows that expired without a true label. A tag is the row's weight factor.
    learned_labels : the most recently learned labels, for detecting duplicates
    prediction_bytes : the size that each row's attachment counts as in `labels.max_waiting_bytes`
    """

    def __init__(self, config: LabelsConfig) -> None:
        self.rows, self.labels = ExpiringStore(), ExpiringStore()
        self.deferred_labels = SegmentedStore()
        self.scheduled_rows, self.provisional_labels = ExpiringStore(), SegmentedStore()
        self.expired_rows = SegmentedStore()
        self.learned_labels = SegmentedStore()
        self.sampler = EvictionSampler(self.rows, config.max_waiting, config.wait is not None)
        self.prediction_bytes = 0
        self._max_entries, self._max_bytes = config.max_waiting, config.max_waiting_bytes
        self._max_expired_rows, self._max_learned_labels = config.max_correctable, config.remember

    def has_capacity(self, keys: list[str], payloads: list[bytes]) -> bool:
        """Return whether these rows fit beside the pending rows."""
        row_count = len(self.rows) + len(keys)
        size = self.rows.byte_count + sum(map(len, keys)) + sum(map(len, payloads))
        size += row_count * self.prediction_bytes
        return row_count <= self._max_entries and size <= self._max_bytes

    def evict_row(self) -> Entry | None:
        """Remove and return a pending row, if the limits are exceeded without any expired row."""
        rows, expired_rows = self.rows, self.expired_rows
        while True:
            row_count = len(rows.entries) + len(expired_rows.entries)
            size = rows.byte_count + expired_rows.byte_count + row_count * self.prediction_bytes
            if row_count <= self._max_entries and size <= self._max_bytes:
                return None
            if not expired_rows.entries:
                return rows.pop_entry(self.sampler.select_entry_to_evict().key)
            expired_rows.pop_oldest_entry()

    def evict_label(self) -> Entry | None:
        """Remove and return the oldest pending label, if the limits are exceeded."""
        labels = self.labels
        if len(labels.entries) <= self._max_entries and labels.byte_count <= self._max_bytes:
            return None
        return labels.pop_oldest_entry()

    def pop_provisional_label(self, key: str) -> bytes | None:
        """Unschedule a row that has left `rows`, and return the label it was learned with."""
        self.scheduled_rows.pop_entry(key)
        entry = self.provisional_labels.pop_entry(key)
        return None if entry is None else entry.payload

    def put_expired_row(self, entry: Entry, weight_factor: float) -> Entry:
        """Store and return a copy of a row that has been removed from `rows`."""
        store = self.expired_rows
        copy = store.put_entry(
            entry.key, entry.time, entry.payload, entry.fingerprints, int(weight_factor)
        )
        copy.attachment = b"" if entry.tag == IMPORTED else entry.attachment
        while len(store.entries) > self._max_expired_rows:
            store.pop_oldest_entry()
        return copy

    def put_learned_label(self, key: str, label: bytes, fingerprints: bytes, tag: int) -> None:
        store = self.learned_labels
        store.put_entry(key, 0.0, label, fingerprints, tag)
        while len(store.entries) > self._max_learned_labels:
            store.pop_oldest_entry()

    def put_new_learned_labels(
        self, keys: list[str], labels: list[bytes], fingerprints: list[bytes], tag: int
    ) -> None:
        store = self.learned_labels
        store.put_new_entries(keys, itertools.repeat(0.0), labels, fingerprints, tag)
        excess_count = max(len(store) - self._max_learned_labels, 0)
        store.pop_entries(list(itertools.islice(store.entries, excess_count)))

    def replace_entry_times(self, old_time: float, new_time: float) -> None:
        """Give `new_time` to every pending row and label that has `old_time`."""
        for store in self.rows, self.labels:
            for entry in store.entries.values():
                if entry.time == old_time:
                    store.set_entry_time(entry, new_time)

    def import_pending_entries(self, other: JoinStores) -> None:
        """Copy the pending rows and labels of another run, except rows without an id."""
        for source, target in (
            (other.rows, self.rows),
            (other.labels, self.labels),
            (other.deferred_labels, self.deferred_labels),
            (other.scheduled_rows, self.scheduled_rows),
            (other.provisional_labels, self.provisional_labels),
        ):
            for key, entry in source.entries.items():
                if not key.startswith(GENERATED_KEY_PREFIX):
                    copy = target.put_entry(
                        key, entry.time, entry.payload, entry.fingerprints, IMPORTED
                    )
                    copy.attachment = entry.attachment

    def _get_stores(self) -> dict[str, SegmentedStore]:
        """Return the stores by stored name."""
        return {
            "pending_rows": self.rows,
            "pending_labels": self.labels,
            "deferred_labels": self.deferred_labels,
            "scheduled_rows": self.scheduled_rows,
            "provisional_labels": self.provisional_labels,
            "expired_rows": self.expired_rows,
            "learned_labels": self.learned_labels,
        }

    def get_segment_names(self) -> list[str]:
        return [name for store in self._get_stores().values() for name in store.get_segment_names()]

    def get_state(self, write_segment: SegmentWriter) -> State:
        return {
            "stores": {
                name: store.get_state(write_segment) for name, store in self._get_stores().items()
            },
            "sampler": self.sampler.get_state(),
            "prediction_bytes": self.prediction_bytes,
        }

    def restore_state(self, state: State, read_segment: SegmentReader) -> None:
        for name, store in self._get_stores().items():
            # All retained snapshots may share a segment, and learned labels only detect duplicates.
            store.restore_state(state["stores"][name], read_segment, store is self.learned_labels)
        self.sampler.restore_state(state["sampler"])
        self.prediction_bytes = state["prediction_bytes"]
