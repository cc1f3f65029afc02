"""Decoding of a source's payloads into validated records."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from streamens.codecs.config import DataConfig
from streamens.codecs.inference import LEARN_ONLY, TableProfile, find_name
from streamens.codecs.json_records import parse_messages
from streamens.codecs.text_values import read_scalar
from streamens.codecs.times import read_time
from streamens.connector_api.contracts import Columns, Messages
from streamens.data.table import ABSENT, Column, Table
from streamens.data.values import Label
from streamens.errors import BadRecordError, quote_value
from streamens.jit.arrays import BoolArray
from streamens.pipeline.column_tracker import ColumnTracker
from streamens.pipeline.config import LabelsConfig
from streamens.pipeline.declared_classes import DeclaredClasses
from streamens.pipeline.decoding import fields
from streamens.pipeline.decoding.array_limits import iter_record_groups
from streamens.pipeline.decoding.feature_reader import FeatureReader
from streamens.pipeline.decoding.fields import Cells, RowErrors
from streamens.pipeline.decoding.generated_ids import IdGenerator, find_present_ids
from streamens.pipeline.decoding.input_schema import InputSchema
from streamens.pipeline.decoding.label_column import pop_inferred_label_column
from streamens.pipeline.decoding.label_topics import (
    fill_missing_labels,
    find_label_topic_records,
    reject_incomplete_labels,
)
from streamens.pipeline.records import RecordBatch, RecordSource
from streamens.storage.state import State

# A record can be as large as the broker allows, so its untruncated rejection could not be sent.
MAX_SOURCE_TEXT_BYTES = 2000


class RecordDecoder:
    """Splits records into id, label, time, weight and features. It extends `schema` in place.

    `labels_config` is None if the records are not joined. They then need no id.
    """

    def __init__(
        self,
        config: DataConfig,
        schema: InputSchema,
        labels_config: LabelsConfig | None = None,
        is_request: bool = False,
    ) -> None:
        self.schema = schema
        self.record_count = 0
        self.column_tracker = ColumnTracker(config)
        self._config = config
        self._is_request = is_request
        self._declared_classes = DeclaredClasses(config.classes)
        self._labels_config = labels_config
        self._id_generator = IdGenerator()
        self._feature_reader = FeatureReader(config, schema)

    @property
    def label_column(self) -> str | None:
        """The configured or inferred name of the label column."""
        return self._config.label or self.schema.label_column

    def get_state(self) -> State:
        return {
            "record_count": self.record_count,
            "has_records_with_ids": self._id_generator.has_records_with_ids,
            "input_schema": self.schema.get_state(),
        }

    def restore_state(self, state: State) -> None:
        self.record_count = state["record_count"]
        self._id_generator.has_records_with_ids = state["has_records_with_ids"]
        self.schema.restore_state(state["input_schema"])

    def decode(self, raw: Messages | Columns) -> Iterator[RecordBatch]:
        """Yield the records of `raw`. Sparse messages are split into several batches."""
        if isinstance(raw, Messages):
            yield from self._decode_messages(raw)
            return
        yield self._decode_columns(
            self._feature_reader.read_categorical_as_text(raw),
            len(raw),
            raw.profile,
            dict(raw.unreadable),
            functools.partial(_get_row_source, raw),
        )

    def _decode_messages(self, messages: Messages) -> Iterator[RecordBatch]:
        parsed = parse_messages(messages.payloads)

        def get_source(first_row: int, offset: int) -> RecordSource:
            message_index = parsed.origins[first_row + offset]
            location = messages.source_locations[message_index]
            if get_array_item := parsed.get_array_item(first_row + offset):
                item_index, record = get_array_item
                text = _to_source_text(msgspec.json.encode(record))
                return RecordSource(f"{location}#{item_index}", text)
            return RecordSource(location, _to_source_text(messages.payloads[message_index]))

        model_schema, partitions = self.schema.model_schema, self._find_partitions(messages)
        groups = iter_record_groups(parsed, model_schema, self.label_column, self._is_request)
        for rows, columns in groups:
            origins = parsed.origins[rows.start : rows.stop]
            records = self._decode_columns(
                columns,
                len(rows),
                messages.profile,
                {
                    row - rows.start: error
                    for row, error in parsed.row_errors.items()
                    if row in rows
                },
                functools.partial(get_source, rows.start),
                messages.id_from_location,
                partitions and [partitions[origin] for origin in origins],
            )
            if messages.times is not None and self._config.time is None:
                timestamps = np.array(messages.times)[origins]
                is_valid = (timestamps >= 0) & (
                    timestamps < time.time() + fields.MAX_FUTURE_SECONDS
                )
                records.times = np.where(is_valid, timestamps, np.nan)
            yield records

    def _find_partitions(self, messages: Messages) -> list[str] | None:
        """Return each message's "TOPIC/PARTITION", if the source has any and the join needs it."""
        config = self._labels_config
        if not (config and (config.topics or config.wait) and messages.id_from_location):
            return None
        return [location.rpartition("/")[0] for location in messages.source_locations]

    def _decode_columns(
        self,
        all_columns: Mapping[str, Cells],
        row_count: int,
        profile: TableProfile | None,
        row_errors: RowErrors,
        get_source: Callable[[int], RecordSource],
        id_from_location: bool = False,
        partitions: list[str] | None = None,
    ) -> RecordBatch:
        """Remove each special column in turn, and read the remaining ones as features."""
        columns, config = dict(all_columns), self._config
        self.column_tracker.observe_columns(columns, has_header=profile is not None)

        def pop_configured_column(name: str | None) -> Cells | None:
            if name is None:
                return None
            # A file's header is matched in any letter case; a message's keys are matched exactly.
            return columns.pop((profile and find_name(name, profile.names)) or name, None)

        def parse_column(
            cells: Cells | None, parse_cell: Callable[[Any], Any], default: float
        ) -> Any:
            return fields.parse_optional_column(cells, parse_cell, default, row_count, row_errors)

        if config.id is None:
            id_cells = fields.pop_column_ignoring_case(columns, "id")
        else:
            id_cells = pop_configured_column(config.id)
        ids = fields.parse_ids(id_cells, row_count, row_errors)
        if config.label:
            label_cells = pop_configured_column(config.label)
        else:
            label_cells = pop_inferred_label_column(
                columns, config, profile, self.schema, row_errors
            )
        is_from_label_topic = np.zeros(row_count, np.bool_)
        if partitions and self._labels_config and self._labels_config.topics:
            is_from_label_topic = find_label_topic_records(partitions, self._labels_config.topics)
            label_cells = fill_missing_labels(
                label_cells, is_from_label_topic, self._labels_config.value
            )
        labels = self._parse_labels(label_cells, row_count, row_errors)
        times = parse_column(pop_configured_column(config.time), self._parse_time, np.nan)
        label_times = None
        if config.label_time is not None:
            parse_time = functools.partial(read_time, time_format=config.time_format)
            label_times = parse_column(pop_configured_column(config.label_time), parse_time, np.nan)
        weights = parse_column(pop_configured_column(config.weight), fields.parse_weight, 1.0)
        flag_cells = fields.pop_column_ignoring_case(columns, LEARN_ONLY)
        learn_only = parse_column(flag_cells, fields.parse_learn_only_flag, False)
        _reject_nested_labels(columns, config.label or "label", labels, row_errors)
        has_id, has_label = find_present_ids(ids), labels.codes != ABSENT
        if self._labels_config is not None and config.id is not None:
            error = BadRecordError("bad_id", f"the id field {quote_value(config.id)} has no value")
            fields.reject_rows(~has_id, error, row_errors)
        reject_incomplete_labels(is_from_label_topic, has_id, has_label, row_errors)
        field_error_rows = set(row_errors)
        table = self._feature_reader.read_table(columns, row_count, profile, row_errors)
        feature_error_rows = sorted(row_errors.keys() - field_error_rows)
        label_only = has_id & has_label & ~learn_only & _find_featureless_rows(table)
        label_only[feature_error_rows] = False

        error = BadRecordError("bad_label", "a learn-only record needs a label")
        fields.reject_rows(learn_only & ~has_label, error, row_errors)
        self.schema.add_feature_names(table)
        records = RecordBatch(
            table=table,
            ids=ids,
            join_keys=ids,
            has_id=has_id,
            labels=labels,
            label_only=label_only | is_from_label_topic,
            learn_only=learn_only,
            times=times,
            weights=weights,
            label_aliases=self.schema.label_aliases,
            get_source=get_source,
            feature_error_rows=feature_error_rows,
            label_times=label_times,
            partitions=partitions,
        )
        has_id_column = profile is not None and find_name("id", profile.names) is not None
        self._id_generator.fill_missing_ids(
            records, self.record_count, id_from_location, has_id_column
        )
        self.record_count += row_count
        return records

    def _parse_labels(self, cells: Cells | None, row_count: int, row_errors: RowErrors) -> Column:
        if cells is None:
            return Column(np.full(row_count, ABSENT), [])
        if {bool, int} <= set(map(type, cells)):  # As dict keys, True equals 1 and False equals 0.
            cells = [str(cell) if type(cell) is int else cell for cell in cells]
        return fields.parse_distinct_cells(cells, self._parse_label, row_errors)

    def _parse_label(self, cell: Any) -> Label | None:
        label = read_scalar(cell, "label")
        if label is None:
            return None
        self._declared_classes.validate_label(label)
        self.schema.label_aliases = self.schema.label_aliases.with_label(label)
        normalized: Label = self.schema.label_aliases.normalize_label(label)
        return normalized

    def _parse_time(self, cell: Any) -> float:
        return fields.parse_event_time(cell, self._config.time_format)


