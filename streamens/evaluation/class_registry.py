"""The evaluator's class indices, which are reused when a model has evicted its classes."""

from collections.abc import Sequence

import numpy as np

from streamens.data import classes
from streamens.data.table import ABSENT
from streamens.data.values import Label
from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.jit.arrays import Int64Array

# The class that takes over the counts of evicted classes, so that totals stay the same.
EVICTED_LABEL = "(evicted)"


class ClassRegistry:
    """Assigns an index to each label, up to a model's limit.

    Attributes
    ----------
    epoch : the number of evictions so far
    epochs : by index, the value of `epoch` just after the label got that index
    """

    def __init__(self, labels: Sequence[Label] = (), epochs: Sequence[int] = ()) -> None:
        self.labels = list(labels)
        self.indices = {label: index for index, label in enumerate(labels)}
        self.epochs = list(epochs)
        self.epoch = max(self.epochs, default=0)

    def add_labels(self, labels: Sequence[Label], row_counts: Int64Array) -> list[int]:
        """Give each of `labels` an index, and return the indices that were reused.

        The classes to evict are those not in `labels` with the lowest `row_counts`, oldest first.
        """
        new_labels = [label for label in dict.fromkeys(labels) if label not in self.indices]
        # A row that evicts a class from the model involves that class and its replacement.
        free_count = max(classes.MAX_CLASSES + 1 - len(self.labels), 0)
        reused_indices = []
        if len(new_labels) > free_count:
            retained_labels = {*labels, EVICTED_LABEL}
            reused_indices = sorted(
                (self.indices[label] for label in self.indices.keys() - retained_labels),
                key=lambda index: (row_counts[index], self.epochs[index], index),
            )[: len(new_labels) - free_count]
        for index in reused_indices:
            del self.indices[self.labels[index]]
            self.epoch += 1
            self.labels[index], self.epochs[index] = new_labels.pop(), self.epoch
            self.indices[self.labels[index]] = index
        for label in [*new_labels, EVICTED_LABEL] if reused_indices else new_labels:
            if label not in self.indices:
                self.indices[label] = len(self.labels)
                self.labels.append(label)
                self.epochs.append(0)
        return reused_indices

    def remap_predictions(self, predictions: EmittedPredictionBatch) -> EmittedPredictionBatch:
        """Attribute to `EVICTED_LABEL` what earlier predictions gave to since reused indices."""
        if not self.epoch or (predictions.class_epochs == self.epoch).all():
            return predictions
        is_reused = np.array(self.epochs) > predictions.class_epochs[:, None]
        rows, evicted_index = np.arange(len(is_reused)), self.indices[EVICTED_LABEL]

        def remap_indices(indices: Int64Array) -> Int64Array:
            return np.where(is_reused[rows, indices] & (indices != ABSENT), evicted_index, indices)

        probabilities = np.where(is_reused, np.float32(0), predictions.probabilities)
        # The maximum keeps each row's confidence, which a sum would change.
        evicted_probabilities = predictions.probabilities.max(axis=1, where=is_reused, initial=0)
        probabilities[:, evicted_index] = evicted_probabilities
        return predictions._replace(
            predicted_classes=remap_indices(predictions.predicted_classes),
            no_change_classes=remap_indices(predictions.no_change_classes),
            majority_classes=remap_indices(predictions.majority_classes),
            probabilities=probabilities,
        )
