"""Renaming of dict keys and record fields, for migrations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamens.storage.state import State


def rename_keys(state: State, new_names: Mapping[str, str]) -> State:
    """Rename the top-level keys that `new_names` lists."""
    return {new_names.get(key, key): value for key, value in state.items()}


def rename_fields(array: NDArray[Any], new_names: Mapping[str, str]) -> NDArray[Any]:
    """Return a view of a structured array with renamed fields, at any nesting depth."""

    def rename_descriptor(descriptor: Any) -> Any:
        if isinstance(descriptor, str):
            return descriptor
        return [
            (new_names.get(name, name), rename_descriptor(dtype), *shape)
            for name, dtype, *shape in descriptor
        ]

    renamed_dtype: np.dtype[Any] = np.dtype(rename_descriptor(array.dtype.descr))
    return array.view(renamed_dtype)


def rename_nested(value: Any, new_names: Mapping[str, str]) -> Any:
    """Rename keys and record fields at any depth. `value` must have no keys that users chose."""
    if isinstance(value, dict):
        renamed = rename_keys(value, new_names)
        return {key: rename_nested(item, new_names) for key, item in renamed.items()}
    if isinstance(value, np.ndarray) and value.dtype.names:
        return rename_fields(value, new_names)
    return value
