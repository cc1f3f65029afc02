"""The rows and labels that are pending in one run, and that a warm start passes to the next."""

import logging
from pathlib import Path

from streamens.errors import SnapshotError
from streamens.evaluation.evaluator import Evaluator
from streamens.models.persistence import save
from streamens.pipeline.pipeline import Pipeline
from streamens.service.config import ServiceConfig
from streamens.storage import container
from streamens.storage.state import State

logger = logging.getLogger(__name__)


def save_with_pending_entries(pipeline: Pipeline, path: Path) -> None:
    """Save the pipeline's model, and in the same file its baselines and any pending entries."""
    segments: list[State] = []

    def write_segment(segment: State) -> str:
        segments.append(segment)
        return str(len(segments) - 1)

    join_state = pipeline.join.export_pending_entries(write_segment)
    pending = {"pending": {"join": join_state, "segments": segments}} if segments else {}
    baselines = {"baselines": pipeline.evaluator.export_baselines()}
    save(pipeline.model, path, extra_state=pending | baselines)


def import_pending_entries(pipeline: Pipeline, config: ServiceConfig, shard: str) -> None:
    """Copy the baselines and pending entries of `state.warm_start` into a new `pipeline`."""
    if config.state.warm_start is None:
        return
    path = Path(config.state.warm_start)
    state = container.read(path)
    _import_baselines(pipeline, state)
    if "pending" not in state and "pipeline" not in state:
        return
    if config.state.shard_by != "none" and state.get("shard") != shard:
        # Their labels would reach only one shard, and the others would learn the default label.
        logger.warning("the pending rows of %s are not from shard %s and are skipped", path, shard)
        return

    def read_segment(name: str) -> State:
        if "pending" in state:
            segment: State = state["pending"]["segments"][int(name)]
            return segment
        return container.read(path.resolve().with_name(name))

    join_state = state["pending" if "pending" in state else "pipeline"]["join"]
    try:
        pipeline.join.import_pending_entries(join_state, read_segment)
    except SnapshotError as error:  # The snapshot was copied without its segments.
        logger.warning("the pending rows of %s are skipped: %s", path, error)


def _import_baselines(pipeline: Pipeline, state: State) -> None:
    """`state` is a snapshot or a saved model. Only `replay --save` adds baselines to a model."""
    if "pipeline" in state:
        evaluator = Evaluator()
        evaluator.restore_state(state["pipeline"]["models"]["champion"]["evaluator"])
        pipeline.evaluator.import_baselines(evaluator.export_baselines())
    elif "baselines" in state:
        pipeline.evaluator.import_baselines(state["baselines"])
