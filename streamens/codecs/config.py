"""The `[data]` table: the role of each column."""

from typing import Annotated, Literal

from pydantic import Field

from streamens.data.classes import MAX_CLASSES
from streamens.settings import STRING_AS_LIST, ConfigSection, Names

_Classes = Annotated[
    list[bool | int | float | str], STRING_AS_LIST, Field(min_length=2, max_length=MAX_CLASSES)
]


class DataConfig(ConfigSection):
    id: str | None = None
    label: str | None = None
    classes: _Classes | None = None
    time: str | None = None
    label_time: str | None = None
    time_format: str | None = None
    weight: str | None = None
    features: Names | None = None
    ignore: Names = Field(default_factory=list)
    categorical: Names = Field(default_factory=list)
    decimal: Literal[".", ","] | None = None
