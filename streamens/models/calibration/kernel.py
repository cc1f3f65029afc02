"""The gate's kernels. `begin_slice` runs before the experts, and `finish_slice` after them.

The prediction is a softmax over weighted evidence. Several combiners each estimate the weights,
and are blended by their recent loss on served predictions.
"""

import math

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.data.contexts import NO_CONTEXT, ContextTable
from streamens.jit.arrays import Float32Array, Float64Array
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.members.combining import apply_softmax
from streamens.models.calibration.arrays import (
    CLASS_INDEX,
    COMBINER_SCORES,
    HEADER_LENGTH,
    LENGTH,
    MAX_ENTRIES,
    N_CLASSES,
    N_INPUTS,
    N_STATISTICS,
    OTHER_CLASSES,
    SCORE_OFFSET,
    SERVED_SCORE,
    SIGNATURE,
    GateArrays,
)
from streamens.models.calibration.rows import PRIOR_INPUT, SliceRows
from streamens.models.combiner import CombinerSettings, SoftmaxCombiner, update_weights

PRIOR_SMOOTHING = 0.5
WEIGHT_MEMORY_ROWS = 1000
ERROR_MEMORY_ROWS = 256
MAX_ROW_LOSS = 8.0


@jit_inline
def count_context_values(n_combiners: int, n_inputs: int, n_classes: int, n_statistics: int) -> int:
    """Return the length of a context."""
    entry_length = COMBINER_SCORES + n_combiners + n_inputs
    return HEADER_LENGTH + n_statistics + min(n_classes, MAX_ENTRIES) * entry_length


@jit_inline
def get_context_slot(contexts: ContextTable, row: int) -> int:
    return int(contexts.slots[row]) if len(contexts.slots) else NO_CONTEXT


@jit_noinline
def _is_own_context(gate: GateArrays, context: Float32Array, n_classes: int) -> bool:
    """Return whether this model could have written `context`. Its values must be finite."""
    if len(context) < HEADER_LENGTH or not HEADER_LENGTH <= context[LENGTH] <= len(context):
        return False
    if not (
        1 <= context[N_CLASSES] <= n_classes
        and gate.settings.input_counts[0] <= context[N_INPUTS] <= gate.weights.shape[1]
        and 0 <= context[N_STATISTICS] <= len(context)
    ):
        return False
    n_served_classes = int(context[N_CLASSES])
    length = count_context_values(
        len(gate.weights), int(context[N_INPUTS]), n_served_classes, int(context[N_STATISTICS])
    )
    return bool(
        context[LENGTH] == length and context[SIGNATURE] == gate.signatures[n_served_classes - 1]
    )


@jit_noinline
def begin_slice(
    gate: GateArrays,
    rows: SliceRows,
    block: Block,
    contexts: ContextTable,
    n_inputs: int,
    stop_step: int,
) -> int:
    """Fill in `rows` for the first rows of `block`, and return their count.

    The slice ends when `rows` is full, or with the row that brings the step to `stop_step`.
    It writes the header of each new context, since the slice may also hold that row's label.
    """
    totals, n_classes = gate.totals[0], count_classes(block)
    n_rows = min(len(block.y), len(rows.weights))
    for row in range(n_rows):
        label, slot = block.y[row], get_context_slot(contexts, row)
        has_context = label != NO_LABEL and slot != NO_CONTEXT
        rows.needs_evidence[row] = block.predict[row] or (label != NO_LABEL and not has_context)
        rows.statistic_counts[row] = -1
        if has_context:
            is_own = _is_own_context(gate, contexts.values[slot], n_classes)
            rows.statistic_counts[row] = int(contexts.values[slot, N_STATISTICS]) if is_own else 0
        elif slot != NO_CONTEXT and block.predict[row]:
            _write_header(gate, n_inputs, n_classes, contexts.values[slot])
        for index in range(n_classes):
            rows.evidence[row, PRIOR_INPUT, index] = gate.log_priors[index]
        if label == NO_LABEL:
            continue
        totals.step += 1
        log_weight = math.log(block.w[row])
        memory_rows = min(totals.step, WEIGHT_MEMORY_ROWS)
        totals.mean_log_weight += (log_weight - totals.mean_log_weight) / memory_rows
        weight = min(math.exp(log_weight - totals.mean_log_weight), gate.settings.max_row_weight)
        rows.weights[row] = weight
        _update_priors(gate, label, weight, n_classes)
        purity = totals.class_weight_square_sum / (totals.class_weight_sum + 1.0) ** 2
        rows.impurities[row] = min(2.0 * (1.0 - purity), 1.0)
        if totals.step == stop_step:
            return row + 1
    return n_rows


