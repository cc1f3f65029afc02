"""The dictionaries of features, categories and classes, and the encoding of one row."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from streamens.data.categories import CategoryDictionary
from streamens.data.classes import MAX_CLASSES as MAX_CLASSES
from streamens.data.classes import ClassDictionary
from streamens.data.usage import Usage, view_as_numpy
from streamens.data.values import FeatureName, Label, read_label, read_name, read_value
from streamens.errors import BadRecordError, quote_value
from streamens.jit.arrays import BoolArray, Float64Array, Int64Array
from streamens.storage.state import State

MAX_FEATURES = 10_000
# Each type of feature can reach this fraction of `MAX_FEATURES`, even if the other filled it.
RESERVED_FEATURE_FRACTION = 0.1
# A feature that was learned as a number in this many rows, and never as text, rejects text.
ESTABLISHED_ROW_COUNT = 10

# Validated values by feature name. Missing values are omitted.
type Row = dict[FeatureName, float | str]


class SchemaSizes(NamedTuple):
    n_features: int
    n_classes: int
    n_categories: int


class Additions(NamedTuple):
    """What learning a row adds to a schema."""

    feature_names: list[FeatureName]
    category_features: list[FeatureName]  # the features whose category in the row is new
    label: Label | None

    def is_empty(self) -> bool:
        return not self.feature_names and not self.category_features and self.label is None


class Schema:
    """The features, categories and classes of the learned rows.

    A full dictionary reuses the indices of its stalest entries, so sizes never decrease. A
    feature's index is reused only for the same type, because models store encoded rows. The
    numeric and text values of one name are separate features.
    """

    def __init__(self, declared_categorical: Iterable[FeatureName] = ()) -> None:
        self.declared_categorical = frozenset(declared_categorical)
        self.row_count = 0  # learned rows
        self.names: list[FeatureName] = []
        self.numeric_columns: dict[FeatureName, int] = {}
        self.text_columns: dict[FeatureName, int] = {}
        self.feature_version = 0  # changes whenever `names` does
        self.category_dictionary = CategoryDictionary()
        self.codes = self.category_dictionary.codes
        self.categories = self.category_dictionary.names
        self.class_dictionary = ClassDictionary()
        self.classes = self.class_dictionary.labels
        self.class_indices = self.class_dictionary.indices
        # The rows after `_recorded_row_count` had every feature, and are not yet in the usage.
        self._feature_usage = Usage()
        self._recorded_row_count = 0

    @property
    def sizes(self) -> SchemaSizes:
        return SchemaSizes(len(self.names), len(self.classes), len(self.categories))

    def get_categorical_mask(self) -> BoolArray:
        """Return bool (features,): True for each categorical feature."""
        mask = np.zeros(len(self.names), np.bool_)
        mask[list(self.codes)] = True
        return mask

    def count_feature_rows(self, column: int) -> int:
        """Return the number of learned rows that had a value in `column`."""
        return self._feature_usage.counts[column] + self.row_count - self._recorded_row_count

    # Validation

    def validate_row(self, x: Mapping[FeatureName, Any]) -> Row:
        """Return the validated values of `x`, or raise `BadRecordError`."""
        if not isinstance(x, Mapping):
            raise BadRecordError("bad_value", f"features must be a dict, not {quote_value(x)}")
        row = {}
        for name, raw_value in x.items():
            value = read_value(name, raw_value, name in self.declared_categorical)
            if value is not None:
                row[name] = value
        self.validate_text_features(row)
        return row

    def validate_text_features(self, row: Row) -> None:
        """Raise `BadRecordError` if `row` has text in an established numeric feature."""
        for name, value in row.items():
            if (
                type(value) is str
                and name not in self.text_columns
                and name in self.numeric_columns
                and name not in self.declared_categorical
                and self.count_feature_rows(self.numeric_columns[name]) >= ESTABLISHED_ROW_COUNT
            ):
                raise create_not_a_number_error(name, value)

    def find_additions(self, row: Row, label: object) -> Additions:
        """Return what learning the row would add, or raise `BadRecordError` if it is invalid."""
        label = read_label(label)
        if len(row) > MAX_FEATURES:
            message = f"the row has {len(row)} features, past the limit of {MAX_FEATURES}"
            raise BadRecordError("too_many_features", message)
        names, category_features = [], []
        for name, value in row.items():
            if type(value) is not str:
                if name not in self.numeric_columns:
                    names.append(read_name(name))
            elif (column := self.text_columns.get(name)) is None:
                names.append(read_name(name))
                category_features.append(name)
            elif self.category_dictionary.find_code(column, value) is None:
                category_features.append(name)
        return Additions(names, category_features, None if label in self.class_indices else label)

    # Extension

    def has_capacity(self, additions: Additions) -> bool:
        """Return whether `additions` certainly fit without an eviction."""
        names, category_features, label = additions
        if names and len(self.names) + len(names) > MAX_FEATURES:
            return False
        if label is not None and self.class_dictionary.count_free_indices() <= 0:
            return False
        return self.category_dictionary.has_capacity(
            len(category_features), map(self.text_columns.get, category_features)
        )

    def apply_additions(self, row: Row, additions: Additions) -> list[int]:
        """Add entries, evicting any but those of `row`. Return the codes of the new categories."""
        if not self.has_capacity(additions):
            self._mark_as_used(row, self.row_count + 1)
        return self.add_entries(row, additions)

    def add_entries(self, row: Row, additions: Additions) -> list[int]:
        """Like `apply_additions`, for a caller that has checked `has_capacity`."""
        row_number, categories = self.row_count + 1, self.category_dictionary
        if additions.feature_names:
            self._add_features(row, additions.feature_names, row_number)
        if additions.label is not None:
            self.class_dictionary.add_class(additions.label, row_number)
        texts = [(self.text_columns[name], str(row[name])) for name in additions.category_features]
        return [categories.add_category(column, text, row_number) for column, text in sorted(texts)]

    def extend_from_row(self, row: Row, label: Any) -> int:
        """Add the row's new entries, and return its class index. `record_row` must follow.

        If it raises `BadRecordError`, the schema is unchanged.
        """
        additions = self.find_additions(row, label)
        if not additions.is_empty():
            self.apply_additions(row, additions)
        return self.class_indices[label]

    def _add_features(self, row: Row, names: list[FeatureName], row_number: int) -> None:
        self._flush_feature_usage()
        self.feature_version += 1
        overflow: dict[bool, list[FeatureName]] = {False: [], True: []}
        for name in sorted(names, key=_get_sort_key):
            is_categorical = type(row[name]) is str
            type_count = len(self._get_columns(is_categorical))
            if (
                len(self.names) < MAX_FEATURES
                or type_count < MAX_FEATURES * RESERVED_FEATURE_FRACTION
            ):
                self._assign_column(len(self.names), name, is_categorical, row_number)
            else:
                overflow[is_categorical].append(name)
        for is_categorical, overflow_names in overflow.items():
            if overflow_names:
                columns = self._evict_features(is_categorical, len(overflow_names), row_number)
                for name in overflow_names:
                    # The row may have more features of a type than the schema has indices for.
                    column = columns.pop() if columns else len(self.names)
                    self._assign_column(column, name, is_categorical, row_number)

    def _evict_features(self, is_categorical: bool, count: int, row_number: int) -> list[int]:
        """Evict up to `count` features of one type, and return their columns."""
        is_unused = view_as_numpy(self._feature_usage.last_rows) < row_number
        candidates = np.flatnonzero(is_unused & (self.get_categorical_mask() == is_categorical))
        columns = self._feature_usage.select_stalest(candidates, count)
        for column in columns:
            del self._get_columns(is_categorical)[self.names[column]]
            if is_categorical:
                self.category_dictionary.clear_column(column)
        return columns

    def _assign_column(
        self, column: int, name: FeatureName, is_categorical: bool, row_number: int
    ) -> None:
        self._get_columns(is_categorical)[name] = column
        self.names[column : column + 1] = [name]
        if is_categorical:
            self.codes[column] = {}
        self._feature_usage.reset_entry(column, row_number)

    def _get_columns(self, is_categorical: bool) -> dict[FeatureName, int]:
        return self.text_columns if is_categorical else self.numeric_columns

    # Usage. A caller that has recorded a row's class and categories itself, for a row with every
    # feature, only increments `row_count`.

    def record_row(self, row: Row, class_index: int, out: Float64Array) -> None:
        """Record a learned row, all of whose entries the schema has, and encode it to `out`."""
        self._flush_feature_usage()
        self._recorded_row_count = self.row_count = row_number = self.row_count + 1
        last_rows, counts = self._feature_usage.last_rows, self._feature_usage.counts
        numeric_columns, categories = self.numeric_columns, self.category_dictionary
        out.fill(np.nan)
        values: Any = out.data
        for name, value in row.items():
            if type(value) is str:
                column = self.text_columns[name]
                values[column] = categories.record_category(column, value, row_number)
            else:
                column = numeric_columns[name]
                values[column] = value
            last_rows[column] = row_number
            counts[column] += 1
        self.class_dictionary.record_row(class_index, row_number)

    def record_encoded_rows(self, X: Float64Array, y: Int64Array) -> None:
        """Record learned rows, (rows, features), that change no class's expiry."""
        row_numbers = np.arange(self.row_count + 1, self.row_count + 1 + len(y))
        self.class_dictionary.record_rows(y, row_numbers)
        is_missing = np.isnan(X)
        has_missing = is_missing.any()
        if columns := list(self.codes):
            codes, code_rows = X.take(columns, axis=1).ravel(), row_numbers.repeat(len(columns))
            if has_missing:
                is_present = ~np.isnan(codes)
                codes, code_rows = codes[is_present], code_rows[is_present]
            category_rows = view_as_numpy(self.category_dictionary.last_rows)
            np.maximum.at(category_rows, codes.astype(np.int64), code_rows)
        if has_missing:
            self._flush_feature_usage()
            by_feature = np.ascontiguousarray(is_missing[::-1].T)
            counts = len(y) - by_feature.sum(axis=1)
            last_rows = row_numbers[-1] - by_feature.argmin(axis=1)
            np.copyto(view_as_numpy(self._feature_usage.last_rows), last_rows, where=counts > 0)
            view_as_numpy(self._feature_usage.counts)[:] += counts
            self._recorded_row_count += len(y)
        self.row_count += len(y)

    def _mark_as_used(self, row: Row, row_number: int) -> None:
        """Set the last row of the known features and categories of `row`."""
        self._flush_feature_usage()
        categories = self.category_dictionary
        for name, value in row.items():
            if (column := self._get_columns(type(value) is str).get(name)) is not None:
                self._feature_usage.last_rows[column] = row_number
                if type(value) is str and categories.find_code(column, value) is not None:
                    categories.record_category(column, value, row_number)

    def _flush_feature_usage(self) -> None:
        if pending_count := self.row_count - self._recorded_row_count:
            view_as_numpy(self._feature_usage.last_rows).fill(self.row_count)
            view_as_numpy(self._feature_usage.counts)[:] += pending_count
            self._recorded_row_count = self.row_count

    # Encoding

    def encode_row(self, row: Row, out: Float64Array) -> None:
        """Write `row` to `out`, (features,), with NaN for the values that the schema lacks."""
        out.fill(np.nan)
        values: Any = out.data
        for name, value in row.items():
            if type(value) is not str:
                if (column := self.numeric_columns.get(name)) is not None:
                    values[column] = value
            elif (column := self.text_columns.get(name)) is not None:
                values[column] = self.category_dictionary.encode_category(column, value)

    # State

    def copy(self) -> Schema:
        """Return a copy that can be extended without changing this schema."""
        clone = Schema(self.declared_categorical)
        clone.restore_state(self.get_state())
        return clone

    def get_state(self) -> State:
        usage = self._feature_usage.get_state()
        if pending_count := self.row_count - self._recorded_row_count:
            usage["last_rows"].fill(self.row_count)
            usage["counts"] += pending_count
        return {
            "row_count": self.row_count,
            "features": self.names,
            "feature_usage": usage,
            "categorical_columns": list(self.codes),
            "categories": self.category_dictionary.get_state(),
        } | self.class_dictionary.get_state()

    def restore_state(self, state: State) -> None:
        """Load `state` into an empty schema."""
        self._recorded_row_count = self.row_count = int(state["row_count"])
        self.codes.update({column: {} for column in state["categorical_columns"]})
        self.names.extend(map(_convert_lists_to_tuples, state["features"]))
        for column, name in enumerate(self.names):
            self._get_columns(column in self.codes)[name] = column
        self.feature_version += 1
        self._feature_usage.restore_state(state["feature_usage"])
        self.category_dictionary.restore_state(state["categories"])
        self.class_dictionary.restore_state(state)


def create_not_a_number_error(name: FeatureName, text: str) -> BadRecordError:
    return BadRecordError(
        "not_a_number",
        f"feature {quote_value(name)} is numeric but holds {quote_value(text)}; "
        "if its values are codes, list it under `categorical`",
    )


def _get_sort_key(name: FeatureName) -> tuple[str, str]:
    # Sort case-insensitively first, so that changing a header's case keeps the feature order.
    return repr(name).casefold(), repr(name)


def _convert_lists_to_tuples(name: FeatureName) -> FeatureName:
    """Restore a tuple feature name, which JSON stores as a list."""
    return tuple(map(_convert_lists_to_tuples, name)) if isinstance(name, list) else name
