"""A scenario's `[[expect]]` tables: bounds on the metrics of `replay --json`."""

import functools
from typing import Any, Self

import pydantic

from streamens.errors import ConfigError, quote_value
from streamens.pipeline.summary import JsonObject
from streamens.settings import ConfigSection


class Expectation(ConfigSection):
    """Bounds on one metric, for the model named `model` or else for all models.

    `figure` is the metric's dotted path, such as "recent.accuracy" or "classes.up.recall".
    A path that ends at a list stands for the list's length.
    """

    figure: str
    model: str | None = None
    min: float | None = None
    max: float | None = None

    @pydantic.model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("set `min` or `max`")
        return self

    def find_violation(self, metrics: JsonObject) -> str | None:
        """Return a message if the metric is null or out of bounds in `metrics`, or else None."""
        value = _get_metric(metrics, self.figure)
        if value is None:
            return f"{self.figure} has no value"
        if self.min is not None and value < self.min:
            return f"{self.figure} is {value:.4g}, below {self.min:g}"
        if self.max is not None and value > self.max:
            return f"{self.figure} is {value:.4g}, above {self.max:g}"
        return None


def _get_metric(metrics: JsonObject, path: str) -> float | None:
    try:
        value: Any = functools.reduce(_get_child, path.split("."), metrics)
        if value is None:
            return None
        return float(len(value) if isinstance(value, list) else value)
    except KeyError, TypeError, ValueError:
        raise ConfigError(
            f"figure = {quote_value(path)} is not a numeric metric of `replay --json`"
        ) from None


def _get_child(parent: Any, key: str) -> Any:
    if isinstance(parent, list):  # Per-class metrics are selected by class label.
        return next((item for item in parent if str(item["class"]).lower() == key.lower()), None)
    return parent and parent[key]
