"""One pass over a scenario's input, with one pipeline per model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from streamens.connector_api.contracts import Columns, Messages, Outputs
from streamens.models.base import Model
from streamens.models.registry import MODELS
from streamens.pipeline.output import PipelineOutput
from streamens.pipeline.pipeline import Pipeline
from streamens.pipeline.summary import RunSummary, build_run_summary
from streamens.replay.delay import create_label_delay
from streamens.replay.label_check import check_discrete_labels
from streamens.replay.pacing import pace_batches
from streamens.replay.scenario import Scenario, open_input, read_to_end
from streamens.service.model_settings import make_model
from streamens.service.model_version import compute_initial_version
from streamens.service.warmup import compile_kernels


@dataclass(frozen=True)
class Candidate:
    """A model to evaluate.

    `table` has the keys of `[model]`. A `kind` with a dot is the import path of a river classifier.
    """

    name: str
    table: dict[str, Any]

    def make(self, scenario: Scenario, seed: int | None) -> Model:
        """Create the model. The seed is `seed`, else the one in `table`, else 1."""
        table = {"seed": 1} | self.table | ({} if seed is None else {"seed": seed})
        if "." in str(table["kind"]):
            from streamens.models.river_model import make_river_model

            return make_river_model(table, scenario.data.categorical)
        return make_model(scenario.model_copy(update={"model": table}))


class Run:
    """One model's pipeline in a replay. `seconds` is its accumulated processing time."""

    def __init__(
        self, name: str, model: Model, scenario: Scenario, outputs_predictions: bool
    ) -> None:
        self.name = name
        base_version = compute_initial_version(model, scenario) if model.name in MODELS else name
        self.pipeline = Pipeline(scenario, model, base_version, outputs_predictions)
        self.seconds = 0.0
        self._label_delay = create_label_delay(scenario.data, scenario.delay)

    def process_input(self, raw: Messages | Columns | None) -> Outputs:
        """Process a batch of the input, or the remaining delayed labels if `raw` is None."""
        start_time = time.perf_counter()
        pipeline, label_delay, output = self.pipeline, self._label_delay, PipelineOutput()
        if raw is not None:
            for records in pipeline.decoder.decode(raw):
                delayed = label_delay.delay_labels(records) if label_delay else records
                output.append_output(pipeline.process_records(delayed))
        elif label_delay:
            output = pipeline.process_records(label_delay.flush())
        encoded = pipeline.encoder.encode_output(output)
        self.seconds += time.perf_counter() - start_time
        check_discrete_labels(pipeline, is_finished=raw is None)
        return encoded

    def get_summary(self) -> RunSummary:
        return build_run_summary(self.pipeline, self.name, self.seconds)


@dataclass
class Hooks:
    """The callbacks and options of a replay.

    Attributes
    ----------
    on_outputs : receives the first model's outputs for each batch
    on_progress : receives all runs, and the fraction of the input read, if that is known
    writes_predictions : whether the outputs include predictions
    pace : the `speed` and `rate` arguments of `pace_batches`
    """

    on_outputs: Callable[[Outputs], None] = lambda outputs: None
    on_progress: Callable[[Sequence[Run], float | None], None] = lambda runs, fraction: None
    writes_predictions: bool = False
    pace: dict[str, float | None] = field(default_factory=lambda: {"speed": None, "rate": None})


def replay_once(
    scenario: Scenario,
    candidates: Sequence[Candidate],
    seed: int | None,
    hooks: Hooks | None = None,
) -> list[Run]:
    """Read the input once, and run each batch through every candidate."""
    hooks = hooks or Hooks()
    models = [candidate.make(scenario, seed) for candidate in candidates]
    source = open_input(scenario)
    runs = [
        Run(candidate.name, model, scenario, hooks.writes_predictions)
        for candidate, model in zip(candidates, models, strict=True)
    ]
    batches = pace_batches(read_to_end(source), scenario.data, **hooks.pace)
    is_compiled = False
    while True:
        start_time = time.perf_counter()
        raw = next(batches, None)
        # The reported speed includes reading a file, but not generating synthetic rows.
        read_seconds = time.perf_counter() - start_time if scenario.input.path else 0.0
        # Compile after the first read, so that an invalid file is reported immediately.
        if raw is not None and not is_compiled:
            scenario.check_event_time_available(isinstance(raw, Messages) and raw.times is not None)
            for model in models:
                compile_kernels(model)
            is_compiled = True
        for run in runs:
            run.seconds += read_seconds
            outputs = run.process_input(raw)
            if run is runs[0]:
                hooks.on_outputs(outputs)
        if raw is None:
            return runs
        hooks.on_progress(runs, source.get_progress())
