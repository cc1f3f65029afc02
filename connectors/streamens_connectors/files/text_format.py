"""The base class of line-based file formats."""

import abc

from streamens.connector_api import SAMPLE_ROWS, Columns, Messages, TableProfile

# The header must be within this many non-blank lines of the start of a file.
MAX_PREAMBLE_LINES = 100
# A file's head is its first lines, from which the format and the column types are inferred.
HEAD_LINES = MAX_PREAMBLE_LINES + SAMPLE_ROWS


class TextFormat(abc.ABC):
    """A parser that depends only on a file's head and the config, so a restart recreates it."""

    header_line_count = 0
    profile: TableProfile | None = None

    def __init__(self, file_name: str) -> None:
        self.file_name = file_name

    @abc.abstractmethod
    def parse_lines(
        self, lines: list[bytes], first_line_number: int, has_more_lines: bool
    ) -> tuple[Messages | Columns, int]:
        """Return the records in `lines`, and the count of lines consumed.

        With `has_more_lines`, an incomplete last record is left for the next call.
        """
