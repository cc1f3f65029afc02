"""The learner of the online ensembles."""

import dataclasses
from typing import override

import msgspec
import numpy as np

from streamens.data.block import Block, slice_block
from streamens.jit.arrays import Float64Array
from streamens.members import Member
from streamens.members.combining import CombinationRule
from streamens.members.pool import Shape
from streamens.models import adwin, pruning
from streamens.models.block_estimator import BlockRunner, LearnerContext
from streamens.models.event_log import record_initial_members
from streamens.models.inspection import MemberStatistics, compute_recent_statistics
from streamens.models.online import kernel
from streamens.models.online.hyperparameters import OnlineHyperparameters
from streamens.models.online.parallel import ParallelRunner, count_threads
from streamens.models.pooled import PooledLearner
from streamens.storage.state import State


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineAlgorithm:
    """The part of `kernel.OnlineSettings` that the model's class and parameters determine."""

    resample_rate: float
    subspace: float
    voting: int
    combine: CombinationRule
    drift_delta: float
    replaces_drifted_member: bool


class OnlineLearner(PooledLearner):
    """A fixed number of members. After drift, `policy` selects which are replaced."""

    def __init__(
        self,
        context: LearnerContext,
        member_config: Member,
        algorithm: OnlineAlgorithm,
        hyperparameters: OnlineHyperparameters,
        *,
        n_members: int,
        n_jobs: int,
        policy: pruning.PruningPolicy,
    ) -> None:
        super().__init__(context, member_config, kernel.run_online)
        self._algorithm = algorithm
        self._hyperparameters = hyperparameters
        self._n_members = n_members
        self._n_jobs = n_jobs
        self._policy = policy

    @override
    def get_hyperparameters(self) -> State:
        state: State = msgspec.to_builtins(self._hyperparameters)
        return state

    @override
    def restore_hyperparameters(self, state: State) -> None:
        self._hyperparameters = msgspec.convert(state, OnlineHyperparameters)

    def _build_settings(self) -> kernel.OnlineSettings:
        algorithm, hyperparameters = self._algorithm, self._hyperparameters
        return kernel.OnlineSettings(
            resample_rate=algorithm.resample_rate,
            subspace=algorithm.subspace,
            voting=algorithm.voting,
            vote=hyperparameters.vote.build_settings(algorithm.combine),
            drift_delta=algorithm.drift_delta,
            replaces_drifted_member=algorithm.replaces_drifted_member,
            accuracy_decay=hyperparameters.accuracy_decay,
            boosting_decay=hyperparameters.boosting_decay,
            accuracy_exponent=hyperparameters.accuracy_exponent,
            max_replay_rows=hyperparameters.max_replay_rows,
            seed=self.context.seed,
        )

    @override
    def allocate_arrays(self, shape: Shape) -> None:
        event_log = self.context.event_log
        if self.loop is None:
            record_initial_members(event_log, self._n_members)
        self._shape = shape._replace(n_members=self._n_members)
        loop = kernel.allocate_online(self._shape, self._build_settings(), event_log)
        self._replace_arrays(loop, self._shape, is_pool_incremental=True)

    @override
    def create_runner(self, prototype_block: Block) -> BlockRunner:
        run_serially = super().create_runner(prototype_block)
        n_threads = count_threads(self._n_jobs, self._n_members)
        is_sequential = self._algorithm.voting == kernel.VOTE_BY_BOOSTING
        if n_threads == 1 or is_sequential or self.member_config.shared_scratch is None:
            return run_serially
        pools = [
            self.member_config.copy_for_thread(self.pool, self._shape, self.context.schema)
            for _ in range(n_threads)
        ]
        parallel_runner = ParallelRunner(pools, self.loop, prototype_block)

        def replace_members(block: Block) -> None:
            self._handle_pause(block)
            # On an empty block, the kernel only applies the pending replacements.
            run_serially(slice_block(block, 0, 0))

        def run_block(block: Block) -> None:
            if parallel_runner.should_use_threads(block):
                parallel_runner.run_block(block, replace_members)
            else:
                run_serially(block)

        return run_block

    @override
    def _handle_pause(self, block: Block) -> None:
        """Mark one member for replacement per member that has detected drift."""
        members = self.loop.members
        n_drifts = int(members["drift_detected"].sum())
        members["drift_detected"] = 0
        # ADWIN's error rate excludes the rows from before the drift.
        errors = np.array([adwin.get_error_rate(detector) for detector in self.loop.detectors])
        statistics = self.get_member_statistics()._replace(errors=errors)
        for member in pruning.select_members_to_prune(self._policy, statistics, n_drifts):
            members["pending_replacement"][member] = 1

    def count_members(self) -> int:
        return self._n_members

    def get_member_statistics(self) -> MemberStatistics:
        settings = self.loop.settings
        weights = [kernel.compute_vote_weight(record, settings) for record in self.loop.members]
        return compute_recent_statistics(self.loop, np.array(weights))

    def compute_importances(self) -> Float64Array | None:
        return self.member_config.compute_importances(self.pool, self.context.schema)
