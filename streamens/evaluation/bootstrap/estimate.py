"""Bootstrap estimates of any classifier's error, from one set of exchangeable rows."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamens.data.schema import MAX_CLASSES
from streamens.errors import ConfigError, InputError, quote_value
from streamens.evaluation.bootstrap.refitting import create_refit_function
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.members.pool import ABSTAIN
from streamens.monitor.votes import BiasVariance, Diversity, bias_variance, diversity, margins

MAX_ROWS = 100_000
MAX_RESAMPLES = 1000
DEFAULT_RESAMPLES = 50
IN_BAG_FRACTION, OUT_OF_BAG_FRACTION = 0.632, 0.368
MARGIN_QUANTILES = {"p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}


@dataclass(frozen=True)
class ErrorEstimate:
    """Error rates in [0, 1]. All fields after the first two come from out-of-bag predictions."""

    resubstitution: float  # the training error of one fit to all rows
    no_information: float  # that fit's expected error if labels were independent of features
    bias_variance: BiasVariance
    diversity: Diversity
    n_resamples: int
    # (rows,), with NaN for a row that was in every resample.
    margins: Float64Array = field(repr=False, compare=False)

    @property
    def loo_bootstrap(self) -> float:
        """The leave-one-out bootstrap error: the mean out-of-bag error of a single fit."""
        return self.bias_variance.loss

    @property
    def out_of_bag(self) -> float:
        """The out-of-bag error of the fits' majority vote, that is, of the bagged classifier."""
        return self.bias_variance.bias

    @property
    def point632(self) -> float:
        return compute_point632(self.resubstitution, self.loo_bootstrap)

    @property
    def point632_plus(self) -> float:
        return compute_point632_plus(self.resubstitution, self.loo_bootstrap, self.no_information)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that `streamens estimate --json` prints."""
        defined_margins = self.margins[~np.isnan(self.margins)]
        quantiles = {
            name: float(np.quantile(defined_margins, level))
            for name, level in MARGIN_QUANTILES.items()
        }
        return {
            "rows": len(self.margins),
            "resamples": self.n_resamples,
            "resubstitution": self.resubstitution,
            "loo_bootstrap": self.loo_bootstrap,
            "out_of_bag": self.out_of_bag,
            "632": self.point632,
            "632+": self.point632_plus,
            "no_information": self.no_information,
            "margins": {"mean": float(defined_margins.mean()), **quantiles},
            "bias_variance": self.bias_variance._asdict(),
            "diversity": self.diversity._asdict(),
        }


def compute_point632(resubstitution: float, loo_bootstrap: float) -> float:
    """Return the .632 estimate (Efron, "Estimating the error rate of a prediction rule", 1983)."""
    return OUT_OF_BAG_FRACTION * resubstitution + IN_BAG_FRACTION * loo_bootstrap


def compute_point632_plus(
    resubstitution: float, loo_bootstrap: float, no_information: float
) -> float:
    """Return the .632+ estimate.

    Efron and Tibshirani, "Improvements on cross-validation: the .632+ method", 1997.
    """
    optimism = min(loo_bootstrap, no_information) - resubstitution
    overfitting_rate = optimism / (no_information - resubstitution) if optimism > 0.0 else 0.0
    correction = (
        OUT_OF_BAG_FRACTION
        * IN_BAG_FRACTION
        * overfitting_rate
        / (1.0 - OUT_OF_BAG_FRACTION * overfitting_rate)
    )
    return compute_point632(resubstitution, loo_bootstrap) + optimism * correction


def estimate_error(
    classifier: Any, X: Any, y: Any, *, n_resamples: int = DEFAULT_RESAMPLES, seed: int | None = 1
) -> ErrorEstimate:
    """Fit clones of a classifier to bootstrap resamples, and test each on its out-of-bag rows.

    Parameters
    ----------
    classifier
        A streamens model or its name, a river or scikit-learn classifier, or any object with
        their methods. It is not modified. A chunk model gets each resample as one chunk.
    X, y
        The features and labels of 2 to `MAX_ROWS` rows.
    n_resamples
        The number of bootstrap resamples, from 1 to `MAX_RESAMPLES`.
    seed
        Seeds the resamples and the clones of a streamens model.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> random = np.random.default_rng(0)
    >>> X, y = random.normal(size=(1000, 5)), random.integers(2, size=1000)
    >>> estimate = estimate_error(KNeighborsClassifier(1), X, y, n_resamples=20)
    >>> estimate.resubstitution, round(estimate.point632, 1), round(estimate.point632_plus, 1)
    (0.0, 0.3, 0.5)
    """
    if not isinstance(n_resamples, numbers.Integral) or not 1 <= n_resamples <= MAX_RESAMPLES:
        raise ConfigError(
            f"n_resamples must be 1 to {MAX_RESAMPLES:,}, not {quote_value(n_resamples)}"
        )
    if seed is not None and not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise ConfigError(f"seed must be None or a non-negative integer, not {quote_value(seed)}")
    refit, labels = create_refit_function(classifier, X, y, MAX_ROWS)
    row_count, class_count = len(labels.codes), len(labels.values)
    if class_count > MAX_CLASSES:
        raise InputError(
            f"y has {class_count:,} classes, more than the limit of {MAX_CLASSES:,}; "
            "check that the label is not a continuous value or an id"
        )
    rng = np.random.default_rng(seed)

    def fit_and_predict(rows: Int64Array) -> Int64Array:
        return _encode_predictions(refit(rows, int(rng.integers(2**31))), labels.values)

    # Shuffled like the resamples, since the order of rows matters to an online learner.
    training_predictions = fit_and_predict(rng.permutation(row_count))
    votes = np.empty((n_resamples, row_count), np.int16)
    for resample_votes in votes:
        while len(np.unique(rows := rng.integers(row_count, size=row_count))) == row_count:
            pass  # Resample if no row is out of bag, which has a probability of at most 1/2.
        resample_votes[:] = fit_and_predict(rows)
        resample_votes[rows] = ABSTAIN
    label_frequencies, prediction_frequencies = (
        np.bincount(indices, minlength=class_count + 1) / row_count
        for indices in (labels.codes, training_predictions)
    )
    return ErrorEstimate(
        resubstitution=float(np.mean(training_predictions != labels.codes)),
        no_information=float((label_frequencies * (1.0 - prediction_frequencies)).sum()),
        bias_variance=bias_variance(votes, labels.codes),
        diversity=diversity(votes, labels.codes),
        n_resamples=int(n_resamples),
        margins=margins(votes, labels.codes),
    )


def _encode_predictions(predictions: Sequence[Any], classes: list[Any]) -> Int64Array:
    """Map labels to indices in `classes`. None maps to `len(classes)`, which is never correct."""
    indices = {label: index for index, label in enumerate(classes)}
    return np.array([indices.get(label, len(classes)) for label in predictions])
