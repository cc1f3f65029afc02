"""AdaBoost on chunks."""

import math
from typing import Any, Literal, override

import numpy as np

from streamens.jit.arrays import BoolArray, Float64Array
from streamens.members.combining import CombinationRule
from streamens.models import pruning
from streamens.models.chunked.base import CHUNK_MEMBER_DEFAULTS
from streamens.models.chunked.learner import Chunk, ChunkLearner
from streamens.models.chunked.resampled import ResampledEnsemble, is_first_chunk
from streamens.models.chunked.resampling import draw_bootstrap, reweight_rows
from streamens.parameters import UnitFraction


class AdaBoost(ResampledEnsemble):
    """Boosting in which each member upweights the rows that earlier ones misclassified.

    Each later chunk prunes a few members, reweights the others in order, and continues boosting.

    Freund and Schapire, "A decision-theoretic generalization of on-line learning", 1997.
    Zhu, Zou, Rosset and Hastie, "Multi-class AdaBoost", 2009.

    Parameters
    ----------
    algorithm
        "samme" accepts any member that is better than chance; "m1" requires an error below 0.5.
    learning_rate
        The factor on each member's weight.
    """

    name = "adaboost"
    _member_defaults = {**CHUNK_MEMBER_DEFAULTS, "stump": {"smoothing": 0.0}}  # noqa: RUF012
    _weights_by_accuracy = False

    member: Any = "stump"
    combine: CombinationRule = "weighted-majority"
    prune: Any = "weight"
    algorithm: Literal["samme", "m1"] = "samme"
    learning_rate: UnitFraction = 1.0

    @override
    def _add_members(self, learner: ChunkLearner, chunk: Chunk, count: int) -> None:
        # Prune first, because each member's weight depends on the members before it.
        if self.prune != "none":
            n_retained = max(self._get_max_members() - count, 0)
            self._pruner.prune_to_count(n_retained, pruning.get_prune_reason(self.prune))
        n_other_classes = 1
        if self.algorithm == "samme":
            n_other_classes = max(len(np.unique(chunk.rows.y)) - 1, 1)
        distribution, active = chunk.normalized_weights.copy(), learner.active_members
        weights = learner.loop.members["weight"]
        for member, is_wrong in zip(active, learner.find_misclassified(active), strict=True):
            weights[member] = self._apply_boosting_step(distribution, is_wrong, n_other_classes)

        # Later chunks use bootstrap samples, so that new members do not overfit one chunk.
        uses_exact_weights = is_first_chunk(learner)
        for _ in range(count):
            if uses_exact_weights:
                copies = distribution * self.chunk_size
            else:
                copies = draw_bootstrap(distribution, chunk.rng)
            member = learner.fit_candidate(chunk, [reweight_rows(chunk.rows, copies)])
            is_wrong = learner.find_misclassified(member)
            weight = self._apply_boosting_step(distribution, is_wrong, n_other_classes)
            if weight > 0.0 or not learner.count_members():
                error = learner.compute_errors(member, chunk.normalized_weights)
                learner.activate_member(member, weight, error)
            if not is_wrong.any() or (uses_exact_weights and weight == 0.0):
                break

    def _apply_boosting_step(
        self, distribution: Float64Array, is_wrong: BoolArray, n_other_classes: int
    ) -> float:
        """Return a member's weight, and upweight its errors in `distribution` in place."""
        error = float(distribution[is_wrong].sum())
        if error >= n_other_classes / (n_other_classes + 1) - 1e-12:
            return 0.0
        error_odds = max(error / (1.0 - error), self._hyperparameters.vote.odds_floor)
        weight = self.learning_rate * math.log(n_other_classes / error_odds)
        distribution[is_wrong] *= math.exp(weight)
        distribution /= distribution.sum()
        return weight
