"""The record of which service owns a state path.

A service deletes the snapshots that its own commits do not name, so two services cannot share a
path. The identity is that of the sink's commit storage, which standbys and restarts have in common.
"""

import json

from streamens.connector_api.contracts import Sink
from streamens.errors import ConfigError, DamagedSnapshotError, SnapshotError
from streamens.service.config import ServiceConfig

OWNER_FILE_NAME = "owner.json"


class StateOwnership:
    """Checks and records the owner. Call its methods only after `sink.recover_last_commit`."""

    def __init__(self, config: ServiceConfig, sink: Sink) -> None:
        self._store = config.state.open_store(None)
        self._sink = sink
        self._sink_kind = config.sink["kind"]

    def _get_identity(self) -> dict[str, str]:
        return {"sink": self._sink_kind, **self._sink.get_identity()}

    def _read_owner(self) -> dict[str, str] | None:
        try:
            return dict(json.loads(self._store.read_bytes(OWNER_FILE_NAME)))
        except DamagedSnapshotError:  # The file does not exist.
            return None
        except ValueError, TypeError:
            location = self._store.format_location(OWNER_FILE_NAME)
            raise SnapshotError(f"{location} is damaged; delete it and start again") from None

    def check_owner(self) -> bool:
        """Return whether an owner is recorded. Raise `ConfigError` if it is another service."""
        owner, identity = self._read_owner(), self._get_identity()
        if owner is not None and owner != identity:
            raise ConfigError(
                f"{self._store.format_location()} belongs to another service "
                f"({_format_identity(owner)}), not to this one ({_format_identity(identity)}). "
                "Give each service its own [state] path. Only if this service replaces the other, "
                "stop that one and run `streamens restore CONFIG LATEST_SNAPSHOT`"
            )
        return owner is not None

    def claim_path(self) -> None:
        """Become the owner if there is none. Raise `ConfigError` if it is another service.

        If two services claim a path at once, the last write wins and the other's next call raises.
        """
        if not self.check_owner():
            self.replace_owner()

    def replace_owner(self) -> None:
        self._store.write_file(OWNER_FILE_NAME, json.dumps(self._get_identity()).encode())


def _format_identity(identity: dict[str, str]) -> str:
    return ", ".join(f"{key} {value!r}" for key, value in identity.items())
