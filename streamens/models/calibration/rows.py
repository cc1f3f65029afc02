"""The scratch arrays that the gate and its experts exchange for one slice of a block."""

from typing import NamedTuple

import numpy as np

from streamens.data.contexts import SLOT_REUSE_DISTANCE
from streamens.jit.arrays import BoolArray, Float32Array, Int64Array

# The gate's first input is the logarithm of the class frequencies, up to a constant.
PRIOR_INPUT = 0
_MAX_SLICE_CELLS = 1 << 14


class SliceRows(NamedTuple):
    """Per-row values. The gate fills in all of them, apart from the experts' evidence.

    evidence : float32 (rows, inputs, classes). The gate's inputs.
    statistic_counts : int64 (rows,). How many statistics to read from the row's context, or -1
        if they must be computed.
    needs_evidence : bool (rows,). Whether the experts must write `evidence` for the row.
    weights : float32 (rows,). Row weights relative to their running geometric mean.
    impurities : float32 (rows,). From 0 for a single class to 1 for balanced classes.
    """

    evidence: Float32Array
    statistic_counts: Int64Array
    needs_evidence: BoolArray
    weights: Float32Array
    impurities: Float32Array


def allocate_slice_rows(n_inputs: int, n_classes: int, n_columns: int) -> SliceRows:
    n_rows = min(
        max(_MAX_SLICE_CELLS // max(n_classes, n_columns // 16, 1), 16), SLOT_REUSE_DISTANCE
    )
    return SliceRows(
        evidence=np.zeros((n_rows, n_inputs, n_classes), np.float32),
        statistic_counts=np.zeros(n_rows, np.int64),
        needs_evidence=np.zeros(n_rows, np.bool_),
        weights=np.zeros(n_rows, np.float32),
        impurities=np.zeros(n_rows, np.float32),
    )
