"""Block Poisson bootstrap (Chamandy et al. 2012), and the per-period sums that it resamples."""

import functools

import numpy as np

from streamens.jit.arrays import Float64Array, Int64Array
from streamens.storage.state import State

REPLICATE_COUNT = 1000
MIN_BLOCKS, MAX_BLOCKS = 30, 64
MAX_PERIODS = 512


@functools.cache
def _get_block_weights() -> Float64Array:
    weights = np.random.default_rng(0).poisson(1.0, (REPLICATE_COUNT, MAX_BLOCKS))
    return weights.astype(np.float64)


def bootstrap_interval(
    sums: Float64Array | Int64Array, counts: Float64Array | Int64Array
) -> tuple[float, float] | None:
    """Return a 95% interval for sum(sums) / sum(counts), given per consecutive period.

    Periods are merged into at most `MAX_BLOCKS` blocks with one weight each. Errors are
    autocorrelated, so one weight per row would give too narrow an interval. Return None for
    fewer than `MIN_BLOCKS` periods.
    """
    if len(counts) < MIN_BLOCKS:
        return None
    block_count = min(len(counts), MAX_BLOCKS)
    starts = np.arange(block_count) * len(counts) // block_count
    weights = _get_block_weights()[:, :block_count]
    totals = weights @ np.add.reduceat(counts, starts)
    low, high = np.quantile(weights @ np.add.reduceat(sums, starts) / totals, [0.025, 0.975])
    return float(low), float(high)


class History:
    """Column sums over at most `MAX_PERIODS` equal periods, whose length doubles as needed.

    Column 0 is a row number. Each period keeps its last value instead of a sum.
    """

    def __init__(self, column_count: int) -> None:
        self._period_length = 1
        self._row_count = 0
        self._sums = np.zeros((MAX_PERIODS, column_count), np.int64)

    def append_rows(self, values: Int64Array) -> None:
        """Append `values`, of shape (rows, columns)."""
        start, stop = self._row_count, self._row_count + len(values)
        while stop > MAX_PERIODS * self._period_length:
            self._double_period_length()
        if len(values):
            length = self._period_length
            periods = np.arange(start // length, (stop - 1) // length + 1)
            offsets = np.maximum(periods * length - start, 0)
            self._sums[periods, 1:] += np.add.reduceat(values[:, 1:], offsets)
            self._sums[periods, 0] = values[np.append(offsets[1:], len(values)) - 1, 0]
        self._row_count = stop

    def _double_period_length(self) -> None:
        pairs = self._sums.reshape(MAX_PERIODS // 2, 2, -1)
        merged = pairs.sum(axis=1)
        merged[:, 0] = pairs[:, :, 0].max(axis=1)
        self._sums = np.concatenate([merged, np.zeros_like(merged)])
        self._period_length *= 2

    def get_periods(self) -> tuple[Int64Array, Int64Array]:
        """Return the row counts, of shape (periods,), and the sums, (periods, columns)."""
        starts = np.arange(0, self._row_count, self._period_length)
        return np.minimum(self._row_count - starts, self._period_length), self._sums[: len(starts)]

    def get_state(self) -> State:
        return {
            "period_length": self._period_length,
            "row_count": self._row_count,
            "sums": self._sums,
        }

    def restore_state(self, state: State) -> None:
        self._period_length, self._row_count = state["period_length"], state["row_count"]
        self._sums = np.array(state["sums"])
