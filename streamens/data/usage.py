"""When and how often the entries of a dictionary were learned, for selecting what to evict.

Row numbers count learned rows, from 1. They are kept in `array` objects, whose scalar access is
several times faster than NumPy's.
"""

from array import array

import numpy as np
from numpy.typing import ArrayLike

from streamens.jit.arrays import Int64Array
from streamens.storage.state import State

# Entries with a count above this quantile are evicted last, so that a burst of new entries
# cannot displace the most frequent ones.
PROTECTED_COUNT_QUANTILE = 0.9


def view_as_numpy(values: array[int]) -> Int64Array:
    """Return a writable view. `values` cannot be resized while the view exists."""
    return np.frombuffer(values, np.int64)


def copy_to_array(values: ArrayLike) -> array[int]:
    return array("q", np.asarray(values, np.int64).tobytes())


class Usage:
    """For each index of a dictionary, the last row that had the entry and the number of rows."""

    def __init__(self) -> None:
        self.last_rows = array("q")
        self.counts = array("q")

    def reset_entry(self, index: int, row_number: int) -> None:
        """Start a new entry at `index`, which may be one past the last index."""
        self.last_rows[index : index + 1] = array("q", [row_number])
        self.counts[index : index + 1] = array("q", [0])

    def select_stalest(self, candidates: Int64Array, count: int) -> list[int]:
        """Return up to `count` of the indices `candidates`, least recently learned first."""
        if not len(candidates):
            return []
        counts = view_as_numpy(self.counts)[candidates]
        is_protected = counts > np.quantile(counts, PROTECTED_COUNT_QUANTILE, method="lower")
        order = np.lexsort([view_as_numpy(self.last_rows)[candidates], is_protected])
        indices: list[int] = candidates[order[:count]].tolist()
        return indices

    def get_state(self) -> State:
        return {"last_rows": np.array(self.last_rows), "counts": np.array(self.counts)}

    def restore_state(self, state: State) -> None:
        self.last_rows = copy_to_array(state["last_rows"])
        self.counts = copy_to_array(state["counts"])
