"""The quality counts of format 1, which scored a null prediction as an error."""

import numpy as np
from numpy.typing import NDArray

from streamens.storage.state import State

# Format 1's columns. Its history has the first five.
_CORRECT, _NO_CHANGE_CORRECT, _MAJORITY_CORRECT, _LOSS = 1, 2, 3, 4
_TRUE_CLASS, _PREDICTED_CLASS, _SCORE_BIN = 5, 6, 7
# Format 1 has equal bins of the log-odds, and counts a null prediction at log-odds 0.
_ZERO_LOG_ODDS_BIN, _SCORE_BIN_WIDTH = 512, 0.025
_NULL_PREDICTION_LOSS = 13_815_510  # -log(1e-6), in millionths


def count_labelled_nulls(quality: State) -> int:
    """Return the number of null predictions whose label has arrived."""
    return int(quality["confusion"][:, 0].sum())


def migrate_quality(quality: State) -> State:
    """Remove the null predictions from every count. Format 1 has no counts for calibration."""
    null_counts = quality["confusion"][:, 0]  # by true class
    score_counts = np.array(quality["score_counts"])
    score_counts[:, _ZERO_LOG_ODDS_BIN] -= [null_counts[:1].sum(), null_counts[1:].sum()]
    bins = np.flatnonzero(score_counts.any(axis=0))
    recent = quality["recent"][quality["recent"][:, _PREDICTED_CLASS] >= 0]
    return {
        "history": _migrate_history(quality["history"], count_labelled_nulls(quality)),
        "confusion_matrix": np.array(quality["confusion"][:, 1:]),
        "score_histogram": {
            "shift": 0,
            "bins": _convert_to_scores(bins),
            "counts": score_counts.take(bins, axis=1),
        },
        "calibration_sums": np.zeros((2, 10), np.int64),
        "recent_rows": np.column_stack(
            [
                recent[:, : _LOSS + 1],
                np.ones(len(recent), np.int64),  # is scored
                recent[:, [_TRUE_CLASS, _PREDICTED_CLASS]],
                _convert_to_scores(recent[:, _SCORE_BIN]),
                np.zeros((len(recent), 2), np.int64),  # The confidence is unknown.
            ]
        ),
    }


def _migrate_history(history: State, null_count: int) -> State:
    """Append each period's count of scored rows.

    Format 1 does not record the period of a null prediction. They are assigned to the earliest
    periods with enough errors and loss, which keeps the totals exact.
    """
    sums, period_length = np.array(history["sums"]), history["period_rows"]
    row_counts = (history["n_rows"] - np.arange(len(sums)) * period_length).clip(0, period_length)
    max_counts = np.minimum(row_counts - sums[:, _CORRECT], sums[:, _LOSS] // _NULL_PREDICTION_LOSS)
    null_counts = np.diff(max_counts.cumsum().clip(max=null_count), prepend=0)
    scored_counts = row_counts - null_counts
    sums[:, _LOSS] -= null_counts * _NULL_PREDICTION_LOSS
    for column in (_NO_CHANGE_CORRECT, _MAJORITY_CORRECT):
        sums[:, column] = np.minimum(sums[:, column], scored_counts)
    return {
        "period_length": period_length,
        "row_count": history["n_rows"],
        "sums": np.column_stack([sums, scored_counts]),
    }


def _convert_to_scores(bins: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the format 2 score of the centre of each format 1 bin."""
    log_odds = (bins - _ZERO_LOG_ODDS_BIN + 0.5) * _SCORE_BIN_WIDTH
    compressed = np.copysign(np.log1p(np.abs(log_odds) / 4), log_odds)
    scores: NDArray[np.int64] = (compressed * 2**32).astype(np.int64)
    return scores
