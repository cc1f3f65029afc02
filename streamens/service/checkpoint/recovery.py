"""Recovery of a shard's pipeline from its last commit, with the stored or a replacement model."""

import datetime
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from streamens.connector_api.contracts import Commit, Position
from streamens.errors import ConfigError, DamagedSnapshotError, SnapshotError
from streamens.evaluation.events import Event, EventCategory
from streamens.models.base import Model
from streamens.pipeline.pipeline import Pipeline
from streamens.service.checkpoint.contents import (
    SnapshotFiles,
    create_pipeline_with_stored_model,
    get_snapshot_contents,
)
from streamens.service.config import ServiceConfig
from streamens.service.model_settings import create_initial_model
from streamens.service.model_version import compute_initial_version, compute_short_hash
from streamens.service.warm_start import import_pending_entries
from streamens.storage import container
from streamens.storage.snapshot_store import (
    SNAPSHOT_EXTENSION,
    SnapshotStore,
    parse_sequence_number,
)
from streamens.storage.state import State

logger = logging.getLogger(__name__)


@dataclass
class RecoveredState:
    """The state from which a shard resumes.

    Attributes
    ----------
    position : where the source must resume
    sequence : the highest sequence number in use, or -1
    retained_snapshots : the loaded snapshot and its predecessors, newest first
    snapshot_data : the encoded snapshot that `pipeline` corresponds to, or empty if there is none
    used_fallback : the committed snapshot is damaged, so `position` is before the committed one
    replaced_model_location : where `recover_with_model` saved the previous model, if it had one
    events : to be written with the next commit
    """

    pipeline: Pipeline
    position: Position
    sequence: int = -1
    retained_snapshots: list[SnapshotFiles] = field(default_factory=list)
    snapshot_data: bytes = b""
    used_fallback: bool = False
    replaced_model_location: str | None = None
    events: list[Event] = field(default_factory=list)

    def add_event(self, kind: str, **details: Any) -> None:
        row = self.pipeline.models.predicted_row_count
        self.events.append(Event(EventCategory.SERVICE, kind, row, time.time(), details))


def recover_state(store: SnapshotStore, config: ServiceConfig, commit: Commit) -> RecoveredState:
    """Load the newest undamaged snapshot that `commit` names, or start a new shard."""
    if not commit.snapshots:
        _check_no_stored_state(store)
        pipeline = _create_initial_pipeline(config, store.shard)
        import_pending_entries(pipeline, config, store.shard)
        return RecoveredState(pipeline, commit.position)
    errors = []
    for name in commit.snapshots:
        try:
            recovered = _load_snapshot(store, config, name)
        except DamagedSnapshotError as error:
            errors.append(str(error))
            continue
        recovered.sequence = max(map(parse_sequence_number, commit.snapshots))
        if errors:
            recovered.used_fallback = True
            # The records that are read again may come in another order, and give another model.
            champion = recovered.pipeline.models.champion
            champion.base_version = compute_short_hash(champion.base_version, commit.snapshots[0])
            recovered.add_event("snapshot_damaged", problem=errors[0], fell_back_to=name)
        elif commit.position is not None:
            # Unlike the snapshot, the sink has the position of a topic that was removed from the
            # config and added again.
            recovered.position = commit.position
        return recovered
    raise SnapshotError(
        f"no committed snapshot can be read ({errors[0]}). Restore the state directory, or resume "
        "from a copy of the model with `streamens restore CONFIG SNAPSHOT`"
    )


def recover_with_model(
    store: SnapshotStore, config: ServiceConfig, commit: Commit, model: Model, model_file: State
) -> RecoveredState:
    """Replace the committed model with `model`, which was loaded from `model_file`.

    The other stages are restored from the committed snapshot, or else from `model_file` if that
    is a snapshot of this shard. A committed position takes precedence over a snapshot's.
    """
    stored_names = store.list_snapshots()
    used_names = [*commit.snapshots, *stored_names]
    # The names differ for each restore, so restoring one file twice repeats no version.
    initial_version = compute_initial_version(model, config, store.shard)
    base_version = compute_short_hash(initial_version, used_names)
    recovered = RecoveredState(Pipeline(config, model, base_version), None)
    for name in [*commit.snapshots[:1], None]:
        try:
            snapshot = model_file if name is None else store.read_state(name)
            if snapshot.get("shard") == store.shard:
                pipeline = Pipeline(config, model, base_version)
                recovered = _restore_stages(pipeline, snapshot, store, name)
                break
        except DamagedSnapshotError as error:
            logger.warning("cannot restore the pending rows and metrics: %s", error)
    recovered.sequence = max([0, *map(parse_sequence_number, used_names)])
    if commit.position is not None:
        recovered.position = commit.position
    location = _back_up_model(store, commit.snapshots or stored_names[::-1])
    recovered.replaced_model_location = location
    recovered.add_event(
        "restored", model_version=recovered.pipeline.version, replaced_model=location
    )
    return recovered


