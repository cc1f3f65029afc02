"""Durable directory operations. A directory entry survives a power loss only after an fsync."""

import os
from pathlib import Path


def sync_directory(path: Path) -> None:
    """Make the files that were created, renamed or deleted in the directory `path` durable."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def create_directory_durably(path: Path) -> None:
    """Create the directory `path` and its missing ancestors, unless it exists."""
    if not path.is_dir():
        if path.parent != path:
            create_directory_durably(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)
