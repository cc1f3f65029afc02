"""Softmax regression over hashed keys, with an AdaGrad step for each weight.

A key names a category, a number's coarse bin, or a pair of these. Its weights for all classes
are adjacent in one table, from the key's hash on.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import Float32Array, Int64Array
from streamens.jit.compilation import jit_inline
from streamens.jit.randomness import mix_seed
from streamens.models.binning.arrays import CATEGORY, MISSING_BIN, NUMBER, WindowArrays
from streamens.models.boosting.loss import approximate_exp
from streamens.models.calibration.rows import PRIOR_INPUT, SliceRows
from streamens.storage.arrays import Stored

# With more keys than this in a row, each one's step shrinks, so that their sum does not overshoot.
REFERENCE_KEY_COUNT = 32


class SparseLinearSettings(NamedTuple):
    seed: int
    input_index: int
    index_mask: int  # the number of hash slots, minus 1
    learning_rate: float
    many_class_rate_factor: float
    initial_accumulator: float
    accumulator_decay: float
    paired_columns: Int64Array  # every two of these form a key


class SparseLinearScratch(NamedTuple):
    hashes: Int64Array  # (columns,); negative if the value is missing
    offsets: NDArray[np.uint64]  # (keys,)
    gradients: Float32Array  # (classes,)


class SparseLinearArrays(NamedTuple):
    # Both have one entry for each hash slot, and then padding for the classes of the last one.
    weights: Annotated[Float32Array, Stored("weights")]
    accumulators: Annotated[Float32Array, Stored("accumulators")]  # decayed squared gradients
    settings: SparseLinearSettings
    scratch: SparseLinearScratch


@jit_inline
def _hash_keys(linear: SparseLinearArrays, window: WindowArrays, row: int) -> int:
    """Write the table offset of each of the row's keys to `scratch.offsets`, and count them."""
    settings, hashes, offsets = linear.settings, linear.scratch.hashes, linear.scratch.offsets
    offsets[0], n_keys = settings.seed & settings.index_mask, 1
    for column in range(len(hashes)):
        role, row_bin = window.columns.descriptions[column].role, window.encoded.bins[row, column]
        hashes[column] = -1
        if row_bin == MISSING_BIN or role not in (NUMBER, CATEGORY):
            continue
        token = window.columns.tokens[column, row_bin]
        if role == CATEGORY:
            token = np.int64(window.encoded.values[row, column])
        hashes[column] = mix_seed(settings.seed, (np.int64(column) << 34) + token)
        offsets[n_keys] = hashes[column] & settings.index_mask
        n_keys += 1
    for second in range(len(settings.paired_columns)):
        for first in range(second):
            first_hash = hashes[settings.paired_columns[first]]
            second_hash = hashes[settings.paired_columns[second]]
            offsets[n_keys] = ((first_hash ^ second_hash) >> 24) & settings.index_mask
            n_keys += first_hash >= 0 and second_hash >= 0
    return n_keys


@jit_inline
def compute_log_loss_gradients(
    scores: Float32Array, log_priors: Float32Array, label: int, weight: float, out: Float32Array
) -> None:
    """Write the gradient of the weighted log loss of softmax(scores + log_priors) to `out`."""
    highest, total = scores[0] + log_priors[0], np.float32(0.0)
    for index in range(len(out)):
        out[index] = scores[index] + log_priors[index]
        highest = out[index] if out[index] > highest else highest
    for index in range(len(out)):
        out[index] = approximate_exp(out[index] - highest)
    for index in range(len(out)):
        total += out[index]
    scale = np.float32(weight) / total
    for index in range(len(out)):
        out[index] *= scale
    out[label] -= np.float32(weight)


def run_sparse_linear(
    linear: SparseLinearArrays, window: WindowArrays, rows: SliceRows, block: Block
) -> None:
    """Write each row's scores to the gate's evidence, and then learn the row if it is labelled."""
    settings, scratch, n_classes = linear.settings, linear.scratch, count_classes(block)
    gradients, decay = scratch.gradients, np.float32(settings.accumulator_decay)
    for row in range(len(block.y)):
        n_keys, scores = _hash_keys(linear, window, row), rows.evidence[row, settings.input_index]
        for label in range(n_classes):
            scores[label] = 0.0
        for key in range(n_keys):
            weights = linear.weights[scratch.offsets[key] :]
            for label in range(n_classes):
                scores[label] += weights[label]
        if block.y[row] == NO_LABEL or n_classes < 2:
            continue
        log_priors = rows.evidence[row, PRIOR_INPUT]
        compute_log_loss_gradients(scores, log_priors, block.y[row], rows.weights[row], gradients)
        # With a rare class all gradients are small, and so is the start of their sum.
        floor = np.float32(settings.initial_accumulator * rows.impurities[row])
        rate = np.float32(
            settings.learning_rate
            * min(n_classes / 2, settings.many_class_rate_factor)
            * math.sqrt(min(REFERENCE_KEY_COUNT / n_keys, 1.0))
        )
        for key in range(n_keys):
            weights = linear.weights[scratch.offsets[key] :]
            accumulators = linear.accumulators[scratch.offsets[key] :]
            for label in range(n_classes):
                gradient = gradients[label]
                accumulators[label] = accumulators[label] * decay + gradient * gradient
                weights[label] -= rate * gradient / np.sqrt(accumulators[label] + floor)
