"""The search for a leaf's best split, by Gini gain on histograms of its recent rows."""

import math
from typing import NamedTuple

import numpy as np

from streamens.jit.arrays import BoolArray, Float64Array, UInt32Array
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.jit.randomness import mix_seed, sample_integer, sample_uniform
from streamens.members.tree.arrays import (
    MISSING_BIN,
    N_BINS,
    NUMERIC_BINS,
    LeafSample,
    get_category_bit,
    get_ring_slot,
)

RANGE_SAMPLE_ROWS = 8


class _SampleTotals(NamedTuple):
    n_rows: int
    n_classes: int
    weight: float
    purity: float  # sum(class weight ** 2) / weight
    merit_per_gain: float


@jit_noinline
def search_split(
    sample: LeafSample,
    n_rows: int,
    window: Float64Array,
    categorical: BoolArray,
    feature_mask: BoolArray,
    feature_fraction: float,
    random_seed: int,
) -> float:
    """Write the best split of the sample's first `n_rows` rows to `sample.best_split`.

    Return its merit: the Gini gain in standard deviations above that of a random split.

    window : float64 (window rows, features)
    categorical, feature_mask : bool (features,)
    """
    best_split = sample.best_split[0]
    best_split.merit = -math.inf
    totals = _count_classes(sample, n_rows)
    if totals.merit_per_gain == 0.0:
        return -math.inf

    n_candidates = 0
    for feature in range(len(categorical)):
        sample.features[n_candidates] = feature
        n_candidates += feature_mask[feature]
    n_remaining = math.ceil(feature_fraction * n_candidates or math.sqrt(n_candidates))

    # A feature that is constant in the sample does not count as sampled. The limit on attempts
    # bounds the cost on sparse data.
    for attempt in range(min(n_candidates, 4 * n_remaining)):
        random_seed = mix_seed(random_seed, attempt)
        sampled_index = sample_integer(random_seed, n_candidates - attempt)
        feature = sample.features[sampled_index]
        sample.features[sampled_index] = sample.features[n_candidates - attempt - 1]
        for row in range(n_rows):
            sample.values[row] = window[
                get_ring_slot(sample.steps[row], window), np.uint64(feature)
            ]
        varies = _evaluate_thresholds(sample, totals, feature, mix_seed(random_seed, 0))
        if categorical[feature]:
            _evaluate_subsets(sample, totals, feature, mix_seed(random_seed, 1))
        n_remaining -= varies
        if n_remaining == 0:
            break
    return float(best_split.merit)


@jit_inline
def _count_classes(sample: LeafSample, n_rows: int) -> _SampleTotals:
    """Renumber `sample.labels` compactly, fill `sample.class_weights`, and return the totals."""
    sample.compact_labels[:] = -1
    n_classes = 0
    weight = squared_weights = 0.0
    for row in range(n_rows):
        label = sample.labels[row]
        if sample.compact_labels[label] < 0:
            sample.compact_labels[label] = n_classes
            sample.class_weights[n_classes] = 0.0
            n_classes += 1
        sample.labels[row] = sample.compact_labels[label]
        weight += sample.weights[row]
        squared_weights += sample.weights[row] * sample.weights[row]
    _add_weights(sample.class_weights, sample.labels[:n_rows], sample.weights)
    purity = 0.0
    for label in range(n_classes):
        purity += sample.class_weights[label] * sample.class_weights[label] / weight
    impurity = weight - purity
    effective_rows = weight * weight / squared_weights
    is_impure = n_classes > 1 and impurity > 1e-9 * weight
    return _SampleTotals(
        n_rows, n_classes, weight, purity, effective_rows / impurity if is_impure else 0.0
    )


@jit_inline
def _compute_merit(totals: _SampleTotals, gain: float, degrees_of_freedom: int) -> float:
    """Standardize `gain` by its distribution when the feature is independent of the label.

    The scaled gain is then approximately chi-squared, with `degrees_of_freedom` per class.
    """
    excess = gain * totals.merit_per_gain - degrees_of_freedom
    return excess / math.sqrt(2.0 * degrees_of_freedom / (totals.n_classes - 1))


