"""Saving and restoring named tuples of arrays under explicit stored names.

Each array field is annotated with `Stored("name")`, and each structured dtype comes from
`create_stored_dtype`. Files hold only those strings, so renaming an attribute cannot change a
file. Changing a stored name needs a migration.
"""

import annotationlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamens.errors import IncompatibleSnapshotError


@dataclass(frozen=True)
class Stored:
    """An array field's key in files: `nodes: Annotated[StructuredArray, Stored("nodes")]`."""

    name: str


# For each in-memory structured dtype, the same layout with the stored field names.
_STORED_DTYPES: dict[np.dtype[Any], np.dtype[Any]] = {}


def create_stored_dtype(**fields: tuple[Any, ...]) -> np.dtype[Any]:
    """Create a packed record dtype from `attribute=(stored_name, dtype[, shape])` arguments."""
    if hidden := fields.keys() & set(dir(np.record)):
        raise TypeError(f"NumPy's record attributes would hide the fields {sorted(hidden)}")
    dtype = np.dtype((np.record, [(name, *field[1:]) for name, field in fields.items()]))
    _STORED_DTYPES[dtype] = np.dtype(
        [
            (stored_name, _get_stored_dtype(np.dtype(field_dtype)), *shape)
            for stored_name, field_dtype, *shape in fields.values()
        ]
    )
    return dtype


def _get_stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _STORED_DTYPES[dtype] if dtype.names else dtype


def to_stored_array(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view of `array` whose record fields, if it has any, have their stored names."""
    return array.view(_get_stored_dtype(array.dtype)) if array.dtype.names else array


@functools.cache
def _get_stored_names(tuple_class: type) -> dict[str, str]:
    return {
        attribute: marker.name
        for attribute, annotation in annotationlib.get_annotations(tuple_class).items()
        for marker in getattr(annotation, "__metadata__", ())
        if isinstance(marker, Stored)
    }


def _iter_stored_arrays(arrays: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    """Nested tuples are skipped: they hold settings and scratch space, or are saved separately."""
    stored_names = _get_stored_names(arrays.__class__)
    for attribute, value in zip(arrays._fields, arrays, strict=True):
        if isinstance(value, np.ndarray):
            yield stored_names[attribute], to_stored_array(value)


def get_array_state(arrays: Any) -> dict[str, NDArray[Any]]:
    """Return views of a named tuple's arrays, by stored name."""
    return dict(_iter_stored_arrays(arrays))


def restore_array_state(state: Mapping[str, NDArray[Any]], arrays: Any) -> None:
    """Copy `state` into a named tuple's arrays, which must have the saved shapes and dtypes."""
    for name, array in _iter_stored_arrays(arrays):
        restore_array(state[name], array, name)


def restore_array(saved: NDArray[Any], array: NDArray[Any], name: str) -> None:
    """Copy `saved` into `array`. Kernels do no bounds checks, so any other layout is refused."""
    if saved.shape != array.shape or saved.dtype.descr != array.dtype.descr:
        raise IncompatibleSnapshotError(
            f"snapshot array {name!r} has shape {saved.shape} and dtype {saved.dtype}; "
            f"expected shape {array.shape} and dtype {array.dtype}"
        )
    array[...] = saved


def count_bytes(state: object) -> int:
    """Sum the sizes of the arrays in a nested dict."""
    if isinstance(state, dict):
        return sum(map(count_bytes, state.values()))
    return state.nbytes if isinstance(state, np.ndarray) else 0