@jit_noinline
def _write_header(gate: GateArrays, n_inputs: int, n_classes: int, context: Float32Array) -> None:
    n_statistics = gate.settings.n_statistics
    context[LENGTH] = count_context_values(len(gate.weights), n_inputs, n_classes, n_statistics)
    context[SIGNATURE], context[N_CLASSES] = gate.signatures[n_classes - 1], n_classes
    context[N_INPUTS], context[N_STATISTICS] = n_inputs, n_statistics


@jit_inline
def _update_priors(gate: GateArrays, label: int, weight: float, n_classes: int) -> None:
    totals = gate.totals[0]
    totals.class_weight_sum += weight
    totals.class_weight_square_sum += weight * (2.0 * gate.class_weights[label] + weight)
    gate.class_weights[label] += weight
    gate.log_priors[label] = math.log1p(gate.class_weights[label] / PRIOR_SMOOTHING)
    if totals.class_weight_sum > 2.0 * gate.settings.prior_memory_rows:
        totals.class_weight_sum *= 0.5
        totals.class_weight_square_sum *= 0.25
        for index in range(n_classes):
            gate.class_weights[index] *= 0.5
            gate.log_priors[index] = math.log1p(gate.class_weights[index] / PRIOR_SMOOTHING)


@jit_noinline
def finish_slice(
    gate: GateArrays, rows: SliceRows, block: Block, contexts: ContextTable, n_inputs: int
) -> None:
    """Predict from the first `n_inputs` inputs, write contexts, and learn from contexts."""
    n_classes = count_classes(block)
    blend_combiners(gate, n_inputs)
    for row in range(len(block.y)):
        label, slot = block.y[row], get_context_slot(contexts, row)
        context = gate.scratch.context if slot == NO_CONTEXT else contexts.values[slot]
        if rows.needs_evidence[row]:
            _limit_evidence(gate, rows.evidence[row])
            _predict_row(gate, rows.evidence[row], n_inputs, n_classes)
            for index in range(n_classes if block.predict[row] else 0):
                block.probabilities[row, index] = gate.scratch.probabilities[index]
            if (label == NO_LABEL) != (slot == NO_CONTEXT):
                _write_context(gate, rows, row, n_inputs, n_classes, context)
        if label != NO_LABEL and _is_own_context(gate, context, n_classes):
            _learn_context(gate, context, label, block.w[row])
            blend_combiners(gate, n_inputs)


@jit_noinline
def blend_combiners(gate: GateArrays, n_inputs: int) -> None:
    """Write to `scratch.input_weights` the blend of the combiners that need only `n_inputs`."""
    input_counts, input_weights = gate.settings.input_counts, gate.scratch.input_weights
    lowest_loss, total = gate.losses[0], 0.0
    for combiner in range(1, len(input_counts)):
        if input_counts[combiner] <= n_inputs:
            lowest_loss = min(lowest_loss, gate.losses[combiner])
    for index in range(len(input_weights)):
        input_weights[index] = 0.0
    for combiner in range(len(input_counts)):
        if input_counts[combiner] <= n_inputs:
            excess_loss = gate.losses[combiner] - lowest_loss
            fraction = math.exp(-gate.settings.blend_rate * excess_loss) if excess_loss else 1.0
            total += fraction
            for index in range(input_counts[combiner]):
                input_weights[index] += fraction * gate.weights[combiner, index]
    for index in range(n_inputs):
        input_weights[index] /= total


