"""The compiled combination rules, against NumPy reference implementations."""

import numba
import numpy as np
import pytest
from scipy import stats

from streamens.members import combining
from streamens.members.pool import ABSTAIN
from streamens.models.vote_hyperparameters import DEFAULT_VOTE_HYPERPARAMETERS

REFERENCE_RULES = {
    "sum": lambda votes, weights: weights @ votes,
    "majority": lambda votes, _: np.eye(4)[votes.argmax(axis=1)].sum(axis=0),
    "weighted-majority": lambda votes, weights: weights @ np.eye(4)[votes.argmax(axis=1)],
    "product": lambda votes, _: np.maximum(votes, 1e-12).prod(axis=0),
    "min": lambda votes, _: votes.min(axis=0),
    "max": lambda votes, _: votes.max(axis=0),
    "median": lambda votes, _: np.median(votes, axis=0),
    "trimmed-mean": lambda votes, _: stats.trim_mean(votes, 0.2),
}
combine_votes = numba.njit(combining.combine_votes)


@pytest.mark.parametrize("rule", combining.RULES)
def test_combination_rule_matches_reference_implementation(rule):
    rng = np.random.default_rng(0)
    for n_members in range(2, 14):
        votes = rng.dirichlet(np.ones(4), n_members).astype(np.float32)
        predicted_classes, weights, out = votes.argmax(axis=1), rng.random(n_members), np.empty(4)
        predicted_classes[0] = ABSTAIN
        settings, scratch = DEFAULT_VOTE_HYPERPARAMETERS.build_settings(rule), np.empty(n_members)
        combine_votes(settings, votes, predicted_classes, weights, np.ones(4), scratch, out)
        scores = REFERENCE_RULES[rule](votes[1:].astype(float), weights[1:])
        assert out == pytest.approx(0.999 * scores / scores.sum() + 0.001 / 4, abs=1e-6)


def test_rule_that_scores_every_class_zero_falls_back_to_sum():
    votes, out = np.eye(2, dtype=np.float32), np.empty(2)
    settings = DEFAULT_VOTE_HYPERPARAMETERS.build_settings("min")
    combine_votes(settings, votes, np.arange(2), np.ones(2), np.ones(2), np.empty(2), out)
    assert out == pytest.approx([0.5, 0.5])
