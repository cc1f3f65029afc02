"""A pool of linear discriminants: numeric features have a pooled covariance matrix."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes, slice_block
from streamens.jit.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    StructuredArray,
)
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.members.bayes.kernel import score_category
from streamens.members.combining import apply_softmax
from streamens.members.pool import SEGMENT_ROWS, Shape, compute_category_capacity
from streamens.members.scaling import MIN_VALUE_COUNT, SCALE_DTYPE, clip_value, update_scale
from streamens.storage.arrays import Stored, create_stored_dtype

MIN_SHRINKAGE = 1e-3
MAX_SOLVE_INTERVAL_ROWS = 128

_TOTALS_DTYPE = create_stored_dtype(
    weight=("weight", "f8"),
    squared_weight=("squared_weight", "f8"),
    next_solve_row_count=("next_solve_row_count", "f8"),
)


class LdaSettings(NamedTuple):
    shrinkage: float  # 0 means estimated from the rows


class _Scratch(NamedTuple):
    values: Float64Array  # (SEGMENT_ROWS, features): clipped numeric values, or NaN
    scores: Float64Array  # (classes,)
    deviations: Float64Array  # (features,)
    inverse_stds: Float64Array  # (features,): 1 / within-class standard deviation, or 0
    cholesky: Float64Array  # (correlated, correlated): correlations, factorized in place


class LdaPool(NamedTuple):
    """Linear discriminant members. See `Pool` for the methods."""

    feature_mask: Annotated[BoolArray, Stored("feature_mask")]  # (members, features)
    scales: Annotated[StructuredArray, Stored("scales")]  # SCALE_DTYPE (features,)
    learned_row_counts: Annotated[Float64Array, Stored("learned_row_counts")]  # (members,)
    totals: Annotated[StructuredArray, Stored("totals")]  # _TOTALS_DTYPE (members,)
    class_weights: Annotated[Float64Array, Stored("class_weights")]  # (members, classes)
    # (members, categories, classes)
    category_weights: Annotated[Float32Array, Stored("category_weights")]
    # (members, classes, features): the total weight of the rows in each of `means`
    mean_weights: Annotated[Float64Array, Stored("mean_weights")]
    means: Annotated[Float64Array, Stored("means")]  # (members, classes, features)
    # (members, features): weighted sums of squared deviations from the class means
    squared_deviations: Annotated[Float64Array, Stored("squared_deviations")]
    # (members, correlated, correlated): weighted sums of deviation products, below the diagonal
    cross_products: Annotated[Float64Array, Stored("cross_products")]
    # `_solve_coefficients` periodically recomputes the next three from the moments above.
    overall_means: Annotated[Float64Array, Stored("overall_means")]  # (members, features)
    coefficients: Annotated[Float64Array, Stored("coefficients")]  # (members, classes, features)
    intercepts: Annotated[Float64Array, Stored("intercepts")]  # (members, classes)
    settings: LdaSettings
    scratch: _Scratch

    def prepare_segment(self, segment: Block, step: int) -> None:
        for feature in range(len(segment.categorical)):
            scale, is_numeric = self.scales[feature], not segment.categorical[feature]
            for row in range(len(segment.y)):
                value = segment.X[row, feature]
                is_usable = is_numeric and value == value and scale.count >= MIN_VALUE_COUNT
                self.scratch.values[row, feature] = (
                    clip_value(scale, value) if is_usable else math.nan
                )
                if is_numeric and segment.y[row] != NO_LABEL:
                    update_scale(scale, value)

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        if self.learned_row_counts[member] == 0.0:
            return False
        scores, deviations = self.scratch.scores[: count_classes(segment)], self.scratch.deviations
        for feature in range(len(segment.categorical)):
            deviation = self.scratch.values[row, feature] - self.overall_means[member, feature]
            deviations[feature] = deviation if deviation == deviation else 0.0
        for label in range(len(scores)):
            score, coefficients = self.intercepts[member, label], self.coefficients[member, label]
            for feature in range(len(segment.categorical)):
                score += coefficients[feature] * deviations[feature]
            scores[label] = score if self.class_weights[member, label] > 0.0 else -math.inf
        for feature in range(len(segment.categorical)):
            if _has_category(self, member, segment, row, feature):
                score_category(self, member, int(segment.X[row, feature]), scores)
        apply_softmax(scores, len(scores), out)
        return True

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        if weight == 0.0:
            return
        is_new_class = self.class_weights[member, segment.y[row]] == 0.0
        _update_moments(self, member, segment, row, weight)
        if (
            is_new_class
            or self.learned_row_counts[member] >= self.totals[member].next_solve_row_count
        ):
            _solve_coefficients(self, member, len(segment.categorical), count_classes(segment))

    def reset_member(
        self, member: int, segment: Block, n_recent: int, step: int, random_seed: int
    ) -> None:
        totals = self.totals[member]
        totals.weight = totals.squared_weight = totals.next_solve_row_count = 0.0
        self.learned_row_counts[member] = 0.0
        self.class_weights[member] = 0.0
        self.category_weights[member] = 0.0
        self.mean_weights[member] = 0.0
        self.means[member] = 0.0
        self.squared_deviations[member] = 0.0
        self.cross_products[member] = 0.0


def allocate_lda_pool(
    shape: Shape, settings: LdaSettings, max_correlated: int, max_category_bytes: int
) -> LdaPool:
    n_members, n_classes, n_features = shape.n_members, shape.n_classes, shape.n_features
    n_correlated = min(n_features, max_correlated)
    n_categories = compute_category_capacity(shape, max_category_bytes)
    return LdaPool(
        feature_mask=np.zeros((n_members, n_features), np.bool_),
        scales=np.zeros(n_features, SCALE_DTYPE),
        learned_row_counts=np.zeros(n_members),
        totals=np.zeros(n_members, _TOTALS_DTYPE),
        class_weights=np.zeros((n_members, n_classes)),
        category_weights=np.zeros((n_members, n_categories, n_classes), np.float32),
        mean_weights=np.zeros((n_members, n_classes, n_features)),
        means=np.zeros((n_members, n_classes, n_features)),
        squared_deviations=np.zeros((n_members, n_features)),
        cross_products=np.zeros((n_members, n_correlated, n_correlated)),
        overall_means=np.zeros((n_members, n_features)),
        coefficients=np.zeros((n_members, n_classes, n_features)),
        intercepts=np.zeros((n_members, n_classes)),
        settings=settings,
        scratch=_Scratch(
            values=np.empty((SEGMENT_ROWS, n_features)),
            scores=np.empty(n_classes),
            deviations=np.empty(n_features),
            inverse_stds=np.empty(n_features),
            cholesky=np.empty((n_correlated, n_correlated)),
        ),
    )


def fit_lda(pool: LdaPool, member: int, rows: Block) -> None:
    """Reset `member`, accumulate the moments of `rows`, and solve for its coefficients once."""
    pool.reset_member(member, rows, 0, 0, 0)
    for start in range(0, len(rows.y), SEGMENT_ROWS):
        segment = slice_block(rows, start, start + SEGMENT_ROWS)
        pool.prepare_segment(segment, start)
        for row in range(len(segment.y)):
            _update_moments(pool, member, segment, row, segment.w[row])
    if len(rows.y):
        _solve_coefficients(pool, member, len(rows.categorical), count_classes(rows))


@jit_inline
def _has_category(pool: LdaPool, member: int, segment: Block, row: int, feature: int) -> bool:
    """Return whether `feature` is unmasked and holds a category within the pool's capacity."""
    return bool(
        segment.categorical[feature]
        and pool.feature_mask[member, feature]
        and segment.X[row, feature] < pool.category_weights.shape[1]
    )


