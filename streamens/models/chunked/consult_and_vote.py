"""Consult-and-vote (Learn++.NC): downweight voters that lack the class that others predict."""

from streamens.jit.arrays import BoolArray, Float64Array, Int64Array
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.members.pool import ABSTAIN

UNANIMOUS_SUPPORT = 1.0 - 1e-9


@jit_noinline
def adjust_vote_weights(
    predicted_classes: Int64Array,
    members: Int64Array,
    class_mask: BoolArray,
    weights: Float64Array,
    support: Float64Array,
) -> None:
    """Multiply each voter's weight by 1 - support, for each class that it has not learned.

    A class's support is the weighted fraction of votes for it among voters that have learned it.

    predicted_classes, members : (voters,) int64
    class_mask : (members, classes) bool
    weights : (voters,) float64. Updated in place, unless all would become zero.
    support : (classes,) float64. Scratch space.
    """
    for label in range(len(support)):
        eligible_weight = supporting_weight = 0.0
        for voter in range(len(predicted_classes)):
            if predicted_classes[voter] != ABSTAIN and class_mask[members[voter], label]:
                eligible_weight += weights[voter]
                supporting_weight += weights[voter] * (predicted_classes[voter] == label)
        support[label] = supporting_weight / eligible_weight if eligible_weight > 0.0 else 0.0

    # Two unanimous classes with no member in common would zero each other's voters, so both are
    # ignored. A negative sign marks them, so that a marked class is still found in later pairs.
    for first in range(len(support)):
        for second in range(first if support[first] >= UNANIMOUS_SUPPORT else 0):
            is_unanimous = abs(support[second]) >= UNANIMOUS_SUPPORT
            if is_unanimous and not _any_member_has_both(members, class_mask, first, second):
                support[first] = support[second] = -1.0

    total_weight = 0.0
    for voter in range(len(predicted_classes)):
        if predicted_classes[voter] != ABSTAIN:
            total_weight += weights[voter] * _compute_factor(class_mask[members[voter]], support)
    if total_weight > 0.0:
        for voter in range(len(predicted_classes)):
            weights[voter] *= _compute_factor(class_mask[members[voter]], support)


@jit_inline
def have_all_classes(members: Int64Array, class_mask: BoolArray, n_classes: int) -> bool:
    """Return whether all `members` have learned every class, so that no weight would change."""
    for member in members:
        for label in range(n_classes):
            if not class_mask[member, label]:
                return False
    return True


@jit_noinline
def _any_member_has_both(
    members: Int64Array, class_mask: BoolArray, first: int, second: int
) -> bool:
    has_both = False
    for member in members:
        has_both |= class_mask[member, first] and class_mask[member, second]
    return has_both


@jit_inline
def _compute_factor(has_class: BoolArray, support: Float64Array) -> float:
    factor = 1.0
    for label in range(len(support)):
        if not has_class[label] and support[label] > 0.0:
            factor *= 1.0 - support[label]
    return factor
