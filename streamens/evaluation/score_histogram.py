"""A bounded histogram of two classes' scores, from which PR-AUC and ROC-AUC are computed."""

import numpy as np

from streamens.jit.arrays import Float64Array, Int64Array
from streamens.storage.state import State

MAX_BIN_COUNT = 4096
MAX_BUFFERED_ROWS = 16_384
# A score is the log-odds, compressed logarithmically beyond `LINEAR_LOG_ODDS`, as an integer
# multiple of `SCORE_UNIT`. Both constants are part of the stored format.
LINEAR_LOG_ODDS = 4.0
SCORE_UNIT = 2.0**-32
# Above these log-odds, an emitted float64 probability is exactly 1.
MAX_DISTINCT_LOG_ODDS = 53 * np.log(2)


def convert_to_scores(log_odds: Float64Array) -> Int64Array:
    """Return integer scores that increase with `log_odds`, which must be finite."""
    compressed = np.copysign(np.log1p(np.abs(log_odds) / LINEAR_LOG_ODDS), log_odds)
    scores: Int64Array = (compressed / SCORE_UNIT).astype(np.int64)
    return scores


class ScoreHistogram:
    """Counts the rows of class 0 and class 1 by the score of class 1.

    Only non-empty bins are stored, and their width is the smallest power of 2 that gives at most
    `MAX_BIN_COUNT` of them. The state therefore depends only on the multiset of rows.
    """

    def __init__(self) -> None:
        self._shift = 0  # A score's bin is `score >> _shift`.
        self._bins = np.zeros(0, np.int64)  # ascending
        self._counts = np.zeros((2, 0), np.int64)  # (class, bin)
        # Each buffered row is `2 * score + class`. Buffering amortizes the cost of a merge.
        self._buffer = np.empty(MAX_BUFFERED_ROWS, np.int64)
        self._buffered_count = 0

    def add_rows(self, scores: Int64Array, true_labels: Int64Array) -> None:
        """Count rows whose `true_labels` are 0 or 1."""
        rows = 2 * scores + true_labels
        start, stop = self._buffered_count, self._buffered_count + len(rows)
        if stop > MAX_BUFFERED_ROWS:
            self._merge_rows(np.concatenate([self._buffer[:start], rows]))
        else:
            self._buffer[start:stop], self._buffered_count = rows, stop

    def compute_pr_auc(self) -> float | None:
        """Return the average precision of the minority class, or None if it has no row."""
        minority, majority = self._get_ranked_counts()
        if not minority.any():
            return None
        precisions = minority.cumsum() / (minority + majority).cumsum()
        return float(precisions @ minority / minority.sum())

    def compute_roc_auc(self) -> float | None:
        """Return the area under the ROC curve, or None unless both classes have a row."""
        minority, majority = self._get_ranked_counts()
        if not minority.any():
            return None
        # A pair of rows in the same bin is a tie, and counts as half.
        true_positive_rates = (minority.cumsum() - minority / 2) / minority.sum()
        return float(true_positive_rates @ majority / majority.sum())

    def _get_ranked_counts(self) -> tuple[Int64Array, Int64Array]:
        """Return the minority's and the majority's counts, by descending minority probability."""
        self._flush_buffer()
        max_bin = convert_to_scores(np.array([MAX_DISTINCT_LOG_ODDS]))[0] >> self._shift
        if self._counts[1].sum() <= self._counts[0].sum():
            bins, counts = self._bins[::-1], self._counts[::-1, ::-1]
        else:
            bins, counts = -self._bins, self._counts
        _, (minority, majority) = _sum_equal_bins(np.minimum(bins, max_bin), counts)
        return minority, majority

    def _flush_buffer(self) -> None:
        if self._buffered_count:
            self._merge_rows(self._buffer[: self._buffered_count])

    def _merge_rows(self, rows: Int64Array) -> None:
        """Add `rows`, which must include the buffered rows, to the bins."""
        rows = np.sort(rows)
        new_bins, new_counts = _sum_equal_bins(
            rows >> (self._shift + 1), np.stack([~rows & 1, rows & 1])
        )
        bins = np.concatenate([self._bins, new_bins])
        order = bins.argsort(kind="stable")
        counts = np.concatenate([self._counts, new_counts], axis=1).take(order, axis=1)
        self._bins, self._counts = _sum_equal_bins(bins[order], counts)
        while len(self._bins) > MAX_BIN_COUNT:
            self._shift += 1
            self._bins, self._counts = _sum_equal_bins(self._bins >> 1, self._counts)
        self._buffered_count = 0

    def get_state(self) -> State:
        self._flush_buffer()
        return {"shift": self._shift, "bins": self._bins, "counts": self._counts}

    def restore_state(self, state: State) -> None:
        self._shift, self._bins, self._counts = state["shift"], state["bins"], state["counts"]


def _sum_equal_bins(bins: Int64Array, counts: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Merge consecutive equal `bins`, and sum their columns of `counts`."""
    starts = np.flatnonzero(np.diff(bins, prepend=bins[:1] - 1))
    return bins[starts], np.add.reduceat(counts, starts, axis=1)