@jit_noinline
def _update_moments(pool: LdaPool, member: int, segment: Block, row: int, weight: float) -> None:
    """Add a row to the moments by Welford's algorithm. A missing value equals its class mean."""
    label, deviations, totals = segment.y[row], pool.scratch.deviations, pool.totals[member]
    means, mean_weights = pool.means[member, label], pool.mean_weights[member, label]
    pool.learned_row_counts[member] += 1.0
    pool.class_weights[member, label] += weight
    totals.weight += weight
    totals.squared_weight += weight * weight
    for feature in range(len(segment.categorical)):
        deviation = pool.scratch.values[row, feature] - means[feature]
        deviations[feature] = 0.0
        if deviation == deviation and pool.feature_mask[member, feature]:
            weight_fraction = weight / (mean_weights[feature] + weight)
            deviations[feature] = deviation * math.sqrt(mean_weights[feature] * weight_fraction)
            means[feature] += deviation * weight_fraction
            mean_weights[feature] += weight
            pool.squared_deviations[member, feature] += deviations[feature] * deviations[feature]
        elif _has_category(pool, member, segment, row, feature):
            pool.category_weights[member, int(segment.X[row, feature]), label] += weight
    for i in range(min(len(segment.categorical), pool.cross_products.shape[1])):
        cross_products, deviation = pool.cross_products[member, i], deviations[i]
        for j in range(i if deviation != 0.0 else 0):
            cross_products[j] += deviation * deviations[j]


