"""Conversion of a scenario's input to the JSON messages that a producer would send."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from streamens.codecs.config import DataConfig
from streamens.codecs.inference import TableProfile, find_name
from streamens.codecs.json_records import parse_messages
from streamens.codecs.text_values import IgnoredColumnReason, canonicalize_value, read_text
from streamens.connector_api.contracts import Columns, Messages, OutgoingMessage
from streamens.errors import BadRecordError
from streamens.pipeline.decoding.label_column import is_default_label_name, select_label_column
from streamens.pipeline.output import encode
from streamens.pipeline.records import POSITION_ID_PREFIX
from streamens.replay.delay import DelayQueue

MAX_SKIPPED_EXAMPLES = 5


class Publisher:
    """Converts records to messages, and skips those that the source could not read.

    With `separate_labels` or `delay_rows`, each label is a separate message, `delay_rows` later.

    Attributes
    ----------
    skipped : the location and error message of the first `MAX_SKIPPED_EXAMPLES` skipped records
    n_skipped : the number of skipped records
    """

    def __init__(self, config: DataConfig, separate_labels: bool, delay_rows: int) -> None:
        self.skipped: list[str] = []
        self.n_skipped = 0
        self._config = config
        self._separate_labels = separate_labels or delay_rows > 0
        self._generated_ids = itertools.count()
        self._has_ids = False
        self._delayed_labels = DelayQueue[OutgoingMessage](delay_rows)

    def iter_messages(self, batches: Iterable[Messages | Columns]) -> Iterator[OutgoingMessage]:
        """Yield the messages for the entire input."""
        for raw in batches:
            if isinstance(raw, Columns):
                yield from self._convert_columns(raw)
            else:
                yield from self._convert_messages(raw)
        yield from self._delayed_labels.flush()

    def _skip_record(self, location: str, error: BadRecordError) -> None:
        self.n_skipped += 1
        if len(self.skipped) < MAX_SKIPPED_EXAMPLES:
            self.skipped.append(f"{location}: {error}")

    def _convert_messages(self, raw: Messages) -> Iterator[OutgoingMessage]:
        for index, payload in enumerate(raw.payloads):
            if isinstance(payload, BadRecordError):
                self._skip_record(raw.source_locations[index], payload)
                continue
            parsed = parse_messages([payload])
            if self._separate_labels and not parsed.row_errors:
                for record in parsed.records:
                    yield from self._convert_record(record, raw.profile)
            else:  # Forward the payload unchanged. If it is invalid, the service rejects it.
                record = parsed.records[0] if parsed.records else {}
                key = _encode_key(record.get(self._find_id_column(record)))
                yield OutgoingMessage(key, payload)

    def _convert_columns(self, raw: Columns) -> Iterator[OutgoingMessage]:
        profile = raw.profile
        non_numeric_columns = {
            profile.label,
            self._find_id_column(raw.cells),
            *profile.categorical,
            *self._config.categorical,
        }
        columns = {}
        for name, cells in raw.cells.items():
            if name in non_numeric_columns:
                columns[name] = list(map(canonicalize_value, cells))
            elif profile.ignored.get(name) != IgnoredColumnReason.ID.value:
                columns[name] = [_to_json_value(cell, profile.decimal) for cell in cells]
        for row, values in enumerate(zip(*columns.values(), strict=True)):
            if row in raw.unreadable:
                self._skip_record(raw.source_locations[row], raw.unreadable[row])
                continue
            record = {
                name: value
                for name, value in zip(columns, values, strict=True)
                if value not in (None, "")
            }
            yield from self._convert_record(record, profile)

    def _find_id_column(self, names: Iterable[str]) -> str:
        configured_name = self._config.id or "id"
        return find_name(configured_name, names) or configured_name

    def _generate_id(
        self, record: dict[str, Any], id_column: str, profile: TableProfile | None
    ) -> int | str:
        """Return the id that the decoder would make from the record's position."""
        number = next(self._generated_ids)
        self._has_ids |= id_column in record or bool(
            profile and find_name(id_column, profile.names)
        )
        return f"{POSITION_ID_PREFIX}{number}" if self._has_ids else number

    def _convert_record(
        self, record: dict[str, Any], profile: TableProfile | None
    ) -> Iterator[OutgoingMessage]:
        id_column = self._find_id_column(record)
        label_column = select_label_column(self._config, profile, record)
        record = {id_column: self._generate_id(record, id_column, profile)} | record
        if self._config.label_time:  # It would reveal the label.
            record.pop(find_name(self._config.label_time, record) or "", None)
        key = _encode_key(record[id_column])
        label_message = None
        if label_column in record:
            # ARFF's last column is the label under any name, which a service would not recognize.
            is_recognized = self._config.label or is_default_label_name(label_column)
            label_field = {label_column if is_recognized else "label": record.pop(label_column)}
            is_label_only = record.keys() <= {id_column, self._config.time}
            if is_label_only or not self._separate_labels:
                yield OutgoingMessage(key, encode(record | label_field), is_label=is_label_only)
                return
            payload = encode({id_column: record[id_column]} | label_field)
            label_message = OutgoingMessage(key, payload, is_label=True)
        yield OutgoingMessage(key, encode(record))
        yield from filter(None, self._delayed_labels.push_items([label_message]))


def _encode_key(record_id: Any) -> bytes | None:
    return None if record_id is None else str(canonicalize_value(record_id)).encode()


def _to_json_value(cell: Any, decimal: str | None) -> Any:
    """Convert numeric text to a number, since a message does not carry the decimal separator."""
    if not isinstance(cell, str | float):
        return cell.item() if isinstance(cell, np.integer) else cell
    try:
        value = read_text(cell, decimal, False) if isinstance(cell, str) else float(cell)
    except BadRecordError:
        return cell
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return None if value is None else str(cell).strip()
