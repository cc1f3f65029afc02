"""The sequential parts of scoring: baseline predictions, and detection of error rate increases."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL
from streamens.jit.arrays import (
    BoolArray,
    Float64Array,
    Int64Array,
    StructuredArray,
    StructuredScalar,
)
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.models import adwin
from streamens.storage.arrays import Stored, create_stored_dtype

ADWIN_DELTA = 1e-4
# Each CUSUM detector tests for the odds of an error being multiplied by one of these factors.
CUSUM_ODDS_RATIOS = (3.0, 15.0)
# With independent errors, a false alarm occurs less than once in e^15 (3 million) rows.
CUSUM_THRESHOLD = 15.0
MIN_REFERENCE_ROWS = 128
MIN_REFERENCE_ERROR_RATE = 0.005
# Alarms within this many scored rows of each other are reported as one.
COOLDOWN_ROWS = 500
ALL_CLASSES = -1

# Fields that end in `_at` or `_until` are values of `scored_count`; 0 means unset.
COUNTERS = create_stored_dtype(
    scored_count=("scored_count", "i8"),
    cooldown_until=("cooldown_until", "i8"),
    # These two hold a class index plus 1, so that 0 means that no label has been seen.
    last_class=("last_class", "i8"),
    majority_class=("majority_class", "i8"),
    next_alarm_at=("next_alarm_at", "i8"),
)
# A per-class alarm is deferred by `COOLDOWN_ROWS`, and cancelled if an overall alarm follows.
DEFERRED_ALARM = create_stored_dtype(
    due_at=("due_at", "i8"),
    error_before=("error_before", "f8"),
    error_after=("error_after", "f8"),
    cooldown_until=("cooldown_until", "i8"),
)
# Each row adds `is_error * error_increment - row_decrement`, its log-likelihood ratio.
CUSUM_DETECTOR = create_stored_dtype(
    statistic=("statistic", "f8"),
    row_count=("row_count", "f8"),
    error_count=("error_count", "f8"),
    error_increment=("error_increment", "f8"),
    row_decrement=("row_decrement", "f8"),
)


class ScoringState(NamedTuple):
    """The state of both kernels.

    Attributes
    ----------
    counters : (1,) `COUNTERS`
    class_counts : (classes,) int64. Learned rows per class.
    adwin_detectors : (classes + 1,) `adwin.DETECTOR`. All rows first, then each true class.
    deferred_alarms : (classes,) `DEFERRED_ALARM`
    cusum_detectors : (len(CUSUM_ODDS_RATIOS),) `CUSUM_DETECTOR`
    """

    counters: Annotated[StructuredArray, Stored("counters")]
    class_counts: Annotated[Int64Array, Stored("class_counts")]
    adwin_detectors: Annotated[StructuredArray, Stored("adwin_detectors")]
    deferred_alarms: Annotated[StructuredArray, Stored("deferred_alarms")]
    cusum_detectors: Annotated[StructuredArray, Stored("cusum_detectors")]


def allocate_scoring_state(class_count: int) -> ScoringState:
    return ScoringState(
        counters=np.zeros(1, COUNTERS),
        class_counts=np.zeros(class_count, np.int64),
        adwin_detectors=np.zeros(class_count + 1, adwin.DETECTOR),
        deferred_alarms=np.zeros(class_count, DEFERRED_ALARM),
        cusum_detectors=np.zeros(len(CUSUM_ODDS_RATIOS), CUSUM_DETECTOR),
    )


def predict_baselines(
    state: ScoringState, true_labels: Int64Array, predictions: Int64Array
) -> None:
    """Predict each row with both baselines, then update them with its label.

    Parameters
    ----------
    true_labels : (rows,) int64. Class indices, or `NO_LABEL` for rows that are not learned.
    predictions : (rows, 2) int64, output. The last class and the majority class, or -1.
    """
    counters, class_counts = state.counters[0], state.class_counts
    for row, label in enumerate(true_labels):
        predictions[row, 0] = counters.last_class - 1
        predictions[row, 1] = counters.majority_class - 1
        if label != NO_LABEL:
            class_counts[label] += 1
            counters.last_class = label + 1
            majority_class = counters.majority_class - 1
            if majority_class < 0 or class_counts[label] > class_counts[majority_class]:
                counters.majority_class = label + 1


def detect_error_drift(
    state: ScoringState, true_labels: Int64Array, error_mask: BoolArray, alarms: Float64Array
) -> int:
    """Update the overall and per-class detectors, and return the number of alarms written.

    Parameters
    ----------
    true_labels : (rows,) int64. Class indices.
    error_mask : (rows,) bool. Whether the emitted prediction was wrong.
    alarms : (2 * rows + classes, 4) float64, output. Row index, class index or `ALL_CLASSES`,
        error rate before, error rate after.
    """
    counters = state.counters[0]
    alarm_count = 0
    for row, label in enumerate(true_labels):
        counters.scored_count += 1
        is_error = error_mask[row]
        error_before, error_after = _update_overall_detectors(state, is_error)
        if error_after > error_before:
            if counters.scored_count >= counters.cooldown_until:
                _write_alarm(alarms[alarm_count], row, ALL_CLASSES, error_before, error_after)
                alarm_count += 1
            counters.cooldown_until = counters.scored_count + COOLDOWN_ROWS
            _reset_detectors(state)

        detector, deferred = state.adwin_detectors[label + 1], state.deferred_alarms[label]
        # ADWIN can only signal when it closes a bucket, so other rows skip the division.
        closes_bucket = detector.open_rows == adwin.BUCKET_ROWS - 1
        error_before = adwin.get_error_rate(detector) if closes_bucket else 0.0
        if adwin.update_detector(detector, is_error, ADWIN_DELTA / 10):
            if counters.scored_count >= max(counters.cooldown_until, deferred.cooldown_until):
                deferred.due_at = counters.scored_count + COOLDOWN_ROWS
                deferred.error_before = error_before
                deferred.error_after = _estimate_error_after_change(detector, error_before)
                counters.next_alarm_at = counters.next_alarm_at or deferred.due_at
            deferred.cooldown_until = counters.scored_count + 2 * COOLDOWN_ROWS
            adwin.reset_detector(detector)
        if counters.scored_count == counters.next_alarm_at:
            alarm_count = _write_due_alarms(state, alarms, alarm_count, row)
    return alarm_count


@jit_inline
def _update_overall_detectors(state: ScoringState, is_error: bool) -> tuple[float, float]:
    """Return the error rate before and after a detected increase, or (0, 0).

    ADWIN detects small, persistent increases. A model can recover from a large increase within
    50 rows, before ADWIN's bound is reached, so CUSUM detectors (Page 1954) cover short bursts.
    """
    detector = state.adwin_detectors[0]
    reference_error = adwin.get_error_rate(detector)
    for cusum in state.cusum_detectors:
        if detector.rows < MIN_REFERENCE_ROWS:
            break
        cusum.statistic += is_error * cusum.error_increment - cusum.row_decrement
        cusum.row_count += 1
        cusum.error_count += is_error
        if cusum.statistic <= 0.0:
            cusum.statistic = cusum.row_count = cusum.error_count = 0
        elif cusum.statistic > CUSUM_THRESHOLD:
            return reference_error, cusum.error_count / cusum.row_count
    if adwin.update_detector(detector, is_error, ADWIN_DELTA):
        return reference_error, _estimate_error_after_change(detector, reference_error)
    if detector.open_rows == 0:
        # Use an upper confidence bound, or a window with few errors by chance would raise alarms.
        error_bound = detector.error_count + 2.0 * math.sqrt(detector.error_count) + 2.0
        error_rate = min(max(error_bound / detector.rows, MIN_REFERENCE_ERROR_RATE), 1.0)
        for index, cusum in enumerate(state.cusum_detectors):
            odds_ratio = CUSUM_ODDS_RATIOS[index]
            cusum.error_increment = math.log(odds_ratio)
            cusum.row_decrement = math.log1p(error_rate * (odds_ratio - 1.0))
    return 0.0, 0.0


@jit_noinline
def _reset_detectors(state: ScoringState) -> None:
    for detector in state.adwin_detectors:
        adwin.reset_detector(detector)
    for deferred in state.deferred_alarms:
        deferred.due_at = 0
    for cusum in state.cusum_detectors:
        cusum.statistic = cusum.row_count = cusum.error_count = 0


@jit_inline
def _write_alarm(
    alarm: Float64Array, row: int, class_index: int, error_before: float, error_after: float
) -> None:
    alarm[0], alarm[1], alarm[2], alarm[3] = row, class_index, error_before, error_after


@jit_noinline
def _write_due_alarms(state: ScoringState, alarms: Float64Array, alarm_count: int, row: int) -> int:
    """Write the deferred alarms that are due at `row`, and return the new alarm count."""
    counters = state.counters[0]
    counters.next_alarm_at = 0
    for class_index, deferred in enumerate(state.deferred_alarms):
        if deferred.due_at == counters.scored_count:
            alarm = alarms[alarm_count]
            _write_alarm(alarm, row, class_index, deferred.error_before, deferred.error_after)
            alarm_count += 1
        elif deferred.due_at > counters.scored_count:
            counters.next_alarm_at = min(counters.next_alarm_at or deferred.due_at, deferred.due_at)
    return alarm_count


@jit_noinline
def _estimate_error_after_change(detector: StructuredScalar, error_before: float) -> float:
    """Return the error rate of the window suffix that exceeds `error_before` most significantly.

    ADWIN drops as few buckets as it can, so its window still has rows from before the change.
    """
    row_count = error_count = best_score = 0.0
    error_rate = adwin.get_error_rate(detector)
    for bucket in range(detector.n_buckets - 1, -1, -1):
        row_count += detector.bucket_rows[bucket]
        error_count += detector.bucket_error_counts[bucket]
        score = (error_count - error_before * row_count) / row_count**0.5
        if score > best_score:
            best_score, error_rate = score, error_count / row_count
    return error_rate
