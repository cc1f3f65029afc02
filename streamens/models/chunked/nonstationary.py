"""Learn++ for drift: one member per chunk, weighted by its recent errors."""

import copy
import math
from typing import Annotated, Any, Literal, NamedTuple, override

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.members.pool import Shape
from streamens.models.block_estimator import Layer, LearnerContext
from streamens.models.chunked.base import CHUNK_MEMBER_DEFAULTS, ArchiveSize, ChunkEnsemble, Count
from streamens.models.chunked.learner import Chunk, ChunkAlgorithm, ChunkLearner
from streamens.models.chunked.odds import compute_error_odds, compute_log_odds_weight
from streamens.models.chunked.open_chunk.layer import OpenChunkLayer
from streamens.models.chunked.resampling import apply_smote, undersample_majority
from streamens.storage.arrays import Stored

HISTORY_CHUNKS = 64


class _OddsHistory(NamedTuple):
    odds: Annotated[Float64Array, Stored("odds")]  # (members, HISTORY_CHUNKS), newest first
    n_scores: Annotated[Int64Array, Stored("n_scores")]  # (members,)
    # (members, 2): the weighted sum of odds and the sum of weights, for averaging by age
    sums: Annotated[Float64Array, Stored("sums")]


def _allocate_history(shape: Shape) -> _OddsHistory:
    return _OddsHistory(
        odds=np.zeros((shape.n_members, HISTORY_CHUNKS)),
        n_scores=np.zeros(shape.n_members, np.int64),
        sums=np.zeros((shape.n_members, 2)),
    )


class LearnPPNSE(ChunkEnsemble):
    """Members are scored on each chunk, with more weight on rows that the ensemble misclassified.

    Elwell and Polikar, "Incremental learning of concept drift in nonstationary environments", 2011.

    Parameters
    ----------
    slope, crossing
        The sigmoid that averages a member's scores, over about the last `crossing` chunks.
    averaging
        The sigmoid's argument: each score's "lag", or the member's "age" when it was scored.
    open_chunk
        Whether the nearest recent rows vote beside the members, so that a row takes effect before
        its chunk is full. With False this is the published algorithm.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> model = LearnPPNSE(seed=1)
    >>> evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy()).get() > 0.85
    True
    >>> [member.born for member in model.members()]
    [250, 500, 750, 1000, 1250]
    """

    name = "learnpp-nse"
    # Feature sampling is the only randomness here, and diverse trees improve the vote.
    _member_defaults = {**CHUNK_MEMBER_DEFAULTS, "cart": {"max_features": 0.75}}  # noqa: RUF012

    max_models: Count = 15
    archive_size: ArchiveSize = 15
    slope: Annotated[float, msgspec.Meta(gt=0, le=10)] = 0.5
    crossing: Annotated[float, msgspec.Meta(ge=0, le=50)] = 10.0
    averaging: Literal["lag", "age"] = "lag"
    open_chunk: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._lag_weights = self._apply_sigmoid(2 * self.crossing + 1 - np.arange(HISTORY_CHUNKS))
        self._cumulative_lag_weights = self._lag_weights.cumsum()

    def _apply_sigmoid(self, values: Any) -> Float64Array:
        weights: Float64Array = 1.0 / (1.0 + np.exp(-self.slope * (values - self.crossing)))
        return weights

    @override
    def _create_algorithm(self) -> ChunkAlgorithm:
        return copy.replace(super()._create_algorithm(), allocate_extra_arrays=_allocate_history)

    @override
    def _create_inner_layers(self, context: LearnerContext) -> dict[str, Layer]:
        if not self.open_chunk:
            return {}
        return {"open_chunk": OpenChunkLayer(context, self._get_max_class_weight())}

    def _get_max_class_weight(self) -> float:
        """Return the largest factor by which `_build_samples` upweights a minority class."""
        return 1.0

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        # Without members, `chunk.is_misclassified` describes the warm-up learner.
        had_members = bool(learner.count_members())
        member = learner.fit_candidate(chunk, self._build_samples(chunk))
        error = learner.compute_errors(member, chunk.normalized_weights)
        learner.activate_member(member, weight=0.0, error=error)
        errors = self._compute_member_errors(learner, chunk, upweight_misclassified=had_members)
        self._update_weights(learner, compute_error_odds(errors))

    def _build_samples(self, chunk: Chunk) -> list[Block]:
        return [chunk.rows]

    def _compute_member_errors(
        self, learner: ChunkLearner, chunk: Chunk, upweight_misclassified: bool
    ) -> Float64Array:
        """Return the errors on `chunk` from which the active members' weights are derived."""
        weights = chunk.normalized_weights
        ensemble_error = weights[chunk.is_misclassified].sum()
        if upweight_misclassified and ensemble_error > 0.0:
            weights = np.where(chunk.is_misclassified, weights, weights * ensemble_error)
        weights = weights / weights.sum()
        errors: Float64Array = learner.compute_errors(learner.active_members, weights)
        return errors

    def _update_weights(self, learner: ChunkLearner, error_odds: Float64Array) -> None:
        """Append `error_odds` to the active members' histories, and weight them by the average."""
        history, members = learner.extra_arrays, learner.loop.members
        active = learner.active_members
        activated = active[members["activated_at_row"][active] == learner.step]
        history.odds[activated] = history.n_scores[activated] = history.sums[activated] = 0
        n_previous = history.n_scores[active]
        history.n_scores[active] = n_previous + 1
        if self.averaging == "lag":
            odds = np.concatenate([error_odds[:, None], history.odds[active, :-1]], axis=1)
            history.odds[active] = odds
            total_weights = self._cumulative_lag_weights[np.minimum(n_previous, HISTORY_CHUNKS - 1)]
            mean_odds = (odds * self._lag_weights).sum(axis=1) / total_weights
        else:
            weights = self._apply_sigmoid(n_previous)
            history.sums[active] += np.column_stack([weights * error_odds, weights])
            mean_odds = history.sums[active, 0] / history.sums[active, 1]
        odds_floor = learner.hyperparameters.vote.odds_floor
        members["weight"][active] = compute_log_odds_weight(mean_odds, odds_floor)


