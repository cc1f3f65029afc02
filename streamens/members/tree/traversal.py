"""Root-to-leaf traversal, for both incremental trees and CART trees.

`nodes` and `details` are one tree's record arrays, of shape (nodes,).
"""

from collections.abc import Callable

import numpy as np

from streamens.jit.arrays import Float64Array, Index, StructuredArray, StructuredScalar, UInt32Array
from streamens.jit.compilation import jit_inline

ROOT: Index = np.uint32(0)
# Takes a node, its detail record and a feature value, and returns whether the value goes right.
type SplitRule = Callable[[StructuredScalar, StructuredScalar, float], bool]


@jit_inline
def _select_child(
    nodes: StructuredArray,
    split_rule: SplitRule,
    details: StructuredArray,
    index: Index,
    values: Float64Array,
) -> Index:
    """Return the child of node `index` that the row `values` goes to, or `index` for a leaf."""
    node = nodes[index]
    is_right = np.uint32(split_rule(node, details[index], values[node.feature]))
    # Branchless: a child's index exceeds its parent's, and a leaf's `left_child` is 0.
    return max(np.uint32(node.left_child + (is_right & np.uint32(node.left_child != 0))), index)


@jit_inline
def traverse_to_leaf(
    nodes: StructuredArray,
    split_rule: SplitRule,
    details: StructuredArray,
    index: Index,
    values: Float64Array,
) -> Index:
    """Return the leaf that the row `values`, float64 (features,), reaches from node `index`."""
    while nodes[index].left_child:
        index = _select_child(nodes, split_rule, details, index, values)
    return index


@jit_inline
def find_leaf(
    nodes: StructuredArray,
    split_rule: SplitRule,
    details: StructuredArray,
    rows: Float64Array,
    row: int,
    row_nodes: UInt32Array,
) -> Index:
    """Return the leaf of `rows[row]`. Call it for each row in order, starting with row 0.

    Row 0 triggers the traversal of all rows. Later calls resume from the cached node, so leaves may
    split between calls.

    rows : float64 (rows, features)
    row_nodes : uint32 (at least rows,). The cached node of each row, updated in place.
    """
    if row == 0:
        _traverse_interleaved(nodes, split_rule, details, rows, row_nodes)
    row_nodes[row] = leaf = traverse_to_leaf(nodes, split_rule, details, row_nodes[row], rows[row])
    return leaf


@jit_inline
def _traverse_interleaved(
    nodes: StructuredArray,
    split_rule: SplitRule,
    details: StructuredArray,
    rows: Float64Array,
    row_nodes: UInt32Array,
) -> None:
    """Write each row's leaf to `row_nodes`, or `ROOT` for the last `len(rows) % 4` rows.

    Traversal is bound by memory latency, so four interleaved rows cost little more than one.
    """
    n_interleaved = len(rows) & ~3
    for row in range(0, n_interleaved, 4):
        a = b = c = d = ROOT
        while nodes[a].left_child | nodes[b].left_child | nodes[c].left_child | nodes[d].left_child:
            a = _select_child(nodes, split_rule, details, a, rows[row])
            b = _select_child(nodes, split_rule, details, b, rows[row + 1])
            c = _select_child(nodes, split_rule, details, c, rows[row + 2])
            d = _select_child(nodes, split_rule, details, d, rows[row + 3])
        row_nodes[row], row_nodes[row + 1], row_nodes[row + 2], row_nodes[row + 3] = a, b, c, d
    for row in range(n_interleaved, len(rows)):
        row_nodes[row] = ROOT
