"""The stored form of the prediction that is buffered with a pending row.

Little-endian and packed. Changing the layout requires a migration.

    class_count : uint16
    context_size : uint32
    predicted_class, no_change_class, majority_class : int16 each
    class_epoch : uint32
    probabilities : float32[class_count]
    context : float32[context_size], without padding
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.jit.arrays import Float32Array

_SIZES = struct.Struct("<HI")  # class_count, context_size


@functools.lru_cache(maxsize=64)
def _create_record_dtype(class_count: int, context_size: int) -> np.dtype[Any]:
    return np.dtype(
        [
            ("class_count", "<u2"),
            ("context_size", "<u4"),
            ("predicted_class", "<i2"),
            ("no_change_class", "<i2"),
            ("majority_class", "<i2"),
            ("class_epoch", "<u4"),
            ("probabilities", "<f4", (class_count,)),
            ("context", "<f4", (context_size,)),
        ]
    )


def count_prediction_bytes(class_count: int, context_size: int) -> int:
    return _create_record_dtype(class_count, context_size).itemsize


def encode_predictions(predictions: EmittedPredictionBatch, contexts: Float32Array) -> list[bytes]:
    """Return one byte string per row. Every row must have a prediction and a row of `contexts`."""
    row_count, class_count = predictions.probabilities.shape
    context_sizes = contexts[:, 0].astype(np.int64)
    max_context_size = int(context_sizes.max(initial=0))
    records = np.empty(row_count, _create_record_dtype(class_count, max_context_size))
    records["class_count"] = class_count
    records["context_size"] = context_sizes
    records["predicted_class"] = predictions.predicted_classes
    records["no_change_class"] = predictions.no_change_classes
    records["majority_class"] = predictions.majority_classes
    records["class_epoch"] = predictions.class_epochs
    records["probabilities"] = predictions.probabilities
    records["context"] = contexts[:, :max_context_size]
    encoded: list[bytes] = records.view(f"V{records.itemsize}").tolist()
    padding_sizes = 4 * (max_context_size - context_sizes)
    for row in np.flatnonzero(padding_sizes).tolist():
        encoded[row] = encoded[row][: -padding_sizes[row]]
    return encoded


def decode_predictions(encoded: Sequence[bytes]) -> tuple[EmittedPredictionBatch, Float32Array]:
    """Return predictions and contexts, padded with zeros. Empty bytes mean no prediction."""
    rows_by_prefix: dict[bytes, list[int]] = {}
    for row, data in enumerate(encoded):
        if data:
            rows_by_prefix.setdefault(data[: _SIZES.size], []).append(row)
    sizes = np.array([(0, 1), *map(_SIZES.unpack, rows_by_prefix)])
    row_count, (max_class_count, max_context_size) = len(encoded), sizes.max(axis=0).tolist()
    predictions = EmittedPredictionBatch(
        has_prediction=np.zeros(row_count, np.bool_),
        predicted_classes=np.full(row_count, -1),
        no_change_classes=np.full(row_count, -1),
        majority_classes=np.full(row_count, -1),
        probabilities=np.zeros((row_count, max_class_count), np.float32),
        class_epochs=np.zeros(row_count, np.int64),
    )
    contexts = np.zeros((row_count, max_context_size), np.float32)
    for prefix, row_list in rows_by_prefix.items():
        class_count, context_size = _SIZES.unpack(prefix)
        dtype = _create_record_dtype(class_count, context_size)
        records = np.frombuffer(b"".join([encoded[row] for row in row_list]), dtype)
        rows = np.array(row_list)
        predictions.has_prediction[rows] = True
        predictions.predicted_classes[rows] = records["predicted_class"]
        predictions.no_change_classes[rows] = records["no_change_class"]
        predictions.majority_classes[rows] = records["majority_class"]
        predictions.class_epochs[rows] = records["class_epoch"]
        predictions.probabilities[rows, :class_count] = records["probabilities"]
        contexts[rows, :context_size] = records["context"]
    return predictions, contexts
