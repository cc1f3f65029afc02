"""The exact search for a node's best split, by Gini gain over presorted rows."""

import math
from typing import NamedTuple

from streamens.data.block import Block
from streamens.jit.arrays import (
    BoolArray,
    Float64Array,
    Int64Array,
    StructuredArray,
    StructuredScalar,
    UInt32Array,
    create_record_dtype,
)
from streamens.jit.compilation import jit_inline
from streamens.jit.randomness import mix_seed, sample_integer

# A node's rows are in columns [start, stop) of every row of `Workspace.row_order`.
NODE_RANGE_DTYPE = create_record_dtype(
    ("start", "i8"), ("stop", "i8"), ("parent", "i8"), ("depth", "i8")
)
SPLIT_DTYPE = create_record_dtype(
    ("purity", "f8"),  # sum(class weight ** 2) / total weight, added over both sides
    ("threshold", "f8"),  # for a categorical split, the one category that goes left
    ("candidate", "i8"),  # index into `Workspace.features`, or -1 for no split
    ("missing_right", "i8"),
)


class CartSettings(NamedTuple):
    feature_fraction: float  # 0 means sqrt(feature count)
    min_leaf_rows: int
    smoothing: float
    max_depth: int


class Workspace(NamedTuple):
    """Scratch arrays for one fit. A candidate is one of the features that the tree may use."""

    features: Int64Array  # (candidates,): each candidate's column in the block
    values: Float64Array  # (candidates, rows)
    # (candidates + 1, rows): row indices sorted by value, NaN last. The last is in stream order.
    row_order: UInt32Array
    labels: UInt32Array  # (rows,)
    candidates: Int64Array  # (candidates,): a permutation, for sampling without replacement
    node_ranges: StructuredArray  # NODE_RANGE_DTYPE (nodes,)
    is_right: BoolArray  # (rows,)
    right_rows: UInt32Array  # (rows,)
    class_weights: Float64Array  # (classes,): of the current node
    left_weights: Float64Array  # (classes,): to the left of the current threshold
    best_split: StructuredArray  # SPLIT_DTYPE (1,)


class _SplitSums(NamedTuple):
    """Running sums for the left side of a split, and the right side's squared class weights."""

    n_rows: int
    weight: float
    squared_weights: float
    right_squared_weights: float


@jit_inline
def search_split(
    workspace: Workspace,
    rows: Block,
    node_range: StructuredScalar,
    settings: CartSettings,
    random_seed: int,
) -> float:
    """Write the node's best split to `workspace.best_split`, and return its gain, or 0 if none."""
    weight = squared_weights = 0.0
    for class_weight in workspace.class_weights:
        weight += class_weight
        squared_weights += class_weight * class_weight
    best_split, n_candidates = workspace.best_split[0], len(workspace.candidates)
    # The margin prevents a split whose gain is only rounding error.
    best_split.purity, best_split.candidate = squared_weights / weight + 1e-12 * weight, -1
    if best_split.purity >= weight:
        return 0.0

    n_remaining = math.ceil(settings.feature_fraction * n_candidates or math.sqrt(n_candidates))
    # Candidates are visited in random order, so `random_seed` breaks ties.
    for attempt in range(n_candidates):
        sampled_index = attempt + sample_integer(
            mix_seed(random_seed, attempt), n_candidates - attempt
        )
        candidate = workspace.candidates[sampled_index]
        workspace.candidates[sampled_index] = workspace.candidates[attempt]
        workspace.candidates[attempt] = candidate
        row_order = workspace.row_order[candidate, node_range.start : node_range.stop]
        values = workspace.values[candidate]
        if values[row_order[0]] == values[row_order[-1]] or math.isnan(values[row_order[0]]):
            continue
        _evaluate_feature(
            workspace,
            rows,
            candidate,
            row_order,
            _SplitSums(0, 0.0, 0.0, squared_weights),
            weight,
            settings,
        )
        n_remaining -= 1
        if n_remaining == 0:
            break
    return float(best_split.purity - squared_weights / weight) if best_split.candidate >= 0 else 0.0


@jit_inline
def _evaluate_feature(
    workspace: Workspace,
    rows: Block,
    candidate: int,
    row_order: UInt32Array,
    initial_sums: _SplitSums,
    weight: float,
    settings: CartSettings,
) -> None:
    """Update `workspace.best_split` from every threshold of one candidate feature.

    `row_order` is uint32 (node rows,), sorted by that feature. `weight` is the node's total weight.
    """
    values, best_split = workspace.values[candidate], workspace.best_split[0]
    categorical = rows.categorical[workspace.features[candidate]]
    n_rows = n_present = len(row_order)
    while math.isnan(values[row_order[n_present - 1]]):
        n_present -= 1
    has_missing = n_present < n_rows

    for missing_left in range(2 if has_missing and not categorical else 1):
        workspace.left_weights[:] = 0.0
        sums = initial_sums
        for index in range(n_present, n_rows if missing_left else 0):
            sums = _move_row_left(workspace, rows, row_order[index], sums)
        for index in range(n_present):
            sums = _move_row_left(workspace, rows, row_order[index], sums)
            value = values[row_order[index]]
            next_value = values[row_order[index + 1]] if index + 1 < n_present else math.inf
            if value == next_value:
                continue
            right_weight = weight - sums.weight
            # Compare cross-multiplied purities, because division is slow and most splits lose.
            purity = sums.squared_weights * right_weight + sums.right_squared_weights * sums.weight
            if (
                purity > best_split.purity * (sums.weight * right_weight)
                and min(sums.n_rows, n_rows - sums.n_rows) >= settings.min_leaf_rows
                and right_weight > 1e-9 * weight
            ):
                best_split.purity = purity / (sums.weight * right_weight)
                best_split.candidate = candidate
                midpoint = 0.5 * (value + next_value)
                rounded_up = midpoint == next_value and next_value < math.inf
                best_split.threshold = value if categorical or rounded_up else midpoint
                best_split.missing_right = (
                    not missing_left if has_missing else right_weight > sums.weight
                )
            if categorical:  # Split each category against all the others.
                workspace.left_weights[:] = 0.0
                sums = initial_sums


@jit_inline
def _move_row_left(workspace: Workspace, rows: Block, row: int, sums: _SplitSums) -> _SplitSums:
    """Move `row` from the right side of the split to the left, and return the updated sums."""
    label, weight = workspace.labels[row], rows.w[row]
    left_weight = workspace.left_weights[label]
    workspace.left_weights[label] = left_weight + weight
    return _SplitSums(
        sums.n_rows + 1,
        sums.weight + weight,
        sums.squared_weights + weight * (2.0 * left_weight + weight),
        sums.right_squared_weights
        - weight * (2.0 * (workspace.class_weights[label] - left_weight) - weight),
    )
