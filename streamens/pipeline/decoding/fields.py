"""Parsing and validation of the columns that are not features: ids, times, weights and flags."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamens.codecs.inference import LEARN_ONLY
from streamens.codecs.text_values import read_scalar
from streamens.codecs.times import read_time
from streamens.data.table import ABSENT, Column
from streamens.data.values import read_weight
from streamens.errors import BadRecordError, quote_value

# An event time further in the future is invalid.
MAX_FUTURE_SECONDS = 2 * 86_400
# Comma-separated integers that fit in int64 and have no leading zeros.
_INTEGER_LIST = re.compile(r"(?:(?:0|[1-9][0-9]{0,17})(?:,(?=[0-9])|\Z))++")

type Cells = Sequence[Any]
type RowErrors = dict[int, BadRecordError]  # the first error of each invalid row


def pop_column_ignoring_case(columns: dict[str, Cells], folded_name: str) -> Cells | None:
    """Remove the columns with this case-folded name, and merge them by first non-null cell."""
    matches = [columns.pop(name) for name in list(columns) if name.casefold() == folded_name]
    if len(matches) < 2:
        return matches[0] if matches else None
    return [
        next((cell for cell in row if cell is not None), None) for row in zip(*matches, strict=True)
    ]


def reject_non_null_rows(cells: Cells, error: BadRecordError, row_errors: RowErrors) -> None:
    for row, cell in enumerate(cells):
        if cell is not None:
            row_errors.setdefault(row, error)


def reject_rows(mask: NDArray[np.bool_], error: BadRecordError, row_errors: RowErrors) -> None:
    for row in np.flatnonzero(mask).tolist():
        row_errors.setdefault(row, error)


def parse_distinct_cells(
    cells: Cells, parse_cell: Callable[[Any], Any], row_errors: RowErrors
) -> Column:
    """Parse each distinct cell once. Rows whose cell is invalid get an error and `ABSENT`."""
    raw_column = Column.from_values(cells)
    values = []
    for code, cell in enumerate(raw_column.values):
        try:
            values.append(parse_cell(cell))
        except BadRecordError as error:
            values.append(None)
            reject_rows(raw_column.codes == code, error, row_errors)
    parsed = Column.from_values(values)
    return Column(raw_column.map_codes(parsed.codes.tolist(), ABSENT), parsed.values)


def parse_optional_column(
    cells: Cells | None,
    parse_cell: Callable[[Any], Any],
    default: float,
    row_count: int,
    row_errors: RowErrors,
) -> NDArray[Any]:
    """Return the parsed values, with `default` for missing and invalid cells."""
    if cells is None:
        return np.full(row_count, default)
    column = parse_distinct_cells(cells, parse_cell, row_errors)
    values: NDArray[Any] = column.map_codes(column.values, default)
    return values


def parse_ids(cells: Cells | None, row_count: int, row_errors: RowErrors) -> list[Any]:
    """Return each record's id, or None where it is missing or invalid."""
    if cells is None:
        return [None] * row_count
    cell_types = set(map(type, cells))
    if cell_types == {str} and _INTEGER_LIST.fullmatch(joined := ",".join(cells)):
        integers = list(map(int, joined.split(",")))
        if len(integers) == row_count:  # Otherwise a cell contains a comma.
            return integers
    if cell_types == {int} and max(map(abs, cells)) < 10**18:
        return list(cells)
    ids: list[Any] = []
    for row, cell in enumerate(cells):
        try:
            ids.append(read_scalar(cell, "id"))
        except BadRecordError as error:
            row_errors.setdefault(row, error)
            ids.append(None)
    return ids


def parse_event_time(cell: Any, time_format: str | None) -> float:
    seconds = read_time(cell, time_format)
    if seconds > time.time() + MAX_FUTURE_SECONDS:
        raise BadRecordError(
            "bad_time",
            f"the time {quote_value(cell)} is more than {MAX_FUTURE_SECONDS // 3600} hours "
            "in the future",
        )
    return seconds


def parse_weight(cell: Any) -> float | None:
    weight = read_scalar(cell, "weight")
    if isinstance(weight, str):
        try:
            return read_weight(float(weight.replace(",", ".")))
        except ValueError:
            pass  # `read_weight` reports the original text below.
    return None if weight is None else read_weight(weight)


def parse_learn_only_flag(cell: Any) -> bool:
    text = str(cell).strip().lower()
    if text not in ("true", "false", "1", "0", ""):
        raise BadRecordError(
            "bad_value", f"{LEARN_ONLY} must be true or false, not {quote_value(cell)}"
        )
    return text in ("true", "1")