class LearnPPCDS(LearnPPNSE):
    """Learn++.NSE for imbalanced classes: new members also learn synthetic minority rows.

    Ditzler and Polikar, "Incremental learning of concept drift from streaming imbalanced data",
    2013.

    Parameters
    ----------
    oversample
        The maximum number of synthetic rows per real row. No class exceeds the majority class.
    neighbors
        The number of nearest rows of the same class among which SMOTE interpolates.
    """

    name = "learnpp-cds"

    oversample: Annotated[float, msgspec.Meta(ge=0, le=100)] = 3.0
    neighbors: Count = 5

    @override
    def _get_max_class_weight(self) -> float:
        return 1.0 + self.oversample

    @override
    def _build_samples(self, chunk: Chunk) -> list[Block]:
        max_candidates = self._hyperparameters.max_smote_candidates
        return [apply_smote(chunk.rows, self.oversample, self.neighbors, max_candidates, chunk.rng)]


class LearnPPNIE(LearnPPNSE):
    """Learn++.NSE for imbalanced classes: a member is a bag of learners on balanced samples.

    Ditzler and Polikar, "Incremental learning of concept drift from streaming imbalanced data",
    2013.

    Parameters
    ----------
    bag_size
        The number of learners in a member.
    measure
        Members are scored by the minority classes' F1 ("fm"), or by the geometric ("gm") or
        arithmetic ("wrm") mean of the classes' recalls.
    """

    name = "learnpp-nie"

    bag_size: Annotated[int, msgspec.Meta(ge=1, le=100)] = 5
    measure: Literal["fm", "gm", "wrm"] = "fm"

    @override
    def _create_algorithm(self) -> ChunkAlgorithm:
        return copy.replace(super()._create_algorithm(), bag_size=self.bag_size)

    @override
    def _get_max_class_weight(self) -> float:
        return math.inf

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        labels = chunk.rows.y
        # A single-class chunk cannot score minority recall, so skip it unless its class is new.
        has_one_class = (labels == labels[0]).all()
        if has_one_class and learner.loop.class_mask[learner.active_members, labels[0]].any():
            return
        super()._learn_chunk(learner, chunk)

    @override
    def _build_samples(self, chunk: Chunk) -> list[Block]:
        divisor = max(self.bag_size, self._hyperparameters.min_undersampling_divisor)
        min_draws = self.chunk_size // divisor
        return [
            undersample_majority(chunk.rows, min_draws, chunk.rng) for _ in range(self.bag_size)
        ]

    @override
    def _compute_member_errors(
        self, learner: ChunkLearner, chunk: Chunk, upweight_misclassified: bool
    ) -> Float64Array:
        predicted_classes = learner.loop.predicted_classes[learner.active_members]
        labels, counts = np.unique(chunk.rows.y, return_counts=True)
        recalls, f1_scores = np.empty((2, len(labels), len(predicted_classes)))
        for index, label in enumerate(labels):
            is_positive = chunk.rows.y == label
            predicted_weights = (predicted_classes == label) * chunk.normalized_weights
            true_positives = predicted_weights[:, is_positive].sum(axis=1)
            positives = chunk.normalized_weights[is_positive].sum()
            recalls[index] = true_positives / positives
            f1_scores[index] = 2 * true_positives / (positives + predicted_weights.sum(axis=1))
        if self.measure == "fm" and len(labels) > 1:
            scores = np.delete(f1_scores, counts.argmax(), axis=0).mean(axis=0)
        elif self.measure == "gm":
            scores = (recalls ** (1 / len(labels))).prod(axis=0)
        else:
            scores = recalls.mean(axis=0)
        errors: Float64Array = np.maximum(1.0 - scores, 0.0)
        return errors
