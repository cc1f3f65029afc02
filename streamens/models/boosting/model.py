"""The `gradient-boosting` model."""

from typing import Annotated, cast, override

import msgspec
import numpy as np

from streamens.jit.arrays import Float64Array
from streamens.models.base import Model
from streamens.models.binning.window import WindowHyperparameters
from streamens.models.block_estimator import LearnerContext
from streamens.models.boosting.expert import (
    BoostingExpert,
    BoostingHyperparameters,
    TreeCount,
    TreeDepth,
)
from streamens.models.calibration.gate import GateCombiner, GateHyperparameters
from streamens.models.expert_stack import ExpertStack, RowInterval, StackHyperparameters
from streamens.models.inspection import MemberStatistics
from streamens.parameters import UnitFraction

_BOOSTING_INPUT = 1


class GradientBoosting(Model):
    """Boosted histogram trees over a window of rows. Each new tree replaces the oldest one.

    Parameters
    ----------
    n_models
        The number of trees.
    max_depth
        The depth of each tree.
    learning_rate
        The factor on each tree's scores.
    l2_penalty
        The L2 penalty on each leaf's score.
    window
        The number of recent rows that trees are fitted to, at least 256. Wide rows and many
        classes shorten it.
    update_every
        The number of learned rows between two trees. It is shorter early in the stream.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> model = GradientBoosting(seed=1)
    >>> evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy()).get() > 0.85
    True
    """

    name = "gradient-boosting"

    n_models: TreeCount = 128
    max_depth: TreeDepth = 5
    learning_rate: UnitFraction = 0.1
    l2_penalty: Annotated[float, msgspec.Meta(ge=1e-3, le=1e6)] = 5.0
    window: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 1 << 17
    update_every: RowInterval = 256

    @override
    def _create_learner(self, context: LearnerContext) -> BoostingLearner:
        window_scale = max(self.window >> 17, 1)
        hyperparameters = StackHyperparameters(
            window=WindowHyperparameters(
                max_rows=self.window,
                max_bytes=window_scale * 20 << 20,
                max_class_cells=window_scale << 20,
            ),
            gate=GateHyperparameters((GateCombiner((1.0, 1.0), 1e-8, min_weights=(0.0, 0.1)),)),
            boosting=BoostingHyperparameters(
                n_trees=self.n_models,
                depth=self.max_depth,
                learning_rate=self.learning_rate,
                l2_penalty=self.l2_penalty,
                sample_rows=8192,
                cells_per_row=1e9,
            ),
            interval_divisor=100,
            min_interval=16,
            max_interval=self.update_every,
            records_trees=True,
        )
        return BoostingLearner(context, self.name, hyperparameters)


class BoostingLearner(ExpertStack):
    """An expert stack whose members are the boosted trees."""

    def _get_boosting(self) -> BoostingExpert:
        return cast(BoostingExpert, self.experts[_BOOSTING_INPUT])

    def count_members(self) -> int:
        return self._get_boosting().n_trees if self.experts else 0

    def get_member_statistics(self) -> MemberStatistics:
        """Trees do not vote on their own, so each reports the ensemble's recent error."""
        n_trees = self.count_members()
        return MemberStatistics(
            learned_row_count=self.window.step,
            created_at_rows=self._get_boosting().arrays.created_at_steps[:n_trees],
            errors=np.full(n_trees, self.gate.arrays.input_errors[_BOOSTING_INPUT]),
            weights=np.ones(n_trees),
            idle_rows=np.zeros(n_trees, np.int64),
            predicted_classes=np.zeros((n_trees, 0), np.int16),
        )

    def compute_importances(self) -> Float64Array:
        importances = self.compute_expert_importances(len(self._context.schema.names))
        return importances.repeat(self.count_members(), axis=0)
