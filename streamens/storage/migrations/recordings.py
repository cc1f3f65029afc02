"""Migrations of a recording's header and entries, each of which is one JSON object."""

from streamens.storage.migrations.renaming import rename_keys
from streamens.storage.state import State

FORMAT_VERSION = 2
# The current key, by its format 1 key.
_FORMAT_1_HEADER_KEYS = {"named_by_place": "id_from_location"}
# The format 1 key, by its current key.
_FORMAT_1_ENTRY_KEYS = {"source_location": "place", "error": "fault"}


def migrate_header(header: State, format_version: int) -> State:
    """Convert a header of `format_version`. Its version number stays, to describe the entries."""
    return rename_keys(header, _FORMAT_1_HEADER_KEYS) if format_version == 1 else header


def get_entry_key(current_key: str, format_version: int) -> str:
    """Return the key under which an entry of `format_version` stores `current_key`.

    Entries differ from format 1 only in key names and new optional keys. Decoding them by their
    old keys is twice as fast as converting each one.
    """
    return (
        _FORMAT_1_ENTRY_KEYS.get(current_key, current_key) if format_version == 1 else current_key
    )
