"""The stage that runs the models on joined rows, and evaluates their predictions."""

import hashlib
import math
import time
from dataclasses import dataclass, field

import numpy as np

from streamens.data.batch import Batch
from streamens.data.table import ABSENT, Table
from streamens.data.values import Label
from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.evaluation.evaluator import Evaluator
from streamens.evaluation.events import BatchEvent, Event, EventCategory
from streamens.jit.arrays import BoolArray, Float64Array, Int64Array
from streamens.models.base import Model
from streamens.models.estimator import PredictionBatch
from streamens.models.persistence import get_model_state
from streamens.storage import container
from streamens.storage.state import State


def compute_model_hash(model: Model) -> str:
    """Return a short hash of the model's current state, for use as its base version."""
    return hashlib.sha256(container.encode(get_model_state(model))).hexdigest()[:8]


@dataclass
class EvaluatedModel:
    """A model with its evaluator. `base_version` identifies the state from which it started."""

    model: Model
    base_version: str
    evaluator: Evaluator = field(default_factory=Evaluator)

    @property
    def version(self) -> str:
        return f"{self.base_version}.{self.model.n_learned}"


@dataclass
class ModelResult:
    """The champion's output for one batch. Rows that it rejected are in neither mask.

    Attributes
    ----------
    classes : the labels of the probability columns
    is_predicted, has_final_label : (rows,)
    row_numbers : (rows,). The stream index of the last row predicted up to each row, or -1.
    learned_counts : (rows,). The model's `n_learned` before each row.
    evaluator_classes : (classes,). The evaluator's class index for each of `classes`.
    true_labels : (rows,). The evaluator's class index of a final label, otherwise `ABSENT`.
    baseline_predictions : (rows, 2). See `Evaluator.update_baselines`.
    """

    table: Table
    predictions: PredictionBatch
    classes: list[Label]
    is_predicted: BoolArray
    has_final_label: BoolArray
    row_numbers: Int64Array
    learned_counts: Int64Array
    evaluator_classes: Int64Array
    true_labels: Int64Array
    baseline_predictions: Int64Array
    new_class_events: list[BatchEvent]
    member_events: list[BatchEvent]


