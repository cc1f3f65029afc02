"""The encoding of categories for trees: a bit for subset splits, and a profile for thresholds.

A leaf's sample covers few of the categories of a high-cardinality feature. A category's profile is
its decaying class weights over the previously learned rows. A threshold on the profile's top class
and that class's fraction partitions all categories, and adapts as the profiles change.
"""

import math

from streamens.jit.arrays import Float32Array, Int64Array
from streamens.jit.compilation import jit_inline
from streamens.members.combining import find_top_class
from streamens.members.tree.arrays import CATEGORY_BITS

PROFILE_DECAY = 0.97
PROFILE_LEVELS = 1024


@jit_inline
def encode_category(
    profiles: Float32Array, category_bits: Int64Array, code: int, n_classes: int
) -> float:
    """Encode category `code` as an integer-valued float, or as NaN if it has not been learned.

    From high to low, its digits are the top class, that class's quantized fraction, and the subset
    mask bit. `profiles` is float32 (categories, classes), and `category_bits` is int64
    (categories,).
    """
    if code >= len(category_bits) or category_bits[code] == 0:
        return math.nan
    profile = profiles[code]
    top_class = find_top_class(profile, n_classes)
    total = 0.0
    for label in range(n_classes):
        total += profile[label]
    level = int(profile[top_class] / total * (PROFILE_LEVELS - 1))
    return float((top_class * PROFILE_LEVELS + level) * CATEGORY_BITS + category_bits[code] - 1)


@jit_inline
def update_category_profile(
    profile: Float32Array, n_classes: int, label: int, weight: float
) -> None:
    """Decay `profile`, float32 (classes,), and add `weight` to class `label`."""
    for index in range(n_classes):
        profile[index] = profile[index] * PROFILE_DECAY + 1e-20
    profile[label] += weight
