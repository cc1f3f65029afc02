"""The connector base classes, and the types that connectors exchange with the service."""

import abc
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import msgspec

from streamens.codecs.config import DataConfig
from streamens.codecs.inference import TableProfile
from streamens.errors import BadRecordError, ConfigError, quote_value
from streamens.parameters import format_suggestion
from streamens.settings import ConfigSection, validate_table

# A JSON value that is stored in checkpoints. Only the source that produced it interprets it.
type Position = Any
# The (name, value) pairs of one message, in order. A name may occur more than once.
type MessageHeaders = Sequence[tuple[str, bytes | None]]
# The name of the shard when `shard_by` is "none".
ONLY_SHARD = "all"


@dataclass
class Messages:
    """A batch of messages, as parallel sequences with one item per message.

    `source_locations`, `keys` and `headers` may be lazy views, which cost nothing until indexed.

    payloads : the values, each a JSON object or array of objects; None for a message without a
        value, or the error for one that the source could not read
    source_locations : human-readable locations, such as `rows.jsonl:17` or `topic/0/42`
    times : the transport's timestamps in seconds since the epoch, if it has timestamps; negative
        for a message without one
    id_from_location : whether a record without an id gets its source location as its id, instead
        of its sequence number
    profile : the inferred column types, if the source could sample its input
    keys : the message keys, if the transport has keys; None for a message without one
    headers : the message headers, if the transport has headers
    """

    payloads: Sequence[bytes | BadRecordError | None]
    source_locations: Sequence[str]
    times: Sequence[float] | None = None
    id_from_location: bool = False
    profile: TableProfile | None = None
    keys: Sequence[bytes | None] | None = None
    headers: Sequence[MessageHeaders] | None = None

    def __len__(self) -> int:
        return len(self.payloads)

    def select_range(self, start: int, stop: int) -> Messages:
        """Return the messages from index `start` up to `stop`, with all their metadata."""
        return replace(
            self,
            payloads=self.payloads[start:stop],
            source_locations=self.source_locations[start:stop],
            times=self.times and self.times[start:stop],
            keys=self.keys and self.keys[start:stop],
            headers=self.headers and self.headers[start:stop],
        )


@dataclass
class Columns:
    """A batch of rows that are already split into cells, either raw text or typed values.

    unreadable : the errors of rows that could not be split, by row index; their cells are padding
    lines : the first raw line of each row, for the rejected output
    read_raw_text : returns the original text of the named columns, because parsing a column into
        a numeric array turns "007" into 7
    """

    cells: Mapping[str, Sequence[Any]]
    source_locations: Sequence[str]
    profile: TableProfile
    unreadable: Mapping[int, BadRecordError] = field(default_factory=dict)
    lines: Sequence[bytes] | None = None
    read_raw_text: Callable[[list[str]], Mapping[str, Sequence[str]]] | None = None

    def __len__(self) -> int:
        return len(self.source_locations)

    def encode_row(self, row: int) -> bytes | BadRecordError:
        """Return the row as a JSON object that decodes to the same record, or the row's error."""
        if row in self.unreadable:
            return self.unreadable[row]
        record = {name: cells[row] for name, cells in self.cells.items()}
        return msgspec.json.encode(record, enc_hook=lambda cell: cell.item())


class Delivery(NamedTuple):
    """A batch of records for one shard.

    repeated : whether the records precede the `until` position of `Source.seek`. Their outputs
        are already committed, so the service learns from them and discards the new outputs.
    """

    shard: str
    records: Messages | Columns
    repeated: bool = False


class Assignment(NamedTuple):
    """The complete set of shards that this worker now owns. Each restarts from its last commit.

    final : False for a revocation during a rebalance, which another assignment will follow
    """

    shards: list[str]
    final: bool = True


class SourceEventKind(enum.StrEnum):
    """The documented event names, which are also values of a metric label."""

    TOPIC_RECREATED = "topic_recreated"
    PARTITIONS_ADDED = "partitions_added"
    PARTITION_COUNTS_DIFFER = "partition_counts_differ"
    KEYS_MISROUTED = "keys_misrouted"


class SourceEvent(NamedTuple):
    """A problem with a shard's input. `details` are JSON fields, without any record's values."""

    kind: SourceEventKind
    details: dict[str, Any]


class Outputs(NamedTuple):
    """Encoded JSON documents to write. `keys` holds the id of each prediction."""

    predictions: list[bytes]
    keys: list[Any]
    events: list[bytes]
    rejected: list[bytes]

    @classmethod
    def create_empty(cls) -> Outputs:
        return cls([], [], [], [])


class OutgoingMessage(NamedTuple):
    """A message to publish. With `is_label` it is a label, which has the same `key` as its row."""

    key: bytes | None
    value: bytes | None
    is_label: bool = False


class Commit(NamedTuple):
    """What a sink stores atomically with a shard's outputs.

    snapshots : the names of the new snapshot and its predecessors, newest first. Within a shard,
        the name of a later snapshot compares greater.
    """

    snapshots: list[str]
    position: Position


@dataclass(frozen=True)
class Context:
    """The settings outside a connector's own table that it may depend on.

    state_directory : None if the state is in remote storage
    needs_labels : whether input without a label column is an error; False after a warm start
    observer : whether to read without side effects, joining no group and committing nothing
    label_topics : `[labels] topics`, which a source with topics reads in addition to its own
    """

    data: DataConfig
    shard_by: str = "none"
    state_directory: Path | None = None
    needs_labels: bool = True
    observer: bool = False
    label_topics: Sequence[str] = ()


