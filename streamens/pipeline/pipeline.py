"""The wiring of the stages: decode, join, predict and learn, decide. It performs no I/O."""

from collections.abc import Iterator

import numpy as np

from streamens.connector_api.contracts import Columns, Messages
from streamens.data.batch import Batch
from streamens.errors import BadRecordError
from streamens.evaluation.evaluator import Evaluator
from streamens.jit.arrays import Int64Array
from streamens.models.base import Model
from streamens.models.estimator import PredictionBatch
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.decision_rule import DecisionRule
from streamens.pipeline.decoding.decoder import RecordDecoder
from streamens.pipeline.decoding.input_schema import InputSchema
from streamens.pipeline.feature_coverage import FeatureCoverage
from streamens.pipeline.join.label_join import LabelJoin
from streamens.pipeline.join.prediction_encoding import count_prediction_bytes
from streamens.pipeline.join.result import JoinResult
from streamens.pipeline.model_group import ModelGroup
from streamens.pipeline.output import OutputEncoder, OutputPredictions, PipelineOutput
from streamens.pipeline.records import RecordBatch
from streamens.pipeline.rejections import Rejection, RejectionStatistics, create_rejections
from streamens.storage.segmented_store import SegmentReader, SegmentWriter
from streamens.storage.state import State

# In records. Below it, the size of a stored prediction is updated at each power of two.
PREDICTION_SIZE_INTERVAL = 8192


