"""The ring of boosted trees, and the kernels that apply them to rows.

A tree is complete and in heap order: node 1 is the root, and node n has children 2n and 2n + 1.
A split is a column and a mask with one bit for each bin that goes right. A node that does not
split has an empty mask. Each leaf holds a score for every class.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import Float32Array, Float64Array, Int64Array, UInt32Array
from streamens.jit.compilation import jit_inline
from streamens.models.binning.arrays import N_BINS, ByteArray, WindowArrays
from streamens.models.calibration.rows import SliceRows
from streamens.storage.arrays import Stored

type UInt64Array = NDArray[np.uint64]


class BoostingSettings(NamedTuple):
    input_index: int
    depth: int
    learning_rate: float
    l2_penalty: float
    min_child_hessian: float
    sample_rows: int
    max_sample_fraction: float
    sampling_hessian_weight: float
    min_gain: float
    category_penalty: float
    freedom_per_category: float


class BoostingScratch(NamedTuple):
    row_nodes: UInt32Array  # (trees,): one row's current node in each tree
    leaves: ByteArray  # (slots,)
    turns: ByteArray  # (slots,): 1 where a row goes right at the current level
    gradients: Float32Array  # (classes, slots)
    hessians: Float32Array  # (classes, slots)
    row_weights: Float32Array  # (slots,)
    row_totals: Float32Array  # (slots,)
    split_gradients: Float32Array  # (slots,)
    split_hessians: Float32Array  # (slots,)
    sample_slots: UInt32Array  # (slots + 1,)
    sample_derivatives: Int64Array  # (sample,): the gradient and Hessian in fixed point
    sample_nodes: ByteArray  # (sample,)
    sample_bins: ByteArray  # (sample, candidate columns)
    selected_rows: UInt32Array  # (sample + 1,)
    histograms: Int64Array  # (nodes, candidate columns, bins)
    node_counts: Int64Array  # (2 * nodes,)
    bin_values: Float32Array  # (4, bins)
    bin_order: Int64Array  # (bins,)
    leaf_sums: Float64Array  # (2, 4 * leaves)


class BoostingArrays(NamedTuple):
    # (1,): the number of trees fitted so far. Tree n is at index n modulo the ring's length.
    tree_count: Annotated[Int64Array, Stored("tree_count")]
    created_at_steps: Annotated[Int64Array, Stored("created_at_steps")]  # (trees,)
    columns: Annotated[UInt32Array, Stored("columns")]  # (trees, nodes)
    masks: Annotated[UInt64Array, Stored("masks")]  # (trees, nodes)
    gains: Annotated[Float32Array, Stored("gains")]  # (trees, nodes)
    leaf_scores: Annotated[Float32Array, Stored("leaf_scores")]  # (trees, leaves, classes)
    # (classes, slots): the sum of all trees for each row of the window
    scores: Annotated[Float32Array, Stored("scores")]
    settings: BoostingSettings
    scratch: BoostingScratch


@jit_inline
def get_first_output(n_classes: int) -> int:
    """With two classes, the score of class 0 stays at zero."""
    return 1 if n_classes == 2 else 0


def predict_rows(
    boosting: BoostingArrays, window: WindowArrays, rows: SliceRows, block: Block
) -> None:
    """Write each row's scores to the gate's evidence and, if it is labelled, to the window."""
    n_trees = min(boosting.tree_count[0], len(boosting.masks))
    nodes, n_classes = boosting.scratch.row_nodes, count_classes(block)
    n_leaves = np.uint32(boosting.leaf_scores.shape[1])
    for row in range(len(block.y)):
        bins, scores = window.encoded.bins[row], rows.evidence[row, boosting.settings.input_index]
        for tree in range(n_trees):
            nodes[tree] = 1
        # All trees descend one level at a time, so that their memory loads overlap.
        for _ in range(boosting.settings.depth):
            for tree in range(n_trees):
                node = nodes[tree]
                turn = boosting.masks[tree, node] >> np.uint64(bins[boosting.columns[tree, node]])
                nodes[tree] = node + node + (np.uint32(turn) & np.uint32(1))
        scores[0] = 0.0
        if n_classes <= 8:
            for output in range(get_first_output(n_classes), n_classes):
                total = np.float32(0.0)
                for tree in range(n_trees):
                    total += boosting.leaf_scores[tree, np.uint32(nodes[tree] - n_leaves), output]
                scores[output] = total
        else:
            scores[:] = 0.0
            for tree in range(n_trees):
                leaf_scores = boosting.leaf_scores[tree, np.uint32(nodes[tree] - n_leaves)]
                for output in range(n_classes):
                    scores[output] += leaf_scores[output]
        if block.y[row] != NO_LABEL:
            for output in range(n_classes):
                boosting.scores[output, window.encoded.slots[row]] = scores[output]


@jit_inline
def _find_bin_range(mask: np.uint64) -> tuple[int, int]:
    """Return the start and length of the mask's cyclic range, or length 0 if it has gaps."""
    first_bin = length = n_starts = 0
    for index in range(N_BINS):
        is_set = bool(mask >> np.uint64(index) & np.uint64(1))
        length += is_set
        if is_set and not mask >> np.uint64((index - 1) % N_BINS) & np.uint64(1):
            first_bin, n_starts = index, n_starts + 1
    return first_bin, length if n_starts == 1 else 0


def find_leaves(boosting: BoostingArrays, window: WindowArrays, tree: int) -> None:
    """Write the leaf of every window row to `scratch.leaves`, in one vectorized pass per node."""
    n_slots = window.totals[0].n_slots
    leaves, turns = boosting.scratch.leaves, boosting.scratch.turns
    for slot in range(n_slots):
        leaves[slot] = turns[slot] = 0
    for level in range(boosting.settings.depth):
        for position in range(1 << level):
            mask = boosting.masks[tree, (1 << level) + position]
            if mask == 0:
                continue
            bins = window.rows.bins[boosting.columns[tree, (1 << level) + position]]
            first_bin, length = _find_bin_range(mask)
            leaf, shift, limit = np.uint8(position), np.uint8(N_BINS - first_bin), np.uint8(length)
            if length:
                for slot in range(n_slots):
                    distance = np.uint8(np.uint8(bins[slot] + shift) & np.uint8(N_BINS - 1))
                    turns[slot] |= np.uint8((leaves[slot] == leaf) & (distance < limit))
            else:
                low, high = (
                    np.uint32(mask & np.uint64(0xFFFFFFFF)),
                    np.uint32(mask >> np.uint64(32)),
                )
                for slot in range(n_slots):
                    half = low if bins[slot] < 32 else high
                    turn = np.uint32(half >> np.uint32(bins[slot] & 31)) & np.uint32(1)
                    turns[slot] |= np.uint8(leaves[slot] == leaf) & np.uint8(turn)
        for slot in range(n_slots):
            leaves[slot] = leaves[slot] + leaves[slot] + turns[slot]
            turns[slot] = 0


def add_leaf_scores(
    boosting: BoostingArrays, window: WindowArrays, tree: int, n_classes: int, sign: float
) -> None:
    """Add `sign` times the tree's scores at `scratch.leaves` to the window's scores."""
    leaves, values = boosting.scratch.leaves, boosting.scratch.bin_values.reshape(-1)
    for output in range(get_first_output(n_classes), n_classes):
        for leaf in range(boosting.leaf_scores.shape[1]):
            values[leaf] = sign * boosting.leaf_scores[tree, leaf, output]
        scores = boosting.scores[output]
        for slot in range(window.totals[0].n_slots):
            scores[slot] += values[leaves[slot]]
