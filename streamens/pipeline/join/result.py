"""The output of the label join for one batch of records."""

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from streamens.data.batch import MAX_FEATURE_CELLS, Batch, find_part_stop
from streamens.data.contexts import NO_CONTEXT, ContextTable
from streamens.data.schema import Schema
from streamens.data.table import ABSENT, Column
from streamens.data.values import MAX_WEIGHT, Label
from streamens.errors import BadRecordError
from streamens.evaluation.emitted_predictions import EmittedPredictionBatch, concatenate_predictions
from streamens.jit.arrays import BoolArray, Float32Array, Int64Array
from streamens.pipeline.join.early_learning import compute_default_weights
from streamens.pipeline.join.prediction_encoding import decode_predictions, encode_predictions
from streamens.pipeline.join.row_encoding import decode_rows
from streamens.pipeline.join.stores import IMPORTED
from streamens.pipeline.records import RecordBatch
from streamens.storage.segmented_store import Entry


@dataclass
class JoinResult:
    """One part of the rows for the model, and their links to the join's pending rows.

    A row with a late label occurs twice: unlabelled when it arrives, to be predicted, and again
    when its label arrives, to be learned. Both occurrences can be in the same batch.

    Attributes
    ----------
    record_indices : (rows,). The input record that triggered each row.
    record_errors : by record index, the errors of the records that are in no row
    buffered_entries : by row, the entries of the rows that arrived in this batch and are stored
    matched_entries : by row, the entries of the pending rows that got their label
    prediction_rows : (rows,). Where each row's prediction is: at the row at which it arrived, or
        from `rows` upwards in `stored_predictions`. None if no row was matched.
    unscored_rows : the matched rows whose prediction must not be scored
    stored_predictions : the predictions of the matched rows that arrived in an earlier batch
    provisional_rows : the matched rows that are learned early. They are also in `unscored_rows`.
    survivals : for each of those, the fraction of reports that come later; 0 for a reported row
    already_learned_rows : the matched rows that were learned early, and are now only scored
    """

    batch: Batch
    record_indices: Int64Array
    record_errors: dict[int, BadRecordError]
    buffered_entries: dict[int, Entry] = field(default_factory=dict)
    matched_entries: dict[int, Entry] = field(default_factory=dict)
    prediction_rows: Int64Array | None = None
    unscored_rows: list[int] = field(default_factory=list)
    stored_predictions: EmittedPredictionBatch | None = None
    provisional_rows: list[int] = field(default_factory=list)
    survivals: list[float] = field(default_factory=list)
    already_learned_rows: list[int] = field(default_factory=list)

    def create_model_batch(self, class_indices: Mapping[Label, int]) -> Batch:
        """Return `batch` with the weights to learn by. `class_indices` are the evaluator's."""
        if not (self.provisional_rows or self.already_learned_rows):
            return self.batch
        weights, rows = self.batch.weights.copy(), np.array(self.provisional_rows, np.int64)
        weights[self.already_learned_rows] = 0.0
        if len(rows):
            # A provisional row is always in a later part than its arrival.
            assert self.stored_predictions is not None
            assert self.prediction_rows is not None
            stored, stored_rows = self.stored_predictions, self.prediction_rows[rows] - len(weights)
            labels = self.batch.labels.take(rows)
            indices = [class_indices.get(label, ABSENT) for label in labels.values]
            columns = labels.map_codes(indices, ABSENT)
            is_stored = (columns != ABSENT) & (columns < stored.probabilities.shape[1])
            probabilities = np.zeros(len(rows), np.float32)
            probabilities[is_stored] = stored.probabilities[
                stored_rows[is_stored], columns[is_stored]
            ]
            weights[rows] *= compute_default_weights(probabilities, np.array(self.survivals))
        return self.batch._replace(weights=weights)

    def get_final_label_mask(self) -> BoolArray:
        """Return which rows have their final label and a positive weight."""
        is_final = self.batch.learn
        is_final[self.provisional_rows] = False
        return is_final

    def store_predictions(
        self, predictions: EmittedPredictionBatch, contexts: Float32Array
    ) -> None:
        """Attach to each buffered row its emitted prediction and its slot of `contexts`."""
        if not self.buffered_entries:
            return
        rows = np.fromiter(self.buffered_entries, np.int64)
        rows = rows[predictions.has_prediction[rows]]
        row_contexts = contexts.take(self.batch.contexts.slots[rows], axis=0)
        encoded = encode_predictions(predictions.select_rows(rows), row_contexts)
        for row, data in zip(rows.tolist(), encoded, strict=True):
            self.buffered_entries[row].attachment = data

    def load_predictions(self, predictions: EmittedPredictionBatch) -> EmittedPredictionBatch:
        """Return `predictions` with each matched row's prediction from when it arrived."""
        if self.prediction_rows is None:
            return predictions
        if self.stored_predictions is not None:
            predictions = concatenate_predictions([predictions, self.stored_predictions])
        selected = predictions.select_rows(self.prediction_rows)
        selected.has_prediction[self.unscored_rows] = False
        return selected

    def map_errors_to_records(
        self, row_errors: dict[int, BadRecordError], has_prediction: BoolArray
    ) -> dict[int, BadRecordError]:
        """Return `record_errors` with the model's errors, given `load_predictions`' mask."""
        record_errors = dict(self.record_errors)
        # A provisional row's error recurs, and is reported, when the row gets its final label.
        unscored_rows = set(self.unscored_rows).difference(self.provisional_rows)
        for row, error in row_errors.items():
            record_index = int(self.record_indices[row])
            entry = self.matched_entries.get(row)
            if entry is None:
                record_errors[record_index] = error
            # A row without a prediction was already rejected on arrival.
            elif has_prediction[row] or row in unscored_rows:
                message = f"the pending row with id {entry.key!r}, released by this record: {error}"
                record_errors[record_index] = BadRecordError(error.reason, message)
        return record_errors


