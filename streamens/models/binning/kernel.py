"""Kernels that encode rows as binned columns, and append labelled rows to the window."""

import math

import numpy as np

from streamens.data.block import NO_LABEL, Block
from streamens.data.contexts import NO_CONTEXT, ContextTable
from streamens.jit.arrays import Float32Array
from streamens.jit.compilation import jit_inline
from streamens.jit.randomness import mix_seed, sample_uniform
from streamens.models.binning.arrays import (
    CATEGORY,
    FAST_MEAN,
    FREQUENCY,
    MAX_VALUE,
    MISSING_BIN,
    NUMBER,
    RARE_CATEGORY_BIN,
    SLOW_MEAN,
    WindowArrays,
)
from streamens.models.calibration.arrays import HEADER_LENGTH
from streamens.models.calibration.kernel import get_context_slot
from streamens.models.calibration.rows import SliceRows

# A stored weight of 0 marks an empty slot.
MIN_ROW_WEIGHT = 1e-20


@jit_inline
def count_lower_edges(edges: Float32Array, value: np.float32) -> np.uint64:
    """Return how many of the 64 ascending `edges` are below `value`, without branching."""
    count = np.uint64(0)
    for step in (32, 16, 8, 4, 2, 1):
        count += np.uint64(step) * np.uint64(edges[count + np.uint64(step - 1)] < value)
    return count


@jit_inline
def find_bin(window: WindowArrays, column: int, value: np.float32) -> int:
    if value != value:
        return MISSING_BIN
    if window.columns.descriptions[column].role == CATEGORY:
        return int(window.categories.bins[np.uint32(value)])
    return int(np.int64(count_lower_edges(window.columns.edges[column], value)))


@jit_inline
def get_class_target(label: int, variant: int) -> float:
    """Return the number whose mean describes a category. Beyond two classes it is a hash."""
    return float(label) if label < 2 else 3.0 * sample_uniform(mix_seed(variant, label)) - 1.0


def encode_rows(window: WindowArrays, rows: SliceRows, block: Block, contexts: ContextTable) -> int:
    """Fill in `window.encoded`, and store the labelled rows. Return the learned row count.

    A row's statistics are saved in its context, so a late label is learned with those that were
    served. Computed at learning time, they would include the labels of neighboring rows.
    """
    totals, encoded = window.totals[0], window.encoded
    for row in range(len(block.y)):
        values, slot, n_statistics = encoded.values[row], get_context_slot(contexts, row), 0
        for column in range(len(values)):
            description = window.columns.descriptions[column]
            if description.role in (NUMBER, CATEGORY):
                value = block.X[row, description.feature] - description.origin
                values[column] = min(max(value, -MAX_VALUE), MAX_VALUE) if value == value else value
            else:
                if n_statistics < rows.statistic_counts[row]:
                    values[column] = contexts.values[slot, HEADER_LENGTH + n_statistics]
                elif rows.statistic_counts[row] >= 0:
                    values[column] = 0.0  # Nothing was known when the row was served.
                else:
                    values[column] = _compute_statistic(window, column, values)
                    if slot != NO_CONTEXT and block.predict[row]:
                        contexts.values[slot, HEADER_LENGTH + n_statistics] = values[column]
                n_statistics += 1
            encoded.bins[row, column] = find_bin(window, column, values[column])
        encoded.steps[row] = totals.step
        if block.y[row] != NO_LABEL:
            _store_row(window, row, block.y[row], rows.weights[row])
            if n_statistics:
                _update_statistics(window, values, block.y[row], rows.weights[row])
            totals.step += 1
    return int(totals.step)


@jit_inline
def _compute_statistic(window: WindowArrays, column: int, values: Float32Array) -> float:
    """Return a statistic column's value. `values` already holds the columns before it."""
    totals, settings = window.totals[0], window.settings
    role = window.columns.descriptions[column].role
    code = values[column - 1 - (role - SLOW_MEAN)]
    if code != code:
        return 0.0
    category = window.categories.statistics[np.uint32(code)]
    memory_rows = settings.fast_memory_rows if role == FAST_MEAN else settings.slow_memory_rows
    decay = math.exp((category.last_step - totals.step) / memory_rows)
    if role == FREQUENCY:
        stream_rows = -memory_rows * math.expm1(-(totals.step + 1) / memory_rows)
        return float(category.slow_weight * decay / stream_rows)
    total = category.fast_sum if role == FAST_MEAN else category.slow_sum
    weight = category.fast_weight if role == FAST_MEAN else category.slow_weight
    return float(total * decay / (weight * decay + settings.smoothing_rows))


@jit_inline
def _update_statistics(
    window: WindowArrays, values: Float32Array, label: int, weight: float
) -> None:
    """Add the target's deviation from the stream's mean to each of the row's categories."""
    totals, settings = window.totals[0], window.settings
    slow_target, fast_target = get_class_target(label, 0), get_class_target(label, 1)
    slow_rate = min(weight / min(totals.step + 1.0, settings.slow_memory_rows), 1.0)
    totals.slow_target_mean += slow_rate * (slow_target + 1e-30 - totals.slow_target_mean)
    totals.fast_target_mean += slow_rate * (fast_target + 1e-30 - totals.fast_target_mean)
    for column in range(len(values)):
        if window.columns.descriptions[column].role != CATEGORY or values[column] != values[column]:
            continue
        category = window.categories.statistics[np.uint32(values[column])]
        slow_decay = math.exp((category.last_step - totals.step) / settings.slow_memory_rows)
        fast_decay = math.exp((category.last_step - totals.step) / settings.fast_memory_rows)
        slow_residual = slow_target - totals.slow_target_mean
        fast_residual = fast_target - totals.fast_target_mean
        category.slow_sum = category.slow_sum * slow_decay + weight * slow_residual
        category.slow_weight = category.slow_weight * slow_decay + weight
        category.fast_sum = category.fast_sum * fast_decay + weight * fast_residual
        category.fast_weight = category.fast_weight * fast_decay + weight
        category.last_step = totals.step


@jit_inline
def _store_row(window: WindowArrays, row: int, label: int, weight: float) -> None:
    totals, stored, encoded = window.totals[0], window.rows, window.encoded
    slot = encoded.slots[row] = window.reserved_slots[totals.step - totals.reserved_at_step]
    stored.labels[slot], stored.weights[slot] = label, max(weight, MIN_ROW_WEIGHT)
    stored.steps[slot], stored.retention_counts[slot] = totals.step, 0
    window.class_weights[label] += stored.weights[slot]
    for column in range(encoded.values.shape[1]):
        description, value = window.columns.descriptions[column], encoded.values[row, column]
        stored.values[slot, column], stored.bins[column, slot] = value, encoded.bins[row, column]
        if description.role == CATEGORY:
            description.outlier_count += encoded.bins[row, column] == RARE_CATEGORY_BIN
        else:
            description.outlier_count += value < description.lowest or value > description.highest


def rebin_rows(window: WindowArrays) -> None:
    """Recompute the bins of all stored rows from their values."""
    for slot in range(window.totals[0].n_slots):
        values = window.rows.values[slot]
        for column in range(len(values)):
            window.rows.bins[column, slot] = find_bin(window, column, values[column])