@jit_inline
def _limit_evidence(gate: GateArrays, evidence: Float32Array) -> None:
    """Limit how far a confidently wrong expert can move a prediction, and the gate's weights."""
    for index in range(PRIOR_INPUT + 1, gate.settings.input_counts[0]):
        values, highest = evidence[index], evidence[index, 0]
        for label in range(1, len(values)):
            highest = values[label] if values[label] > highest else highest
        lowest = highest - np.float32(gate.settings.max_evidence_range)
        for label in range(len(values)):
            values[label] = values[label] if values[label] > lowest else lowest


@jit_inline
def _predict_row(gate: GateArrays, evidence: Float32Array, n_inputs: int, n_classes: int) -> None:
    """Compute `scratch.probabilities` from `evidence`, a float32 (inputs, classes) array."""
    scores = gate.scratch.scores
    for label in range(n_classes):
        scores[label] = 0.0
    for index in range(n_inputs):
        weight, values = gate.scratch.input_weights[index], evidence[index]
        for label in range(n_classes):
            scores[label] += weight * values[label]
    apply_softmax(scores, n_classes, gate.scratch.probabilities)


@jit_noinline
def _write_context(
    gate: GateArrays,
    rows: SliceRows,
    row: int,
    n_inputs: int,
    n_classes: int,
    context: Float32Array,
) -> None:
    """Write the context of the row just predicted. It overwrites `scratch.probabilities`."""
    _write_header(gate, n_inputs, n_classes, context)
    n_combiners, n_statistics = len(gate.weights), gate.settings.n_statistics
    probabilities, evidence = gate.scratch.probabilities, rows.evidence[row]
    first_input = COMBINER_SCORES + n_combiners
    for position in range(min(n_classes, MAX_ENTRIES)):
        entry = context[HEADER_LENGTH + n_statistics + position * (first_input + n_inputs) :]
        values = entry[first_input : first_input + n_inputs]
        if n_classes > MAX_ENTRIES and position == MAX_ENTRIES - 1:
            entry[CLASS_INDEX] = OTHER_CLASSES
            entry[SCORE_OFFSET] = _merge_other_classes(gate, evidence, n_classes, values)
        else:
            label = position
            if n_classes > MAX_ENTRIES:
                label = 0
                for other in range(1, n_classes):
                    label = other if probabilities[other] > probabilities[label] else label
                probabilities[label] = -1.0
            entry[CLASS_INDEX], entry[SCORE_OFFSET] = label, 0.0
            for index in range(n_inputs):
                values[index] = evidence[index, label]
        for combiner in range(-1, n_combiners):
            weights = gate.scratch.input_weights if combiner < 0 else gate.weights[combiner]
            score = float(entry[SCORE_OFFSET])
            for index in range(n_inputs):
                score += weights[index] * values[index]
            entry[COMBINER_SCORES + combiner] = score


@jit_inline
def _merge_other_classes(
    gate: GateArrays, evidence: Float32Array, n_classes: int, out: Float32Array
) -> float:
    """Write the mean evidence of the classes whose probability is not marked by -1 to `out`.

    Return their entropy. With it as offset, the merged score equals the log-sum-exp of their
    scores, and has the same gradient in the weights.
    """
    fractions, total, entropy = gate.scratch.probabilities, 0.0, 0.0
    for label in range(n_classes):
        fractions[label] = fractions[label] + 1e-300 if fractions[label] >= 0.0 else 0.0
        total += fractions[label]
    for label in range(n_classes):
        fractions[label] /= total
        if fractions[label] > 1e-6:
            entropy -= fractions[label] * math.log(fractions[label])
    for index in range(len(out)):
        mean = 0.0
        for label in range(n_classes):
            mean += fractions[label] * evidence[index, label]
        out[index] = mean
    return entropy


