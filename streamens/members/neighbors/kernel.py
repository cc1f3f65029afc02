"""A pool of nearest-neighbour classifiers, each with a window of rows and a learned distance."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamens.data.block import Block, count_classes
from streamens.jit.arrays import (
    BoolArray,
    ClassIndexArray,
    Float32Array,
    Float64Array,
    Int64Array,
    StructuredArray,
    UInt32Array,
)
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.members.pool import Shape
from streamens.members.scaling import SCALE_DTYPE, update_scale
from streamens.storage.arrays import Stored, create_stored_dtype

# The limit on one feature's distance, in standard deviations, so that no outlier dominates.
MAX_FEATURE_DISTANCE = 4.0
MAX_COORDINATE = 1e15
DISTANCE_EPSILON = 1e-6
RANK_OFFSET = 4.0
WARMUP_ROWS, RESCALE_INTERVAL_ROWS = 32, 128
MAX_LOG_RELEVANCE = 5.0
RELEVANCE_DECAY = 0.01
GRADIENT_AVERAGE_ROWS = 200
# A neighbour's sort key has its float32 distance bits in the high half and its age in the low half.
# Non-negative floats have the same order as their bit patterns.
AGE_BITS = 32
EMPTY_KEY = 2**63 - 1

# Windows store float32 for speed. Values are stored as (value - origin) / unit, with the origin
# tracking the feature's mean, so that large values keep their small differences.
AXIS_DTYPE = create_stored_dtype(
    origin=("origin", "f8"),
    unit=("unit", "f8"),  # 0 until the feature has had a value
    log_relevance=("log_relevance", "f8"),  # the log of the feature's weight in the distance
    mean_squared_gradient=("mean_squared_gradient", "f8"),  # a moving average, as in RMSProp
)


class NeighborSettings(NamedTuple):
    n_classes: int
    n_neighbors: int
    by_distance: bool
    relevance_rate: float


class _Scratch(NamedTuple):
    """The state of the search for the row last passed to `measure_distances`."""

    query: Float32Array  # (features,): the row's coordinates
    active_features: Int64Array  # (features,): the indices of its present, unmasked features
    relevances: Float32Array  # (features,): normalized to a mean of 1
    distances: Float32Array  # (window rows,)
    distance_bits: NDArray[np.int32]  # a view of `distances`
    candidates: UInt32Array  # (window rows,): rows closer than the farthest current neighbour
    keys: Int64Array  # (neighbours,): sort keys, ascending
    nearest_slots: UInt32Array  # (neighbours,): window slots, nearest first
    nearest_distances: Float32Array  # (neighbours,)
    nearest_labels: UInt32Array  # (neighbours,)
    n_found: Int64Array  # (1,)
    neighbor_weights: Float64Array  # (neighbours,)
    gradients: Float64Array  # (features,)


class NeighborPool(NamedTuple):
    """Nearest-neighbour members. See `Pool` for the methods.

    Each window is a ring buffer that fills backwards, so ascending slots go from newest to oldest.
    """

    feature_mask: Annotated[BoolArray, Stored("feature_mask")]  # (members, features)
    learned_row_counts: Annotated[Int64Array, Stored("learned_row_counts")]  # (members,)
    scales: Annotated[StructuredArray, Stored("scales")]  # SCALE_DTYPE (members, features)
    axes: Annotated[StructuredArray, Stored("axes")]  # AXIS_DTYPE (members, features)
    # (members, features, window rows): a coordinate, or a category code + 1. Missing is 0.
    points: Annotated[Float32Array, Stored("points")]
    labels: Annotated[ClassIndexArray, Stored("labels")]  # (members, window rows)
    weights: Annotated[Float32Array, Stored("weights")]  # (members, window rows)
    settings: NeighborSettings
    scratch: _Scratch

    def prepare_segment(self, segment: Block, step: int) -> None:
        """Do nothing: members have separate scales, because their windows hold different rows."""

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        measure_distances(self, member, segment, row)
        search_neighbors(self, member, 0, self.labels.shape[1])
        return tally_votes(self, member, self.settings.by_distance, count_classes(segment), out)

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        if weight > 0.0:
            _update_relevances(self, member, segment.categorical, segment.y[row])
            _store_row(self, member, segment, row, weight)

    def reset_member(
        self, member: int, segment: Block, n_recent: int, step: int, random_seed: int
    ) -> None:
        self.learned_row_counts[member] = 0
        for feature in range(self.axes.shape[1]):
            axis, scale = self.axes[member, feature], self.scales[member, feature]
            axis.origin = axis.unit = axis.log_relevance = axis.mean_squared_gradient = 0.0
            scale.count = 0
            scale.running_mean = scale.variance = scale.clip_radius = 0.0


def allocate_neighbor_pool(shape: Shape, settings: NeighborSettings, n_rows: int) -> NeighborPool:
    per_feature_shape = (shape.n_members, shape.n_features)
    distances = np.empty(n_rows, np.float32)
    return NeighborPool(
        feature_mask=np.zeros(per_feature_shape, np.bool_),
        learned_row_counts=np.zeros(shape.n_members, np.int64),
        scales=np.zeros(per_feature_shape, SCALE_DTYPE),
        axes=np.zeros(per_feature_shape, AXIS_DTYPE),
        points=np.zeros((*per_feature_shape, n_rows), np.float32),
        labels=np.zeros((shape.n_members, n_rows), np.int16),
        weights=np.zeros((shape.n_members, n_rows), np.float32),
        settings=settings,
        scratch=_Scratch(
            query=np.empty(shape.n_features, np.float32),
            active_features=np.empty(shape.n_features, np.int64),
            relevances=np.empty(shape.n_features, np.float32),
            distances=distances,
            distance_bits=distances.view(np.int32),
            candidates=np.empty(n_rows, np.uint32),
            keys=np.empty(settings.n_neighbors, np.int64),
            nearest_slots=np.empty(settings.n_neighbors, np.uint32),
            nearest_distances=np.empty(settings.n_neighbors, np.float32),
            nearest_labels=np.empty(settings.n_neighbors, np.uint32),
            n_found=np.zeros(1, np.int64),
            neighbor_weights=np.empty(settings.n_neighbors),
            gradients=np.empty(shape.n_features),
        ),
    )


@jit_inline
def _clip_coordinate(coordinate: float) -> np.float32:
    return np.float32(min(max(coordinate, -MAX_COORDINATE), MAX_COORDINATE))


@jit_inline
def _compute_feature_distance(
    first: np.float32, second: np.float32, categorical: bool
) -> np.float32:
    """Return the capped absolute difference. Different categories have a distance of 1."""
    distance = abs(first - second)
    max_distance = np.float32(1.0 if categorical else MAX_FEATURE_DISTANCE)
    return distance if distance < max_distance else max_distance


@jit_inline
def _get_first_filled_slot(pool: NeighborPool, member: int) -> int:
    return max(pool.labels.shape[1] - int(pool.learned_row_counts[member]), 0)


@jit_noinline
def measure_distances(pool: NeighborPool, member: int, segment: Block, row: int) -> None:
    """Write the row's distance to each window row to `pool.scratch`, and reset the search."""
    scratch, n_features = pool.scratch, len(segment.categorical)
    total, n_active = 0.0, 0
    for feature in range(n_features):
        axis, value = pool.axes[member, feature], segment.X[row, feature]
        scratch.query[feature] = scratch.relevances[feature] = 0.0
        if value != value or not pool.feature_mask[member, feature]:
            continue
        if segment.categorical[feature]:
            scratch.query[feature] = value + 1.0
        elif axis.unit > 0.0:
            scratch.query[feature] = _clip_coordinate((value - axis.origin) / axis.unit)
        scratch.relevances[feature] = math.exp(axis.log_relevance)
        total += float(scratch.relevances[feature])
        scratch.active_features[n_active] = feature
        n_active += 1

    for feature in scratch.active_features[:n_active]:
        scratch.relevances[feature] *= n_active / total
    _accumulate_distances(pool, member, scratch.active_features[:n_active], segment.categorical)
    for rank in range(len(scratch.keys)):
        scratch.keys[rank] = EMPTY_KEY


