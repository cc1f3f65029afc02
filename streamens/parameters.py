"""Validated constructor parameters, and construction of registered classes by name."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, dataclass_transform

import msgspec
import numpy as np
from river import base

from streamens.errors import ConfigError, quote_value

UnitFraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
Rate = Annotated[float, msgspec.Meta(gt=0, lt=1)]
ByteBudget = Annotated[int, msgspec.Meta(ge=1024, le=1 << 30)]


@dataclass_transform(kw_only_default=True, eq_default=False)
class Parameterized(base.Base):
    """A class whose annotated attributes are keyword parameters, validated on construction.

    A subclass redeclares only the defaults that it changes. `name` is the class's registry key.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, kw_only=True, eq=False, repr=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            try:
                validated = msgspec.convert(
                    value.item() if isinstance(value, np.generic) else value, field.type
                )
            except msgspec.ValidationError as error:
                raise ConfigError(
                    f"{self.name}: {field.name} = {quote_value(value)} is not allowed: {error}"
                ) from None
            setattr(self, field.name, validated)

    @classmethod
    def get_parameter_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]

    def get_parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_parameter_names()}


def create_by_name[Instance: Parameterized](
    registry: Mapping[str, type[Instance]],
    description: str,
    name: object,
    parameters: Mapping[str, Any],
) -> Instance:
    """Construct `registry[name]`. `description`, such as "model", is used in error messages."""
    if not isinstance(name, str) or name not in registry:
        suggestion = format_suggestion(name, registry)
        raise ConfigError(f"there is no {description} {quote_value(name)}; {suggestion}")
    parameter_names = registry[name].get_parameter_names()
    for key in parameters:
        if key not in parameter_names:
            suggestion = format_suggestion(key, parameter_names)
            raise ConfigError(f"{name} has no parameter {quote_value(key)}; {suggestion}")
    return registry[name](**parameters)


def format_suggestion(invalid_name: object, valid_names: Iterable[str]) -> str:
    """Return message text with the closest match to `invalid_name` and all `valid_names`."""
    valid_names = list(valid_names)
    close_matches = difflib.get_close_matches(str(invalid_name).lower(), valid_names, n=1)
    listing = "choose from " + ", ".join(valid_names)
    return f"did you mean {close_matches[0]!r}? Otherwise {listing}" if close_matches else listing