@jit_noinline
def _solve_coefficients(pool: LdaPool, member: int, n_features: int, n_classes: int) -> None:
    """Recompute the member's coefficients and intercepts by forward and back substitution."""
    totals, n_rows = pool.totals[member], pool.learned_row_counts[member]
    totals.next_solve_row_count = n_rows + min(n_rows / 8.0, MAX_SOLVE_INTERVAL_ROWS)
    effective_rows = totals.weight * totals.weight / totals.squared_weight
    n_correlated = min(n_features, pool.cross_products.shape[1])
    _compute_standardization(pool, member, n_features, n_classes, effective_rows)
    _factorize_correlations(pool, member, n_correlated, effective_rows)
    cholesky, inverse_stds = pool.scratch.cholesky, pool.scratch.inverse_stds

    for label in range(n_classes):
        coefficients, squared_distance = pool.coefficients[member, label], 0.0
        for feature in range(n_features):
            deviation = pool.means[member, label, feature] - pool.overall_means[member, feature]
            deviation *= inverse_stds[feature] * (pool.mean_weights[member, label, feature] > 0.0)
            if feature < n_correlated:
                for k in range(feature):
                    deviation -= cholesky[feature, k] * coefficients[k]
                deviation /= cholesky[feature, feature]
            coefficients[feature] = deviation
            squared_distance += deviation * deviation
        for feature in range(n_features - 1, -1, -1):
            if feature < n_correlated:
                coefficients[feature] /= cholesky[feature, feature]
                for k in range(feature):
                    coefficients[k] -= cholesky[feature, k] * coefficients[feature]
            coefficients[feature] *= inverse_stds[feature]
        weight = pool.class_weights[member, label]
        pool.intercepts[member, label] = (
            math.log(weight) - 0.5 * squared_distance if weight > 0.0 else 0.0
        )


@jit_inline
def _compute_standardization(
    pool: LdaPool, member: int, n_features: int, n_classes: int, effective_rows: float
) -> None:
    """Write the member's `overall_means` and `scratch.inverse_stds`.

    `scratch.deviations` receives 1 / sqrt(sum of squared deviations) for each feature, which
    `_factorize_correlations` uses to convert cross products to correlations.
    """
    for feature in range(n_features):
        total_weight = overall_mean = between_class_squares = 0.0
        for label in range(n_classes):
            weight = pool.mean_weights[member, label, feature]
            if weight > 0.0:
                deviation = pool.means[member, label, feature] - overall_mean
                weight_fraction = weight / (total_weight + weight)
                between_class_squares += deviation * deviation * total_weight * weight_fraction
                overall_mean += deviation * weight_fraction
                total_weight += weight
        # The between-class term keeps the coefficient finite when the within-class variance is 0.
        squared_deviations = pool.squared_deviations[member, feature] + between_class_squares / (
            effective_rows * effective_rows
        )
        is_usable = squared_deviations > 1e-200 * total_weight
        pool.overall_means[member, feature] = overall_mean
        pool.scratch.inverse_stds[feature] = (
            math.sqrt(total_weight / squared_deviations) if is_usable else 0.0
        )
        pool.scratch.deviations[feature] = 1.0 / math.sqrt(squared_deviations) if is_usable else 0.0


@jit_inline
def _factorize_correlations(
    pool: LdaPool, member: int, n_correlated: int, effective_rows: float
) -> None:
    """Write the Cholesky factor of the shrunk correlation matrix to `scratch.cholesky`.

    The estimated shrinkage is the correlations' sampling variance over their sum of squares
    (Schaefer and Strimmer 2005).
    """
    cholesky, inverse_norms = pool.scratch.cholesky, pool.scratch.deviations
    sampling_variance = squared_correlations = 0.0
    for i in range(n_correlated):
        for j in range(i):
            correlation = pool.cross_products[member, i, j] * inverse_norms[i] * inverse_norms[j]
            cholesky[i, j] = correlation
            if correlation != 0.0:
                sampling_variance += (1.0 - correlation * correlation) ** 2 / effective_rows
                squared_correlations += correlation * correlation
    shrinkage = pool.settings.shrinkage or (
        sampling_variance / squared_correlations
        if sampling_variance < squared_correlations
        else 1.0
    )
    retained_fraction = 1.0 - max(shrinkage, MIN_SHRINKAGE)

    for i in range(n_correlated):
        residual = 1.0
        for j in range(i):
            entry = retained_fraction * cholesky[i, j]
            for k in range(j):
                entry -= cholesky[i, k] * cholesky[j, k]
            cholesky[i, j] = entry / cholesky[j, j]
            residual -= cholesky[i, j] * cholesky[i, j]
        cholesky[i, i] = math.sqrt(max(residual, MIN_SHRINKAGE))
