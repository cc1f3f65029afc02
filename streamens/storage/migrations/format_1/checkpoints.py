"""A format 1 checkpoint and its segments, apart from its model and drift detectors."""

import struct
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamens.storage.migrations.format_1.adwin import ADWIN_FIELDS
from streamens.storage.migrations.format_1.quality import count_labelled_nulls, migrate_quality
from streamens.storage.migrations.renaming import rename_fields, rename_keys
from streamens.storage.state import State

_EVALUATOR_KEYS = {
    "features": "feature_drift",
    "choices": "prediction_drift",
    "events": "recent_events",
    "drift_rows": "accuracy_drift_rows",
}
_COUNTER_FIELDS = {
    "n_scored": "scored_count",
    "quiet_until": "cooldown_until",
    "last_label": "last_class",
    "majority": "majority_class",
    "next_due": "next_alarm_at",
}
_DEFERRED_ALARM_FIELDS = {
    "due": "due_at",
    "before": "error_before",
    "after": "error_after",
    "quiet_until": "cooldown_until",
}
_CUSUM_FIELDS = {
    "evidence": "statistic",
    "rows": "row_count",
    "mistakes": "error_count",
    "gain": "error_increment",
    "cost": "row_decrement",
}
_STORE_KEYS = {
    "rows": "pending_rows",
    "labels": "pending_labels",
    "reported": "deferred_labels",
    "done": "learned_labels",
}
_NEW_STORES = ("expired_rows", "scheduled_rows", "provisional_labels")
_SAMPLER_KEYS = {"frontiers": "last_evicted_sequences", "horizon": "max_label_delay"}

# A prediction starts with the predicted, no-change and majority class indices. Format 1 stores
# them as float32. Format 2 stores them as int16, after the class count and the context size.
_FORMAT_1_PREDICTION_HEADER = struct.Struct("<3f")
_FORMAT_2_PREDICTION_HEADER = struct.Struct("<HI3hI")


def migrate_checkpoint(checkpoint: State) -> State:
    processor = checkpoint["processor"]
    pipeline = {
        "decoder": _migrate_decoder(processor["decoder"]),
        "join": _migrate_join(processor["join"]),
        "models": {
            "predicted_row_count": processor["n_predicted"],
            "learned_row_count": processor["n_learned"],
            "champion": {
                "base_version": processor["origin"],
                "evaluator": _migrate_evaluator(processor),
            },
        },
        "rejections": {
            "counts": processor["rejections"],
            "first_examples": processor["first_rejections"],
        },
    }
    predecessors = [
        {"snapshot": snapshot, "segments": segments}
        for snapshot, segments in checkpoint["predecessors"]
    ]
    renamed = rename_keys(checkpoint, {"processor": "pipeline"})
    # Format 1 does not record `[decision]` and most of `[data]`, so they count as changed.
    settings = checkpoint["settings"] | {"prediction_settings_hash": None}
    return renamed | {"pipeline": pipeline, "predecessors": predecessors, "settings": settings}


def _migrate_decoder(decoder: State) -> State:
    return {
        "record_count": decoder["n_records"],
        "has_records_with_ids": False,
        "input_schema": {
            # Format 1 has the names only in the model, from which a pipeline adds them on loading.
            "feature_names": [],
            "categorical_features": decoder["features"]["categorical"],
            "ignored_columns": decoder["features"]["ignored"],
            "label_column": decoder["label_name"],
            "label_aliases": decoder["spellings"],
            "feature_types": None,
        },
    }


def _migrate_join(join: State) -> State:
    # One record could move the watermark of format 1, which then became the time of every entry.
    watermark = float(join["times"][0])
    stores = {
        _STORE_KEYS[key]: {
            "next_sequence": store["next_sequence"],
            "segments": [
                {"name": name, "live_bitmap": bitmap} for name, bitmap in store["segments"]
            ],
        }
        for key, store in join["ledgers"].items()
    }
    return {
        "stores": stores | {name: {"next_sequence": 0, "segments": []} for name in _NEW_STORES},
        "sampler": rename_keys(join["sampler"], _SAMPLER_KEYS),
        "prediction_bytes": 0,
        "counts": join["counts"],
        "record_count": 0,
        "has_rows_with_ids": False,
        "row_profile": None,
        "watermarks": None,
        "report_delays": None,
        "has_untimed_entries": True,
        "provisional_times": [watermark] if np.isfinite(watermark) else [],
    }


def _migrate_evaluator(processor: State) -> State:
    monitor = processor["monitor"]
    quality, scoring = monitor["quality"], monitor["scoring"]
    return rename_keys(monitor, _EVALUATOR_KEYS) | {
        "class_epochs": [0] * len(monitor["classes"]),
        "quality": migrate_quality(quality),
        "unanswered_count": (
            count_labelled_nulls(quality) if processor["n_learned"] else processor["n_predicted"]
        ),
        "scoring": {
            "counters": rename_fields(scoring["scorer"], _COUNTER_FIELDS),
            "class_counts": scoring["class_counts"],
            "adwin_detectors": rename_fields(scoring["detectors"], ADWIN_FIELDS),
            "deferred_alarms": rename_fields(scoring["held"], _DEFERRED_ALARM_FIELDS),
            "cusum_detectors": rename_fields(scoring["bursts"], _CUSUM_FIELDS),
        },
    }


def migrate_segment(segment: State) -> State:
    """Convert one MessagePack array of entries to one array per field."""
    entries = msgspec.msgpack.decode(
        segment["entries"], type=list[tuple[str, int, float, bytes, bytes]]
    )
    keys, sequences, times, payloads, predictions = zip(*entries, strict=True)
    return {
        "sequences": np.array(sequences, np.int64),
        "times": np.array(times, np.float64),
        "keys": _pack_column(keys),
        "payloads": _pack_column(payloads),
        "fingerprints": _pack_column([b""] * len(keys)),
        "tags": np.zeros(len(keys), np.int64),
        "attachments": _pack_column(list(map(_migrate_prediction, predictions))),
    }


def _pack_column(values: Any) -> NDArray[np.uint8]:
    return np.frombuffer(msgspec.msgpack.encode(values), np.uint8)


def _migrate_prediction(prediction: bytes) -> bytes:
    """Replace the header. The float32 probabilities after it are the same in both formats."""
    if not prediction:
        return prediction
    class_indices = map(int, _FORMAT_1_PREDICTION_HEADER.unpack_from(prediction))
    probabilities = prediction[_FORMAT_1_PREDICTION_HEADER.size :]
    class_count, context_size = len(probabilities) // 4, 0
    header = _FORMAT_2_PREDICTION_HEADER.pack(class_count, context_size, *class_indices, 0)
    return header + probabilities
