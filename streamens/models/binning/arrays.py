"""The arrays of a binned window.

A numeric feature has one column. A categorical feature has a column for its code and, if
statistics are enabled, three more.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamens.jit.arrays import (
    ClassIndexArray,
    Float32Array,
    Float64Array,
    Int64Array,
    StructuredArray,
)
from streamens.storage.arrays import Stored, create_stored_dtype

type ByteArray = NDArray[np.uint8]

# A set of bins fits in a 64-bit mask.
N_BINS = 64
MISSING_BIN = N_BINS - 1
# The categories that are too rare for a bin of their own.
RARE_CATEGORY_BIN = 0
MAX_VALUE = 1e37

NUMBER, CATEGORY, SLOW_MEAN, FAST_MEAN, FREQUENCY = range(5)

CATEGORY_STATISTICS = create_stored_dtype(
    last_step=("last_step", "i8"),
    slow_sum=("slow_sum", "f4"),
    slow_weight=("slow_weight", "f4"),
    fast_sum=("fast_sum", "f4"),
    fast_weight=("fast_weight", "f4"),
)
COLUMN = create_stored_dtype(
    # Values are stored as float32 offsets from the origin, so large ones keep their differences.
    origin=("origin", "f8"),
    lowest=("lowest", "f4"),
    highest=("highest", "f4"),
    # The values since the last binning that were out of range, or categories without a bin.
    outlier_count=("outlier_count", "i8"),
    # The fraction of values that would have been outliers when the bins were computed.
    outlier_fraction=("outlier_fraction", "f8"),
    created_at_step=("created_at_step", "i8"),
    feature=("feature", "i8"),
    role=("role", "i8"),
)
WINDOW_TOTALS = create_stored_dtype(
    step=("learned_row_count", "i8"),
    # `reserved_slots[0]` receives the row of this step.
    reserved_at_step=("reserved_at_step", "i8"),
    binned_at_step=("binned_at_step", "i8"),
    n_slots=("n_slots", "i8"),  # in use or reserved
    next_slot=("next_slot", "i8"),  # where the search for slots to reuse continues
    slow_target_mean=("slow_target_mean", "f8"),
    fast_target_mean=("fast_target_mean", "f8"),
)


class WindowSettings(NamedTuple):
    slow_memory_rows: float
    fast_memory_rows: float
    smoothing_rows: float


class Columns(NamedTuple):
    """How values are binned. The first axis is the column."""

    descriptions: Annotated[StructuredArray, Stored("descriptions")]  # COLUMN
    # float32 (columns, N_BINS), ascending and padded with infinity. A bin counts the lower edges.
    edges: Annotated[Float32Array, Stored("edges")]
    # float32 (columns, N_BINS): the standard normal quantile of each bin's middle rank
    normal_scores: Annotated[Float32Array, Stored("normal_scores")]
    # int64 (columns, N_BINS): a coarse name for each bin that is stable across binnings
    tokens: Annotated[Int64Array, Stored("tokens")]


class Categories(NamedTuple):
    """The first axis is the category code."""

    statistics: Annotated[StructuredArray, Stored("category_statistics")]
    bins: Annotated[ByteArray, Stored("category_bins")]


class WindowRows(NamedTuple):
    values: Annotated[Float32Array, Stored("values")]  # (slots, columns)
    bins: Annotated[ByteArray, Stored("bins")]  # (columns, slots and padding)
    labels: Annotated[ClassIndexArray, Stored("labels")]  # (slots,)
    weights: Annotated[Float32Array, Stored("weights")]  # (slots,); 0 for an empty slot
    steps: Annotated[Int64Array, Stored("steps")]  # (slots,): when each row was learned
    # (slots,): how many times the row was retained instead of overwritten
    retention_counts: Annotated[ByteArray, Stored("retention_counts")]


class EncodedRows(NamedTuple):
    """Scratch arrays for the current slice. The first axis is the row."""

    values: Float32Array  # (rows, columns)
    bins: ByteArray  # (rows, columns)
    steps: Int64Array  # the number of rows learned before each row
    slots: Int64Array  # the window slot of each labelled row


class WindowArrays(NamedTuple):
    totals: Annotated[StructuredArray, Stored("totals")]  # (1,) WINDOW_TOTALS
    reserved_slots: Annotated[Int64Array, Stored("reserved_slots")]
    # (classes,): the weight of each class's rows, and of those among them that were retained
    class_weights: Annotated[Float64Array, Stored("class_weights")]
    retained_weights: Annotated[Float64Array, Stored("retained_weights")]
    # (classes,): a factor on row weights that cancels the extra weight of retained rows
    class_factors: Annotated[Float32Array, Stored("class_factors")]
    columns: Columns
    categories: Categories
    rows: WindowRows
    encoded: EncodedRows
    settings: WindowSettings
