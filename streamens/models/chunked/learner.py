"""The learner of the chunk ensembles: member slots, and operations to fit and score members."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, override

import msgspec
import numpy as np

from streamens.data.block import Block, count_classes, create_labelled_block, take_rows
from streamens.errors import ConfigError
from streamens.jit.arrays import (
    BoolArray,
    Float64Array,
    Int64Array,
    copy_overlap,
    round_up_capacity,
)
from streamens.jit.compilation import compile_entry_point, run_on_pool
from streamens.members import Member
from streamens.members.combining import CombinationRule
from streamens.members.pool import Shape
from streamens.models.block_estimator import LearnerContext
from streamens.models.chunked import kernel
from streamens.models.chunked.hyperparameters import ChunkHyperparameters
from streamens.models.event_log import ADDED, record_event
from streamens.models.inspection import MemberStatistics
from streamens.models.pooled import PooledLearner
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State


@dataclasses.dataclass
class Chunk:
    """The buffered rows, and the random number generator for fitting members to them."""

    rows: Block
    normalized_weights: Float64Array  # (rows,), summing to 1
    is_misclassified: BoolArray  # (rows,): by the ensemble, before it learned the row
    seed: list[int]

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self.seed))


class NoArrays(NamedTuple):
    """The extra arrays of an algorithm that has none."""


def get_member_weights(learner: ChunkLearner) -> Float64Array:
    """Return a copy of the active members' `weight` fields."""
    weights: Float64Array = learner.loop.members["weight"][learner.active_members]
    return weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChunkAlgorithm:
    """The settings and callbacks that specialize a `ChunkLearner`."""

    chunk_size: int
    # Adds, weights and prunes members. The active members' votes on the chunk are already stored.
    process_chunk: Callable[[ChunkLearner, Chunk], None]
    # Returns the active members' weights in the vote.
    compute_vote_weights: Callable[[ChunkLearner], Float64Array] = get_member_weights
    # Returns a named tuple of arrays that are resized and saved with the learner's.
    allocate_extra_arrays: Callable[[Shape], Any] = lambda _: NoArrays()
    combine: CombinationRule = "sum"
    # It is called after any stored hyperparameters have been restored.
    get_initial_capacity: Callable[[], int] = lambda: 1
    # The maximum size of a training sample, as a multiple of `chunk_size`.
    max_sample_ratio: int = 2
    bag_size: int = 1
    required_features: int = kernel.REQUIRE_NONE
    uses_consult_and_vote: bool = False
    # Whether incremental members continue to learn every row after they are fitted.
    updates_members: bool = False


