"""Conversion of kafka-python's consumer records to `Messages`."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, overload

from streamens.connector_api import Messages
from streamens_connectors.kafka.offsets import format_partition_name

_get_key, _get_headers = attrgetter("key"), attrgetter("headers")


class _FieldView[Value](Sequence[Value]):
    """One field of each record, computed on access, so that an unused field costs nothing."""

    def __init__(self, records: list[Any], get_field: Callable[[Any], Value]) -> None:
        self._records = records
        self._get_field = get_field

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Value]:
        return map(self._get_field, self._records)

    @overload
    def __getitem__(self, index: int) -> Value: ...
    @overload
    def __getitem__(self, index: slice) -> _FieldView[Value]: ...
    def __getitem__(self, index: int | slice) -> Value | _FieldView[Value]:
        if isinstance(index, slice):
            return _FieldView(self._records[index], self._get_field)
        return self._get_field(self._records[index])


def _format_location(record: Any) -> str:
    return f"{format_partition_name(record)}/{record.offset}"


def build_messages(records: list[Any]) -> Messages:
    return Messages(
        payloads=[record.value for record in records],
        source_locations=_FieldView(records, _format_location),
        times=[record.timestamp / 1000 for record in records],
        id_from_location=True,
        keys=_FieldView(records, _get_key),
        headers=_FieldView(records, _get_headers),
    )
