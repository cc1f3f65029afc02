"""Conversion of Arrow float columns to NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def convert_float_columns(batch: Any) -> dict[str, NDArray[np.floating]]:
    """Return each column of a record batch of floats as an array, with NaN for null."""
    if not batch.num_columns:
        return {}
    # `Array.to_numpy` imports pandas if it is installed, which takes half a second.
    matrix = np.asarray(batch.to_tensor(null_to_nan=True, row_major=False))
    return dict(zip(batch.schema.names, matrix.T, strict=True))
