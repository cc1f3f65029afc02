"""A point-in-time summary of a pipeline.

A field's `name=` is its key in `replay --json`. The keys and their order are public.
"""

from typing import Any

import msgspec
from msgspec import Struct, field

from streamens.evaluation.ensemble import describe_ensemble
from streamens.evaluation.summary import EnsembleSummary, EvaluationSummary
from streamens.pipeline.pipeline import Pipeline
from streamens.pipeline.run_validation import describe_unmatched_settings

type JsonObject = dict[str, Any]

# The JSON format has the fields of these nested structs at its top level.
_INLINED_FIELDS = ("evaluation", "overall", "drift")


class PipelineSummary(Struct, frozen=True, kw_only=True):
    """It shares no mutable state with its pipeline, so other threads may read it."""

    model_name: str = field(name="model")
    model_version: str
    predicted_count: int = field(name="rows")
    learned_count: int = field(name="learned")
    rejected_count: int = field(name="rejected")
    rejected_by_reason: dict[str, int]
    evaluation: EvaluationSummary
    member_count: int = field(name="members")
    pruned_count: int = field(name="pruned")
    model_bytes: int
    ensemble: EnsembleSummary
    pending_row_count: int = field(name="waiting_rows")
    pending_label_count: int = field(name="waiting_labels")
    join_counts: dict[str, int] = field(name="join")
    unmatched_settings: list[str]

    def to_json_object(self) -> JsonObject:
        """Return the summary as built-in types, in the layout of `replay --json`."""
        return _inline_nested_fields(msgspec.to_builtins(self))


class RunSummary(PipelineSummary, frozen=True, kw_only=True):
    """The summary of a replay's pipeline. `model_name` is the name that the scenario uses."""

    seed: int | None
    rows_per_second: float


def _inline_nested_fields(nested: JsonObject) -> JsonObject:
    flat: JsonObject = {}
    for key, value in nested.items():
        flat |= _inline_nested_fields(value) if key in _INLINED_FIELDS else {key: value}
    return flat


def build_summary(pipeline: Pipeline) -> PipelineSummary:
    """Return the current summary of `pipeline`, which is left unchanged."""
    model, join = pipeline.model, pipeline.join
    return PipelineSummary(
        model_name=model.name,
        model_version=pipeline.version,
        predicted_count=pipeline.models.predicted_row_count,
        learned_count=pipeline.models.learned_row_count,
        rejected_count=pipeline.rejections.counts.total(),
        rejected_by_reason=dict(pipeline.rejections.counts),
        evaluation=pipeline.evaluator.get_summary(),
        member_count=model.n_members,
        pruned_count=model.n_pruned,
        model_bytes=model.n_bytes,
        ensemble=describe_ensemble(model),
        pending_row_count=len(join.rows),
        pending_label_count=len(join.labels),
        join_counts=dict(join.counts),
        unmatched_settings=describe_unmatched_settings(pipeline),
    )


def build_run_summary(pipeline: Pipeline, model_name: str, elapsed_seconds: float) -> RunSummary:
    """Return the summary of a replay's `pipeline`, which has run for `elapsed_seconds`."""
    summary = msgspec.structs.replace(build_summary(pipeline), model_name=model_name)
    return RunSummary(
        **msgspec.structs.asdict(summary),
        seed=pipeline.model.seed,
        rows_per_second=summary.predicted_count / elapsed_seconds if elapsed_seconds else 0.0,
    )
