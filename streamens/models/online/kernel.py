"""The online kernel: every member votes on a row, then learns it with a Poisson weight."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import (
    BoolArray,
    ClassIndexArray,
    Float32Array,
    Float64Array,
    Int64Array,
    StructuredArray,
    StructuredScalar,
)
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.jit.randomness import (
    MAX_POISSON_RATE,
    build_poisson_table,
    look_up_poisson,
    mix_seed,
    sample_poisson,
    sample_uniform,
)
from streamens.members.combining import VoteSettings, combine_votes, find_top_class
from streamens.members.pool import ABSTAIN, FINISHED, SEGMENT_ROWS, Pool, Shape
from streamens.models import adwin
from streamens.models.event_log import MemberEventLog
from streamens.models.member_loop import (
    HISTORY_ROWS,
    allocate_prediction_history,
    get_next_segment,
    record_label,
    replace_member,
    run_member,
)
from streamens.storage.arrays import Stored, create_stored_dtype

VOTE_EQUALLY, VOTE_BY_ACCURACY, VOTE_BY_BOOSTING = range(3)
_FEATURE_SEED_STREAM = 1

# Per member. A replacement logs two events, and can occur once per ADWIN bucket.
MAX_SEGMENT_EVENTS = 2 * SEGMENT_ROWS // adwin.BUCKET_ROWS

MEMBER = create_stored_dtype(
    # The number of features for which the member's feature mask has been drawn.
    n_features=("n_features", "i8"),
    drift_detected=("drift_detected", "i8"),
    # Set by the pruning policy. The next call of `run_online` replaces the member.
    pending_replacement=("pending_replacement", "i8"),
    # Exponentially decayed weights of the correctly and incorrectly predicted rows.
    correct_weight=("correct_weight", "f8"),
    error_weight=("error_weight", "f8"),
)


class OnlineSettings(NamedTuple):
    """The model's parameters and its `OnlineHyperparameters`."""

    resample_rate: float
    subspace: float
    voting: int  # a VOTE_* constant
    vote: VoteSettings
    drift_delta: float  # 0 disables drift detection
    # If false, drift only sets `drift_detected`, and a pruning policy selects the member.
    replaces_drifted_member: bool
    accuracy_decay: float
    boosting_decay: float
    accuracy_exponent: int
    max_replay_rows: int
    seed: int


class _Scratch(NamedTuple):
    votes: Float32Array  # (rows, members, classes)
    predicted_classes: Int64Array  # (rows, members)
    weights: Float64Array  # (rows, members)
    rates: Float64Array  # (rows,): the Poisson rate that boosting passes from member to member
    poisson_table: Float64Array
    sort_buffer: Float64Array  # (members,)


class OnlineState(NamedTuple):
    """The `MemberLoopState` of the online ensembles, in which `slot` equals `member`."""

    step: Annotated[Int64Array, Stored("learned_row_count")]
    class_weights: Annotated[Float64Array, Stored("class_weights")]  # (classes,)
    members: Annotated[StructuredArray, Stored("members")]  # (members,) MEMBER
    created_at_rows: Annotated[Int64Array, Stored("created_at_rows")]
    detectors: Annotated[StructuredArray, Stored("detectors")]
    predicted_classes: Annotated[ClassIndexArray, Stored("predicted_classes")]
    labels: Annotated[ClassIndexArray, Stored("labels")]
    event_log: MemberEventLog
    settings: OnlineSettings
    scratch: _Scratch

    def cast_vote(self, pool: Pool, slot: int, member: int, segment: Block, row: int) -> int:
        scratch = self.scratch
        vote = scratch.votes[row, member]
        predicted_class = ABSTAIN
        if pool.predict_row(slot, segment, row, vote):
            predicted_class = find_top_class(vote, count_classes(segment))
        scratch.predicted_classes[row, member] = predicted_class
        scratch.weights[row, member] = compute_vote_weight(self.members[member], self.settings)
        return predicted_class

    def draw_copies(
        self, member: int, segment: Block, row: int, is_wrong: bool, random_seed: int
    ) -> float:
        record, rates = self.members[member], self.scratch.rates
        if self.settings.voting == VOTE_BY_BOOSTING:
            copies = float(sample_poisson(random_seed, rates[row]))
            rates[row] = _update_boosting(
                record, is_wrong, rates[row], segment.w[row], self.settings.boosting_decay
            )
            return copies
        _record_outcome(record, is_wrong, segment.w[row], self.settings.accuracy_decay)
        return look_up_poisson(random_seed, self.scratch.poisson_table)

    def handle_drift(
        self, pool: Pool, slot: int, member: int, segment: Block, step: int, random_seed: int
    ) -> None:
        if self.settings.replaces_drifted_member:
            _replace_with_new_features(self, pool, member, segment, step)
        else:
            self.members[member].drift_detected = 1


