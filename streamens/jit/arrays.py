"""Array type aliases, and helpers for resizing named tuples of arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type Int64Array = NDArray[np.int64]
# Indices are unsigned, because numba adds a negative-index check to every signed array access.
type Index = np.uint32 | int
type UInt32Array = NDArray[np.uint32]
type ClassIndexArray = NDArray[np.int16]
type BoolArray = NDArray[np.bool_]
type StructuredArray = NDArray[Any]
type StructuredScalar = Any


def create_record_dtype(*fields: tuple[Any, ...]) -> np.dtype[Any]:
    """Create a packed record dtype whose fields are attributes, both in kernels and in Python.

    This is for scratch arrays. Persisted arrays use `create_stored_dtype`.
    """
    return np.dtype((np.record, list(fields)))


def round_up_capacity(count: int) -> int:
    """Round `count` up by at most 50%, so that incremental growth rarely reallocates."""
    granularity = 1 << max(count.bit_length() - 2, 0)
    return -(-count // granularity) * granularity


def copy_overlap(source: Any, target: Any) -> None:
    """Copy each array of the named tuple `source` into the overlapping region of `target`'s.

    The rest of each target array keeps its initial value, which must represent the empty state.
    """
    for name, target_array in zip(target._fields, target, strict=True):
        if not isinstance(target_array, np.ndarray):
            continue
        source_array = getattr(source, name)
        overlap = tuple(
            slice(size) for size in map(min, source_array.shape, target_array.shape, strict=True)
        )
        _view_records_as_bytes(target_array)[overlap] = _view_records_as_bytes(source_array)[
            overlap
        ]


def _view_records_as_bytes(array: NDArray[Any]) -> NDArray[Any]:
    # NumPy copies records field by field, which is many times slower than copying bytes.
    return array.view(f"V{array.itemsize}") if array.dtype.names else array
