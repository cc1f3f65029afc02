"""The running mean and variance of a numeric feature."""

import math

import numpy as np
import pytest

from streamens.members import scaling


@pytest.mark.parametrize("outlier_index", [0, 10, 500])
def test_scale_estimates_are_robust_to_outlier_and_nan(outlier_index):
    values = np.random.default_rng(0).normal(1e9, 3, 2000)
    scale = np.zeros(1, scaling.SCALE_DTYPE)[0]
    for value in np.insert(values, outlier_index, [1e90, np.nan]):
        scaling.update_scale(scale, value)
    assert scale.running_mean == pytest.approx(values.mean(), abs=0.1)
    assert math.sqrt(scale.variance) == pytest.approx(values.std(), rel=0.05)
