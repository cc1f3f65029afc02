"""Parsing of event times."""

import contextlib
import datetime
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamens.codecs.config import DataConfig
from streamens.codecs.json_records import parse_messages
from streamens.codecs.text_values import MISSING_VALUES, is_date_text
from streamens.errors import BadRecordError, quote_value
from streamens.jit.arrays import Float64Array

# A timestamp from this magnitude on (the year 5138, in seconds) is in a smaller unit.
MAX_EPOCH_SECONDS = 1e11
# The `time_format` under which every number is a timestamp, even 20240131.
EPOCH_FORMAT = "%s"
# YYYYMMDD, YYYYMMDDhhmm and YYYYMMDDhhmmss, from 1900 to 2099: the number's range, and its format.
_COMPACT_DATES = (
    (19_000_101, 20_991_231, "%Y%m%d"),
    (190_001_010_000, 209_912_312_359, "%Y%m%d%H%M"),
    (19_000_101_000_000, 20_991_231_235_959, "%Y%m%d%H%M%S"),
)
# Abbreviations with several meanings in use, such as CST, IST, BST and AST, are omitted.
_ZONES_BY_OFFSET = {
    "-1000": "HST",
    "-0900": "AKST",
    "-0800": "PST AKDT",
    "-0700": "MST PDT",
    "-0600": "MDT",
    "-0500": "EST CDT",
    "-0400": "EDT",
    "-0300": "BRT",
    "+0000": "Z UT UTC GMT WET",
    "+0100": "CET WEST",
    "+0200": "CEST EET SAST",
    "+0300": "EEST MSK",
    "+0800": "AWST HKT SGT",
    "+0900": "JST KST",
    "+1000": "AEST",
    "+1100": "AEDT",
    "+1200": "NZST",
    "+1300": "NZDT",
}
_OFFSETS_BY_ZONE = {
    zone: offset for offset, zones in _ZONES_BY_OFFSET.items() for zone in zones.split()
}
# Groups: a time of day, and the word after it.
_ZONE = re.compile(r"(?i)(\d:\d\d(?:[.,]\d+)?(?: ?[ap]m\b)?+) ?([a-z]{1,5})\b(?![-+]\d)")
_AMBIGUOUS_DATE = re.compile(r"(?<![\d:./-])\d\d?[-/.]\d\d?[-/.]\d")


def read_time(value: Any, time_format: str | None) -> float:
    """Return seconds since the epoch, or NaN if `value` is missing. The default zone is UTC."""
    try:
        if isinstance(value, str) and value.strip().lower() in MISSING_VALUES:
            value = None
        if value is None:
            return math.nan
        parsed: Any
        if isinstance(value, str | int) and time_format not in (None, "", EPOCH_FORMAT):
            parsed = _parse_formatted_time(str(value).strip(), str(time_format))
        else:
            parsed = _parse_time(value.strip()) if isinstance(value, str) else value
        if not isinstance(parsed, datetime.date):
            parsed = float(parsed)
            if math.isinf(parsed):
                raise ValueError("it is infinite")
            if time_format == EPOCH_FORMAT or (date := _parse_compact_date(parsed)) is None:
                return _convert_to_seconds(parsed)
            parsed = date
        if not isinstance(parsed, datetime.datetime):
            parsed = datetime.datetime.combine(parsed, datetime.time())
        return float(parsed.replace(tzinfo=parsed.tzinfo or datetime.UTC).timestamp())
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRecordError(
            "bad_time", f"cannot read the time {quote_value(value)}: {str(error)[:200]}"
        ) from None


def read_message_times(payloads: Sequence[Any], data: DataConfig) -> Float64Array:
    """Return each message's `data.time`, or NaN. An array has that of its last valid record."""
    parsed, times = parse_messages(payloads), [math.nan] * len(payloads)
    for index, record in zip(parsed.origins, parsed.records, strict=True):
        if (cell := record.get(data.time or "")) is not None:
            try:
                times[index] = read_time(cell, data.time_format)
            except BadRecordError:
                continue  # The decoder rejects the record.
    return np.array(times)


def _convert_to_seconds(timestamp: float) -> float:
    while abs(timestamp) >= MAX_EPOCH_SECONDS:
        timestamp /= 1000
    return timestamp


def _parse_compact_date(number: float) -> datetime.datetime | None:
    for first, last, time_format in _COMPACT_DATES:
        if first <= number <= last and number.is_integer():
            with contextlib.suppress(ValueError):
                return datetime.datetime.strptime(str(int(number)), time_format)
    return None


def _replace_zone_with_offset(text: str) -> str:
    """Replace a zone abbreviation, which the parsers would ignore or read as the local zone."""

    def replace_match(match: re.Match[str]) -> str:
        if (offset := _OFFSETS_BY_ZONE.get(match[2].upper())) is None:
            raise ValueError(
                f"the zone {match[2]!r} is unknown or ambiguous; write an offset, such as +05:30"
            )
        return f"{match[1]} {offset}"

    return _ZONE.sub(replace_match, text)


def _parse_formatted_time(text: str, time_format: str) -> datetime.datetime:
    if "%Z" in time_format:
        text, time_format = _replace_zone_with_offset(text), re.sub(" ?%Z", " %z", time_format)
    return datetime.datetime.strptime(text, time_format)


def _parse_time(text: str) -> float | datetime.datetime:
    for parse in (float, datetime.datetime.fromisoformat):
        try:
            return parse(text)
        except ValueError:
            pass
    if len(text) > 100 or not is_date_text(text):
        raise ValueError("the date format is not recognized; set [data] time_format")
    if _AMBIGUOUS_DATE.search(text):
        raise ValueError(
            'the order of day and month is ambiguous; set [data] time_format = "%d/..."'
        )
    # Only after these checks, because dateutil fills in missing parts from the current date.
    from dateutil import parser

    parsed_time: datetime.datetime = parser.parse(_replace_zone_with_offset(text))
    return parsed_time
