"""Encoding of a batch into blocks, with the same result as encoding its rows one at a time.

Runs of rows that only add to the schema are encoded together. A row that may be rejected, evict
an entry or change which classes have expired ends the run, and is encoded on its own.
"""

import collections
import itertools
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from streamens.data import batch as batches
from streamens.data import schema as schemas
from streamens.data.batch import Batch, count_max_rows
from streamens.data.block import NO_LABEL, Block
from streamens.data.schema import Row, Schema, SchemaSizes
from streamens.data.table import ABSENT, Table
from streamens.data.values import FeatureName, Label, read_label, read_name
from streamens.errors import BadRecordError
from streamens.jit.arrays import BoolArray, Float64Array, Int64Array

_TRANSPOSE_TILE_CELLS = 1 << 14
# After a run shorter than this, planning costs more than it saves, so more rows go one at a time.
_MIN_RUN_ROWS = 16
_MAX_SINGLE_ROWS = 256

type RowErrors = dict[int, BadRecordError]


class EncodedBlock(NamedTuple):
    """A block, the batch row index of each of its rows, and the schema sizes that it requires.

    active_labels, active_indices : those of the `ClassDictionary` when the rows are predicted
    """

    block: Block
    rows: Int64Array
    sizes: SchemaSizes
    active_labels: list[Label]
    active_indices: Int64Array | None


class _KnownCategories(NamedTuple):
    """A text column's distinct values under the schema before a run: (values + 1,) each.

    The last element is for rows without a value.
    """

    codes: Float64Array
    is_new: BoolArray


class _Run(NamedTuple):
    """The leading rows of a batch, whose additions have been applied to the schema."""

    row_count: int
    initial_sizes: SchemaSizes
    growth: dict[int, SchemaSizes]  # for each row that extends the schema, the sizes after it
    known_categories: dict[FeatureName, _KnownCategories]
    category_rows: dict[int, int]  # for each new category's code, the row that added it


