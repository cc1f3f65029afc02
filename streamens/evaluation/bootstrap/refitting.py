"""Fitting a clone of any classifier to a resample, and predicting every row with it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from streamens.data.batch import Batch
from streamens.data.table import ABSENT, Column, Table
from streamens.errors import ConfigError, InputError, quote_value
from streamens.jit.arrays import Int64Array
from streamens.members.adapters.sklearn import is_sklearn_classifier
from streamens.models.base import Model
from streamens.models.estimator import PredictionBatch
from streamens.models.registry import make

# Maps (training row indices in learning order, seed) to a label or None for every row.
type RefitFunction = Callable[[Int64Array, int], list[Any]]


def create_refit_function(
    classifier: Any, X: Any, y: Any, max_rows: int
) -> tuple[RefitFunction, Column]:
    """Validate the arguments, and return the refit function for `classifier` and the labels."""
    from streamens.data.frames import read_labels, read_table

    if isinstance(classifier, str):
        classifier = make(classifier)
    is_incremental = hasattr(classifier, "learn_one")
    if isinstance(classifier, type) or not (is_incremental or hasattr(classifier, "fit")):
        raise ConfigError(
            "the classifier must be a model's name, or an object with learn_one and predict_one "
            f"or with fit and predict, not {quote_value(classifier)}"
        )
    row_count = X.shape[0] if hasattr(X, "shape") else len(X)
    if not 2 <= row_count <= max_rows:
        raise InputError(f"an estimate takes 2 to {max_rows:,} rows, not {row_count:,}")
    labels = read_labels(y, row_count)
    if not is_incremental:
        return functools.partial(_refit_batch_estimator, classifier, X, labels), labels

    is_streamens_model = isinstance(classifier, Model)
    categorical = classifier.categorical or () if is_streamens_model else ()
    table = X if isinstance(X, Table) else read_table(X, categorical)
    _raise_first_row_error(table.row_errors, np.arange(row_count))
    if is_streamens_model:
        return functools.partial(_refit_streamens_model, classifier, table, labels), labels
    feature_dicts = table.to_dicts(np.arange(row_count))
    refit = functools.partial(
        _refit_incremental_estimator, classifier, feature_dicts, labels.to_list()
    )
    return refit, labels


def _refit_streamens_model(
    template: Model, table: Table, labels: Column, rows: Int64Array, seed: int
) -> list[Any]:
    chunk_parameters = (
        {"chunk_size": len(rows)} if "chunk_size" in template.get_parameter_names() else {}
    )
    model = template.clone({"seed": seed, **chunk_parameters})

    def process_rows(
        features: Table, targets: Column, input_rows: Int64Array, predict: bool
    ) -> PredictionBatch:
        batch = Batch(features, targets, np.ones(len(features)), np.full(len(features), predict))
        predictions = model.process(batch)
        _raise_first_row_error(predictions.row_errors, input_rows)
        return predictions

    process_rows(table.take(rows), labels.take(rows), rows, predict=False)
    unlabelled = Column(np.full(len(table), ABSENT), [])
    predictions = process_rows(table, unlabelled, np.arange(len(table)), predict=True)
    return Column(predictions.get_predicted_classes(), model.classes).to_list()


def _raise_first_row_error(row_errors: dict[int, Any], input_rows: Int64Array) -> None:
    """Raise the earliest error, if any. `input_rows` maps batch rows to rows of the input."""
    if row_errors:
        raise row_errors[min(row_errors)].at_row(int(input_rows[min(row_errors)]))


def _refit_incremental_estimator(
    template: Any, feature_dicts: list[Any], labels: list[Any], rows: Int64Array, seed: int
) -> list[Any]:
    model = template.clone() if hasattr(template, "clone") else copy.deepcopy(template)
    for row in rows.tolist():
        model.learn_one(dict(feature_dicts[row]), labels[row])
    return [model.predict_one(dict(x)) for x in feature_dicts]


def _refit_batch_estimator(
    template: Any, X: Any, labels: Column, rows: Int64Array, seed: int
) -> list[Any]:
    y = labels.take(rows).to_list()
    if len(set(y)) == 1:  # Many estimators raise an error on a single class.
        return y[:1] * len(labels.codes)
    if is_sklearn_classifier(template):
        from sklearn.base import clone

        model = clone(template)
    else:
        model = copy.deepcopy(template)
    model.fit(_select_rows(X, rows), np.array(y))
    return list(np.asarray(model.predict(X)).tolist())


def _select_rows(X: Any, rows: Int64Array) -> Any:
    """Return the selected `rows` of `X`, in the same container type as `X`."""
    import narwhals.stable.v2 as nw

    if isinstance(X, list | tuple):
        return [X[row] for row in rows.tolist()]
    wrapped = nw.from_native(X, eager_only=True, allow_series=True, pass_through=True)
    return nw.to_native(wrapped[rows], pass_through=True)
