"""An ordered key-value store that is saved incrementally, as immutable segments.

A snapshot lists the store's segments, each with a bitmap of the entries that are still live.
A segment stores its entries by column:

    sequences : (entries,) int64, ascending
    times : (entries,) float64
    tags : (entries,) int64
    keys, payloads, fingerprints, attachments : uint8, each a MessagePack array of the entries
"""

import bisect
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count, repeat, takewhile
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamens.errors import DamagedSnapshotError
from streamens.storage.state import State

logger = logging.getLogger(__name__)

MAX_SEGMENT_ENTRIES = 32_768
# The compaction budget of one commit, which bounds the commit's duration.
MAX_REWRITTEN_ENTRIES = 2 * MAX_SEGMENT_ENTRIES
MIN_LIVE_FRACTION = 0.25

type SegmentWriter = Callable[[State], str]  # stores a segment and returns its name
type SegmentReader = Callable[[str], State]


class Entry(msgspec.Struct, gc=False):
    """A value in a store, which interprets only `key` and `sequence`.

    `attachment` may be set after insertion, but not after the next `get_state` call.
    """

    key: str
    sequence: int
    time: float
    payload: bytes
    fingerprints: bytes = b""
    tag: int = 0
    attachment: bytes = b""


@dataclass
class _Segment:
    name: str | None  # None until it is written
    entries: list[Entry]
    sequences: NDArray[np.int64]
    live_mask: NDArray[np.bool_]
    is_modified: bool = False

    @classmethod
    def from_entries(cls, entries: list[Entry]) -> Self:
        sequences = np.array([entry.sequence for entry in entries], np.int64)
        return cls(None, entries, sequences, np.ones(len(entries), np.bool_))

    @classmethod
    def from_state(cls, name: str, state: State, live_bitmap: NDArray[np.uint8]) -> Self:
        entries = list(
            map(
                Entry,
                msgspec.msgpack.decode(state["keys"], type=list[str]),
                state["sequences"].tolist(),
                state["times"].tolist(),
                msgspec.msgpack.decode(state["payloads"], type=list[bytes]),
                msgspec.msgpack.decode(state["fingerprints"], type=list[bytes]),
                state["tags"].tolist(),
                msgspec.msgpack.decode(state["attachments"], type=list[bytes]),
                strict=True,
            )
        )
        live_mask = np.unpackbits(live_bitmap, count=len(entries)).astype(np.bool_)
        return cls(name, entries, state["sequences"], live_mask)

    def get_state(self) -> State:
        return {
            "sequences": self.sequences,
            "times": np.array([entry.time for entry in self.entries], np.float64),
            "keys": _pack_column([entry.key for entry in self.entries]),
            "payloads": _pack_column([entry.payload for entry in self.entries]),
            "fingerprints": _pack_column([entry.fingerprints for entry in self.entries]),
            "tags": np.array([entry.tag for entry in self.entries], np.int64),
            "attachments": _pack_column([entry.attachment for entry in self.entries]),
        }

    def get_live_entries(self) -> list[Entry]:
        return [self.entries[index] for index in np.flatnonzero(self.live_mask).tolist()]

    @property
    def live_count(self) -> int:
        return int(np.count_nonzero(self.live_mask))


def _pack_column(values: list[Any]) -> NDArray[np.uint8]:
    return np.frombuffer(msgspec.msgpack.encode(values), np.uint8)