class Pipeline:
    """Runs records through the stages. The output does not depend on the batch sizes.

    Parameters
    ----------
    base_version
        The first part of each prediction's `model_version`.
    outputs_predictions
        If false, predictions are scored but omitted from the output, which is faster.
    """

    def __init__(
        self,
        config: LearningConfig,
        model: Model,
        base_version: str,
        outputs_predictions: bool = True,
    ) -> None:
        self.decoder = RecordDecoder(config.data, InputSchema.from_model(model), config.labels)
        self.join = LabelJoin(config.labels, [name for name, _ in model.features], model.n_learned)
        self.models = ModelGroup(model, base_version)
        self.decision_rule = DecisionRule(config.decision)
        self.encoder = OutputEncoder()
        self.rejections = RejectionStatistics()
        self._data_config = config.data
        self._outputs_predictions = outputs_predictions

    @property
    def model(self) -> Model:
        """The champion's model."""
        return self.models.champion.model

    @property
    def evaluator(self) -> Evaluator:
        """The champion's evaluator."""
        return self.models.champion.evaluator

    @property
    def version(self) -> str:
        """The champion's model version."""
        return self.models.champion.version

    def process_input(self, raw: Messages | Columns) -> PipelineOutput:
        """Decode and process a source's records."""
        output = PipelineOutput()
        for records in self.decoder.decode(raw):
            output.append_output(self.process_records(records))
        return output

    def process_records(self, records: RecordBatch) -> PipelineOutput:
        """Run decoded records through the stages after the decoder.

        The join runs before the model, so it cannot know the size of a row's prediction. It gets
        the current size at fixed record counts, which keeps evictions independent of batching.
        """
        output, start = PipelineOutput(), 0
        while start < len(records):
            record_count = self.join.record_count
            interval = min(1 << record_count.bit_length(), PREDICTION_SIZE_INTERVAL)
            remaining_count = interval - record_count % interval
            stop = min(start + remaining_count, len(records))
            part = (
                records
                if stop - start == len(records)
                else records.select_rows(np.arange(start, stop))
            )
            output.append_output(self._process_part(part))
            if stop - start == remaining_count:
                self._update_prediction_size()
            start = stop
        return output

    def _update_prediction_size(self) -> None:
        self.join.stores.prediction_bytes = count_prediction_bytes(
            len(self.evaluator.classes), self.model.count_context_values()
        )

    def _process_part(self, records: RecordBatch) -> PipelineOutput:
        output, record_errors = PipelineOutput(), dict[int, BadRecordError]()
        for joined in self.join.join_records(records, self.model.schema):
            record_errors |= self._process_joined_rows(records, joined, output)
        output.rejections = create_rejections(records, record_errors)
        self.rejections.update(output.rejections)
        return output

    def _process_joined_rows(
        self, records: RecordBatch, joined: JoinResult, output: PipelineOutput
    ) -> dict[int, BadRecordError]:
        """Add the rows' predictions and events to `output`, and return the errors by record."""
        batch = joined.create_model_batch(self.evaluator.class_registry.indices)
        result = self.models.process_batch(batch, joined.get_final_label_mask())
        predicted_classes = self.decision_rule.select_classes(
            result.predictions, result.classes, records.label_aliases
        )
        emitted = self.models.create_emitted_predictions(result, predicted_classes)
        joined.store_predictions(emitted, result.predictions.contexts)
        emitted = joined.load_predictions(emitted)
        event_times = records.times[joined.record_indices]
        output.events += self.models.evaluate_predictions(result, emitted, event_times)
        if self._outputs_predictions:
            rows = np.flatnonzero(result.is_predicted)
            ids = [records.ids[index] for index in joined.record_indices[rows].tolist()]
            output.predictions.append(
                self._select_output_predictions(
                    ids, rows, result.predictions, predicted_classes, result.learned_counts
                )
            )
        return joined.map_errors_to_records(result.predictions.row_errors, emitted.has_prediction)

    def predict_records(self, raw: Messages) -> Iterator[bytes | dict[str, str]]:
        """Yield each record's encoded prediction or its rejection, without changing any state."""
        schema, model = self.decoder.schema, self.model
        # Decoding extends the schema, and one request must not affect how the next is parsed.
        for records in RecordDecoder(self._data_config, schema.clone(), is_request=True).decode(
            raw
        ):
            row_count = len(records)
            weights, predict = np.zeros(row_count), np.ones(row_count, np.bool_)
            batch = Batch(records.table, records.labels, weights, predict, validates_types=False)
            result = model.process(batch)
            predictions = self._select_output_predictions(
                records.ids,
                np.arange(row_count),
                result,
                self.decision_rule.select_classes(result, model.classes, schema.label_aliases),
                np.full(row_count, model.n_learned),
            )
            coverage = FeatureCoverage(records.table, model, self._data_config)
            for row, document in enumerate(self.encoder.encode_predictions(predictions)):
                if error := result.row_errors.get(row) or coverage.find_error(row):
                    yield Rejection(records.get_source(row), error).to_dict()
                else:
                    yield coverage.append_missing_features(row, document)

    def _select_output_predictions(
        self,
        ids: list[object],
        rows: Int64Array,
        predictions: PredictionBatch,
        predicted_classes: Int64Array,
        learned_counts: Int64Array,
    ) -> OutputPredictions:
        """Select `rows`, which `ids` corresponds to, from the arrays of a whole batch."""
        return OutputPredictions(
            ids=ids,
            classes=predictions.class_lists[-1][1],
            predicted_classes=predicted_classes[rows],
            probabilities=predictions.probabilities.take(rows, axis=0),
            class_counts=predictions.class_counts[rows],
            base_version=self.models.champion.base_version,
            learned_counts=learned_counts[rows],
        )

    def get_state(self, write_segment: SegmentWriter) -> State:
        """Return the state of all stages, without the model."""
        return {
            "decoder": self.decoder.get_state(),
            "join": self.join.get_state(write_segment),
            "models": self.models.get_state(),
            "rejections": self.rejections.get_state(),
        }

    def restore_state(self, state: State, read_segment: SegmentReader | None) -> None:
        """Load `state` into a new pipeline.

        Without `read_segment` the join stays empty, which is sufficient for `predict_records`.
        """
        self.decoder.restore_state(state["decoder"])
        self.models.restore_state(state["models"])
        self.rejections.restore_state(state["rejections"])
        if read_segment is not None:
            self.join.restore_state(state["join"], read_segment)
