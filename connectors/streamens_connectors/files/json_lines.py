"""JSON Lines files, and the recordings that `streamens record` writes."""

import itertools
from typing import override

from streamens.connector_api import (
    SAMPLE_ROWS,
    DataConfig,
    InputError,
    Messages,
    RecordingDecoder,
    infer_profile,
    iter_column_groups,
    parse_messages,
)
from streamens_connectors.files.lines import LineLocations, TruncatedLine, iter_nonblank_lines
from streamens_connectors.files.text_format import TextFormat


def is_json(file_name: str, head: list[bytes]) -> bool:
    first_line = next(iter_nonblank_lines(head), b"")
    base_name = file_name.lower().rsplit("/", 1)[-1]
    has_json_suffix = ".json" in base_name or ".ndjson" in base_name
    return has_json_suffix or first_line == b"[" or first_line.startswith((b"{", b"[{"))


class JsonLinesFormat(TextFormat):
    def __init__(self, file_name: str, head: list[bytes], data: DataConfig) -> None:
        super().__init__(file_name)
        messages, _ = self.parse_lines(head, 1, False)
        parsed = parse_messages(messages.payloads)
        is_mostly_invalid = 2 * len(parsed.row_errors) > len(parsed.records)
        if is_mostly_invalid and b"".join(head[:5]).split()[0] in (b"[", b"{"):
            raise InputError(f"{file_name}: a record spans several lines; write one on each line")
        if parsed.records:
            _, sample = next(iter_column_groups(parsed.records[:SAMPLE_ROWS]))
            self.profile = infer_profile(sample, data, file_name, None)

    @override
    def parse_lines(
        self, lines: list[bytes], first_line_number: int, has_more_lines: bool
    ) -> tuple[Messages, int]:
        stripped = [line.error if type(line) is TruncatedLine else line.rstrip() for line in lines]
        payloads = list(filter(None, stripped))
        line_numbers = list(itertools.compress(itertools.count(first_line_number), stripped))
        locations = LineLocations(self.file_name, line_numbers)
        return Messages(payloads, locations, profile=self.profile), len(lines)


class RecordingFormat(TextFormat):
    header_line_count = 1

    def __init__(self, file_name: str, head: list[bytes]) -> None:
        super().__init__(file_name)
        self._decoder = RecordingDecoder(head[0], file_name)
        # Load the first profile now, because the reader may resume after its line.
        self._decoder.decode_lines(head[1:2], 2)

    @override
    def parse_lines(
        self, lines: list[bytes], first_line_number: int, has_more_lines: bool
    ) -> tuple[Messages, int]:
        return self._decoder.decode_lines(lines, first_line_number)