class SegmentedStore:
    """Entries by key, in insertion order. Each insertion gets the next sequence number."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, Entry] = OrderedDict()
        self.next_sequence = 0
        self.byte_count = 0  # of keys and payloads
        self._first_unsaved_sequence = 0
        self._segments: list[_Segment] = []
        self._removed_sequences: list[int] = []  # of saved entries, since the last save

    def __len__(self) -> int:
        return len(self.entries)

    def put_entry(
        self, key: str, time: float, payload: bytes, fingerprints: bytes = b"", tag: int = 0
    ) -> Entry:
        """Append an entry, and remove any earlier entry with the same key."""
        if key in self.entries:
            self.pop_entry(key)
        entry = self.entries[key] = Entry(key, self.next_sequence, time, payload, fingerprints, tag)
        self.next_sequence += 1
        self.byte_count += len(key) + len(payload)
        return entry

    def pop_entry(self, key: str) -> Entry | None:
        entry = self.entries.pop(key, None)
        if entry is not None:
            self.byte_count -= len(key) + len(entry.payload)
            if entry.sequence < self._first_unsaved_sequence:
                self._removed_sequences.append(entry.sequence)
        return entry

    def put_new_entries(
        self,
        keys: list[str],
        times: Iterable[float],
        payloads: list[bytes],
        fingerprints: list[bytes],
        tag: int = 0,
    ) -> list[Entry]:
        """Append entries whose keys are distinct and not in the store."""
        sequences = count(self.next_sequence)
        entries = list(map(Entry, keys, sequences, times, payloads, fingerprints, repeat(tag)))
        self.entries.update(zip(keys, entries, strict=True))
        self.next_sequence += len(keys)
        self.byte_count += sum(map(len, keys)) + sum(map(len, payloads))
        return entries

    def pop_entries(self, keys: list[str]) -> list[Entry]:
        """Remove entries whose keys are distinct and in the store."""
        entries, limit = list(map(self.entries.pop, keys)), self._first_unsaved_sequence
        self.byte_count -= sum(map(len, keys)) + sum([len(entry.payload) for entry in entries])
        self._removed_sequences += [entry.sequence for entry in entries if entry.sequence < limit]
        return entries

    def pop_oldest_entry(self) -> Entry | None:
        return self.pop_entry(next(iter(self.entries)))

    def set_entry_time(self, entry: Entry, time: float) -> None:
        """Change the time of a live entry. If it has been saved, its segment is written again."""
        entry.time = time
        if entry.sequence < self._first_unsaved_sequence:
            index = bisect.bisect_left(
                self._segments, entry.sequence, key=lambda segment: segment.sequences[-1]
            )
            self._segments[index].is_modified = True

    def get_oldest_entry(self) -> Entry:
        return next(iter(self.entries.values()))

    def get_entries_since(self, sequence: int) -> list[Entry]:
        """Return the entries whose sequence number is at least `sequence`, oldest first."""
        newest_first = reversed(self.entries.values())
        return list(takewhile(lambda entry: entry.sequence >= sequence, newest_first))[::-1]

    def get_segment_names(self) -> list[str]:
        return [segment.name for segment in self._segments if segment.name]

    def get_state(self, write_segment: SegmentWriter) -> State:
        """Write the new and compacted segments, and return the state that refers to them."""
        removed = np.sort(np.array(self._removed_sequences, np.int64))
        for segment in self._segments:
            start, stop = np.searchsorted(removed, segment.sequences[[0, -1]] + [0, 1])
            segment.live_mask[np.searchsorted(segment.sequences, removed[start:stop])] = False
        unsaved = self.get_entries_since(self._first_unsaved_sequence)
        self._segments += [
            _Segment.from_entries(unsaved[offset : offset + MAX_SEGMENT_ENTRIES])
            for offset in range(0, len(unsaved), MAX_SEGMENT_ENTRIES)
        ]
        self._removed_sequences, self._first_unsaved_sequence = [], self.next_sequence

        self._compact_segments()
        for segment in self._segments:
            if segment.name is None or segment.is_modified:
                segment.name, segment.is_modified = write_segment(segment.get_state()), False
        return {
            "next_sequence": self.next_sequence,
            "segments": [
                {"name": segment.name, "live_bitmap": np.packbits(segment.live_mask)}
                for segment in self._segments
            ],
        }

    def _compact_segments(self) -> None:
        """Drop empty segments, rewrite sparse ones, and merge small adjacent ones.

        Without merging, a low-volume stream would accumulate one segment per commit.
        """
        compacted: list[_Segment] = []
        budget = MAX_REWRITTEN_ENTRIES
        for segment in self._segments:
            if not segment.live_count:
                continue
            is_sparse = segment.live_count < MIN_LIVE_FRACTION * len(segment.entries)
            if is_sparse and segment.live_count <= budget:
                budget -= segment.live_count
                segment = _Segment.from_entries(segment.get_live_entries())
            while compacted and compacted[-1].live_count <= 2 * segment.live_count:
                merged_count = compacted[-1].live_count + segment.live_count
                if merged_count > min(MAX_SEGMENT_ENTRIES // 4, budget):
                    break
                entries = compacted.pop().get_live_entries() + segment.get_live_entries()
                segment = _Segment.from_entries(entries)
                budget -= merged_count
            compacted.append(segment)
        self._segments = compacted

    def restore_state(
        self, state: State, read_segment: SegmentReader, skips_damaged: bool = False
    ) -> None:
        """Load `state` and its segments into an empty store.

        With `skips_damaged`, the entries of a damaged segment are dropped with a warning.
        """
        self.next_sequence = self._first_unsaved_sequence = state["next_sequence"]
        for reference in state["segments"]:
            name = reference["name"]
            try:
                segment = _Segment.from_state(name, read_segment(name), reference["live_bitmap"])
            except DamagedSnapshotError as error:
                if not skips_damaged:
                    raise
                logger.warning("continuing without the entries of a damaged segment: %s", error)
                continue
            self._segments.append(segment)
            self.entries.update((entry.key, entry) for entry in segment.get_live_entries())
        self.byte_count = sum(len(key) + len(entry.payload) for key, entry in self.entries.items())
