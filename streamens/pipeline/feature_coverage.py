"""Comparison of a prediction request's records with the features that the model has learned."""

import numpy as np

from streamens.codecs.config import DataConfig
from streamens.data.table import ABSENT, Table
from streamens.errors import BadRecordError, format_nearest_match, quote_value
from streamens.jit.arrays import BoolArray
from streamens.models.base import Model
from streamens.pipeline.decoding.feature_reader import matches_name_or_parent
from streamens.pipeline.output import encode

NO_KNOWN_FEATURE = "no_known_feature"
# These bound the response, since a model can have 10,000 features.
MAX_MISSING_NAMES_PER_ROW = 100
MAX_MISSING_NAMES_PER_BATCH = 100_000
MAX_NAMES_IN_ERROR = 12


class FeatureCoverage:
    """Which of the model's features each row of `table` has a value for.

    Features that `config` excludes are not expected.
    """

    def __init__(self, table: Table, model: Model, config: DataConfig) -> None:
        included, excluded = config.features and set(config.features), set(config.ignore)
        self._expected_names = [
            name
            for name in dict.fromkeys(str(name) for name, _ in model.features)
            if not matches_name_or_parent(name, excluded)
            and (not included or matches_name_or_parent(name, included))
        ]
        self._expected_set = set(self._expected_names)
        self._column_names, self._has_value = _get_value_mask(table)
        self._max_missing_names = min(
            MAX_MISSING_NAMES_PER_ROW, MAX_MISSING_NAMES_PER_BATCH // max(len(table), 1)
        )
        self._suffixes: dict[bytes, bytes] = {}  # by row of `_has_value`

    def find_error(self, row: int) -> BadRecordError | None:
        """Return an error if the model has features, and the row has a value for none of them."""
        names, expected_names = self._get_present_names(row), self._expected_names
        if not expected_names or not self._expected_set.isdisjoint(names):
            return None
        listing = ", ".join(map(quote_value, expected_names[:MAX_NAMES_IN_ERROR]))
        listing += ", ..." * (len(expected_names) > MAX_NAMES_IN_ERROR)
        message = f"the record has a value for none of the model's features ({listing})"
        if names:
            suggestion = format_nearest_match(names[0], expected_names)
            message += f". For its field {quote_value(names[0])}, {suggestion}"
        return BadRecordError(NO_KNOWN_FEATURE, message)

    def append_missing_features(self, row: int, document: bytes) -> bytes:
        """Return the row's encoded JSON object, with the names of any features that it lacks."""
        key = self._has_value[row].tobytes()
        if key not in self._suffixes:
            present_names = set(self._get_present_names(row))
            missing_names = [name for name in self._expected_names if name not in present_names]
            fields = {
                "missing_features": missing_names[: self._max_missing_names],
                "missing_feature_count": len(missing_names),
            }
            self._suffixes[key] = b"," + encode(fields)[1:] if missing_names else b"}"
        return document[:-1] + self._suffixes[key]

    def _get_present_names(self, row: int) -> list[str]:
        return [self._column_names[index] for index in self._has_value[row].nonzero()[0].tolist()]


def _get_value_mask(table: Table) -> tuple[list[str], BoolArray]:
    """Return the column names, and (rows, columns): whether each cell has a value."""
    text_masks = [column.codes != ABSENT for column in table.texts.values()]
    names = [*map(str, table.number_names), *map(str, table.texts)]
    return names, np.column_stack([~np.isnan(table.numbers), *text_masks])
