"""Learning a pending row before its timeout, with a provisional label.

A report is learned when it arrives. A row without one is learned as the default after a delay
drawn from the reports' delays, so all classes reach the model equally late. The row's weight is
then the probability that no report will follow. That makes the expected weight of each class equal
to its true frequency, so the model's output needs no correction.
"""

import math

import numpy as np

from streamens.jit.arrays import Float32Array, Float64Array
from streamens.pipeline.join.report_delays import ReportDelays
from streamens.pipeline.join.stores import JoinStores
from streamens.storage.segmented_store import Entry

# Due rows are released when the number of buffered rows is a multiple of this. Their weights
# depend on earlier predictions, so each release starts a new call of the model.
RELEASE_INTERVAL_ROWS = 256
# A model that has learned this many labels is not exposed to an extrapolated delay distribution.
MIN_WARM_LABEL_COUNT = 100
MIN_DEFAULT_PROBABILITY = 0.01


def compute_default_weights(probabilities: Float32Array, survivals: Float64Array) -> Float64Array:
    """Return P(default | no report yet), given each row's emitted P(default).

    `survivals` are the fractions of reports that come later than the rows' ages. A probability of
    0 means that the model had not learned the default class, and gives a weight of 1.
    """
    limited = probabilities.astype(np.float64).clip(MIN_DEFAULT_PROBABILITY, 1.0)
    return np.where(probabilities > 0, limited / (limited + (1 - limited) * survivals), 1.0)


class EarlyLearningSchedule:
    """Decides when each pending row is learned.

    A row takes part if it is in `stores.scheduled_rows` or `stores.provisional_labels`. Any other
    row is learned at its timeout, whatever its class, so both kinds can be pending together.

    Parameters
    ----------
    is_enabled : whether new rows take part
    learned_count : the number of rows that the model learned before this stream
    """

    def __init__(
        self, stores: JoinStores, timeout_seconds: float, is_enabled: bool, learned_count: int
    ) -> None:
        self.delays = ReportDelays(timeout_seconds)
        self._stores, self._is_enabled, self._learned_count = stores, is_enabled, learned_count

    def observe_row(self, time: float, label_count: int) -> bool:
        """Update `delays` before a row is buffered, and return whether to release the due rows.

        `label_count` is the number of labels that have met a row in this stream.
        """
        row_count = self._stores.rows.next_sequence
        if time == -math.inf:
            return False
        if self.delays.needs_restart(time):
            is_warm = self._learned_count + label_count >= MIN_WARM_LABEL_COUNT
            self.delays.start_observation(time, row_count, can_extrapolate=not is_warm)
        if row_count % RELEASE_INTERVAL_ROWS:
            return False
        self.delays.update_estimate(time, row_count)
        return True

    def schedule_row(self, entry: Entry) -> None:
        if self._is_enabled and self.delays.quantiles:
            due_time = entry.time + self.delays.draw_delay(entry.sequence)
            self._stores.scheduled_rows.put_entry(entry.key, due_time, b"")

    def schedule_report(self, entry: Entry, time: float) -> None:
        """Record the first report for the pending row `entry`, and make the row due at `time`."""
        stores, key = self._stores, entry.key
        self.delays.record_report(entry.time, time, stores.sampler.compute_weight_factor(entry))
        if key in stores.scheduled_rows.entries or key in stores.provisional_labels.entries:
            stores.scheduled_rows.put_entry(key, time, b"")
