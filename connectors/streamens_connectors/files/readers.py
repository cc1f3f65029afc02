"""Reading one file from any position, with detection of its format."""

import abc
import contextlib
import io
import zlib
from pathlib import Path
from typing import override

import msgspec
from msgspec import field

from streamens.connector_api import (
    SAMPLE_ROWS,
    Columns,
    DataConfig,
    InputError,
    Messages,
    is_recording,
)
from streamens_connectors.files.arff import ArffFormat, is_arff
from streamens_connectors.files.delimited import MAX_LINES_PER_ROW, DelimitedFormat
from streamens_connectors.files.json_lines import JsonLinesFormat, RecordingFormat, is_json
from streamens_connectors.files.lines import (
    STANDARD_INPUT,
    LineReader,
    get_line_size,
    iter_nonblank_lines,
    limit_lines_to_size,
)
from streamens_connectors.files.text_format import HEAD_LINES, TextFormat

PARQUET_MAGIC = b"PAR1"
PARQUET_FINGERPRINT_BYTES = 4096
MAX_ARFF_HEADER_LINES = 30_000


class FilePosition(msgspec.Struct):
    """The read position in one file. Checkpoints store it.

    offset : in decompressed bytes, or in rows for Parquet
    line_number : of the next line
    head_bytes : the size of the head from which the format was inferred
    fingerprint : a checksum that identifies the content before `offset`
    """

    offset: int = field(default=0, name="offset")
    line_number: int = field(default=1, name="line")
    head_bytes: int = field(default=0, name="head_bytes")
    fingerprint: int = field(default=0, name="fingerprint")


class FileReader(abc.ABC):
    """Reads one file, and updates in place the `FilePosition` that it was opened with."""

    @abc.abstractmethod
    def read_batch(
        self, max_records: int, is_complete: bool, stop_offset: int | None
    ) -> Messages | Columns | None:
        """Return the next records before `stop_offset`, or None if none is available yet.

        `is_complete` means that nothing more will be appended to the file.
        """

    @abc.abstractmethod
    def get_progress(self) -> float:
        """Return the fraction of the file that has been read."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @property
    def can_grow(self) -> bool:
        """Whether this reader sees data that is appended after it has reached the end."""
        return False

    @property
    def is_open_pipe(self) -> bool:
        """Whether the file is a pipe that has not reached its end."""
        return False


def open_reader(path: str, position: FilePosition, data: DataConfig) -> FileReader:
    line_reader = LineReader(path)
    if line_reader.magic != PARQUET_MAGIC:
        return TextReader(line_reader, path, position, data)
    line_reader.close()
    if line_reader.is_pipe or path == STANDARD_INPUT:
        raise InputError("Parquet cannot be read from standard input or a pipe; pass a file path")
    from streamens_connectors.files.parquet import ParquetReader

    return ParquetReader(path, position, data)


def compute_parquet_fingerprint(path: str) -> int:
    """Return a checksum of the end of the file, which holds Parquet's metadata."""
    with Path(path).open("rb") as file:
        file.seek(max(file.seek(0, io.SEEK_END) - PARQUET_FINGERPRINT_BYTES, 0))
        return zlib.crc32(file.read())


def matches_fingerprint(path: str, position: FilePosition) -> bool:
    """Return whether the file starts with the content that was read up to `position`."""
    try:
        with contextlib.closing(LineReader(path)) as line_reader:
            if line_reader.magic == PARQUET_MAGIC:
                is_unread = position.offset == 0
                return is_unread or compute_parquet_fingerprint(path) == position.fingerprint
            line_reader.skip_to(position.offset, position.line_number)
            return (
                line_reader.offset == position.offset
                and line_reader.compute_fingerprint() == position.fingerprint
            )
    except InputError:
        return False


