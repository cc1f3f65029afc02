"""Hyperparameters of the nearest-neighbour member."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from streamens.data.schema import Schema
from streamens.jit.arrays import Float64Array
from streamens.members.base import Member
from streamens.members.neighbors.kernel import (
    NeighborPool,
    NeighborSettings,
    allocate_neighbor_pool,
)
from streamens.members.pool import Shape
from streamens.members.validation import validate_index_range
from streamens.parameters import ByteBudget
from streamens.storage.state import State

WindowRows = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
MIN_WINDOW_CAPACITY = 16


class Neighbors(Member):
    """A vote among the nearest recent rows, with standardized inputs and learned feature weights.

    Parameters
    ----------
    n_neighbors
        The number of rows that vote.
    window
        The number of most recent rows that each member stores.
    weighting
        With "rank", a vote's weight decreases slowly with its rank, which suits noisy labels. With
        "distance", it decreases steeply with distance, so the nearest row usually dominates.
    relevance_rate
        The learning rate of the feature weights in the distance. At 0 the weights stay equal.
    max_bytes
        The memory limit for each member's window. With many features, it shortens the window.
    """

    name = "neighbors"
    shared_scratch = ()

    n_neighbors: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 12
    window: WindowRows = 1024
    weighting: Literal["rank", "distance"] = "rank"
    relevance_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.02
    max_bytes: ByteBudget = 1 << 20

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> NeighborPool:
        max_window_rows = max(self.max_bytes // (4 * max(shape.n_features, 1)), MIN_WINDOW_CAPACITY)
        settings = NeighborSettings(
            shape.n_classes, self.n_neighbors, self.weighting == "distance", self.relevance_rate
        )
        return allocate_neighbor_pool(shape, settings, min(self.window, max_window_rows))

    def compute_importances(self, pool: NeighborPool, schema: Schema) -> Float64Array:
        relevances: Float64Array = np.exp(pool.axes["log_relevance"]) * pool.feature_mask
        return relevances

    def copy_state(self, source: NeighborPool, target: NeighborPool, step: int) -> None:
        super().copy_state(source, target, step)
        # More features can shorten the window, which changes every row's ring buffer slot.
        source_capacity, target_capacity = source.labels.shape[1], target.labels.shape[1]
        if target_capacity == source_capacity:
            return
        for member in range(min(len(source.learned_row_counts), len(target.learned_row_counts))):
            ring_offsets = np.arange(target_capacity) - source.learned_row_counts[member]
            source_slots = ring_offsets % source_capacity
            target_slots = ring_offsets % target_capacity
            points = source.points[member][:, source_slots]
            target.points[member][: len(points), target_slots] = points
            target.labels[member, target_slots] = source.labels[member, source_slots]
            target.weights[member, target_slots] = source.weights[member, source_slots]

    def restore_pool_state(self, state: State, pool: NeighborPool) -> None:
        super().restore_pool_state(state, pool)
        validate_index_range("learned_row_counts", pool.learned_row_counts)
        validate_index_range("scales.count", pool.scales["count"])
        validate_index_range("labels", pool.labels, pool.settings.n_classes)
