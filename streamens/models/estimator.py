"""The interface through which pipelines and evaluators use a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from streamens.data.batch import Batch
from streamens.data.contexts import NO_CONTEXTS
from streamens.data.table import ABSENT, Column
from streamens.data.values import Label
from streamens.errors import BadRecordError
from streamens.jit.arrays import Float32Array, Float64Array, Int64Array
from streamens.storage.state import State


class PredictionBatch(NamedTuple):
    """The predictions and validation errors of one batch.

    probabilities : (rows, classes) float64. Zero for classes first learned after the row.
    class_counts : (rows,) int64. The class count at prediction time; 0 if there is no prediction.
    row_errors : the error of each rejected row, by row index.
    contexts : (slots, width) float32. The batch's context slots, with those that its rows wrote.
    class_lists : (first row, the labels of the probability columns from that row on), ascending.
        There is more than one only if classes were evicted, expired or returned in the batch.
    """

    probabilities: Float64Array
    class_counts: Int64Array
    row_errors: dict[int, BadRecordError]
    contexts: Float32Array = NO_CONTEXTS.values
    class_lists: Sequence[tuple[int, list[Label]]] = ()

    def get_predicted_classes(self) -> Int64Array:
        """Return the index of each row's predicted class, or `ABSENT`."""
        if not self.probabilities.size:
            return np.full(len(self.class_counts), ABSENT)
        return np.where(self.class_counts > 0, self.probabilities.argmax(axis=1), ABSENT)

    def get_predicted_labels(self) -> Column:
        """Return the label of each row's predicted class. Its values may repeat."""
        codes = self.get_predicted_classes()
        if len(self.class_lists) == 1:
            return Column(codes, self.class_lists[0][1])
        labels: list[Label] = []
        stops = [*(start for start, _ in self.class_lists[1:]), len(codes)]
        for (start, classes), stop in zip(self.class_lists, stops, strict=False):
            rows = start + np.flatnonzero(codes[start:stop] != ABSENT)
            indices, offsets = np.unique(codes[rows], return_inverse=True)
            codes[rows] = len(labels) + offsets
            labels += [classes[index] for index in indices.tolist()]
        return Column(codes, labels)


class Estimator(Protocol):
    """An incremental estimator whose state can be saved and restored."""

    def process(self, batch: Batch) -> PredictionBatch:
        """Predict and learn the rows of `batch` in order. Invalid rows are reported and skipped."""

    def get_state(self) -> State:
        """Return the learned state. Its arrays are views, not copies."""

    def restore_state(self, state: State) -> None:
        """Load `state` into a new estimator that has the same parameters."""
