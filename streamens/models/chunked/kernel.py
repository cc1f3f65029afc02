"""The chunk kernel: members vote on each row, and the row and the votes are buffered.

The kernel pauses when a chunk is full. `ChunkLearner` then fits and prunes members.
"""

from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes, slice_block
from streamens.jit.arrays import (
    BoolArray,
    ClassIndexArray,
    Float32Array,
    Float64Array,
    Int64Array,
    StructuredArray,
)
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.jit.randomness import mix_seed
from streamens.members.combining import VoteSettings, combine_votes, find_top_class
from streamens.members.pool import ABSTAIN, FINISHED, SEGMENT_ROWS, Pool, Shape
from streamens.models.chunked.consult_and_vote import adjust_vote_weights, have_all_classes
from streamens.storage.arrays import Stored, create_stored_dtype

# The status of a member slot.
FREE, ACTIVE, ARCHIVED = range(3)
# How many of a member's features must be present in a row for it to vote.
REQUIRE_NONE, REQUIRE_ANY, REQUIRE_ALL = range(3)

MEMBER = create_stored_dtype(
    status=("status", "i8"),
    created_at_row=("created_at_row", "i8"),
    activated_at_row=("activated_at_row", "i8"),  # the step of its creation or last recall
    last_active_row=("last_active_row", "i8"),  # the last step with a significant vote weight
    group=("group", "i8"),  # the feature source, in Learn++ fusion
    error=("error", "f8"),  # an exponential moving average over chunks
    weight=("weight", "f8"),
)


class KernelSettings(NamedTuple):
    seed: int
    vote: VoteSettings
    bag_size: int  # a member is the majority vote of this many consecutive pool slots
    required_features: int  # a REQUIRE_* constant
    uses_consult_and_vote: bool
    updates_members: bool
    masks_classes: bool  # for learners that assign probability to classes they have not learned


class _Scratch(NamedTuple):
    votes: Float32Array  # (rows, voters, classes)
    predicted_classes: Int64Array  # (rows, voters)
    n_missing: Int64Array  # (rows, voters)
    no_labels: Int64Array  # (rows,), all NO_LABEL
    slot_vote: Float32Array  # (classes,)
    weights: Float64Array  # (voters,)
    sort_buffer: Float64Array  # (voters,)
    support: Float64Array  # (classes,)


class ChunkState(NamedTuple):
    # (1,): the number of rows learned. A row's index in the chunk is `step % chunk_size`.
    step: Annotated[Int64Array, Stored("learned_row_count")]
    # (1,): the step at which the kernel next pauses
    pause_step: Annotated[Int64Array, Stored("pause_at_row")]
    # (1,): the ensemble's error, averaged over chunks, if there is an archive
    error_ema: Annotated[Float64Array, Stored("error_ema")]
    # (1,): the number of categories in completed chunks, if there is a byte budget
    n_categories: Annotated[Int64Array, Stored("n_categories")]
    class_weights: Annotated[Float64Array, Stored("class_weights")]  # (classes,)
    X: Annotated[Float64Array, Stored("X")]  # (chunk rows, features)
    y: Annotated[Int64Array, Stored("y")]  # (chunk rows,)
    w: Annotated[Float64Array, Stored("w")]  # (chunk rows,)
    # (chunk rows,): the class that the ensemble predicted before it learned the row
    ensemble_predictions: Annotated[ClassIndexArray, Stored("ensemble_predictions")]
    # Both (members, chunk rows).
    predicted_classes: Annotated[ClassIndexArray, Stored("predicted_classes")]
    true_class_probabilities: Annotated[Float32Array, Stored("true_class_probabilities")]
    members: Annotated[StructuredArray, Stored("members")]  # (members,) MEMBER
    # (members, classes): the classes that each member has learned
    class_mask: Annotated[BoolArray, Stored("class_mask")]
    n_voters: Annotated[Int64Array, Stored("n_voters")]  # (1,)
    # Both (members,). The first `n_voters` entries are valid, in order of activation.
    voters: Annotated[Int64Array, Stored("voters")]
    vote_weights: Annotated[Float64Array, Stored("vote_weights")]
    settings: KernelSettings
    scratch: _Scratch


