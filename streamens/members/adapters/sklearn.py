"""The adapter for scikit-learn classifiers. scikit-learn is imported only when one is fitted."""

import sys
from typing import Any, NamedTuple

import numpy as np

from streamens.data.block import Block, count_classes
from streamens.data.schema import Schema
from streamens.errors import ConfigError
from streamens.jit.arrays import Float32Array, Float64Array, Int64Array
from streamens.members.adapters.base import ExternalEstimatorAdapter, ExternalEstimatorPool
from streamens.members.pool import Shape

MAX_INDICATORS = 64  # per categorical feature
MAX_INPUT = 1e30  # scikit-learn's trees convert their input to float32.


class _InputEncoder(NamedTuple):
    """Imputes missing numeric values with the mean, and one-hot encodes categories."""

    numeric_columns: Int64Array
    means: Float64Array
    indicator_columns: Int64Array
    indicator_codes: Float64Array

    def encode(self, X: Float64Array) -> Float64Array:
        numbers = X[:, self.numeric_columns]
        numbers = np.where(np.isnan(numbers), self.means, numbers).clip(-MAX_INPUT, MAX_INPUT)
        return np.hstack([numbers, X[:, self.indicator_columns] == self.indicator_codes])


def _fit_input_encoder(rows: Block, features: Int64Array) -> _InputEncoder:
    present = ~np.isnan(rows.X)
    features = features[present[:, features].any(axis=0)]
    numeric_columns = features[~rows.categorical[features]]
    columns, codes = [], []
    for column in features[rows.categorical[features]]:
        values, counts = np.unique(rows.X[present[:, column], column], return_counts=True)
        most_frequent = values[np.argsort(-counts, kind="stable")[:MAX_INDICATORS]].tolist()
        columns += [column] * len(most_frequent)
        codes += most_frequent
    means = np.nanmean(rows.X[:, numeric_columns], axis=0)
    return _InputEncoder(numeric_columns, means, np.array(columns, np.int64), np.array(codes))


class SklearnPool(ExternalEstimatorPool):
    """Each model is an (encoder fields, estimator) pair, or an array of class frequencies.

    The encoder is a plain tuple there, so that pickles contain no streamens class name.
    """

    def prepare_segment(self, segment: Block, step: int) -> None:
        self._votes: dict[int, Float64Array] = {}

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        if self.models[member] is None:
            return False
        # A call's overhead dominates its cost, so predict the whole segment at once.
        if member not in self._votes:
            self._votes[member] = _predict_segment(self.models[member], segment)
        votes = self._votes[member][row]
        out[: len(votes)] = votes
        return bool(votes.sum() > 0.0)

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        """Do nothing: a fitted estimator is immutable."""


def _predict_segment(model: Any, segment: Block) -> Float64Array:
    """Return the class probabilities of one of `SklearnPool.models`: float64 (rows, classes)."""
    votes = np.zeros((len(segment.y), count_classes(segment)))
    if isinstance(model, np.ndarray):
        votes[:, : len(model)] = model
        return votes
    encoder_fields, estimator = model
    X = _InputEncoder(*encoder_fields).encode(segment.X)
    if hasattr(estimator, "predict_proba"):
        votes[:, estimator.classes_] = estimator.predict_proba(X)
    else:
        votes[np.arange(len(X)), estimator.predict(X)] = 1.0
    return votes


def is_sklearn_classifier(candidate: object) -> bool:
    base_module = sys.modules.get("sklearn.base")
    return bool(
        base_module
        and isinstance(candidate, base_module.BaseEstimator)
        and base_module.is_classifier(candidate)
    )


class SklearnMember(ExternalEstimatorAdapter):
    """Members that are cloned from `template`, each with its own `random_state`."""

    name = "scikit-learn"
    incremental = False

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> SklearnPool:
        return SklearnPool(shape)

    def fit(self, pool: SklearnPool, member: int, rows: Block, step: int, random_seed: int) -> None:
        from sklearn.base import clone
        from sklearn.utils.validation import has_fit_parameter

        encoder = _fit_input_encoder(
            rows, np.flatnonzero(pool.feature_mask[member, : len(rows.categorical)])
        )
        X, y, normalized_weights = encoder.encode(rows.X), rows.y, rows.w / rows.w.sum()
        # Many estimators reject rows with no features or with a single class.
        if not X.size or (y == y[0]).all():
            pool.models[member] = np.bincount(y, normalized_weights)
            return
        estimator = clone(self.template)
        seed_parameters = [key for key in estimator.get_params() if key.endswith("random_state")]
        estimator.set_params(**dict.fromkeys(seed_parameters, random_seed % 2**31))
        fit_parameters = {}
        if has_fit_parameter(estimator, "sample_weight"):
            fit_parameters["sample_weight"] = rows.w
        elif (rows.w != rows.w[0]).any():
            # Approximate weights by repetition. Every row is kept, so that no class is lost.
            repeat_counts = np.maximum(np.rint(normalized_weights * 2 * len(y)), 1).astype(np.int64)
            X, y = X.repeat(repeat_counts, axis=0), y.repeat(repeat_counts)
        try:
            pool.models[member] = tuple(encoder), estimator.fit(X, y, **fit_parameters)
        except ValueError as error:
            cause = " ".join(str(error).split())
            raise ConfigError(
                f"{type(estimator).__name__} cannot be fitted to {len(y)} rows: {cause}"
            ) from error
