"""Selection of the feature columns, and parsing of their cells into a table."""

import contextlib
import datetime
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from streamens.codecs.config import DataConfig
from streamens.codecs.inference import TableProfile, find_name
from streamens.codecs.text_values import IgnoredColumnReason, read_text
from streamens.connector_api.contracts import Columns
from streamens.data.table import Table
from streamens.data.values import FeatureName
from streamens.errors import BadRecordError, quote_value
from streamens.jit.arrays import Float64Array
from streamens.pipeline.decoding.fields import Cells, RowErrors
from streamens.pipeline.decoding.input_schema import InputSchema


class FeatureReader:
    """Reads features by `config`, and adds categorical and ignored columns to `schema`."""

    def __init__(self, config: DataConfig, schema: InputSchema) -> None:
        self._config = config
        self._schema = schema
        schema.categorical_features.update(config.categorical)

    def read_categorical_as_text(self, raw: Columns) -> Mapping[str, Cells]:
        """Return the columns of `raw`, with the original text of the categorical ones.

        A file reader has no access to the schema, and may have parsed the category "007" as 7.
        """
        if raw.read_raw_text is None or not self._schema.categorical_features:
            return raw.cells
        folded_names = {name.casefold() for name in self._schema.categorical_features}
        names = [
            name
            for name, cells in raw.cells.items()
            if isinstance(cells, np.ndarray) and name.casefold() in folded_names
        ]
        return {**raw.cells, **raw.read_raw_text(names)} if names else raw.cells

    def read_table(
        self,
        columns: Mapping[str, Cells],
        row_count: int,
        profile: TableProfile | None,
        row_errors: RowErrors,
    ) -> Table:
        """Return the features among `columns`. The table extends and references `row_errors`."""
        decimal = self._config.decimal or (profile.decimal if profile else None)
        feature_names = self._select_features(columns, profile)
        features = {
            name: self._parse_cells(name, columns[column], decimal, row_errors)
            for column, name in feature_names.items()
        }
        table = Table.from_columns(features, row_count, self._schema.categorical_features)
        row_errors.update(table.row_errors | row_errors)
        table.row_errors = row_errors
        numeric_columns = feature_names.keys() & (profile.numeric if profile else ())
        self._schema.validate_types(table, {str(feature_names[c]) for c in numeric_columns})
        return table

    def _select_features(
        self, column_names: Iterable[str], profile: TableProfile | None
    ) -> dict[str, FeatureName]:
        """Return the feature name of each column that is a feature."""
        config, schema = self._config, self._schema

        def match_header(names: Sequence[str]) -> set[str]:
            return {(profile and find_name(name, profile.names)) or name for name in names}

        included = None if config.features is None else match_header(config.features)
        excluded, categorical = match_header(config.ignore), match_header(config.categorical)
        configured = categorical | (included or set())
        # A feature that is missing from a file's header may be there in another letter case.
        missing = schema.feature_names.keys() - profile.names if profile else ()
        missing_by_folded_name = {
            text.casefold(): name for text, name in schema.feature_names.items() if text in missing
        }

        selected = {}
        for column in column_names:
            is_included = included is None or matches_name_or_parent(column, included)
            if not is_included or matches_name_or_parent(column, excluded):
                schema.add_ignored_column(column, "by the config")
            elif profile and column in profile.ignored and column not in configured:
                schema.add_ignored_column(column, profile.ignored[column])
            else:
                fallback_name = missing_by_folded_name.get(column.casefold(), column)
                selected[column] = schema.feature_names.get(column, fallback_name)
                if column in categorical or (profile and column in profile.categorical):
                    schema.categorical_features.add(str(selected[column]))
        return selected

    def _parse_cells(
        self,
        name: FeatureName,
        cells: Cells,
        decimal: str | None,
        row_errors: RowErrors,
    ) -> Cells | Float64Array:
        """Return numbers, categories and None, or an array if all cells are numbers."""
        if isinstance(cells, np.ndarray):
            return cells
        cell_types = set(map(type, cells))
        is_categorical = str(name) in self._schema.categorical_features
        # `float` accepts "1_000", which is a category here.
        is_plain_text = cell_types == {str} and decimal != "," and "_" not in "".join(cells)
        if not is_categorical and (is_plain_text or cell_types - {int, NoneType} == {float}):
            with contextlib.suppress(ValueError, OverflowError):
                return np.fromiter(cells, np.float64, len(cells))
        parsed_types = str | datetime.date | datetime.time
        if not any(issubclass(cell_type, parsed_types) for cell_type in cell_types):
            return cells

        values_by_cell: dict[Any, Any] = {}
        for cell in set(cells):
            try:
                value = read_text(cell, decimal, is_categorical) if isinstance(cell, str) else cell
            except BadRecordError as error:
                value = BadRecordError(error.reason, f"feature {quote_value(name)}: {error}")
            if isinstance(value, datetime.date | datetime.time):
                value = IgnoredColumnReason.DATE
            if isinstance(value, IgnoredColumnReason):
                self._schema.add_ignored_column(str(name), value.value)
                value = None
            values_by_cell[cell] = value
        values = list(map(values_by_cell.__getitem__, cells))
        if BadRecordError in map(type, values_by_cell.values()):
            for row, value in enumerate(values):
                if isinstance(value, BadRecordError):
                    row_errors.setdefault(row, value)
                    values[row] = None
        return values


def matches_name_or_parent(column: str, names: set[str]) -> bool:
    """Return whether `column` is in `names`, or is a flattened child of one, as `user.age` is."""
    return column in names or ("." in column and any(column.startswith(f"{n}.") for n in names))
