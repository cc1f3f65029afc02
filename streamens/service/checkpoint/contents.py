"""Conversion between a pipeline and the contents of a snapshot."""

from typing import NamedTuple

from streamens.models.persistence import get_model_state, restore_model
from streamens.pipeline.pipeline import Pipeline
from streamens.service.config import ServiceConfig
from streamens.service.model_settings import (
    get_stored_settings,
    requires_pickle,
    validate_resumed_model,
)
from streamens.service.model_version import compute_resumed_version
from streamens.storage.container import EncodedSnapshot
from streamens.storage.segmented_store import SegmentWriter
from streamens.storage.state import State


class SnapshotFiles(NamedTuple):
    """The file names of a snapshot and of the segments and blobs that it refers to."""

    snapshot: str
    dependencies: list[str]

    def get_state(self) -> State:
        return {"snapshot": self.snapshot, "segments": self.dependencies}

    @classmethod
    def from_state(cls, state: State) -> SnapshotFiles:
        return cls(state["snapshot"], state["segments"])


def get_snapshot_contents(
    pipeline: Pipeline, config: ServiceConfig, write_segment: SegmentWriter
) -> State:
    """Return the snapshot's entries for `pipeline`. "model" is the same as in a saved model."""
    return {
        "model": get_model_state(pipeline.model),
        "pipeline": pipeline.get_state(write_segment),
        "settings": get_stored_settings(config),
    }


def create_pipeline_with_stored_model(
    snapshot: State, location: str, config: ServiceConfig
) -> Pipeline:
    """Return a pipeline with the snapshot's model, and with the other stages in initial state.

    Raise `ConfigError` if `config` is incompatible. `location` is for error messages.
    """
    model = restore_model(snapshot, location, requires_pickle(config))
    model = validate_resumed_model(model, config, snapshot["settings"])
    return Pipeline(config, model, compute_resumed_version(snapshot, config))


def load_prediction_pipeline(
    data: EncodedSnapshot, location: str, config: ServiceConfig
) -> Pipeline:
    """Load an encoded snapshot without its pending rows, for `Pipeline.predict_records`."""
    snapshot = data.decode(location)
    pipeline = create_pipeline_with_stored_model(snapshot, location, config)
    pipeline.restore_state(snapshot["pipeline"], None)
    return pipeline