def _back_up_model(store: SnapshotStore, snapshot_names: list[str]) -> str | None:
    """Save the model of the first readable snapshot, and return the location of the copy.

    Retention never deletes the copy. The model is not loaded, so it need not match the config.
    """
    for snapshot_name in snapshot_names:
        try:
            model_state = store.read_state(snapshot_name)["model"]
        except DamagedSnapshotError as error:
            logger.warning("cannot copy the replaced model: %s", error)
            continue
        now = datetime.datetime.now(datetime.UTC)
        name = f"replaced-{now:%Y-%m-%dT%H%M%S.%f}.{SNAPSHOT_EXTENSION}"
        store.write_file(name, container.encode({"model": model_state}))
        return store.format_location(name)
    return None


def _check_no_stored_state(store: SnapshotStore) -> None:
    """Refuse to start from an empty model if the shard has processed records before."""
    if names := store.list_snapshots(min_sequence=1):
        raise SnapshotError(
            f"{store.format_location()} holds snapshots, but no commit names one: the group's "
            "offsets have expired or were reset, or the sink is new. To resume from the latest, "
            f"run `streamens restore CONFIG {store.format_location(names[-1])}`"
        )


def _create_initial_pipeline(config: ServiceConfig, shard: str) -> Pipeline:
    model = create_initial_model(config)
    return Pipeline(config, model, compute_initial_version(model, config, shard))


def _load_snapshot(store: SnapshotStore, config: ServiceConfig, name: str) -> RecoveredState:
    location = store.format_location(name)
    snapshot = store.read_state(name)
    if snapshot["sequence"] == 0 and _is_initial_snapshot_outdated(snapshot, location, config):
        # Replace the state in memory only. Committing would raise `sequence` above 0, after
        # which changes to `[model]` are rejected and `warm_start` is ignored. A new pipeline has
        # no segments to write.
        initial_pipeline = _create_initial_pipeline(config, store.shard)
        contents = get_snapshot_contents(initial_pipeline, config, lambda _: "")
        snapshot = container.decode(container.encode(snapshot | contents), location)
    data = container.encode(snapshot)  # self-contained, unlike the file
    pipeline = create_pipeline_with_stored_model(snapshot, location, config)
    recovered = _restore_stages(pipeline, snapshot, store, name)
    if snapshot["sequence"] == 0:
        import_pending_entries(pipeline, config, store.shard)
    recovered.snapshot_data = data
    return recovered


def _is_initial_snapshot_outdated(snapshot: State, location: str, config: ServiceConfig) -> bool:
    """Return whether `config` has a warm start or conflicts with the snapshot of sequence 0.

    That snapshot precedes the first record, so any change of the config is still allowed.
    """
    if config.state.warm_start is not None:
        return True
    try:
        create_pipeline_with_stored_model(snapshot, location, config)
    except ConfigError:
        return True
    return False


def _restore_stages(
    pipeline: Pipeline, snapshot: State, store: SnapshotStore, name: str | None
) -> RecoveredState:
    """Load `snapshot` into a new `pipeline`. `name` is None if no commit names the snapshot."""
    pipeline.restore_state(snapshot["pipeline"], store.read_state)
    retained = list(map(SnapshotFiles.from_state, snapshot["predecessors"]))
    if name is not None:
        dependencies = pipeline.join.get_segment_names() + container.get_blob_names(snapshot)
        retained.insert(0, SnapshotFiles(name, dependencies))
    return RecoveredState(pipeline, snapshot["position"], retained_snapshots=retained)
