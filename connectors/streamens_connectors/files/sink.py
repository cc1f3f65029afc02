"""A sink that writes JSON Lines files. A commit appends to them, and then replaces a manifest."""

import contextlib
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, override

import msgspec
from pydantic import Field

from streamens.connector_api import (
    Commit,
    ConfigError,
    ConfigSection,
    Context,
    Location,
    Outputs,
    Sink,
    Source,
    UnavailableError,
    create_directory_durably,
    sync_directory,
)
from streamens_connectors.files.manifest import (
    EMPTY_MANIFEST,
    FileSignature,
    compute_file_signature,
    read_manifest,
    write_manifest,
)
from streamens_connectors.files.ownership import OutputOwnership, acquire_lock

logger = logging.getLogger(__name__)


class FileSinkSettings(ConfigSection):
    path: Location
    events: Location | None = None
    rejected: Location | None = None
    rotate_bytes: Annotated[int, Field(ge=1)] | None = None


class FileSink(Sink):
    Settings = FileSinkSettings

    def __init__(self, settings: FileSinkSettings, context: Context, source: Source) -> None:
        super().__init__(settings, context, source)
        path = Path(settings.path)
        if settings.path == "-" or "://" in settings.path:
            raise ConfigError(
                "[sink] path must be a local file, which can be truncated after a crash"
            )
        # The manifest stores these keys.
        self._paths = {
            "predictions": path,
            "events": Path(settings.events or path.with_name(f"{path.stem}.events.jsonl")),
            "rejected": Path(settings.rejected or path.with_name(f"{path.stem}.rejected.jsonl")),
        }
        if len({output_path.resolve() for output_path in self._paths.values()}) < len(self._paths):
            raise ConfigError("[sink] path, events and rejected must be three different files")
        for output_path in self._paths.values():
            if source.reads_path(output_path):
                raise ConfigError(
                    f"the source would read the output {output_path}; choose another [sink] path"
                )
        directory = context.state_directory
        self._manifest_path = directory / "manifest.json" if directory else Path(f"{path}.manifest")
        self._locks: contextlib.ExitStack | None = None
        self._manifest = EMPTY_MANIFEST

    @override
    def get_identity(self) -> dict[str, str]:
        return {"id": self._manifest.sink_id}

    @override
    def recover_last_commit(self, shard: str) -> Commit:
        if self._locks is None:
            with contextlib.ExitStack() as locks:
                self._recover_files(locks)
                self._locks = locks.pop_all()
        snapshots, position = self._manifest.commits.get(shard, ([], None))
        return Commit(snapshots, position)

    def _recover_files(self, locks: contextlib.ExitStack) -> None:
        """Acquire the locks, load the manifest, claim the outputs and remove uncommitted lines."""
        manifest_path = self._manifest_path
        try:
            acquire_lock(locks, Path(f"{manifest_path}.lock"), manifest_path.parent)
            stored_manifest = read_manifest(manifest_path)
            sink_id = stored_manifest.sink_id or secrets.token_hex(8)
            self._manifest = msgspec.structs.replace(stored_manifest, sink_id=sink_id)
            claims = [
                OutputOwnership(path, sink_id, manifest_path)
                for path in self._paths.values()
                if not path.is_char_device()
            ]
            for claim in claims:
                claim.lock_and_check(locks)
            for output_name, path in self._paths.items():
                create_directory_durably(path.parent)
                _truncate_to_commit(path, self._manifest.signatures.get(output_name))
            if self._manifest != stored_manifest:
                write_manifest(manifest_path, self._manifest)
            for claim in claims:
                claim.write_record()
            self._record_external_changes()
            _create_file(self._paths["predictions"])
        except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
            raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None
        except OSError as error:
            raise UnavailableError(f"cannot open the sink's files: {error}") from error

    @override
    def commit(self, commits: Mapping[str, tuple[Commit, Outputs]]) -> None:
        shard_outputs = [outputs for _, outputs in commits.values()]
        new_commits = {
            shard: (commit.snapshots, commit.position) for shard, (commit, _) in commits.items()
        }
        try:
            self._record_external_changes()
            _append_lines(self._paths["predictions"], [out.predictions for out in shard_outputs])
            _append_lines(self._paths["events"], [out.events for out in shard_outputs])
            _append_lines(self._paths["rejected"], [out.rejected for out in shard_outputs])
            self._update_manifest(new_commits)
            self._rotate_files()
        except OSError as error:
            raise UnavailableError(f"cannot write the sink's files: {error}") from error
        for commit, _ in commits.values():
            self.source.acknowledge_commit(commit.position)

    def _record_external_changes(self) -> None:
        """Store the signatures of replaced files, which recovery could otherwise not truncate."""
        if self._manifest.signatures == self._compute_signatures():
            return
        for output_name, path in self._paths.items():
            committed, size = self._manifest.signatures.get(output_name), _get_file_size(path)
            if committed and committed.file_name == path.name and size < committed.size:
                logger.warning(
                    "committed output was moved, deleted or truncated, and is not written again",
                    extra={"path": str(path), "committed_bytes": committed.size, "bytes": size},
                )
        self._update_manifest({})

    def _compute_signatures(self) -> dict[str, FileSignature]:
        return {
            output_name: compute_file_signature(path, _get_file_size(path))
            for output_name, path in self._paths.items()
        }

    def _update_manifest(self, new_commits: dict[str, tuple[list[str], Any]]) -> None:
        """Atomically store `new_commits` and the current signatures of the output files."""
        commits = self._manifest.commits | new_commits
        manifest = msgspec.structs.replace(
            self._manifest, commits=commits, signatures=self._compute_signatures()
        )
        write_manifest(self._manifest_path, manifest)
        self._manifest = manifest

    def _rotate_files(self) -> None:
        for path in self._paths.values():
            if self.settings.rotate_bytes and _get_file_size(path) >= self.settings.rotate_bytes:
                used_numbers = [
                    int(suffix)
                    for sibling in path.parent.iterdir()
                    if (suffix := sibling.stem.removeprefix(f"{path.stem}-")).isdecimal()
                ]
                path.rename(path.with_stem(f"{path.stem}-{max(used_numbers, default=0) + 1:06}"))
                sync_directory(path.parent)
                self._update_manifest({})

    @override
    def close(self) -> None:
        locks, self._locks = self._locks, None
        if locks is not None:
            locks.close()


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _create_file(path: Path) -> None:
    """Create `path` unless it exists, and make its directory entry durable."""
    path.touch()
    sync_directory(path.resolve().parent)


def _append_lines(path: Path, lines_per_shard: list[list[bytes]]) -> None:
    if lines := [line for shard_lines in lines_per_shard for line in shard_lines]:
        if not _get_file_size(path):  # An external rotation may have created it without a sync.
            _create_file(path)
        with path.open("ab") as file:
            file.write(b"\n".join([*lines, b""]))
            file.flush()
            os.fsync(file.fileno())


def _truncate_to_commit(path: Path, committed: FileSignature | None) -> None:
    """Remove the bytes after the commit. Raise `ConfigError` if another run wrote the file."""
    size = _get_file_size(path)
    if size == 0:
        return
    if (
        committed is None
        or committed.file_name != path.name
        or (size >= committed.size and compute_file_signature(path, committed.size) != committed)
    ):
        raise ConfigError(
            f"{path} holds output that is not from this state; move it, or name another file"
        )
    if size > committed.size:
        os.truncate(path, committed.size)
