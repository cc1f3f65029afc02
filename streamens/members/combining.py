"""Combination rules, which turn the members' votes on one row into class probabilities."""

import math
from typing import Literal, NamedTuple, get_args

from streamens.jit.arrays import Float32Array, Float64Array, Int64Array
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.members.pool import ABSTAIN

CombinationRule = Literal[
    "sum", "majority", "weighted-majority", "product", "min", "max", "median", "trimmed-mean"
]
RULES: tuple[str, ...] = get_args(CombinationRule)
SUM, MAJORITY, WEIGHTED_MAJORITY, PRODUCT, MIN, MAX, MEDIAN, TRIMMED_MEAN = range(len(RULES))


class VoteSettings(NamedTuple):
    """A rule, and the fields of `VoteHyperparameters` in a form that kernels accept."""

    rule: int  # an index into `RULES`
    trimmed_fraction: float
    product_floor: float
    frequency_weight: float
    odds_floor: float


@jit_inline
def find_top_class(scores: Float32Array | Float64Array, n_classes: int) -> int:
    """Return the index of the first maximum of `scores[:n_classes]`."""
    top_class = 0
    max_score = scores[0]
    for label in range(1, n_classes):
        top_class = label if scores[label] > max_score else top_class
        max_score = max(max_score, scores[label])
    return top_class


@jit_inline
def apply_softmax(scores: Float64Array, n_classes: int, out: Float32Array | Float64Array) -> None:
    """Write the softmax of `scores[:n_classes]` to `out`. `scores` is overwritten."""
    max_score = scores[0]
    for label in range(1, n_classes):
        max_score = max(max_score, scores[label])
    total = 0.0
    for label in range(n_classes):
        scores[label] = math.exp(scores[label] - max_score)
        total += scores[label]
    for label in range(n_classes):
        out[label] = scores[label] / total


@jit_inline
def combine_votes(
    settings: VoteSettings,
    votes: Float32Array,
    predicted_classes: Int64Array,
    weights: Float64Array,
    class_weights: Float64Array,
    sorted_values: Float64Array,
    out: Float64Array,
) -> None:
    """Combine the members' votes by `settings.rule`.

    votes : float32 (members, classes). Class probabilities.
    predicted_classes : int64 (members,). Each member's top class, or `ABSTAIN`.
    weights : float64 (members,). For "sum" and "weighted-majority". All zeros means equal weights.
    class_weights : float64 (classes,). Total learned weights. They decide if all members abstain.
    sorted_values : float64 (members,). Scratch.
    out : float64 (classes,). Output: probabilities that sum to 1.
    """
    rule = settings.rule
    out[:] = 0.0
    if rule >= PRODUCT:
        _combine_by_class(settings, votes, predicted_classes, sorted_values, out)
    if rule < PRODUCT or _sum_prefix(out, len(out)) == 0.0:
        _add_votes(rule, votes, predicted_classes, weights, out)

    total = _sum_prefix(out, len(out))
    frequency_weight = settings.frequency_weight if total > 0.0 else 1.0
    vote_scale = (1.0 - frequency_weight) / total if total > 0.0 else 0.0
    frequency_scale = frequency_weight / _sum_prefix(class_weights, len(out))
    for label in range(len(out)):
        out[label] = min(out[label] * vote_scale + class_weights[label] * frequency_scale, 1.0)


@jit_inline
def _sum_prefix(values: Float64Array, count: int) -> float:
    total = 0.0
    for index in range(count):
        total += values[index]
    return total


@jit_inline
def _add_votes(
    rule: int,
    votes: Float32Array,
    predicted_classes: Int64Array,
    weights: Float64Array,
    out: Float64Array,
) -> None:
    """Add each member's probabilities, or one vote for its top class, to `out`."""
    use_weights = False
    if rule in (SUM, WEIGHTED_MAJORITY):
        for member in range(len(predicted_classes)):
            use_weights |= predicted_classes[member] != ABSTAIN and weights[member] > 0.0
    for member in range(len(predicted_classes)):
        if predicted_classes[member] == ABSTAIN:
            continue
        weight = weights[member] if use_weights else 1.0
        if rule in (MAJORITY, WEIGHTED_MAJORITY):
            out[predicted_classes[member]] += weight
        else:
            for label in range(len(out)):
                out[label] += weight * votes[member, label]


@jit_noinline
def _combine_by_class(
    settings: VoteSettings,
    votes: Float32Array,
    predicted_classes: Int64Array,
    sorted_values: Float64Array,
    out: Float64Array,
) -> None:
    """Write each class's unnormalized product or order statistic over the members to `out`."""
    rule = settings.rule
    for label in range(len(out)):
        count = 0
        for member in range(len(predicted_classes)):
            if predicted_classes[member] != ABSTAIN:
                insert_sorted(sorted_values, count, float(votes[member, label]))
                count += 1
        if count == 0:
            return
        if rule == PRODUCT:
            for index in range(count):
                out[label] += math.log(max(sorted_values[index], settings.product_floor))
        elif rule in (MIN, MAX):
            out[label] = sorted_values[0 if rule == MIN else count - 1]
        else:
            n_trimmed = (
                (count - 1) // 2 if rule == MEDIAN else int(settings.trimmed_fraction * count)
            )
            out[label] = _sum_prefix(sorted_values[n_trimmed:], count - 2 * n_trimmed)
    if rule == PRODUCT:
        apply_softmax(out, len(out), out)


@jit_inline
def insert_sorted(sorted_values: Float64Array, count: int, value: float) -> None:
    """Insert `value` into the ascending prefix `sorted_values[:count]`."""
    while count > 0 and sorted_values[count - 1] > value:
        sorted_values[count] = sorted_values[count - 1]
        count -= 1
    sorted_values[count] = value
