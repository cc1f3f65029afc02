"""The file sink's manifest: each shard's last commit, and the committed size of each output."""

import json
import zlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from streamens.connector_api import SnapshotError, write_durably

MANIFEST_VERSION = 1
CHECKSUM_BYTES = 256


class FileSignature(msgspec.Struct, frozen=True):
    """Identifies the first `size` bytes of a file, by a checksum of the last `CHECKSUM_BYTES`."""

    file_name: str = field(name="name")
    size: int = field(name="size")
    checksum: int = field(name="checksum")


class Manifest(msgspec.Struct, frozen=True):
    """The committed state of a file sink.

    commits : (snapshot names, source position) by shard
    signatures : by output, which is "predictions", "events" or "rejected"
    sink_id : a random name for the owner records of the state path and the outputs, or empty until
        one is assigned
    """

    version: int = field(name="version")
    commits: dict[str, tuple[list[str], Any]] = field(name="shards")
    signatures: dict[str, FileSignature] = field(name="files")
    sink_id: str = field(name="sink_id", default="")


EMPTY_MANIFEST = Manifest(MANIFEST_VERSION, {}, {})


def read_manifest(path: Path) -> Manifest:
    """Return the manifest at `path`, or an empty one if the file does not exist."""
    if not path.exists():
        return EMPTY_MANIFEST
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > MANIFEST_VERSION:
            raise SnapshotError(
                f"{path} is from a newer streamens (version {document['version']}; this release "
                f"reads up to {MANIFEST_VERSION}); upgrade streamens"
            )
        return msgspec.convert(document, Manifest)
    except ValueError, LookupError, TypeError:
        raise SnapshotError(
            f"{path} is damaged. Move it and the sink's files elsewhere, and resume from the "
            "latest snapshot with `streamens restore CONFIG SNAPSHOT`"
        ) from None


def write_manifest(path: Path, manifest: Manifest) -> None:
    # Unlike msgspec, `json` can encode the lone surrogates of a file name that is not UTF-8.
    write_durably(path, json.dumps(msgspec.to_builtins(manifest)).encode())


def compute_file_signature(path: Path, size: int) -> FileSignature:
    suffix = b""
    if size:
        with path.open("rb") as file:
            file.seek(max(size - CHECKSUM_BYTES, 0))
            suffix = file.read(min(size, CHECKSUM_BYTES))
    return FileSignature(path.name, size, zlib.crc32(suffix))
