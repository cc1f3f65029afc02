"""A network with one hidden layer of rectified units, trained by AdaGrad with experience replay.

Each input adds a scaled row of `embeddings` to the hidden layer. A number's scale is the normal
score of its bin, and a category's is 1. The network predicts twice: from its current weights,
which follow drift, and from their moving average, which has less noise.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import Float32Array, Int64Array, StructuredArray, UInt32Array
from streamens.jit.compilation import jit_inline, jit_noinline, jit_reassociated
from streamens.jit.randomness import mix_seed, sample_integer, sample_uniform
from streamens.models.binning.arrays import (
    CATEGORY,
    MISSING_BIN,
    NUMBER,
    SLOW_MEAN,
    ByteArray,
    WindowArrays,
)
from streamens.models.binning.kernel import find_bin
from streamens.models.calibration.rows import PRIOR_INPUT, SliceRows
from streamens.models.sparse_linear.kernel import compute_log_loss_gradients
from streamens.storage.arrays import Stored, create_stored_dtype

# A constant, so that the compiler unrolls the loops over it.
HIDDEN_UNITS = 64
CURRENT, AVERAGED = range(2)
BIAS_ROW = 0
INPUT_PADDING = 3
NO_CATEGORY = -1
AVERAGING_INTERVAL = 256
EARLY_AVERAGING_INTERVAL, EARLY_ROWS = 32, 2048

EMBEDDING = create_stored_dtype(
    code=("code", "i8"),  # the category that owns the row, or NO_CATEGORY
    last_step=("last_step", "i8"),
    row_count=("row_count", "f4"),
    accumulator=("accumulator", "f4"),
)
NETWORK_TOTALS = create_stored_dtype(
    n_embeddings=("n_embeddings", "i8"),
    n_category_embeddings=("n_category_embeddings", "i8"),
    eviction_index=("eviction_index", "i8"),
)


class NetworkSettings(NamedTuple):
    seed: int
    input_index: int
    embedding_rate: float
    output_rate: float
    bias_rate: float
    initial_accumulator: float
    accumulator_decay: float
    weight_decay: float
    averaging_rate: float
    replays_per_row: int
    max_early_replays: int
    early_replay_rows: int
    min_category_rows: int
    max_category_embeddings: int
    max_idle_rows: int
    category_dropout: float
    dropout_rows: float


class NetworkScratch(NamedTuple):
    input_rows: UInt32Array  # (columns + 1 + INPUT_PADDING,)
    input_scales: Float32Array  # (columns + 1 + INPUT_PADDING,)
    replayed_bins: ByteArray  # (columns,)
    hidden: Float32Array  # (HIDDEN_UNITS,)
    hidden_gradients: Float32Array  # (HIDDEN_UNITS,)
    scores: Float32Array  # (classes,)
    gradients: Float32Array  # (classes,)


class NetworkArrays(NamedTuple):
    totals: Annotated[StructuredArray, Stored("totals")]  # (1,) NETWORK_TOTALS
    # (columns,): a numeric column's row of `embeddings`. The next row stands for a missing value.
    column_rows: Annotated[Int64Array, Stored("column_rows")]
    # (categories,): a category's row of `embeddings`, or else minus its row count
    category_rows: Annotated[NDArray[np.int32], Stored("category_embedding_rows")]
    descriptions: Annotated[StructuredArray, Stored("descriptions")]  # (rows,) EMBEDDING
    # The first axis of these is CURRENT or AVERAGED.
    embeddings: Annotated[Float32Array, Stored("embeddings")]  # (2, rows, HIDDEN_UNITS)
    output_weights: Annotated[Float32Array, Stored("output_weights")]  # (2, classes, HIDDEN_UNITS)
    biases: Annotated[Float32Array, Stored("biases")]  # (2, classes)
    # (2, classes): the sums of squared gradients of the output weights, and of the biases
    output_accumulators: Annotated[Float32Array, Stored("output_accumulators")]
    settings: NetworkSettings
    scratch: NetworkScratch


@jit_reassociated
def compute_dot_product(first: Float32Array, second: Float32Array) -> np.float32:
    """The length is a constant, so the order of the sum never depends on padding."""
    total = np.float32(0.0)
    for unit in range(HIDDEN_UNITS):
        total += first[unit] * second[unit]
    return total


def run_network(
    network: NetworkArrays, window: WindowArrays, rows: SliceRows, block: Block
) -> None:
    """Write each row's two predictions to the gate's evidence, and learn the labelled rows."""
    settings, scratch, encoded = network.settings, network.scratch, window.encoded
    # numba would compile each callee again for a literal argument.
    current = CURRENT * len(block.y)
    no_dropout = current - 1
    for row in range(len(block.y)):
        values, bins, step = encoded.values[row], encoded.bins[row], encoded.steps[row]
        if rows.needs_evidence[row]:
            n_inputs = _select_inputs(network, window, values, bins, no_dropout)
            for version in range(2):
                out = rows.evidence[row, settings.input_index + version]
                _compute_scores(network, version, n_inputs, out)
        if block.y[row] == NO_LABEL or count_classes(block) < 2:
            continue
        _register_categories(network, window, values, step)
        log_priors, impurity = rows.evidence[row, PRIOR_INPUT], rows.impurities[row]
        n_early_replays = min(settings.early_replay_rows // (step + 1), settings.max_early_replays)
        n_replays = settings.replays_per_row + n_early_replays
        for replay in range(n_replays + 1):
            label, weight = block.y[row], rows.weights[row]
            if replay == n_replays:
                n_inputs = _select_inputs(network, window, values, bins, no_dropout)
            else:
                random_seed = mix_seed(settings.seed + replay, step)
                slot = sample_integer(random_seed, window.totals[0].n_slots)
                # The window already holds the later rows of this slice.
                if window.rows.weights[slot] == 0.0 or window.rows.steps[slot] >= step:
                    continue
                label, replayed = np.int64(window.rows.labels[slot]), window.rows.values[slot]
                weight = window.rows.weights[slot] * window.class_factors[label]
                for column in range(len(replayed)):
                    if network.column_rows[column] != BIAS_ROW:
                        scratch.replayed_bins[column] = find_bin(window, column, replayed[column])
                n_inputs = _select_inputs(
                    network, window, replayed, scratch.replayed_bins, random_seed
                )
            _compute_scores(network, current, n_inputs, scratch.scores)
            compute_log_loss_gradients(scratch.scores, log_priors, label, weight, scratch.gradients)
            _update_weights(network, n_inputs, impurity)
        if step % (AVERAGING_INTERVAL if step >= EARLY_ROWS else EARLY_AVERAGING_INTERVAL) == 0:
            _update_averages(network, step)


@jit_noinline
def _select_inputs(
    network: NetworkArrays,
    window: WindowArrays,
    values: Float32Array,
    bins: ByteArray,
    dropout_seed: int,
) -> int:
    """Write the row's embedding rows and their scales to scratch space, and count them.

    With a non-negative `dropout_seed`, rare categories are often left out. Otherwise replay would
    let the network memorize rows by their ids.
    """
    settings, input_rows, scales = (
        network.settings,
        network.scratch.input_rows,
        network.scratch.input_scales,
    )
    input_rows[0], scales[0], count = BIAS_ROW, 1.0, 1
    for column in range(len(values)):
        role = window.columns.descriptions[column].role
        if role in (NUMBER, SLOW_MEAN):
            is_missing = bins[column] == MISSING_BIN
            input_rows[count] = network.column_rows[column] + is_missing
            scales[count] = (
                1.0 if is_missing else window.columns.normal_scores[column, bins[column]]
            )
            count += 1
        elif role == CATEGORY and values[column] == values[column]:
            index = network.category_rows[np.uint32(values[column])]
            if index <= 0:
                continue
            if dropout_seed >= 0:
                rarity = settings.dropout_rows / (
                    settings.dropout_rows + network.descriptions[index].row_count
                )
                if (
                    sample_uniform(mix_seed(dropout_seed, column))
                    < settings.category_dropout * rarity
                ):
                    continue
            input_rows[count], scales[count] = index, 1.0
            count += 1
    return count


@jit_noinline
def _compute_scores(network: NetworkArrays, version: int, n_inputs: int, out: Float32Array) -> None:
    """Compute `scratch.hidden` from the selected inputs, and write the class scores to `out`."""
    scratch, hidden, embeddings = (
        network.scratch,
        network.scratch.hidden,
        network.embeddings[version],
    )
    for unit in range(HIDDEN_UNITS):
        hidden[unit] = 0.0
    indices, scales = scratch.input_rows, scratch.input_scales
    # Adding four inputs in one pass saves most of the stores. The padding has a scale of zero.
    for position in range(n_inputs, n_inputs + INPUT_PADDING):
        indices[position], scales[position] = BIAS_ROW, 0.0
    for start in range(0, n_inputs, 4):
        first, second = embeddings[indices[start]], embeddings[indices[start + 1]]
        third, fourth = embeddings[indices[start + 2]], embeddings[indices[start + 3]]
        a, b, c, d = scales[start], scales[start + 1], scales[start + 2], scales[start + 3]
        for unit in range(HIDDEN_UNITS):
            total = hidden[unit] + a * first[unit] + b * second[unit]
            hidden[unit] = total + c * third[unit] + d * fourth[unit]
    for unit in range(HIDDEN_UNITS):
        hidden[unit] = hidden[unit] if hidden[unit] > 0.0 else np.float32(0.0)
    for label in range(len(out)):
        product = compute_dot_product(network.output_weights[version, label], hidden)
        out[label] = network.biases[version, label] + product


@jit_inline
def _update_weights(network: NetworkArrays, n_inputs: int, impurity: float) -> None:
    """Backpropagate `scratch.gradients`. Each row of weights shares one AdaGrad accumulator."""
    settings, scratch = network.settings, network.scratch
    hidden, hidden_gradients = scratch.hidden, scratch.hidden_gradients
    decay = np.float32(settings.accumulator_decay)
    hidden_square = compute_dot_product(hidden, hidden) / np.float32(HIDDEN_UNITS)
    for unit in range(HIDDEN_UNITS):
        hidden_gradients[unit] = 0.0
    weight_sums, bias_sums = network.output_accumulators[0], network.output_accumulators[1]
    for label in range(len(scratch.gradients)):
        gradient, weights = scratch.gradients[label], network.output_weights[CURRENT, label]
        # With many classes, most have a negligible gradient.
        if abs(gradient) < 1e-5 * len(scratch.gradients):
            continue
        weight_sums[label] = weight_sums[label] * decay + gradient * gradient * hidden_square
        bias_sums[label] = bias_sums[label] * decay + gradient * gradient
        step = np.float32(settings.output_rate * gradient / math.sqrt(weight_sums[label] + 0.01))
        network.biases[CURRENT, label] -= (
            settings.bias_rate * gradient / math.sqrt(bias_sums[label] + 1.0)
        )
        for unit in range(HIDDEN_UNITS):
            hidden_gradients[unit] += gradient * weights[unit]
            weights[unit] -= step * hidden[unit]
    for unit in range(HIDDEN_UNITS):
        hidden_gradients[unit] = hidden_gradients[unit] if hidden[unit] > 0.0 else np.float32(0.0)
    gradient_square = compute_dot_product(hidden_gradients, hidden_gradients) / np.float32(
        HIDDEN_UNITS
    )
    if gradient_square == 0.0:
        return
    # With a rare class all gradients are small, and so is the start of their sum.
    floor = np.float32(settings.initial_accumulator * impurity)
    shrinkage = np.float32(settings.weight_decay) * np.sqrt(gradient_square)
    for position in range(n_inputs):
        index, scale = scratch.input_rows[position], scratch.input_scales[position]
        description, embedding = network.descriptions[index], network.embeddings[CURRENT, index]
        description.accumulator = description.accumulator * decay + gradient_square * scale * scale
        rate = np.float32(settings.embedding_rate) / np.sqrt(description.accumulator + floor)
        factor, step = np.float32(1.0) - rate * shrinkage, rate * scale
        for unit in range(HIDDEN_UNITS):
            embedding[unit] = embedding[unit] * factor - step * hidden_gradients[unit]


@jit_inline
def _register_categories(
    network: NetworkArrays, window: WindowArrays, values: Float32Array, step: int
) -> None:
    """Count the row's categories, and give an embedding to each one that has become frequent."""
    for column in range(len(values)):
        if window.columns.descriptions[column].role != CATEGORY or values[column] != values[column]:
            continue
        code = np.uint32(values[column])
        if -network.settings.min_category_rows < network.category_rows[code] <= 0:
            network.category_rows[code] -= 1
        if network.category_rows[code] == -network.settings.min_category_rows:
            _assign_embedding(network, int(np.int64(code)), step)
        if network.category_rows[code] > 0:
            description = network.descriptions[network.category_rows[code]]
            description.row_count += 1.0
            description.last_step = step