@jit_inline
def _accumulate_distances(
    pool: NeighborPool, member: int, active_features: Int64Array, categorical: BoolArray
) -> None:
    """Write the weighted L1 distances over `active_features` to `scratch.distances`.

    Features are processed in pairs, which halves the stores. An odd last feature is paired with
    itself at weight 0.
    """
    first_slot = _get_first_filled_slot(pool, member)
    query = pool.scratch.query
    relevances = pool.scratch.relevances
    distances = pool.scratch.distances[first_slot:]
    for index in range(len(distances)):
        distances[index] = 0.0
    for pair_start in range(0, len(active_features), 2):
        a = active_features[pair_start]
        b = active_features[min(pair_start + 1, len(active_features) - 1)]
        a_points = pool.points[member, a][first_slot:]
        b_points = pool.points[member, b][first_slot:]
        a_query, a_categorical, a_relevance = query[a], categorical[a], relevances[a]
        b_query = query[b]
        b_categorical = categorical[b]
        b_relevance = relevances[b] * np.float32(a != b)
        for index in range(len(distances)):
            partial_sum = distances[index] + a_relevance * _compute_feature_distance(
                a_points[index], a_query, a_categorical
            )
            distances[index] = partial_sum + b_relevance * _compute_feature_distance(
                b_points[index], b_query, b_categorical
            )