class JoinResultBuilder:
    """Collects the rows of a `JoinResult`, in order."""

    def __init__(self) -> None:
        self._record_indices: list[int] = []
        self._labels: list[Label | None] = []
        self._buffered_rows: list[int] = []
        self._buffered_entries: dict[int, Entry] = {}
        self._arrival_rows_by_identity: dict[int, int] = {}  # of entries created in this batch
        # By arrival row, the last row that released it, unless it has been stored again since.
        self._release_rows: dict[int, int] = {}
        self._unscored_rows: list[int] = []
        # One for each matched entry. The arrival row is `ABSENT` if it is in an earlier batch.
        self._matched_rows: list[int] = []
        self._matched_entries: list[Entry] = []
        self._arrival_rows: list[int] = []
        self._weight_factors: list[float] = []
        self._provisional_rows: list[int] = []
        self._survivals: list[float] = []  # one for each provisional row
        self._already_learned_rows: list[int] = []
        self._part_starts: list[int] = []

    @property
    def row_count(self) -> int:
        return len(self._labels)

    @classmethod
    def from_rows(cls, record_indices: Int64Array, labels: list[Label | None]) -> Self:
        builder = cls()
        builder._record_indices, builder._labels = record_indices.tolist(), labels
        return builder

    def link_entries(
        self,
        buffered_entries: dict[int, Entry],
        matched_entries: dict[int, Entry],
        arrival_rows: list[int],
        weight_factors: list[float],
    ) -> None:
        """Mark rows as buffered or released, after `from_rows`. The dicts are keyed by row."""
        self._buffered_rows, self._buffered_entries = list(buffered_entries), buffered_entries
        self._release_rows = dict(zip(arrival_rows, matched_entries, strict=True))
        self._matched_rows = list(matched_entries)
        self._matched_entries = list(matched_entries.values())
        self._arrival_rows, self._weight_factors = arrival_rows, weight_factors
        self._unscored_rows = [
            row for row, entry in matched_entries.items() if entry.tag == IMPORTED
        ]

    def add_row(self, record_index: int, label: Label | None) -> None:
        """Add a record's row, to be predicted and, if it has a label, learned."""
        self._record_indices.append(record_index)
        self._labels.append(label)

    def add_buffered_row(self, record_index: int, entry: Entry) -> None:
        """Add a record's row, whose prediction is to be attached to `entry`."""
        row = self._arrival_rows_by_identity[id(entry)] = len(self._labels)
        self._buffered_rows.append(row)
        self._buffered_entries[row] = entry
        self._record_indices.append(record_index)
        self._labels.append(None)

    def add_released_row(
        self, record_index: int, entry: Entry, label: Label, weight_factor: float, is_scored: bool
    ) -> None:
        """Add the row in `entry`, to be learned."""
        row, arrival_row = len(self._labels), self._arrival_rows_by_identity.get(id(entry), ABSENT)
        self._release_rows[arrival_row] = row
        self._matched_rows.append(row)
        self._matched_entries.append(entry)
        self._arrival_rows.append(arrival_row)
        self._weight_factors.append(weight_factor)
        if not is_scored:
            self._unscored_rows.append(row)
        self._record_indices.append(record_index)
        self._labels.append(label)

    def add_provisional_row(
        self, record_index: int, entry: Entry, label: Label, weight_factor: float, survival: float
    ) -> None:
        """Add the row in `entry`, which stays pending, to be learned without being scored.

        Use `split_parts_at` to separate it from its arrival.
        """
        self._provisional_rows.append(self.row_count)
        self._survivals.append(survival)
        self.add_released_row(record_index, entry, label, weight_factor, is_scored=False)

    def mark_last_row_as_learned(self) -> None:
        self._already_learned_rows.append(self.row_count - 1)

    def split_parts_at(self, row: int) -> None:
        """Make `row` the first of a part. Calls must be in ascending order."""
        self._part_starts.append(row)

    def replace_entry(self, old_entry: Entry, new_entry: Entry) -> None:
        """Record that a row has moved to another store."""
        if (row := self._arrival_rows_by_identity.pop(id(old_entry), None)) is not None:
            self._arrival_rows_by_identity[id(new_entry)] = row
            self._buffered_entries[row] = new_entry
            self._release_rows.pop(row, None)

    def iter_results(
        self, records: RecordBatch, record_errors: dict[int, BadRecordError], schema: Schema
    ) -> Iterator[JoinResult]:
        """Yield the rows in parts. Each must be processed, and its predictions stored, in turn."""
        labels, start, max_rows = Column.from_values(self._labels), 0, len(self._labels)
        while True:
            stop = min(find_part_stop(schema, labels, start), start + max_rows)
            if (index := bisect.bisect_right(self._part_starts, start)) < len(self._part_starts):
                stop = min(stop, self._part_starts[index])
            result = self._build_result(records, record_errors, labels, range(start, stop))
            if result is None:
                max_rows = (stop - start) // 2
                continue
            yield result
            if (start := stop) == len(self._labels):
                return

    def _build_result(
        self,
        records: RecordBatch,
        record_errors: dict[int, BadRecordError],
        labels: Column,
        rows: range,
    ) -> JoinResult | None:
        """Return the result for `rows`, or None if its table would be too large."""
        start, row_count = rows.start, len(rows)
        record_indices = np.array(self._record_indices[start : rows.stop], np.int64)
        matches = _find_slice(self._matched_rows, rows)
        matched_rows = np.array(self._matched_rows[matches], np.int64) - start
        entries, batch_arrival_rows = self._matched_entries[matches], self._arrival_rows[matches]
        arrival_rows = np.maximum(np.array(batch_arrival_rows, np.int64) - start, ABSENT)
        buffered_rows = self._buffered_rows[_find_slice(self._buffered_rows, rows)]

        # Rows that arrived in this part are still in `records`. Only the others are decoded.
        table, weights = records.table, records.weights
        source_rows, prediction_rows = record_indices.copy(), np.arange(row_count)
        source_rows[matched_rows] = record_indices[arrival_rows]
        prediction_rows[matched_rows] = arrival_rows
        stored_predictions, stored_contexts = None, np.zeros((0, 1), np.float32)
        if earlier := np.flatnonzero(arrival_rows == ABSENT).tolist():
            if len(records) > row_count:
                table, weights = table.take(source_rows), weights[source_rows]
                source_rows = np.arange(row_count)
            max_feature_count = MAX_FEATURE_CELLS // row_count if row_count > 1 else math.inf
            if len(table.number_names) + len(table.texts) > max_feature_count:
                return None
            decoded = decode_rows([entries[i].payload for i in earlier], max_feature_count)
            if decoded is None:
                return None
            source_rows[matched_rows[earlier]] = len(table) + np.arange(len(earlier))
            table, weights = table.concatenate_with(decoded[0]), np.append(weights, decoded[1])
            # A row that arrived in an earlier part has its prediction in its most recent entry.
            attachments = [
                self._buffered_entries.get(batch_arrival_rows[i], entries[i]).attachment
                for i in earlier
            ]
            stored_predictions, stored_contexts = decode_predictions(attachments)
            prediction_rows[matched_rows[earlier]] = row_count + np.arange(len(earlier))

        weights = weights[source_rows]
        weight_factors = self._weight_factors[matches]
        weights[matched_rows] = np.minimum(weights[matched_rows] * weight_factors, MAX_WEIGHT)
        predict = ~records.learn_only[record_indices]
        predict[matched_rows] = False
        contexts = _create_context_table(
            np.array(buffered_rows, np.int64) - start, prediction_rows, stored_contexts
        )
        part_labels = labels.slice_rows(start, rows.stop)
        return JoinResult(
            Batch(table.take(source_rows), part_labels, weights, predict, contexts),
            record_indices,
            record_errors,
            {
                row - start: self._buffered_entries[row]
                for row in buffered_rows
                if self._release_rows.get(row, rows.stop) >= rows.stop
            },
            dict(zip(matched_rows.tolist(), entries, strict=True)),
            prediction_rows if entries else None,
            _select_offsets(self._unscored_rows, rows),
            stored_predictions,
            _select_offsets(self._provisional_rows, rows),
            self._survivals[_find_slice(self._provisional_rows, rows)],
            _select_offsets(self._already_learned_rows, rows),
        )


