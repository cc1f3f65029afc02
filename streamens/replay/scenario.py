"""Scenarios: a TOML file that names a stream, the models to run and bounds on their metrics."""

import itertools
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from streamens.codecs.inference import TableProfile
from streamens.codecs.json_records import iter_column_groups
from streamens.connector_api import recording
from streamens.connector_api.contracts import (
    ONLY_SHARD,
    Assignment,
    Columns,
    Context,
    Delivery,
    Messages,
    Position,
    Source,
    create_connector,
)
from streamens.errors import ConfigError, InputError
from streamens.pipeline.config import LearningConfig
from streamens.replay.expectations import Expectation
from streamens.replay.generators import Phase, Record, generate_phases, read_river_dataset
from streamens.settings import ConfigSection, Location, read_toml, validate_table

FORMAT_VERSION = 1
MAX_RECORDING_HEADER_BYTES = 1 << 20
POLL_TIMEOUT_SECONDS = 0.2
# What error messages name as the source of settings that come from no file.
COMMAND_LINE = Path("command line")


class InputConfig(ConfigSection):
    """A scenario's `[input]` table. `seed` applies to `phases`."""

    path: Location | None = None
    dataset: str | None = None
    phases: list[Phase] = Field(default_factory=list)
    seed: Annotated[int, Field(ge=0)] = 1

    @pydantic.model_validator(mode="after")
    def _validate_single_input(self) -> Self:
        if sum(map(bool, (self.path, self.dataset, self.phases))) != 1:
            raise ValueError("set exactly one of `path`, `dataset` and `phases`")
        return self


class Scenario(LearningConfig):
    """A scenario file. `drifts` has the rows of the true concept drifts, if they are known."""

    format: Annotated[int, Field(le=FORMAT_VERSION)] = FORMAT_VERSION
    description: str = ""
    input: InputConfig
    delay: Annotated[int, Field(ge=0)] = 0
    models: list[str | dict[str, Any]] = Field(default_factory=list)
    drifts: list[int] | None = None
    detect_within: Annotated[int, Field(ge=1)] = 1000
    expect: list[Expectation] = Field(default_factory=list)


def find_bundled_scenarios() -> dict[str, Path]:
    """Return the path of each scenario that ships with streamens, by name."""
    # The directory is inside the package in a wheel, and next to the package in a checkout.
    package = Path(str(resources.files("streamens")))
    directory = package / "scenarios"
    if not directory.is_dir():
        directory = package.parent / "scenarios"
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def load_scenario_table(name: str) -> tuple[dict[str, Any], Path]:
    """Return the scenario table for `name`, and the path that errors in it should name.

    `name` is a scenario file, a bundled scenario's name, a data path or glob, or "-".
    """
    path = Path(name)
    if not path.exists() and name in find_bundled_scenarios():
        path = find_bundled_scenarios()[name]
    if path.suffix.lower() == ".toml":
        table = read_toml(path)
        if "source" in table:
            raise ConfigError(f"{path} is a service config; pass it to --config or to `run`")
        data_path = validate_table(Scenario, table, path).input.path
    elif name != "-" and not path.exists() and not any(wildcard in name for wildcard in "*?["):
        scenarios = ", ".join(find_bundled_scenarios())
        raise InputError(f"cannot read {name}: no such file, nor one of the scenarios {scenarios}")
    else:
        table, path, data_path = {"input": {"path": name}}, COMMAND_LINE, name
    return _read_recorded_config(data_path) | table, path


def _read_recorded_config(path: str | None) -> dict[str, Any]:
    """Return the service config in the header of the recording at `path`, or {} if it is none."""
    if path is None or not Path(path).is_file():
        return {}
    is_compressed = path.endswith((".gz", ".zst"))
    try:
        if is_compressed:
            import pyarrow
        with pyarrow.input_stream(path) if is_compressed else Path(path).open("rb") as file:
            prefix = file.read(MAX_RECORDING_HEADER_BYTES)
    except OSError:
        return {}  # The source reports the error when it opens the file.
    if not prefix.startswith(recording.FILE_PREFIX):
        return {}
    return recording.read_header(prefix.partition(b"\n")[0], path).config


class GeneratedSource(Source):
    """A source over an iterator of records. It cannot seek, which a replay never needs."""

    def __init__(
        self, records: Iterator[Record], record_count: int | None, context: Context
    ) -> None:
        super().__init__(None, context)
        self._records = records
        self._record_count = record_count
        self._read_count: int | None = None
        self._finished = False

    def poll(self, max_records: int, timeout: float) -> Sequence[Assignment | Delivery]:
        if self._read_count is None:
            self._read_count = 0
            return [Assignment([ONLY_SHARD])]
        records = list(itertools.islice(self._records, max_records))
        self._finished = not records
        first_row = self._read_count + 1
        self._read_count += len(records)
        return [
            Delivery(ONLY_SHARD, Columns(cells, locations, TableProfile(list(cells), "label")))
            for rows, cells in (iter_column_groups(records) if records else ())
            for locations in [[f"row {first_row + row}" for row in rows]]
        ]

    def seek(self, shard: str, position: Position | None, until: Position | None = None) -> None:
        pass

    def get_position(self, shard: str) -> Position:
        return self._read_count

    def get_progress(self) -> float | None:
        return (self._read_count or 0) / self._record_count if self._record_count else None

    @property
    def finished(self) -> bool:
        return self._finished


def open_input(scenario: Scenario, needs_labels: bool = True) -> Source:
    """Return a source for the scenario's data set, generator phases or path."""
    context, input_config = Context(scenario.data, needs_labels=needs_labels), scenario.input
    if input_config.dataset:
        return GeneratedSource(read_river_dataset(input_config.dataset), None, context)
    if input_config.phases:
        row_count = sum(phase.rows for phase in input_config.phases)
        return GeneratedSource(
            generate_phases(input_config.phases, input_config.seed), row_count, context
        )
    table = {"kind": "file", "path": input_config.path}
    source: Source = create_connector("source", table, COMMAND_LINE, context)
    return source


def read_to_end(source: Source, max_records: int = 8192) -> Iterator[Messages | Columns]:
    """Yield every batch of a finite source from its start, and then close it."""
    try:
        while not source.finished:
            for item in source.poll(max_records, POLL_TIMEOUT_SECONDS):
                if isinstance(item, Assignment):
                    for shard in item.shards:
                        source.seek(shard, None)
                else:
                    yield item.records
    finally:
        source.close()
