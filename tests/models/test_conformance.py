"""Conformance of every registered model: river's checks, the invariants, and edge cases."""

import copy
import math
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from river import checks, datasets, evaluate, metrics, preprocessing

import streamens
from streamens.data.batch import Batch
from streamens.data.table import Column, Table
from tests.streams import (
    compute_accuracy,
    convert_to_dicts,
    generate_evolving_stream,
    generate_separable_rows,
    run_row_loop,
    serialize_model,
)

# Every registered model with its defaults, and then other members and rebalancing.
VARIANTS = {name: (name, {}) for name in streamens.MODELS} | {
    "bayes-members": ("random-patches", {"member": "bayes"}),
    "linear-members": ("leveraging-bagging", {"member": "linear"}),
    "neighbors-members": ("random-patches", {"member": {"kind": "neighbors", "window": 256}}),
    "rebalanced": ("forest", {"rebalance": 0.5}),
}
MINIMAL_PARAMETERS = {
    "n_models": 1,
    "max_models": 1,
    "chunk_size": 1,
    "members_per_chunk": 1,
    "archive_size": 1,
    "stale_chunks": 1,
    "remember": 1,
    "bag_size": 1,
    "neighbors": 1,
    "window": 1,
    "max_bytes": 1024,
    "drift_delta": 0.999,
    "member": {"grace": 1, "min_merit": 0, "sample_rows": 2, "max_nodes": 5, "max_depth": 1},
}


@pytest.fixture(params=VARIANTS)
def create_model(request):
    name, parameters = VARIANTS[request.param]
    return lambda **overrides: streamens.make(name, **{"seed": 1, **parameters, **overrides})


def process_in_batches(model, rows, labels, weights, boundaries):
    """Return the output of `run_row_loop`, computed in batches that end at `boundaries`."""
    probabilities = []
    for start, stop in zip([0, *boundaries], [*boundaries, len(rows)], strict=True):
        row_range = slice(start, stop)
        predictions = model.process(
            Batch(
                Table.from_dicts(rows[row_range]),
                Column.from_values(labels[row_range]),
                np.array(weights[row_range]),
                np.ones(stop - start, bool),
            )
        )
        for row_values, n_classes in zip(
            predictions.probabilities.tolist(), predictions.class_counts, strict=True
        ):
            # `row_values` also has columns for the classes that later rows added.
            probabilities.append(dict(zip(model.classes[:n_classes], row_values, strict=False)))
    return probabilities


def assert_distribution(probabilities, classes):
    assert list(probabilities) == classes
    assert all(0 <= value <= 1 for value in probabilities.values())
    assert math.isclose(sum(probabilities.values()), 1, abs_tol=1e-12)


@pytest.mark.parametrize("name", streamens.MODELS)
def test_passes_river_checks_without_skips(name):
    model = streamens.make(name)
    assert not model._unit_test_skips()
    checks.check_estimator(model)


def test_works_in_river_pipeline_and_evaluation(create_model):
    pipeline = preprocessing.StandardScaler() | create_model()
    score = evaluate.progressive_val_score(datasets.Phishing(), pipeline, metrics.Accuracy())
    assert score.get() > 0.75


def test_results_are_independent_of_batch_boundaries(create_model):
    stream = generate_evolving_stream(1500)
    row_model = create_model()
    expected = run_row_loop(row_model, *stream)
    random_boundaries = sorted(np.random.default_rng(0).choice(range(1, 1500), 40, replace=False))
    for boundaries in ([], random_boundaries, list(range(1, 1500))):
        model = create_model()
        assert process_in_batches(model, *stream, boundaries) == expected
        assert serialize_model(model) == serialize_model(row_model)


def test_frame_predictions_match_row_loop(create_model):
    rows, labels, weights = generate_evolving_stream(600)
    probabilities = run_row_loop(create_model(), rows, labels, weights)
    predictions = create_model().predict_learn_many(pd.DataFrame(rows), labels, weights)
    expected = [max(row, key=row.get) if row else None for row in probabilities]
    assert [None if pd.isna(label) else label for label in predictions] == expected


