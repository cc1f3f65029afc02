"""Separation of a state's large values from the rest, as buffers of 8-byte words.

A large value is an array, or a long list, dict or string in JSON encoding. The state keeps `None`
at its path, and a descriptor has all that its buffers lack:

    path : the keys and list indices that lead to the value
    parts : per buffer, its word count and the up to 7 bytes after its last word, in hexadecimal
    layout : null for JSON; else an empty array of the dtype, the shape, and the memory order
"""

import functools
import json
import operator
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamens.storage.state import State

WORD_BYTES = 8
MIN_VALUE_BYTES = 4096
# Below this total, an additional file per commit costs more than writing all values again.
MIN_TOTAL_BYTES = 1 << 20
# A list or dict of this length is encoded whole, and not searched item by item.
MIN_JSON_ITEMS = 256
# A list has one buffer per this many items, so that an item whose length changes shifts few others.
LIST_ITEMS_PER_BUFFER = 2048

type Words = NDArray[np.uint64]


class SplitState(NamedTuple):
    """`buffers` may be views of the original state's arrays."""

    remainder: State
    descriptors: list[State]
    buffers: dict[str, Words]


def get_word_counts(descriptors: list[State]) -> dict[str, int]:
    """Return the length of each buffer, by key."""
    return {
        _get_buffer_key(descriptor["path"], index): word_count
        for descriptor in descriptors
        for index, (word_count, _) in enumerate(descriptor["parts"])
    }


def _get_buffer_key(path: list[str | int], part_index: int) -> str:
    return json.dumps([*path, part_index], separators=(",", ":"))


def extract_large_values(state: State) -> SplitState:
    """Split `state` without modifying it. Nothing is extracted below `MIN_TOTAL_BYTES`."""
    descriptors: list[State] = []
    buffers: dict[str, Words] = {}

    def extract_value(value: Any, path: list[str | int]) -> Any:
        if (encoded := _encode_value(value)) is None:
            return extract_items(value, path)
        byte_arrays, layout = encoded
        if sum(map(len, byte_arrays)) < MIN_VALUE_BYTES:
            return value
        parts = []
        for index, data in enumerate(byte_arrays):
            word_count = len(data) // WORD_BYTES
            buffers[_get_buffer_key(path, index)] = data[: word_count * WORD_BYTES].view(np.uint64)
            parts.append([word_count, data[word_count * WORD_BYTES :].tobytes().hex()])
        descriptors.append({"path": path, "parts": parts, "layout": layout})
        return None

    def extract_items(value: Any, path: list[str | int]) -> Any:
        if isinstance(value, list | tuple):
            return [extract_value(item, [*path, index]) for index, item in enumerate(value)]
        if isinstance(value, dict):
            # JSON converts other keys to strings, so a path with one would not match when loaded.
            return {
                key: extract_value(item, [*path, key]) if isinstance(key, str) else item
                for key, item in value.items()
            }
        return value

    remainder = extract_items(state, [])
    if sum(words.nbytes for words in buffers.values()) < MIN_TOTAL_BYTES:
        return SplitState(state, [], {})
    return SplitState(remainder, descriptors, buffers)


def _encode_value(value: object) -> tuple[list[NDArray[np.uint8]], State | None] | None:
    """Return the parts and layout of a value that may be large, and None for any other value."""
    if isinstance(value, np.ndarray):
        if value.nbytes < MIN_VALUE_BYTES or value.dtype.hasobject:
            return None
        order: Literal["C", "F"] = "F" if np.isfortran(value) else "C"
        layout = {"dtype": np.empty(0, value.dtype), "shape": value.shape, "order": order}
        return [value.ravel(order).view(np.uint8)], layout
    if not isinstance(value, list | tuple | dict | str) or len(value) < MIN_JSON_ITEMS:
        return None
    parts: list[object] = [value]
    if isinstance(value, list | tuple):
        starts = range(0, len(value), LIST_ITEMS_PER_BUFFER)
        parts = [value[start : start + LIST_ITEMS_PER_BUFFER] for start in starts]
    try:
        texts = [json.dumps(part, separators=(",", ":")) for part in parts]
    except TypeError:  # It contains arrays.
        return None
    return [np.frombuffer(text.encode(), np.uint8) for text in texts], None


def insert_large_values(
    remainder: State, descriptors: list[State], buffers: Mapping[str, Words]
) -> None:
    """Invert `extract_large_values` in place. The inserted arrays are copies of `buffers`."""
    for descriptor in descriptors:
        *parent_path, key = descriptor["path"]
        parent = functools.reduce(operator.getitem, parent_path, remainder)
        parent[key] = _decode_value(descriptor, buffers)


def _decode_value(descriptor: State, buffers: Mapping[str, Words]) -> Any:
    byte_arrays = []
    for index, (_, tail) in enumerate(descriptor["parts"]):
        words = buffers[_get_buffer_key(descriptor["path"], index)]
        tail_bytes = np.frombuffer(bytes.fromhex(tail), np.uint8)
        byte_arrays.append(np.concatenate([words.view(np.uint8), tail_bytes]))
    if (layout := descriptor["layout"]) is None:
        return functools.reduce(operator.iadd, (json.loads(data.tobytes()) for data in byte_arrays))
    items = byte_arrays[0].view(layout["dtype"].dtype)
    return items.reshape(layout["shape"], order=layout["order"])
