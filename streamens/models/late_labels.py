"""Late labels in the Python API: contexts as bytes, and batches whose labels are delayed."""

import numbers

import numpy as np

from streamens.data.batch import Batch
from streamens.data.contexts import NO_CONTEXTS, SLOT_REUSE_DISTANCE, ContextTable
from streamens.data.table import ABSENT, Column
from streamens.errors import BadRecordError, ConfigError, quote_value
from streamens.jit.arrays import Float32Array, Int64Array
from streamens.models.estimator import PredictionBatch

_CONTEXT_DTYPE = np.dtype("<f4")


def encode_context(context: Float32Array) -> bytes:
    """Return the context without its padding."""
    return context[: int(context[0])].astype(_CONTEXT_DTYPE).tobytes()


def decode_context(context: object) -> ContextTable:
    """Return a table with one row, whose slot holds the result of `encode_context`."""
    if isinstance(context, bytes | bytearray | memoryview) and len(context) % 4 == 0:
        values = np.frombuffer(context or bytes(4), _CONTEXT_DTYPE).astype(np.float32)
        if values[0] == len(context) // 4 and np.isfinite(values).all():
            return ContextTable(values[None], np.zeros(1, np.int64))
    raise BadRecordError(
        "bad_value", f"context {quote_value(context)} did not come from predict_with_context"
    )


def interleave_late_labels(batch: Batch, delay: int) -> tuple[Batch, Int64Array]:
    """Return a batch that learns row i just after it predicts row i + `delay`.

    The second result is the row of `batch` behind each of its rows.
    """
    if not isinstance(delay, numbers.Integral) or delay < 0:
        raise ConfigError(f"delay = {quote_value(delay)} is not a non-negative number of rows")
    n_rows = len(batch.table)
    rows, delay = np.arange(n_rows), min(delay, n_rows)
    order = np.append(2 * rows, 2 * (rows + delay) + 1).argsort(kind="stable")
    input_rows, is_predicted = order % max(n_rows, 1), order < n_rows
    n_slots = min(delay + SLOT_REUSE_DISTANCE + 1, n_rows)
    values = np.zeros((n_slots, NO_CONTEXTS.values.shape[1]), np.float32)
    interleaved = Batch(
        batch.table.take(input_rows),
        Column(np.where(is_predicted, ABSENT, batch.labels.codes[input_rows]), batch.labels.values),
        batch.weights[input_rows],
        is_predicted,
        ContextTable(values, input_rows % max(n_slots, 1)),
    )
    return interleaved, input_rows


def select_predicted_rows(predictions: PredictionBatch, batch: Batch) -> PredictionBatch:
    """Drop the rows of `predictions` that `batch`, which has no invalid row, only learned."""
    rows = np.flatnonzero(batch.predict)
    class_lists = [
        (int(np.searchsorted(rows, start)), labels) for start, labels in predictions.class_lists
    ]
    return PredictionBatch(
        predictions.probabilities[rows], predictions.class_counts[rows], {}, class_lists=class_lists
    )
