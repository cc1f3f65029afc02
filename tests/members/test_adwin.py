"""The compiled ADWIN drift detector, against a reference implementation."""

import math

import numba
import numpy as np
import pytest

from streamens.models import adwin


@numba.njit
def find_drift_rows(detectors, errors):
    return [
        row
        for row, is_error in enumerate(errors)
        if adwin.update_detector(detectors[0], is_error, 0.002)
    ]


def find_reference_drift_rows(errors, delta=0.002):
    buckets, drift_rows = [], []

    def has_change():
        window = np.concatenate(buckets)
        log_term = math.log(2 * math.log(len(window)) / delta)
        for split in np.cumsum([len(bucket) for bucket in buckets[:-1]]):
            r = 1 / (split - 4) + 1 / (len(window) - split - 4)
            bound = math.sqrt(2 * r * window.var() * log_term) + 2 / 3 * r * log_term
            if abs(window[:split].mean() - window[split:].mean()) > bound:
                return True
        return False

    for stop in range(32, len(errors) + 1, 32):
        buckets.append(errors[stop - 32 : stop])
        for size in 32 * 2 ** np.arange(12):
            indices = [index for index, bucket in enumerate(buckets) if len(bucket) == size]
            if len(indices) > 5:
                oldest_pair = slice(indices[0], indices[0] + 2)
                buckets[oldest_pair] = [np.concatenate(buckets[oldest_pair])]
        previous_error_rate = np.concatenate(buckets).mean()
        while has_change():
            del buckets[0]
        if np.concatenate(buckets).mean() > previous_error_rate:
            drift_rows.append(stop - 1)
    return drift_rows


@pytest.mark.parametrize("seed", range(4))
def test_adwin_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    errors = rng.random(6000) < np.repeat([0.1, *rng.random(5)], 1000)
    expected = find_reference_drift_rows(errors)
    assert expected
    assert find_drift_rows(np.zeros(1, adwin.DETECTOR), errors) == expected


def test_adwin_ignores_decreasing_error_rate_and_bounds_its_window():
    errors = np.random.default_rng(0).random(2_000_000) < 0.1
    errors[:2000] = True
    detectors = np.zeros(1, adwin.DETECTOR)
    assert find_drift_rows(detectors, errors[:100_000]) == []
    find_drift_rows(detectors, np.zeros(2_000_000, bool))
    assert detectors[0].rows < 700_000
