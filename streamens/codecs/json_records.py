"""Parsing of JSON messages into flat records, and of flat records into columns."""

import bisect
import itertools
import json
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from streamens.data.schema import MAX_FEATURES
from streamens.errors import BadRecordError, quote_value

MAX_MESSAGE_BYTES = 4 << 20
MAX_ARRAY_RECORDS = 100_000
MAX_DEPTH = 32
MAX_FIELDS = MAX_FEATURES + 100
# Records with few keys in common make a large sparse table, so larger batches are split.
MAX_CELLS = 4_000_000
# Above this many cells, a table is also split if it has this many cells for each value.
MAX_SPARSE_CELLS, MAX_CELLS_PER_VALUE = 100_000, 20

_decode_json = msgspec.json.Decoder().decode
_CONTAINER_TYPES = {dict, list}


class ParsedMessages(NamedTuple):
    """The records of a batch of messages.

    records : one flat dict per record; empty for an invalid record
    origins : the message index of each record
    documents : the parsed JSON of each message, or its `BadRecordError`
    row_errors : the errors of invalid records, by record index
    """

    records: list[dict[str, Any]]
    origins: Sequence[int]
    documents: list[Any]
    row_errors: dict[int, BadRecordError]

    def get_array_item(self, row: int) -> tuple[int, Any] | None:
        """Return the record's index in its message's array and its unflattened value, or None."""
        document = self.documents[self.origins[row]]
        if not isinstance(document, list):
            return None
        item_index = row - bisect.bisect_left(self.origins, self.origins[row])
        return item_index, document[item_index]

    def find_arrays(self, min_length: int) -> Iterator[tuple[int, range]]:
        """Yield the message index and the rows of each array of at least `min_length` records."""
        if isinstance(self.origins, range):
            return
        for message_index, document in enumerate(self.documents):
            if isinstance(document, list) and len(document) >= min_length:
                start = bisect.bisect_left(self.origins, message_index)
                yield message_index, range(start, start + len(document))


def parse_messages(payloads: Sequence[Any]) -> ParsedMessages:
    """Parse and flatten `payloads`. An array yields one record per item."""
    try:
        documents = list(map(_decode_json, payloads))
    except ValueError, TypeError, RecursionError:
        documents = list(map(_parse_payload, payloads))
    records = documents
    origins: Sequence[int] = range(len(documents))
    if list in set(map(type, documents)):
        documents = list(map(_limit_array_length, documents))
        records, origins = [], []
        for message_index, document in enumerate(documents):
            items = document if isinstance(document, list) else [document]
            records += items
            origins += [message_index] * len(items)
    if _are_flat(records):
        return ParsedMessages(records, origins, documents, {})

    parsed = ParsedMessages([], origins, documents, {})
    for row, record in enumerate(records):
        try:
            parsed.records.append(flatten_record(record))
        except BadRecordError as error:
            parsed.row_errors[row] = error.with_traceback(None)
            parsed.records.append({})
    return parsed


def _limit_array_length(document: Any) -> Any:
    """Return `document`, or an error if it is an array of over `MAX_ARRAY_RECORDS` items."""
    if isinstance(document, list) and len(document) > MAX_ARRAY_RECORDS:
        message = f"the array is over the limit of {MAX_ARRAY_RECORDS} records"
        return BadRecordError("too_long", message)
    return document


def _are_flat(records: list[Any]) -> bool:
    """Return whether `flatten_record` would return every record unchanged."""
    if set(map(type, records)) != {dict} or not all(records):
        return False
    cells = itertools.chain.from_iterable(map(dict.values, records))
    return _CONTAINER_TYPES.isdisjoint(map(type, cells)) and max(map(len, records)) <= MAX_FIELDS


def _parse_payload(payload: bytes | BadRecordError | None) -> Any:
    if payload is None:
        return BadRecordError("empty_record", "the message has no value")
    if isinstance(payload, BadRecordError):
        return payload
    try:
        try:
            return _decode_json(payload)
        except msgspec.DecodeError:
            # Python's json module writes NaN and Infinity, which msgspec rejects.
            document = json.loads(payload.decode("utf-8-sig"))
            msgspec.json.encode(document)  # Raises for lone surrogates, which json accepts.
            return document
    except RecursionError:
        return _create_depth_error()
    except ValueError as error:
        return BadRecordError("bad_json", f"not valid JSON: {str(error)[:200]}")


def _create_depth_error() -> BadRecordError:
    return BadRecordError("too_deep", f"nested deeper than the limit of {MAX_DEPTH} levels")


def flatten_record(record: Any) -> dict[str, Any]:
    """Return `record` with nested values under dotted names, such as `user.age` and `vector.0`."""
    if isinstance(record, BadRecordError):
        raise record
    if not isinstance(record, dict):
        raise BadRecordError(
            "not_an_object", f"a record must be an object, not {quote_value(record)}"
        )
    if not record:
        raise BadRecordError("empty_record", "the record has no fields")
    flattened = record
    if not _CONTAINER_TYPES.isdisjoint(map(type, record.values())):
        flattened = dict(itertools.islice(_iter_leaves(record, "", 1), MAX_FIELDS + 1))
    if len(flattened) > MAX_FIELDS:
        raise BadRecordError("too_many_features", f"more than the limit of {MAX_FEATURES} features")
    return flattened


def _iter_leaves(container: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise _create_depth_error()
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if type(value) in _CONTAINER_TYPES:
            yield from _iter_leaves(value, f"{prefix[:2000]}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def iter_column_groups(
    records: Sequence[dict[str, Any]], start: int = 0
) -> Iterator[tuple[range, Any]]:
    """Yield (row range, cells by column name), splitting `records` to stay within `MAX_CELLS`."""
    if len(set(map(len, records))) == 1 and len(records[0]) * len(records) <= MAX_CELLS:
        try:  # The fast path: all records have the same keys.
            cells = {name: list(map(itemgetter(name), records)) for name in records[0]}
        except KeyError:
            pass
        else:
            yield range(start, start + len(records)), cells
            return
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    max_cells = max(MAX_SPARSE_CELLS, MAX_CELLS_PER_VALUE * sum(map(len, records)))
    if len(names) * len(records) > min(max_cells, MAX_CELLS) and len(records) > 1:
        midpoint = len(records) // 2
        yield from iter_column_groups(records[:midpoint], start)
        yield from iter_column_groups(records[midpoint:], start + midpoint)
    else:
        cells = {name: [record.get(name) for record in records] for name in names}
        yield range(start, start + len(records)), cells
