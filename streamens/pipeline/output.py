"""The pipeline's typed output, and the last stage, which encodes it for a sink."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamens.connector_api.contracts import Outputs
from streamens.data.table import ABSENT
from streamens.data.values import Label
from streamens.evaluation.events import Event
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.pipeline.rejections import Rejection

encode = msgspec.json.Encoder().encode


class OutputPredictions(NamedTuple):
    """The predictions to write for one batch of records.

    Attributes
    ----------
    predicted_classes : (rows,). Indices into `classes`, or `ABSENT`.
    probabilities : (rows, classes)
    class_counts : (rows,). The number of classes that the model had when it predicted the row.
    learned_counts : (rows,). The number of rows that it had learned. The model version is
        `<base_version>.<learned count>`.
    """

    ids: list[Any]
    classes: list[Label]
    predicted_classes: Int64Array
    probabilities: Float64Array
    class_counts: Int64Array
    base_version: str
    learned_counts: Int64Array


@dataclass
class PipelineOutput:
    predictions: list[OutputPredictions] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)

    def append_output(self, other: PipelineOutput) -> None:
        self.predictions += other.predictions
        self.events += other.events
        self.rejections += other.rejections


class _PredictionDocument(msgspec.Struct, gc=False):
    """The documented JSON object. The attribute names are its keys."""

    id: Any
    prediction: Label | None
    probabilities: dict[str, float]
    model_version: str


class OutputEncoder:
    """Encodes predictions, events and rejections as one JSON document each."""

    def encode_output(self, output: PipelineOutput) -> Outputs:
        encoded = Outputs.create_empty()
        self.append_encoded(output, encoded)
        return encoded

    def append_encoded(self, output: PipelineOutput, buffer: Outputs) -> None:
        """Encode `output`, and append the documents to `buffer`."""
        for predictions in output.predictions:
            buffer.keys.extend(predictions.ids)
            buffer.predictions.extend(self.encode_predictions(predictions))
        buffer.events.extend(map(self.encode_event, output.events))
        buffer.rejected.extend(encode(rejection.to_dict()) for rejection in output.rejections)

    def encode_event(self, event: Event) -> bytes:
        return encode(event.to_dict())

    def encode_predictions(self, predictions: OutputPredictions) -> list[bytes]:
        classes, class_counts = predictions.classes, predictions.class_counts
        keys = [str(label).lower() if type(label) is bool else str(label) for label in classes]
        probability_rows = predictions.probabilities.tolist()
        for row in np.flatnonzero(class_counts < len(classes)).tolist():
            del probability_rows[row][class_counts[row] :]
        # A row is shorter than `keys` if classes were added later in the batch.
        probabilities = [dict(zip(keys, values)) for values in probability_rows]  # noqa: B905
        labels = [
            None if index == ABSENT else classes[index]
            for index in predictions.predicted_classes.tolist()
        ]
        base_version = predictions.base_version
        versions = [f"{base_version}.{count}" for count in predictions.learned_counts.tolist()]
        columns = predictions.ids, labels, probabilities, versions
        return list(map(encode, map(_PredictionDocument, *columns, strict=True)))
