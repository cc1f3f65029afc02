"""The limits on a message that is an array, whose cost also depends on the model's size."""

from collections.abc import Iterator
from typing import Any

from streamens.codecs.inference import LABEL_NAMES
from streamens.codecs.json_records import ParsedMessages, iter_column_groups
from streamens.data.classes import MAX_CLASSES
from streamens.data.schema import Schema
from streamens.errors import BadRecordError

# A message's predictions are committed together, so they must fit in memory.
MAX_ARRAY_PROBABILITIES = 2_000_000
# A request's records times the model's features. It bounds the time that a request takes.
MAX_REQUEST_CELLS = 100_000_000


def iter_record_groups(
    parsed: ParsedMessages, schema: Schema, label_column: str | None, is_request: bool
) -> Iterator[tuple[range, Any]]:
    """Yield the groups of `iter_column_groups`, with one rejected record for an oversized array.

    The model that has `schema` must process each group before the next is taken. An array is then
    checked against the classes at its own position in the stream, whatever the batch size.
    """
    start = 0
    for message_index, rows in parsed.find_arrays(MAX_ARRAY_PROBABILITIES // MAX_CLASSES):
        if start < rows.start:
            yield from iter_column_groups(parsed.records[start : rows.start], start)
            start = rows.start
        class_count = len(schema.class_dictionary.active_labels)
        if not is_request:
            label_count = _count_labels(parsed.records[rows.start : rows.stop], label_column)
            class_count = max(class_count, min(label_count, MAX_CLASSES))
        error = _check_size(len(rows), class_count, "classes", MAX_ARRAY_PROBABILITIES)
        if error is None and is_request:
            error = _check_size(len(rows), len(schema.names), "features", MAX_REQUEST_CELLS)
        if error is not None:
            parsed.documents[message_index] = parsed.row_errors[start] = error
            yield range(start, start + 1), {}
            start = rows.stop
    if start < len(parsed.records) or not parsed.records:
        yield from iter_column_groups(parsed.records[start:] if start else parsed.records, start)


def _count_labels(records: list[dict[str, Any]], label_column: str | None) -> int:
    """Return the number of distinct values in the column, or else in any default label column."""
    folded_names = [label_column.casefold()] if label_column else LABEL_NAMES
    names = [name for name in set().union(*records) if name.casefold() in folded_names]
    return max(
        (len({record.get(name) for record in records} - {None}) for name in names), default=0
    )


def _check_size(record_count: int, count: int, unit: str, limit: int) -> BadRecordError | None:
    if record_count * count <= limit:
        return None
    return BadRecordError(
        "too_long",
        f"the array's {record_count} records times {count} {unit} are over the limit of {limit}; "
        f"send at most {limit // count} records in one array",
    )
