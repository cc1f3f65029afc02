"""Counter-based random numbers, which do not depend on batch boundaries or thread count.

A `random_seed` is a uniformly distributed 63-bit integer from `mix_seed`.
"""

import functools
import math

import numpy as np
from numba.extending import overload

from streamens.jit.arrays import Float64Array
from streamens.jit.compilation import jit_inline


def mix_seed(key: int, value: int) -> int:
    """Hash two non-negative integers to 63 bits."""
    with np.errstate(over="ignore"):
        return int(_hash_splitmix64(key, value))


@overload(mix_seed, strict=False, jit_options={"forceinline": True})
def _overload_mix_seed(key: object, value: object) -> object:
    return _hash_splitmix64


def _hash_splitmix64(key: int, value: int) -> np.int64:
    # The SplitMix64 finalizer (Steele, Lea and Flood 2014).
    bits = np.uint64(key) + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1))


@jit_inline
def sample_uniform(random_seed: int) -> float:
    """Return a uniform float in [0, 1)."""
    return (random_seed >> 10) * 2.0**-53


@jit_inline
def sample_integer(random_seed: int, bound: int) -> int:
    """Return a uniform integer in [0, bound)."""
    return int(sample_uniform(random_seed) * bound)


MAX_POISSON_RATE = 100.0


@jit_inline
def sample_poisson(random_seed: int, rate: float) -> int:
    """Return a Poisson variate by CDF inversion. `rate` must not exceed `MAX_POISSON_RATE`."""
    # 1 - rate <= exp(-rate), so this skips `exp` for the small rates that boosting mostly uses.
    if sample_uniform(random_seed) < 1.0 - rate:
        return 0
    probability = math.exp(-rate)
    remaining = sample_uniform(random_seed) - probability
    count = 0
    # Rounding error can keep `remaining` positive, so also stop when `probability` underflows.
    while remaining > 0.0 and probability > 0.0:
        count += 1
        probability *= rate / count
        remaining -= probability
    return count


POISSON_TABLE_BITS = 10


@functools.cache
def build_poisson_table(rate: float) -> Float64Array:
    """Return evenly spaced Poisson quantiles: float64 (2**POISSON_TABLE_BITS,).

    For a fixed `rate`, `look_up_poisson` on this table replaces the loop in `sample_poisson`.
    """
    stride = 1 << 63 - POISSON_TABLE_BITS
    return np.array(
        [sample_poisson(random_seed, rate) for random_seed in range(stride // 2, 1 << 63, stride)],
        np.float64,
    )


@jit_inline
def look_up_poisson(random_seed: int, table: Float64Array) -> float:
    """Return a Poisson variate from a `table` that `build_poisson_table` created."""
    return float(table[random_seed >> 63 - POISSON_TABLE_BITS])
