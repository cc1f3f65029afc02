"""Detection of the columns that `[data]` names and no record has."""

from collections.abc import Collection

from streamens.codecs.config import DataConfig
from streamens.data.values import MAX_NAME_LENGTH
from streamens.errors import format_nearest_match, quote_value

MAX_CANDIDATE_COLUMNS = 1000


class ColumnTracker:
    """Matches configured names against the columns seen since this process started.

    Messages have no header, so a misspelled name cannot be detected in advance.
    """

    def __init__(self, config: DataConfig) -> None:
        names_by_key = {
            "features": config.features or (),
            "ignore": config.ignore,
            "categorical": config.categorical,
            "time": filter(None, [config.time]),
            "weight": filter(None, [config.weight]),
        }
        self._unmatched = [(key, name) for key, names in names_by_key.items() for name in names]
        self._candidate_columns: set[str] = set()  # for suggestions

    def observe_columns(self, columns: Collection[str], has_header: bool) -> None:
        """Record one batch's columns. A file's header is matched in any letter case."""
        if not self._unmatched:
            return
        normalize = str.casefold if has_header else str
        names = set(map(normalize, columns))
        self._unmatched = [
            (key, name)
            for key, name in self._unmatched
            if not _is_matched(key, normalize(name), names)
        ]
        for column in columns:
            if len(self._candidate_columns) >= MAX_CANDIDATE_COLUMNS:
                break
            self._candidate_columns.add(column[:MAX_NAME_LENGTH])

    def describe_unmatched_names(self) -> list[str]:
        """Return a message for each unmatched name, or none before the first record."""
        if not self._candidate_columns:
            return []
        return [
            f"[data] {key} names {quote_value(name)}, which no record has; "
            + format_nearest_match(name, self._candidate_columns)
            for key, name in self._unmatched
        ]


def _is_matched(key: str, name: str, columns: set[str]) -> bool:
    """In `features` and `ignore`, a name such as `user` also selects `user.age`."""
    prefix = f"{name}."
    return name in columns or (
        key in ("features", "ignore") and any(column.startswith(prefix) for column in columns)
    )
