"""The test-then-train loop of one incremental member, shared by the online and mixture kernels."""

from typing import Any, Protocol

import numpy as np

from streamens.data.block import NO_LABEL, Block, slice_block
from streamens.jit.arrays import ClassIndexArray, Int64Array, StructuredArray
from streamens.jit.compilation import jit_inline, jit_method, jit_noinline
from streamens.jit.randomness import mix_seed
from streamens.members.pool import ABSTAIN, SEGMENT_ROWS, Pool
from streamens.models import adwin
from streamens.models.event_log import ADDED, PRUNED_FOR_DRIFT, MemberEventLog, record_event

# The length of the ring buffers of predictions and labels. It must be a power of two.
HISTORY_ROWS = 256
_LEARNING_SEED_STREAM = 0


class MemberLoopState(Protocol):
    """A named tuple with the arrays that `run_member` updates, and the steps that differ by model.

    `member` indexes these arrays. `slot` is the same member's index in its pool.
    """

    @property
    def step(self) -> Int64Array:
        """(1,): the number of rows learned before the current segment."""

    @property
    def created_at_rows(self) -> Int64Array:
        """(members,): the step of each member's creation or last replacement."""

    @property
    def detectors(self) -> StructuredArray:
        """(members,) `adwin.DETECTOR`."""

    @property
    def predicted_classes(self) -> ClassIndexArray:
        """(members, HISTORY_ROWS): a ring buffer over the last learned rows."""

    @property
    def labels(self) -> ClassIndexArray:
        """(HISTORY_ROWS,): the true classes of those rows."""

    @property
    def event_log(self) -> MemberEventLog: ...

    @property
    def settings(self) -> Any:
        """A named tuple with at least `seed` and `max_replay_rows`."""

    @jit_method
    def cast_vote(self, pool: Pool, slot: int, member: int, segment: Block, row: int) -> int:
        """Record the member's vote. For a labelled row, return its class or `ABSTAIN`."""

    @jit_method
    def draw_copies(
        self, member: int, segment: Block, row: int, is_wrong: bool, random_seed: int
    ) -> float:
        """Return the resampling factor for the weight with which the member learns the row."""

    @jit_method
    def handle_drift(
        self, pool: Pool, slot: int, member: int, segment: Block, step: int, random_seed: int
    ) -> None:
        """React to a rise in the member's error. `step` includes the row that revealed it."""


def allocate_prediction_history(n_members: int) -> ClassIndexArray:
    return np.full((n_members, HISTORY_ROWS), ABSTAIN, np.int16)


@jit_inline
def get_history_index(step: int) -> np.uint64:
    """Return the ring buffer index for `step`, unsigned so that numba skips its sign check."""
    return np.uint64(step & (HISTORY_ROWS - 1))


@jit_inline
def get_next_segment(block: Block, start: int, step: int) -> Block:
    """Return rows from `start`, not crossing a multiple of `SEGMENT_ROWS` learned rows.

    Members are compared at those multiples, so results do not depend on the batch boundaries.
    """
    return slice_block(block, start, start + SEGMENT_ROWS - step % SEGMENT_ROWS)


@jit_inline
def run_member(
    state: MemberLoopState, pool: Pool, slot: int, member: int, segment: Block, drift_delta: float
) -> None:
    """Have one member vote on each row and then learn it. `drift_delta` 0 disables ADWIN."""
    step, detector = state.step[0], state.detectors[member]
    member_seed = mix_seed(state.settings.seed, member)
    for row in range(len(segment.y)):
        predicted_class = state.cast_vote(pool, slot, member, segment, row)
        if segment.y[row] == NO_LABEL:
            continue
        state.predicted_classes[member, get_history_index(step)] = predicted_class
        random_seed = mix_seed(member_seed, step)
        is_wrong = predicted_class != segment.y[row]
        weight = state.draw_copies(member, segment, row, is_wrong, random_seed) * segment.w[row]
        learning_seed = mix_seed(random_seed, _LEARNING_SEED_STREAM)
        pool.learn_row(slot, segment, row, weight, step, learning_seed)
        step += 1
        if drift_delta > 0.0 and adwin.update_detector(detector, is_wrong, drift_delta):
            state.handle_drift(pool, slot, member, segment, step, random_seed)


@jit_inline
def replace_member(
    state: MemberLoopState,
    pool: Pool,
    slot: int,
    member: int,
    segment: Block,
    step: int,
    random_seed: int,
) -> None:
    """Log the replacement, and reset the member and its drift detector."""
    detector = state.detectors[member]
    error = adwin.get_error_rate(detector)
    _record_replacement(state.event_log, step, state.created_at_rows[member], error)
    state.created_at_rows[member] = step
    # The length of ADWIN's window estimates the number of rows since the drift.
    n_replay_rows = min(detector.rows, state.settings.max_replay_rows)
    pool.reset_member(slot, segment, n_replay_rows, step, random_seed)
    adwin.reset_detector(detector)


@jit_noinline
def _record_replacement(
    event_log: MemberEventLog, step: int, created_at_row: int, error: float
) -> None:
    record_event(event_log, PRUNED_FOR_DRIFT, step, created_at_row, error)
    record_event(event_log, ADDED, step, step, 0.0)


@jit_inline
def record_label(state: MemberLoopState, label: int) -> None:
    """Store the class of a row that all members have learned, and advance `state.step`."""
    state.labels[get_history_index(state.step[0])] = label
    state.step[0] += 1
