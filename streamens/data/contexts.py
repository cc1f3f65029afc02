"""Prediction contexts: what a model needs to remember about a prediction until its label arrives.

A context is a float32 vector whose first element is its length. Only the model reads the rest. A
length of 0 means that the row was served without a prediction.
"""

from typing import NamedTuple

import numpy as np

from streamens.jit.arrays import Float32Array, Int64Array

NO_CONTEXT = -1
# A slot that was read may be written again by a row that comes at least this many rows later.
SLOT_REUSE_DISTANCE = 1024


class ContextTable(NamedTuple):
    """The contexts of a batch or block.

    values : float32 (slots, width). One context in each slot, followed by finite padding.
    slots : int64 (rows,), or (0,) if no row has a slot. A row without a label writes its context
        to its slot, and a labelled row reads it. Both can be in one batch. A labelled row with
        `NO_CONTEXT` is treated as if it had been predicted immediately before it is learned.
    """

    values: Float32Array
    slots: Int64Array


NO_CONTEXTS = ContextTable(np.zeros((0, 1), np.float32), np.zeros(0, np.int64))


def widen_contexts(values: Float32Array, width: int) -> Float32Array:
    """Return a copy of `values`, padded with zeros to at least `width` columns."""
    widened = np.zeros((len(values), max(width, values.shape[1])), np.float32)
    widened[:, : values.shape[1]] = values
    return widened
