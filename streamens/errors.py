"""The errors that users can cause and fix. Each message is one line with cause and location."""

import difflib
from collections.abc import Iterable

MAX_COMPARED_NAME_LENGTH = 100

REJECTION_REASONS = (
    "ambiguous_label",
    "ambiguous_number",
    "bad_encoding",
    "bad_file",
    "bad_id",
    "bad_json",
    "bad_label",
    "bad_name",
    "bad_quote",
    "bad_time",
    "bad_value",
    "bad_weight",
    "empty_record",
    "not_a_number",
    "not_an_object",
    "too_deep",
    "too_long",
    "too_many_classes",
    "too_many_features",
    "wrong_field_count",
)


class StreamensError(Exception):
    """The base class. The command line prints it without a traceback."""


class ConfigError(StreamensError, ValueError):
    """An invalid setting, model name or parameter."""


class InputError(StreamensError, ValueError):
    """A file or frame that cannot be read."""


class BadRecordError(StreamensError, ValueError):
    """An invalid record. `reason` is one of `REJECTION_REASONS`, and is used as a metric label."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message

    def at_row(self, row: int) -> BadRecordError:
        return BadRecordError(self.reason, f"row {row}: {self.message}")


class SnapshotError(StreamensError):
    """A model file or state directory that is missing, damaged or incompatible."""


class DamagedSnapshotError(SnapshotError):
    """A snapshot whose bytes are not those that were written."""


class IncompatibleSnapshotError(SnapshotError):
    """An intact snapshot whose format or layout this release cannot load."""


class UnavailableError(StreamensError):
    """A transient broker or disk failure. The service recovers its last commit and retries."""


def quote_value(value: object, limit: int = 60) -> str:
    """Return `repr(value)`, truncated to `limit` characters, for an error message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def format_nearest_match(name: object, candidates: Iterable[object]) -> str:
    """Return message text that names the most similar of `candidates`, ignoring letter case.

    >>> format_nearest_match("color", ["id", "Colour"])
    "the nearest match is 'Colour'"
    """

    def normalize_name(value: object) -> str:
        return str(value).casefold()[:MAX_COMPARED_NAME_LENGTH]

    by_text = {normalize_name(candidate): candidate for candidate in sorted(candidates, key=str)}
    matches = difflib.get_close_matches(normalize_name(name), by_text, n=1, cutoff=0)
    return f"the nearest match is {quote_value(by_text[matches[0]]) if matches else 'none'}"
