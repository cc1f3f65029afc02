"""Kernels for feature drift: window quantiles, distances between them, and the reporting rule.

A window summary is a float64 vector of `QUANTILE_COUNT` quantiles followed by the missing rate.
"""

import math

from streamens.jit.arrays import Float64Array, StructuredArray, create_record_dtype
from streamens.jit.compilation import jit_inline
from streamens.storage.arrays import create_stored_dtype

QUANTILE_COUNT = 32
MISSING_RATE_INDEX = QUANTILE_COUNT
SUMMARY_LENGTH = QUANTILE_COUNT + 1
# A window with fewer non-missing values has too much sampling noise to be compared.
MIN_VALUE_COUNT = 200
# Effect sizes are in [0, 1]. Shifting a normal distribution by one standard deviation gives 0.38.
DRIFT_THRESHOLD = 0.25
# A missing rate has less sampling noise than a distribution, so its threshold is only 0.15.
MISSING_RATE_SCALE = DRIFT_THRESHOLD / 0.15
# The number of consecutive windows that confirms a drift, and the number that ends it.
CONFIRMATION_WINDOWS = 2
RANK_SCORE_DECAY = 0.99

# Snapshots store indices into this tuple, so new directions must be appended.
DIRECTIONS = (None, "up", "down", "stuck", "mix", "missing", "present")
UP, DOWN, STUCK, MIX, MISSING, PRESENT = range(1, len(DIRECTIONS))

# The drift state of one feature.
DRIFT_STATE_DTYPE = create_stored_dtype(
    effect_size=("effect_size", "f8"),  # between the reference and the latest window
    direction=("direction", "i8"),
    missing_rate=("missing_rate", "f8"),
    drift_window_count=("drift_window_count", "i8"),  # since the threshold was exceeded
    stable_window_count=("stable_window_count", "i8"),  # consecutive, after a reported drift
    rank_score=("rank_score", "f8"),  # the decaying maximum of `effect_size` during drifts
    last_drift_row=("last_drift_row", "i8"),
    last_drift_size=("last_drift_size", "f8"),
    last_drift_direction=("last_drift_direction", "i8"),  # 0 until the first drift
)
# One feature's latest window, compared with its reference window and its previous window.
COMPARISON_DTYPE = create_record_dtype(
    ("state_index", "i8"),
    ("direction", "i8"),
    ("reference_distance", "f8"),
    ("previous_distance", "f8"),
    ("missing_rate", "f8"),
    ("reference_missing_rate", "f8"),
    ("previous_missing_rate", "f8"),
    ("drift_detected", "?"),  # output of `update_drift_states`
    ("replace_reference", "?"),  # output of `update_drift_states`
)


def summarize_windows(sorted_windows: Float64Array, summaries: Float64Array) -> None:
    """Compute each window's summary. Quantiles are NaN below `MIN_VALUE_COUNT` values.

    Parameters
    ----------
    sorted_windows
        float64 (features, window rows). Each row is in ascending order, with NaN last.
    summaries
        float64 (features, SUMMARY_LENGTH). Output.
    """
    for feature in range(len(sorted_windows)):
        values, summary = sorted_windows[feature], summaries[feature]
        value_count = len(values)
        while value_count and math.isnan(values[value_count - 1]):
            value_count -= 1
        for quantile in range(QUANTILE_COUNT):
            rank = int((quantile + 0.5) / QUANTILE_COUNT * value_count)
            summary[quantile] = values[rank] if value_count >= MIN_VALUE_COUNT else math.nan
        summary[MISSING_RATE_INDEX] = 1 - value_count / len(values)


