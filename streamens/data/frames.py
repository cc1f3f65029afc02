"""Conversion of data frames and arrays to tables, and of predictions to the caller's library."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from river.utils import dataframe

from streamens.data.table import ABSENT, Column, Table
from streamens.data.values import (
    MAX_WEIGHT,
    MIN_WEIGHT,
    FeatureName,
    Label,
    read_label,
    read_weight,
)
from streamens.errors import BadRecordError, InputError
from streamens.jit.arrays import Float64Array, Int64Array

_NUMPY_NUMERIC_DTYPES = {"float64", "float32", "int64", "int32", "bool"}


def read_table(X: Any, categorical: Collection[FeatureName]) -> Table:
    """Convert a data frame, a list of dicts or a matrix. A matrix's features are named 0, 1, ..."""
    X = as_frame(X)
    if isinstance(X, nw.DataFrame):
        return _read_frame(X, categorical)
    if isinstance(X, list | tuple) and all(isinstance(row, Mapping) for row in X):
        return Table.from_dicts(X, categorical)
    matrix = np.asarray(X, None if isinstance(X, np.ndarray) else object)
    if matrix.ndim != 2:
        raise InputError(
            "X must be a data frame, a list of dicts or a matrix with two dimensions, "
            f"not a {type(X).__name__} of shape {matrix.shape}"
        )
    if matrix.dtype.kind in "fiub" and not categorical:
        return Table(list(range(matrix.shape[1])), matrix.astype(np.float64, copy=False))
    return Table.from_columns(dict(enumerate(matrix.T.tolist())), len(matrix), categorical)


def as_frame(X: Any) -> Any:
    """Wrap `X` in a narwhals `DataFrame` if it is a data frame, and return it unchanged if not."""
    try:
        return nw.from_native(X, eager_only=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(" ".join(str(error).split())) from None


def _read_frame(frame: nw.DataFrame[Any], categorical: Collection[FeatureName]) -> Table:
    # Fast path: `frame.schema` accesses each column separately, which is slow in pandas.
    is_pandas = frame.implementation.is_pandas() and not categorical
    native = frame.to_native()
    if is_pandas and all(
        str(dtype) in _NUMPY_NUMERIC_DTYPES for dtype in set(native.dtypes.tolist())
    ):
        return Table(frame.columns, native.to_numpy(np.float64))
    dtypes = list(frame.schema.items())
    numeric_indices = [
        index
        for index, (name, dtype) in enumerate(dtypes)
        if (dtype.is_float() or dtype.is_integer()) and name not in categorical
    ]
    numbers = frame[:, numeric_indices].to_numpy() if numeric_indices else np.empty((len(frame), 0))
    if numbers.dtype == object:  # pandas nullable columns convert to the object dtype.
        numeric_indices, numbers = [], np.empty((len(frame), 0))
    names = [dtypes[index][0] for index in numeric_indices]
    other_columns = {
        name: _read_cells(frame.get_column(name)) for name in dict(dtypes).keys() - names
    }
    other_table = Table.from_columns(other_columns, len(frame), categorical)
    numbers = np.hstack([numbers, other_table.numbers]) if other_table.number_names else numbers
    return Table(
        names + other_table.number_names,
        numbers.astype(np.float64, copy=False),
        other_table.texts,
        other_table.row_errors,
    )


def _factorize_pandas_series(series: Any) -> Column | None:
    """Dictionary-encode a pandas series without creating a Python object per row.

    Return None for a series of object dtype, and for any other type of sequence.
    """
    if not nw.dependencies.is_pandas_series(series) or series.dtype == object:
        return None
    codes, values = series.factorize()
    return Column(codes.astype(np.int64, copy=False), values.tolist())


def _read_cells(series: nw.Series[Any]) -> Column | list[Any]:
    column = _factorize_pandas_series(series.to_native())
    return column if column and set(map(type, column.values)) == {str} else series.to_list()


def _read_sequence(values: Any, argument_name: str, n_rows: int) -> Sequence[Any]:
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        items = series.to_list()
    elif isinstance(as_frame(values), nw.DataFrame) or np.ndim(np.asarray(values, object)) != 1:
        raise InputError(f"{argument_name} must have one dimension")
    else:
        items = values.tolist() if hasattr(values, "tolist") else list(values)
    if len(items) != n_rows:
        raise InputError(f"X has {n_rows} rows but {argument_name} has {len(items)}")
    return items


def _validate_items(items: Sequence[Any], read_item: Any) -> None:
    """Raise the first `BadRecordError` from `read_item`, with the row index in its message."""
    for row, item in enumerate(items):
        try:
            read_item(item)
        except BadRecordError as error:
            raise error.at_row(row) from None


def read_labels(y: Any, n_rows: int) -> Column:
    """Validate and dictionary-encode `n_rows` labels. A missing label is an error."""
    with contextlib.suppress(TypeError, BadRecordError):
        codes, values = _factorize_pandas_series(y) or Column.from_values(
            _read_sequence(y, "y", n_rows)
        )
        if len(codes) == n_rows and (codes != ABSENT).all():
            return Column(codes, [read_label(label) for label in values])
    items = _read_sequence(y, "y", n_rows)
    _validate_items(items, read_label)
    return Column.from_values(items)


def read_weights(w: Any, n_rows: int) -> Float64Array:
    """Validate a scalar weight or one weight per row, and return float64 (n_rows,)."""
    if np.isscalar(w):
        return np.full(n_rows, read_weight(w))
    items = _read_sequence(w, "w", n_rows)
    weights = np.array(items)
    if weights.dtype.kind not in "fiub" or not ((weights >= 0) & (weights <= MAX_WEIGHT)).all():
        _validate_items(items, read_weight)
    return np.where(weights >= MIN_WEIGHT, weights, 0.0).astype(np.float64)


def write_labels(class_indices: Int64Array, classes: list[Label], input_frame: Any) -> Any:
    """Return the labels at `class_indices`, with None for `ABSENT`.

    `input_frame` is a result of `as_frame`. For a data frame the result is a series of the same
    library, and otherwise an array.
    """
    has_uniform_type = len(set(map(type, classes))) == 1 and (class_indices != ABSENT).all()
    labels = np.array(classes) if has_uniform_type else np.array([*classes, None], object)
    if not isinstance(input_frame, nw.DataFrame):
        return labels[class_indices]
    if input_frame.implementation.is_pandas_like():
        series_class = nw.get_native_namespace(input_frame).Series
        return series_class(
            series_class(labels).array.take(class_indices), nw.maybe_get_index(input_frame)
        )
    return dataframe.to_native_series(
        labels[class_indices].tolist(), name="prediction", like=input_frame
    )


def write_probabilities(probabilities: Float64Array, classes: list[Label], input_frame: Any) -> Any:
    """Return `probabilities` (rows, classes) as a frame if `input_frame` is one, else unchanged."""
    if not isinstance(input_frame, nw.DataFrame):
        return probabilities
    return dataframe.to_native_frame(probabilities, like=input_frame, columns=classes)