def _reject_nested_labels(
    columns: dict[str, Cells], label_name: str, labels: Column, row_errors: RowErrors
) -> None:
    """Remove the columns named `<label>.<key>`, and reject unlabelled rows that have them.

    Flattening turns an array or object label into such columns. They would otherwise become
    features and leak the target.
    """
    for name in [name for name in columns if name.startswith(f"{label_name}.")]:
        cells = [
            cell if code == ABSENT else None
            for cell, code in zip(columns.pop(name), labels.codes, strict=True)
        ]
        error = BadRecordError("bad_label", f"{quote_value(label_name)} is an object or an array")
        fields.reject_non_null_rows(cells, error, row_errors)


def _find_featureless_rows(table: Table) -> BoolArray:
    is_featureless: BoolArray = np.asarray(np.isnan(table.numbers).all(axis=1))
    for column in table.texts.values():
        is_featureless &= column.codes == ABSENT
    return is_featureless


def _get_row_source(raw: Columns, row: int) -> RecordSource:
    payload = raw.lines[row].rstrip(b"\r\n") if raw.lines else raw.encode_row(row)
    return RecordSource(raw.source_locations[row], _to_source_text(payload))


def _to_source_text(payload: object) -> str:
    if not isinstance(payload, bytes):
        return ""
    return payload[:MAX_SOURCE_TEXT_BYTES].decode(errors="backslashreplace")
