"""Pruning policies, which select the members that an ensemble removes."""

import numbers
from collections.abc import Callable

import numpy as np

from streamens.errors import ConfigError, quote_value
from streamens.jit.arrays import BoolArray, ClassIndexArray, Float64Array, Int64Array
from streamens.jit.compilation import compile_entry_point
from streamens.models.agreement import compute_max_agreement
from streamens.models.inspection import MemberInfo, MemberStatistics
from streamens.parameters import format_suggestion

# Receives the candidates for removal, and returns the index of one.
type CustomPolicy = Callable[[list[MemberInfo]], int]
type PruningPolicy = str | CustomPolicy


def compute_redundancy(predicted_classes: ClassIndexArray) -> Float64Array:
    """Return each member's highest agreement with another, from (members, rows) predictions."""
    arguments = np.ascontiguousarray(predicted_classes), np.empty(len(predicted_classes))
    compile_entry_point(compute_max_agreement, *arguments)(*arguments)
    return arguments[1]


# The member with the highest score is pruned. Ties go to the highest error.
POLICY_SCORES: dict[str, Callable[[MemberStatistics], Float64Array | Int64Array]] = {
    "age": lambda statistics: -statistics.created_at_rows,
    "error": lambda statistics: statistics.errors,
    "weight": lambda statistics: -statistics.weights,
    "stale": lambda statistics: statistics.idle_rows,
    "redundant": lambda statistics: compute_redundancy(statistics.predicted_classes),
}


def validate_policy(model_name: str, policy: object, extra_names: tuple[str, ...] = ()) -> None:
    names = [*extra_names, *POLICY_SCORES, "none"]
    if not callable(policy) and not (isinstance(policy, str) and policy in names):
        raise ConfigError(
            f"{model_name}: prune = {quote_value(policy)} is not allowed; "
            f"{format_suggestion(policy, names)}"
        )


def get_prune_reason(policy: PruningPolicy) -> str:
    return policy if isinstance(policy, str) else "custom"


def find_unique_class_members(class_mask: BoolArray) -> BoolArray:
    """Return which members alone have learned some class. `class_mask` is (members, classes)."""
    is_unique: BoolArray = (class_mask & (class_mask.sum(axis=0) == 1)).any(axis=1)
    return is_unique


def select_members_to_prune(
    policy: PruningPolicy,
    statistics: MemberStatistics,
    count: int,
    class_mask: BoolArray | None = None,
    is_new: BoolArray | None = None,
) -> list[int]:
    """Return the indices in `statistics` of `count` members to remove.

    A member that alone has learned a class is selected only after all other old members. Members
    marked in `is_new` are selected last.
    """
    indices = np.arange(len(statistics.errors))
    pruned_indices: list[int] = []
    while len(pruned_indices) < count:
        remaining = statistics.select_members(indices) if pruned_indices else statistics
        protection = np.zeros(len(indices), np.int64)
        if class_mask is not None:
            protection += find_unique_class_members(class_mask[indices])
        if is_new is not None:
            protection += 2 * is_new[indices]
        if isinstance(policy, str):
            ranking = np.lexsort((-remaining.errors, -POLICY_SCORES[policy](remaining), protection))
            selected = ranking[: count - len(pruned_indices)]
            # Select several at once only if removing one cannot change the rank of the others.
            if policy == "redundant" or _may_change_protection(class_mask, indices, selected):
                selected = selected[:1]
        else:
            candidates = (protection == protection.min()).nonzero()[0]
            selected = np.array([_call_custom_policy(policy, remaining, candidates)])
        pruned_indices += indices[selected].tolist()
        indices = np.delete(indices, selected) if len(pruned_indices) < count else indices
    return pruned_indices


def _may_change_protection(
    class_mask: BoolArray | None, indices: Int64Array, selected: Int64Array
) -> bool:
    """Return whether removing `selected` leaves fewer than two members for one of their classes."""
    if class_mask is None or len(selected) == 1:
        return False
    n_removed = class_mask[indices[selected]].sum(axis=0)
    return bool(((n_removed > 0) & (class_mask[indices].sum(axis=0) - n_removed < 2)).any())


def _call_custom_policy(
    policy: CustomPolicy, statistics: MemberStatistics, candidates: Int64Array
) -> int:
    members = statistics.describe_members()
    index = policy([members[candidate] for candidate in candidates])
    if not isinstance(index, numbers.Integral) or not 0 <= index < len(candidates):
        raise ConfigError(
            f"prune must return the index of one of its {len(candidates)} members, "
            f"not {quote_value(index)}"
        )
    return int(candidates[index])
