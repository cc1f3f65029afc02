"""A model's input rows, and the limits on how many of them are processed at once."""

from typing import NamedTuple

import numpy as np

from streamens.data.contexts import NO_CONTEXTS, ContextTable
from streamens.data.schema import Schema
from streamens.data.table import ABSENT, Column, Table
from streamens.jit.arrays import BoolArray, Float64Array, Int64Array

# The limits on rows times features and on rows times classes in one part of a batch.
MAX_FEATURE_CELLS = 4_000_000
MAX_CLASS_CELLS = 1_000_000


class Batch(NamedTuple):
    """A model's input rows. A row is learned if it has a label and a positive weight.

    weights : float64 (rows,)
    predict : bool (rows,). Whether to predict the row.
    contexts : where rows write their prediction's context, or read it with their late label
    validates_types : whether to reject text in an established numeric feature. A pipeline's
        decoder makes that decision itself.
    """

    table: Table
    labels: Column
    weights: Float64Array
    predict: BoolArray
    contexts: ContextTable = NO_CONTEXTS
    validates_types: bool = True

    @property
    def learn(self) -> BoolArray:
        """bool (rows,). It is false for the rows in `table.row_errors`."""
        learn: BoolArray = (self.labels.codes != ABSENT) & (self.weights > 0)
        if self.table.row_errors:
            learn[list(self.table.row_errors)] = False
        return learn

    def slice_rows(self, start: int, stop: int) -> Batch:
        """Return the rows in [start, stop), which keep their slots in the same context values."""
        if start == 0 and stop >= len(self.table):
            return self
        return Batch(
            self.table.slice_rows(start, stop),
            self.labels.slice_rows(start, stop),
            self.weights[start:stop],
            self.predict[start:stop],
            self.contexts._replace(slots=self.contexts.slots[start:stop]),
            self.validates_types,
        )


def count_max_rows(class_count: int) -> int:
    """Return the number of rows whose probabilities fit in `MAX_CLASS_CELLS`."""
    return max(MAX_CLASS_CELLS // max(class_count, 1), 1)


def find_part_stop(schema: Schema, labels: Column, start: int) -> int:
    """Return the end of the rows from `start` on that a pipeline can process together.

    They are within the cell limits, and the active classes are constant over them. A row that may
    change those classes is a part of its own. `schema` must include the rows before `start`.
    """
    classes = schema.class_dictionary
    max_rows = min(
        count_max_rows(len(classes.labels)), MAX_FEATURE_CELLS // max(len(schema.names), 1)
    )
    labels = labels.slice_rows(start, start + max_rows)
    changing_rows = []
    if not all(is_active := list(map(classes.is_active, labels.values))):
        changing_rows += np.flatnonzero(~labels.map_codes(is_active, True))[:1].tolist()
    if (offset := classes.count_rows_until_expiry(schema.row_count)) is not None:
        changing_rows += np.flatnonzero(labels.codes != ABSENT)[offset : offset + 1].tolist()
    return start + (max(min(changing_rows), 1) if changing_rows else len(labels.codes))


def to_slice_if_consecutive(rows: Int64Array) -> Int64Array | slice:
    """Return `rows` as a slice if they are consecutive, because slicing does not copy."""
    return slice(rows[0], rows[-1] + 1) if len(rows) and (np.diff(rows) == 1).all() else rows
