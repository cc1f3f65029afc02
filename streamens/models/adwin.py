"""ADWIN (Bifet and Gavalda 2007) over a stream of 0/1 errors. It reports only increases.

Every function takes one `DETECTOR` record, which it may update in place.
"""

import math

from streamens.jit.arrays import StructuredScalar
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.storage.arrays import create_stored_dtype

# The size of the smallest bucket, and the number of rows between tests for a change.
BUCKET_ROWS = 32
BUCKETS_PER_SIZE = 5
N_BUCKET_SIZES = 12  # This limits the window to about 650,000 rows.
_MAX_BUCKETS = BUCKETS_PER_SIZE * N_BUCKET_SIZES + 1

# Buckets are ordered oldest first. Inputs are 0 or 1, so their variance follows from their mean.
DETECTOR = create_stored_dtype(
    bucket_rows=("bucket_rows", "i4", (_MAX_BUCKETS,)),
    bucket_error_counts=("bucket_error_counts", "i4", (_MAX_BUCKETS,)),
    n_buckets=("n_buckets", "i4"),
    # Totals over the closed buckets.
    rows=("rows", "i4"),
    error_count=("error_count", "i4"),
    # The bucket that is being filled.
    open_rows=("open_rows", "i4"),
    open_error_count=("open_error_count", "i4"),
)


@jit_inline
def update_detector(detector: StructuredScalar, is_wrong: bool, delta: float) -> bool:
    """Add one outcome. Return whether the window shrank because the error rate increased."""
    detector.open_rows += 1
    detector.open_error_count += is_wrong
    return _close_bucket(detector, delta) if detector.open_rows == BUCKET_ROWS else False


@jit_inline
def get_error_rate(detector: StructuredScalar) -> float:
    return float(detector.error_count / max(detector.rows, 1))


@jit_inline
def reset_detector(detector: StructuredScalar) -> None:
    detector.n_buckets = detector.rows = detector.error_count = 0
    detector.open_rows = detector.open_error_count = 0


@jit_noinline
def _close_bucket(detector: StructuredScalar, delta: float) -> bool:
    detector.bucket_rows[detector.n_buckets] = detector.open_rows
    detector.bucket_error_counts[detector.n_buckets] = detector.open_error_count
    detector.n_buckets += 1
    detector.rows += detector.open_rows
    detector.error_count += detector.open_error_count
    detector.open_rows = detector.open_error_count = 0
    _merge_excess_buckets(detector)

    error_before = get_error_rate(detector)
    has_shrunk = False
    while _has_change(detector, delta):
        _drop_oldest_bucket(detector)
        has_shrunk = True
    return has_shrunk and get_error_rate(detector) > error_before


@jit_inline
def _merge_excess_buckets(detector: StructuredScalar) -> None:
    sizes = detector.bucket_rows
    newest = detector.n_buckets - 1
    while newest >= BUCKETS_PER_SIZE and sizes[newest - BUCKETS_PER_SIZE] == sizes[newest]:
        oldest = newest - BUCKETS_PER_SIZE
        if sizes[oldest] == BUCKET_ROWS << (N_BUCKET_SIZES - 1):
            _drop_oldest_bucket(detector)
            return
        sizes[oldest + 1] += sizes[oldest]
        detector.bucket_error_counts[oldest + 1] += detector.bucket_error_counts[oldest]
        _remove_bucket(detector, oldest)
        newest = oldest


@jit_inline
def _drop_oldest_bucket(detector: StructuredScalar) -> None:
    detector.rows -= detector.bucket_rows[0]
    detector.error_count -= detector.bucket_error_counts[0]
    _remove_bucket(detector, 0)


@jit_inline
def _remove_bucket(detector: StructuredScalar, index: int) -> None:
    detector.n_buckets -= 1
    for bucket in range(index, detector.n_buckets):
        detector.bucket_rows[bucket] = detector.bucket_rows[bucket + 1]
        detector.bucket_error_counts[bucket] = detector.bucket_error_counts[bucket + 1]


@jit_inline
def _has_change(detector: StructuredScalar, delta: float) -> bool:
    error = get_error_rate(detector)
    variance = error * (1.0 - error)
    confidence = math.log(2.0 * math.log(detector.rows) / delta)
    old_rows = old_error_count = 0.0
    for bucket in range(detector.n_buckets - 1):
        old_rows += detector.bucket_rows[bucket]
        old_error_count += detector.bucket_error_counts[bucket]
        new_rows = detector.rows - old_rows
        # The difference in error rate times both row counts. Most split points fail this looser
        # bound, which needs no division.
        scaled_gap = old_error_count * detector.rows - old_rows * detector.error_count
        loose_bound = 2.0 * variance * confidence * detector.rows * old_rows * new_rows
        if scaled_gap * scaled_gap <= loose_bound:
            continue
        gap = abs(scaled_gap) / (old_rows * new_rows)
        bound_scale = confidence * (1.0 / (old_rows - 4.0) + 1.0 / (new_rows - 4.0))
        excess = gap - bound_scale * (2.0 / 3.0)
        if excess > 0.0 and excess * excess > 2.0 * variance * bound_scale:
            return True
    return False
