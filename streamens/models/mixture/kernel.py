"""The mixture's kernel: members vote on a row and learn it, and a combiner weights the votes.

Members are ordered as trees, regressions, Bayes, neighbors. Each belongs to one expert, whose mean
vote is one input of the combiner. Only trees share an expert.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import (
    ClassIndexArray,
    Float32Array,
    Float64Array,
    Int64Array,
    StructuredArray,
)
from streamens.jit.compilation import jit_inline
from streamens.jit.randomness import build_poisson_table, look_up_poisson, mix_seed
from streamens.members.bayes.kernel import BayesPool
from streamens.members.combining import find_top_class
from streamens.members.linear.kernel import LinearPool
from streamens.members.neighbors import kernel as neighbors
from streamens.members.pool import ABSTAIN, SEGMENT_ROWS, Pool, Shape
from streamens.members.tree.arrays import TreeSettings
from streamens.members.tree.kernel import TreePool, replace_settings
from streamens.models import adwin
from streamens.models.combiner import SoftmaxCombiner, predict_probabilities, update_weights
from streamens.models.event_log import MemberEventLog
from streamens.models.member_loop import (
    HISTORY_ROWS,
    allocate_prediction_history,
    get_history_index,
    get_next_segment,
    record_label,
    replace_member,
    run_member,
)
from streamens.storage.arrays import Stored

_REPLACEMENT_SEED_STREAM = 1

# Derived from the hyperparameters, and not stored.
MEMBER_SETTINGS = np.dtype(
    (
        np.record,
        [
            ("expert", "i8"),
            ("vote_fraction", "f8"),  # the member's weight in its expert's mean vote
            ("drift_delta", "f8"),  # 0 if the member is never replaced
            ("is_resampled", "i8"),  # whether it learns with Poisson weights
        ],
    )
)


class MixturePools(NamedTuple):
    trees: TreePool
    regressions: LinearPool
    bayes: BayesPool
    neighbors: neighbors.NeighborPool


class MixtureSettings(NamedTuple):
    seed: int
    members: StructuredArray  # (members,) MEMBER_SETTINGS
    forests: tuple[TreeSettings, ...]  # indexed by expert
    horizons: Int64Array  # ascending; each has two votes, weighted by distance and by rank
    resample_rate: float
    max_replay_rows: int
    has_nearest_vote: bool  # whether the first horizon has a third vote, by its nearest row
    evidence_scale: float


class _Scratch(NamedTuple):
    member_vote: Float32Array  # (classes,): one member's vote on one row
    expert_votes: Float32Array  # (rows, experts, classes)
    poisson_table: Float64Array


class MixtureState(NamedTuple):
    """The `MemberLoopState` of the mixture."""

    step: Annotated[Int64Array, Stored("learned_row_count")]
    created_at_rows: Annotated[Int64Array, Stored("created_at_rows")]
    detectors: Annotated[StructuredArray, Stored("detectors")]
    predicted_classes: Annotated[ClassIndexArray, Stored("predicted_classes")]
    labels: Annotated[ClassIndexArray, Stored("labels")]
    event_log: MemberEventLog
    settings: MixtureSettings
    scratch: _Scratch

    def cast_vote(self, pool: Pool, slot: int, member: int, segment: Block, row: int) -> int:
        has_voted = pool.predict_row(slot, segment, row, self.scratch.member_vote)
        return _add_to_expert_vote(self, member, segment, row, has_voted)

    def draw_copies(
        self, member: int, segment: Block, row: int, is_wrong: bool, random_seed: int
    ) -> float:
        if self.settings.members[member].is_resampled:
            return look_up_poisson(random_seed, self.scratch.poisson_table)
        return 1.0

    def handle_drift(
        self, pool: Pool, slot: int, member: int, segment: Block, step: int, random_seed: int
    ) -> None:
        replacement_seed = mix_seed(random_seed, _REPLACEMENT_SEED_STREAM)
        replace_member(self, pool, slot, member, segment, step, replacement_seed)


def allocate_mixture(
    shape: Shape, settings: MixtureSettings, event_log: MemberEventLog
) -> MixtureState:
    n_members, n_experts = len(settings.members), settings.members["expert"].max() + 1
    return MixtureState(
        step=np.zeros(1, np.int64),
        created_at_rows=np.zeros(n_members, np.int64),
        detectors=np.zeros(n_members, adwin.DETECTOR),
        predicted_classes=allocate_prediction_history(n_members),
        labels=np.zeros(HISTORY_ROWS, np.int16),
        event_log=event_log,
        settings=settings,
        scratch=_Scratch(
            member_vote=np.empty(shape.n_classes, np.float32),
            expert_votes=np.empty((SEGMENT_ROWS, n_experts, shape.n_classes), np.float32),
            poisson_table=build_poisson_table(settings.resample_rate),
        ),
    )


def run_mixture(
    pools: MixturePools,
    state: MixtureState,
    combiner: SoftmaxCombiner,
    block: Block,
    evidence: Float32Array,
) -> None:
    """Vote on the rows of `block` and learn them, in order.

    evidence : float32 (rows, inputs, classes). Output: its last inputs receive the experts' votes.
        If it is empty, `combiner` turns the votes into `block.probabilities` instead.
    """
    members = state.settings.members
    first_regression = len(pools.trees.feature_mask)
    bayes_member = first_regression + len(pools.regressions.feature_mask)
    start = 0
    while start < len(block.y):
        step = state.step[0]
        segment = get_next_segment(block, start, step)
        votes = state.scratch.expert_votes[: len(segment.y)].reshape(-1)
        for index in range(len(votes)):
            votes[index] = 0.0

        pools.trees.prepare_segment(segment, step)
        for member in range(first_regression):
            forest = replace_settings(pools.trees, state.settings.forests[members[member].expert])
            run_member(state, forest, member, member, segment, members[member].drift_delta)
        pools.regressions.prepare_segment(segment, step)
        for member in range(first_regression, bayes_member):
            slot = member - first_regression
            run_member(state, pools.regressions, slot, member, segment, members[member].drift_delta)
        pools.bayes.prepare_segment(segment, step)
        run_member(state, pools.bayes, 0, bayes_member, segment, members[bayes_member].drift_delta)
        _run_neighbors(state, pools.neighbors, bayes_member + 1, segment)
        if len(evidence):
            _write_evidence(state, segment, evidence[start:])
        else:
            _run_combiner(state, combiner, segment)
        start += len(segment.y)


@jit_inline
def _add_to_expert_vote(
    state: MixtureState, member: int, segment: Block, row: int, has_voted: bool
) -> int:
    """Add `scratch.member_vote` to its expert's vote. For a labelled row, return its class."""
    member_settings, vote = state.settings.members[member], state.scratch.member_vote
    expert_vote = state.scratch.expert_votes[row, member_settings.expert]
    fraction, n_classes = np.float32(member_settings.vote_fraction), count_classes(segment)
    for label in range(n_classes if has_voted else 0):
        expert_vote[label] += fraction * vote[label]
    if segment.y[row] == NO_LABEL or not has_voted:
        return ABSTAIN
    return find_top_class(vote, n_classes)


