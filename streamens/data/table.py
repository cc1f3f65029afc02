"""A columnar table of validated values, independent of any model's schema."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from streamens.data.schema import Row
from streamens.data.values import MAX_MAGNITUDE, FeatureName, read_value
from streamens.errors import BadRecordError
from streamens.jit.arrays import Float64Array, Int64Array

ABSENT = -1
_BUILTIN_NUMBER_TYPES = {float, int, bool, type(None)}
_BUILTIN_TEXT_TYPES = {str, type(None)}


class Column(NamedTuple):
    """A dictionary-encoded column.

    codes : int64 (rows,). Indices into `values`, or `ABSENT` for None.
    values : the distinct values.
    """

    codes: Int64Array
    values: list[Any]

    @classmethod
    def from_values(cls, items: Sequence[Hashable]) -> Self:
        values = [value for value in dict.fromkeys(items) if value is not None]
        codes_by_value: dict[Hashable, int] = {value: code for code, value in enumerate(values)}
        codes_by_value[None] = ABSENT
        return cls(
            np.fromiter(map(codes_by_value.__getitem__, items), np.int64, len(items)), values
        )

    def to_list(self) -> list[Any]:
        return list(map([*self.values, None].__getitem__, self.codes.tolist()))

    def map_codes(self, mapped_values: Sequence[float], absent_value: float) -> Any:
        """Return an array of `mapped_values[code]` per row, with `absent_value` for `ABSENT`."""
        return np.array([*mapped_values, absent_value])[self.codes]

    def take(self, rows: Int64Array) -> Column:
        return Column(self.codes[rows], self.values)

    def slice_rows(self, start: int, stop: int) -> Column:
        """Return the rows in [start, stop), with at most as many values as rows."""
        codes = self.codes[start:stop]
        if len(self.values) <= len(codes):
            return Column(codes, self.values)
        used_codes = np.unique(codes[codes != ABSENT])
        return Column(
            np.where(codes == ABSENT, ABSENT, np.searchsorted(used_codes, codes)),
            [self.values[code] for code in used_codes.tolist()],
        )


@dataclass
class Table:
    """Numeric and text columns. A feature with both types of value has a column of each.

    numbers : float64 (rows, len(number_names)). NaN is missing.
    texts : the text columns, by feature name.
    row_errors : by row index, the error for a value that is neither a number nor text.
    """

    number_names: list[FeatureName]
    numbers: Float64Array
    texts: dict[FeatureName, Column] = field(default_factory=dict)
    row_errors: dict[int, BadRecordError] = field(default_factory=dict)

    def __post_init__(self) -> None:
        maximum = np.fmax.reduce(self.numbers, None, initial=0.0)
        if max(maximum, -np.fmin.reduce(self.numbers, None, initial=0.0)) > MAX_MAGNITUDE:
            self.numbers = np.where(np.abs(self.numbers) > MAX_MAGNITUDE, np.nan, self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[FeatureName, Sequence[Any] | Float64Array | Column],
        n_rows: int,
        categorical: Collection[FeatureName] = (),
    ) -> Self:
        """Build a table. Each column is a sequence of cells, a numeric array or a text `Column`."""
        numbers, texts, row_errors = {}, {}, {}
        for name, cells in columns.items():
            if isinstance(cells, Column):
                texts[name] = cells
                continue
            if isinstance(cells, np.ndarray) and name not in categorical:
                numbers[name] = cells.astype(np.float64, copy=False)
                continue
            types = set(map(type, cells))
            if types <= _BUILTIN_TEXT_TYPES:
                texts[name] = Column.from_values(list[Any](cells))
                continue
            if types <= _BUILTIN_NUMBER_TYPES and name not in categorical:
                try:
                    numbers[name] = np.array(cells, np.float64)
                    continue
                except OverflowError:
                    pass
            numbers[name] = np.full(n_rows, np.nan)
            text_values: list[str | None] = [None] * n_rows
            for row, cell in enumerate(cells):
                try:
                    value = read_value(name, cell, name in categorical)
                except BadRecordError as error:
                    row_errors[row] = error
                    continue
                if isinstance(value, float):
                    numbers[name][row] = value
                else:
                    text_values[row] = value
            texts[name] = Column.from_values(text_values)
        matrix = np.array(list(numbers.values())).reshape(len(numbers), n_rows).T
        return cls(
            list(numbers),
            matrix,
            {name: column for name, column in texts.items() if column.values},
            row_errors,
        )

    @classmethod
    def from_dicts(
        cls, rows: Sequence[Mapping[FeatureName, Any]], categorical: Collection[FeatureName] = ()
    ) -> Self:
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
        columns = {name: [row.get(name) for row in rows] for name in names}
        return cls.from_columns(columns, len(rows), categorical)

    def to_dicts(self, rows: Sequence[int] | Int64Array) -> list[Row]:
        """Return the rows at the indices `rows` as dicts, omitting missing values."""
        numbers, names = self.numbers[rows], self.number_names
        is_missing = np.isnan(numbers)
        dicts: list[Row]
        if 2 * np.count_nonzero(is_missing) > numbers.size:
            dicts = [{} for _ in numbers]
            cells = np.argwhere(~is_missing).tolist()
            for (row, column), value in zip(cells, numbers[~is_missing].tolist(), strict=True):
                dicts[row][names[column]] = value
        else:
            dicts = [dict(zip(names, values, strict=True)) for values in numbers.tolist()]
            for row, column in np.argwhere(is_missing).tolist():
                del dicts[row][names[column]]
        for name, texts in self.texts.items():
            for values, code in zip(dicts, texts.codes[rows].tolist(), strict=True):
                if code != ABSENT:
                    values[name] = texts.values[code]
        return dicts

    def count_values(self) -> Int64Array:
        """Return the number of values in each row that are not missing: (rows,)."""
        counts: Int64Array = np.asarray(np.count_nonzero(~np.isnan(self.numbers), axis=1))
        for column in self.texts.values():
            counts += column.codes != ABSENT
        return counts

    def slice_rows(self, start: int, stop: int) -> Table:
        """Return the rows in [start, stop). The numbers are a view."""
        texts = {name: column.slice_rows(start, stop) for name, column in self.texts.items()}
        row_errors = {
            row - start: error for row, error in self.row_errors.items() if start <= row < stop
        }
        return Table(self.number_names, self.numbers[start:stop], texts, row_errors)

    def take(self, rows: Int64Array) -> Table:
        texts = {name: column.take(rows) for name, column in self.texts.items()}
        error_rows = (
            np.flatnonzero(np.isin(rows, list(self.row_errors))).tolist() if self.row_errors else []
        )
        row_errors = {row: self.row_errors[rows[row]] for row in error_rows}
        return Table(self.number_names, self.numbers[rows], texts, row_errors)

    def concatenate_with(self, other: Table) -> Table:
        """Return this table's rows followed by those of `other`, with the columns of both."""
        names = list(dict.fromkeys(self.number_names + other.number_names))
        column_indices = {name: index for index, name in enumerate(names)}
        numbers = np.full((len(self) + len(other), len(names)), np.nan)
        numbers[: len(self), : len(self.number_names)] = self.numbers
        numbers[len(self) :, [column_indices[name] for name in other.number_names]] = other.numbers
        texts = {
            name: Column.from_values(self._get_text_values(name) + other._get_text_values(name))
            for name in self.texts | other.texts
        }
        row_errors = self.row_errors | {
            len(self) + row: error for row, error in other.row_errors.items()
        }
        return Table(names, numbers, texts, row_errors)

    def _get_text_values(self, name: FeatureName) -> list[str | None]:
        return self.texts[name].to_list() if name in self.texts else [None] * len(self)
