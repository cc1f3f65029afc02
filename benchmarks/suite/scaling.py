"""The speedup from a second thread, and the cost of ten times the rows, features or classes."""

import statistics

import streamens
from benchmarks.measurement import time_call
from benchmarks.reporting import print_table
from benchmarks.streams import generate_linear_drift

BASELINE_SHAPE = {"row_count": 30_000, "feature_count": 20, "class_count": 5}


def _time_best_of_three(name, X, y, **parameters):
    """Return the shortest duration of three identical runs, and one of the trained models."""
    models = [streamens.make(name, seed=1, **parameters) for _ in range(3)]
    return min(time_call(lambda: model.predict_learn_many(X, y)) for model in models), models[0]


def measure_thread_speedup(inputs, targets):
    rows, speedups = [], []
    for dataset in inputs:
        X, y = dataset.read_first_frame()
        (serial_seconds, serial_model), (parallel_seconds, parallel_model) = (
            _time_best_of_three("forest", X, y, n_models=100, n_jobs=count) for count in (1, 2)
        )
        assert serial_model.predict_proba_many(X).equals(parallel_model.predict_proba_many(X))
        speedups.append(serial_seconds / parallel_seconds)
        rows.append([dataset.name, f"{len(y) / serial_seconds:,.0f}", f"{speedups[-1]:.2f}"])
    print_table(["100 trees", "rows a second on one thread", "speedup on two"], rows)
    mean_speedup = statistics.geometric_mean(speedups)
    targets.check_bounds("the speedup from two threads", mean_speedup, minimum=1.6)


def measure_input_scaling(names, targets):
    rows, max_ratio = [], 0.0
    for name in names:
        X, y = generate_linear_drift(**BASELINE_SHAPE)
        baseline_seconds, baseline_model = _time_best_of_three(name, X, y)
        rows.append([f"`{name}`"])
        for dimension, count in BASELINE_SHAPE.items():
            X, y = generate_linear_drift(**BASELINE_SHAPE | {dimension: 10 * count})
            seconds, model = _time_best_of_three(name, X, y)
            ratios = seconds / baseline_seconds, model.n_bytes / baseline_model.n_bytes
            rows[-1].append("{:.1f} and {:.1f}".format(*ratios))
            max_ratio = max(max_ratio, *ratios)
    print_table(
        ["times the seconds and bytes, with ten times the", "rows", "features", "classes"], rows
    )
    targets.check_bounds("the largest cost ratio for ten times the input", max_ratio, maximum=12)