@jit_inline
def _evaluate_thresholds(
    sample: LeafSample, totals: _SampleTotals, feature: int, random_seed: int
) -> bool:
    """Evaluate splits at the edges of equal-width bins, and return whether the feature varies."""
    values = sample.values[: totals.n_rows]
    # The range of a small subsample usually excludes outliers. They fall into the outer bins.
    stride = max(len(values) // RANGE_SAMPLE_ROWS, 1)
    low, high = _find_value_range(values, sample_integer(random_seed, stride), stride)
    if not low < high:
        low, high = _find_value_range(values, 0, 1)
    if low > high:
        return False
    width = (high - low) / (NUMERIC_BINS - 2) if high - low > 1e-300 else 1.0
    origin = low - width * (0.05 + 0.9 * sample_uniform(mix_seed(random_seed, 0)))

    inverse_width = 1.0 / width
    for row in range(len(values)):
        position = (values[row] - origin) * inverse_width
        position = position if position > 0.0 else 0.0
        position = position if position < NUMERIC_BINS - 1.0 else NUMERIC_BINS - 1.0
        _assign_row_to_bin(
            sample, row, np.int32(position if values[row] == values[row] else MISSING_BIN)
        )
    _build_histogram(sample, totals, NUMERIC_BINS)

    order = sample.bin_order
    n_bins = 0
    for index in range(NUMERIC_BINS):
        order[n_bins] = index
        n_bins += sample.bin_weights[index] > 0.0
    has_missing = sample.bin_weights[MISSING_BIN] > 0.0
    order[n_bins] = MISSING_BIN

    best_split = sample.best_split[0]
    for missing_left in range(1 + has_missing):
        gain, n_left, left_weight = _find_best_boundary(
            sample, totals, n_bins + has_missing - missing_left, missing_left == 1
        )
        merit = _compute_merit(totals, gain, 1)
        if n_left > 0 and merit > best_split.merit:
            best_split.merit = merit
            best_split.feature = feature
            best_split.by_subset = 0
            best_split.right_subset = 0
            midpoint = (order[n_left - 1] + 1 + order[n_left]) / 2
            best_split.threshold = origin + midpoint * width if n_left < n_bins else math.inf
            heavier_right = 2.0 * left_weight < totals.weight
            best_split.missing_right = missing_left == 0 if has_missing else heavier_right
    return bool(n_bins + has_missing > 1)


@jit_noinline
def _evaluate_subsets(
    sample: LeafSample, totals: _SampleTotals, feature: int, random_seed: int
) -> None:
    """Sort the categories by their fraction of one random class, and evaluate each prefix."""
    for row in range(totals.n_rows):
        value = sample.values[row]
        _assign_row_to_bin(sample, row, get_category_bit(value) if value == value else MISSING_BIN)
    _build_histogram(sample, totals, MISSING_BIN)

    label = sample.labels[sample_integer(random_seed, totals.n_rows)]
    order, keys = sample.bin_order, sample.bin_keys
    n_bins = 0
    for index in range(MISSING_BIN + 1):
        if sample.bin_weights[index] > 0.0:
            keys[index] = _get_bin_weight(sample, label, index) / sample.bin_weights[index]
            rank = n_bins
            while rank > 0 and keys[order[rank - 1]] > keys[index]:
                order[rank] = order[rank - 1]
                rank -= 1
            order[rank] = index
            n_bins += 1

    gain, n_left, left_weight = _find_best_boundary(sample, totals, n_bins, False)
    best_split = sample.best_split[0]
    if n_left == 0 or _compute_merit(totals, gain, n_bins - 1) <= best_split.merit:
        return
    best_split.merit = _compute_merit(totals, gain, n_bins - 1)
    best_split.feature = feature
    best_split.by_subset = 1
    best_split.threshold = 0.0
    # Categories that are not in the sample go to the side with the greater weight.
    heavier_right = 2.0 * left_weight < totals.weight
    best_split.right_subset, best_split.missing_right = -1 if heavier_right else 0, heavier_right
    for rank in range(n_bins):
        if (rank >= n_left) == heavier_right:
            continue
        if order[rank] == MISSING_BIN:
            best_split.missing_right = not heavier_right
        else:
            best_split.right_subset ^= np.int64(1) << order[rank]


@jit_inline
def _find_value_range(values: Float64Array, start: int, stride: int) -> tuple[float, float]:
    """Return the minimum and maximum of `values[start::stride]`, or (inf, -inf) if all are NaN."""
    low, high = math.inf, -math.inf
    for row in range(start, len(values), stride):
        low = values[row] if values[row] < low else low
        high = values[row] if values[row] > high else high
    return low, high


@jit_inline
def _add_weights(sums: Float64Array, indices: UInt32Array, weights: Float64Array) -> None:
    """Add `weights[i]` to `sums[indices[i]]` for each of `indices`.

    Four indices are loaded at a time, because many CPUs stall a load behind an indirect store.
    """
    n_unrolled = len(indices) & ~3
    for group in range(n_unrolled // 4):
        row = 4 * group
        a, b, c, d = indices[row], indices[row + 1], indices[row + 2], indices[row + 3]
        sums[a] += weights[row]
        sums[b] += weights[row + 1]
        sums[c] += weights[row + 2]
        sums[d] += weights[row + 3]
    for row in range(n_unrolled, len(indices)):
        sums[indices[row]] += weights[row]


@jit_inline
def _assign_row_to_bin(sample: LeafSample, row: int, index: np.int32 | int) -> None:
    sample.histogram_indices[row] = sample.labels[row] * N_BINS + index


@jit_inline
def _get_bin_weight(sample: LeafSample, label: int, index: int) -> float:
    return float(sample.histogram[np.uint64(label * N_BINS + index)])


@jit_inline
def _build_histogram(sample: LeafSample, totals: _SampleTotals, n_bins: int) -> None:
    """Sum the row weights by class and bin, for the first `n_bins` bins and `MISSING_BIN`."""
    for label in range(totals.n_classes):
        for index in range(n_bins):
            sample.histogram[np.uint64(label * N_BINS + index)] = 0.0
        sample.histogram[np.uint64(label * N_BINS + MISSING_BIN)] = 0.0
    _add_weights(sample.histogram, sample.histogram_indices[: totals.n_rows], sample.weights)
    weights = sample.bin_weights
    for index in range(n_bins):
        weights[index] = 0.0
    weights[MISSING_BIN] = 0.0
    for label in range(totals.n_classes):
        for index in range(n_bins):
            weights[index] += _get_bin_weight(sample, label, index)
        weights[MISSING_BIN] += _get_bin_weight(sample, label, MISSING_BIN)


@jit_inline
def _find_best_boundary(
    sample: LeafSample, totals: _SampleTotals, n_bins: int, missing_left: bool
) -> tuple[float, int, float]:
    """Find the best split of `bin_order[:n_bins]` into a prefix and a suffix.

    Return its gain, and the prefix's bin count and weight. The count is 0 if no split has a gain.
    """
    left = sample.left_weights
    for label in range(totals.n_classes):
        left[label] = _get_bin_weight(sample, label, MISSING_BIN) if missing_left else 0.0
    left_weight = sample.bin_weights[MISSING_BIN] if missing_left else 0.0

    best_gain, best_n_left, best_left_weight = 0.0, 0, 0.0
    for rank in range(n_bins - 1):
        index = sample.bin_order[rank]
        left_weight += sample.bin_weights[index]
        left_squares = right_squares = 0.0
        for label in range(totals.n_classes):
            left[label] += _get_bin_weight(sample, label, index)
            right = sample.class_weights[label] - left[label]
            left_squares += left[label] * left[label]
            right_squares += right * right
        # With very unequal row weights, this subtraction can round to zero.
        right_weight = max(totals.weight - left_weight, 1e-12 * totals.weight)
        gain = left_squares / left_weight + right_squares / right_weight - totals.purity
        # Branchless, because a branch here would be mispredicted several times per call.
        best_n_left = max(best_n_left, (rank + 1) * (gain > best_gain))
        best_left_weight = max(best_left_weight, left_weight * (gain > best_gain))
        best_gain = max(best_gain, gain)
    return best_gain, best_n_left, best_left_weight
