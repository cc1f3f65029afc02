"""Validation of feature values, feature names, labels and weights."""

import decimal
import math
import numbers
from typing import Any

import numpy as np

from streamens.errors import BadRecordError, quote_value

type Label = bool | int | float | str
type FeatureName = Any

# Larger values count as missing, so that squares and their sums cannot overflow float64.
MAX_MAGNITUDE = 1e100
MIN_WEIGHT, MAX_WEIGHT = 1e-12, 1e12
MAX_NAME_LENGTH = 1000

_NUMBER_TYPES = (float, int, numbers.Real, np.bool_, decimal.Decimal)
_NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType")


def read_value(name: FeatureName, value: object, as_category: bool) -> float | str | None:
    """Return `value` as a float, as a category string, or as None if it is missing."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, _NUMBER_TYPES):
        try:
            number = float(value)
        except OverflowError, ValueError:
            return None
        if not abs(number) <= MAX_MAGNITUDE:
            return None
        return _format_category(value) if as_category else number
    if type(value).__name__ in _NULL_TYPE_NAMES:
        return None
    raise BadRecordError(
        "bad_value",
        f"feature {quote_value(name)} holds a {type(value).__name__}, not a number, text or None",
    )


def _format_category(number: Any) -> str:
    """Format a number as a category. 1 and 1.0 are equal, because data frames convert them."""
    return str(int(number)) if number == int(number) else repr(float(number))


def read_name(name: object) -> FeatureName:
    """Validate a feature name, and return it in types that a snapshot can store."""
    if isinstance(name, tuple):
        return tuple(map(read_name, name))
    scalar = _to_builtin_scalar(name)
    if scalar is None:
        raise BadRecordError(
            "bad_name",
            f"feature name {quote_value(name)} is not a number, a tuple, "
            f"or text of up to {MAX_NAME_LENGTH} characters",
        )
    return scalar


def read_label(label: object) -> Label:
    """Validate a label, and return it as a built-in scalar."""
    scalar = _to_builtin_scalar(label)
    if scalar is None:
        raise BadRecordError(
            "bad_label",
            f"label {quote_value(label)} is not a boolean, a finite number, "
            f"or text of up to {MAX_NAME_LENGTH} characters",
        )
    return scalar


def _to_builtin_scalar(value: object) -> Label | None:
    """Return `value` as a bool, int, finite float or str of limited length, or else None."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str):
        return value if len(value) <= MAX_NAME_LENGTH else None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def read_weight(weight: object) -> float:
    """Validate a row weight. A weight below `MIN_WEIGHT` becomes 0, so its row is not learned."""
    number = (
        math.nan if isinstance(weight, str) or not isinstance(weight, _NUMBER_TYPES) else weight
    )
    if not 0 <= number <= MAX_WEIGHT:  # type: ignore[operator]
        raise BadRecordError(
            "bad_weight", f"weight {quote_value(weight)} is not a number from 0 to {MAX_WEIGHT:g}"
        )
    return float(number) if number >= MIN_WEIGHT else 0.0  # type: ignore[operator]
