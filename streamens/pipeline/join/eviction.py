"""Selection of the pending row to evict when the buffer is full.

If the label delay exceeds the buffer's capacity, FIFO eviction drops every row before its label
arrives. Instead, each key is hashed to a level: half of all keys have level 0, a quarter level 1,
and so on. Lower levels are evicted first, so a uniform sample of rows survives any delay.
"""

import math
import zlib
from collections import deque

from streamens.storage.segmented_store import Entry, SegmentedStore
from streamens.storage.state import State

LEVEL_COUNT = 33


def _compute_level(key: str) -> int:
    # The multiplication removes the regular patterns that CRC-32 has on consecutive ids.
    return 32 - (zlib.crc32(key.encode()) * 0x9E3779B1 & 0xFFFFFFFF).bit_length()


class EvictionSampler:
    """Selects entries of `store` to evict, and weights the survivors to compensate.

    `has_timeout` means that the join expires rows whose label never arrives. Without it, the
    sampler first evicts rows that are older than the estimated maximum label delay.
    """

    def __init__(self, store: SegmentedStore, capacity: int, has_timeout: bool) -> None:
        self._store = store
        self._decay = 1 - 1 / capacity
        self._has_timeout = has_timeout
        # For each level, the sequence number up to which its entries have been evicted.
        self._last_evicted_sequences: list[int] = []
        # In rows: a decaying maximum of twice the observed delay. None until the first match.
        self._max_label_delay: float | None = None
        self._level_queues: list[deque[Entry]] = []
        self._first_unqueued_sequence = 0
        self._rebuild_after_sequence = -1

    def get_state(self) -> State:
        return {
            "last_evicted_sequences": self._last_evicted_sequences,
            "max_label_delay": self._max_label_delay,
        }

    def restore_state(self, state: State) -> None:
        self._last_evicted_sequences = list(state["last_evicted_sequences"])
        self._max_label_delay = state["max_label_delay"]

    def record_match(self, entry: Entry, next_sequence: int) -> float:
        """Update the delay estimate, and return the inverse of the row's sampling probability.

        `next_sequence` is that of the store when the label arrived.
        """
        bound = 2.0 * (next_sequence - entry.sequence)
        decayed = (self._max_label_delay or 0.0) * self._decay
        self._max_label_delay = decayed if decayed > bound else bound
        return self.compute_weight_factor(entry)

    def compute_weight_factor(self, entry: Entry) -> float:
        """Return the inverse of the probability that a row has not been evicted so far."""
        last_evicted = self._last_evicted_sequences
        if not last_evicted or last_evicted[0] < entry.sequence:
            return 1.0
        return 2.0 ** sum(sequence >= entry.sequence for sequence in last_evicted)

    def record_unmatched_label(self) -> None:
        """Raise the delay estimate, since the label's row may have been evicted too early."""
        if self._max_label_delay is not None:
            self._max_label_delay += 2.0

    def select_entry_to_evict(self) -> Entry:
        store, max_delay = self._store, self._max_label_delay
        if self._has_timeout or max_delay is None:
            max_delay = math.inf
        oldest = store.get_oldest_entry()
        if store.next_sequence - oldest.sequence > max_delay:
            return oldest
        self._update_queues()
        for level, queue in enumerate(self._level_queues):
            while queue:
                entry = queue.popleft()
                if store.entries.get(entry.key) is entry:
                    self._record_eviction(level, entry.sequence)
                    return entry
        raise AssertionError("a pending row is missing from the level queues")

    def _record_eviction(self, level: int, sequence: int) -> None:
        last_evicted = self._last_evicted_sequences
        last_evicted += [-1] * (level + 1 - len(last_evicted))
        for lower_level in range(level + 1):
            last_evicted[lower_level] = max(last_evicted[lower_level], sequence)

    def _update_queues(self) -> None:
        """Enqueue new entries lazily, and periodically rebuild the queues to drop removed ones."""
        store = self._store
        if store.next_sequence > self._rebuild_after_sequence:
            self._level_queues = [deque() for _ in range(LEVEL_COUNT)]
            self._first_unqueued_sequence = 0
            self._rebuild_after_sequence = store.next_sequence + 4 * len(store)
        for entry in store.get_entries_since(self._first_unqueued_sequence):
            self._level_queues[_compute_level(entry.key)].append(entry)
        self._first_unqueued_sequence = store.next_sequence