def allocate_chunk(shape: Shape, chunk_size: int, settings: KernelSettings) -> ChunkState:
    n_members, segment_shape = shape.n_members, (SEGMENT_ROWS, shape.n_members)
    return ChunkState(
        step=np.zeros(1, np.int64),
        pause_step=np.zeros(1, np.int64),
        error_ema=np.zeros(1),
        n_categories=np.zeros(1, np.int64),
        class_weights=np.zeros(shape.n_classes),
        X=np.full((chunk_size, shape.n_features), np.nan),
        y=np.zeros(chunk_size, np.int64),
        w=np.zeros(chunk_size),
        ensemble_predictions=np.zeros(chunk_size, np.int16),
        predicted_classes=np.full((n_members, chunk_size), ABSTAIN, np.int16),
        true_class_probabilities=np.zeros((n_members, chunk_size), np.float32),
        members=np.zeros(n_members, MEMBER),
        class_mask=np.zeros((n_members, shape.n_classes), np.bool_),
        n_voters=np.zeros(1, np.int64),
        voters=np.zeros(n_members, np.int64),
        vote_weights=np.zeros(n_members),
        settings=settings,
        scratch=_Scratch(
            votes=np.empty((*segment_shape, shape.n_classes), np.float32),
            predicted_classes=np.empty(segment_shape, np.int64),
            n_missing=np.empty(segment_shape, np.int64),
            no_labels=np.full(SEGMENT_ROWS, NO_LABEL),
            slot_vote=np.empty(shape.n_classes, np.float32),
            weights=np.empty(n_members),
            sort_buffer=np.empty(n_members),
            support=np.empty(shape.n_classes),
        ),
    )


def run_chunk(pool: Pool, state: ChunkState, block: Block, start: int) -> int:
    """Predict and buffer the rows of `block` in order, from row `start`.

    Return `FINISHED`, or the row at which to resume after reaching `state.pause_step`.
    """
    voters = state.voters[: state.n_voters[0]]
    while start < len(block.y):
        n_rows = min(len(block.y) - start, SEGMENT_ROWS, state.pause_step[0] - state.step[0])
        segment = slice_block(block, start, start + n_rows)
        _collect_votes(pool, state, voters, segment, state.settings.updates_members)
        _combine_rows(state, voters, segment)
        start += int(n_rows)
        if state.step[0] == state.pause_step[0]:
            return start
    return FINISHED


def score_members(pool: Pool, state: ChunkState, members: Int64Array, rows: Block) -> None:
    """Store the votes of `members` on `rows`, the first rows of the chunk, without learning."""
    for start in range(0, len(rows.y), SEGMENT_ROWS):
        segment = slice_block(rows, start, start + SEGMENT_ROWS)
        _collect_votes(pool, state, members, segment, False)
        for row in range(len(segment.y)):
            _store_votes(state, members, row, segment.y[row], start + row)


@jit_noinline
def _collect_votes(
    pool: Pool, state: ChunkState, members: Int64Array, segment: Block, learn: bool
) -> None:
    """Write each member's vote on each row to `state.scratch`. If `learn`, also learn the row."""
    scratch, settings = state.scratch, state.settings
    # Without labels, `prepare_segment` does not modify the state that the pool's members share.
    labels = segment.y if learn else scratch.no_labels[: len(segment.y)]
    segment = Block(
        segment.X, segment.categorical, labels, segment.w, segment.predict, segment.probabilities
    )
    pool.prepare_segment(segment, state.step[0])
    for voter in range(len(members)):
        member, step = members[voter], state.step[0]
        for row in range(len(labels)):
            vote = scratch.votes[row, voter]
            predicted_class = _predict_member(pool, state, member, segment, row, vote)
            scratch.predicted_classes[row, voter] = predicted_class
            if labels[row] != NO_LABEL:
                random_seed = mix_seed(mix_seed(settings.seed, member), step)
                pool.learn_row(member, segment, row, segment.w[row], step, random_seed)
                state.class_mask[member, labels[row]] = True
                step += 1
        if settings.required_features != REQUIRE_NONE:
            _count_missing(state, pool.feature_mask[member * settings.bag_size], voter, segment)


@jit_inline
def _predict_member(
    pool: Pool, state: ChunkState, member: int, segment: Block, row: int, out: Float32Array
) -> int:
    """Write probabilities to `out` (classes,), and return the predicted class or `ABSTAIN`."""
    n_classes, bag_size = count_classes(segment), state.settings.bag_size
    if bag_size == 1:
        if not pool.predict_row(member, segment, row, out):
            return ABSTAIN
        if not state.settings.masks_classes:
            return find_top_class(out, n_classes)
    else:
        out[:n_classes] = 0.0
        for slot in range(member * bag_size, (member + 1) * bag_size):
            if pool.predict_row(slot, segment, row, state.scratch.slot_vote):
                out[find_top_class(state.scratch.slot_vote, n_classes)] += 1.0

    total = 0.0
    for label in range(n_classes):
        out[label] *= state.class_mask[member, label]
        total += out[label]
    if total == 0.0:
        return ABSTAIN
    for label in range(n_classes):
        out[label] /= total
    return find_top_class(out, n_classes)


