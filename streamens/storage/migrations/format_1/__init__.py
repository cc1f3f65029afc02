"""From format 1 (releases 0.1.0 and 0.2.0) to format 2.

Inner components are migrated first, while the keys around them still have their format 1 names.
"""

from streamens.storage.migrations.format_1.checkpoints import migrate_checkpoint, migrate_segment
from streamens.storage.migrations.format_1.drift import migrate_drift_detector
from streamens.storage.migrations.format_1.members import migrate_pools
from streamens.storage.migrations.format_1.models import migrate_model
from streamens.storage.state import State


def migrate_file(state: State) -> State:
    """Migrate a segment, a saved model, or a checkpoint, which holds a model too."""
    if "entries" in state:
        return migrate_segment(state)
    model = migrate_model(migrate_pools(state["model"]))
    if model["kind"] != "mixture":
        model |= {"parameters": model["parameters"] | {"calibrate": False}}
    state = state | {"model": model}
    if "processor" not in state:
        return state
    monitor = state["processor"]["monitor"]
    monitor = monitor | {
        key: migrate_drift_detector(monitor[key]) for key in ("features", "choices")
    }
    return migrate_checkpoint(state | {"processor": state["processor"] | {"monitor": monitor}})
