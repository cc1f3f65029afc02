"""The service's config file."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from streamens.pipeline.config import LearningConfig
from streamens.settings import ConfigSection, Location, Options, Seconds, read_toml, validate_table
from streamens.storage.snapshot_store import SnapshotStore


class StateConfig(ConfigSection):
    path: Location
    options: Options = Field(default_factory=dict)
    shard_by: Literal["none", "partition"] = "none"
    warm_start: Location | None = None
    commit_every: Seconds = 1.0
    give_up_after: Seconds = 300.0
    keep_snapshots: Annotated[int, Field(ge=2, le=20)] = 3
    keep_hourly: Annotated[int, Field(ge=0)] = 24
    keep_daily: Annotated[int, Field(ge=0)] = 14

    def open_store(self, shard: str | None) -> SnapshotStore:
        return SnapshotStore(self.path, shard, self.options)


class HttpConfig(ConfigSection):
    listen: Annotated[str, Field(pattern=r"^(.*:)?\d{1,5}$", coerce_numbers_to_str=True)] = (
        "127.0.0.1:9464"
    )
    max_body_bytes: Annotated[int, Field(ge=1)] = 1 << 20


class ServiceConfig(LearningConfig):
    # Each connector validates its own table.
    source: dict[str, Any] = Field(repr=False)
    sink: dict[str, Any] = Field(repr=False)
    state: StateConfig
    http: HttpConfig | None = None


def load_config(path: Path) -> ServiceConfig:
    return validate_table(ServiceConfig, read_toml(path), path)
