"""Resetting what a model has learned about evicted categories, before their codes are reused."""

import numpy as np

from streamens.jit.arrays import Int64Array

# By stored name, the axis of an array that category codes index. Zero is the unlearned state.
CATEGORY_AXES = {
    "category_bins": 0,
    "category_bits": 0,
    "category_coefficients": 1,
    "category_embedding_rows": 0,
    "category_profiles": 0,
    "category_row_counts": 0,
    "category_statistics": 0,
    "category_weights": 1,
}


def reset_categories(state: object, codes: Int64Array) -> None:
    """Zero `codes` in the arrays of `CATEGORY_AXES`, which `state` must hold as views."""
    if isinstance(state, list):
        for item in state:
            reset_categories(item, codes)
    elif isinstance(state, dict):
        for name, value in state.items():
            if name in CATEGORY_AXES and isinstance(value, np.ndarray):
                by_code = value.swapaxes(0, CATEGORY_AXES[name])
                by_code[codes[codes < len(by_code)]] = 0
            else:
                reset_categories(value, codes)
