"""The feature drift detectors of a format 1 checkpoint."""

from typing import Any

import numpy as np

from streamens.storage.migrations.renaming import rename_keys
from streamens.storage.state import State

# Format 1 stores a direction as a string, and format 2 as its index in this tuple.
_DIRECTIONS = (None, "up", "down", "stuck", "mix", "missing", "present")
# The format 1 key, format 2 field name and dtype of each field of a feature's drift state.
_DRIFT_STATE_FIELDS = (
    ("size", "effect_size", "f8"),
    ("direction", "direction", "i8"),
    ("missing_rate", "missing_rate", "f8"),
    ("windows_over", "drift_window_count", "i8"),
    ("windows_settled", "stable_window_count", "i8"),
    ("rank_score", "rank_score", "f8"),
    ("last_drift_row", "last_drift_row", "i8"),
    ("last_drift_size", "last_drift_size", "f8"),
    ("last_drift_direction", "last_drift_direction", "i8"),
)


def migrate_drift_detector(detector: State) -> State:
    return {
        "row_count": detector["n_rows"],
        "drift_states": _migrate_drift_states(detector["watches"]),
        "category_trackers": [
            [name, _migrate_category_tracker(tracker)] for name, tracker in detector["categories"]
        ],
        "numeric_names": detector["names"],
        "numeric_window": detector["window"],
        "reference_summaries": detector["references"],
        "previous_summaries": detector["previous"],
        "numeric_count_at_window_start": detector["n_ready"],
    }


def _migrate_drift_states(entries: list[Any]) -> State:
    """Convert [name, dict] pairs to a list of names and a structured array."""
    records = np.zeros(len(entries), [(field, dtype) for _, field, dtype in _DRIFT_STATE_FIELDS])
    for key, field, _ in _DRIFT_STATE_FIELDS:
        values = [state[key] for _, state in entries]
        if key.endswith("direction"):
            records[field] = [_DIRECTIONS.index(value) for value in values]
        else:  # `last_drift_row` and `last_drift_size` are null until the first drift.
            records[field] = [value or 0 for value in values]
    return {"names": [name for name, _ in entries], "records": records}


def _migrate_category_tracker(tracker: State) -> State:
    return {
        "window_counts": tracker["counts"],
        "seen_categories": tracker["seen"],
        "reference_summary": _migrate_category_summary(tracker["reference"]),
        "previous_summary": _migrate_category_summary(tracker["previous"]),
        "had_new_categories": tracker["had_new"],
        "distinct_fraction": tracker["distinct_share"],
    }


def _migrate_category_summary(summary: State | None) -> State | None:
    return None if summary is None else rename_keys(summary, {"top": "top_frequencies"})
