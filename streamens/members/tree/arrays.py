"""The memory layout of a pool of incremental trees.

All trees use one ring buffer of recently learned rows, the window. Each leaf is the head of a
linked list of the window rows that reached it, so a leaf can search for a split without keeping
per-feature statistics.
"""

from typing import NamedTuple

import numpy as np

from streamens.jit.arrays import (
    Float64Array,
    Int64Array,
    StructuredArray,
    StructuredScalar,
    UInt32Array,
    create_record_dtype,
)
from streamens.jit.compilation import jit_inline
from streamens.storage.arrays import create_stored_dtype

NUMERIC_BINS = 16
# A feature's first categories each get a bit in a subset mask. All later ones use the last bit.
CATEGORY_BITS = 64
MISSING_BIN = CATEGORY_BITS
N_BINS = MISSING_BIN + 1
MAX_SAMPLE_ROWS = 4096
# Indices of a node's slowly and quickly decaying class probabilities.
SLOW, FAST = range(2)
# Added to decaying probabilities, because arithmetic on subnormal floats is slow.
PROBABILITY_EPSILON = np.float32(1e-20)

# The fields that traversal reads. Sibling nodes are adjacent, and come after their parent.
NODE_DTYPE = create_stored_dtype(
    threshold=("threshold", "f8"),
    left_child=("left_child", "u4"),  # 0 for a leaf
    feature=("feature", "u2"),
    missing_right=("missing_right", "u1"),
    by_subset=("by_subset", "u1"),  # whether to split by `right_subset` and not by `threshold`
)
# A node's other fields, stored separately so that more nodes fit in a cache line.
DETAIL_DTYPE = create_stored_dtype(
    right_subset=("right_subset", "i8"),  # bit mask of the categories that go right
    last_row_end=("last_row_end", "i8"),  # the step of the leaf's last row + 1, or 0 if it has none
    slow_weight=("slow_weight", "f4"),
    fast_weight=("fast_weight", "f4"),
    error_count=("error_count", "i4"),  # since the last split search
    failed_search_count=("failed_search_count", "i2"),
    depth=("depth", "i2"),
)
LINK_DTYPE = create_stored_dtype(
    weight=("weight", "f4"),
    previous_offset=("previous_offset", "i4"),  # steps back to the leaf's previous row, or 0
)
TREE_DTYPE = create_stored_dtype(
    n_splits=("n_splits", "i8"),
    last_prune_step=("last_prune_step", "i8"),
    # Decaying least-squares sums. Their ratio is the best weight of the FAST probabilities.
    blend_numerator=("blend_numerator", "f8"),
    blend_denominator=("blend_denominator", "f8"),
)
SPLIT_DTYPE = create_record_dtype(
    ("merit", "f8"),
    ("threshold", "f8"),
    ("right_subset", "i8"),
    ("feature", "i8"),
    ("missing_right", "i8"),
    ("by_subset", "i8"),
)


class TreeSettings(NamedTuple):
    max_nodes: int
    max_depth: int
    max_row_age: int  # the age, in steps, of the oldest window row that a leaf may read
    feature_fraction: float  # 0 means sqrt(feature count)
    grace: int
    min_merit: float
    sample_rows: int
    slow_decay: float
    fast_decay: float
    plain_categories: int


class LeafSample(NamedTuple):
    """Scratch arrays for one leaf's split search. Its rows are ordered newest first."""

    steps: Int64Array  # (MAX_SAMPLE_ROWS,)
    labels: UInt32Array  # (MAX_SAMPLE_ROWS,): the search renumbers these by `compact_labels`
    weights: Float64Array  # (MAX_SAMPLE_ROWS,)
    values: Float64Array  # (MAX_SAMPLE_ROWS,): of the current feature
    histogram_indices: UInt32Array  # (MAX_SAMPLE_ROWS,)
    child_steps: Int64Array  # (2, MAX_SAMPLE_ROWS): the steps of the left and right child's rows
    compact_labels: Int64Array  # (classes,): index among the classes in the sample, or -1
    class_weights: Float64Array  # (classes,): by compact label
    left_weights: Float64Array  # (classes,): by compact label
    histogram: Float64Array  # (classes * N_BINS,): by compact label, then by bin
    bin_weights: Float64Array  # (N_BINS,)
    bin_keys: Float64Array  # (N_BINS,): the sort keys of `bin_order`
    bin_order: Int64Array  # (N_BINS,): the non-empty bins
    features: Int64Array  # (features,): the candidates not yet sampled
    best_split: StructuredArray  # SPLIT_DTYPE (1,)


def allocate_leaf_sample(n_features: int, n_classes: int) -> LeafSample:
    return LeafSample(
        steps=np.empty(MAX_SAMPLE_ROWS, np.int64),
        labels=np.empty(MAX_SAMPLE_ROWS, np.uint32),
        weights=np.empty(MAX_SAMPLE_ROWS),
        values=np.empty(MAX_SAMPLE_ROWS),
        histogram_indices=np.empty(MAX_SAMPLE_ROWS, np.uint32),
        child_steps=np.empty((2, MAX_SAMPLE_ROWS), np.int64),
        compact_labels=np.empty(n_classes, np.int64),
        class_weights=np.empty(n_classes),
        left_weights=np.empty(n_classes),
        histogram=np.empty(n_classes * N_BINS),
        bin_weights=np.empty(N_BINS),
        bin_keys=np.empty(N_BINS),
        bin_order=np.empty(N_BINS, np.int64),
        features=np.empty(n_features, np.int64),
        best_split=np.zeros(1, SPLIT_DTYPE),
    )


@jit_inline
def compute_node_limit(step: int) -> int:
    """Return a tree's node limit after `step` rows, so that a new model allocates few nodes."""
    return 64 + step // 4


@jit_inline
def get_ring_slot(step: int, window: Float64Array) -> np.uint64:
    """Return the index of the row of `step` in `window`, whose length is a power of two."""
    # Unsigned, because numba adds a negative-index check to every signed array access.
    return np.uint64(step & (len(window) - 1))


@jit_inline
def get_category_bit(value: float) -> int:
    """Return the subset mask bit of a category that `encode_category` encoded as `value`."""
    return int(value) & (CATEGORY_BITS - 1)


@jit_inline
def goes_right(node: StructuredScalar, detail: StructuredScalar, value: float) -> bool:
    """Return whether the feature value `value` goes to the right child of `node`."""
    if value != value:
        return bool(node.missing_right)
    if node.by_subset:
        return bool(detail.right_subset >> get_category_bit(value) & 1)
    return bool(value > node.threshold)