@pytest.mark.parametrize("save_index", [0, 1, 333, 1024])
def test_resumed_copy_matches_uninterrupted_run(create_model, save_index, tmp_path):
    stream = generate_evolving_stream(1500)
    uninterrupted = create_model(seed=None)
    run_row_loop(uninterrupted, *(part[:save_index] for part in stream))
    streamens.save(uninterrupted, tmp_path / "model")
    copies = [
        streamens.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(uninterrupted)),
        copy.deepcopy(uninterrupted),
        uninterrupted.clone(include_attributes=True),
    ]
    remaining_stream = [part[save_index:] for part in stream]
    expected = process_in_batches(uninterrupted, *remaining_stream, [])
    for model_copy in copies:
        assert process_in_batches(model_copy, *remaining_stream, []) == expected
        assert serialize_model(model_copy) == serialize_model(uninterrupted)


def test_row_is_predicted_before_its_label_is_learned(create_model):
    X, y = generate_separable_rows(1200)
    flipped_labels = np.concatenate([y[:700], 1 - y[700:]])
    first, second = (
        create_model().predict_learn_many(X, y),
        create_model().predict_learn_many(X, flipped_labels),
    )
    assert list(first[:701]) == list(second[:701])


def test_predicting_and_saving_do_not_modify_state(create_model, tmp_path):
    rows, labels, _ = generate_evolving_stream(600)
    queried_model, control_model = create_model(), create_model()
    unseen_row = {"a": 1e99, "colour": "never seen", "unknown": 3, "unknown too": "x"}
    for index, (row, label) in enumerate(zip(rows, labels, strict=True)):
        queried_model.predict_one(unseen_row)
        if index % 150 == 0:
            queried_model.predict_proba_many([unseen_row, row])
            streamens.save(queried_model, tmp_path / "model")
        queried_model.learn_one(row, label)
        control_model.learn_one(row, label)
    assert serialize_model(queried_model) == serialize_model(control_model)


def test_concurrent_predictions_match_serial(create_model):
    X, y = generate_separable_rows(1000)
    model, rows = create_model(), convert_to_dicts(X)
    model.learn_many(X, y)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(model.predict_proba_one, rows)) == [
            model.predict_proba_one(row) for row in rows
        ]


def test_size_is_bounded_on_random_labels(create_model):
    rng = np.random.default_rng(0)
    model, sizes = create_model(), []
    for _ in range(3):
        model.learn_many(rng.random((20_000, 60)), rng.integers(2, size=20_000))
        sizes.append(model.n_bytes)
    assert sizes[2] <= 1.05 * sizes[1]


