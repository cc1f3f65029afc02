"""Fitting one tree to the derivatives of the loss.

Splits are found on a sample of rows, from one gradient per row: with more than two classes, a
random projection of the classes' gradients (Iosipoi and Vakhrushev, "SketchBoost", 2022). The
leaf scores are then fitted for every class on the whole window.
"""

import math

import numpy as np

from streamens.jit.arrays import Float32Array, Int64Array
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.jit.randomness import mix_seed, sample_uniform
from streamens.models.binning.arrays import CATEGORY, MISSING_BIN, N_BINS, WindowArrays
from streamens.models.boosting.trees import BoostingArrays, get_first_output

# A histogram cell is one int64: a signed gradient sum above an unsigned Hessian sum. One addition
# updates both, and subtracting a child's histogram from its parent's is exact.
_FIXED_POINT_TOTAL = 2.0**30
_HESSIAN_BITS = 32
_HESSIAN_MASK = (1 << _HESSIAN_BITS) - 1
_GRADIENTS, _HESSIANS, _GAINS, _KEYS = range(4)
# Where the model is confidently wrong the Hessian vanishes, and a full step would overshoot.
MAX_NEWTON_STEP = 5.0


def fit_splits(
    boosting: BoostingArrays,
    window: WindowArrays,
    tree: int,
    candidate_columns: Int64Array,
    n_classes: int,
    random_seed: int,
) -> None:
    """Replace the tree's splits. `scratch.gradients` and `scratch.hessians` must be current."""
    scratch, n_slots = boosting.scratch, window.totals[0].n_slots
    gradients, hessians = scratch.gradients[1], scratch.hessians[1]
    if n_classes > 2:
        _project_derivatives(boosting, n_slots, n_classes, random_seed)
        gradients, hessians = scratch.split_gradients, scratch.split_hessians
    n_rows, gradient_unit, hessian_unit = _sample_rows(
        boosting, gradients, hessians, n_slots, random_seed
    )
    for index in range(len(candidate_columns)):
        bins = window.rows.bins[candidate_columns[index]]
        for row in range(n_rows):
            scratch.sample_bins[row, index] = bins[scratch.sample_slots[row]]
    for row in range(n_rows):
        scratch.sample_nodes[row] = 1
    scratch.node_counts[0], scratch.node_counts[1] = n_rows + 1, n_rows

    for node in range(boosting.masks.shape[1]):
        boosting.columns[tree, node] = boosting.masks[tree, node] = 0
        boosting.gains[tree, node] = 0.0

    for level in range(boosting.settings.depth):
        has_split = False
        _build_histograms(boosting, level, n_rows, len(candidate_columns))
        for node in range(1 << level, 2 << level):
            best_gain, best_index, best_mask = boosting.settings.min_gain, 0, np.uint64(0)
            # The rows of a node that did not split all go left, and would not split there either.
            is_open = node == 1 or boosting.masks[tree, node >> 1] != 0
            for index in range(len(candidate_columns) if is_open else 0):
                role = window.columns.descriptions[candidate_columns[index]].role
                gain, mask = _search_column(
                    boosting,
                    scratch.histograms[node, index],
                    role == CATEGORY,
                    gradient_unit,
                    hessian_unit,
                )
                if gain > best_gain:
                    best_gain, best_index, best_mask = gain, index, mask
            boosting.columns[tree, node], boosting.masks[tree, node] = best_index, best_mask
            boosting.gains[tree, node] = best_gain if best_mask else 0.0
            scratch.node_counts[2 * node] = scratch.node_counts[2 * node + 1] = 0
            has_split |= bool(best_mask)
        if not has_split or level == boosting.settings.depth - 1:
            break
        for row in range(n_rows):
            parent = scratch.sample_nodes[row]
            row_bin = scratch.sample_bins[row, boosting.columns[tree, parent]]
            turn = np.uint8(boosting.masks[tree, parent] >> np.uint64(row_bin) & np.uint64(1))
            scratch.sample_nodes[row] = parent + parent + turn
            scratch.node_counts[scratch.sample_nodes[row]] += 1
    for node in range(1, boosting.columns.shape[1]):
        boosting.columns[tree, node] = candidate_columns[boosting.columns[tree, node]]


@jit_inline
def _project_derivatives(
    boosting: BoostingArrays, n_slots: int, n_classes: int, random_seed: int
) -> None:
    scratch = boosting.scratch
    gradients, hessians = scratch.split_gradients, scratch.split_hessians
    for slot in range(n_slots):
        gradients[slot] = hessians[slot] = 0.0
    for output in range(n_classes):
        factor = np.float32(
            math.sqrt(3.0) * (2 * sample_uniform(mix_seed(random_seed, output)) - 1)
        )
        class_gradients, class_hessians = scratch.gradients[output], scratch.hessians[output]
        for slot in range(n_slots):
            gradients[slot] += factor * class_gradients[slot]
            hessians[slot] += factor * factor * class_hessians[slot]


