"""Recording of a source's messages, in the order in which the service would read them."""

import gzip
import threading
import time
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import Any

from streamens.connector_api import recording
from streamens.connector_api.contracts import (
    ONLY_SHARD,
    Assignment,
    Columns,
    Context,
    Messages,
    Source,
    create_connector,
)
from streamens.errors import ConfigError
from streamens.pipeline.config import LabelsConfig
from streamens.pipeline.decoding.feature_reader import FeatureReader
from streamens.pipeline.decoding.input_schema import InputSchema
from streamens.pipeline.output import encode
from streamens.service.config import load_config
from streamens.settings import validate_table

MAX_POLL_RECORDS = 4096
POLL_TIMEOUT_SECONDS = 0.2


def record_source(
    config_path: Path,
    output_path: Path,
    stop_event: threading.Event,
    follow: bool,
    since: str | None,
    limit: int | None,
) -> int:
    """Write a recording, and return its number of messages.

    Parameters
    ----------
    follow
        Continue after the messages that exist at the start, until `stop_event` is set.
    since
        A duration, such as "2h", before the current time at which to start.
    limit
        The maximum number of messages.
    """
    config = load_config(config_path)
    if output_path.exists():
        raise ConfigError(f"{output_path} exists, and a recording is never overwritten")
    context = Context(
        config.data, needs_labels=False, observer=True, label_topics=config.labels.topics
    )
    source: Source = create_connector("source", config.source, config_path, context)
    seconds_ago = since and validate_table(LabelsConfig, {"wait": since}, Path("--since")).wait
    tables = config.model_dump(
        include={"data", "labels", "decision", "model"}, exclude_unset=True, by_alias=True
    )
    header = recording.Header(recording.FORMAT_VERSION, tables, source.has_times)
    schema = InputSchema()
    if isinstance(categorical := config.model.get("categorical"), list):
        schema.categorical_features.update(map(str, categorical))
    feature_reader = FeatureReader(config.data, schema)
    message_count, profile, file = 0, None, None
    try:
        for raw in _poll_batches(source, stop_event, follow, seconds_ago or None):
            if file is None:
                file = _create_file(output_path)
                file.write(encode(header) + b"\n")
            if isinstance(raw, Columns):
                raw.cells = feature_reader.read_categorical_as_text(raw)
            remaining_count = limit and limit - message_count
            entries = list(recording.iter_entries(raw, time.time()))[:remaining_count]
            message_count += len(entries)
            if raw.profile != profile:
                profile = raw.profile
                entries.insert(0, recording.Entry(profile=profile))
            file.write(b"".join(encode(entry) + b"\n" for entry in entries))
            file.flush()
            if message_count == limit:
                break
    finally:
        source.close()
        if file is not None:
            file.close()
    if file is None:
        raise ConfigError("the source has no messages, so nothing was recorded")
    return message_count


def _create_file(path: Path) -> Any:
    """Open `path` for writing, with the compression that its suffix indicates."""
    open_file: Any = {".gz": gzip.open, ".zst": zstd.open}.get(path.suffix, open)
    return open_file(path, "xb")


def _poll_batches(
    source: Source, stop_event: threading.Event, follow: bool, seconds_ago: float | None
) -> Iterator[Messages | Columns]:
    is_assigned = False
    while not (stop_event.is_set() or source.finished):
        items = source.poll(MAX_POLL_RECORDS, POLL_TIMEOUT_SECONDS)
        for item in items:
            if isinstance(item, Assignment):
                position = seconds_ago and source.find_position_at_time(
                    ONLY_SHARD, time.time() - seconds_ago
                )
                source.seek(ONLY_SHARD, position)
                is_assigned = True
            else:
                yield item.records
        if is_assigned and not follow and source.has_caught_up(ONLY_SHARD):
            return
