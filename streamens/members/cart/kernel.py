"""A pool of decision trees, each fitted once to a set of rows."""

from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import Block, count_classes
from streamens.jit.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    Int64Array,
    StructuredArray,
    StructuredScalar,
    UInt32Array,
)
from streamens.jit.compilation import jit_inline
from streamens.jit.randomness import mix_seed
from streamens.members.cart.split_search import (
    NODE_RANGE_DTYPE,
    SPLIT_DTYPE,
    CartSettings,
    Workspace,
    search_split,
)
from streamens.members.pool import SEGMENT_ROWS, Shape
from streamens.members.tree.traversal import find_leaf
from streamens.storage.arrays import Stored, create_stored_dtype

# The two children of a node are adjacent, and have higher indices than their parent.
NODE_DTYPE = create_stored_dtype(
    threshold=("threshold", "f8"),  # for a categorical split, the one category that goes left
    left_child=("left_child", "u4"),  # 0 for a leaf
    feature=("feature", "u2"),
    missing_right=("missing_right", "u1"),
    categorical=("categorical", "u1"),
)


class _Scratch(NamedTuple):
    row_nodes: UInt32Array  # (members, SEGMENT_ROWS): the node that each row has reached


class CartPool(NamedTuple):
    """Fitted decision trees. See `Pool` for the methods."""

    feature_mask: Annotated[BoolArray, Stored("feature_mask")]  # (members, features)
    nodes: Annotated[StructuredArray, Stored("nodes")]  # NODE_DTYPE (members, nodes)
    class_probabilities: Annotated[
        Float32Array, Stored("class_probabilities")
    ]  # (members, nodes, classes)
    # (members, features): the total Gini gain of each feature's splits
    feature_gains: Annotated[Float64Array, Stored("feature_gains")]
    settings: CartSettings
    scratch: _Scratch

    def prepare_segment(self, segment: Block, step: int) -> None:
        """Do nothing: these trees need no preprocessing."""

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        nodes, row_nodes = self.nodes[member], self.scratch.row_nodes[member]
        leaf = find_leaf(nodes, _goes_right, nodes, segment.X, row, row_nodes)
        probabilities = self.class_probabilities[member, leaf]
        for label in range(count_classes(segment)):
            out[label] = probabilities[label]
        return True

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        """Do nothing: a fitted tree is immutable."""


def allocate_cart_pool(shape: Shape, n_nodes: int, settings: CartSettings) -> CartPool:
    return CartPool(
        feature_mask=np.zeros((shape.n_members, shape.n_features), np.bool_),
        nodes=np.zeros((shape.n_members, n_nodes), NODE_DTYPE),
        class_probabilities=np.zeros((shape.n_members, n_nodes, shape.n_classes), np.float32),
        feature_gains=np.zeros((shape.n_members, shape.n_features)),
        settings=settings,
        scratch=_Scratch(np.empty((shape.n_members, SEGMENT_ROWS), np.uint32)),
    )


def allocate_workspace(rows: Block, features: Int64Array, n_nodes: int) -> Workspace:
    """Allocate scratch arrays for one fit, and sort `rows` by each of `features`, int64."""
    values = np.ascontiguousarray(rows.X.T[features])
    row_order = np.empty((len(features) + 1, len(rows.y)), np.uint32)
    row_order[:-1], row_order[-1] = values.argsort(axis=1), np.arange(len(rows.y))
    return Workspace(
        features=features,
        values=values,
        row_order=row_order,
        labels=rows.y.astype(np.uint32),
        candidates=np.arange(len(features)),
        node_ranges=np.empty(n_nodes, NODE_RANGE_DTYPE),
        is_right=np.empty(len(rows.y), np.bool_),
        right_rows=np.empty(len(rows.y), np.uint32),
        class_weights=np.empty(count_classes(rows)),
        left_weights=np.empty(count_classes(rows)),
        best_split=np.empty(1, SPLIT_DTYPE),
    )


@jit_inline
def _goes_right(node: StructuredScalar, _: StructuredScalar, value: float) -> bool:
    """Return whether `value` goes to the right child. CART nodes have no detail record."""
    if value != value:
        return bool(node.missing_right)
    return bool((value > node.threshold) | ((node.categorical != 0) & (value < node.threshold)))