def iter_unjoined_results(
    batch: Batch,
    record_indices: Int64Array,
    record_errors: dict[int, BadRecordError],
    schema: Schema,
) -> Iterator[JoinResult]:
    """Yield rows that involve no pending row in parts. Each must be processed in turn."""
    start = 0
    while True:
        stop = find_part_stop(schema, batch.labels, start)
        yield JoinResult(batch.slice_rows(start, stop), record_indices[start:stop], record_errors)
        if (start := stop) == len(record_indices):
            return


def _find_slice(sorted_rows: list[int], rows: range) -> slice:
    return slice(*(bisect.bisect_left(sorted_rows, row) for row in (rows.start, rows.stop)))


def _select_offsets(sorted_rows: list[int], rows: range) -> list[int]:
    return [row - rows.start for row in sorted_rows[_find_slice(sorted_rows, rows)]]


def _create_context_table(
    buffered_rows: Int64Array, prediction_rows: Int64Array, stored_contexts: Float32Array
) -> ContextTable:
    """Return a table with an empty slot for each buffered row, and then `stored_contexts`."""
    buffered_count, (stored_count, width) = len(buffered_rows), stored_contexts.shape
    values = np.zeros((buffered_count + stored_count, width), np.float32)
    values[buffered_count:] = stored_contexts
    slots = np.append(
        np.full(len(prediction_rows), NO_CONTEXT), np.arange(buffered_count, len(values))
    )
    slots[buffered_rows] = np.arange(buffered_count)
    return ContextTable(values, slots[prediction_rows] if len(values) else slots[:0])
