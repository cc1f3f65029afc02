"""The kernel that combines and scores the votes of members that have already run on a block."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block
from streamens.jit.arrays import ClassIndexArray, Float64Array, Int64Array
from streamens.jit.compilation import jit_inline
from streamens.members.combining import (
    WEIGHTED_MAJORITY,
    VoteSettings,
    combine_votes,
    find_top_class,
)
from streamens.models.member_loop import allocate_prediction_history, get_history_index
from streamens.storage.arrays import Stored

# The indices in `error_weights` of the combined vote and of the meta-learner.
_COMBINED, _META = -2, -1


class _VotingSettings(NamedTuple):
    vote: VoteSettings
    error_decay: float
    weights_by_error: bool


class _Scratch(NamedTuple):
    weights: Float64Array  # (members,); constant unless `weights_by_error`
    predicted_classes: Int64Array  # (members,)
    sort_buffer: Float64Array  # (members,)


class VotingState(NamedTuple):
    step: Annotated[Int64Array, Stored("learned_row_count")]  # (1,)
    class_weights: Annotated[Float64Array, Stored("class_weights")]  # (classes,)
    # Exponentially decayed weights of all rows, (1,), and of misclassified rows, (members + 2,).
    total_weight: Annotated[Float64Array, Stored("total_weight")]
    error_weights: Annotated[Float64Array, Stored("error_weights")]
    # (members, HISTORY_ROWS): a ring buffer over the last learned rows
    predicted_classes: Annotated[ClassIndexArray, Stored("predicted_classes")]
    settings: _VotingSettings
    scratch: _Scratch


def allocate_voting(
    n_members: int,
    n_classes: int,
    vote: VoteSettings,
    error_decay: float,
    weights: list[float] | None,
) -> VotingState:
    return VotingState(
        step=np.zeros(1, np.int64),
        class_weights=np.zeros(n_classes),
        total_weight=np.zeros(1),
        error_weights=np.zeros(n_members + 2),
        predicted_classes=allocate_prediction_history(n_members),
        settings=_VotingSettings(
            vote, error_decay, weights is None and vote.rule == WEIGHTED_MAJORITY
        ),
        scratch=_Scratch(
            weights=np.array(weights or [1.0] * n_members),
            predicted_classes=np.empty(n_members, np.int64),
            sort_buffer=np.empty(n_members),
        ),
    )


@jit_inline
def compute_vote_weight(state: VotingState, member: int, n_classes: int) -> float:
    """Return the member's fixed weight, or the log-odds of its recent accuracy."""
    if not state.settings.weights_by_error:
        return float(state.scratch.weights[member])
    error_weight = state.error_weights[member]
    correct_weight = state.total_weight[0] - error_weight
    if correct_weight <= 0.0:
        return 0.0
    error_odds = max(error_weight / correct_weight, state.settings.vote.odds_floor)
    return max(math.log(max(n_classes - 1, 1) / error_odds), 0.0)


def run_voting(state: VotingState, votes: Float64Array, block: Block) -> None:
    """Combine each row's votes into `block.probabilities`, and then score them.

    votes : (members, rows, classes) float64. An additional last entry is a meta-learner's, which
        replaces the combined vote while its recent error is lower.
    """
    scratch, error_weights = state.scratch, state.error_weights
    n_members, decay = len(state.predicted_classes), state.settings.error_decay
    for row in range(len(block.y)):
        out, label, weight = block.probabilities[row], block.y[row], block.w[row]
        # There are no votes and no class frequencies before the first learned row.
        if state.step[0]:
            for member in range(n_members):
                scratch.predicted_classes[member] = find_top_class(votes[member, row], len(out))
                scratch.weights[member] = compute_vote_weight(state, member, len(out))
            combine_votes(
                state.settings.vote,
                votes[:, row],  # type: ignore[arg-type]
                scratch.predicted_classes,
                scratch.weights,
                state.class_weights,
                scratch.sort_buffer,
                out,
            )
            combined_class = find_top_class(out, len(out))
            if len(votes) > n_members and error_weights[_META] < error_weights[_COMBINED]:
                for index in range(len(out)):
                    out[index] = votes[-1, row, index]
            if label != NO_LABEL:
                meta_class = find_top_class(votes[-1, row], len(out))
                _decay_and_add(state.total_weight, 0, decay, weight)
                _decay_and_add(error_weights, _COMBINED, decay, weight * (combined_class != label))
                _decay_and_add(error_weights, _META, decay, weight * (meta_class != label))
                history_index = get_history_index(state.step[0])
                for member in range(n_members):
                    predicted_class = scratch.predicted_classes[member]
                    _decay_and_add(
                        error_weights, member, decay, weight * (predicted_class != label)
                    )
                    state.predicted_classes[member, history_index] = predicted_class
        if label != NO_LABEL:
            state.class_weights[label] += weight
            state.step[0] += 1


@jit_inline
def _decay_and_add(sums: Float64Array, index: int, decay: float, weight: float) -> None:
    # Adding 1e-100 keeps the sum out of the slow subnormal range.
    sums[index] = sums[index] * decay + weight + 1e-100