def test_monotonic_feature_with_alternating_label_keeps_state_valid(create_model, tmp_path):
    time = np.arange(300_000.0)
    model = create_model()
    model.learn_many(time[:, None], time // 2000 % 2)
    assert_distribution(model.predict_proba_one({0: 300_000.0}), [0, 1])
    streamens.save(model, tmp_path / "model")
    assert serialize_model(streamens.load(tmp_path / "model")) == serialize_model(model)


@pytest.mark.parametrize("name", streamens.MODELS)
def test_minimal_limits_are_batch_independent(name):
    parameter_names = streamens.MODELS[name].get_parameter_names()
    parameters = {key: value for key, value in MINIMAL_PARAMETERS.items() if key in parameter_names}
    stream = generate_evolving_stream(1500)
    model = streamens.make(name, seed=1, **parameters)
    expected = run_row_loop(model, *stream)
    assert process_in_batches(model.clone(), *stream, [700]) == expected
    assert_distribution(expected[-1], model.classes)


def test_probabilities_cover_every_class_from_first_row(create_model):
    model = create_model()
    assert model.predict_one({"a": 1}) is None
    assert model.predict_proba_one({"a": 1}) == {}
    for row, label, _ in zip(*generate_evolving_stream(1500), strict=True):
        model.learn_one(row, label)
        assert_distribution(model.predict_proba_one(row), model.classes)


def test_features_may_appear_and_disappear(create_model):
    model = create_model()
    for row in [{}, {"a": 1, "b": 2, "c": 3}, {"a": 1}, {"a": 2, "d": 4}, {}] * 120:
        model.learn_one(row, len(row) % 2)
        assert_distribution(model.predict_proba_one(row), model.classes)
    assert [name for name, _ in model.features] == ["a", "b", "c", "d"]


def test_category_code_is_not_used_as_index(create_model):
    model = create_model(categorical=["code"])
    codes = np.random.default_rng(0).choice([-1, 3, 51], 2000)
    model.learn_many([{"code": code} for code in codes], codes == 3)
    assert [model.predict_one({"code": code}) for code in (-1, 3, 3.0, 51)] == [0, 1, 1, 0]
    model.learn_one({"code": 77}, True)
    assert_distribution(model.predict_proba_one({"code": 77}), model.classes)


@pytest.mark.parametrize("outlier_index", [0, 700])
def test_single_extreme_value_does_not_reduce_accuracy(create_model, outlier_index):
    X, y = generate_separable_rows(2500)
    held_out = generate_separable_rows(1000, seed=1)
    control_model = create_model()
    control_model.learn_many(X, y)
    for value in (math.nan, None, math.inf, -math.inf, 1e200, -1e99, 1e12, 1e-30, 10**400):
        model = create_model()
        model.learn_many(X[:outlier_index], y[:outlier_index])
        model.learn_one(dict.fromkeys(range(4), value), y[outlier_index])
        model.learn_many(X[outlier_index + 1 :], y[outlier_index + 1 :])
        assert (
            compute_accuracy(model, *held_out) > compute_accuracy(control_model, *held_out) - 0.04
        ), value


def test_large_offset_preserves_small_differences(create_model):
    X, y = generate_separable_rows(2500)
    model = create_model()
    model.learn_many(1.7e9 + X[:2000], y[:2000])
    assert compute_accuracy(model, 1.7e9 + X[2000:], y[2000:]) > 0.85


@pytest.mark.parametrize(
    ("row", "label", "weight"),
    [
        ({"new": 1, "a": "text"}, "new class", 1),
        ({"new": "text", "a": [1]}, "new class", 1),
        ({"new": 1}, None, 1),
        ({"new": 1}, math.nan, 1),
        ({"new": 1}, ["yes"], 1),
        ({"new": 1}, "new class", -1),
        ({"new": 1}, "new class", math.nan),
        ({"new": 1, None: 2}, "new class", 1),
    ],
)
def test_rejected_row_does_not_modify_state(create_model, row, label, weight):
    rows, labels, _ = generate_evolving_stream(100)
    model = create_model()
    model.learn_many(rows, labels)
    snapshot_before = serialize_model(model)
    with pytest.raises(streamens.BadRecordError):
        model.learn_one(row, label, w=weight)
    with pytest.raises(streamens.BadRecordError, match="row 1: "):
        model.learn_many([{"also new": 1}, row], ["good", label], [1, weight])
    assert serialize_model(model) == snapshot_before


def test_members_may_have_different_class_sets(create_model):
    rng = np.random.default_rng(0)
    model = create_model()
    for classes in ([0, 1], [1, 2], [2]):
        y = rng.choice(classes, 1000)
        X = y[:, None] + rng.normal(0, 0.1, (1000, 2))
        model.learn_many(X, y)
        assert_distribution(model.predict_proba_one({0: 1.0, 1: 1.0}), model.classes)
    assert sorted(model.classes) == [0, 1, 2]


def test_zero_training_error_gives_finite_probabilities(create_model):
    X, y = generate_separable_rows(1000)
    X[:, 0] += 4 * y
    model = create_model()
    for _ in range(3):
        model.learn_many(X, y)
    assert compute_accuracy(model, X, y) > 0.97
    assert np.isfinite(model.predict_proba_many(X)).all()


def test_row_weights_shift_predictions(create_model):
    X, y = generate_separable_rows(3000, noise=0.3)
    unweighted, weighted = create_model(), create_model()
    unweighted.learn_many(X, y)
    weighted.learn_many(X, y, w=np.where(y == 1, 50, 1))
    assert np.mean(weighted.predict_many(X) == 1) > np.mean(unweighted.predict_many(X) == 1) + 0.1


def test_constant_and_missing_features_keep_accuracy(create_model):
    X, y = generate_separable_rows(2000)
    X[:, 2], X[:, 3] = 7.0, np.nan
    model = create_model()
    model.learn_one({3: 1.0}, 0)
    model.learn_many(X, y)
    assert np.isfinite(model.predict_proba_many(X)).all()
    assert compute_accuracy(model, X, y) > 0.85


def test_results_depend_on_seed_and_not_on_hash_seed():
    program = """
import hashlib, sys, streamens
from tests.streams import generate_evolving_stream
rows, labels, weights = generate_evolving_stream(1200)
for name in streamens.MODELS:
    model = streamens.make(name, seed=int(sys.argv[1]))
    model.learn_many(rows, labels, weights)
    print(name, hashlib.sha256(model.predict_proba_many(rows).tobytes()).hexdigest())
"""

    def compute_digests(seed, hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", program, seed]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    first = compute_digests("1", "1")
    assert first == compute_digests("1", "2")
    assert set(first).isdisjoint(compute_digests("2", "1"))