@jit_inline
def _count_missing(state: ChunkState, feature_mask: BoolArray, voter: int, segment: Block) -> None:
    """Count the voter's missing features per row. With REQUIRE_ANY, write 1 if all are missing."""
    n_missing = state.scratch.n_missing[: len(segment.y), voter]
    n_missing[:] = 0
    n_used = 0
    for feature in range(len(segment.categorical)):
        if feature_mask[feature]:
            n_used += 1
            for row in range(len(n_missing)):
                n_missing[row] += segment.X[row, feature] != segment.X[row, feature]
    if state.settings.required_features == REQUIRE_ANY:
        for row in range(len(n_missing)):
            n_missing[row] = n_missing[row] == n_used


@jit_inline
def _store_votes(
    state: ChunkState, members: Int64Array, row: int, label: int, chunk_row: int
) -> None:
    """Copy the votes on the segment's `row` from `state.scratch` to the chunk's `chunk_row`."""
    for voter in range(len(members)):
        member = np.uint64(members[voter])
        predicted_class = state.scratch.predicted_classes[row, voter]
        state.predicted_classes[member, chunk_row] = predicted_class
        probability = state.scratch.votes[row, voter, label]
        state.true_class_probabilities[member, chunk_row] = (
            probability if predicted_class != ABSTAIN else 0.0
        )


@jit_inline
def _combine_rows(state: ChunkState, voters: Int64Array, segment: Block) -> None:
    """Write the ensemble's probabilities, and append the labelled rows to the chunk."""
    scratch, settings = state.scratch, state.settings
    chunk_row = state.step[0] % len(state.y)
    adjusts_weights = settings.uses_consult_and_vote and not have_all_classes(
        voters, state.class_mask, count_classes(segment)
    )
    for row in range(len(segment.y)):
        label, predicted_classes = segment.y[row], scratch.predicted_classes[row, : len(voters)]
        if label != NO_LABEL:
            _store_votes(state, voters, row, label, chunk_row)
        if settings.required_features != REQUIRE_NONE:
            _mask_votes_by_missing_count(predicted_classes, scratch.n_missing[row])
        out, weights = segment.probabilities[row], state.vote_weights
        if adjusts_weights:
            weights = scratch.weights
            for voter in range(len(voters)):
                weights[voter] = state.vote_weights[voter]
            support = scratch.support[: len(out)]
            adjust_vote_weights(predicted_classes, voters, state.class_mask, weights, support)
        # `combine_votes` needs class frequencies, which do not exist before the first learned row.
        if state.step[0]:
            combine_votes(
                settings.vote,
                scratch.votes[row],
                predicted_classes,
                weights,
                state.class_weights,
                scratch.sort_buffer,
                out,
            )
        if label != NO_LABEL:
            state.ensemble_predictions[chunk_row] = (
                find_top_class(out, len(out)) if state.step[0] else ABSTAIN
            )
            for feature in range(len(segment.categorical)):
                state.X[chunk_row, feature] = segment.X[row, feature]
            state.y[chunk_row], state.w[chunk_row] = label, segment.w[row]
            state.class_weights[label] += segment.w[row]
            state.step[0] += 1
            chunk_row += 1


@jit_inline
def _mask_votes_by_missing_count(predicted_classes: Int64Array, n_missing: Int64Array) -> None:
    """Set `ABSTAIN` for each voter with more missing features than the minimum over voters."""
    min_missing = 1 << 30
    for voter in range(len(predicted_classes)):
        min_missing = min(min_missing, n_missing[voter])
    for voter in range(len(predicted_classes)):
        if n_missing[voter] > min_missing:
            predicted_classes[voter] = ABSTAIN


def vote_by_majority(
    state: ChunkState,
    members: Int64Array,
    weights: Float64Array,
    tally: Float64Array,
    out: Int64Array,
) -> None:
    """Compute the weighted majority of the stored predictions of `members` on the chunk.

    members : (voters,) int64
    weights : (voters,) float64
    tally : (chunk rows, classes) float64. Scratch space, which must be zero.
    out : (chunk rows,) int64. Output.
    """
    n_classes, scratch = tally.shape[1], state.scratch
    adjusts_weights = state.settings.uses_consult_and_vote and not have_all_classes(
        members, state.class_mask, n_classes
    )
    # With constant weights, rows are the inner loop, so consecutive additions are independent.
    stride = 1 if adjusts_weights else len(out)
    row_classes, row_weights = scratch.predicted_classes[0, : len(members)], scratch.weights
    for start in range(0, len(out), stride):
        for voter in range(len(members)):
            row_classes[voter] = state.predicted_classes[members[voter], start]
            row_weights[voter] = weights[voter]
        if adjusts_weights:
            support = scratch.support[:n_classes]
            adjust_vote_weights(row_classes, members, state.class_mask, row_weights, support)
        for voter in range(len(members)):
            member_classes, weight = state.predicted_classes[members[voter]], row_weights[voter]
            for row in range(start, start + stride):
                if member_classes[row] != ABSTAIN:
                    tally[row, np.uint64(member_classes[row])] += weight
    for row in range(len(out)):
        out[row] = find_top_class(tally[row], n_classes)