def allocate_online(
    shape: Shape, settings: OnlineSettings, event_log: MemberEventLog
) -> OnlineState:
    segment_shape = (SEGMENT_ROWS, shape.n_members)
    return OnlineState(
        step=np.zeros(1, np.int64),
        class_weights=np.zeros(shape.n_classes),
        members=np.zeros(shape.n_members, MEMBER),
        created_at_rows=np.zeros(shape.n_members, np.int64),
        detectors=np.zeros(shape.n_members, adwin.DETECTOR),
        predicted_classes=allocate_prediction_history(shape.n_members),
        labels=np.zeros(HISTORY_ROWS, np.int16),
        event_log=event_log,
        settings=settings,
        scratch=_Scratch(
            votes=np.empty((*segment_shape, shape.n_classes), np.float32),
            predicted_classes=np.empty(segment_shape, np.int64),
            weights=np.empty(segment_shape),
            rates=np.empty(SEGMENT_ROWS),
            poisson_table=build_poisson_table(settings.resample_rate),
            sort_buffer=np.empty(shape.n_members),
        ),
    )


def run_online(pool: Pool, state: OnlineState, block: Block, start: int) -> int:
    """Predict and learn the rows of `block` in order, from row `start`.

    Return `FINISHED`, or the row at which to resume after selecting members for replacement.
    """
    for member in range(len(state.members)):
        if state.members[member].pending_replacement:
            _replace_with_new_features(state, pool, member, block, state.step[0])
    while start < len(block.y):
        segment = get_next_segment(block, start, state.step[0])
        begin_segment(pool, state, segment)
        run_members(pool, state, segment, 0, len(state.members))
        start += len(segment.y)
        if finish_segment(state, segment):
            return start
    return FINISHED


@jit_inline
def begin_segment(pool: Pool, state: OnlineState, segment: Block) -> None:
    pool.prepare_segment(segment, state.step[0])
    state.scratch.rates[: len(segment.y)] = state.settings.resample_rate


@jit_inline
def run_members(pool: Pool, state: OnlineState, segment: Block, first: int, stop: int) -> None:
    """Run members `first` to `stop - 1`. Except in boosting, ranges can run concurrently."""
    n_features = len(segment.categorical)
    for member in range(first, stop):
        record = state.members[member]
        if record.n_features < n_features:
            member_seed = mix_seed(state.settings.seed, member)
            _extend_feature_mask(
                record,
                pool.feature_mask[member],
                n_features,
                state.settings.subspace,
                mix_seed(member_seed, state.created_at_rows[member]),
            )
        run_member(state, pool, member, member, segment, state.settings.drift_delta)


@jit_inline
def finish_segment(state: OnlineState, segment: Block) -> bool:
    """Combine the votes. Return whether members must now be selected for replacement."""
    first_step = state.step[0]
    _combine_rows(state, segment)
    if state.step[0] > first_step and state.step[0] % SEGMENT_ROWS == 0:
        for record in state.members:
            if record.drift_detected:
                return True
    return False