class ChunkLearner(PooledLearner):
    """Buffers rows, and calls `algorithm.process_chunk` for each full chunk.

    A member is identified by its index in `loop.members`. `fit_candidate` may reallocate `loop`,
    `pool` and `extra_arrays`, so views of them must not be held across that call.
    """

    def __init__(
        self,
        context: LearnerContext,
        member_config: Member,
        algorithm: ChunkAlgorithm,
        hyperparameters: ChunkHyperparameters,
    ) -> None:
        super().__init__(context, member_config, kernel.run_chunk)
        self.algorithm = algorithm
        self.hyperparameters = hyperparameters
        self.chunk_size = algorithm.chunk_size
        self.updates_members = algorithm.updates_members and member_config.incremental
        self.active_members: Int64Array = np.zeros(0, np.int64)
        self.extra_arrays: Any = NoArrays()
        max_sample_rows = algorithm.max_sample_ratio * self.chunk_size
        self._max_fit_rows = max(1 << (max_sample_rows - 1).bit_length(), 256)

    # Allocation and state

    @override
    def get_hyperparameters(self) -> State:
        state: State = msgspec.to_builtins(self.hyperparameters)
        return state

    @override
    def restore_hyperparameters(self, state: State) -> None:
        self.hyperparameters = msgspec.convert(state, ChunkHyperparameters)

    @override
    def allocate_arrays(self, shape: Shape) -> None:
        self._shape = shape
        if self.loop is not None:
            self._resize_arrays(len(self.loop.members))
            return
        self._resize_arrays(self.algorithm.get_initial_capacity())
        if self.updates_members:
            self.activate_member(0, weight=1.0, error=0.0)
            self._update_voters()
        self._schedule_pause()

    def get_pool_shape(self, shape: Shape) -> Shape:
        """Return the shape of a pool for `shape.n_members` members."""
        # A member that is only fitted counts its rows from zero.
        n_rows = shape.n_rows if self.updates_members else self._max_fit_rows
        return shape._replace(n_members=shape.n_members * self.algorithm.bag_size, n_rows=n_rows)

    def _resize_arrays(self, member_capacity: int) -> None:
        shape, algorithm = self._shape._replace(n_members=member_capacity), self.algorithm
        settings = kernel.KernelSettings(
            seed=self.context.seed,
            vote=self.hyperparameters.vote.build_settings(algorithm.combine),
            bag_size=algorithm.bag_size,
            required_features=algorithm.required_features,
            uses_consult_and_vote=algorithm.uses_consult_and_vote,
            updates_members=self.updates_members,
            masks_classes=self.member_config.incremental and not self.updates_members,
        )
        extra_arrays = algorithm.allocate_extra_arrays(shape)
        if self.loop is not None:
            copy_overlap(self.extra_arrays, extra_arrays)
        self.extra_arrays = extra_arrays
        loop = kernel.allocate_chunk(shape, self.chunk_size, settings)
        self._replace_arrays(loop, self.get_pool_shape(shape), self.updates_members)
        if self.updates_members:
            self.pool.feature_mask[:] = True

    @override
    def get_state(self) -> State:
        return super().get_state() | {"extra_arrays": get_array_state(self.extra_arrays)}

    @override
    def restore_state(self, state: State) -> None:
        self._resize_arrays(len(state["loop"]["members"]))
        super().restore_state(state)
        restore_array_state(state["extra_arrays"], self.extra_arrays)
        loop, n_members = self.loop, len(self.loop.voters)
        # Kernels use these values as indices without bounds checks.
        for name, values, minimum, maximum in (
            ("n_voters", loop.n_voters, 0, n_members),
            ("pause_at_row", loop.pause_step, self.step + 1, self._get_chunk_end_step()),
            ("voters", loop.voters, 0, n_members - 1),
            ("y", loop.y, 0, len(self.context.schema.classes) - 1),
        ):
            if ((values < minimum) | (values > maximum)).any():
                raise ValueError(f"array {name!r} has a value outside [{minimum}, {maximum}]")
        voters = loop.voters[: loop.n_voters[0]]
        self.active_members = voters[loop.members["status"][voters] == kernel.ACTIVE]

    # Chunk boundaries

    def _get_chunk_end_step(self) -> int:
        return self.step + self.chunk_size - self.step % self.chunk_size

    def _schedule_pause(self) -> None:
        pause_step = self._get_chunk_end_step()
        if not len(self.active_members):
            interval = max(self.step // 2, self.hyperparameters.min_warmup_interval_rows)
            pause_step = min(pause_step, self.step + interval)
        self.loop.pause_step[0] = pause_step

    @override
    def _handle_pause(self, block: Block) -> None:
        loop, step = self.loop, self.step
        n_rows = (step - 1) % self.chunk_size + 1
        X, y, w = loop.X[:n_rows, : len(block.categorical)], loop.y[:n_rows], loop.w[:n_rows]
        chunk = Chunk(
            rows=create_labelled_block(block, X, y, w),
            normalized_weights=w / w.sum(),
            is_misclassified=loop.ensemble_predictions[:n_rows] != y,
            seed=[self.context.seed, step],
        )
        try:
            if n_rows < self.chunk_size:
                self._fit_warmup_learner(chunk)
                return
            errors, active = loop.members["error"], self.active_members
            chunk_errors = self.compute_errors(active, chunk.normalized_weights)
            decay = self.hyperparameters.member_error_decay
            errors[active] = decay * errors[active] + (1 - decay) * chunk_errors
            self.algorithm.process_chunk(self, chunk)
            self._update_voters()
        finally:
            # If a user's member or policy raises, a stale `pause_step` would overrun the buffer.
            self._schedule_pause()

    def _fit_warmup_learner(self, chunk: Chunk) -> None:
        """Fit the single learner that predicts until the first chunk is full."""
        # Some third-party learners reject so few rows. Other errors recur at the full chunk.
        with contextlib.suppress(ConfigError):
            member = self.fit_candidate(chunk, [chunk.rows] * self.algorithm.bag_size)
            self.loop.n_voters[0], self.loop.voters[0] = 1, member

    def _update_voters(self) -> None:
        """Copy the active members and their vote weights to the kernel's arrays."""
        loop, active, weights = self.loop, self.active_members, self.compute_vote_weights()
        if not weights.any():
            weights[-1] = 1.0
        loop.n_voters[0] = len(active)
        loop.voters[: len(active)], loop.vote_weights[: len(active)] = active, weights
        is_significant = weights >= self.hyperparameters.significant_weight_fraction * weights.max()
        loop.members["last_active_row"][active[is_significant]] = self.step

    # Operations for algorithms

    def fit_candidate(
        self, chunk: Chunk, samples: list[Block], features: Int64Array | None = None
    ) -> int:
        """Fit a member in a free slot, score it on `chunk`, and return its index.

        `samples` has one training set per learner in the bag. `features` lists the columns to use,
        or is None for all. The next call reuses the slot unless `activate_member` is called.
        """
        member = self.find_free_slot()
        class_mask = self.loop.class_mask[member]
        class_mask[:] = False
        for slot, rows in enumerate(samples, member * len(samples)):
            first_step = 0
            if self.updates_members:
                first_step = self.step - len(rows.y)
            else:
                feature_mask = self.pool.feature_mask[slot]
                feature_mask[:] = False
                feature_mask[slice(len(rows.categorical)) if features is None else features] = True
                # Incremental members weight recent rows more, so the order must be random.
                if self.member_config.incremental:
                    order = chunk.rng.permutation(len(rows.y))
                    rows = take_rows(rows, order[: self._max_fit_rows])
            random_seed = int(chunk.rng.bit_generator.random_raw()) >> 1
            self.member_config.fit(self.pool, slot, rows, first_step, random_seed)
            class_mask[rows.y] = True
        self.score_members(np.array([member]), chunk.rows)
        return member

    def find_free_slot(self) -> int:
        """Return the index of the next candidate, and grow the arrays if no slot is free."""
        free_slots = (self.loop.members["status"] == kernel.FREE).nonzero()[0]
        if len(free_slots):
            return int(free_slots[0])
        member = len(self.loop.members)
        self._resize_arrays(round_up_capacity(member + 1))
        return member

    def score_members(self, members: Int64Array, rows: Block) -> None:
        """Store the votes of `members` on `rows`, which must be the first rows of the chunk."""
        run_on_pool(kernel.score_members, self.pool, self.loop, members, rows)

    def activate_member(self, member: int, weight: float, error: float, cause: int = ADDED) -> None:
        """Add a candidate to the voters, or an archived member if `cause` is `RECALLED`."""
        record, step = self.loop.members[member], self.step
        created_at_row = step if cause == ADDED else int(record["created_at_row"])
        group = 0 if cause == ADDED else int(record["group"])
        fields = kernel.ACTIVE, created_at_row, step, step, group, error, weight
        self.loop.members[member] = fields
        self.active_members = np.concatenate([self.active_members, [member]])
        self.log_event(cause, member)

    def deactivate_member(self, member: int, status: int) -> None:
        """Remove `member` from the voters, and set its status to `FREE` or `ARCHIVED`."""
        self.loop.members["status"][member] = status
        self.active_members = self.active_members[self.active_members != member]

    def log_event(self, cause: int, member: int) -> None:
        members = self.loop.members
        created_at_row, error = members["created_at_row"][member], members["error"][member]
        arguments = self.context.event_log, cause, self.step, int(created_at_row), float(error)
        compile_entry_point(record_event, *arguments)(*arguments)

    def find_misclassified(self, members: Int64Array | int) -> BoolArray:
        """Return a mask, (members, rows) or (rows,), of the chunk rows that they misclassify."""
        is_wrong: BoolArray = self.loop.predicted_classes[members] != self.loop.y
        return is_wrong

    def compute_errors(self, members: Int64Array | int, row_weights: Float64Array) -> Any:
        """Return each member's sum of `row_weights` over misclassified rows, capped at 1."""
        return np.minimum((self.find_misclassified(members) * row_weights).sum(axis=-1), 1.0)

    def compute_out_of_bag_error(self, member: int, chunk: Chunk, copies: Float64Array) -> float:
        """Return the error on the rows where `copies` is 0, or on all rows if there are none."""
        out_of_bag = chunk.normalized_weights * (copies == 0)
        weights = out_of_bag / out_of_bag.sum() if out_of_bag.any() else chunk.normalized_weights
        return float(self.compute_errors(member, weights))

    def predict_by_majority(self, members: Int64Array, chunk: Chunk) -> Int64Array:
        """Return the weighted majority class of `members` for each row of `chunk`."""
        weights = self.loop.members["weight"][members]
        weights = weights if weights.any() else np.ones(len(members))
        predictions = np.empty(self.chunk_size, np.int64)
        tally = np.zeros((self.chunk_size, count_classes(chunk.rows)))
        arguments = self.loop, members, weights, tally, predictions
        compile_entry_point(kernel.vote_by_majority, *arguments)(*arguments)
        return predictions

    def compute_vote_weights(self) -> Float64Array:
        return self.algorithm.compute_vote_weights(self)

    # Inspection

    def count_members(self) -> int:
        return len(self.active_members)

    def get_member_statistics(self) -> MemberStatistics:
        members, active = self.loop.members, self.active_members
        predicted_classes = self.loop.predicted_classes[active]
        if chunk_row := self.step % self.chunk_size:  # Rotate the oldest row to the front.
            predicted_classes = np.roll(predicted_classes, -chunk_row, axis=1)
        return MemberStatistics(
            learned_row_count=self.step,
            created_at_rows=members["created_at_row"][active],
            errors=members["error"][active],
            weights=self.loop.vote_weights[: len(active)],
            idle_rows=self.step - members["last_active_row"][active],
            predicted_classes=predicted_classes,
        )

    def compute_importances(self) -> Float64Array | None:
        by_slot = self.member_config.compute_importances(self.pool, self.context.schema)
        if by_slot is None:
            return None
        bags = by_slot.reshape(len(self.loop.members), self.algorithm.bag_size, by_slot.shape[1])
        by_member: Float64Array = bags[self.active_members].sum(axis=1)
        return by_member
