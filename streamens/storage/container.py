"""The file format of models and checkpoints: JSON and named arrays, under a checksum.

    streamens <format version> <SHA-256 of all that follows this line>
    <one line of JSON>
    <the arrays, one after another, each in NumPy's .npy format>

In the JSON, `{"$array": 3}` stands for the fourth array.

A service's snapshot may keep its large values in blobs, which are files of the same format in the
same directory. Its JSON then lists their names under "blobs", and the values' descriptors under
"large_values". See `large_values` and `blob_chain`.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamens.errors import DamagedSnapshotError, IncompatibleSnapshotError, SnapshotError
from streamens.storage.blob_chain import BlobChain
from streamens.storage.directories import sync_directory
from streamens.storage.large_values import (
    Words,
    extract_large_values,
    get_word_counts,
    insert_large_values,
)
from streamens.storage.migrations import FORMAT_VERSION, migrate_state
from streamens.storage.state import State

_FIRST_LINE = re.compile(rb"streamens (\d{1,6}) ([0-9a-f]{64})\n")
_BLOB_NAME = re.compile(r"[^/\\:]+\.blob")
BLOB_EXTENSION = "blob"

# Returns the content of a file in the snapshot's directory, by name. If the file does not exist,
# it raises `FileNotFoundError` or `DamagedSnapshotError`.
type FileReader = Callable[[str], bytes]


class EncodedSnapshot(NamedTuple):
    """A snapshot in memory, with the content of its blobs. It can be decoded without I/O."""

    data: bytes
    buffers: Mapping[str, Words] = {}

    def decode(self, name: str) -> State:
        return _decode_snapshot(self.data, name, lambda _: self.buffers)


def encode(state: State) -> bytes:
    arrays: list[NDArray[Any]] = []

    def register_array(array: object) -> dict[str, int]:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"a snapshot cannot hold a {type(array).__name__}")
        arrays.append(array)
        return {"$array": len(arrays) - 1}

    body = io.BytesIO()
    body.write(json.dumps(state, default=register_array, separators=(",", ":")).encode() + b"\n")
    for array in arrays:
        np.lib.format.write_array(body, array, allow_pickle=False)
    checksum = hashlib.sha256(body.getbuffer()).hexdigest()
    return f"streamens {FORMAT_VERSION} {checksum}\n".encode() + body.getbuffer()


def encode_incrementally(
    state: State, chain: BlobChain, write_blob: Callable[[bytes], str]
) -> EncodedSnapshot:
    """Write the changes of the large values to `chain`, and encode a snapshot that refers to it.

    `write_blob` stores a file with the extension `BLOB_EXTENSION` and returns its name.
    """
    remainder, descriptors, buffers = extract_large_values(state)
    chain.write_changes(buffers, lambda blob: write_blob(encode(blob)))
    if descriptors:
        remainder |= {"blobs": chain.get_blob_names(), "large_values": descriptors}
    return EncodedSnapshot(encode(remainder), chain.get_buffers())


def get_blob_names(state: State) -> list[str]:
    """Return the names of the blobs from which `state` was decoded."""
    return list(state.get("blobs", ()))


def decode(data: bytes, name: str, read_file: FileReader | None = None) -> State:
    """Return the state in `data`, migrated to the current format. `name` is for error messages.

    `read_file` is required for a snapshot that has blobs.
    """
    return _decode_snapshot(
        data, name, lambda state: _read_chain(state, name, read_file).get_buffers()
    )


def read_blob_chain(data: bytes, name: str, read_file: FileReader) -> BlobChain:
    """Return the chain of the snapshot in `data`, so that a later snapshot can extend it."""
    state, _ = _parse_file(data, name)
    with _report_as_damage(name):
        return _read_chain(state, name, read_file) if "large_values" in state else BlobChain()


def _decode_snapshot(
    data: bytes, name: str, get_buffers: Callable[[State], Mapping[str, Words]]
) -> State:
    state, format_version = _parse_file(data, name)
    with _report_as_damage(name):
        if "large_values" in state:
            buffers = get_buffers(state)
            insert_large_values(state, state.pop("large_values"), buffers)
    try:
        return migrate_state(state, format_version)
    except (LookupError, TypeError, ValueError) as error:
        raise IncompatibleSnapshotError(
            f"{name} is not a valid file of format {format_version}: {error!r}"
        ) from error


def _read_chain(state: State, name: str, read_file: FileReader | None) -> BlobChain:
    def read_blob(blob_name: str) -> State:
        if not _BLOB_NAME.fullmatch(blob_name):
            raise ValueError(f"{blob_name!r} is not the name of a blob")
        data = None
        with contextlib.suppress(FileNotFoundError, DamagedSnapshotError):
            data = read_file(blob_name) if read_file else None
        if data is None:
            raise DamagedSnapshotError(
                f"{name} needs the blob {blob_name}, which is missing from its directory. Copy a "
                f"snapshot together with its .{BLOB_EXTENSION} files, or use an hourly or daily "
                "copy, which is self-contained"
            )
        return _parse_file(data, f"the blob {blob_name} of {name}")[0]

    return BlobChain.from_blobs(state["blobs"], get_word_counts(state["large_values"]), read_blob)


@contextlib.contextmanager
def _report_as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedSnapshotError(f"{name} is damaged: {error}") from error


def _parse_file(data: bytes, name: str) -> tuple[State, int]:
    """Verify one file, and return its state as stored and its format version."""
    first_line = _FIRST_LINE.match(data)
    if first_line is None:
        raise DamagedSnapshotError(f"{name} is damaged or is not a streamens file")
    format_version = int(first_line[1])
    if format_version > FORMAT_VERSION:
        raise IncompatibleSnapshotError(
            f"{name} has format {format_version}, which is newer than this streamens reads "
            f"(up to {FORMAT_VERSION}); upgrade streamens"
        )
    if hashlib.sha256(memoryview(data)[first_line.end() :]).hexdigest().encode() != first_line[2]:
        raise DamagedSnapshotError(f"{name} is damaged: its checksum does not match")

    body = io.BytesIO(data)
    body.seek(first_line.end())
    header = body.readline()
    arrays = []
    with _report_as_damage(name):
        while body.tell() < len(data):
            arrays.append(np.lib.format.read_array(body, allow_pickle=False))
        state: State = json.loads(
            header, object_hook=lambda item: arrays[item["$array"]] if "$array" in item else item
        )
    return state, format_version


def read(path: str | os.PathLike[str]) -> State:
    """Read a local file, and any blobs from its directory."""

    def read_file(name: str) -> bytes:
        return Path(path).resolve().with_name(name).read_bytes()

    try:
        return decode(Path(path).read_bytes(), str(path), read_file)
    except OSError as error:
        raise SnapshotError(f"cannot read {error.filename or path}: {error.strerror}") from error


def write_durably(path: Path, data: bytes) -> None:
    """Replace the file atomically, so that a crash leaves either the old or the new content."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)