def fit_cart(
    pool: CartPool, member: int, rows: Block, workspace: Workspace, random_seed: int
) -> None:
    """Fit tree `member` to `rows`. Growth is breadth-first, so the node limit keeps it balanced."""
    settings, nodes = pool.settings, pool.nodes[member]
    pool.feature_gains[member] = 0.0
    _set_node_range(workspace.node_ranges[0], 0, len(rows.y), 0, 0)
    node_index, n_nodes = 0, 1
    while node_index < n_nodes:
        node, node_range = nodes[node_index], workspace.node_ranges[node_index]
        node.left_child = 0
        _compute_node_probabilities(pool, member, node_index, rows, workspace)
        gain = 0.0
        if (
            n_nodes + 2 <= len(nodes)
            and node_range.depth < settings.max_depth
            and node_range.stop - node_range.start >= 2 * settings.min_leaf_rows
        ):
            gain = search_split(
                workspace, rows, node_range, settings, mix_seed(random_seed, node_index)
            )
        if gain > 0.0:
            best_split = workspace.best_split[0]
            node.left_child, node.feature = n_nodes, workspace.features[best_split.candidate]
            node.threshold, node.missing_right = best_split.threshold, best_split.missing_right
            node.categorical = rows.categorical[node.feature]
            pool.feature_gains[member, node.feature] += gain
            boundary = _partition_rows(
                workspace, node, node_range, workspace.values[best_split.candidate]
            )
            _set_node_range(
                workspace.node_ranges[n_nodes],
                node_range.start,
                boundary,
                node_index,
                node_range.depth + 1,
            )
            _set_node_range(
                workspace.node_ranges[n_nodes + 1],
                boundary,
                node_range.stop,
                node_index,
                node_range.depth + 1,
            )
            n_nodes += 2
        node_index += 1


@jit_inline
def _set_node_range(
    node_range: StructuredScalar, start: int, stop: int, parent: int, depth: int
) -> None:
    node_range.start = start
    node_range.stop = stop
    node_range.parent = parent
    node_range.depth = depth


@jit_inline
def _compute_node_probabilities(
    pool: CartPool, member: int, node_index: int, rows: Block, workspace: Workspace
) -> None:
    """Write the node's class weights to `workspace`, and its smoothed probabilities to `pool`."""
    node_range, probabilities = workspace.node_ranges[node_index], pool.class_probabilities[member]
    workspace.class_weights[:] = 0.0
    weight = 0.0
    for row in workspace.row_order[-1, node_range.start : node_range.stop]:
        workspace.class_weights[workspace.labels[row]] += rows.w[row]
        weight += rows.w[row]
    prior_weight = (
        pool.settings.smoothing * weight / (node_range.stop - node_range.start)
        if node_index
        else 0.0
    )
    for label in range(len(workspace.class_weights)):
        prior = prior_weight * probabilities[node_range.parent, label]
        probabilities[node_index, label] = (workspace.class_weights[label] + prior) / (
            weight + prior_weight
        )


@jit_inline
def _partition_rows(
    workspace: Workspace, node: StructuredScalar, node_range: StructuredScalar, values: Float64Array
) -> int:
    """Stably partition the node's rows by child, in each row of `workspace.row_order`.

    `values` is float64 (rows,), the split feature. Return the start of the right child's range.
    """
    for row in workspace.row_order[-1, node_range.start : node_range.stop]:
        workspace.is_right[row] = _goes_right(node, node, values[row])
    n_left = np.uint64(0)
    for candidate in range(len(workspace.row_order)):
        row_order = workspace.row_order[candidate, node_range.start : node_range.stop]
        n_left = n_right = np.uint64(0)
        # Write to both sides, because a branch here would be mispredicted.
        for index in range(len(row_order)):
            row = row_order[index]
            row_order[n_left] = workspace.right_rows[n_right] = row
            n_right += np.uint64(workspace.is_right[row])
            n_left += np.uint64(not workspace.is_right[row])
        right_order = row_order[n_left:]
        for index in range(len(right_order)):
            right_order[index] = workspace.right_rows[index]
    return int(node_range.start + np.int64(n_left))
