"""Conversions from error rates to vote weights. They accept scalars and arrays."""

from typing import Any

import numpy as np


def compute_error_odds(error: Any) -> Any:
    """Return error / (1 - error), with `error` capped at 0.5."""
    error = np.minimum(error, 0.5)
    return error / (1.0 - error)


def compute_log_odds_weight(error_odds: Any, odds_floor: float) -> Any:
    """Return log(1 / odds), with `error_odds` clipped to [`odds_floor`, 1]."""
    return np.log(1.0 / np.minimum(np.maximum(error_odds, odds_floor), 1.0))
