"""The stage that turns class probabilities into predicted classes."""

import numpy as np

from streamens.data.values import Label
from streamens.errors import format_nearest_match, quote_value
from streamens.jit.arrays import Int64Array
from streamens.models.estimator import PredictionBatch
from streamens.pipeline.config import DecisionConfig
from streamens.pipeline.label_aliases import LabelAliases


class DecisionRule:
    """Selects the most probable class, unless `[decision]` sets a threshold for one class.

    That class is selected from its threshold up, and the most probable other class below it.
    """

    def __init__(self, config: DecisionConfig | None) -> None:
        self._config = config

    def describe_unmatched_class(
        self, classes: list[Label], label_aliases: LabelAliases
    ) -> str | None:
        """Return a message if there are `classes`, and the configured class is not among them."""
        if self._config is None or not classes:
            return None
        positive_class = self._config.positive_class
        if label_aliases.normalize_label(positive_class) in classes:
            return None
        return (
            f"[decision] class is {quote_value(positive_class)}, which the model has not learned; "
            + format_nearest_match(positive_class, classes)
        )

    def select_classes(
        self, predictions: PredictionBatch, classes: list[Label], label_aliases: LabelAliases
    ) -> Int64Array:
        """Return each row's index into `classes`, or `ABSENT` for a row without probabilities."""
        config = self._config
        if config is None:
            return predictions.get_predicted_classes()
        positive_class = label_aliases.normalize_label(config.positive_class)
        if positive_class not in classes:
            return predictions.get_predicted_classes()
        column = classes.index(positive_class)
        scores = predictions.probabilities.copy()
        # Scores outside [0, 1] always win or always lose the argmax.
        scores[:, column] = np.where(scores[:, column] >= config.threshold, 2.0, -1.0)
        return predictions._replace(probabilities=scores).get_predicted_classes()
