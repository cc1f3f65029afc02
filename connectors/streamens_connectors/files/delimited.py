"""CSV and TSV, with detection of the delimiter and of the header line."""

import csv
from collections.abc import Iterator
from typing import Any, override

from streamens.connector_api import (
    MAX_MESSAGE_BYTES,
    BadRecordError,
    DataConfig,
    InputError,
    find_label,
    normalize_text,
)
from streamens_connectors.files.arrow_csv import BLANK_CHARACTERS
from streamens_connectors.files.tabular import (
    Row,
    SplitRows,
    TabularFormat,
    decode_lines,
    matches_header,
    validate_column_names,
)
from streamens_connectors.files.text_format import MAX_PREAMBLE_LINES

DELIMITERS = ",;\t| "
MAX_LINES_PER_ROW = 100
# The number of lines after a candidate header whose field counts are compared with it.
HEADER_CHECK_LINES = 20

csv.field_size_limit(MAX_MESSAGE_BYTES)


class DelimitedFormat(TabularFormat):
    def __init__(self, file_name: str, head: list[bytes], data: DataConfig) -> None:
        super().__init__(file_name)
        texts, line_errors = decode_lines(head)
        texts[0] = texts[0].removeprefix("\ufeff")
        header_index, self._delimiter = _find_header(texts, data)
        self.header_line_count = header_index + 1
        self._header_text = texts[header_index].strip()
        self._column_names = _split_header(texts[header_index], self._delimiter)
        for index, error in line_errors.items():
            # Unless the header names the label, an undecodable line above may be the real header.
            if index == header_index or (
                index < header_index and not find_label(data, self._column_names)
            ):
                raise InputError(f"{file_name}:{index + 1}: {error}")
        validate_column_names(self._column_names, f"{file_name}:{header_index + 1}")
        self._infer_schema(head[header_index + 1 :], data)

    @override
    def _split_rows(self, lines: list[bytes], has_more_lines: bool) -> SplitRows:
        texts, line_errors = decode_lines(lines)
        split_rows = None if line_errors else self._split_single_line_rows(texts)
        rows, line_indices, consumed_count = split_rows or self._split_row_by_row(
            texts, line_errors, has_more_lines
        )
        # Concatenated files repeat their header.
        skipped_texts = ("", self._header_text, "\ufeff" + self._header_text)
        data_rows = [
            row_index
            for row_index, line_index in enumerate(line_indices)
            if (text := texts[line_index]).lstrip(BLANK_CHARACTERS)
            and text.strip() not in skipped_texts
        ]
        return SplitRows(
            [rows[index] for index in data_rows],
            [line_indices[index] for index in data_rows],
            consumed_count,
        )

    def _split_single_line_rows(self, texts: list[str]) -> SplitRows | None:
        """Split all lines in one pass. Return None unless each line is exactly one row."""
        try:
            rows: list[Row] = list(_create_reader([*texts, "\n"], self._delimiter))
        except csv.Error:
            return None
        # An open quote consumes the next line or the sentinel line, which lowers the row count.
        if len(rows) != len(texts) + 1:
            return None
        return SplitRows(rows[:-1], list(range(len(texts))), len(texts))

    def _split_row_by_row(
        self, texts: list[str], line_errors: dict[int, BadRecordError], has_more_lines: bool
    ) -> SplitRows:
        """Split each row separately, so that an unclosed quote rejects only its own line."""
        rows: list[Row] = []
        line_indices, index = [], 0
        while index < len(texts):
            window = texts[index : index + MAX_LINES_PER_ROW]
            row, line_count = self._parse_first_row(window)
            is_unclosed = line_count > len(window)
            if is_unclosed and len(window) < MAX_LINES_PER_ROW and has_more_lines:
                break
            if is_unclosed or (
                line_count > 1 and not self._is_valid_multiline_row(window[:line_count])
            ):
                row, line_count = BadRecordError("bad_quote", "a quote is never closed"), 1
            errors = filter(None, map(line_errors.get, range(index, index + line_count)))
            rows.append(next(errors, row))
            line_indices.append(index)
            index += line_count
        return SplitRows(rows, line_indices, index)

    def _parse_first_row(self, texts: list[str]) -> tuple[Row, int]:
        """Return the first row and its line count, which exceeds `len(texts)` if it is unclosed."""
        reader = _create_reader([*texts, "\n"], self._delimiter)
        try:
            return next(reader), reader.line_num
        except csv.Error as error:
            return BadRecordError("bad_quote", str(error)), 1

    def _is_valid_multiline_row(self, texts: list[str]) -> bool:
        try:
            fields = next(_create_reader(texts, self._delimiter, strict=True))
        except csv.Error:
            return False
        return matches_header(fields, self._column_names)


def _create_reader(texts: list[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split_line(text: str, delimiter: str) -> list[str]:
    return next(_create_reader([text], delimiter), [])


def _split_header(text: str, delimiter: str) -> list[str]:
    return list(map(normalize_text, _split_line(text, delimiter)))


def _find_header(texts: list[str], data: DataConfig) -> tuple[int, str]:
    """Return the header's line index and the delimiter.

    In order of preference, the header is the first line that names the label and matches the rows
    after it, that only names the label, that only matches those rows, or that is not blank.
    """
    nonblank_indices = [index for index, text in enumerate(texts) if text.lstrip(BLANK_CHARACTERS)]
    if not nonblank_indices:
        return 0, ","

    def matches_next_rows(index: int, delimiter: str) -> bool:
        names = _split_header(texts[index], delimiter)
        next_indices = nonblank_indices[nonblank_indices.index(index) + 1 :][:HEADER_CHECK_LINES]
        match_count = sum(
            matches_header(_split_line(texts[other], delimiter), names) for other in next_indices
        )
        has_enough_names = 2 * sum(map(bool, names)) > min(len(names), 3)
        return 2 * match_count >= len(next_indices) and has_enough_names

    def iter_candidates() -> Iterator[tuple[int, str]]:
        for index in nonblank_indices[:MAX_PREAMBLE_LINES]:
            text = texts[index].strip()
            yield from ((index, delimiter) for delimiter in DELIMITERS if delimiter in text)

    first_with_label = None
    for index, delimiter in iter_candidates():
        if find_label(data, _split_header(texts[index], delimiter)):
            if matches_next_rows(index, delimiter):
                return index, delimiter
            # Spaces split any sentence in the preamble, so naming the label is not enough for them.
            if first_with_label is None and delimiter != " ":
                first_with_label = index, delimiter
    matching_candidates = (
        (index, delimiter)
        for index, delimiter in iter_candidates()
        if delimiter != " " and matches_next_rows(index, delimiter)
    )
    return first_with_label or next(matching_candidates, (nonblank_indices[0], ","))
