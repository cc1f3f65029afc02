"""The distribution of the delay between a row and its report: a label other than the default."""

import bisect
import math

import numpy as np

from streamens.jit.arrays import Float64Array
from streamens.pipeline.join.watermarks import TOLERANCE_FRACTION
from streamens.storage.state import State

BIN_COUNT, QUANTILE_COUNT = 48, 256
MIN_REPORT_COUNT = 5
MEMORY_TIMEOUTS = 2.0  # the time constant with which old observations decay
# A bin is extrapolated if fewer than this fraction of the rows have reached its age.
MIN_EXPOSURE_FRACTION = 0.1
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class ReportDelays:
    """A histogram of reports by delay, each bin relative to the rows that have reached its age.

    That corrects for recent rows, whose long delays cannot have been observed yet.

    Attributes
    ----------
    start_time : the event time at which observation started, or inf
    quantiles : the estimate as of the last `update_estimate`, ascending. Empty if there is none.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._edges = timeout_seconds * np.linspace(0, 1, BIN_COUNT + 1) ** 3
        self._midpoints = (self._edges[:-1] + self._edges[1:]) / 2
        self.start_observation(math.inf, 0, can_extrapolate=False)

    def start_observation(self, time: float, row_count: int, can_extrapolate: bool) -> None:
        """Start at `time`. Unless `can_extrapolate`, there is no estimate for one timeout."""
        self.start_time = time
        self.quantiles: list[float] = []
        self._can_extrapolate = can_extrapolate
        self._report_count = 0.0
        self._report_weights, self._exposures = np.zeros(BIN_COUNT), np.zeros(BIN_COUNT)
        # Samples of the cumulative row count, over the last timeout.
        self._sample_times, self._sample_counts = [time], [row_count]
        self._reached_counts: Float64Array = np.full(BIN_COUNT, float(row_count))

    def needs_restart(self, time: float) -> bool:
        """Return whether observation has not started, or event time has moved far back."""
        return time < self._sample_times[-1] - TOLERANCE_FRACTION * self._timeout_seconds

    def record_report(self, row_time: float, time: float, weight: float) -> None:
        if row_time >= self.start_time:
            index = int(self._edges.searchsorted(time - row_time)) - 1
            self._report_weights[min(max(index, 0), BIN_COUNT - 1)] += weight
            self._report_count += 1

    def draw_delay(self, sequence: int) -> float:
        """Return a quantile. Consecutive values of `sequence` cover the quantiles evenly."""
        return self.quantiles[int(sequence * _GOLDEN_RATIO % 1 * QUANTILE_COUNT)]

    def compute_survival(self, age: float) -> float:
        """Return the fraction of reports whose delay exceeds `age`, or 0 without an estimate."""
        return (len(self.quantiles) - bisect.bisect_right(self.quantiles, age)) / QUANTILE_COUNT

    def update_estimate(self, time: float, row_count: int) -> None:
        """Recompute `quantiles`, given that `row_count` rows have arrived by `time`."""
        time = max(time, self._sample_times[-1])
        decay = math.exp((self._sample_times[-1] - time) / MEMORY_TIMEOUTS / self._timeout_seconds)
        self._append_sample(time, row_count)
        reached_counts = np.maximum(
            np.interp(time - self._midpoints, self._sample_times, self._sample_counts),
            self._reached_counts,
        )
        self._exposures = decay * (self._exposures + reached_counts - self._reached_counts)
        self._reached_counts = reached_counts
        self._report_weights *= decay
        self._report_count *= decay
        is_complete = time - self.start_time >= self._timeout_seconds
        has_estimate = (
            (is_complete or self._can_extrapolate)
            and self._report_count >= MIN_REPORT_COUNT
            and self._exposures[0] > 0
        )
        self.quantiles = self._compute_quantiles() if has_estimate else []

    def _append_sample(self, time: float, row_count: int) -> None:
        times, counts = self._sample_times, self._sample_counts
        if len(times) > 1 and times[-1] - times[-2] < self._timeout_seconds / BIN_COUNT:
            del times[-1], counts[-1]
        times.append(time)
        counts.append(row_count)
        while times[1] < time - self._timeout_seconds:
            del times[0], counts[0]

    def _compute_quantiles(self) -> list[float]:
        edges, midpoints, exposures = self._edges, self._midpoints, self._exposures
        widths, min_exposure = np.diff(edges), MIN_EXPOSURE_FRACTION * exposures[0]
        rates = self._report_weights / np.maximum(exposures, min_exposure)
        observed_count = int(np.count_nonzero(exposures >= min_exposure))
        if observed_count < BIN_COUNT:
            # The density over the older half of the observed ages falls to 0 at the timeout.
            max_age = edges[observed_count]
            older = slice(int(midpoints.searchsorted(max_age / 2)), observed_count)
            density = self._report_weights[older].sum() / (exposures * widths)[older].sum()
            tail = density * widths * (edges[-1] - midpoints) / (edges[-1] - max_age)
            rates[observed_count:] = np.maximum(rates, tail)[observed_count:]
        cumulative = np.append(0.0, rates.cumsum())
        levels = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT * cumulative[-1]
        quantiles: list[float] = np.interp(levels, cumulative, edges).tolist()
        return quantiles

    def get_state(self) -> State:
        return {
            "timeout_seconds": self._timeout_seconds,
            "start_time": np.array([self.start_time]),
            "quantiles": np.array(self.quantiles, np.float64),
            "can_extrapolate": self._can_extrapolate,
            "report_count": self._report_count,
            "report_weights": self._report_weights,
            "exposures": self._exposures,
            "sample_times": np.array(self._sample_times),
            "sample_counts": np.array(self._sample_counts, np.int64),
            "reached_counts": self._reached_counts,
        }

    def restore_state(self, state: State) -> None:
        """Load `state`, unless it was saved with another timeout."""
        if state["timeout_seconds"] != self._timeout_seconds:
            return
        self.start_time = float(state["start_time"][0])
        self.quantiles = state["quantiles"].tolist()
        self._can_extrapolate = state["can_extrapolate"]
        self._report_count = state["report_count"]
        self._report_weights = state["report_weights"].copy()
        self._exposures = state["exposures"].copy()
        self._sample_times = state["sample_times"].tolist()
        self._sample_counts = state["sample_counts"].tolist()
        self._reached_counts = state["reached_counts"].copy()

    def shift_row_counts(self, offset: int) -> None:
        """Add `offset` to the cumulative row counts, to continue in another join."""
        self._sample_counts = [count + offset for count in self._sample_counts]
        self._reached_counts = self._reached_counts + offset
