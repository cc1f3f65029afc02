"""The decision whether text in a feature that has had numbers is an error or a change of type."""

import itertools
from collections.abc import Collection

import numpy as np

from streamens.data.schema import MAX_FEATURES, Schema, create_not_a_number_error
from streamens.data.table import ABSENT, Table
from streamens.data.values import MAX_NAME_LENGTH
from streamens.jit.arrays import BoolArray
from streamens.storage.state import State

# Text is rejected from this balance up, so that a single number establishes nothing.
MIN_NUMERIC_BALANCE = 2
MAX_BALANCE = 100
# At each multiple of this record count, a full dictionary halves its balances and drops zeros.
DECAY_INTERVAL_RECORDS = 10_000


class FeatureTypes:
    """Keeps a balance for each feature name, from `-MAX_BALANCE` to `MAX_BALANCE`.

    A number adds 1 and text subtracts 1, even if it is rejected. So stray text leaves no trace,
    whereas a feature that turns to text is accepted after at most `MAX_BALANCE` records. Accepted
    text makes the balance negative, and numbers then no longer change it.
    """

    def __init__(self) -> None:
        self.balances: dict[str, int] = {}
        self._record_count = 0

    @classmethod
    def from_schema(cls, schema: Schema) -> FeatureTypes:
        types = cls()
        for sign, columns in (1, schema.numeric_columns), (-1, schema.text_columns):
            for name, column in columns.items():
                types.balances[str(name)] = sign * min(
                    schema.count_feature_rows(column), MAX_BALANCE
                )
        return types

    def copy(self) -> FeatureTypes:
        clone = FeatureTypes()
        clone.balances, clone._record_count = dict(self.balances), self._record_count
        return clone

    def validate_table(
        self, table: Table, numeric_names: Collection[str], categorical_names: Collection[str]
    ) -> bool:
        """Add the rows with stray text to `table.row_errors`. Return whether balances decayed.

        `numeric_names` start with the maximum balance, and `categorical_names` accept all text.
        """
        cells = _CellTypes(table, numeric_names)
        conflicts = cells.find_conflicts(self.balances, categorical_names)
        first_decay_row = -self._record_count % DECAY_INTERVAL_RECORDS
        decay_rows = range(first_decay_row, len(table), DECAY_INTERVAL_RECORDS)
        self._record_count += len(table)
        has_decayed = False
        # The rows between these are counted together.
        for start, stop in itertools.pairwise(sorted({0, *conflicts, *decay_rows, len(table)})):
            if start in decay_rows and len(self.balances) >= MAX_FEATURES:
                halved = {name: int(balance / 2) for name, balance in self.balances.items()}
                self.balances = {name: balance for name, balance in halved.items() if balance}
                has_decayed = True
            for name in conflicts.get(start, ()):
                if (balance := self._get_balance(str(name), cells)) >= MIN_NUMERIC_BALANCE:
                    if str(name) in self.balances or len(self.balances) < MAX_FEATURES:
                        self.balances[str(name)] = balance - 1
                    column = table.texts[name]
                    error = create_not_a_number_error(name, column.values[column.codes[start]])
                    table.row_errors.setdefault(start, error)
                    cells.is_present[start] = False
            self._count_rows(cells, start, stop)
        return has_decayed

    def _get_balance(self, name: str, cells: _CellTypes) -> int:
        return self.balances.get(name, MAX_BALANCE if name in cells.numeric_names else 0)

    def _count_rows(self, cells: _CellTypes, start: int, stop: int) -> None:
        """Update the balances with rows of which only the first can have conflicting text."""
        is_present, balances, names = cells.is_present[start:stop], self.balances, cells.names
        counts = is_present.sum(axis=0)
        columns = np.flatnonzero(counts).tolist()
        if len(balances) + len(columns) > MAX_FEATURES:
            # Admit names in the order of their first rows, as smaller batches would.
            first_rows = is_present.argmax(axis=0).tolist()
            columns.sort(key=lambda column: (first_rows[column], names[column]))
        for column in columns:
            name, count = names[column], int(counts[column])
            if name not in balances and (
                len(balances) >= MAX_FEATURES or len(name) > MAX_NAME_LENGTH
            ):
                continue
            balance = self._get_balance(name, cells)
            if column >= cells.number_column_count:
                balances[name] = max(min(balance, 0) - count, -MAX_BALANCE)
            elif balance >= 0:
                balances[name] = min(balance + count, MAX_BALANCE)

    def get_state(self) -> State:
        return {"balances": sorted(self.balances.items()), "record_count": self._record_count}

    def restore_state(self, state: State) -> None:
        self.balances = dict(state["balances"])
        self._record_count = state["record_count"]


class _CellTypes:
    """Which cells of a table's valid rows have values.

    Attributes
    ----------
    names : the numeric columns, and then the text columns
    is_present : (rows, len(names))
    """

    def __init__(self, table: Table, numeric_names: Collection[str]) -> None:
        self.names = [str(name) for name in (*table.number_names, *table.texts)]
        self.numeric_names = numeric_names
        self.number_column_count = len(table.number_names)
        self.is_present: BoolArray = np.empty((len(table), len(self.names)), np.bool_, order="F")
        np.equal(table.numbers, table.numbers, out=self.is_present[:, : self.number_column_count])
        for index, column in enumerate(table.texts.values(), self.number_column_count):
            self.is_present[:, index] = column.codes != ABSENT
        self.is_present[list(table.row_errors)] = False
        self._text_names = list(table.texts)

    def find_conflicts(
        self, balances: dict[str, int], categorical_names: Collection[str]
    ) -> dict[int, list[object]]:
        """Return, by row, the features with text that may have a positive balance by then."""
        number_names = set(self.names[: self.number_column_count])
        may_decay = len(balances) + len(self.names) >= MAX_FEATURES
        conflicts: dict[int, list[object]] = {}
        for index, feature_name in enumerate(self._text_names, self.number_column_count):
            name = self.names[index]
            balance = balances.get(name, 0)
            if name in categorical_names or (balance < 0 and not may_decay):
                continue
            if balance > 0 or name in number_names or name in self.numeric_names:
                for row in np.flatnonzero(self.is_present[:, index]).tolist():
                    conflicts.setdefault(row, []).append(feature_name)
        return conflicts
