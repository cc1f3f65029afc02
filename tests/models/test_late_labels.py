"""Prediction contexts, `predict_learn_many(delay=)`, and calibration on served predictions."""

import pickle

import numpy as np
import pytest
from sklearn import metrics

import streamens
from streamens.jit import compilation
from tests.events import create_pipeline, delay_labels, feed_records, generate_events
from tests.streams import generate_evolving_stream, generate_separable_rows, serialize_model

MODEL_NAMES = ["mixture", "gradient-boosting", "sparse-linear", "forest", "learnpp-nse", "voting"]


def run_delayed_row_loop(model, rows, labels, weights, delay):
    """Return the predictions of a loop that learns each row `delay` rows after predicting it."""
    predictions = []
    for index in range(len(rows) + delay):
        if index < len(rows):
            predictions.append(model.predict_with_context(rows[index]))
        if (due := index - delay) >= 0:
            model.learn_one(rows[due], labels[due], weights[due], context=predictions[due].context)
    return predictions


def generate_many_class_stream(n_rows, n_classes=12):
    rng = np.random.default_rng(0)
    labels = rng.integers(n_classes, size=n_rows).tolist()
    rows = [
        {"x": label + rng.normal(), "code": f"c{(label + rng.integers(3)) % 9}"} for label in labels
    ]
    return rows, labels, [1.0] * n_rows


@pytest.mark.parametrize("delay", [1, 70, 1300])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_delayed_batch_matches_row_loop_with_contexts(name, delay):
    rows, labels, weights = generate_evolving_stream(2500)
    by_row, batched = (streamens.make(name, seed=1) for _ in range(2))
    predictions = run_delayed_row_loop(by_row, rows, labels, weights, delay)
    assert list(batched.predict_learn_many(rows, labels, weights, delay=delay)) == [
        prediction.label for prediction in predictions
    ]
    assert serialize_model(batched) == serialize_model(by_row)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_predict_with_context_matches_predict_proba_and_changes_nothing(name):
    rows, labels, weights = generate_many_class_stream(600)
    model = streamens.make(name, seed=1)
    assert model.predict_with_context(rows[0]) == (None, {}, b"")
    model.learn_many(rows, labels, weights)
    before = serialize_model(model)
    prediction = pickle.loads(pickle.dumps(model.predict_with_context(rows[0])))
    assert prediction.probabilities == model.predict_proba_one(rows[0])
    assert prediction.label == model.predict_one(rows[0])
    assert serialize_model(model) == before


@pytest.mark.parametrize("name", ["mixture", "forest"])
def test_pipeline_returns_each_context_with_its_label(name):
    events = generate_events(1500)
    rows = [{key: event[key] for key in ("a", "b", "colour")} for event in events]
    expected = streamens.make(name, seed=1)
    expected.predict_learn_many(rows, [event["label"] for event in events], delay=40)
    pipeline = create_pipeline(streamens.make(name, seed=1))
    feed_records(pipeline, delay_labels(events, 40), [1, 500, 510, 2000])
    assert (
        pipeline.model.predict_proba_many(rows).tolist()
        == expected.predict_proba_many(rows).tolist()
    )


@pytest.mark.parametrize("context", ["text", b"abc", b"\xff" * 8, np.float32([9, 1]).tobytes()])
def test_malformed_context_is_rejected_and_changes_nothing(context):
    model = streamens.make("forest", seed=1)
    model.learn_one({"a": 1}, "yes")
    before = serialize_model(model)
    with pytest.raises(streamens.BadRecordError, match="predict_with_context"):
        model.learn_one({"b": 1}, "no", context=context)
    assert serialize_model(model) == before


def test_context_of_model_with_other_classes_is_ignored():
    X, y = generate_separable_rows(500)
    other, with_foreign, with_empty = (streamens.make(seed=1) for _ in range(3))
    other.learn_many(X, 1 - y)
    for model, context in (
        (with_foreign, other.predict_with_context({0: 1.0}).context),
        (with_empty, b""),
    ):
        model.learn_many(X, y)
        model.learn_one({0: 1.0}, 1, context=context)
    assert serialize_model(with_foreign) == serialize_model(with_empty)


@pytest.mark.parametrize("delay", [-1, 1.5])
def test_invalid_delay_is_refused(delay):
    with pytest.raises(streamens.ConfigError, match="delay"):
        streamens.make("forest").predict_learn_many([{"a": 1}], ["yes"], delay=delay)


def test_error_in_delayed_batch_names_input_row():
    with pytest.raises(streamens.BadRecordError, match="row 3: "):
        streamens.make("forest").predict_learn_many(
            [{"a": 1}] * 3 + [{"a": [1]}], ["yes"] * 4, delay=1
        )


@pytest.mark.parametrize("name", ["mixture", "forest", "online-bagging", "learnpp-nse"])
def test_runs_of_random_labels_do_not_make_late_predictions_overconfident(name):
    """Neighboring rows share their features and label, which only an immediate label reveals."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(800, 3)).repeat(10, axis=0), rng.integers(2, size=800).repeat(10)
    rows = [dict(enumerate(row)) for row in X.tolist()]
    model = streamens.make(name, seed=1)
    predictions = run_delayed_row_loop(model, rows, y.tolist(), [1.0] * len(y), 100)[4000:]
    scores = [prediction.probabilities[1] for prediction in predictions]
    assert metrics.log_loss(y[4000:], scores) < 1.03 * np.log(2)


def test_calibration_with_merged_classes_matches_accuracy():
    rows, labels, weights = generate_many_class_stream(6000, n_classes=30)
    model = streamens.make("forest", seed=1)
    predictions = run_delayed_row_loop(model, rows, labels, weights, 50)[3000:]
    confidence = np.mean([max(prediction.probabilities.values()) for prediction in predictions])
    accuracy = np.mean([prediction.label for prediction in predictions] == np.array(labels[3000:]))
    assert confidence == pytest.approx(accuracy, abs=0.03)


@pytest.mark.parametrize("generate_stream", [generate_evolving_stream, generate_many_class_stream])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("mixture", {"n_models": 3, "window": 20}),
        ("gradient-boosting", {"n_models": 3, "max_depth": 2, "window": 1}),
    ],
)
def test_compiled_and_interpreted_kernels_agree(name, parameters, generate_stream, monkeypatch):
    """The interpreter checks array bounds, which compiled code does not."""
    rows, labels, weights = generate_stream(100 if name == "mixture" else 330)
    compiled, interpreted = (streamens.make(name, seed=1, **parameters) for _ in range(2))
    compiled.predict_learn_many(rows, labels, weights, delay=5)
    expected = compiled.predict_proba_many(rows[:20])
    monkeypatch.setattr(compilation, "_entry_points", {})
    monkeypatch.setattr(compilation, "_load_or_compile", lambda dispatcher, _: dispatcher.py_func)
    interpreted.predict_learn_many(rows, labels, weights, delay=5)
    assert interpreted.predict_proba_many(rows[:20]) == pytest.approx(expected, abs=0.02)
