"""Upweighting of rare classes before a learner, and recalibration of its probabilities after.

Dividing the probabilities by the class weights would be exact for a calibrated learner. No learner
is, so a `SoftmaxCombiner` starts from that division and is fitted to the unweighted stream.
"""

import math
from typing import Annotated, NamedTuple

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import Float64Array
from streamens.jit.compilation import jit_inline
from streamens.models.combiner import SoftmaxCombiner, predict_probabilities, update_weights
from streamens.storage.arrays import Stored

# The combiner's inputs.
_LOG_PROBABILITY, _LOG_CLASS_WEIGHT = range(2)


class RebalancingSettings(NamedTuple):
    strength: float
    count_decay: float
    max_class_ratio: float
    probability_floor: float


class RebalancingState(NamedTuple):
    """Exponentially decayed row weights by class, each of shape (classes,).

    Each of the two passes over a block needs the counts as of every row, so each has its own.
    """

    weighting_counts: Annotated[Float64Array, Stored("weighting_counts")]
    calibration_counts: Annotated[Float64Array, Stored("calibration_counts")]
    settings: RebalancingSettings


def upweight_rare_classes(state: RebalancingState, block: Block, weighted_block: Block) -> None:
    """Write `weighted_block.w` and `weighted_block.predict` for the learner."""
    counts = state.weighting_counts[: count_classes(block)]
    for row in range(len(block.y)):
        label = block.y[row]
        weighted_block.predict[row] = block.predict[row]
        if label != NO_LABEL:
            # The combiner is trained on the learner's prediction for each labelled row.
            weighted_block.predict[row] |= counts[label] > 0.0
            _update_counts(state.settings, counts, label, block.w[row])
            class_weight = _compute_class_weight(state.settings, _find_max(counts), counts[label])
            weighted_block.w[row] = block.w[row] * class_weight


def calibrate_probabilities(
    state: RebalancingState, combiner: SoftmaxCombiner, block: Block
) -> None:
    """Recalibrate `block.probabilities` in place, and train `combiner` on the labelled rows."""
    settings, counts = state.settings, state.calibration_counts[: count_classes(block)]
    for row in range(len(block.y)):
        label, probabilities = block.y[row], block.probabilities[row]
        is_training_row = label != NO_LABEL and counts[label] > 0.0
        if is_training_row or block.predict[row]:
            max_count = _find_max(counts)
            for index in range(len(counts)):
                evidence = combiner.scratch.evidence[index]
                probability = probabilities[index] + settings.probability_floor
                class_weight = _compute_class_weight(settings, max_count, counts[index])
                evidence[_LOG_PROBABILITY] = math.log(probability)
                evidence[_LOG_CLASS_WEIGHT] = math.log(class_weight)
            predict_probabilities(combiner, probabilities, block.predict[row])
        if is_training_row:
            update_weights(combiner, len(counts), label, block.w[row])
        if label != NO_LABEL:
            _update_counts(settings, counts, label, block.w[row])


@jit_inline
def _update_counts(
    settings: RebalancingSettings, counts: Float64Array, label: int, weight: float
) -> None:
    for index in range(len(counts)):
        # The threshold keeps the count of an absent class out of the slow subnormal range.
        counts[index] *= settings.count_decay if counts[index] > 1e-100 else 1.0
    counts[label] += weight


@jit_inline
def _find_max(counts: Float64Array) -> float:
    max_count = 0.0
    for count in counts:
        max_count = max(max_count, count)
    return max_count


@jit_inline
def _compute_class_weight(settings: RebalancingSettings, max_count: float, count: float) -> float:
    max_ratio = settings.max_class_ratio
    ratio = max_ratio if count * max_ratio <= max_count else max_count / count
    return math.pow(ratio, settings.strength)