@jit_noinline
def _learn_context(gate: GateArrays, context: Float32Array, label: int, weight: float) -> None:
    """Score the served prediction, and update each combiner whose inputs `context` holds."""
    n_classes, n_inputs = int(context[N_CLASSES]), int(context[N_INPUTS])
    if label >= n_classes or n_classes < 2:
        return
    n_combiners, n_entries = len(gate.weights), min(n_classes, MAX_ENTRIES)
    first_input = COMBINER_SCORES + n_combiners
    entry_length = first_input + n_inputs
    entries = context[HEADER_LENGTH + int(context[N_STATISTICS]) :]
    scratch, true_entry = gate.scratch.combiner, n_entries - 1
    for position in range(n_entries):
        entry = entries[position * entry_length :]
        true_entry = position if entry[CLASS_INDEX] == label else true_entry
        for index in range(n_inputs):
            scratch.evidence[position, index] = entry[first_input + index]

    totals = gate.totals[0]
    loss = _compute_loss(entries[SERVED_SCORE:], entry_length, n_entries, true_entry)
    totals.scored_row_count += 1.0
    totals.loss_sum += loss
    if n_combiners > 1 and n_inputs == gate.weights.shape[1]:
        totals.compared_row_count += 1.0
        totals.served_loss += loss
        for combiner in range(n_combiners):
            scores = entries[COMBINER_SCORES + combiner :]
            loss = _compute_loss(scores, entry_length, n_entries, true_entry)
            gate.losses[combiner] = gate.losses[combiner] * gate.settings.loss_decay + loss
            totals.first_combiner_loss += loss * (combiner == 0)
    _update_input_errors(gate, n_entries, true_entry)

    for combiner in range(n_combiners):
        count = gate.settings.input_counts[combiner]
        if count > n_inputs:
            continue
        weights = gate.weights[combiner][:count]
        for position in range(n_entries):
            score = float(entries[position * entry_length + SCORE_OFFSET])
            for index in range(count):
                score += weights[index] * scratch.evidence[position, index]
            scratch.probabilities[position] = score
        apply_softmax(scratch.probabilities, n_entries, scratch.probabilities)
        shared = gate.settings.combiner
        settings = CombinerSettings(
            shared.initial_weights,
            shared.initial_variance,
            gate.settings.process_noises[combiner],
            shared.ridge_penalty,
            shared.min_curvature,
            shared.weight_memory_rows,
            shared.max_relative_weight,
        )
        covariance, statistics = gate.covariances[combiner], gate.row_weight_statistics[combiner]
        update_weights(
            SoftmaxCombiner(weights, covariance, statistics, settings, scratch),
            n_entries,
            true_entry,
            weight,
        )
        _limit_weights(weights, covariance, gate.settings.min_weights[combiner])


@jit_inline
def _limit_weights(weights: Float64Array, covariance: Float64Array, limits: Float64Array) -> None:
    """Raise each weight to its limit, and let the correlated weights compensate."""
    for index in range(len(weights)):
        if weights[index] < limits[index]:
            shift = (limits[index] - weights[index]) / (covariance[index, index] + 1e-300)
            for other in range(len(weights)):
                weights[other] += shift * covariance[index, other]
    for index in range(len(weights)):
        weights[index] = max(weights[index], limits[index])


@jit_noinline
def _compute_loss(scores: Float32Array, stride: int, n_entries: int, true_entry: int) -> float:
    """Return the log loss of the softmax over every `stride`-th of `scores`, up to a cap."""
    total, true_score = 1.0, scores[true_entry * stride]
    for position in range(n_entries):
        if position != true_entry:
            total += math.exp(min(np.float64(scores[position * stride] - true_score), MAX_ROW_LOSS))
    return min(math.log(total), MAX_ROW_LOSS)


@jit_inline
def _update_input_errors(gate: GateArrays, n_entries: int, true_entry: int) -> None:
    evidence = gate.scratch.combiner.evidence
    for index in range(len(gate.input_errors)):
        true_score = evidence[true_entry, PRIOR_INPUT] + evidence[true_entry, index]
        is_wrong = False
        for position in range(n_entries):
            is_wrong |= evidence[position, PRIOR_INPUT] + evidence[position, index] > true_score
        # The constant keeps the rate out of the slow subnormal range.
        gate.input_errors[index] += (
            is_wrong + 1e-100 - gate.input_errors[index]
        ) / ERROR_MEMORY_ROWS
