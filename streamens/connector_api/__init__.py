"""The only module of streamens that a connector imports.

A connector subclasses `Source`, `Sink` or `Publisher`, sets `Settings` to a `ConfigSection`, and
is registered in the entry point group `streamens.sources`, `streamens.sinks` or
`streamens.publishers`. The name of the entry point is its `kind` in a config.
"""

from streamens.codecs.config import DataConfig
from streamens.codecs.inference import (
    SAMPLE_ROWS,
    TableProfile,
    count_sample_rows,
    find_label,
    find_numeric_candidates,
    infer_profile,
    validate_classification_target,
    validate_columns,
)
from streamens.codecs.json_records import (
    MAX_FIELDS,
    MAX_MESSAGE_BYTES,
    flatten_record,
    iter_column_groups,
    parse_messages,
)
from streamens.codecs.text_values import (
    MISSING_VALUES,
    IgnoredColumnReason,
    normalize_text,
    parse_number_candidates,
)
from streamens.codecs.times import read_message_times
from streamens.connector_api.contracts import (
    ONLY_SHARD,
    Assignment,
    Columns,
    Commit,
    CommittedOffset,
    ConsumerGroup,
    Context,
    Delivery,
    MessageHeaders,
    Messages,
    OutgoingMessage,
    Outputs,
    Position,
    Publisher,
    Sink,
    Source,
    SourceEvent,
    SourceEventKind,
)
from streamens.connector_api.recording import RecordingDecoder, is_recording
from streamens.errors import (
    BadRecordError,
    ConfigError,
    InputError,
    SnapshotError,
    UnavailableError,
    quote_value,
)
from streamens.parameters import format_suggestion
from streamens.settings import STRING_AS_LIST, ConfigSection, Location, Names, Options, Seconds
from streamens.storage.container import write_durably
from streamens.storage.directories import create_directory_durably, sync_directory

__all__ = [  # noqa: RUF022
    # Base classes and capabilities
    "CommittedOffset",
    "ConsumerGroup",
    "Publisher",
    "Sink",
    "Source",
    # What connectors and the service exchange
    "ONLY_SHARD",
    "Assignment",
    "Columns",
    "Commit",
    "Context",
    "Delivery",
    "MessageHeaders",
    "Messages",
    "OutgoingMessage",
    "Outputs",
    "Position",
    "SourceEvent",
    "SourceEventKind",
    # Settings
    "STRING_AS_LIST",
    "ConfigSection",
    "DataConfig",
    "Location",
    "Names",
    "Options",
    "Seconds",
    # Errors
    "BadRecordError",
    "ConfigError",
    "InputError",
    "SnapshotError",
    "UnavailableError",
    "format_suggestion",
    "quote_value",
    # Parsing and column type inference, for sources of tabular data
    "MAX_FIELDS",
    "MAX_MESSAGE_BYTES",
    "MISSING_VALUES",
    "SAMPLE_ROWS",
    "IgnoredColumnReason",
    "TableProfile",
    "count_sample_rows",
    "find_label",
    "find_numeric_candidates",
    "flatten_record",
    "infer_profile",
    "iter_column_groups",
    "normalize_text",
    "parse_messages",
    "parse_number_candidates",
    "read_message_times",
    "validate_classification_target",
    "validate_columns",
    # Files
    "RecordingDecoder",
    "create_directory_durably",
    "is_recording",
    "sync_directory",
    "write_durably",
]
