"""Hashes of a row's features, which tell a redelivered row from another row with the same id."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from streamens.data.table import ABSENT, Table

FINGERPRINT_BYTES = 8
MAX_FINGERPRINTS_PER_ID = 8


def compute_fingerprints(table: Table) -> list[bytes]:
    """Return one hash per row. It is independent of the column order and of missing values."""
    # Adding 0.0 turns -0.0 into 0.0.
    cells = _mix_bits((table.numbers + 0.0).view(np.uint64) ^ _hash_texts(table.number_names))
    cells[np.isnan(table.numbers)] = 0
    sums = cells.sum(axis=1, dtype=np.uint64)
    for name, column in table.texts.items():
        hashes = _mix_bits(_hash_texts(column.values) ^ ~_hash_texts([name]))
        is_present = column.codes != ABSENT
        sums[is_present] += hashes[column.codes[is_present]]
    fingerprints: list[bytes] = sums.astype("<u8").view(f"V{FINGERPRINT_BYTES}").tolist()
    return fingerprints


def append_fingerprint(fingerprints: bytes, fingerprint: bytes) -> bytes:
    """Concatenate, and keep the last `MAX_FINGERPRINTS_PER_ID`."""
    return (fingerprints + fingerprint)[-MAX_FINGERPRINTS_PER_ID * FINGERPRINT_BYTES :]


def _hash_texts(texts: Iterable[object]) -> NDArray[np.uint64]:
    digests = [hashlib.blake2s(str(text).encode(), digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), "<u8")


def _mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the SplitMix64 finalizer in place, and return `values`."""
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values ^= values >> shift
        values *= multiplier
    values ^= values >> 31
    return values
