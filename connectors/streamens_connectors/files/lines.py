"""Reading a file's lines in bounded memory, with the offset up to which they are consumed."""

import gzip
import io
import itertools
import os
import select
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from streamens.connector_api import MAX_MESSAGE_BYTES, BadRecordError, InputError

STANDARD_INPUT = "-"
CHUNK_BYTES = 1 << 18
MAX_BATCH_BYTES = 1 << 22
FINGERPRINT_BYTES = 1024
PIPE_TIMEOUT_SECONDS = 0.2
GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


class IncompleteFileError(InputError):
    """A compressed or Parquet file that is damaged, or is still being written."""


class TruncatedLine(bytes):
    """The first and last `FINGERPRINT_BYTES` of a line that is over `MAX_MESSAGE_BYTES`."""

    original_size: int
    error = BadRecordError("too_long", f"the line is over the limit of {MAX_MESSAGE_BYTES} bytes")


class LineLocations(Sequence[str]):
    """Source locations such as `rows.csv:17`, formatted on access."""

    def __init__(self, file_name: str, line_numbers: Sequence[int]) -> None:
        self._file_name = file_name
        self._line_numbers = line_numbers

    def __len__(self) -> int:
        return len(self._line_numbers)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> LineLocations: ...
    def __getitem__(self, index: int | slice) -> str | LineLocations:
        if isinstance(index, slice):
            return LineLocations(self._file_name, self._line_numbers[index])
        return f"{self._file_name}:{self._line_numbers[index]}"


