"""The assembly of a batch's predictions from those of its blocks."""

import numpy as np

from streamens.data.batch import Batch, to_slice_if_consecutive
from streamens.data.batch_encoder import EncodedBlock, RowErrors
from streamens.data.classes import MAX_CLASSES, select_active_probabilities
from streamens.data.values import Label
from streamens.jit.arrays import Float32Array
from streamens.models.estimator import PredictionBatch


class PredictionCollector:
    """Assembles the probabilities of a batch's blocks, without the columns of expired classes."""

    def __init__(self, batch: Batch, classes: list[Label]) -> None:
        self._class_counts = np.zeros(len(batch.table), np.int64)
        self._probabilities = np.zeros((len(batch.table), 0))
        self._class_lists = [(0, classes)]

    def add_block(self, encoded: EncodedBlock) -> None:
        block = encoded.block
        rows = encoded.rows[block.predict]
        if not len(rows):
            return
        if encoded.active_labels is not self._class_lists[-1][1]:
            self._class_lists.append((int(rows[0]), encoded.active_labels))
        probabilities = select_active_probabilities(
            block.probabilities.compress(block.predict, axis=0), encoded.active_indices
        )
        class_count = probabilities.shape[1]
        if len(rows) == len(self._class_counts):
            self._probabilities = probabilities
            self._class_counts.fill(class_count)
            return
        self._ensure_columns(len(encoded.active_labels))
        row_selection = to_slice_if_consecutive(rows)
        self._probabilities[row_selection, :class_count] = probabilities
        self._class_counts[row_selection] = class_count

    def build_predictions(self, row_errors: RowErrors, contexts: Float32Array) -> PredictionBatch:
        # The last list may be the live one, to which later batches append.
        *class_lists, (first_row, last_classes) = self._class_lists
        class_lists.append((first_row, last_classes.copy()))
        class_count = max(len(classes) for _, classes in class_lists)
        if self._class_counts.any():
            self._ensure_columns(class_count)
            probabilities = self._probabilities[:, :class_count]
        else:  # Nothing was predicted, so a view that takes no memory is enough.
            probabilities = np.broadcast_to(0.0, (len(self._class_counts), class_count))
        return PredictionBatch(probabilities, self._class_counts, row_errors, contexts, class_lists)

    def _ensure_columns(self, class_count: int) -> None:
        row_count, column_count = self._probabilities.shape
        if class_count > column_count:
            widened = np.zeros((row_count, max(class_count, min(2 * column_count, MAX_CLASSES))))
            widened[:, :column_count] = self._probabilities
            self._probabilities = widened
