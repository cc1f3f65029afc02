"""The lock and the owner record of an output file, which are in `.streamens/` beside it.

Recovery truncates an output to its committed size, which would remove another service's lines.
"""

import contextlib
import json
from pathlib import Path

import filelock

from streamens.connector_api import (
    ConfigError,
    SnapshotError,
    create_directory_durably,
    write_durably,
)
from streamens_connectors.files.manifest import read_manifest

RECORD_DIRECTORY_NAME = ".streamens"
LOCK_TIMEOUT_SECONDS = 2


def acquire_lock(locks: contextlib.ExitStack, lock_path: Path, protected_path: Path) -> None:
    """Hold the lock until `locks` is closed. Raise `ConfigError` if another process holds it."""
    create_directory_durably(lock_path.parent)
    try:
        locks.enter_context(filelock.FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS))
    except filelock.Timeout:
        raise ConfigError(f"another streamens is using {protected_path}") from None


class OutputOwnership:
    """The claim on the output `path` of the sink with `sink_id` and `manifest_path`."""

    def __init__(self, path: Path, sink_id: str, manifest_path: Path) -> None:
        self._path = path
        self._record = {"sink_id": sink_id, "manifest": str(manifest_path.resolve())}
        resolved_path = path.resolve()
        directory = resolved_path.parent / RECORD_DIRECTORY_NAME
        self._lock_path = directory / f"{resolved_path.name}.lock"
        self._record_path = directory / f"{resolved_path.name}.owner"

    def lock_and_check(self, locks: contextlib.ExitStack) -> None:
        """Lock the file. Raise `ConfigError` if it exists and belongs to another service."""
        acquire_lock(locks, self._lock_path, self._path)
        owner = self._read_record()
        if owner is None or owner["sink_id"] == self._record["sink_id"] or not self._path.exists():
            return
        if self._path.stat().st_size or _has_manifest(owner):
            raise ConfigError(
                f"{self._path} is not from this state: it is the output of the service with the "
                f"manifest {owner['manifest']}; move it, or name another file"
            )

    def write_record(self) -> None:
        if self._read_record() != self._record:
            write_durably(self._record_path, json.dumps(self._record).encode())

    def _read_record(self) -> dict[str, str] | None:
        """Return None for a missing or damaged record. The manifest's checksum still applies."""
        try:
            document = json.loads(self._record_path.read_bytes())
            return {key: str(document[key]) for key in self._record}
        except FileNotFoundError, ValueError, LookupError, TypeError:
            return None


def _has_manifest(owner: dict[str, str]) -> bool:
    """Return whether the state of `owner` still exists."""
    try:
        return read_manifest(Path(owner["manifest"])).sink_id == owner["sink_id"]
    except OSError, SnapshotError:
        return True
