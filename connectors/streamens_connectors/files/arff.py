"""ARFF as Weka and MOA write it, dense or sparse."""

import re
from typing import Any, override

import msgspec

from streamens.connector_api import (
    BadRecordError,
    Columns,
    DataConfig,
    IgnoredColumnReason,
    InputError,
    TableProfile,
    quote_value,
)
from streamens_connectors.files.arrow_csv import ArrowCsvReader
from streamens_connectors.files.lines import TruncatedLine, iter_nonblank_lines
from streamens_connectors.files.tabular import (
    Row,
    SplitRows,
    TabularFormat,
    decode_lines,
    validate_column_names,
)
from streamens_connectors.files.text_format import HEAD_LINES

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"(?i)@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)")
_FIRST_NOMINAL_VALUE = re.compile(rf"\{{\s*({_QUOTED}|[^,}}]*)")
_FIELD = re.compile(rf"""((?:{_QUOTED}|[^,'"])*+)(?:,|$)""")


def is_arff(head: list[bytes]) -> bool:
    lines = (line for line in iter_nonblank_lines(head) if not line.startswith(b"%"))
    return next(lines, b"")[:9].lower() == b"@relation"


def _unquote_field(text: str) -> str:
    text = text.strip()
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if text[:1] in ("'", '"') else text


def _split_fields(text: str) -> list[str]:
    fields, start = [], 0
    while start < len(text):
        match = _FIELD.match(text, start)
        if match is None:
            raise BadRecordError("bad_quote", "a quote is never closed")
        fields.append(match[1])
        start = match.end()
    return fields


class ArffFormat(TabularFormat):
    def __init__(self, file_name: str, head: list[bytes], data: DataConfig) -> None:
        super().__init__(file_name)
        self._column_names = []
        self._sparse_defaults: list[str] = []  # the values of attributes that a sparse row omits
        self._nominal_names: list[str] = []
        self._date_names: list[str] = []
        for line_number, line in enumerate(head, 1):
            text = line.decode("utf-8-sig", "replace").strip()
            if text.lower() == "@data":
                self.header_line_count = line_number
                break
            if match := _ATTRIBUTE.match(text):
                self._add_attribute(_unquote_field(match[1]), match[2], line_number)
        if not self.header_line_count or not self._column_names:
            raise InputError(f"{file_name}: the ARFF header has no attributes, or no @data line")
        validate_column_names(self._column_names, file_name)

        overrides = {"label": data.label or self._column_names[-1], "decimal": "."}
        sample_lines = head[self.header_line_count :][:HEAD_LINES]
        self._infer_schema(sample_lines, data.model_copy(update=overrides))

    def _add_attribute(self, name: str, declared_type: str, line_number: int) -> None:
        if declared_type.lower().startswith("relational"):
            raise InputError(
                f"{self.file_name}:{line_number}: relational attributes are not supported"
            )
        first_value = _FIRST_NOMINAL_VALUE.match(declared_type)
        self._column_names.append(name)
        self._sparse_defaults.append(_unquote_field(first_value[1]) if first_value else "0")
        if first_value:
            self._nominal_names.append(name)
        if declared_type.lower().startswith("date"):
            self._date_names.append(name)

    @override
    def _infer_profile(self, sample: Columns, data: DataConfig) -> TableProfile:
        """Return the inferred profile, with the declared nominal and date types applied."""
        profile = super()._infer_profile(sample, data)
        nominal_names = self._nominal_names
        ignored = {
            name: reason for name, reason in profile.ignored.items() if name not in nominal_names
        }
        ignored |= dict.fromkeys(self._date_names, IgnoredColumnReason.DATE.value)
        return msgspec.structs.replace(profile, categorical=nominal_names, ignored=ignored)

    @override
    def _read_with_arrow(self, reader: ArrowCsvReader, lines: list[bytes]) -> dict[str, Any] | None:
        """Read `lines` as CSV, if they have no quotes, comments or sparse rows."""
        content = b"".join(lines)
        if any(byte in content for byte in b"'\"%{") or TruncatedLine in map(type, lines):
            return None
        # MOA ends each row with a comma.
        return reader.read_columns([line.rstrip(b",\r\n") + b"\n" for line in lines])

    @override
    def _split_rows(self, lines: list[bytes], has_more_lines: bool) -> SplitRows:
        texts, line_errors = decode_lines(lines)
        rows: list[Row] = []
        line_indices = []
        for index, text in enumerate(map(str.strip, texts)):
            if text and not lines[index].lstrip().startswith(b"%"):
                try:
                    rows.append(line_errors.get(index) or self._parse_row(text))
                except BadRecordError as error:
                    rows.append(error)
                line_indices.append(index)
        return SplitRows(rows, line_indices, len(lines))

    def _parse_row(self, text: str) -> list[str]:
        if not text.startswith("{"):
            has_quotes = "'" in text or '"' in text
            return list(map(_unquote_field, _split_fields(text))) if has_quotes else text.split(",")
        row = list(self._sparse_defaults)
        for field in filter(str.strip, _split_fields(text[1:].removesuffix("}"))):
            match = re.fullmatch(r"\s*([0-9]{1,9})\s+(.*)", field)
            if match is None or int(match[1]) >= len(row) or not text.endswith("}"):
                raise BadRecordError(
                    "bad_value", f"{quote_value(field)} is not a valid sparse ARFF entry"
                )
            row[int(match[1])] = _unquote_field(match[2])
        return row
