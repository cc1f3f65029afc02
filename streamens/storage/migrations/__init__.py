"""Migrations between stored formats. No other package knows an old format.

A migration is a pure function from one format's state to the next format's state.
"""

from collections.abc import Callable

from streamens.storage.migrations import format_1
from streamens.storage.state import State

FORMAT_VERSION = 2
# By the format version that each one reads.
_MIGRATIONS: dict[int, Callable[[State], State]] = {1: format_1.migrate_file}


def migrate_state(state: State, format_version: int) -> State:
    """Convert the state of a file of `format_version` to `FORMAT_VERSION`."""
    for version in range(format_version, FORMAT_VERSION):
        state = _MIGRATIONS[version](state)
    return state