class ModelGroup:
    """The models that process a stream, currently only the champion.

    The row counts cover the whole stream, including rows from before a model was replaced.
    """

    def __init__(self, model: Model, base_version: str) -> None:
        self.champion = EvaluatedModel(model, base_version)
        self.champion.evaluator.register_classes(model.classes)
        self.predicted_row_count = 0
        self.learned_row_count = 0

    def process_batch(self, batch: Batch, has_final_label: BoolArray) -> ModelResult:
        """Predict and learn the rows in order, with the champion and the baselines.

        `batch` must be one part, as `find_part_stop` defines it. The baselines and
        `learned_row_count` take the rows in `has_final_label`, including those learned earlier.
        """
        model, evaluator = self.champion.model, self.champion.evaluator
        initial_learned_count, first_member_event = model.n_learned, model.n_member_events
        predictions = model.process(batch._replace(validates_types=False))
        classes = predictions.class_lists[-1][1]

        is_accepted = np.ones(len(batch.table), np.bool_)
        is_accepted[list(predictions.row_errors)] = False
        is_predicted, is_learned = batch.predict & is_accepted, batch.learn & is_accepted
        row_numbers = self.predicted_row_count - 1 + np.cumsum(is_predicted)
        learned_counts_after = initial_learned_count + np.cumsum(is_learned)
        self.predicted_row_count += int(np.count_nonzero(is_predicted))

        indices_by_label = evaluator.class_registry.indices
        new_labels = [label for label in model.classes if label not in indices_by_label]
        evaluator_classes = evaluator.register_classes(classes + model.classes)[: len(classes)]
        new_classes = [indices_by_label[label] for label in new_labels]
        label_indices = [indices_by_label.get(label, ABSENT) for label in batch.labels.values]
        true_labels = batch.labels.map_codes(label_indices, ABSENT)
        has_final_label = has_final_label & is_accepted & (true_labels != ABSENT)
        self.learned_row_count += int(np.count_nonzero(has_final_label))
        true_labels[~has_final_label] = ABSENT
        baselines, new_class_events = evaluator.update_baselines(true_labels, new_classes)
        return ModelResult(
            table=batch.table,
            predictions=predictions,
            classes=classes,
            is_predicted=is_predicted,
            has_final_label=has_final_label,
            row_numbers=row_numbers,
            learned_counts=learned_counts_after - is_learned,
            evaluator_classes=evaluator_classes,
            true_labels=true_labels,
            baseline_predictions=baselines,
            new_class_events=new_class_events,
            member_events=_read_member_events(model, first_member_event, learned_counts_after),
        )

    def create_emitted_predictions(
        self, result: ModelResult, predicted_classes: Int64Array
    ) -> EmittedPredictionBatch:
        """Combine `result` with the decision rule's indices into `result.classes`."""
        row_count = len(predicted_classes)
        probabilities = np.zeros((row_count, len(self.champion.evaluator.classes)), np.float32)
        probabilities[:, result.evaluator_classes] = result.predictions.probabilities
        return EmittedPredictionBatch(
            has_prediction=result.is_predicted,
            # `ABSENT` is -1, so it selects the appended element.
            predicted_classes=np.append(result.evaluator_classes, ABSENT)[predicted_classes],
            no_change_classes=result.baseline_predictions[:, 0],
            majority_classes=result.baseline_predictions[:, 1],
            probabilities=probabilities,
            class_epochs=np.full(row_count, self.champion.evaluator.class_registry.epoch),
        )

    def evaluate_predictions(
        self, result: ModelResult, emitted: EmittedPredictionBatch, event_times: Float64Array
    ) -> list[Event]:
        """Update the evaluator, and return all events of the batch in row order.

        `emitted` must include the earlier predictions of rows with late labels. `event_times`
        has one time or NaN per row.
        """
        evaluator = self.champion.evaluator
        row_count = len(result.table)
        predicted_rows = np.flatnonzero(result.is_predicted)
        distribution_events = evaluator.observe_predictions(
            result.table if len(predicted_rows) == row_count else result.table.take(predicted_rows),
            emitted.predicted_classes[predicted_rows],
        )
        scored_rows = np.flatnonzero(result.has_final_label & emitted.has_prediction)
        error_events = evaluator.score_predictions(
            result.row_numbers[scored_rows],
            result.true_labels[scored_rows],
            emitted if len(scored_rows) == row_count else emitted.select_rows(scored_rows),
            result.baseline_predictions[scored_rows, 1],
        )
        batch_events = [
            *result.new_class_events,
            *_map_offsets(distribution_events, predicted_rows),
            *_map_offsets(error_events, scored_rows),
            *result.member_events,
        ]

        events = []
        for batch_event in sorted(batch_events, key=lambda event: event.offset):
            event_time = float(event_times[batch_event.offset])
            event = Event(
                category=batch_event.category,
                kind=batch_event.kind,
                row=max(int(result.row_numbers[batch_event.offset]), 0),
                time=time.time() if math.isnan(event_time) else event_time,
                details=batch_event.details,
            )
            if event.category is EventCategory.DRIFT:
                evaluator.record_event(event)
            events.append(event)
        return events

    def get_state(self) -> State:
        """Return the state without the model, which a checkpoint stores at its top level."""
        return {
            "predicted_row_count": self.predicted_row_count,
            "learned_row_count": self.learned_row_count,
            "champion": {
                "base_version": self.champion.base_version,
                "evaluator": self.champion.evaluator.get_state(),
            },
        }

    def restore_state(self, state: State) -> None:
        """Restore the counts and the evaluator, and keep the model and its base version."""
        self.predicted_row_count = state["predicted_row_count"]
        self.learned_row_count = state["learned_row_count"]
        evaluator = self.champion.evaluator = Evaluator()
        evaluator.restore_state(state["champion"]["evaluator"])
        evaluator.register_classes(self.champion.model.classes)


def _read_member_events(
    model: Model, first_sequence: int, learned_counts_after: Int64Array
) -> list[BatchEvent]:
    """Return the members pruned or recalled, located by `n_learned` after each row."""
    if model.n_member_events == first_sequence:
        return []
    last_row = len(learned_counts_after) - 1
    return [
        BatchEvent(
            kind=f"member_{event.kind}",
            offset=min(int(np.searchsorted(learned_counts_after, event.clock)), last_row),
            details={"reason": event.reason or None, "age": event.age, "error": event.error},
            category=EventCategory.MEMBER,
        )
        for event in model.member_events(first_sequence)
        if event.kind != "added"
    ]


def _map_offsets(events: list[BatchEvent], rows: Int64Array) -> list[BatchEvent]:
    """Convert offsets into the subset `rows` to offsets into the batch."""
    return [event._replace(offset=int(rows[event.offset])) for event in events]