@jit_inline
def _sample_rows(
    boosting: BoostingArrays,
    gradients: Float32Array,
    hessians: Float32Array,
    n_slots: int,
    random_seed: int,
) -> tuple[int, float, float]:
    """Sample rows by the size of their derivatives, and weight them by the inverse probability.

    Return the sample's size, and the units of its fixed-point gradients and Hessians. This is
    minimal variance sampling (Ibragimov and Gusev, 2019), with a systematic sample.
    """
    scratch, settings = boosting.scratch, boosting.settings
    sizes, hessian_weight = scratch.row_totals, np.float32(settings.sampling_hessian_weight)
    for slot in range(n_slots):
        curvature = hessian_weight * hessians[slot] * scratch.row_weights[slot]
        sizes[slot] = np.sqrt(gradients[slot] * gradients[slot] + curvature)
    total = 1e-30
    for slot in range(n_slots):
        total += sizes[slot]
    scale = min(settings.sample_rows, settings.max_sample_fraction * n_slots) / total

    # A row is taken whenever the running sum of probabilities, in fixed point, passes an integer.
    one, count = np.float32(1 << 24), np.uint64(0)
    position, fixed_scale = random_seed & (1 << 24) - 1, np.float32(scale * one)
    for slot in range(n_slots):
        position += int(min(sizes[slot] * fixed_scale, one))
        scratch.sample_slots[count] = slot
        count = np.uint64(position >> 24)
    n_rows = min(position >> 24, len(scratch.sample_nodes))

    gradient_total = hessian_total = 1e-30
    for row in range(n_rows):
        slot = scratch.sample_slots[row]
        weight = 1.0 / min(sizes[slot] * scale, 1.0)
        gradient_total += abs(gradients[slot]) * weight
        hessian_total += hessians[slot] * weight
    gradient_unit = gradient_total / _FIXED_POINT_TOTAL
    hessian_unit = hessian_total / _FIXED_POINT_TOTAL
    for row in range(n_rows):
        slot = scratch.sample_slots[row]
        weight = 1.0 / min(sizes[slot] * scale, 1.0)
        gradient = np.int64(gradients[slot] * weight / gradient_unit)
        hessian = np.int64(hessians[slot] * weight / hessian_unit)
        scratch.sample_derivatives[row] = (gradient << _HESSIAN_BITS) + hessian
    return n_rows, gradient_unit, hessian_unit


@jit_inline
def _build_histograms(boosting: BoostingArrays, level: int, n_rows: int, n_columns: int) -> None:
    """Sum the rows of the smaller node of each pair. Subtraction gives the other's histogram."""
    scratch, counts = boosting.scratch, boosting.scratch.node_counts
    n_selected = np.uint64(0)
    for row in range(n_rows):
        scratch.selected_rows[n_selected] = row
        n_selected += np.uint64(_is_smaller(counts, np.uint64(scratch.sample_nodes[row])))
    cleared = scratch.histograms[1 << level : 2 << level].reshape(-1)
    for cell in range(len(cleared)):
        cleared[cell] = 0
    for position in range(np.int64(n_selected)):
        row = scratch.selected_rows[position]
        histogram, bins = scratch.histograms[scratch.sample_nodes[row]], scratch.sample_bins[row]
        derivatives = scratch.sample_derivatives[row]
        for index in range(n_columns):
            histogram[index, bins[index]] += derivatives
    for node in range(1 << level, 2 << level):
        if not _is_smaller(counts, np.uint64(node)):
            larger = scratch.histograms[node].reshape(-1)
            smaller = scratch.histograms[node ^ 1].reshape(-1)
            parent = scratch.histograms[node >> 1].reshape(-1)
            for cell in range(n_columns * N_BINS):
                larger[cell] = parent[cell] - smaller[cell]


@jit_inline
def _is_smaller(counts: Int64Array, node: np.uint64) -> bool:
    """Return whether the node has fewer rows than its sibling. The left node wins a tie."""
    is_right = node & np.uint64(1)
    return bool(counts[node] + np.int64(is_right) <= counts[node ^ np.uint64(1)])


