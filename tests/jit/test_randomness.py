"""Counter-based random numbers, against SciPy's distributions."""

import numba
import numpy as np
import pytest
from scipy import stats

from streamens.jit.randomness import build_poisson_table, mix_seed, sample_poisson


@numba.njit
def sample_seeds_and_counts(rate, count):
    return [
        (mix_seed(7, index), sample_poisson(mix_seed(7, index), rate)) for index in range(count)
    ]


@pytest.mark.parametrize("rate", [0.05, 1.0, 6.0, 100.0])
def test_sample_poisson_matches_inverse_cdf(rate):
    seeds, counts = np.array(sample_seeds_and_counts(rate, 2000)).T
    assert seeds[:5].tolist() == [mix_seed(7, index) for index in range(5)]
    assert stats.kstest(seeds / 2.0**63, "uniform").pvalue > 0.01
    assert (counts == stats.poisson.ppf(seeds / 2.0**63, rate)).all()
    assert build_poisson_table(rate).mean() == pytest.approx(rate, rel=0.01)
