"""Quality metrics and drift detection for one model's predictions."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamens.data.table import ABSENT, Column, Table
from streamens.data.values import Label
from streamens.evaluation import scoring_kernel
from streamens.evaluation.class_registry import EVICTED_LABEL, ClassRegistry
from streamens.evaluation.drift.detector import FeatureDriftDetector
from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.evaluation.events import BatchEvent, Event
from streamens.evaluation.quality import QualityAccumulator
from streamens.evaluation.summary import DriftSummary, EvaluationSummary
from streamens.jit.arrays import Int64Array, copy_overlap
from streamens.jit.compilation import compile_entry_point
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

DRIFT_EVENT_KINDS = (
    "accuracy_drift",
    "class_drift",
    "feature_drift",
    "prediction_drift",
    "new_category",
    "new_class",
)
MAX_RECENT_EVENTS = 200
MAX_ACCURACY_DRIFT_ROWS = 10_000
MAX_RANKED_FEATURES = 20
# A class that first appears within this many labels raises no `new_class` event.
WARMUP_LABEL_COUNT = 100


class Evaluator:
    """Scores emitted predictions, and detects drift in errors, features and predictions.

    It assigns its own class indices, because restoring another model can change the model's.
    """

    def __init__(self) -> None:
        self.class_registry = ClassRegistry()
        self._quality = QualityAccumulator()
        self._unanswered_count = 0
        self._scoring = scoring_kernel.allocate_scoring_state(0)
        self._feature_drift = FeatureDriftDetector()
        self._prediction_drift = FeatureDriftDetector()
        self._recent_events: deque[dict[str, Any]] = deque(maxlen=MAX_RECENT_EVENTS)
        self._accuracy_drift_rows: deque[int] = deque(maxlen=MAX_ACCURACY_DRIFT_ROWS)
        self._event_counts = Counter(dict.fromkeys(DRIFT_EVENT_KINDS, 0))

    @property
    def classes(self) -> list[Label]:
        return self.class_registry.labels

    def register_classes(self, labels: Sequence[Label]) -> Int64Array:
        """Return the class index of each label. New labels may evict classes not in `labels`."""
        registry = self.class_registry
        reused_indices = registry.add_labels(labels, self._scoring.class_counts)
        if len(self.classes) > len(self._scoring.class_counts):
            resized = scoring_kernel.allocate_scoring_state(len(self.classes))
            copy_overlap(self._scoring, resized)
            self._scoring = resized
        self._quality.ensure_class_count(len(self.classes))
        for index in reused_indices:
            self._merge_class(index, registry.indices[EVICTED_LABEL])
        return np.array([registry.indices[label] for label in labels], np.int64)

    def _merge_class(self, source: int, target: int) -> None:
        """Move the counts of class index `source` to `target`, and reset its detectors."""
        self._quality.merge_class(source, target)
        scoring = self._scoring
        scoring.class_counts[target] += scoring.class_counts[source]
        scoring.class_counts[source] = 0
        scoring.adwin_detectors[source + 1] = scoring.deferred_alarms[source] = 0
        for baseline in "last_class", "majority_class":
            if scoring.counters[baseline][0] == source + 1:
                scoring.counters[baseline] = target + 1

    def update_baselines(
        self, true_labels: Int64Array, new_classes: Sequence[int]
    ) -> tuple[Int64Array, list[BatchEvent]]:
        """Return the baselines' test-then-train predictions, and the `new_class` events.

        `true_labels` has a class index for each learned row and `ABSENT` for the others. The
        predictions have shape (rows, 2): no-change baseline, then majority baseline.
        """
        label_counts = int(self._scoring.class_counts.sum()) + np.cumsum(true_labels != ABSENT)
        events = []
        for class_index in new_classes:
            offset = int(np.argmax(true_labels == class_index))
            if label_counts[offset] > WARMUP_LABEL_COUNT:
                details = {"class": self.classes[class_index], "size": 1.0, "direction": "new"}
                events.append(BatchEvent("new_class", offset, details))
        # Kernels get copies, since a read-only or strided array would trigger another compilation.
        arguments = self._scoring, np.array(true_labels), np.empty((len(true_labels), 2), np.int64)
        compile_entry_point(scoring_kernel.predict_baselines, *arguments)(*arguments)
        return arguments[-1], events

    def observe_predictions(self, table: Table, predicted_classes: Int64Array) -> list[BatchEvent]:
        """Count null predictions, and update the drift detectors that need no labels."""
        self._unanswered_count += int(np.count_nonzero(predicted_classes == ABSENT))
        events = [
            BatchEvent(fields.pop("event"), fields.pop("offset"), fields)
            for fields in map(dict, self._feature_drift.update(table))
        ]
        prediction_column = {"prediction": Column(predicted_classes, self.classes)}
        prediction_table = Table([], np.empty((len(table), 0)), prediction_column)
        for fields in self._prediction_drift.update(prediction_table):
            if fields["event"] == "feature_drift" and fields["direction"] == "mix":
                details = {"size": fields["size"], "direction": fields["direction"]}
                events.append(BatchEvent("prediction_drift", fields["offset"], details))
        return events

    def score_predictions(
        self,
        row_numbers: Int64Array,
        true_labels: Int64Array,
        predictions: EmittedPredictionBatch,
        current_majority_classes: Int64Array,
    ) -> list[BatchEvent]:
        """Score the non-null `predictions`, and return an event for each increase in error rate.

        `row_numbers` gives the position in the stream at which each label arrived, and
        `current_majority_classes` the majority baseline just before it. That replaces a baseline
        that had no label at prediction time, which happens if the model was trained elsewhere.
        """
        if not len(row_numbers):
            return []
        predictions = self.class_registry.remap_predictions(predictions)
        no_change_classes, majority_classes = (
            np.where(classes == ABSENT, current_majority_classes, classes)
            for classes in (predictions.no_change_classes, predictions.majority_classes)
        )
        predictions = predictions._replace(
            no_change_classes=no_change_classes, majority_classes=majority_classes
        )
        self._quality.update(row_numbers, true_labels, predictions)
        rows = np.flatnonzero(predictions.predicted_classes != ABSENT)
        alarms = np.empty((2 * len(rows) + len(self.classes), 4))
        is_error = predictions.predicted_classes != true_labels
        arguments = self._scoring, true_labels[rows], is_error[rows], alarms
        alarm_count = compile_entry_point(scoring_kernel.detect_error_drift, *arguments)(*arguments)
        return [
            self._create_alarm_event(int(rows[int(index)]), *alarm)
            for index, *alarm in alarms[:alarm_count].tolist()
        ]

    def _create_alarm_event(
        self, offset: int, class_index: float, error_before: float, error_after: float
    ) -> BatchEvent:
        details = {
            "size": error_after - error_before,
            "before": 1 - error_before,
            "after": 1 - error_after,
            "direction": "down",
        }
        if class_index == scoring_kernel.ALL_CLASSES:
            return BatchEvent("accuracy_drift", offset, details)
        label = self.classes[int(class_index)]
        return BatchEvent("class_drift", offset, {"class": label, **details})

    def record_event(self, event: Event) -> None:
        """Include a drift event in the summary."""
        self._recent_events.append(event.to_dict())
        self._event_counts[event.kind] += 1
        if event.kind == "accuracy_drift":
            self._accuracy_drift_rows.append(event.row)

    def export_baselines(self) -> State:
        """Return what the baselines have learned, by label, for `import_baselines`."""
        last_class = int(self._scoring.counters["last_class"][0])
        return {
            "classes": self.classes,
            "class_counts": self._scoring.class_counts.tolist(),
            "last_label": self.classes[last_class - 1] if last_class else None,
        }

    def import_baselines(self, state: State) -> None:
        """Continue another evaluator's baselines. Classes that are not registered are omitted."""
        counts_by_label = dict(zip(state["classes"], state["class_counts"], strict=True))
        class_counts, counters = self._scoring.class_counts, self._scoring.counters
        class_counts[:] = [counts_by_label.get(label, 0) for label in self.classes]
        if class_counts.any():
            counters["majority_class"] = class_counts.argmax() + 1
        if state["last_label"] in self.classes:
            counters["last_class"] = self.classes.index(state["last_label"]) + 1

    def get_monitored_features(self) -> list[str]:
        return self._feature_drift.get_names()

    def get_id_like_features(self) -> list[str]:
        return self._feature_drift.get_id_like_names()

    def get_summary(self) -> EvaluationSummary:
        return EvaluationSummary(
            unanswered_count=self._unanswered_count,
            overall=self._quality.compute_overall_metrics(self.classes),
            recent=self._quality.compute_recent_metrics(self.classes),
            drift=DriftSummary(
                accuracy_drift_rows=list(self._accuracy_drift_rows),
                event_counts=dict(self._event_counts),
                recent_events=list(self._recent_events),
                top_features=self._feature_drift.rank_features(MAX_RANKED_FEATURES),
            ),
            curve=self._quality.compute_accuracy_curve(),
        )

    def get_state(self) -> State:
        return {
            "classes": self.classes,
            "class_epochs": self.class_registry.epochs,
            "quality": self._quality.get_state(),
            "unanswered_count": self._unanswered_count,
            "scoring": get_array_state(self._scoring),
            "feature_drift": self._feature_drift.get_state(),
            "prediction_drift": self._prediction_drift.get_state(),
            "recent_events": list(self._recent_events),
            "accuracy_drift_rows": list(self._accuracy_drift_rows),
            "event_counts": self._event_counts,
        }

    def restore_state(self, state: State) -> None:
        """Load `state` into an evaluator that has no classes registered yet."""
        self._quality.restore_state(state["quality"])
        self.class_registry = ClassRegistry(state["classes"], state["class_epochs"])
        self.register_classes(self.classes)
        self._unanswered_count = state["unanswered_count"]
        restore_array_state(state["scoring"], self._scoring)
        self._feature_drift.restore_state(state["feature_drift"])
        self._prediction_drift.restore_state(state["prediction_drift"])
        self._recent_events.extend(state["recent_events"])
        self._accuracy_drift_rows.extend(state["accuracy_drift_rows"])
        self._event_counts.update(state["event_counts"])