@jit_noinline
def _search_column(
    boosting: BoostingArrays,
    histogram: Int64Array,
    is_categorical: bool,
    gradient_unit: float,
    hessian_unit: float,
) -> tuple[float, np.uint64]:
    """Return the gain and mask of the best split of one node's `histogram` of one column."""
    values, order, settings = (
        boosting.scratch.bin_values,
        boosting.scratch.bin_order,
        boosting.settings,
    )
    n_bins = total = 0
    for index in range(N_BINS):
        order[n_bins] = index
        n_bins += histogram[index] != 0
        total += histogram[index]
    if n_bins < 2:
        return 0.0, np.uint64(0)
    total_gradient = np.float32((total >> _HESSIAN_BITS) * gradient_unit)
    total_hessian = np.float32((total & _HESSIAN_MASK) * hessian_unit)
    penalty, min_hessian = np.float32(settings.l2_penalty), np.float32(settings.min_child_hessian)
    degrees_of_freedom = 0.0
    if is_categorical:
        mean = total_gradient / (total_hessian + penalty)
        degrees_of_freedom = _sort_bins(
            boosting, histogram, n_bins, gradient_unit, hessian_unit, mean
        )

    # Missing values are last in `order`, so they go right. The second pass sends them left.
    has_missing = not is_categorical and histogram[MISSING_BIN] != 0
    best_gain, best_position, is_missing_left = np.float32(0.0), 0, False
    gradients, hessians, gains = values[_GRADIENTS], values[_HESSIANS], values[_GAINS]
    for side in range(1 + has_missing):
        left = histogram[MISSING_BIN] * side
        for position in range(n_bins - 1 - side):
            left += histogram[np.uint64(order[position])]
            gradients[position] = np.float32(left >> _HESSIAN_BITS)
            hessians[position] = np.float32(left & _HESSIAN_MASK)
        for position in range(N_BINS):
            left_gradient = gradients[position] * np.float32(gradient_unit)
            left_hessian = hessians[position] * np.float32(hessian_unit)
            right_gradient = total_gradient - left_gradient
            right_hessian = total_hessian - left_hessian
            gain = left_gradient * left_gradient / (left_hessian + penalty)
            gain += right_gradient * right_gradient / (right_hessian + penalty)
            is_allowed = (left_hessian >= min_hessian) & (right_hessian >= min_hessian)
            gains[position] = gain if is_allowed else np.float32(0.0)
        for position in range(n_bins - 1 - side):
            # Few categories against the rest have less freedom to fit noise than any two sets.
            smaller_set_size = min(position + 1, n_bins - 1 - position)
            freedom = min(degrees_of_freedom, settings.freedom_per_category * smaller_set_size)
            gain = np.float32(gains[position] - settings.category_penalty * freedom)
            if gain > best_gain:
                best_gain, best_position, is_missing_left = gain, position, side == 1

    best_gain -= total_gradient * total_gradient / (total_hessian + penalty)
    mask = np.uint64(0)
    if is_categorical:
        for position in range(best_position + 1, n_bins):
            mask |= np.uint64(1) << np.uint64(order[position])
        return float(best_gain), mask
    # The threshold is halfway across any empty bins.
    upper_bin = order[best_position + 1]
    first_right = upper_bin if upper_bin == MISSING_BIN else (order[best_position] + upper_bin) // 2
    mask = ~mask << np.uint64(max(first_right, order[best_position] + 1))
    return float(best_gain), mask & ~(np.uint64(is_missing_left) << np.uint64(MISSING_BIN))


@jit_inline
def _sort_bins(
    boosting: BoostingArrays,
    histogram: Int64Array,
    n_bins: int,
    gradient_unit: float,
    hessian_unit: float,
    mean: np.float32,
) -> float:
    """Sort the first `n_bins` of `scratch.bin_order` by their smoothed deviation from `mean`.

    Return their effective number, in which a bin with few rows counts for less than 1.
    """
    degrees_of_freedom = 0.0
    order, keys = boosting.scratch.bin_order, boosting.scratch.bin_values[_KEYS]
    for position in range(n_bins):
        index = order[position]
        gradient = (histogram[index] >> _HESSIAN_BITS) * gradient_unit
        hessian = (histogram[index] & _HESSIAN_MASK) * hessian_unit
        key = np.float32((gradient - mean * hessian) / (hessian + boosting.settings.l2_penalty))
        degrees_of_freedom += math.sqrt(hessian / (hessian + boosting.settings.l2_penalty))
        target = position
        while target > 0 and keys[target - 1] > key:
            keys[target], order[target] = keys[target - 1], order[target - 1]
            target -= 1
        keys[target], order[target] = key, index
    return degrees_of_freedom


def fit_leaves(boosting: BoostingArrays, window: WindowArrays, tree: int, n_classes: int) -> None:
    """Set the tree's leaf scores to a damped Newton step over the rows in `scratch.leaves`."""
    scratch, settings = boosting.scratch, boosting.settings
    gradient_sums, hessian_sums = scratch.leaf_sums[0], scratch.leaf_sums[1]
    # Every class steps at once, so each takes only its share of the Newton step.
    rate = settings.learning_rate * ((n_classes - 1) / n_classes if n_classes > 2 else 1.0)
    for output in range(get_first_output(n_classes), n_classes):
        gradients, hessians = scratch.gradients[output], scratch.hessians[output]
        for cell in range(len(gradient_sums)):
            gradient_sums[cell] = hessian_sums[cell] = 0.0
        # Four sums for each leaf let consecutive additions to one leaf overlap.
        for slot in range(window.totals[0].n_slots):
            index = np.uint64(4 * scratch.leaves[slot] + (slot & 3))
            gradient_sums[index] += gradients[slot]
            hessian_sums[index] += hessians[slot]
        for leaf in range(boosting.leaf_scores.shape[1]):
            gradient, hessian = 0.0, settings.l2_penalty
            for cell in range(4 * leaf, 4 * leaf + 4):
                gradient, hessian = gradient + gradient_sums[cell], hessian + hessian_sums[cell]
            step = min(max(gradient / hessian, -MAX_NEWTON_STEP), MAX_NEWTON_STEP)
            boosting.leaf_scores[tree, leaf, output] = rate * step
