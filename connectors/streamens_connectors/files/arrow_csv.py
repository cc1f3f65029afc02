"""The CSV fast path: Arrow's reader, for batches in which every line is a valid row.

It is ten times as fast as the `csv` module, but it cannot report an error per row. It therefore
declines any batch that it might parse differently, and the caller falls back to `csv`.
"""

import codecs
import itertools
from collections.abc import Collection
from typing import Any

import pyarrow
import pyarrow.csv

from streamens.connector_api import MISSING_VALUES
from streamens_connectors.files.arrow_arrays import convert_float_columns
from streamens_connectors.files.lines import TruncatedLine

# A line that consists only of these characters is an empty row.
BLANK_CHARACTERS = "\"' \t\r\n,;|`"
# Below this batch size, Arrow's setup costs more than the `csv` module's parsing.
MIN_CELLS = 1500
# Arrow matches case-sensitively. A marker in any other letter case causes the fallback.
_NULL_VALUES = sorted(
    {variant for value in MISSING_VALUES for variant in (value, value.upper(), value.title())}
)


class ArrowCsvReader:
    """Parses `numeric_names` as float64 and other columns as text. Unnamed columns are skipped."""

    def __init__(
        self, names: list[str], numeric_names: Collection[str], delimiter: str, decimal: str
    ) -> None:
        self._column_count = len(names)
        self._names = list(filter(None, names))
        self._numeric_indices = [
            index for index, name in enumerate(self._names) if name in numeric_names
        ]
        self._text_names = [name for name in self._names if name not in numeric_names]
        self._space_before_quote = f'{delimiter} "'.encode()
        column_types = dict.fromkeys(numeric_names, pyarrow.float64())
        column_types |= dict.fromkeys(self._text_names, pyarrow.string())
        self._options = {
            "read_options": pyarrow.csv.ReadOptions(
                use_threads=False, column_names=names, block_size=1 << 24
            ),
            "parse_options": pyarrow.csv.ParseOptions(delimiter=delimiter),
            "convert_options": pyarrow.csv.ConvertOptions(
                column_types=column_types,
                null_values=_NULL_VALUES,
                decimal_point=decimal,
                include_columns=self._names,
            ),
        }

    def read_columns(self, lines: list[bytes]) -> dict[str, Any] | None:
        """Return the cells by column name, one row per line, or None to request the fallback."""
        content = b"".join(lines)
        is_small = len(lines) * self._column_count < MIN_CELLS
        if is_small or self._requires_fallback_parser(lines, content):
            return None
        try:
            table = pyarrow.csv.read_csv(pyarrow.BufferReader(content), **self._options)
        except pyarrow.ArrowInvalid:
            return None
        if len(table) != len(lines):
            return None
        (batch,) = table.combine_chunks().to_batches()
        numeric_columns = convert_float_columns(batch.select(self._numeric_indices))
        text_columns = {name: batch[name].to_pylist() for name in self._text_names}
        return dict.fromkeys(self._names) | numeric_columns | text_columns

    def _requires_fallback_parser(self, lines: list[bytes], content: bytes) -> bool:
        if TruncatedLine in map(type, lines) or content.startswith(codecs.BOM_UTF8):
            return True
        if not all(map(bytes.lstrip, lines, itertools.repeat(BLANK_CHARACTERS.encode()))):
            return True
        if not content.isascii() and content.decode(errors="replace").encode() != content:
            return True  # Arrow validates UTF-8 only in the columns that it keeps.
        return b'"' in content and (
            self._space_before_quote in content
            or any(line.count(b'"') % 2 or line.startswith(b" ") for line in lines)
        )
