"""Incremental storage of named buffers as a chain of immutable blobs: a base, then deltas.

Changes are found by comparison with a copy of the buffers as last written, one 8-byte word at a
time, so a scattered update costs little more than its own size. A blob has, by buffer key:

    bitmap : uint8, a Zstandard frame with one bit per word of the buffer
    words : uint64, the words whose bit is set

A word in a later blob overrides the same word in an earlier one.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np
import zstandard

from streamens.storage.large_values import Words
from streamens.storage.state import State

MAX_CHAIN_LENGTH = 16
# The limit on the words in a chain's blobs, as a multiple of the words in the buffers.
MAX_SIZE_RATIO = 2
# A merge also includes each further blob that multiplies its size by at most this factor. Blob
# sizes then decrease geometrically, so a word is rewritten a logarithmic number of times.
MAX_MERGE_GROWTH = 3
_UNWRITTEN = 255  # a blob index above all others

type BlobWriter = Callable[[State], str]  # stores a blob and returns its name
type BlobReader = Callable[[str], State]


class Buffers(dict[str, Words]):
    """Buffers by key. They do not change while this object is referenced."""


class _Blob(NamedTuple):
    name: str
    word_count: int


class _TrackedBuffer:
    """A copy of a buffer, and for each word the index of the blob that has its current value."""

    def __init__(self, word_count: int) -> None:
        self.words = np.zeros(word_count, np.uint64)
        self.blob_indices = np.full(word_count, _UNWRITTEN, np.uint8)

    def update_words(self, words: Words) -> None:
        """Copy `words`, and mark those that are new or changed as unwritten."""
        if len(words) != len(self.words):
            resized, common = _TrackedBuffer(len(words)), slice(min(len(words), len(self.words)))
            resized.words[common] = self.words[common]
            resized.blob_indices[common] = self.blob_indices[common]
            self.words, self.blob_indices = resized.words, resized.blob_indices
        is_changed = words != self.words
        # Indexing is much slower than copying, so a mostly changed buffer is written whole.
        is_mostly_changed = 2 * np.count_nonzero(is_changed) > len(words)
        changed = slice(None) if is_mostly_changed else np.flatnonzero(is_changed)
        self.words[changed] = words[changed]
        self.blob_indices[changed] = _UNWRITTEN

    def create_delta(self, blob_index: int) -> State | None:
        """Assign to blob `blob_index` all words that no earlier blob has, and return them."""
        is_included = self.blob_indices >= blob_index
        if not is_included.any():
            return None
        included = slice(None) if is_included.all() else np.flatnonzero(is_included)
        self.blob_indices[included] = blob_index
        bitmap = zstandard.compress(np.packbits(is_included).tobytes(), level=1)
        return {"bitmap": np.frombuffer(bitmap, np.uint8), "words": self.words[included]}

    def apply_delta(self, delta: State, blob_index: int) -> None:
        """Invert `create_delta`. Words beyond the buffer's current length are ignored."""
        word_count = len(self.words)
        with zstandard.ZstdDecompressor().stream_reader(delta["bitmap"].tobytes()) as reader:
            bitmap = np.frombuffer(reader.read((word_count + 7) // 8), np.uint8)
        is_included = np.unpackbits(bitmap, count=word_count).view(np.bool_)
        included = slice(None) if is_included.all() else np.flatnonzero(is_included)
        self.words[included] = delta["words"][: np.count_nonzero(is_included)]
        self.blob_indices[included] = blob_index


class BlobChain:
    """The blobs that hold the last written version of some buffers, and a copy of that version."""

    def __init__(self) -> None:
        self._blobs: list[_Blob] = []
        self._buffers: dict[str, _TrackedBuffer] = {}
        self._shared_buffers: Callable[[], Buffers | None] = lambda: None  # a weak reference

    @classmethod
    def from_blobs(
        cls, names: list[str], word_counts: Mapping[str, int], read_blob: BlobReader
    ) -> Self:
        """Read a chain. Raise `ValueError` unless it has all words of the `word_counts` buffers."""
        chain = cls()
        chain._buffers = {key: _TrackedBuffer(count) for key, count in word_counts.items()}
        for blob_index, name in enumerate(names):
            deltas = read_blob(name)
            for key in deltas.keys() & word_counts.keys():
                try:
                    chain._buffers[key].apply_delta(deltas[key], blob_index)
                except zstandard.ZstdError as error:
                    raise ValueError(f"blob {name} has an invalid bitmap: {error}") from error
            chain._blobs.append(_Blob(name, _count_blob_words(deltas)))
        if missing_count := chain._count_words_from(_UNWRITTEN):
            raise ValueError(f"its blobs lack {missing_count} words")
        return chain

    def get_blob_names(self) -> list[str]:
        return [blob.name for blob in self._blobs]

    def get_buffers(self) -> Buffers:
        """Return the last written buffers, which any thread may read. They are copied on write."""
        buffers = self._shared_buffers()
        if buffers is None:
            buffers = Buffers({key: buffer.words for key, buffer in self._buffers.items()})
            self._shared_buffers = weakref.ref(buffers)
        return buffers

    def write_changes(self, buffers: Mapping[str, Words], write_blob: BlobWriter) -> None:
        """Make the chain hold `buffers`, with at most one new blob.

        If `write_blob` raises, the chain must be discarded.
        """
        if self._shared_buffers() is not None:
            for buffer in self._buffers.values():
                buffer.words = buffer.words.copy()
            self._shared_buffers = lambda: None
        self._buffers = {key: self._buffers.get(key) or _TrackedBuffer(0) for key in buffers}
        for key, words in buffers.items():
            self._buffers[key].update_words(words)

        blob_index = self._choose_blob_index()
        del self._blobs[blob_index:]
        deltas = {
            key: delta
            for key, buffer in self._buffers.items()
            if (delta := buffer.create_delta(blob_index))
        }
        if deltas:
            self._blobs.append(_Blob(write_blob(deltas), _count_blob_words(deltas)))

    def _choose_blob_index(self) -> int:
        """Return the next blob's index. It replaces all blobs from there on; 0 is a new base."""
        max_word_count = MAX_SIZE_RATIO * sum(
            len(buffer.words) for buffer in self._buffers.values()
        )
        index = len(self._blobs)
        word_count = self._count_words_from(index)
        while index:
            chain_word_count = sum(blob.word_count for blob in self._blobs[:index]) + word_count
            is_within_limits = index < MAX_CHAIN_LENGTH and chain_word_count < max_word_count
            if is_within_limits and index == len(self._blobs):
                break
            merged_word_count = self._count_words_from(index - 1)
            if is_within_limits and merged_word_count > MAX_MERGE_GROWTH * word_count:
                break
            index, word_count = index - 1, merged_word_count
        return index

    def _count_words_from(self, blob_index: int) -> int:
        """Return the number of words whose current value is in no blob before `blob_index`."""
        return sum(
            int(np.count_nonzero(buffer.blob_indices >= blob_index))
            for buffer in self._buffers.values()
        )


def _count_blob_words(deltas: State) -> int:
    return sum(len(delta["words"]) for delta in deltas.values())
