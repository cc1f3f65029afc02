"""The config tables that the pipeline reads."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from streamens.codecs.config import DataConfig
from streamens.errors import ConfigError
from streamens.pipeline.declared_classes import DeclaredClasses
from streamens.settings import STRING_AS_LIST, ConfigSection, Seconds


class LabelsConfig(ConfigSection):
    topics: Annotated[list[str], STRING_AS_LIST] = Field(default_factory=list)
    value: bool | int | float | str | None = None
    wait: Seconds | None = None
    default: bool | int | float | str | None = None
    learn_early: bool = True
    max_waiting: Annotated[int, Field(ge=1)] = 1_200_000
    max_waiting_bytes: Annotated[int, Field(ge=1)] = 1 << 30
    max_correctable: Annotated[int, Field(ge=0)] = 500_000
    remember: Annotated[int, Field(ge=0)] = 100_000

    @pydantic.model_validator(mode="after")
    def _check_dependent_keys(self) -> Self:
        if self.default is not None and self.wait is None:
            raise ValueError("`default` needs `wait`, the time after which a row gets that label")
        if self.value is not None and not self.topics:
            raise ValueError("`value` needs `topics`, the topics whose records get that label")
        return self


class DecisionConfig(ConfigSection):
    positive_class: bool | int | float | str = Field(alias="class")
    threshold: Annotated[float, Field(gt=0, lt=1)]


class LearningConfig(ConfigSection):
    """The tables that a pipeline needs, independent of its source and sink."""

    data: DataConfig = Field(default_factory=DataConfig)
    labels: LabelsConfig = Field(default_factory=LabelsConfig)
    decision: DecisionConfig | None = None
    model: dict[str, Any] = Field(default_factory=dict)

    @pydantic.model_validator(mode="after")
    def _check_labels_are_declared(self) -> Self:
        labels = {
            "[labels] default": self.labels.default,
            "[labels] value": self.labels.value,
            "[decision] class": self.decision.positive_class if self.decision else None,
        }
        for key, label in labels.items():
            if label is not None and label not in DeclaredClasses(self.data.classes):
                raise ValueError(f"{key} = {label!r} is not in [data] classes")
        return self

    def check_event_time_available(self, source_has_times: bool) -> None:
        """Raise `ConfigError` if `labels.wait` is set and the records have no event time."""
        if self.labels.wait is not None and self.data.time is None and not source_has_times:
            raise ConfigError("[labels] wait needs [data] time, since the source has no timestamps")
