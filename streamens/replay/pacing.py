"""Rate limiting of a replay, to records per second or to a multiple of event time."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streamens.codecs.config import DataConfig
from streamens.codecs.inference import find_name
from streamens.codecs.times import read_message_times, read_time
from streamens.connector_api.contracts import Columns, Messages
from streamens.errors import BadRecordError, ConfigError
from streamens.jit.arrays import Float64Array

# Records that are due within this interval are yielded as one batch.
BATCH_INTERVAL_SECONDS = 0.02


def pace_batches(
    batches: Iterable[Messages | Columns], data: DataConfig, speed: float | None, rate: float | None
) -> Iterator[Messages | Columns]:
    """Yield the records of `batches` when they are due, splitting batches as needed.

    `rate` is in records per second. `speed` is in seconds of event time per second.
    """
    if speed and rate:
        raise ConfigError("--speed and --rate are mutually exclusive")
    if not speed and not rate:
        yield from batches
        return
    start_time, first_event_time, watermark, record_count = math.nan, math.nan, -math.inf, 0
    for raw in batches:
        times = (
            (record_count + np.arange(len(raw))) / rate if rate else _read_event_times(raw, data)
        )
        if not rate:  # One record that is dated ahead must not pause the replay.
            times = np.fmin(times, np.append(times[1:], np.nan))
        times = np.fmax.accumulate(np.append(watermark, times))[1:]
        record_count, watermark = record_count + len(raw), times[-1]
        if math.isnan(first_event_time) and watermark > -math.inf:
            start_time, first_event_time = time.monotonic(), times[times > -math.inf][0]
        delays = (times - first_event_time) / (speed or 1.0)
        due_times = np.nan_to_num(start_time + delays, nan=-math.inf)
        start = 0
        while start < len(raw):
            time.sleep(max(due_times[start] - time.monotonic(), 0.0))
            stop = int(
                np.searchsorted(due_times, time.monotonic() + BATCH_INTERVAL_SECONDS, "right")
            )
            yield _slice_batch(raw, start, stop)
            start = stop


def _read_event_times(raw: Messages | Columns, data: DataConfig) -> Float64Array:
    """Return each record's event time, or NaN if it is missing, invalid or in the future."""
    if data.time is None:
        if isinstance(raw, Columns) or raw.times is None:
            raise ConfigError(
                "--speed needs a recording or a time column (--set data.time=NAME); or use --rate"
            )
        times = np.array(raw.times)
        return np.where(times >= 0, times, np.nan)
    if isinstance(raw, Messages):
        times = read_message_times(raw.payloads, data)
    else:
        times = np.full(len(raw), np.nan)
        for row, cell in enumerate(raw.cells.get(find_name(data.time, raw.cells) or "", ())):
            try:
                times[row] = read_time(cell, data.time_format)
            except BadRecordError:
                continue  # The decoder rejects the record.
    return np.where(times <= time.time(), times, np.nan)


def _slice_batch(raw: Messages | Columns, start: int, stop: int) -> Messages | Columns:
    if isinstance(raw, Messages):
        return raw.select_range(start, stop)
    locations = [raw.source_locations[row] for row in range(start, stop)]

    def slice_columns(columns: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        return {name: cells[start:stop] for name, cells in columns.items()}

    unreadable = {
        row - start: error for row, error in raw.unreadable.items() if start <= row < stop
    }
    sliced = Columns(
        slice_columns(raw.cells),
        locations,
        raw.profile,
        unreadable,
        raw.lines and raw.lines[start:stop],
    )
    if read_raw_text := raw.read_raw_text:
        sliced.read_raw_text = lambda names: slice_columns(read_raw_text(names))
    return sliced
