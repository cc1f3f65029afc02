"""The learner of voting and stacking: one `ChunkLearner` per member, and a kernel over votes."""

from collections.abc import Callable
from functools import partial
from typing import Any, override

import msgspec
import numpy as np

from streamens.data.block import Block, count_classes, slice_block
from streamens.jit.arrays import Float64Array, copy_overlap
from streamens.jit.compilation import compile_entry_point
from streamens.jit.randomness import mix_seed
from streamens.members import Member
from streamens.members.combining import CombinationRule
from streamens.members.pool import Shape
from streamens.members.two_stage.config import create_numbered_schema
from streamens.models.block_estimator import BlockLearner, BlockRunner, LearnerContext
from streamens.models.chunked.learner import ChunkLearner
from streamens.models.event_log import record_initial_members
from streamens.models.inspection import MemberStatistics
from streamens.models.voting import kernel
from streamens.models.voting.hyperparameters import VotingHyperparameters
from streamens.models.voting.single_learner import create_single_learner
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

type BoundCall = Callable[[], object]

# Blocks are split so that each member's votes have at most this many (row, class) entries.
MAX_VOTE_ENTRIES = 1 << 14


class VotingLearner(BlockLearner):
    """Runs each member on a block, then the meta-learner if there is one, then the kernel."""

    def __init__(
        self,
        context: LearnerContext,
        member_configs: list[Member],
        meta_config: Member | None,
        hyperparameters: VotingHyperparameters,
        *,
        combine: CombinationRule,
        weights: list[float] | None,
        chunk_size: int,
    ) -> None:
        self._context = context
        self._member_configs = member_configs
        self._meta_config = meta_config
        self._hyperparameters = hyperparameters
        self._combine = combine
        self._weights = weights
        self._chunk_size = chunk_size
        self._n_members = len(member_configs)
        self._learners: list[ChunkLearner] = []  # the members, followed by any meta-learner
        self._loop: Any = None

    @override
    def get_hyperparameters(self) -> State:
        state: State = msgspec.to_builtins(self._hyperparameters)
        return state

    @override
    def restore_hyperparameters(self, state: State) -> None:
        self._hyperparameters = msgspec.convert(state, VotingHyperparameters)

    def _create_learners(self) -> list[ChunkLearner]:
        schema, seed = self._context.schema, self._context.seed
        create_learner = partial(
            create_single_learner,
            chunk_size=self._chunk_size,
            hyperparameters=self._hyperparameters.single_learner,
        )
        learners = [
            create_learner(member_config, schema, seed=mix_seed(seed, index))
            for index, member_config in enumerate(self._member_configs)
        ]
        if self._meta_config is not None:
            meta_schema = create_numbered_schema(schema)
            learners.append(create_learner(self._meta_config, meta_schema, seed=seed))
        return learners

    @override
    def allocate_arrays(self, shape: Shape) -> None:
        vote = self._hyperparameters.vote.build_settings(self._combine)
        loop = kernel.allocate_voting(
            self._n_members, shape.n_classes, vote, self._hyperparameters.error_decay, self._weights
        )
        if self._loop is None:
            self._learners = self._create_learners()
            record_initial_members(self._context.event_log, self._n_members)
        else:
            copy_overlap(self._loop, loop)
        self._loop, self._feature_capacity = loop, shape.n_features
        meta_shape = shape._replace(n_features=self._n_members * shape.n_classes, n_categories=0)
        for index, learner in enumerate(self._learners):
            learner.allocate_arrays(shape if index < self._n_members else meta_shape)

    @override
    def create_runner(self, prototype_block: Block) -> BlockRunner:
        runners = [learner.create_runner(prototype_block) for learner in self._learners]
        run_voting = compile_entry_point(
            kernel.run_voting, self._loop, np.empty((1, 1, 1)), prototype_block
        )

        def bind_calls(rows: Block) -> list[BoundCall]:
            votes = np.zeros((len(runners), *rows.probabilities.shape))
            calls: list[BoundCall] = [
                partial(runners[index], rows._replace(probabilities=votes[index]))
                for index in range(self._n_members)
            ]
            if self._meta_config is not None:
                calls += _bind_meta_calls(runners[-1], rows, votes)
            return [*calls, partial(run_voting, self._loop, votes, rows)]

        cached_block, cached_calls = None, []

        def run_block(block: Block) -> None:
            nonlocal cached_block, cached_calls
            if len(block.y) > 1:
                max_rows = MAX_VOTE_ENTRIES // count_classes(block)
                for start in range(0, len(block.y), max_rows):
                    for call in bind_calls(slice_block(block, start, start + max_rows)):
                        call()
                return
            # The row methods reuse one block, so its calls are bound only once.
            if block is not cached_block:
                cached_block, cached_calls = block, bind_calls(block)
            for call in cached_calls:
                call()

        return run_block

    @override
    def get_state(self) -> State:
        return {
            "loop": get_array_state(self._loop),
            "members": {
                str(index): learner.get_state() for index, learner in enumerate(self._learners)
            },
        }

    @override
    def restore_state(self, state: State) -> None:
        restore_array_state(state["loop"], self._loop)
        for index, learner in enumerate(self._learners):
            learner.restore_state(state["members"][str(index)])

    def count_members(self) -> int:
        return self._n_members

    def get_member_statistics(self) -> MemberStatistics:
        loop, n_members = self._loop, self._n_members
        n_classes = len(self._context.schema.classes)
        weights = [kernel.compute_vote_weight(loop, index, n_classes) for index in range(n_members)]
        return MemberStatistics(
            learned_row_count=int(loop.step[0]),
            created_at_rows=np.zeros(n_members, np.int64),
            errors=loop.error_weights[:n_members] / (loop.total_weight[0] or 1.0),
            weights=np.array(weights),
            idle_rows=np.zeros(n_members, np.int64),
            predicted_classes=loop.predicted_classes,
        )

    def compute_importances(self) -> Float64Array:
        by_member = np.zeros((self._n_members, self._feature_capacity))
        for index, learner in enumerate(self._learners[: self._n_members]):
            by_slot = learner.member_config.compute_importances(learner.pool, self._context.schema)
            if by_slot is not None:
                by_member[index] = by_slot[0]
        return by_member


def _bind_meta_calls(run_meta: BlockRunner, rows: Block, votes: Float64Array) -> list[BoundCall]:
    """Return the calls that run the meta-learner on `votes[:-1]` and write `votes[-1]`."""
    # Columns are ordered by class and then by member, so that a new class only appends columns.
    member_votes = votes[:-1].transpose(1, 2, 0)
    X = np.empty((len(rows.y), member_votes.shape[1] * member_votes.shape[2]))
    is_categorical = np.zeros(X.shape[1], np.bool_)
    return [
        partial(np.copyto, X.reshape(member_votes.shape), member_votes),
        partial(run_meta, Block(X, is_categorical, rows.y, rows.w, rows.predict, votes[-1])),
    ]