@jit_inline
def _run_neighbors(
    state: MixtureState, pool: neighbors.NeighborPool, first_member: int, segment: Block
) -> None:
    """Cast the votes of all horizons from one pass over the window, newest row first."""
    step, n_classes = state.step[0], count_classes(segment)
    # numba would compile the callees a second time for a literal 0.
    slot = first_member - first_member
    for row in range(len(segment.y)):
        neighbors.measure_distances(pool, slot, segment, row)
        member, n_searched = first_member, slot
        for horizon in state.settings.horizons:
            neighbors.search_neighbors(pool, slot, n_searched, horizon)
            n_searched = horizon
            # The nearest row of the first horizon votes alone, after the other two votes.
            for vote in range(2 + (state.settings.has_nearest_vote and member == first_member)):
                if vote == 2:
                    pool.scratch.n_found[0] = min(pool.scratch.n_found[0], 1)
                has_voted = neighbors.tally_votes(
                    pool, slot, vote == 0, n_classes, state.scratch.member_vote
                )
                predicted_class = _add_to_expert_vote(state, member, segment, row, has_voted)
                if segment.y[row] != NO_LABEL:
                    state.predicted_classes[member, get_history_index(step)] = predicted_class
                member += 1
        if segment.y[row] != NO_LABEL:
            pool.learn_row(slot, segment, row, segment.w[row], step, step)
            step += 1


@jit_inline
def _compute_evidence(state: MixtureState, probability: float) -> float:
    """Return a scaled sqrt(p). Like log(p) it amplifies small probabilities, but it is bounded.

    One expert therefore cannot force a class's score to -inf.
    """
    root = math.sqrt(np.float64(probability) if probability > 0.0 else 0.0)
    return state.settings.evidence_scale * root


@jit_inline
def _write_evidence(state: MixtureState, segment: Block, evidence: Float32Array) -> None:
    for row in range(len(segment.y)):
        votes = state.scratch.expert_votes[row]
        for expert in range(len(votes)):
            out = evidence[row, evidence.shape[1] - len(votes) + expert]
            for label in range(count_classes(segment)):
                out[label] = _compute_evidence(state, votes[expert, label])
        if segment.y[row] != NO_LABEL:
            record_label(state, segment.y[row])


@jit_inline
def _run_combiner(state: MixtureState, combiner: SoftmaxCombiner, segment: Block) -> None:
    n_classes = count_classes(segment)
    for row in range(len(segment.y)):
        votes = state.scratch.expert_votes[row]
        for label in range(n_classes):
            for expert in range(len(votes)):
                combiner.scratch.evidence[label, expert] = _compute_evidence(
                    state, votes[expert, label]
                )
        predict_probabilities(combiner, segment.probabilities[row], segment.predict[row])
        if segment.y[row] != NO_LABEL:
            update_weights(combiner, n_classes, segment.y[row], segment.w[row])
            record_label(state, segment.y[row])
