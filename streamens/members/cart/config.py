"""Hyperparameters of the decision trees that are fitted to a whole chunk."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.data.schema import Schema
from streamens.jit.arrays import Float64Array
from streamens.jit.compilation import run_on_pool
from streamens.members.base import Member
from streamens.members.cart.kernel import CartPool, allocate_cart_pool, allocate_workspace, fit_cart
from streamens.members.cart.split_search import CartSettings
from streamens.members.pool import Shape
from streamens.members.validation import validate_index_range, validate_nodes
from streamens.parameters import UnitFraction
from streamens.storage.state import State

Depth = Annotated[int, msgspec.Meta(ge=1, le=1000)]
LeafRows = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]


class Cart(Member):
    """A tree grown breadth-first on Gini gain, with exact thresholds.

    Breiman, Friedman, Olshen and Stone, "Classification and regression trees", 1984.

    Parameters
    ----------
    max_features
        The fraction of the features that each node samples, or "sqrt".
    min_leaf_rows
        The minimum number of rows on each side of a split.
    smoothing
        The weight, in rows, of the parent's class probabilities as a prior for a node's.
    max_depth, max_nodes
        Limits for each tree.
    """

    name = "cart"
    incremental = False

    max_features: UnitFraction | Literal["sqrt"] = 1.0
    min_leaf_rows: LeafRows = 3
    smoothing: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 1.0
    max_depth: Depth = 30
    max_nodes: Annotated[int, msgspec.Meta(ge=3, le=1 << 24)] = 16_384

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> Any:
        max_leaves = min(max(shape.n_rows // self.min_leaf_rows, 2), 2**self.max_depth)
        settings = CartSettings(
            feature_fraction=0.0 if self.max_features == "sqrt" else self.max_features,
            min_leaf_rows=self.min_leaf_rows,
            smoothing=self.smoothing,
            max_depth=self.max_depth,
        )
        return allocate_cart_pool(shape, min(self.max_nodes, 2 * max_leaves - 1), settings)

    def fit(self, pool: CartPool, member: int, rows: Block, step: int, random_seed: int) -> None:
        features = np.flatnonzero(pool.feature_mask[member, : len(rows.categorical)])
        workspace = allocate_workspace(rows, features, pool.nodes.shape[1])
        run_on_pool(fit_cart, pool, member, rows, workspace, random_seed)

    def compute_importances(self, pool: CartPool, schema: Schema) -> Float64Array:
        return pool.feature_gains

    def restore_pool_state(self, state: State, pool: CartPool) -> None:
        super().restore_pool_state(state, pool)
        validate_nodes(pool.nodes, n_features=pool.feature_mask.shape[1])
        # Traversal only moves to higher indices, so a child before its parent would never end it.
        children = pool.nodes["left_child"]
        child_offsets = (children - np.arange(pool.nodes.shape[1]))[children > 0]
        validate_index_range("nodes.left_child - node index", child_offsets, start=1)


class Stump(Cart):
    """A tree with one split."""

    name = "stump"

    min_leaf_rows: LeafRows = 1
    max_depth: Depth = 1