@jit_inline
def _record_outcome(record: StructuredScalar, is_wrong: bool, weight: float, decay: float) -> None:
    # Adding 1e-100 keeps the sums out of the slow subnormal range.
    record.correct_weight = record.correct_weight * decay + weight * (1 - is_wrong) + 1e-100
    record.error_weight = record.error_weight * decay + weight * is_wrong + 1e-100


@jit_inline
def _update_boosting(
    record: StructuredScalar, is_wrong: bool, rate: float, weight: float, decay: float
) -> float:
    """Return the row's rate for the next member, so that this one's errors get half the total."""
    _record_outcome(record, is_wrong, rate * weight, decay)
    outcome_weight = record.error_weight if is_wrong else record.correct_weight
    rate *= (record.correct_weight + record.error_weight) / (2.0 * outcome_weight)
    return min(rate, MAX_POISSON_RATE)


@jit_inline
def compute_vote_weight(record: StructuredScalar, settings: OnlineSettings) -> float:
    """Return the vote weight of a `MEMBER` record."""
    if settings.voting == VOTE_EQUALLY:
        return 1.0
    if record.correct_weight == 0.0:
        return 0.0
    if settings.voting == VOTE_BY_BOOSTING:
        error_odds = record.error_weight / record.correct_weight
        return max(-math.log(max(error_odds, settings.vote.odds_floor)), 0.0)
    accuracy = float(record.correct_weight / (record.correct_weight + record.error_weight))
    return _compute_power(accuracy, settings.accuracy_exponent)


@jit_inline
def _compute_power(base: float, exponent: int) -> float:
    """Return `base ** exponent` by squaring, which rounds alike when compiled and interpreted."""
    result = base if exponent & 1 else 1.0
    while exponent > 1:
        base, exponent = base * base, exponent >> 1
        result *= base if exponent & 1 else 1.0
    return result


@jit_noinline
def _extend_feature_mask(
    record: StructuredScalar,
    feature_mask: BoolArray,
    n_features: int,
    subspace: float,
    creation_seed: int,
) -> None:
    """Draw from the features past `record.n_features`, up to a fraction `subspace` of all.

    feature_mask : (feature capacity,) bool. Updated in place.
    """
    random_seed = mix_seed(creation_seed, _FEATURE_SEED_STREAM)
    n_to_draw = max(int(subspace * n_features + sample_uniform(random_seed)), 1)
    for feature in range(record.n_features):
        n_to_draw -= feature_mask[feature]
    for feature in range(record.n_features, n_features):
        feature_mask[feature] = (
            sample_uniform(mix_seed(random_seed, feature)) * (n_features - feature) < n_to_draw
        )
        n_to_draw -= feature_mask[feature]
    record.n_features = n_features


@jit_inline
def _combine_rows(state: OnlineState, segment: Block) -> None:
    scratch = state.scratch
    for row in range(len(segment.y)):
        if segment.predict[row]:
            combine_votes(
                state.settings.vote,
                scratch.votes[row],
                scratch.predicted_classes[row],
                scratch.weights[row],
                state.class_weights,
                scratch.sort_buffer,
                segment.probabilities[row],
            )
        if segment.y[row] != NO_LABEL:
            state.class_weights[segment.y[row]] += segment.w[row]
            record_label(state, segment.y[row])


@jit_noinline
def _replace_with_new_features(
    state: OnlineState, pool: Pool, member: int, segment: Block, step: int
) -> None:
    record, n_features = state.members[member], len(segment.categorical)
    creation_seed = mix_seed(mix_seed(state.settings.seed, member), step)
    record.n_features = record.pending_replacement = 0
    _extend_feature_mask(
        record, pool.feature_mask[member], n_features, state.settings.subspace, creation_seed
    )
    replace_member(state, pool, member, member, segment, step, creation_seed)