class CommittedOffset(NamedTuple):
    offset: int
    metadata: str | None


class ConsumerGroup(Protocol):
    """The capability of a source whose offsets a sink can commit in its own transaction.

    The positions of such a source map `"TOPIC/PARTITION"` to the next offset to read. Keys
    that start with "$" are not partitions.
    """

    group_id: str
    topics: list[str]
    bootstrap_servers: list[str]
    client_options: dict[str, Any]

    def get_group_metadata(self) -> Any:
        """Return this member's identity, with which the broker fences a stale worker's commit."""

    def fetch_committed_offsets(self, shard: str) -> dict[str, CommittedOffset]:
        """Return the group's offset for each partition of `shard` that has one."""


class Source(abc.ABC):
    """Delivers records in order, and can seek to any position that it has reported.

    Methods raise `UnavailableError` for a transient failure. The service then calls `close`, and
    later `poll`, which must reconnect and start with an `Assignment`.
    """

    Settings: ClassVar[type[ConfigSection]]
    # Whether its `Messages` have `times`.
    has_times: ClassVar[bool] = False

    def __init__(self, settings: Any, context: Context) -> None:
        self.settings = settings
        self.context = context

    @abc.abstractmethod
    def poll(self, max_records: int, timeout: float) -> Sequence[Assignment | Delivery]:
        """Return the next assignments and deliveries, waiting up to `timeout` seconds.

        An assigned shard must get no delivery until `seek` has been called for it.
        """

    @abc.abstractmethod
    def seek(self, shard: str, position: Position | None, until: Position | None = None) -> None:
        """Resume from `position`, or from the start if it is None.

        With `until`, no delivery may span that position, and `is_repeating` is true before it.
        """

    @abc.abstractmethod
    def get_position(self, shard: str) -> Position:
        """Return the position just after the last delivered record."""

    def is_repeating(self, shard: str) -> bool:
        """Return whether the shard is still before the `until` position of the last `seek`."""
        return False

    def prepare_commit(self) -> None:  # noqa: B027
        """Raise `UnavailableError` if the records delivered since `seek` must not be committed."""

    def pop_events(self, shard: str) -> list[SourceEvent]:
        """Return the events of `shard` since the last call."""
        return []

    def acknowledge_commit(self, position: Position) -> None:  # noqa: B027
        """Report a position that the sink has stored itself to external tools, if there are any."""

    def find_position_at_time(self, shard: str, seconds: float) -> Position:
        """Return the position of the first record whose timestamp is at least `seconds`."""
        raise ConfigError("this source has no timestamps to start from")

    def has_caught_up(self, shard: str) -> bool:
        """Return whether all records that existed at the last `seek` have been delivered."""
        return self.finished

    def get_lag(self, shard: str) -> int | None:
        """Return the number of unread messages, or None if it is unknown."""
        return None

    def get_progress(self) -> float | None:
        """Return the fraction of a finite input that has been read, or None if it is unknown."""
        return None

    def reads_path(self, path: Path) -> bool:
        """Return whether a local file at `path` would be input, so that no sink may write it."""
        return False

    def get_consumer_group(self) -> ConsumerGroup | None:
        """Return the consumer group that stores this source's offsets, if it has one."""
        return None

    @property
    def finished(self) -> bool:
        """Whether a finite input has been read to its end."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release all shards and connections."""


class Sink(abc.ABC):
    """Writes outputs, and commits them atomically with a snapshot name and a source position.

    After an `UnavailableError` the service calls `close`, and then `recover_last_commit` again.
    """

    Settings: ClassVar[type[ConfigSection]]

    def __init__(self, settings: Any, context: Context, source: Source) -> None:
        self.settings = settings
        self.context = context
        self.source = source

    @abc.abstractmethod
    def recover_last_commit(self, shard: str) -> Commit:
        """Take ownership of `shard`, roll back its uncommitted output, and return its last commit.

        If nothing is committed, `snapshots` is empty and `position` is None.
        """

    @abc.abstractmethod
    def commit(self, commits: Mapping[str, tuple[Commit, Outputs]]) -> None:
        """Make each shard's outputs and commit visible atomically."""

    def get_identity(self) -> dict[str, str]:
        """Return what identifies the storage of this sink's commits, after `recover_last_commit`.

        It is recorded as the owner of the state path, so all workers of a service must agree on it.
        """
        return {}

    def close(self) -> None:  # noqa: B027
        """Release all shards and connections."""


class Publisher(abc.ABC):
    """Sends input messages to a transport, for `streamens publish`."""

    Settings: ClassVar[type[ConfigSection]]

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abc.abstractmethod
    def send(self, messages: Iterable[OutgoingMessage]) -> int:
        """Send `messages` in order, and return their count once all are acknowledged."""


def create_connector(
    role: Literal["source", "sink", "publisher"],
    table: dict[str, Any],
    config_path: Path,
    *arguments: Any,
) -> Any:
    """Construct the connector that `table["kind"]` names, from its settings and `arguments`."""
    settings = dict(table)
    kind = settings.pop("kind", None)
    registry = {entry.name: entry for entry in metadata.entry_points(group=f"streamens.{role}s")}
    if not isinstance(kind, str) or kind not in registry:
        problem = "is missing" if kind is None else f"cannot be {quote_value(kind)}"
        raise ConfigError(
            f"{config_path}: '{role}.kind' {problem}; {format_suggestion(kind, sorted(registry))}"
        )
    connector_class = registry[kind].load()
    validated_settings = validate_table(connector_class.Settings, settings, config_path, role)
    return connector_class(validated_settings, *arguments)