@jit_inline
def _assign_embedding(network: NetworkArrays, code: int, step: int) -> None:
    """Take a new row or, when they are used up, the next one in turn if it has been idle."""
    totals, settings = network.totals[0], network.settings
    if (
        totals.n_category_embeddings < settings.max_category_embeddings
        and totals.n_embeddings < len(network.descriptions)
    ):
        index = totals.n_embeddings
        totals.n_embeddings += 1
        totals.n_category_embeddings += 1
    else:
        index = totals.eviction_index = (totals.eviction_index + 1) % totals.n_embeddings
        owner = network.descriptions[index]
        if owner.code == NO_CATEGORY or step - owner.last_step < settings.max_idle_rows:
            return
        if network.category_rows[owner.code] == index:  # The schema may have reused the code.
            network.category_rows[owner.code] = 0
    description = network.descriptions[index]
    description.code, description.row_count, description.accumulator = code, 0.0, 0.0
    network.category_rows[code] = index
    for unit in range(HIDDEN_UNITS):
        network.embeddings[CURRENT, index, unit] = network.embeddings[AVERAGED, index, unit] = 0.0


@jit_inline
def _update_averages(network: NetworkArrays, step: int) -> None:
    rate = np.float32(max(network.settings.averaging_rate, min(EARLY_ROWS / (step + 1), 0.5)))
    n_values = network.totals[0].n_embeddings * HIDDEN_UNITS
    embeddings, weights = network.embeddings, network.output_weights
    _move_average(
        embeddings[AVERAGED].reshape(-1)[:n_values], embeddings[CURRENT].reshape(-1), rate
    )
    _move_average(weights[AVERAGED].reshape(-1), weights[CURRENT].reshape(-1), rate)
    _move_average(network.biases[AVERAGED], network.biases[CURRENT], rate)


@jit_noinline
def _move_average(averages: Float32Array, values: Float32Array, rate: np.float32) -> None:
    for index in range(len(averages)):
        averages[index] += rate * (values[index] - averages[index])
