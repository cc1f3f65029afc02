"""File operations on one shard's state directory, which is a local path or an fsspec URL."""

import contextlib
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from streamens.errors import ConfigError, DamagedSnapshotError, StreamensError, UnavailableError
from streamens.storage import container
from streamens.storage.directories import create_directory_durably
from streamens.storage.s3_versions import delete_all_versions
from streamens.storage.state import State

SNAPSHOT_EXTENSION = "streamens"
SEGMENT_EXTENSION = "waiting"
# These have no directories, and their `makedirs` would create a missing bucket.
_OBJECT_STORE_PROTOCOLS = frozenset({"s3", "gs", "gcs", "abfs", "az"})
# Also matches the temporary files of `container.write_durably`, so that retention deletes them.
_SEQUENCED_NAME = re.compile(r"\.?.+-(?P<sequence>\d{12})-[0-9a-f]{8}\.\w+(\..*)?")


def parse_sequence_number(name: str) -> int:
    """Return the sequence number in the name of a snapshot or segment, or -1 for other files."""
    match = _SEQUENCED_NAME.fullmatch(name)
    return int(match["sequence"]) if match else -1


def get_local_directory(location: str) -> Path | None:
    """Return `location` as a local path, or None if it is a remote URL."""
    path = location.removeprefix("file://")
    return None if "://" in path else Path(path)


class SnapshotStore:
    """The files under `<location>/<shard>`, or directly under `location` if `shard` is None.

    `options` are passed to fsspec. I/O failures raise `UnavailableError`.
    """

    def __init__(self, location: str, shard: str | None, options: Mapping[str, Any]) -> None:
        self.shard = shard or ""
        local_directory = get_local_directory(location)
        self._root = f"{local_directory or location.rstrip('/')}/{self.shard}".removesuffix("/")
        self._protocols: set[str] = set()
        self._has_created_directory = False
        self._remote_filesystem: Any = None
        if local_directory is None:
            import fsspec

            try:
                filesystem, path = fsspec.url_to_fs(self._root, use_listings_cache=False, **options)
            except (ImportError, ValueError, TypeError) as error:
                raise ConfigError(f"cannot use [state] path: {error}") from None
            protocol = filesystem.protocol
            self._protocols = {protocol} if isinstance(protocol, str) else set(protocol)
            if "local" in self._protocols:  # fsspec's own writes are neither atomic nor durable.
                self._root = path
            else:
                self._remote_filesystem = filesystem

    def format_location(self, name: str = "") -> str:
        """Return the file's path or URL for messages, with any credentials removed."""
        return re.sub(r"://[^/]*@", "://", f"{self._root}/{name}")

    @contextlib.contextmanager
    def _translate_errors(self, operation: str, name: str) -> Iterator[None]:
        try:
            yield
        except StreamensError:
            raise
        except Exception as error:  # fsspec file systems have no common exception class.
            location = self.format_location(name)
            raise UnavailableError(f"cannot {operation} {location}: {error}") from error

    def list_files(self) -> list[str]:
        """Return the sorted file names."""
        with self._translate_errors("list", ""), contextlib.suppress(FileNotFoundError):
            if self._remote_filesystem is None:
                return sorted(path.name for path in Path(self._root).iterdir())
            paths = self._remote_filesystem.ls(self._root, detail=False)
            return sorted(path.rsplit("/", 1)[-1] for path in paths)
        return []

    def list_snapshots(self, min_sequence: int = 0) -> list[str]:
        """Return the names of the snapshots from `min_sequence` on, oldest first."""
        return [
            name
            for name in self.list_files()
            if name.endswith(f".{SNAPSHOT_EXTENSION}")
            and parse_sequence_number(name) >= min_sequence
        ]

    def read_bytes(self, name: str) -> bytes:
        path = f"{self._root}/{name}"
        with self._translate_errors("read", name):
            try:
                if self._remote_filesystem is None:
                    return Path(path).read_bytes()
                data: bytes = self._remote_filesystem.cat_file(path)
            except FileNotFoundError:
                raise DamagedSnapshotError(f"{self.format_location(name)} is missing") from None
        return data

    def read_state(self, name: str) -> State:
        return container.decode(self.read_bytes(name), self.format_location(name), self.read_bytes)

    def create_file(self, sequence: int, extension: str, data: bytes) -> str:
        """Write a new file and return its name, whose random part is unique among workers."""
        name = f"{self.shard}-{sequence:012}-{secrets.token_hex(4)}.{extension}"
        self.write_file(name, data)
        return name

    def write_file(self, name: str, data: bytes) -> None:
        with self._translate_errors("write", name):
            if self._remote_filesystem is None:
                create_directory_durably(Path(self._root))
                container.write_durably(Path(self._root, name), data)
            else:
                if not (self._has_created_directory or self._protocols & _OBJECT_STORE_PROTOCOLS):
                    self._remote_filesystem.makedirs(self._root, exist_ok=True)
                    self._has_created_directory = True
                self._remote_filesystem.pipe_file(f"{self._root}/{name}", data)

    def delete_files(self, names: Iterable[str]) -> None:
        """Delete the files, ignoring those that do not exist."""
        for name in names:
            with self._translate_errors("delete", name), contextlib.suppress(FileNotFoundError):
                if self._remote_filesystem is None:
                    Path(self._root, name).unlink()
                elif "s3" in self._protocols:
                    delete_all_versions(self._remote_filesystem, f"{self._root}/{name}")
                else:
                    self._remote_filesystem.rm_file(f"{self._root}/{name}")
