"""Tracking of the files that a path matches and their read positions, across renames."""

import glob
import os
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from streamens.connector_api import InputError, Position
from streamens_connectors.files.readers import FilePosition, matches_fingerprint

MAX_FILES = 100_000
_DATA_FILE = re.compile(
    r"(?i)(?P<base>[^._~].*\.(?:csv|tsv|jsonl|ndjson|json|parquet|arff))"
    r"(?:[.-](?P<rotation>\d+))?(?:\.gz|\.zst)?"
)
_HIDDEN_OR_TEMPORARY_FILE = re.compile(r"(?i)[.~].*|.*(~|\.tmp|\.part|\.partial|\.crdownload)")

type StatsByPath = dict[str, os.stat_result]


class TrackedFile(msgspec.Struct):
    """A file that a scan has found. Checkpoints store it.

    file_id : stays the same when the file is renamed, copied or compressed
    last_read_signature : the result of `get_signature` when it was last read to its end
    """

    file_id: int = field(name="key")
    path: str = field(name="path")
    inode: int = field(name="inode")
    position: FilePosition = field(default_factory=FilePosition, name="bookmark")
    last_read_signature: list[int] | None = field(default=None, name="read_at")


class _TrackerState(msgspec.Struct):
    next_file_id: int = field(default=0, name="next_key")
    files: list[TrackedFile] = field(default_factory=list, name="files")


def get_signature(stat: os.stat_result) -> list[int]:
    """Return the size and modification time, which change when a file is written."""
    return [stat.st_size, stat.st_mtime_ns]


class FileTracker:
    """Tracks the files of `path`, which is a file, a directory or a glob pattern."""

    def __init__(self, path: str, follow: bool) -> None:
        self.path = path
        self.files: list[TrackedFile] = []
        self.stats: StatsByPath = {}  # from the last scan
        self._follow = follow
        self._next_file_id = 0

    @property
    def is_glob(self) -> bool:
        return glob.escape(self.path) != self.path and not Path(self.path).exists()

    @property
    def is_single_file(self) -> bool:
        return not self.is_glob and not Path(self.path).is_dir()

    def matches_path(self, path: Path) -> bool:
        """Return whether a scan would find a file at `path`."""
        path, input_path = path.resolve(), Path(self.path).resolve()
        if self.is_glob:
            return path.match(str(input_path))
        is_data_file = bool(_DATA_FILE.fullmatch(path.name))
        return path == input_path or (path.parent == input_path and is_data_file)

    def get_state(self) -> Position:
        return msgspec.to_builtins(_TrackerState(self._next_file_id, self.files))

    def restore_state(self, state: Position | None) -> None:
        restored = msgspec.convert(state or {}, _TrackerState)
        self._next_file_id, self.files = restored.next_file_id, restored.files

    def scan_files(self) -> list[TrackedFile]:
        """Match the existing files with the tracked ones, and return those with unread data."""
        try:
            paths = self._list_paths()
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        if len(paths) > MAX_FILES:
            raise InputError(f"{self.path} holds more than the limit of {MAX_FILES} files")
        self.stats = _stat_files(paths)
        unmatched = dict(self.stats)
        paths_by_inode = {stat.st_ino: path for path, stat in unmatched.items()}

        missing_files = [
            file
            for file in self.files
            if not _claim_path(file, paths_by_inode.get(file.inode), unmatched)
        ]
        for file in missing_files:
            if not self._relocate_file(file, unmatched):
                self._untrack_file(file, unmatched)
        for path in sorted(unmatched, key=_get_sort_key):
            self.files.append(TrackedFile(self._next_file_id, path, unmatched[path].st_ino))
            self._next_file_id += 1
        return [
            file
            for file in self.files
            if file.last_read_signature != get_signature(self.stats[file.path])
        ]

    def _list_paths(self) -> list[str]:
        if self.is_glob:
            return [
                path
                for path in glob.glob(self.path, recursive=True)  # noqa: PTH207
                if not _HIDDEN_OR_TEMPORARY_FILE.fullmatch(Path(path).name)
            ]
        if self.is_single_file:
            return [self.path]
        return [str(path) for path in Path(self.path).iterdir() if _DATA_FILE.fullmatch(path.name)]

    def _relocate_file(self, file: TrackedFile, unmatched: StatsByPath) -> bool:
        """Search for a file that was rotated, copied or compressed. Return whether it was found."""
        stem = Path(file.path).name.partition(".")[0]
        sibling_paths = map(str, Path(file.path).parent.glob(f"{glob.escape(stem)}*"))
        siblings = _stat_files([path for path in sibling_paths if path not in self.stats])
        candidates = [path for path, stat in siblings.items() if stat.st_ino == file.inode]
        position = file.position
        if position.offset > 0:
            # All files of a stream start with the same header, so that does not identify a copy.
            has_read_rows = position.line_number > 2 or position.head_bytes == 0
            candidates += [*unmatched, *siblings] if has_read_rows else [file.path]
        for path in candidates:
            if _claim_path(file, path, unmatched):
                return True
            if _claim_path(file, path, dict(siblings)):
                self.stats[path] = siblings[path]
                return True
        return False

    def _untrack_file(self, file: TrackedFile, unmatched: StatsByPath) -> None:
        line_number = file.position.line_number
        if file.path in unmatched and line_number > 2 and not self._follow:
            raise InputError(
                f"{file.path} has changed before line {line_number}, up to which it was read; "
                "rename it to read it again from the start"
            )
        self.files.remove(file)


def _get_sort_key(path: str) -> tuple[Any, ...]:
    """Return a key that orders part-2 before part-10, and rows.csv.2, rows.csv.1, rows.csv."""
    match = _DATA_FILE.fullmatch(Path(path).name)
    base_path = str(Path(path).with_name(match["base"])) if match else path
    digits = match["rotation"] if match else None
    # A suffix of over five digits is a date, which ascends with time. Rotation numbers descend.
    rotation = (1, 0) if digits is None else (0, int(digits) * (1 if len(digits) > 5 else -1))
    parts = re.split(r"([0-9]+)", base_path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], rotation


def _stat_files(paths: list[str]) -> StatsByPath:
    stats = {}
    for path in paths:
        try:
            if not Path(path).is_dir():
                stats[path] = Path(path).stat()
        except OSError:
            pass  # It was deleted after the listing.
    return stats


def _claim_path(file: TrackedFile, path: str | None, unmatched: StatsByPath) -> bool:
    """Move `path` from `unmatched` to `file`, if it holds the content that was read from `file`."""
    if path not in unmatched:
        return False
    stat = unmatched[path]
    is_unchanged = stat.st_ino == file.inode and file.last_read_signature == get_signature(stat)
    if not is_unchanged and not matches_fingerprint(path, file.position):
        return False
    file.path, file.inode = path, stat.st_ino
    del unmatched[path]
    return True
