"""The base class of text formats with a header and columns: CSV and ARFF."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, override

from streamens.connector_api import (
    MAX_FIELDS,
    BadRecordError,
    Columns,
    DataConfig,
    InputError,
    TableProfile,
    count_sample_rows,
    find_numeric_candidates,
    infer_profile,
    parse_number_candidates,
    quote_value,
    validate_classification_target,
)
from streamens_connectors.files.arrow_csv import ArrowCsvReader
from streamens_connectors.files.lines import LineLocations, TruncatedLine
from streamens_connectors.files.text_format import TextFormat

type Row = list[str] | BadRecordError


class SplitRows(NamedTuple):
    """Rows split into fields. `line_indices` holds the index of each row's first line."""

    rows: list[Row]
    line_indices: Sequence[int]
    consumed_line_count: int


class TabularFormat(TextFormat):
    """A subclass sets `_column_names` from its header, and then calls `_infer_schema`."""

    profile: TableProfile
    _column_names: list[str]
    _delimiter = ","
    _arrow_reader: ArrowCsvReader | None = None

    @override
    def parse_lines(
        self, lines: list[bytes], first_line_number: int, has_more_lines: bool
    ) -> tuple[Columns, int]:
        if self._arrow_reader and (cells := self._read_with_arrow(self._arrow_reader, lines)):
            line_numbers = range(first_line_number, first_line_number + len(lines))
            locations = LineLocations(self.file_name, line_numbers)
            read_raw_text = functools.partial(self._read_raw_text, lines)
            return Columns(cells, locations, self.profile, {}, lines, read_raw_text), len(lines)
        rows, line_indices, consumed_count = self._split_rows(lines, has_more_lines)
        cells, row_errors = _transpose_rows(rows, self._column_names)
        locations = LineLocations(
            self.file_name, [first_line_number + index for index in line_indices]
        )
        first_lines = [lines[index] for index in line_indices]
        return Columns(cells, locations, self.profile, row_errors, first_lines), consumed_count

    @abc.abstractmethod
    def _split_rows(self, lines: list[bytes], has_more_lines: bool) -> SplitRows:
        """Split `lines` without Arrow, with an error in place of each invalid row."""

    def _read_with_arrow(self, reader: ArrowCsvReader, lines: list[bytes]) -> dict[str, Any] | None:
        return reader.read_columns(lines)

    def _infer_profile(self, sample: Columns, data: DataConfig) -> TableProfile:
        default_decimal = "," if self._delimiter == ";" else None
        return infer_profile(sample.cells, data, self.file_name, default_decimal)

    def _infer_schema(self, lines: list[bytes], data: DataConfig) -> None:
        """Set `profile` and configure the Arrow reader from the first `lines` after the header."""
        self.profile = TableProfile([])
        row_count = count_sample_rows(sum(map(bool, self._column_names)))
        sample, consumed_count = self.parse_lines(lines[:row_count], 0, len(lines) > row_count)
        if len(sample) < row_count < len(lines):
            sample, consumed_count = self.parse_lines(lines, 0, False)
        self.profile = self._infer_profile(sample, data)

        numeric_names = {
            name
            for name in find_numeric_candidates(self.profile, data)
            if parse_number_candidates(next(filter(None, sample.cells[name]), "").strip())
        }
        # Without a numeric column, Arrow would accept a repeated header as a row.
        if numeric_names and self._delimiter != " ":
            self._arrow_reader = ArrowCsvReader(
                self._column_names, numeric_names, self._delimiter, self.profile.decimal or "."
            )
        # A wide file's sample has too few rows to detect a continuous label column.
        label = self.profile.label if data.classes is None else None
        if label and (remaining_lines := lines[consumed_count:]):
            labels = [*sample.cells[label], *self._read_raw_text(remaining_lines, [label])[label]]
            validate_classification_target(labels, label, self.file_name)

    def _read_raw_text(self, lines: list[bytes], selected_names: list[str]) -> dict[str, Any]:
        """Return the unparsed cells of the columns in `selected_names`."""
        selected = set(selected_names)
        names = [name if name in selected else "" for name in self._column_names]
        reader = self._arrow_reader and ArrowCsvReader(names, (), self._delimiter, ".")
        if reader and (cells := self._read_with_arrow(reader, lines)):
            return cells
        cells, _ = _transpose_rows(self._split_rows(lines, False).rows, self._column_names)
        return {name: cells[name] for name in selected_names}


def decode_lines(lines: Sequence[bytes]) -> tuple[list[str], dict[int, BadRecordError]]:
    """Return each line as text, and by line index the errors of truncated or non-UTF-8 lines."""
    if TruncatedLine not in map(type, lines):
        try:
            return [line.decode() for line in lines], {}
        except UnicodeDecodeError:
            pass
    texts, line_errors = [], {}
    for index, line in enumerate(lines):
        text = "?\n"  # A non-blank placeholder, so that an invalid line still yields a row.
        if isinstance(line, TruncatedLine):
            line_errors[index] = line.error
        else:
            try:
                text = line.decode()
            except UnicodeDecodeError:
                line_errors[index] = BadRecordError(
                    "bad_encoding", "the line is not UTF-8; save the file as UTF-8"
                )
        texts.append(text)
    return texts, line_errors


def validate_column_names(names: Sequence[str], location: str) -> None:
    """Raise `InputError` if there are too many columns, or a name occurs twice."""
    if len(names) > MAX_FIELDS:
        raise InputError(f"{location}: {len(names)} columns are over the limit of {MAX_FIELDS}")
    seen_names = set()
    for name in filter(None, names):
        if name in seen_names:
            raise InputError(f"{location}: the header names {quote_value(name)} twice")
        seen_names.add(name)


def matches_header(fields: list[str], names: list[str]) -> bool:
    """Return whether `fields` and `names` have equal lengths, ignoring trailing empty items."""
    if len(fields) < len(names):
        return not any(names[len(fields) :])
    return not any(field.strip() for field in fields[len(names) :])


def _transpose_rows(
    rows: list[Row], names: list[str]
) -> tuple[dict[str, Any], dict[int, BadRecordError]]:
    """Return the cells of the named columns, and by row index the errors of invalid rows."""
    width, row_errors, padded_rows = len(names), {}, []
    for index, row in enumerate(rows):
        if isinstance(row, list) and len(row) != width and not matches_header(row, names):
            message = f"the row has {len(row)} fields, but the header has {width}"
            row = BadRecordError("wrong_field_count", message)
        if isinstance(row, BadRecordError):
            row_errors[index], row = row, []
        padded_rows.append(row if len(row) == width else (row + [""] * width)[:width])
    columns = zip(*padded_rows, strict=True) if padded_rows else [()] * width
    return {name: column for name, column in zip(names, columns, strict=True) if name}, row_errors
