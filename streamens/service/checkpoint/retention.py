"""Deletion of obsolete snapshots, and the hourly and daily backups of the model."""

import datetime
from collections.abc import Callable, Iterable

from streamens.service.checkpoint.contents import SnapshotFiles
from streamens.service.config import StateConfig
from streamens.storage.snapshot_store import (
    SNAPSHOT_EXTENSION,
    SnapshotStore,
    parse_sequence_number,
)


class RetentionPolicy:
    """Applies `keep_snapshots`, `keep_hourly` and `keep_daily` to one shard's files."""

    def __init__(self, store: SnapshotStore, config: StateConfig) -> None:
        self._store = store
        self._config = config
        # A cached listing, so that most commits need no request to find that no backup is due.
        self._existing_files: set[str] = set()

    def delete_obsolete_files(
        self, committed_sequence: int, retained_snapshots: Iterable[SnapshotFiles]
    ) -> None:
        """Delete the older snapshots, segments and blobs that `retained_snapshots` do not include.

        Higher sequence numbers are never deleted: this worker may have been paused, and those
        files may belong to the worker that took over the shard.
        """
        first_retained_sequence = committed_sequence - self._config.keep_snapshots + 1
        referenced = {
            name for files in retained_snapshots for name in (files.snapshot, *files.dependencies)
        }
        self._store.delete_files(
            name
            for name in self._store.list_files()
            if 0 <= parse_sequence_number(name) < first_retained_sequence and name not in referenced
        )

    def write_due_backups(self, now: datetime.datetime, encode_model: Callable[[], bytes]) -> None:
        """Write the current hour's and day's backups if they are missing, and delete the oldest."""
        for prefix, timestamp, max_count in (
            ("hourly-", f"{now:%Y-%m-%dT%H}", self._config.keep_hourly),
            ("daily-", f"{now:%Y-%m-%d}", self._config.keep_daily),
        ):
            name = f"{prefix}{timestamp}.{SNAPSHOT_EXTENSION}"
            if not max_count or self._has_file(name):
                continue
            self._store.write_file(name, encode_model())
            self._existing_files.add(name)
            backups = [other for other in self._store.list_files() if other.startswith(prefix)]
            self._store.delete_files(backups[:-max_count])

    def _has_file(self, name: str) -> bool:
        if name not in self._existing_files:
            self._existing_files = set(self._store.list_files())
        return name in self._existing_files
