"""Hyperparameters of the incremental decision tree."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from streamens.data.schema import Schema
from streamens.jit.arrays import Float64Array
from streamens.members.base import Member
from streamens.members.pool import SEGMENT_ROWS, Shape
from streamens.members.tree.arrays import (
    CATEGORY_BITS,
    DETAIL_DTYPE,
    MAX_SAMPLE_ROWS,
    NODE_DTYPE,
    TreeSettings,
)
from streamens.members.tree.kernel import TreePool, allocate_tree_pool
from streamens.members.validation import validate_index_range, validate_nodes
from streamens.parameters import ByteBudget, Rate, UnitFraction
from streamens.storage.state import State

WINDOW_BYTES = 1 << 22
MIN_WINDOW_ROWS, MAX_WINDOW_ROWS = 512, 16_384


class Tree(Member):
    """An incremental decision tree whose leaves hold exponentially decaying class probabilities.

    Parameters
    ----------
    max_features
        The fraction of the features that a leaf samples for each split search, or "sqrt".
    grace
        The number of errors after which a leaf searches for a split. A failed search doubles it.
    min_merit
        The minimum gain of a split, in standard deviations above that of a random split.
    sample_rows
        The number of a leaf's most recent rows that a search uses. A failed search doubles it.
    slow_fade, fast_fade
        The per-row decay factors of a leaf's two sets of class counts. The tree learns the weight
        of each set.
    plain_categories
        A feature with at most this many categories is split only by category identity. Other
        features may also be split by each category's recent class distribution.
    max_depth, max_nodes, max_bytes
        Limits for each tree. At a limit, the tree prunes the leaves that no recent row reached.
    """

    name = "tree"
    shared_scratch = ("rows", "row_nodes")

    max_features: UnitFraction | Literal["sqrt"] = 1.0
    grace: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 5
    min_merit: Annotated[float, msgspec.Meta(ge=0)] = 3.25
    sample_rows: Annotated[int, msgspec.Meta(ge=2, le=MAX_SAMPLE_ROWS)] = 96
    slow_fade: Rate = 0.98
    fast_fade: Rate = 0.65
    plain_categories: Annotated[int, msgspec.Meta(ge=0, lt=CATEGORY_BITS)] = 0
    max_depth: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 40
    max_nodes: Annotated[int, msgspec.Meta(ge=3, le=1 << 24)] = 4096
    max_bytes: ByteBudget = 900_000

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> TreePool:
        return allocate_tree_pool(shape, self.build_settings(shape))

    def build_settings(self, shape: Shape) -> TreeSettings:
        """Return the kernel settings, with the node and window limits that `shape` implies."""
        node_bytes = NODE_DTYPE.itemsize + DETAIL_DTYPE.itemsize + 2 * 4 * shape.n_classes
        max_window_rows = WINDOW_BYTES // (8 * max(shape.n_features, 1))
        window_capacity = min(max(max_window_rows, MIN_WINDOW_ROWS), MAX_WINDOW_ROWS)
        return TreeSettings(
            max_nodes=max(min(self.max_nodes, self.max_bytes // node_bytes), 1),
            max_depth=self.max_depth,
            max_row_age=(1 << window_capacity.bit_length() - 1) - SEGMENT_ROWS,
            feature_fraction=0.0 if self.max_features == "sqrt" else self.max_features,
            grace=self.grace,
            min_merit=self.min_merit,
            sample_rows=self.sample_rows,
            slow_decay=self.slow_fade,
            fast_decay=self.fast_fade,
            plain_categories=self.plain_categories,
        )

    def compute_importances(self, pool: TreePool, schema: Schema) -> Float64Array:
        """Return each feature's split count, weighting a split by 0.5 ** depth."""
        in_use = np.arange(pool.nodes.shape[1]) <= 2 * pool.trees["n_splits"][:, None]
        splits = np.nonzero(in_use & (pool.nodes["left_child"] > 0))
        importances = np.zeros(pool.feature_mask.shape)
        row_fractions = 0.5 ** pool.details["depth"][splits]
        np.add.at(importances, (splits[0], pool.nodes["feature"][splits]), row_fractions)
        return importances

    def copy_state(self, source: TreePool, target: TreePool, step: int) -> None:
        super().copy_state(source, target, step)
        # More features shorten the window, which changes every row's slot if the ring buffer has
        # wrapped. The stored rows are then discarded.
        if target.settings.max_row_age < source.settings.max_row_age and step > len(target.window):
            target.window_start_step[0] = step
        # More classes lower the node limit, so the most recent splits are undone.
        max_splits = (target.settings.max_nodes - 1) // 2
        if target.settings.max_nodes < source.settings.max_nodes:
            target.trees["n_splits"] = target.trees["n_splits"].clip(max=max_splits)
            target.nodes["left_child"][target.nodes["left_child"] > 2 * max_splits] = 0

    def restore_pool_state(self, state: State, pool: TreePool) -> None:
        super().restore_pool_state(state, pool)
        _, n_nodes, _, n_classes = pool.class_probabilities.shape
        validate_nodes(pool.nodes, n_features=pool.window.shape[1])
        validate_index_range("trees.n_splits", pool.trees["n_splits"], (n_nodes + 1) // 2)
        validate_index_range("window_labels", pool.window_labels, n_classes)
