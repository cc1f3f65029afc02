"""A pool of naive Bayes classifiers, over Gaussian and categorical features."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    StructuredArray,
    create_record_dtype,
)
from streamens.jit.compilation import jit_inline
from streamens.members.combining import apply_softmax
from streamens.members.pool import SEGMENT_ROWS, Shape, compute_category_capacity
from streamens.members.scaling import MIN_VALUE_COUNT, SCALE_DTYPE, clip_value, update_scale
from streamens.storage.arrays import Stored, create_stored_dtype

GAUSSIAN_DTYPE = create_stored_dtype(
    row_count=("row_count", "f8"),
    weight=("weight", "f8"),
    running_mean=("running_mean", "f8"),
    squared_deviations=("squared_deviations", "f8"),  # weighted sum
    # Cached, because a row updates one class but is scored against all of them.
    half_precision=("half_precision", "f8"),  # 0.5 / variance, or 0 before the first value
    log_std=("log_std", "f8"),
)
# A numeric feature's clipped value in one row, and its mean and variance over all classes.
_CONTEXT_DTYPE = create_record_dtype(("value", "f8"), ("running_mean", "f8"), ("variance", "f8"))


class BayesSettings(NamedTuple):
    variance_floor: float


class _Scratch(NamedTuple):
    contexts: StructuredArray  # (rows, features)
    scores: Float64Array  # (classes,)


class BayesPool(NamedTuple):
    """Naive Bayes members. See `Pool` for the methods."""

    feature_mask: Annotated[BoolArray, Stored("feature_mask")]  # (members, features)
    scales: Annotated[StructuredArray, Stored("scales")]  # SCALE_DTYPE (features,)
    learned_row_counts: Annotated[Float64Array, Stored("learned_row_counts")]  # (members,)
    class_weights: Annotated[Float64Array, Stored("class_weights")]  # (members, classes)
    # GAUSSIAN_DTYPE (members, features, classes)
    gaussians: Annotated[StructuredArray, Stored("gaussians")]
    # (members, categories, classes)
    category_weights: Annotated[Float32Array, Stored("category_weights")]
    settings: BayesSettings
    scratch: _Scratch

    def prepare_segment(self, segment: Block, step: int) -> None:
        for row in range(len(segment.y)):
            for feature in range(len(segment.categorical)):
                if segment.categorical[feature]:
                    continue
                value, scale = segment.X[row, feature], self.scales[feature]
                context = self.scratch.contexts[row, feature]
                is_usable = value == value and scale.count >= MIN_VALUE_COUNT
                context.value = clip_value(scale, value) if is_usable else math.nan
                context.running_mean, context.variance = scale.running_mean, scale.variance
                if segment.y[row] != NO_LABEL:
                    update_scale(scale, value)

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        if self.learned_row_counts[member] == 0.0:
            return False
        scores = self.scratch.scores[: count_classes(segment)]
        for label in range(len(scores)):
            weight = self.class_weights[member, label]
            scores[label] = math.log(weight) if weight > 0.0 else -math.inf
        for feature in range(len(segment.categorical)):
            if not self.feature_mask[member, feature]:
                continue
            if not segment.categorical[feature]:
                _score_numeric_feature(self, member, row, feature, scores)
            elif segment.X[row, feature] < self.category_weights.shape[1]:
                score_category(self, member, int(segment.X[row, feature]), scores)
        apply_softmax(scores, len(scores), out)
        return True

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        if weight == 0.0:
            return
        label = segment.y[row]
        self.learned_row_counts[member] += 1.0
        self.class_weights[member, label] += weight
        for feature in range(len(segment.categorical)):
            if not self.feature_mask[member, feature]:
                continue
            if not segment.categorical[feature]:
                _learn_numeric_feature(self, member, row, feature, label, weight)
            elif segment.X[row, feature] < self.category_weights.shape[1]:
                self.category_weights[member, int(segment.X[row, feature]), label] += weight

    def reset_member(
        self, member: int, segment: Block, n_recent: int, step: int, random_seed: int
    ) -> None:
        self.learned_row_counts[member] = 0.0
        self.class_weights[member] = 0.0
        self.category_weights[member] = 0.0
        for feature in range(self.gaussians.shape[1]):
            for gaussian in self.gaussians[member, feature]:
                gaussian.row_count = gaussian.weight = gaussian.running_mean = 0.0
                gaussian.squared_deviations = gaussian.half_precision = 0.0


def allocate_bayes_pool(
    shape: Shape, settings: BayesSettings, max_category_bytes: int
) -> BayesPool:
    n_categories = compute_category_capacity(shape, max_category_bytes)
    return BayesPool(
        feature_mask=np.zeros((shape.n_members, shape.n_features), np.bool_),
        scales=np.zeros(shape.n_features, SCALE_DTYPE),
        learned_row_counts=np.zeros(shape.n_members),
        class_weights=np.zeros((shape.n_members, shape.n_classes)),
        gaussians=np.zeros((shape.n_members, shape.n_features, shape.n_classes), GAUSSIAN_DTYPE),
        category_weights=np.zeros((shape.n_members, n_categories, shape.n_classes), np.float32),
        settings=settings,
        scratch=_Scratch(
            contexts=np.empty((SEGMENT_ROWS, shape.n_features), _CONTEXT_DTYPE),
            scores=np.empty(shape.n_classes),
        ),
    )


@jit_inline
def _score_numeric_feature(
    pool: BayesPool, member: int, row: int, feature: int, scores: Float64Array
) -> None:
    """Add the feature's Gaussian log-likelihood to `scores`, float64 (classes,)."""
    context = pool.scratch.contexts[row, feature]
    if context.value != context.value or context.variance == 0.0:
        return
    for label in range(len(scores)):
        gaussian = pool.gaussians[member, feature, label]
        if gaussian.half_precision > 0.0:
            deviation = context.value - gaussian.running_mean
            scores[label] -= deviation * deviation * gaussian.half_precision + gaussian.log_std
        else:  # This class has no values of the feature, so use the moments over all classes.
            deviation = context.value - context.running_mean
            scores[label] -= 0.5 * (
                deviation * deviation / context.variance + math.log(context.variance)
            )
        # If every score overflowed to -inf, the softmax would return NaN.
        scores[label] = max(scores[label], -1e300)


