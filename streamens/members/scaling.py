"""Running estimates of a numeric feature's mean and variance that are robust to outliers."""

import math

from streamens.jit.arrays import StructuredScalar
from streamens.jit.compilation import jit_inline
from streamens.members.combining import insert_sorted
from streamens.storage.arrays import create_stored_dtype

WARMUP_VALUE_COUNT = 16
MIN_VALUE_COUNT = 3  # An outlier cannot be identified among fewer values.
CLIP_STANDARD_DEVIATIONS = 8.0
MAX_EFFECTIVE_COUNT = 2000

SCALE_DTYPE = create_stored_dtype(
    count=("count", "i8"),
    running_mean=("running_mean", "f8"),  # `np.record.mean` would shadow a field "mean"
    variance=("variance", "f8"),
    # Never decreases after warm-up, or a sparse feature's rare values would be clipped to zero.
    clip_radius=("clip_radius", "f8"),
    warmup_values=("warmup_values", "f8", (WARMUP_VALUE_COUNT,)),  # ascending
)


@jit_inline
def clip_value(scale: StructuredScalar, value: float) -> float:
    """Clip `value` to the mean plus or minus `clip_radius` of `scale`, a SCALE_DTYPE record."""
    clip_radius = (
        scale.clip_radius if scale.clip_radius > 0.0 else max(abs(scale.running_mean), 1.0)
    )
    return float(
        min(max(value, scale.running_mean - clip_radius), scale.running_mean + clip_radius)
    )


@jit_inline
def standardize_value(scale: StructuredScalar, value: float) -> float:
    """Return the clipped z-score of `value`, or 0 if it is NaN or the variance is 0."""
    if value != value or scale.variance == 0.0:
        return 0.0
    z_score = float(value - scale.running_mean) / math.sqrt(scale.variance)
    return min(max(z_score, -CLIP_STANDARD_DEVIATIONS), CLIP_STANDARD_DEVIATIONS)


@jit_inline
def update_scale(scale: StructuredScalar, value: float) -> None:
    """Update `scale`, a SCALE_DTYPE record, with `value`. NaN is ignored.

    During warm-up the estimates come from a trimmed range. After it they are moving averages of
    clipped values.
    """
    if value != value:
        return
    scale.count += 1
    if scale.count > WARMUP_VALUE_COUNT:
        rate = 1.0 / min(scale.count, MAX_EFFECTIVE_COUNT)
        deviation = clip_value(scale, value) - scale.running_mean
        scale.running_mean += rate * deviation
        variance = (1.0 - rate) * (scale.variance + rate * deviation * deviation)
        scale.variance = variance if variance > 1e-200 else 0.0
        scale.clip_radius = max(
            scale.clip_radius, CLIP_STANDARD_DEVIATIONS * math.sqrt(scale.variance)
        )
        return
    insert_sorted(scale.warmup_values, scale.count - 1, value)
    if scale.count >= MIN_VALUE_COUNT:
        n_trimmed = 1 + scale.count // 12
        low, high = scale.warmup_values[n_trimmed], scale.warmup_values[scale.count - 1 - n_trimmed]
        scale.running_mean = (low + high) / 2.0
        scale.variance = ((high - low) / 2.0) ** 2
        scale.clip_radius = CLIP_STANDARD_DEVIATIONS * math.sqrt(scale.variance)
