"""A vectorized version of the default partitioner of kafka-python and the Java client."""

import numpy as np
from numpy.typing import NDArray

_SEED, _MULTIPLIER = 0x9747B28C, np.uint32(0x5BD1E995)


def compute_partitions(keys: list[bytes], partition_count: int) -> list[int]:
    """Return the partition number of each key."""
    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    hashes = np.empty(len(keys), np.uint32)
    for length in set(lengths.tolist()):
        indices = np.flatnonzero(lengths == length)
        hashes[indices] = _compute_murmur2([keys[index] for index in indices.tolist()], length)
    partitions: list[int] = ((hashes & 0x7FFFFFFF) % partition_count).tolist()
    return partitions


def _compute_murmur2(keys: list[bytes], length: int) -> NDArray[np.uint32]:
    """Return the hashes, of shape (len(keys),), of keys that are all `length` bytes long."""
    full_word_count = length // 4
    # The extra word holds the remaining bytes, padded with zeros.
    words = np.array(keys, f"S{4 * full_word_count + 4}").view("<u4").reshape(len(keys), -1)
    mixed_words = words[:, :-1] * _MULTIPLIER
    mixed_words = (mixed_words ^ (mixed_words >> 24)) * _MULTIPLIER
    hashes = np.full(len(keys), _SEED ^ length, np.uint32)
    for word in mixed_words.T:
        hashes = (hashes * _MULTIPLIER) ^ word
    if length % 4:
        hashes = (hashes ^ words[:, -1]) * _MULTIPLIER
    hashes = (hashes ^ (hashes >> 13)) * _MULTIPLIER
    hashes ^= hashes >> 15
    return hashes