class LineReader:
    """Buffers the lines of a file or pipe, which may be compressed with gzip or zstd.

    offset : the number of bytes consumed, after decompression
    line_number : the number of the next line to consume, from 1
    at_end : whether the last read found no more bytes
    magic : the first four bytes of the file, before decompression
    """

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else path
        self.offset = 0
        self.line_number = 1
        self.at_end = False
        self._file: Any
        try:
            self._file = sys.stdin.buffer if path == STANDARD_INPUT else Path(path).open("rb")  # noqa: SIM115
            self.magic: bytes = self._file.peek(4)[:4]
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        self.is_compressed = self.magic.startswith((GZIP_MAGIC, ZSTD_MAGIC))
        self.is_pipe = not self._file.seekable()
        self._read_bytes = self._file.read1
        self._read_errors: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
        if self.magic.startswith(GZIP_MAGIC):
            self._read_bytes = gzip.GzipFile(fileobj=self._file, mode="rb").read
        elif self.magic == ZSTD_MAGIC:
            # The module is optional in a Python build, and other files must not depend on it.
            from compression import zstd

            self._read_bytes = zstd.ZstdFile(self._file).read
            self._read_errors += (zstd.ZstdError,)
        self._buffered_lines: list[bytes] = []
        self._buffered_bytes = 0
        self._partial_line = b""
        self._discarded_bytes = 0  # from the middle of `_partial_line`
        self._consumed_prefix = self._consumed_suffix = b""
        self._has_read = False

    def close(self) -> None:
        if self._file is not sys.stdin.buffer:
            self._file.close()

    def get_raw_offset(self) -> int:
        """Return the approximate offset in the file as it is stored, before decompression."""
        if self.is_pipe or self._file.closed:
            return 0
        return int(self._file.tell()) if self.is_compressed else self.offset

    def compute_fingerprint(self) -> int:
        """Return a checksum of the first and last `FINGERPRINT_BYTES` consumed."""
        return zlib.crc32(self._consumed_prefix + self._consumed_suffix)

    def peek_lines(self, count: int, is_complete: bool) -> list[bytes]:
        """Return up to `count` lines without consuming them.

        A last line without a terminator is included only if the file `is_complete` or cannot grow.
        """
        while len(self._buffered_lines) < count and self._buffered_bytes < MAX_BATCH_BYTES:
            chunk = self._read_chunk(CHUNK_BYTES)
            self.at_end = chunk == b""
            if not chunk:
                break
            self._split_lines(self._partial_line + chunk)
        is_final = is_complete or self.is_compressed or self.is_pipe
        if self.at_end and self._partial_line and is_final:
            self._buffer_lines([self._partial_line])
            self._partial_line = b""
        return self._buffered_lines[:count]

    def consume_lines(self, count: int) -> None:
        lines, self._buffered_lines = self._buffered_lines[:count], self._buffered_lines[count:]
        content = b"".join(lines)
        self._buffered_bytes -= len(content)
        has_truncated_line = TruncatedLine in map(type, lines)
        size = sum(map(get_line_size, lines)) if has_truncated_line else len(content)
        self._advance_offset(content, size)
        self.line_number += count

    def skip_to(self, offset: int, line_number: int) -> None:
        """Advance a newly opened file. If it is too short, `self.offset` stays below `offset`."""
        while self.offset < offset:
            # Only the bytes that the fingerprint covers have to be read.
            gap = offset - self.offset - FINGERPRINT_BYTES
            if not self.is_compressed and self.offset >= FINGERPRINT_BYTES and gap > 0:
                self.offset = self._file.seek(gap, io.SEEK_CUR)
            chunk = self._read_chunk(min(offset - self.offset, CHUNK_BYTES))
            if not chunk:
                self.offset = min(self.offset, offset - 1)
                break
            self._advance_offset(chunk, len(chunk))
        self.line_number = line_number

    def _read_chunk(self, size: int) -> bytes | None:
        """Return up to `size` bytes, b"" at the end of the file, or None if a pipe times out."""
        # The first read skips `select`, because peeking at `magic` has already filled the buffer.
        can_select = self.is_pipe and not self.is_compressed and os.name == "posix"
        use_select, self._has_read = can_select and self._has_read, True
        if use_select and not select.select([self._file], [], [], PIPE_TIMEOUT_SECONDS)[0]:
            return None
        try:
            chunk: bytes = self._read_bytes(size)
        except self._read_errors as error:
            error_class = IncompleteFileError if self.is_compressed else InputError
            raise error_class(
                f"cannot read {self.name} past line {self.line_number}: {error}"
            ) from None
        return chunk

    def _split_lines(self, content: bytes) -> None:
        lines = content.splitlines(keepends=True)
        partial_line = b"" if content.endswith(b"\n") else lines.pop()
        if lines:
            self._buffer_lines(lines)
        max_size = 2 * FINGERPRINT_BYTES if self._discarded_bytes else MAX_MESSAGE_BYTES
        if len(partial_line) > max_size:
            self._discarded_bytes += len(partial_line) - 2 * FINGERPRINT_BYTES
            partial_line = _discard_middle(partial_line)
        self._partial_line = partial_line

    def _buffer_lines(self, lines: list[bytes]) -> None:
        # Only the first line can span several chunks, so only it can be over the limit.
        first_line = lines[0]
        if self._discarded_bytes or len(first_line) > MAX_MESSAGE_BYTES:
            lines[0] = truncated_line = TruncatedLine(_discard_middle(first_line))
            truncated_line.original_size = len(first_line) + self._discarded_bytes
            self._discarded_bytes = 0
        self._buffered_lines += lines
        self._buffered_bytes += sum(map(len, lines))

    def _advance_offset(self, content: bytes, size: int) -> None:
        self._consumed_prefix += content[: FINGERPRINT_BYTES - len(self._consumed_prefix)]
        suffix = self._consumed_suffix + content[-FINGERPRINT_BYTES:]
        self._consumed_suffix = suffix[-FINGERPRINT_BYTES:]
        self.offset += size


def _discard_middle(line: bytes) -> bytes:
    return line[:FINGERPRINT_BYTES] + line[-FINGERPRINT_BYTES:]


def get_line_size(line: bytes) -> int:
    """Return the size in bytes that `line` has in its file."""
    return line.original_size if isinstance(line, TruncatedLine) else len(line)


def limit_lines_to_size(lines: list[bytes], max_bytes: int) -> list[bytes]:
    """Return the longest prefix of `lines` whose total size is at most `max_bytes`."""
    end_offsets = itertools.accumulate(map(get_line_size, lines))
    return lines[: sum(end_offset <= max_bytes for end_offset in end_offsets)]


def iter_nonblank_lines(lines: list[bytes]) -> Iterator[bytes]:
    """Yield the lines that are not empty once whitespace and byte order marks are stripped."""
    return filter(None, (line.strip(b"\xef\xbb\xbf \t\r\n") for line in lines))
