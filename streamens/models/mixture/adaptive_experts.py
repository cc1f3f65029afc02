"""The mixture's incremental members: forests, regressions, Bayes and neighbors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streamens.data.block import Block
from streamens.jit.arrays import Float32Array, Float64Array, StructuredArray, copy_overlap
from streamens.jit.compilation import bind_arrays, compile_entry_point
from streamens.members import Member
from streamens.members.pool import Shape
from streamens.models.block_estimator import LearnerContext
from streamens.models.combiner import CombinerHyperparameters, allocate_combiner
from streamens.models.inspection import MemberStatistics, compute_recent_statistics
from streamens.models.mixture import kernel
from streamens.models.mixture.hyperparameters import MixtureHyperparameters
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

_UNUSED_COMBINER = CombinerHyperparameters((), 0.0, 0.0, 0.0)


class _PoolConfig(NamedTuple):
    stored_name: str
    member_config: Member
    n_members: int


class AdaptiveExperts:
    """The pools, the kernel state, and a combiner for use without a stack."""

    def __init__(
        self,
        context: LearnerContext,
        n_trees: int,
        window: int,
        hyperparameters: MixtureHyperparameters,
    ) -> None:
        self._context = context
        self.pools: Any = None
        self.loop: Any = None
        self.combiner: Any = None
        self._hyperparameters = hyperparameters
        # In the order of `MixturePools`.
        self._pool_configs = (
            _PoolConfig("tree", hyperparameters.forests[0].tree, n_trees),
            _PoolConfig("linear", hyperparameters.regression, hyperparameters.n_regressions),
            _PoolConfig("bayes", hyperparameters.bayes, 1),
            _PoolConfig("neighbors", hyperparameters.neighbors.clone({"window": window}), 1),
        )
        self._horizons = np.minimum([*hyperparameters.short_horizons, window], window)
        self._member_settings = _build_member_settings(
            hyperparameters, n_trees, n_neighbor_votes=hyperparameters.count_neighbor_votes()
        )

    def allocate_arrays(self, shape: Shape) -> None:
        context, hyperparameters = self._context, self._hyperparameters
        settings = kernel.MixtureSettings(
            seed=context.seed,
            members=self._member_settings,
            forests=tuple(forest.tree.build_settings(shape) for forest in hyperparameters.forests),
            horizons=self._horizons,
            resample_rate=hyperparameters.resample_rate,
            max_replay_rows=hyperparameters.max_replay_rows,
            has_nearest_vote=hyperparameters.has_nearest_vote,
            evidence_scale=hyperparameters.evidence_scale,
        )
        loop = kernel.allocate_mixture(shape, settings, context.event_log)
        combiner = allocate_combiner(shape.n_classes, hyperparameters.combiner or _UNUSED_COMBINER)
        pools: list[Any] = [
            member_config.allocate_pool(
                shape._replace(n_members=n_members), context.schema, context.seed
            )
            for _, member_config, n_members in self._pool_configs
        ]
        if self.pools is not None:
            copy_overlap(self.loop, loop)
            copy_overlap(self.combiner, combiner)
            for config, source, target in zip(self._pool_configs, self.pools, pools, strict=True):
                config.member_config.copy_state(source, target, int(loop.step[0]))
        for pool in pools:
            pool.feature_mask[:] = True
        self.pools, self.loop, self.combiner = kernel.MixturePools(*pools), loop, combiner

    def create_runner(self, prototype_block: Block) -> Callable[[Block, Float32Array], object]:
        arrays, evidence = (self.pools, self.loop, self.combiner), np.zeros((0, 0, 0), np.float32)
        run_mixture = compile_entry_point(kernel.run_mixture, *arrays, prototype_block, evidence)
        return bind_arrays(run_mixture, *arrays)

    def skip_to_step(self, step: int) -> None:
        """Resume after a suspension. The trees' window lacks the rows that were skipped."""
        self.loop.step[0] = self.pools.trees.window_start_step[0] = step

    def get_state(self) -> State:
        return {"loop": get_array_state(self.loop), "combiner": get_array_state(self.combiner)} | {
            config.stored_name: config.member_config.get_pool_state(pool)
            for config, pool in zip(self._pool_configs, self.pools, strict=True)
        }

    def restore_state(self, state: State) -> None:
        restore_array_state(state["loop"], self.loop)
        restore_array_state(state["combiner"], self.combiner)
        for config, pool in zip(self._pool_configs, self.pools, strict=True):
            config.member_config.restore_pool_state(state[config.stored_name], pool)

    def count_members(self) -> int:
        return len(self._member_settings)

    def get_member_statistics(self, expert_weights: Float64Array) -> MemberStatistics:
        members = self._member_settings
        weights = expert_weights[members["expert"]] * members["vote_fraction"]
        return compute_recent_statistics(self.loop, weights)

    def compute_importances(self) -> Float64Array:
        by_pool = []
        for config, pool in zip(self._pool_configs, self.pools, strict=True):
            importances = config.member_config.compute_importances(pool, self._context.schema)
            by_pool.append(
                np.zeros(pool.feature_mask.shape) if importances is None else importances
            )
        # All neighbor votes come from the one member of the last pool.
        by_pool[-1] = by_pool[-1].repeat(self._hyperparameters.count_neighbor_votes(), axis=0)
        return np.concatenate(by_pool)


def _build_member_settings(
    hyperparameters: MixtureHyperparameters, n_trees: int, n_neighbor_votes: int
) -> StructuredArray:
    """Return one `MEMBER_SETTINGS` record per member. Trees join the forests round-robin."""
    forests = hyperparameters.forests
    forest_indices = [tree % len(forests) for tree in range(n_trees)]
    records = [
        (index, 1 / forest_indices.count(index), forests[index].drift_delta, True)
        for index in forest_indices
    ]
    drift_deltas = (
        [0.0] * hyperparameters.n_regressions
        + [hyperparameters.bayes_drift_delta]
        + [0.0] * n_neighbor_votes
    )
    records += [
        (expert, 1.0, drift_delta, False)
        for expert, drift_delta in enumerate(drift_deltas, len(forests))
    ]
    return np.array(records, kernel.MEMBER_SETTINGS)