def iter_blocks(schema: Schema, batch: Batch, row_errors: RowErrors) -> Iterator[EncodedBlock]:
    """Extend `schema` with `batch` and yield its blocks. Rejected rows go to `row_errors`.

    Each block must be run before the next is taken, since that may evict entries which it uses.
    """
    row_errors.update(batch.table.row_errors)
    row_count = len(batch.table)
    table_width = len(batch.table.number_names) + len(batch.table.texts)
    start, max_run_rows, single_row_count = 0, row_count, 1
    while start < row_count:
        feature_count = max(len(schema.names), table_width, 1)
        part_size = min(
            max_run_rows,
            max(batches.MAX_FEATURE_CELLS // feature_count, 1),
            count_max_rows(len(schema.classes)),
        )
        part = batch.slice_rows(start, start + part_size)
        run_rows = yield from _iter_run_blocks(schema, part, start)
        start += run_rows
        max_run_rows = max(4 * run_rows, _MAX_SINGLE_ROWS)
        if run_rows < len(part.table):
            is_short = run_rows < _MIN_RUN_ROWS
            stop = min(start + (single_row_count if is_short else 1), row_count)
            single_row_count = min(2 * single_row_count, _MAX_SINGLE_ROWS) if is_short else 1
            yield from _iter_row_blocks(schema, batch, range(start, stop), row_errors)
            start = stop


def extend_schema(schema: Schema, batch: Batch) -> RowErrors:
    """Extend `schema` as learning `batch` would, and return the errors of the rejected rows."""
    row_errors: RowErrors = {}
    collections.deque(iter_blocks(schema, batch, row_errors), maxlen=0)
    schema.category_dictionary.pop_evicted_codes()
    return row_errors


def find_row_errors(schema: Schema, batch: Batch) -> RowErrors:
    """Return the errors of the rows that would be rejected. `schema` is not modified."""
    table = batch.table
    names = [*table.number_names, *table.texts]
    try:
        for name in names:
            if name not in schema.numeric_columns and name not in schema.text_columns:
                read_name(name)
        for label in batch.labels.values:
            read_label(label)
    except BadRecordError:
        return extend_schema(schema.copy(), batch)
    if len(names) > schemas.MAX_FEATURES or _find_mixed_names(schema, batch):
        return extend_schema(schema.copy() if batch.learn.any() else schema, batch)
    return table.row_errors


def _find_mixed_names(schema: Schema, batch: Batch) -> list[FeatureName]:
    """Return the text columns that need type validation: those with numbers too."""
    table = batch.table
    if not batch.validates_types or not table.texts:
        return []
    return [name for name in table.texts if name in schema.numeric_columns] + [
        name
        for column, name in enumerate(table.number_names)
        if name in table.texts and not np.isnan(table.numbers[:, column]).all()
    ]


# Single rows


def _iter_row_blocks(
    schema: Schema, batch: Batch, rows: range, row_errors: RowErrors
) -> Iterator[EncodedBlock]:
    part = batch.slice_rows(rows.start, rows.stop)
    dicts, labels = part.table.to_dicts(np.arange(len(rows))), part.labels.to_list()
    for row, values, label, learn in zip(rows, dicts, labels, part.learn.tolist(), strict=True):
        if row in row_errors:
            continue
        try:
            if batch.validates_types:
                schema.validate_text_features(values)
            additions = schema.find_additions(values, label) if learn else None
        except BadRecordError as error:
            row_errors[row] = error.with_traceback(None)
            continue
        predict, weight = bool(batch.predict[row]), batch.weights[row]
        if additions is not None and not additions.is_empty():
            if predict and schema.classes:
                yield _encode_row(schema, row, values, NO_LABEL, weight, True)
            schema.apply_additions(values, additions)
            predict = False
        class_index = schema.class_indices[label] if learn else NO_LABEL
        if learn or (predict and schema.classes):
            yield _encode_row(schema, row, values, class_index, weight, predict)


def _encode_row(
    schema: Schema, row: int, values: Row, class_index: int, weight: float, predict: bool
) -> EncodedBlock:
    sizes, classes = schema.sizes, schema.class_dictionary
    block = Block(
        np.empty((1, sizes.n_features)),
        schema.get_categorical_mask(),
        np.array([class_index], np.int64),
        np.array([weight], np.float64),
        np.array([predict]),
        np.zeros((1, sizes.n_classes)),
    )
    rows = np.array([row], np.int64)
    encoded = EncodedBlock(block, rows, sizes, classes.active_labels, classes.active_indices)
    if class_index == NO_LABEL:
        schema.encode_row(values, block.X[0])
    else:
        schema.record_row(values, class_index, block.X[0])
    return encoded


# Runs


def _iter_run_blocks(
    schema: Schema, batch: Batch, first_row: int
) -> Generator[EncodedBlock, None, int]:
    """Yield the blocks of the run with which `batch` starts, and return its row count.

    A new block starts wherever a feature or a class is added. `first_row` is added to row indices.
    """
    learn_mask = batch.learn
    run = _extend_with_run(schema, batch, learn_mask)
    if not run.row_count:
        return 0
    class_indices = [schema.class_indices.get(label, NO_LABEL) for label in batch.labels.values]
    y = np.where(learn_mask, batch.labels.map_codes(class_indices, NO_LABEL), NO_LABEL)

    is_included = (learn_mask | batch.predict)[: run.row_count]
    rows = last_positions = np.arange(run.row_count)
    selection: Int64Array | slice = slice(run.row_count)
    version_starts = growth_rows = np.array(list(run.growth), np.int64)
    if run.growth or batch.table.row_errors or not is_included.all():
        # A predicted row that extends the schema is emitted twice: it is predicted with the
        # previous schema, and then learned with the extended one.
        repeat_counts = is_included.astype(np.int64)
        repeat_counts[growth_rows] += batch.predict[growth_rows]
        repeat_counts[[row for row in batch.table.row_errors if row < run.row_count]] = 0
        selection = rows = np.repeat(rows, repeat_counts)
        last_positions = np.cumsum(repeat_counts) - 1
        version_starts = last_positions[growth_rows]
    y, weights = y[selection], np.array(batch.weights[selection])
    predict = np.array(batch.predict[selection])
    if run.growth:
        y[version_starts[batch.predict[growth_rows]] - 1] = NO_LABEL
        predict[version_starts] = False

    X = _encode_numbers(schema, batch.table, run.row_count)
    if not isinstance(selection, slice):
        X = X.take(rows, axis=0)
    for name in batch.table.texts:
        if name in schema.text_columns:
            codes = _encode_categories(schema, batch.table, name, run, rows, last_positions)
            X[:, schema.text_columns[name]] = codes
    is_learned = y != NO_LABEL
    if (learned_count := np.count_nonzero(is_learned)) == len(y) > 0:
        schema.record_encoded_rows(X, y)
    elif learned_count:
        schema.record_encoded_rows(X.compress(is_learned, axis=0), y[is_learned])

    bounds = [0, *version_starts.tolist(), len(rows)]
    versions = [run.initial_sizes, *run.growth.values()]
    categorical, classes = schema.get_categorical_mask(), schema.class_dictionary
    for _, group in itertools.groupby(range(len(versions)), key=lambda index: versions[index][:2]):
        indices = list(group)
        span, sizes = slice(bounds[indices[0]], bounds[indices[-1] + 1]), versions[indices[-1]]
        if sizes.n_classes and span.stop > span.start:
            block = Block(
                np.ascontiguousarray(X[span, : sizes.n_features]),
                categorical[: sizes.n_features],
                y[span],
                weights[span],
                predict[span],
                np.zeros((span.stop - span.start, sizes.n_classes)),
            )
            yield EncodedBlock(
                block, rows[span] + first_row, sizes, classes.active_labels, classes.active_indices
            )
    return run.row_count


def _extend_with_run(schema: Schema, batch: Batch, learn_mask: BoolArray) -> _Run:
    """Apply the additions of the rows before the first one that must be encoded on its own."""
    table, labels = batch.table, batch.labels
    known_categories = {name: _look_up_categories(schema, table, name) for name in table.texts}
    run = _Run(
        _find_first_single_row(schema, batch, learn_mask), schema.sizes, {}, known_categories, {}
    )
    if not learn_mask.any():
        return run
    rows = _find_growth_rows(schema, batch, learn_mask, known_categories)
    rows = rows[rows < run.row_count]
    for start in range(0, len(rows), _MAX_SINGLE_ROWS):
        chunk = rows[start : start + _MAX_SINGLE_ROWS]
        for row, values in zip(chunk.tolist(), table.to_dicts(chunk), strict=True):
            try:
                additions = schema.find_additions(values, labels.values[labels.codes[row]])
            except BadRecordError:
                return run._replace(row_count=row)
            is_too_large = (row + 1) * len(schema.classes) > batches.MAX_CLASS_CELLS
            if is_too_large or not schema.has_capacity(additions):
                return run._replace(row_count=row)
            if not additions.is_empty():
                for code in schema.add_entries(values, additions):
                    run.category_rows[code] = row
                run.growth[row] = schema.sizes
    last_growth_row = next(reversed(run.growth), 0)
    max_rows = max(count_max_rows(len(schema.classes)), last_growth_row + 1)
    return run._replace(row_count=min(run.row_count, max_rows))


def _find_first_single_row(schema: Schema, batch: Batch, learn_mask: BoolArray) -> int:
    """Return the first row that may be rejected or change the expired classes, or the row count."""
    table, labels, classes = batch.table, batch.labels, schema.class_dictionary
    is_single = np.zeros(len(table), np.bool_)
    for name in _find_mixed_names(schema, batch):
        if name not in schema.text_columns:
            is_single |= table.texts[name].codes != ABSENT
    if len(table.number_names) + len(table.texts) > schemas.MAX_FEATURES:
        is_single |= learn_mask & (table.count_values() > schemas.MAX_FEATURES)
    indices = list(map(classes.indices.get, labels.values))
    if classes.expired_indices:
        is_expired = [index in classes.expired_indices for index in indices]
        is_single |= learn_mask & labels.map_codes(is_expired, False)
    offset = classes.count_rows_until_expiry(schema.row_count, indices.count(None))
    if offset is not None:
        is_single[np.flatnonzero(learn_mask)[offset : offset + 1]] = True
    return int(is_single.argmax()) if is_single.any() else len(table)


def _find_growth_rows(
    schema: Schema,
    batch: Batch,
    learn_mask: BoolArray,
    known_categories: dict[FeatureName, _KnownCategories],
) -> Int64Array:
    """Return the first learned row with each new class, numeric feature and category, ascending."""
    table, labels = batch.table, batch.labels
    is_growth_row = np.zeros(len(table), np.bool_)
    is_new_label = np.array(
        [*(label not in schema.class_indices for label in labels.values), False]
    )
    columns = [(table.texts[name].codes, known.is_new) for name, known in known_categories.items()]
    for codes, is_new in [(labels.codes, is_new_label), *columns]:
        if is_new.any():
            rows = np.flatnonzero(is_new[codes] & learn_mask)
            is_growth_row[rows[np.unique(codes[rows], return_index=True)[1]]] = True

    new_columns = [
        column
        for column, name in enumerate(table.number_names)
        if name not in schema.numeric_columns
    ]
    if new_columns:
        is_present = ~np.isnan(table.numbers)[:, new_columns]
        is_present[~learn_mask] = False
        is_growth_row[is_present.argmax(axis=0)[is_present.any(axis=0)]] = True
    return np.flatnonzero(is_growth_row)


def _look_up_categories(schema: Schema, table: Table, name: FeatureName) -> _KnownCategories:
    texts, column = table.texts[name].values, schema.text_columns.get(name)
    codes, is_new = np.full(len(texts) + 1, np.nan), np.zeros(len(texts) + 1, np.bool_)
    if column is None:
        is_new[:-1] = True
        return _KnownCategories(codes, is_new)
    categories = schema.category_dictionary
    codes[:-1] = np.array([categories.find_code(column, text) for text in texts], np.float64)
    is_new[:-1] = np.isnan(codes[:-1])
    for index in np.flatnonzero(is_new).tolist():
        codes[index] = categories.encode_unknown_category(column, texts[index])
    return _KnownCategories(codes, is_new)


def _encode_numbers(schema: Schema, table: Table, row_count: int) -> Float64Array:
    """Return the first rows in the schema's columns: (rows, features), NaN where not numeric."""
    source_columns = np.full(len(schema.names), -1)
    for index, name in enumerate(table.number_names):
        if name in schema.numeric_columns:
            source_columns[schema.numeric_columns[name]] = index
    X = np.empty((row_count, len(source_columns)))
    if table.number_names:
        numbers = table.numbers[:row_count]
        # Data frames are column-major. Transposing is fastest in tiles that fit the CPU cache.
        tile_rows = max(_TRANSPOSE_TILE_CELLS // len(table.number_names), 16)
        for start in range(0, len(X), tile_rows):
            span = slice(start, start + tile_rows)
            numbers[span].take(source_columns, axis=1, out=X[span], mode="wrap")
    X[:, source_columns < 0] = np.nan
    return X


def _encode_categories(
    schema: Schema,
    table: Table,
    name: FeatureName,
    run: _Run,
    rows: Int64Array,
    last_positions: Int64Array,
) -> Float64Array:
    """Return the code of each of `rows`, as it was when the row was predicted or learned.

    `last_positions` has the index in `rows` at which each table row is learned.
    """
    texts, known = table.texts[name], run.known_categories[name]
    values = texts.codes[rows]
    if not run.category_rows or not known.is_new.any():
        return known.codes[values]
    new_codes, first_positions = known.codes.copy(), np.zeros(len(known.codes), np.int64)
    for value in np.flatnonzero(known.is_new).tolist():
        code = schema.category_dictionary.find_code(schema.text_columns[name], texts.values[value])
        if code is not None:
            new_codes[value], first_positions[value] = code, last_positions[run.category_rows[code]]
    is_added = np.arange(len(rows)) >= first_positions[values]
    return np.where(is_added, new_codes[values], known.codes[values])
