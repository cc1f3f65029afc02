"""A source that reads a file, a directory, a glob or standard input, once or continuously."""

import copy
import logging
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import override

from streamens.connector_api import (
    ONLY_SHARD,
    Assignment,
    BadRecordError,
    Columns,
    ConfigError,
    ConfigSection,
    Context,
    Delivery,
    InputError,
    Location,
    Messages,
    Position,
    Source,
    validate_columns,
)
from streamens_connectors.files.lines import STANDARD_INPUT, IncompleteFileError
from streamens_connectors.files.readers import FilePosition, FileReader, open_reader
from streamens_connectors.files.tracker import FileTracker, TrackedFile, get_signature

logger = logging.getLogger(__name__)

# A writer can pause in the middle of a line for any length of time. A last line without a
# terminator is therefore read only once its file is idle for this long and a newer file exists.
IDLE_FILE_SECONDS = 30.0
MIN_SCAN_INTERVAL_SECONDS = 0.05


class FileSourceSettings(ConfigSection):
    path: Location
    follow: bool = False


class FileSource(Source):
    Settings = FileSourceSettings

    def __init__(self, settings: FileSourceSettings, context: Context) -> None:
        super().__init__(settings, context)
        if context.shard_by != "none":
            raise ConfigError('[state] shard_by = "partition" needs a source with partitions')
        path = settings.path
        self._tracker = FileTracker(path, settings.follow)
        self._is_pipe = path == STANDARD_INPUT or Path(path).is_fifo()
        if not self._is_pipe and not self._tracker.is_glob and not Path(path).exists():
            raise InputError(f"cannot read {path}: no such file or directory")
        if not self._is_pipe and not settings.follow and not self._tracker.scan_files():
            raise InputError(f"{path} holds no data file")
        self._is_assigned = self._is_finished = False
        self._pending_files: deque[TrackedFile] = deque()
        # Files to read again, each from the paired position up to its own `position`.
        self._repeated_files: deque[tuple[TrackedFile, FilePosition]] = deque()
        self._reader: FileReader | None = None
        self._reader_identity: tuple[int, int] | None = None  # (file_id, inode)
        self._total_bytes = self._completed_bytes = 0

    @override
    def seek(self, shard: str, position: Position | None, until: Position | None = None) -> None:
        self._close_reader()
        self._is_finished = False
        self._repeated_files.clear()
        if self._is_pipe:  # A pipe cannot seek, so reading continues with its next bytes.
            self._pending_files = deque([TrackedFile(0, self.settings.path, 0)])
            return
        tracker = self._tracker
        tracker.restore_state(position)
        start_positions = {file.file_id: file.position for file in tracker.files}
        tracker.restore_state(until or position)
        restored_ids = {file.file_id for file in tracker.files}
        self._pending_files = deque(tracker.scan_files())
        self._total_bytes = sum(map(self._get_file_size, self._pending_files))
        for file in tracker.files:
            start_position = start_positions.get(file.file_id, FilePosition())
            if file.file_id in restored_ids and start_position.offset < file.position.offset:
                self._repeated_files.append((file, start_position))

    @override
    def get_position(self, shard: str) -> Position:
        return self._tracker.get_state()

    @override
    def is_repeating(self, shard: str) -> bool:
        return bool(self._repeated_files)

    @override
    def has_caught_up(self, shard: str) -> bool:
        return not self._pending_files

    @override
    def reads_path(self, path: Path) -> bool:
        return self._tracker.matches_path(path)

    @property
    @override
    def finished(self) -> bool:
        return self._is_finished

    @override
    def get_progress(self) -> float | None:
        if self._is_pipe or not self._total_bytes:
            return None
        bytes_read: float = self._completed_bytes
        if self._reader and self._pending_files:
            bytes_read += self._get_file_size(self._pending_files[0]) * self._reader.get_progress()
        return min(bytes_read / self._total_bytes, 1.0)

    @override
    def close(self) -> None:
        self._close_reader()
        self._is_assigned = False

    @override
    def poll(self, max_records: int, timeout: float) -> Sequence[Assignment | Delivery]:
        if not self._is_assigned:
            self._is_assigned = True
            return [Assignment([ONLY_SHARD])]
        while self._repeated_files:
            file, position = self._repeated_files[0]
            reader = self._ensure_reader(file, position)
            records = reader.read_batch(max_records, True, file.position.offset)
            if records is not None:
                return [Delivery(ONLY_SHARD, records, repeated=True)]
            self._close_reader()
            self._repeated_files.popleft()

        deadline = time.monotonic() + timeout
        while True:
            while self._pending_files:
                records = self._read_pending_file(max_records)
                if records is not None:
                    return [Delivery(ONLY_SHARD, records)]
                if self._reader is not None and self._reader.is_open_pipe:
                    return []
            if self._is_pipe or not self.settings.follow:
                self._is_finished = True
                return []
            if time.monotonic() >= deadline:
                return []
            scan_start_time = time.monotonic()
            self._pending_files = deque(self._tracker.scan_files())
            # Sleeping as long as the scan took limits a large directory to half of a core.
            time.sleep(max(MIN_SCAN_INTERVAL_SECONDS, time.monotonic() - scan_start_time))

    def _get_file_size(self, file: TrackedFile) -> int:
        return self._tracker.stats[file.path].st_size

    def _is_open(self, file: TrackedFile) -> bool:
        return self._reader_identity == (file.file_id, file.inode)

    def _ensure_reader(self, file: TrackedFile, position: FilePosition) -> FileReader:
        """Return the current reader if it is for `file`, or else open `file` at `position`."""
        if self._reader is None or not self._is_open(file):
            self._close_reader()
            self._reader = open_reader(file.path, position, self.context.data)
            self._reader_identity = (file.file_id, file.inode)
        return self._reader

    def _close_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = self._reader_identity = None

    def _read_pending_file(self, max_records: int) -> Messages | Columns | None:
        """Read a batch from the first pending file, and dequeue the file once it is exhausted."""
        file, context, follow = self._pending_files[0], self.context, self.settings.follow
        is_complete = not self._is_pipe and (not follow or self._is_superseded(file))
        previous_position = copy.copy(file.position)
        records: Messages | Columns | None = None
        try:
            if follow and not self._is_open(file) and self._was_replaced(file):
                self._pending_files.clear()  # This forces a new scan.
                return None
            reader = self._ensure_reader(file, file.position)
            records = reader.read_batch(max_records, is_complete, None)
            is_first_batch = previous_position.offset == 0
            if is_first_batch and isinstance(records, Columns) and self._tracker.is_single_file:
                validate_columns(records.profile, context.data, context.needs_labels, file.path)
            if records is not None or reader.is_open_pipe:
                return records
            if not reader.can_grow:
                self._close_reader()
        except InputError as error:
            self._close_reader()
            file.position = previous_position
            if not follow or (self._tracker.is_single_file and Path(file.path).exists()):
                raise
            # One invalid file must not block the other files of a followed directory.
            if isinstance(error, IncompleteFileError):
                logger.warning("skipping a file until it changes: %s", error)
            else:
                # The error can quote the file's content, so only the rejected output gets it.
                logger.warning("skipping a file until it changes: %s is invalid", file.path)
                records = Messages([BadRecordError("bad_file", str(error))], [file.path])
            is_complete = True
        self._pending_files.popleft()
        if not self._is_pipe:
            self._completed_bytes += self._get_file_size(file)
            # A file with an unterminated last line gets no signature, so later scans return it.
            if is_complete or file.position.offset >= self._get_file_size(file):
                file.last_read_signature = get_signature(self._tracker.stats[file.path])
        return records

    def _was_replaced(self, file: TrackedFile) -> bool:
        """Return whether `file.path` was deleted or has another inode since the last scan."""
        try:
            return not self._is_pipe and Path(file.path).stat().st_ino != file.inode
        except OSError:
            return True

    def _is_superseded(self, file: TrackedFile) -> bool:
        """Return whether `file` has been idle for `IDLE_FILE_SECONDS` and a newer file exists."""
        stats = self._tracker.stats
        modification_time = stats[file.path].st_mtime
        return time.time() - modification_time > IDLE_FILE_SECONDS and any(
            stat.st_mtime > modification_time for stat in stats.values()
        )
