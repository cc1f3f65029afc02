"""One model's result, as the page, the terminal table and `replay --json` show it."""

import msgspec
from msgspec import Struct

from streamens.evaluation.summary import Interval, QualityMetrics
from streamens.pipeline.summary import JsonObject, PipelineSummary, RunSummary


class DetectionMetrics(Struct, frozen=True, kw_only=True):
    """Drift alarms against a scenario's true drifts. With several seeds, each is a mean."""

    missed_drifts: float
    false_alarms: float
    detection_delay: float | None  # mean rows from a drift to its alarm


class SeedStatistics(Struct, frozen=True, kw_only=True):
    """The variation between runs that differ only in their seed."""

    standard_deviations: dict[str, float | None]  # by the metric's JSON key
    seeds: list[int | None]
    accuracies: list[float | None]


class AccuracyDifference(Struct, frozen=True, kw_only=True):
    """A model's accuracy minus that of the most accurate model, on the same rows."""

    best_model: str = msgspec.field(name="model")
    difference: float
    interval: Interval | None


class ModelResult(Struct, frozen=True, kw_only=True):
    """A summary and what a comparison adds to it. `name` is the title of its column or section."""

    name: str
    summary: PipelineSummary
    detection: DetectionMetrics | None = None
    seed_statistics: SeedStatistics | None = None
    failed_expectations: list[str] = msgspec.field(default_factory=list)
    versus_best: AccuracyDifference | None = None

    @property
    def quality(self) -> QualityMetrics:
        """The quality metrics over the entire stream."""
        return self.summary.evaluation.overall

    @property
    def rows_per_second(self) -> float | None:
        """The throughput of a replay, or None for the service."""
        return self.summary.rows_per_second if isinstance(self.summary, RunSummary) else None

    def to_json_object(self) -> JsonObject:
        """Return the result as built-in types: a line of `replay --json`, plus "curve"."""
        output = self.summary.to_json_object()
        if self.detection is not None:
            output |= msgspec.to_builtins(self.detection)
        if (statistics := self.seed_statistics) is not None:
            output |= {f"{key}_std": std for key, std in statistics.standard_deviations.items()}
            output |= {"seeds": statistics.seeds, "accuracies": statistics.accuracies}
        output["failed"] = self.failed_expectations
        if self.versus_best is not None:
            output["versus_best"] = msgspec.to_builtins(self.versus_best)
        return output