@jit_inline
def score_category(pool: Any, member: int, code: int, scores: Float64Array) -> None:
    """Add the log-likelihood ratio of category `code` to `scores`, float64 (classes,).

    The smoothing is equivalent to one row. `pool` is a `BayesPool` or an `LdaPool`.
    """
    for label in range(len(scores)):
        class_weight = pool.class_weights[member, label]
        category_weight = pool.category_weights[member, code, label]
        if category_weight > 0.0:
            scores[label] += math.log1p(
                category_weight / class_weight * pool.learned_row_counts[member]
            )


@jit_inline
def _learn_numeric_feature(
    pool: BayesPool, member: int, row: int, feature: int, label: int, weight: float
) -> None:
    """Update the Gaussian of `feature` and class `label` by Welford's weighted algorithm."""
    context = pool.scratch.contexts[row, feature]
    if context.value != context.value:
        return
    gaussian = pool.gaussians[member, feature, label]
    gaussian.row_count += 1.0
    gaussian.weight += weight
    deviation = context.value - gaussian.running_mean
    gaussian.running_mean += deviation * (weight / gaussian.weight)
    gaussian.squared_deviations += weight * deviation * (context.value - gaussian.running_mean)
    if context.variance > 0.0:
        smoothing = pool.settings.variance_floor + 1.0 / (gaussian.row_count + 1.0)
        variance = (
            max(gaussian.squared_deviations, 0.0) / gaussian.weight + smoothing * context.variance
        )
        gaussian.half_precision = 0.5 / variance
        gaussian.log_std = 0.5 * math.log(variance)