def compare_summaries(
    reference_summaries: Float64Array,
    previous_summaries: Float64Array,
    current_summaries: Float64Array,
    comparisons: StructuredArray,
) -> None:
    """Compare each feature's current summary with its reference and previous summaries.

    Parameters
    ----------
    reference_summaries, previous_summaries, current_summaries
        float64 (at least `len(comparisons)`, SUMMARY_LENGTH).
    comparisons
        COMPARISON_DTYPE (features,). Output: the direction, distances and missing rates.
    """
    for feature in range(len(comparisons)):
        comparison, current = comparisons[feature], current_summaries[feature]
        reference, previous = reference_summaries[feature], previous_summaries[feature]
        comparison.reference_distance, direction = _compute_ks_distance(reference, current)
        comparison.direction = STUCK if current[0] == current[QUANTILE_COUNT - 1] else direction
        comparison.previous_distance = _compute_ks_distance(previous, current)[0]
        comparison.missing_rate = current[MISSING_RATE_INDEX]
        comparison.reference_missing_rate = reference[MISSING_RATE_INDEX]
        comparison.previous_missing_rate = previous[MISSING_RATE_INDEX]


@jit_inline
def _compute_ks_distance(before: Float64Array, after: Float64Array) -> tuple[float, int]:
    """Return the Kolmogorov-Smirnov distance between two summaries, and `UP` or `DOWN`."""
    if math.isnan(before[0]) or math.isnan(after[0]):
        return 0.0, DOWN
    before_rank = after_rank = max_up_gap = max_down_gap = 0
    while before_rank < QUANTILE_COUNT and after_rank < QUANTILE_COUNT:
        value = min(before[before_rank], after[after_rank])
        while before_rank < QUANTILE_COUNT and before[before_rank] == value:
            before_rank += 1
        while after_rank < QUANTILE_COUNT and after[after_rank] == value:
            after_rank += 1
        max_up_gap = max(max_up_gap, before_rank - after_rank)
        max_down_gap = max(max_down_gap, after_rank - before_rank)
    return max(max_up_gap, max_down_gap) / QUANTILE_COUNT, UP if max_up_gap > max_down_gap else DOWN


def update_drift_states(states: StructuredArray, comparisons: StructuredArray, row: int) -> None:
    """Advance the drift state of each compared feature by one window.

    A drift is reported once, after `CONFIRMATION_WINDOWS` consecutive windows whose effect size
    reaches `DRIFT_THRESHOLD`. The reference is replaced after as many consecutive windows that
    are within the threshold of their previous window; only then can another drift be reported.

    Parameters
    ----------
    states
        DRIFT_STATE_DTYPE (features,). Updated in place.
    comparisons
        COMPARISON_DTYPE (compared features,). Output: `drift_detected` and `replace_reference`.
    row
        The stream index of the window's last row.
    """
    for comparison in comparisons:
        state, missing_rate = states[comparison.state_index], comparison.missing_rate
        state.effect_size, state.direction = comparison.reference_distance, comparison.direction
        state.missing_rate = missing_rate
        missing_rate_change = missing_rate - comparison.reference_missing_rate
        if abs(missing_rate_change) * MISSING_RATE_SCALE > state.effect_size:
            state.effect_size = min(abs(missing_rate_change) * MISSING_RATE_SCALE, 1.0)
            state.direction = MISSING if missing_rate_change > 0 else PRESENT
        missing_distance = abs(missing_rate - comparison.previous_missing_rate) * MISSING_RATE_SCALE
        is_stable = max(comparison.previous_distance, missing_distance) < DRIFT_THRESHOLD

        is_reported = state.drift_window_count >= CONFIRMATION_WINDOWS
        is_drifting = state.effect_size >= DRIFT_THRESHOLD or is_reported
        state.drift_window_count = state.drift_window_count + 1 if is_drifting else 0
        state.stable_window_count = (
            state.stable_window_count + 1 if is_reported and is_stable else 0
        )
        state.rank_score *= RANK_SCORE_DECAY
        comparison.drift_detected = state.drift_window_count == CONFIRMATION_WINDOWS
        if comparison.drift_detected:
            state.last_drift_row, state.last_drift_size = row, state.effect_size
            state.last_drift_direction = state.direction
        if state.drift_window_count >= CONFIRMATION_WINDOWS:
            state.rank_score = max(state.rank_score, state.effect_size)
        comparison.replace_reference = state.stable_window_count == CONFIRMATION_WINDOWS
        if comparison.replace_reference:
            state.drift_window_count = state.stable_window_count = 0
