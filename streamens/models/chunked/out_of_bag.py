"""Bagging variants for stable classifiers, which use each member's out-of-bag rows."""

import math
from typing import Any, Literal, override

import numpy as np

from streamens.data.block import take_rows
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.members import Member
from streamens.members.combining import CombinationRule
from streamens.members.registry import resolve_members
from streamens.members.two_stage.config import TwoStageMember
from streamens.models.chunked.learner import Chunk, ChunkLearner
from streamens.models.chunked.resampled import BaggingMixin, ResampledEnsemble
from streamens.models.chunked.resampling import reweight_rows
from streamens.parameters import UnitFraction


class SelectiveBagging(BaggingMixin, ResampledEnsemble):
    """Bagging that keeps the members with a low out-of-bag error, and takes their median vote.

    Croux, Joossens and Lemmens, "Trimmed bagging", 2007.

    Parameters
    ----------
    sample
        The number of draws as a fraction of the rows. With None, each member draws its own
        fraction, down to a tenth of the bagging default.
    select
        Which of a chunk's new members are kept: the best ("trim"), the middle ranks ("band"), or
        those no worse than one learner fitted to all rows ("nice"). At least 3 are kept.
    keep
        The fraction of members that "trim" and "band" keep.
    """

    name = "selective-bagging"

    member: Any = "lda"
    combine: CombinationRule = "median"
    select: Literal["trim", "band", "nice"] = "trim"
    keep: UnitFraction = 0.4

    @override
    def _get_max_members(self) -> int:
        return self.max_models or self._count_selected(self.n_models)

    @override
    def _get_default_sample(self, learner: ChunkLearner, chunk: Chunk) -> float:
        # Small samples can exclude outliers, and large ones have less variance. Drawing a
        # log-uniform size lets the selection step pick between them.
        factor = math.pow(learner.hyperparameters.min_sample_factor, chunk.rng.random())
        return super()._get_default_sample(learner, chunk) * factor

    def _count_selected(self, n_candidates: int) -> int:
        if self.select == "nice":
            return n_candidates
        min_selected = self._hyperparameters.min_selected_members
        return min(max(math.ceil(self.keep * n_candidates), min_selected), n_candidates)

    @override
    def _add_members(self, learner: ChunkLearner, chunk: Chunk, count: int) -> None:
        super()._add_members(learner, chunk, count)
        new_members = learner.active_members[-count:]
        errors = learner.loop.members["error"][new_members]
        ranking: Int64Array = new_members[np.argsort(errors, kind="stable")]
        n_selected = self._count_selected(count)
        if self.select == "nice":
            max_error = _cross_validate_single_learner(learner, chunk)
            min_selected = learner.hyperparameters.min_selected_members
            n_selected = max(int((errors <= max_error).sum()), min_selected)
        first = (count - n_selected) // 2 if self.select == "band" else 0
        rejected = np.delete(ranking, slice(first, first + n_selected))
        self._pruner.prune_unless_protected(rejected[::-1], "error")


def _cross_validate_single_learner(learner: ChunkLearner, chunk: Chunk) -> float:
    """Return the cross-validated error of one learner on `chunk`."""
    n_folds = min(learner.hyperparameters.n_folds, learner.chunk_size)
    folds, error = chunk.rng.permutation(learner.chunk_size) % n_folds, 0.0
    for fold in range(n_folds if n_folds > 1 else 0):
        training_rows = reweight_rows(chunk.rows, chunk.rows.w * (folds != fold))
        member = learner.fit_candidate(chunk, [training_rows])
        error += learner.compute_errors(member, chunk.normalized_weights * (folds == fold))
    return error


class DoubleBagging(BaggingMixin, ResampledEnsemble):
    """Bagged trees, each with extra features from a classifier fitted to its out-of-bag rows.

    Hothorn and Lausen, "Double-bagging: combining classifiers by bootstrap aggregation", 2003.

    Parameters
    ----------
    helper
        The first-stage classifier, specified like `member`. With a list, this is bundling.
    """

    name = "double-bagging"

    helper: Any = "lda"

    @override
    def _resolve_pool_member(self) -> Member:
        member_config = super()._resolve_pool_member()
        self._first_stage_configs = resolve_members(self.helper, {}, "helper")
        for first_stage in reversed(self._first_stage_configs):
            member_config = TwoStageMember(helper=first_stage, main=member_config)
            self._two_stage_config = member_config
        return member_config

    @override
    def _add_member(self, learner: ChunkLearner, chunk: Chunk, weights: Float64Array) -> None:
        out_of_bag = take_rows(chunk.rows, chunk.rng.permutation(np.flatnonzero(weights == 0)))
        member, random_seed = learner.find_free_slot(), int(chunk.rng.integers(2**63))
        n_features = len(out_of_bag.categorical)
        self._two_stage_config.fit_helpers(
            learner.pool, member, out_of_bag, n_features, random_seed
        )
        super()._add_member(learner, chunk, weights)

    @override
    def get_member_configs(self) -> dict[str, Any]:
        return super().get_member_configs() | {"helper": self._first_stage_configs}