class TextReader(FileReader):
    def __init__(
        self, line_reader: LineReader, path: str, position: FilePosition, data: DataConfig
    ) -> None:
        self._position = position
        self._line_reader = line_reader
        self._path = path
        self._data = data
        self._format: TextFormat | None = None
        is_stream = line_reader.is_pipe or path == STANDARD_INPUT
        self._file_size = 0 if is_stream else Path(path).stat().st_size

    @override
    def read_batch(
        self, max_records: int, is_complete: bool, stop_offset: int | None
    ) -> Messages | Columns | None:
        text_format = self._format or self._initialize_format(is_complete)
        if text_format is None:
            return None
        reader, max_lines = self._line_reader, max(max_records, MAX_LINES_PER_ROW)
        while True:
            lines = reader.peek_lines(max_lines, is_complete or stop_offset is not None)
            is_exhausted = reader.at_end and (is_complete or not self.can_grow)
            has_more_lines = len(lines) == max_lines or not is_exhausted
            if stop_offset is not None:
                peeked_count = len(lines)
                lines = limit_lines_to_size(lines, stop_offset - reader.offset)
                has_more_lines = has_more_lines and len(lines) == peeked_count
            records, line_count = text_format.parse_lines(lines, reader.line_number, has_more_lines)
            is_buffer_full = 0 < len(lines) < max_lines and not (reader.at_end or reader.is_pipe)
            if not line_count and is_buffer_full:
                # The first row is larger than `MAX_BATCH_BYTES`, so more lines cannot complete it.
                records, line_count = text_format.parse_lines(lines, reader.line_number, False)
            if not line_count:
                return None
            self._consume_lines(line_count)
            if len(records):
                return records

    def _consume_lines(self, line_count: int) -> None:
        reader, position = self._line_reader, self._position
        reader.consume_lines(line_count)
        position.offset, position.line_number = reader.offset, reader.line_number
        position.fingerprint = reader.compute_fingerprint()

    def _initialize_format(self, is_complete: bool) -> TextFormat | None:
        """Infer the format and seek to the position. Return None if the head is still too short."""
        reader, position = self._line_reader, self._position
        is_complete = is_complete or position.offset > 0
        head = reader.peek_lines(HEAD_LINES, is_complete)
        if is_arff(head):
            head = reader.peek_lines(MAX_ARFF_HEADER_LINES, is_complete)
        if position.offset:
            # Use the same head as before the restart, even if the file has grown since.
            head = limit_lines_to_size(head, position.head_bytes) or head
        if not any(iter_nonblank_lines(head)):
            return None
        if b"\0" in head[0][:1000]:
            raise InputError(f"{reader.name} is not UTF-8 text; save it as CSV in UTF-8")
        is_being_written = not is_complete and (self.can_grow or self.is_open_pipe)
        try:
            text_format = _detect_format(reader.name, head, self._data)
            # So far the file may hold only a preamble, which must not be used as the header.
            if is_being_written and not _has_data_rows(text_format, head):
                return None
        except InputError:
            if is_being_written and len(head) < SAMPLE_ROWS and is_arff(head):
                return None
            raise
        if position.offset:
            reader.close()
            self._line_reader = LineReader(self._path)
            self._line_reader.skip_to(position.offset, position.line_number)
        else:
            position.head_bytes = sum(map(get_line_size, head))
            self._consume_lines(text_format.header_line_count)
        self._format = text_format
        return text_format

    @override
    def get_progress(self) -> float:
        if not self._file_size:
            return 0.0
        return min(self._line_reader.get_raw_offset() / self._file_size, 1.0)

    @override
    def close(self) -> None:
        self._line_reader.close()

    @property
    @override
    def can_grow(self) -> bool:
        return not self._line_reader.is_compressed and not self._line_reader.is_pipe

    @property
    @override
    def is_open_pipe(self) -> bool:
        return self._line_reader.is_pipe and not self._line_reader.at_end


def _detect_format(file_name: str, head: list[bytes], data: DataConfig) -> TextFormat:
    if is_recording(head[0]):
        return RecordingFormat(file_name, head)
    if is_arff(head):
        return ArffFormat(file_name, head, data)
    if is_json(file_name, head):
        return JsonLinesFormat(file_name, head, data)
    return DelimitedFormat(file_name, head, data)


def _has_data_rows(text_format: TextFormat, head: list[bytes]) -> bool:
    profile = text_format.profile
    if isinstance(text_format, DelimitedFormat) and profile and profile.label is None:
        return len(profile.names) > 1 and len(head) > text_format.header_line_count
    return len(head) > text_format.header_line_count
