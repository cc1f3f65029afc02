"""One shard of a running service: its pipeline, uncommitted outputs and checkpoint files."""

import datetime
import logging
import time

from streamens.connector_api.contracts import Commit, Outputs, Position, SourceEvent
from streamens.evaluation.events import Event, EventCategory
from streamens.models.persistence import get_model_state
from streamens.pipeline.output import PipelineOutput
from streamens.service.checkpoint.recovery import RecoveredState
from streamens.service.checkpoint.retention import RetentionPolicy
from streamens.service.checkpoint.writer import CheckpointWriter
from streamens.service.config import ServiceConfig
from streamens.storage import container
from streamens.storage.snapshot_store import SnapshotStore

logger = logging.getLogger(__name__)

MAX_LOGGED_EVENTS = 100  # per commit
# The other fields of a drift event can hold feature values, so only the events output gets them.
_LOGGED_DRIFT_FIELDS = frozenset({"feature", "class", "size", "direction"})


class Shard:
    """The worker's state for one assigned shard.

    Attributes
    ----------
    outputs : the encoded outputs since the last commit
    events : the events in `outputs`, for logging
    snapshot_data : the last snapshot that was written or loaded
    """

    def __init__(self, store: SnapshotStore, config: ServiceConfig, state: RecoveredState) -> None:
        self.name = store.shard
        self.pipeline = state.pipeline
        self.writer = CheckpointWriter(store, config, state.sequence, state.retained_snapshots)
        self.snapshot_data = container.EncodedSnapshot(state.snapshot_data)
        self.replaced_model_location = state.replaced_model_location
        self.outputs = Outputs.create_empty()
        self.events: list[Event] = []
        self._retention = RetentionPolicy(store, config.state)
        self.buffer_output(PipelineOutput(events=state.events))

    def buffer_output(self, output: PipelineOutput) -> None:
        """Add `output` to the next commit. Encoding it now keeps the commit itself short."""
        self.pipeline.encoder.append_encoded(output, self.outputs)
        self.events += output.events

    def buffer_source_event(self, source_event: SourceEvent) -> None:
        kind, details = source_event.kind.value, {"shard": self.name} | source_event.details
        row = self.pipeline.models.predicted_row_count
        event = Event(EventCategory.SERVICE, kind, row, time.time(), details)
        self.buffer_output(PipelineOutput(events=[event]))

    def log_outputs(self) -> None:
        """Log the buffered events and the number of rejections, without any feature values."""
        for event in self.events[:MAX_LOGGED_EVENTS]:
            if event.category is EventCategory.MEMBER:
                continue
            details = {
                key: value
                for key, value in event.details.items()
                if event.category is EventCategory.SERVICE or key in _LOGGED_DRIFT_FIELDS
            }
            document = self.pipeline.encoder.encode_event(event._replace(details=details))
            logger.warning("event", extra={"shard": self.name, "json": document})
        if rejected_count := len(self.outputs.rejected):
            logger.warning(
                "records were rejected; see the sink's rejected output",
                extra={"shard": self.name, "count": rejected_count},
            )

    def clear_outputs(self) -> None:
        self.outputs, self.events = Outputs.create_empty(), []

    def write_snapshot(self, position: Position) -> Commit:
        commit, self.snapshot_data = self.writer.write_snapshot(self.pipeline, position)
        return commit

    def apply_retention(self) -> None:
        """Delete obsolete files and write due backups. Call it only after a successful commit."""
        self._retention.delete_obsolete_files(self.writer.sequence, self.writer.retained_snapshots)
        model = self.pipeline.model
        if model.n_learned:
            self._retention.write_due_backups(
                datetime.datetime.now(datetime.UTC),
                lambda: container.encode({"model": get_model_state(model)}),
            )
