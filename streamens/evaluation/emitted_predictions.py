"""The predictions that were served, in the form in which they are scored later."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamens.jit.arrays import BoolArray, Float32Array, Int64Array


class EmittedPredictionBatch(NamedTuple):
    """One emitted prediction per row. Class indices are the evaluator's, with -1 for no class.

    Attributes
    ----------
    has_prediction : (rows,). Where false, the row's other values are undefined.
    predicted_classes : (rows,). The output of the decision rule.
    no_change_classes : (rows,). The baseline that repeats the last label.
    majority_classes : (rows,). The baseline that predicts the most frequent label.
    probabilities : (rows, classes). Zero for classes that appeared after the prediction.
    class_epochs : (rows,). The evaluator's count of class evictions at prediction time.
    """

    has_prediction: BoolArray
    predicted_classes: Int64Array
    no_change_classes: Int64Array
    majority_classes: Int64Array
    probabilities: Float32Array
    class_epochs: Int64Array

    def select_rows(self, rows: Int64Array) -> EmittedPredictionBatch:
        arrays: list[Any] = [array.take(rows, axis=0) for array in self]
        return EmittedPredictionBatch(*arrays)


def concatenate_predictions(batches: Sequence[EmittedPredictionBatch]) -> EmittedPredictionBatch:
    """Concatenate batches whose class counts may differ."""
    return EmittedPredictionBatch(
        np.concatenate([batch.has_prediction for batch in batches]),
        np.concatenate([batch.predicted_classes for batch in batches]),
        np.concatenate([batch.no_change_classes for batch in batches]),
        np.concatenate([batch.majority_classes for batch in batches]),
        _concatenate_padded([batch.probabilities for batch in batches]),
        np.concatenate([batch.class_epochs for batch in batches]),
    )


def _concatenate_padded(matrices: Sequence[Float32Array]) -> Float32Array:
    column_count = max(matrix.shape[1] for matrix in matrices)
    result = np.zeros((sum(map(len, matrices)), column_count), np.float32)
    start = 0
    for matrix in matrices:
        result[start : start + len(matrix), : matrix.shape[1]] = matrix
        start += len(matrix)
    return result
