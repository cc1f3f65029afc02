"""Equivalence of dict, data frame and array input, and the schema's size limits."""

import datetime
import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamens
from streamens.data import categories, classes, schema
from streamens.data.batch import Batch
from streamens.data.table import Column, Table
from tests.streams import generate_evolving_stream, generate_separable_rows, serialize_model

CELLS = st.sampled_from([None, 1, 2.5, True, math.nan, 1e300, "a", "b", "c", "d" * 200, [1]])
ROWS = st.dictionaries(st.sampled_from(["p", "q", "r", 4, "code"]), CELLS)
LABELS = st.sampled_from([None, None, "x", "y", "z", 1, math.inf])
EVENTS = st.lists(st.tuples(ROWS, LABELS, st.sampled_from([0.0, 1.0, 2.0])), max_size=25)


@given(EVENTS, st.integers(0, 25))
@settings(max_examples=300, derandomize=True, deadline=None)
def test_batch_processing_equals_row_by_row_processing(events, split_index):
    row_model, batch_model = (
        streamens.make("forest", seed=1, member="bayes", categorical=["code"]) for _ in "12"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "MAX_FEATURES", 4)
        patch.setattr(schema, "ESTABLISHED_ROW_COUNT", 2)
        patch.setattr(classes, "MAX_CLASSES", 3)
        patch.setattr(categories, "MAX_CATEGORIES_PER_FEATURE", 2)
        expected = []
        for row, label, weight in events:
            try:
                probabilities = list(row_model.predict_proba_one(row).values())
                if label is not None and weight:
                    row_model.learn_one(row, label, weight)
                expected.append(probabilities)
            except streamens.BadRecordError:
                expected.append("rejected")

        actual = []
        for batch_events in filter(None, (events[:split_index], events[split_index:])):
            rows, labels, weights = zip(*batch_events, strict=True)
            table, predict_mask = Table.from_dicts(rows, ["code"]), np.ones(len(batch_events), bool)
            predictions = batch_model.process(
                Batch(table, Column.from_values(labels), np.array(weights), predict_mask)
            )
            for row, n_classes in enumerate(predictions.class_counts):
                row_probabilities = predictions.probabilities[row, :n_classes].tolist()
                actual.append("rejected" if row in predictions.row_errors else row_probabilities)
    assert actual == expected
    assert serialize_model(batch_model) == serialize_model(row_model)


@pytest.mark.parametrize(
    ("to_frame", "series_type"),
    [
        (pd.DataFrame, pd.Series),
        (lambda rows: pd.DataFrame(rows).convert_dtypes(), pd.Series),
        (lambda rows: pd.DataFrame(rows).astype({"colour": "category"}), pd.Series),
        (lambda rows: pl.DataFrame(rows, infer_schema_length=None), pl.Series),
        (lambda rows: pa.Table.from_pandas(pd.DataFrame(rows)), pa.ChunkedArray),
    ],
)
def test_frame_input_returns_equal_predictions_in_same_library(to_frame, series_type):
    rows, labels, _ = generate_evolving_stream(400)
    frame, reference_model, model = to_frame(rows), streamens.make(seed=1), streamens.make(seed=1)
    reference_model.learn_many(rows, labels)
    assert isinstance(model.predict_learn_many(frame, labels), series_type)
    assert serialize_model(model) == serialize_model(reference_model)
    assert (
        np.array(model.predict_many(frame)).tolist() == reference_model.predict_many(rows).tolist()
    )
    probabilities = model.predict_proba_many(frame)
    assert type(probabilities) is type(frame)
    assert np.array(probabilities["rare"]).tolist() == [
        reference_model.predict_proba_one(row)["rare"] for row in rows
    ]


def test_predictions_preserve_pandas_index_and_label_type():
    X, y = generate_separable_rows(50)
    frame = pd.DataFrame(X, index=range(100, 150))
    predictions = streamens.make(seed=1).predict_learn_many(frame, pd.Series(y))
    assert list(predictions.index) == list(frame.index)
    assert predictions[100] is None
    assert {type(label) for label in predictions[1:]} == {int}


@pytest.mark.parametrize("dtype", ["str", "category", "object", "Int64"])
def test_pandas_label_dtypes_are_accepted_and_missing_label_reports_row(dtype):
    X, y = generate_separable_rows(50)
    labels = pd.Series(y).astype(dtype)
    model, reference_model = streamens.make(seed=1), streamens.make(seed=1)
    model.learn_many(X, labels)
    reference_model.learn_many(X, labels.tolist())
    assert serialize_model(model) == serialize_model(reference_model)
    with pytest.raises(streamens.BadRecordError, match="row 7: label"):
        model.learn_many(X, labels.mask(labels.index == 7))
    with pytest.raises(streamens.InputError, match="50 rows but y has 49"):
        model.learn_many(X, labels[1:])


@pytest.mark.parametrize("X", [np.ones((3, 2)), pd.DataFrame({"a": [1]}), pl.DataFrame({"a": [1]})])
def test_untrained_model_predicts_none_and_accepts_empty_batch(X):
    model = streamens.make()
    assert set(model.predict_many(X)) == {None}
    assert model.predict_proba_many(X).shape[1] == 0
    assert len(model.predict_learn_many(X[:0], [])) == 0


def test_read_only_arrays_of_any_layout_and_dtype_give_equal_predictions():
    X, y = generate_separable_rows(300)
    X = X.astype(np.float32)
    X[5, 1] = np.inf
    expected = streamens.make(seed=1).predict_learn_many(X.astype(float), y).tolist()
    for variant in (X, np.asfortranarray(X), np.repeat(X, 2, axis=1)[:, ::2], X.astype(object)):
        variant.flags.writeable = False
        assert streamens.make(seed=1).predict_learn_many(variant, y).tolist() == expected


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.ones(3), [1, 2, 3], "two dimensions"),
        (np.ones((3, 2)), [1, 2], "3 rows but y has 2"),
        (np.ones((2, 2)), [[1], [2]], "one dimension"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [1], "'a' 2 times"),
        (pd.DataFrame({"when": [datetime.date(2020, 1, 1)]}), [1], "row 0: feature 'when'"),
    ],
)
def test_malformed_batch_raises_error(X, y, message):
    with pytest.raises(streamens.StreamensError, match=message):
        streamens.make().learn_many(X, y)


def test_text_in_first_row_does_not_prevent_learning_numeric_feature():
    X, y = generate_separable_rows(1500)
    model = streamens.make(seed=1)
    model.learn_one({0: "oops"}, 0)
    assert np.mean(model.predict_learn_many(X, y)[500:] == y[500:]) > 0.95


def test_tuple_and_integer_feature_names_round_trip_through_snapshot(tmp_path):
    model = streamens.make(seed=1)
    model.learn_one({("two", "words"): 1, np.int64(3): "a", "x": 2}, np.bool_(True))
    streamens.save(model, tmp_path / "model")
    assert streamens.load(tmp_path / "model").features == model.features