@jit_noinline
def search_neighbors(pool: NeighborPool, member: int, min_age: int, max_age: int) -> None:
    """Merge the window rows with an age in [min_age, max_age) into the current neighbours.

    The newest row has age 0, and wins a tie. Call `measure_distances` first.
    """
    scratch, n_rows = pool.scratch, pool.labels.shape[1]
    keys, candidates = scratch.keys, scratch.candidates
    newest_slot = -int(pool.learned_row_counts[member]) % n_rows
    age, max_age = min_age, min(max_age, n_rows - _get_first_filled_slot(pool, member))
    # This loop does not branch on distances, because such branches are mispredicted.
    while age < max_age:
        start = newest_slot + age if newest_slot + age < n_rows else newest_slot + age - n_rows
        distance_bits = scratch.distance_bits[
            start : start + min(max_age - age, age // 2 + len(keys))
        ]
        limit = np.int32(keys[-1] >> AGE_BITS)
        for candidate in range(_find_indices_below(distance_bits, limit, candidates)):
            index = candidates[candidate]
            key = np.int64(distance_bits[index]) << AGE_BITS | age + np.int64(index)
            previous_key = np.int64(0)
            for rank in range(len(keys)):
                current_key = keys[rank]
                keys[rank] = min(current_key, max(previous_key, key))
                previous_key = current_key
        age += len(distance_bits)

    scratch.n_found[0] = min(max_age, len(keys))
    for rank in range(scratch.n_found[0]):
        slot = newest_slot + (keys[rank] & (1 << AGE_BITS) - 1)
        scratch.nearest_slots[rank] = slot = slot if slot < n_rows else slot - n_rows
        scratch.nearest_distances[rank] = scratch.distances[slot]
        scratch.nearest_labels[rank] = pool.labels[member, slot]


@jit_inline
def _find_indices_below(values: NDArray[np.int32], limit: np.int32, out: UInt32Array) -> int:
    """Write the indices at which `values` is below `limit` to `out`, and return their count.

    `values` is int32 (n,), and `out` is uint32 (at least n,). The loop is unrolled by four.
    """
    count, n_unrolled = np.uint64(0), len(values) & ~3
    for group in range(n_unrolled // 4):
        index = 4 * group
        second = count + np.uint64(values[index] < limit)
        third = second + np.uint64(values[index + 1] < limit)
        fourth = third + np.uint64(values[index + 2] < limit)
        next_count = fourth + np.uint64(values[index + 3] < limit)
        out[count], out[second], out[third], out[fourth] = index, index + 1, index + 2, index + 3
        count = next_count
    for index in range(n_unrolled, len(values)):
        out[count] = index
        count += np.uint64(values[index] < limit)
    return int(np.int64(count))


@jit_inline
def _compute_distance_weight(distances: Float32Array, rank: int) -> float:
    """Return (nearest distance / distance at `rank`) ** 6. `distances` is ascending."""
    ratio = (float(distances[0]) + DISTANCE_EPSILON) / (float(distances[rank]) + DISTANCE_EPSILON)
    cube = ratio * ratio * ratio
    return cube * cube


@jit_inline
def tally_votes(
    pool: NeighborPool, member: int, by_distance: bool, n_classes: int, out: Float32Array
) -> bool:
    """Write the current neighbours' weighted class fractions to `out`, float32 (classes,).

    Return False if there are no neighbours.
    """
    scratch = pool.scratch
    total = 0.0
    for rank in range(scratch.n_found[0]):
        vote_weight = (
            _compute_distance_weight(scratch.nearest_distances, rank)
            if by_distance
            else 1 / (rank + RANK_OFFSET)
        )
        scratch.neighbor_weights[rank] = (
            vote_weight * pool.weights[member, scratch.nearest_slots[rank]]
        )
        total += scratch.neighbor_weights[rank]
    for label in range(n_classes):
        out[label] = 0.0
    for rank in range(scratch.n_found[0]):
        scratch.neighbor_weights[rank] /= total
    for rank in range(scratch.n_found[0]):
        out[scratch.nearest_labels[rank]] += scratch.neighbor_weights[rank]
    return total > 0.0


@jit_inline
def _update_relevances(pool: NeighborPool, member: int, categorical: BoolArray, label: int) -> None:
    """Take a gradient ascent step on the true class's fraction of the neighbours' weight.

    As in neighbourhood components analysis, a feature's relevance increases if the feature
    separates the row from the neighbours of other classes, and not from those of class `label`.
    """
    scratch, n_found = pool.scratch, pool.scratch.n_found[0]
    total = true_class_weight = 0.0
    for rank in range(n_found):
        scratch.neighbor_weights[rank] = _compute_distance_weight(scratch.nearest_distances, rank)
        total += scratch.neighbor_weights[rank]
        true_class_weight += scratch.neighbor_weights[rank] * (
            scratch.nearest_labels[rank] == label
        )
    if not 0.0 < true_class_weight < total:
        return
    true_class_fraction = true_class_weight / total
    for rank in range(n_found):
        residual = true_class_fraction - (scratch.nearest_labels[rank] == label)
        distance = scratch.nearest_distances[rank] + DISTANCE_EPSILON
        scratch.neighbor_weights[rank] *= residual / (
            total * (true_class_fraction + 0.1) * distance
        )

    n_averaged = min(pool.learned_row_counts[member] + 1, GRADIENT_AVERAGE_ROWS)
    mean_square = 0.0
    for feature in range(len(categorical)):
        axis, points = pool.axes[member, feature], pool.points[member, feature]
        gradient = 0.0
        for rank in range(n_found):
            point = points[scratch.nearest_slots[rank]]
            gradient += scratch.neighbor_weights[rank] * _compute_feature_distance(
                point, scratch.query[feature], categorical[feature]
            )
        scratch.gradients[feature] = gradient = gradient * scratch.relevances[feature]
        axis.mean_squared_gradient += (
            gradient * gradient + 1e-100 - axis.mean_squared_gradient
        ) / n_averaged
        mean_square += axis.mean_squared_gradient / len(categorical)
    for feature in range(len(categorical)):
        axis = pool.axes[member, feature]
        gradient_scale = math.sqrt(axis.mean_squared_gradient) + 0.3 * math.sqrt(mean_square) + 1e-9
        update = scratch.gradients[feature] / gradient_scale - RELEVANCE_DECAY * axis.log_relevance
        log_relevance = axis.log_relevance + pool.settings.relevance_rate * update + 1e-100
        axis.log_relevance = min(max(log_relevance, -MAX_LOG_RELEVANCE), MAX_LOG_RELEVANCE)


@jit_inline
def _store_row(pool: NeighborPool, member: int, segment: Block, row: int, weight: float) -> None:
    """Add the row to the member's window, and periodically restandardize the window."""
    pool.learned_row_counts[member] += 1
    slot = -pool.learned_row_counts[member] % pool.labels.shape[1]
    pool.labels[member, slot], pool.weights[member, slot] = segment.y[row], weight
    is_rescale_due = pool.learned_row_counts[member] % RESCALE_INTERVAL_ROWS == 0
    for feature in range(len(segment.categorical)):
        points, value = pool.points[member, feature], segment.X[row, feature]
        points[slot] = pool.scratch.query[feature]
        if segment.categorical[feature] or not pool.feature_mask[member, feature]:
            continue
        axis, scale = pool.axes[member, feature], pool.scales[member, feature]
        update_scale(scale, value)
        is_warmup = value == value and scale.count < WARMUP_ROWS
        if axis.unit == 0.0 and value == value:
            axis.origin, axis.unit = value, max(abs(value), 1.0)
        elif scale.variance > 0.0 and (is_rescale_due or is_warmup):
            unit = math.sqrt(scale.variance)
            scale_ratio, shift = axis.unit / unit, (axis.origin - scale.running_mean) / unit
            filled = points[_get_first_filled_slot(pool, member) :]
            for index in range(len(filled)):
                filled[index] = _clip_coordinate(float(filled[index]) * scale_ratio + shift)
            axis.origin, axis.unit = scale.running_mean, unit
