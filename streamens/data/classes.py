"""The dictionary of classes, with eviction when it is full and expiry when it is large."""

import numpy as np

from streamens.data.usage import Usage, view_as_numpy
from streamens.data.values import Label
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.storage.state import State

MAX_CLASSES = 1_000
# In a dictionary of up to this size no class expires, however rare it is.
MAX_PERMANENT_CLASSES = 100
# A class expires after this many rows without it, times its row count up to `MAX_EXPIRY_FACTOR`.
EXPIRY_ROWS = 5_000
MAX_EXPIRY_FACTOR = 200
EXPIRY_INTERVAL_ROWS = 1_000


class ClassDictionary:
    """An expired class keeps its index, but is left out of predictions until it is learned again.

    Attributes
    ----------
    labels, indices : every class that has an index
    active_labels : the labels that have not expired, in index order. New labels are appended, and
        any other change replaces the list, so a reference to it stays valid for earlier rows.
    active_indices : (len(active_labels),). Their indices, or None if no class has expired.
    """

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self.indices: dict[Label, int] = {}
        self.active_labels: list[Label] = []
        self.active_indices: Int64Array | None = None
        self.expired_indices: set[int] = set()
        self._usage = Usage()

    def count_free_indices(self) -> int:
        return MAX_CLASSES - len(self.labels)

    def is_active(self, label: Label) -> bool:
        return label in self.indices and self.indices[label] not in self.expired_indices

    def count_rows_until_expiry(self, row_count: int, new_class_count: int = 0) -> int | None:
        """Return how many rows can be learned before one that may expire classes, if any can."""
        if len(self.labels) + new_class_count <= MAX_PERMANENT_CLASSES:
            return None
        return EXPIRY_INTERVAL_ROWS - 1 - row_count % EXPIRY_INTERVAL_ROWS

    def count_unique_labels(self, after_row: int) -> int:
        """Return the number of classes whose only row came after row number `after_row`."""
        is_recent = view_as_numpy(self._usage.last_rows) > after_row
        return int(np.count_nonzero(is_recent & (view_as_numpy(self._usage.counts) == 1)))

    def add_class(self, label: Label, row_number: int) -> None:
        """Give `label` a new index, or that of the stalest class if the dictionary is full."""
        index = len(self.labels)
        if self.count_free_indices() > 0:
            self.labels.append(label)
            self.active_labels.append(label)
            if self.active_indices is not None:
                self.active_indices = np.append(self.active_indices, index)
        else:
            (index,) = self._usage.select_stalest(np.arange(index), 1)
            del self.indices[self.labels[index]]
            self.labels[index] = label
            self._set_expired_indices(self.expired_indices - {index})
        self.indices[label] = index
        self._usage.reset_entry(index, row_number)

    def record_row(self, index: int, row_number: int) -> None:
        """Record a learned row of class `index`, and update which classes have expired."""
        usage = self._usage
        usage.last_rows[index] = row_number
        usage.counts[index] += 1
        if index in self.expired_indices:
            self._set_expired_indices(self.expired_indices - {index})
        if not row_number % EXPIRY_INTERVAL_ROWS and len(self.labels) > MAX_PERMANENT_CLASSES:
            lifetimes = EXPIRY_ROWS * view_as_numpy(usage.counts).clip(max=MAX_EXPIRY_FACTOR)
            is_expired = view_as_numpy(usage.last_rows) + lifetimes <= row_number
            if (expired := set(np.flatnonzero(is_expired).tolist())) != self.expired_indices:
                self._set_expired_indices(expired)

    def record_rows(self, indices: Int64Array, row_numbers: Int64Array) -> None:
        """Record learned rows of active classes, none of which may expire classes."""
        np.maximum.at(view_as_numpy(self._usage.last_rows), indices, row_numbers)
        view_as_numpy(self._usage.counts)[:] += np.bincount(indices, minlength=len(self.labels))

    def _set_expired_indices(self, expired_indices: set[int]) -> None:
        indices = [index for index in range(len(self.labels)) if index not in expired_indices]
        self.expired_indices = expired_indices
        self.active_labels = [self.labels[index] for index in indices]
        self.active_indices = np.array(indices, np.int64) if expired_indices else None

    def get_state(self) -> State:
        return {
            "classes": self.labels,
            "class_usage": self._usage.get_state(),
            "expired_classes": sorted(self.expired_indices),
        }

    def restore_state(self, state: State) -> None:
        self.labels.extend(state["classes"])
        self.indices.update({label: index for index, label in enumerate(self.labels)})
        self._usage.restore_state(state["class_usage"])
        self._set_expired_indices(set(state["expired_classes"]))


def select_active_probabilities(
    probabilities: Float64Array, active_indices: Int64Array | None
) -> Float64Array:
    """Return the columns of `probabilities`, (rows, classes), at `active_indices`, normalized."""
    if active_indices is None:
        return probabilities
    selected = probabilities[:, active_indices[active_indices < probabilities.shape[1]]]
    selected[~selected.any(axis=1)] = 1.0
    # A cumulative sum adds in the same order for any number of rows, which `sum` does not.
    return np.ascontiguousarray(selected / selected.cumsum(axis=1)[:, -1:])
