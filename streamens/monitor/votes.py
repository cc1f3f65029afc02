"""Statistics of a vote matrix: margins, the bias-variance decomposition, and diversity.

`votes` is an integer (voters, rows) matrix of zero-based class indices, with `ABSTAIN` (-1) where
a voter casts no vote, such as on its training rows. `labels` is an integer (rows,) vector of true
class indices. Rows without any vote are excluded from every mean.
"""

from typing import Any, NamedTuple

import numpy as np

from streamens.errors import InputError
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.members.pool import ABSTAIN


class BiasVariance(NamedTuple):
    """The decomposition loss = bias + unbiased_variance - biased_variance. Noise counts as bias."""

    loss: float  # the mean error rate of a single voter
    bias: float  # the error rate of the majority vote
    variance: float  # the fraction of votes that differ from the majority vote
    unbiased_variance: float  # the variance on rows where the majority vote is correct
    biased_variance: float  # the fraction of votes that are correct against a wrong majority


class Diversity(NamedTuple):
    """Diversity measures of the voters' correctness. An undefined measure is None."""

    disagreement: float | None
    double_fault: float | None
    q_statistic: float | None
    correlation: float | None
    kohavi_wolpert: float | None
    entropy: float | None
    kappa: float | None


def _validate_votes(votes: Any, labels: Any) -> tuple[Int64Array, Int64Array]:
    votes, labels = np.asarray(votes), np.asarray(labels)
    if votes.ndim != 2 or labels.shape != votes.shape[1:]:
        raise InputError(
            f"votes of shape {votes.shape} and labels of shape {labels.shape} are not "
            "(voters, rows) and (rows,)"
        )
    if {votes.dtype.kind, labels.dtype.kind} - set("iu"):
        raise InputError(
            f"votes and labels must be integer class indices, not {votes.dtype} and {labels.dtype}"
        )
    if not (votes != ABSTAIN).any():
        raise InputError(f"there are no votes: every entry of votes is {ABSTAIN}")
    if votes.min() < ABSTAIN or labels.min() < 0:
        raise InputError(
            f"class indices must be non-negative, except for {ABSTAIN} (no vote) in votes"
        )
    return votes, labels


def _tally_votes(votes: Any, labels: Any) -> tuple[Float64Array, Float64Array, Int64Array]:
    """Return per row the true class's vote fraction, the largest other one, and the majority class.

    The fractions are NaN for a row without votes.
    """
    votes, labels = _validate_votes(votes, labels)
    vote_counts = (votes != ABSTAIN).sum(axis=0)
    correct_counts = (votes == labels).sum(axis=0)
    max_other_counts, max_counts, majority_classes = np.zeros((3, len(labels)), np.int64)
    for label in np.unique(votes[votes != ABSTAIN]):  # Ties go to the first class.
        class_votes = (votes == label).sum(axis=0)
        max_other_counts = np.maximum(max_other_counts, class_votes * (labels != label))
        majority_classes[class_votes > max_counts] = label
        max_counts = np.maximum(max_counts, class_votes)
    totals = np.where(vote_counts > 0, vote_counts, np.nan)
    return correct_counts / totals, max_other_counts / totals, majority_classes


def margins(votes: Any, labels: Any) -> Float64Array:
    """Return per row the true class's vote fraction minus the largest other; NaN without votes."""
    correct_fraction, max_other_fraction, _ = _tally_votes(votes, labels)
    return correct_fraction - max_other_fraction


def bias_variance(votes: Any, labels: Any) -> BiasVariance:
    """Decompose the 0-1 loss (Domingos, "A unified bias-variance decomposition", 2000)."""
    correct_fraction, max_other_fraction, majority_classes = _tally_votes(votes, labels)
    has_votes = ~np.isnan(correct_fraction)
    correct_fraction = correct_fraction[has_votes]
    is_biased = (majority_classes != np.asarray(labels))[has_votes]
    variance = 1.0 - np.maximum(correct_fraction, max_other_fraction[has_votes])
    loss = 1.0 - correct_fraction
    terms = loss, is_biased, variance, variance * ~is_biased, correct_fraction * is_biased
    return BiasVariance(*(float(term.mean()) for term in terms))


def diversity(votes: Any, labels: Any) -> Diversity:
    """Return the diversity measures. A pair of voters is compared on the rows where both voted.

    Kuncheva and Whitaker, "Measures of diversity in classifier ensembles", 2003.
    """
    votes, labels = _validate_votes(votes, labels)
    # float32 represents counts exactly up to 2**24 rows.
    is_correct = (votes == labels).astype(np.float32)
    is_incorrect = (votes != ABSTAIN) - is_correct
    pairs = np.triu_indices(len(votes), 1)
    # The 2x2 contingency table of each pair: row counts by which of the two voters is correct.
    both, only_first, only_second, neither = (
        (first_mask @ second_mask.T)[pairs].astype(np.float64)
        for first_mask in (is_correct, is_incorrect)
        for second_mask in (is_correct, is_incorrect)
    )
    pair_row_counts = both + only_first + only_second + neither
    determinant = both * neither - only_first * only_second
    first_marginals = (both + only_first) * (only_second + neither)
    normalizer = np.sqrt(first_marginals * (both + only_second) * (only_first + neither))

    correct_counts = is_correct.sum(axis=0, dtype=np.float64)
    incorrect_counts = is_incorrect.sum(axis=0, dtype=np.float64)
    vote_counts = (correct_counts + incorrect_counts) * (correct_counts + incorrect_counts > 1)
    accuracy = _compute_mean_ratio(correct_counts, vote_counts) or 0.0
    discordant_pairs = correct_counts * incorrect_counts
    row_variance = _compute_mean_ratio(discordant_pairs, vote_counts * (vote_counts - 1)) or 0.0
    return Diversity(
        disagreement=_compute_mean_ratio(only_first + only_second, pair_row_counts),
        double_fault=_compute_mean_ratio(neither, pair_row_counts),
        q_statistic=_compute_mean_ratio(determinant, both * neither + only_first * only_second),
        correlation=_compute_mean_ratio(determinant, normalizer),
        kohavi_wolpert=_compute_mean_ratio(discordant_pairs, vote_counts**2),
        entropy=_compute_mean_ratio(np.minimum(correct_counts, incorrect_counts), vote_counts // 2),
        kappa=1.0 - row_variance / (accuracy * (1.0 - accuracy)) if 0.0 < accuracy < 1.0 else None,
    )


def _compute_mean_ratio(numerators: Float64Array, denominators: Float64Array) -> float | None:
    """Return the mean ratio over the positive `denominators`, or None if there are none."""
    is_defined = denominators > 0
    if not is_defined.any():
        return None
    return float((numerators[is_defined] / denominators[is_defined]).mean())
