"""Print the results of docs/published.md: `python -m benchmarks.published STREAMS_DIRECTORY`."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import streamens

SEEDS = range(3)
PAPER_PARAMETERS: dict[str, Any] = {"open_chunk": False, "calibrate": False}
CLASSES_BY_CHUNK = ([1, 2, 5, 6, 9], [2, 3, 6, 7], [0, 3, 7, 8], [0, 1, 4, 5, 8, 9])


def print_mean_metrics(title: str, runs: list[Any]) -> None:
    """Print the mean over `runs` of one or more metrics, in percent."""
    print(title, np.round(100 * np.mean(runs, axis=0), 2), flush=True)


def measure_holdout_accuracy(
    name: str, X: Any, y: Any, train_count: int, **parameters: Any
) -> list[float]:
    """Train on the first `train_count` rows, and return each seed's accuracy on the others."""
    scores = []
    for seed in SEEDS:
        model = streamens.make(name, seed=seed, calibrate=False, **parameters)
        model.learn_many(X[:train_count], y[:train_count])
        scores.append(np.mean(model.predict_many(X[train_count:]) == y[train_count:]))
    return scores


def report_weather(directory: Path) -> None:
    frame = pd.read_csv(directory / "weather.csv")
    y = frame.pop("label").to_numpy()
    rain_label = pd.Series(y).value_counts().idxmin()
    for name in ("learnpp-nse", "learnpp-cds", "learnpp-nie"):
        model = streamens.make(
            name, seed=1, member="cart", chunk_size=120, prune="none", **PAPER_PARAMETERS
        )
        predicted_rain = model.predict_learn_many(frame.to_numpy(), y)[120:] == rain_label
        actual_rain = y[120:] == rain_label
        f1 = 2 * np.sum(predicted_rain & actual_rain) / (predicted_rain.sum() + actual_rain.sum())
        print_mean_metrics(
            f"weather {name}: accuracy, F1, recall",
            [[np.mean(predicted_rain == actual_rain), f1, predicted_rain[actual_rain].mean()]],
        )


def report_new_classes() -> None:
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    for classes in reversed(CLASSES_BY_CHUNK):
        # Chunks are drawn from the first 1,400 rows, and the rest are the test set.
        rng = np.random.default_rng(classes)
        chunk = rng.choice(order[-1797:-397][np.isin(y[order[-1797:-397]], classes)], 250, False)
        order = np.concatenate([chunk, order])
    rows = np.concatenate([order[:1000], order[-397:]])
    settings: list[tuple[str, dict[str, Any]]] = [
        ("learnpp-nc", {}),
        ("learnpp-nc", {"remember": 0}),
        ("learnpp", {}),
        ("learnpp", {"member": "linear"}),
    ]
    for name, parameters in settings:
        print_mean_metrics(
            f"digits {name} {parameters}",
            measure_holdout_accuracy(name, X[rows], y[rows], 1000, **parameters),
        )


def report_missing_features_and_fusion() -> None:
    X, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(y))
    X, y = X[order], y[order]
    X_missing = np.where(rng.random(X.shape) < 0.3, np.nan, X)
    X_imputed = np.where(np.isnan(X_missing), np.nanmean(X_missing[:1250], axis=0), X_missing)
    for strict in (False, True):
        print_mean_metrics(
            f"missing, {strict=}",
            measure_holdout_accuracy("learnpp-mf", X_missing, y, 1250, strict=strict),
        )
    for name in ("learnpp", "learnpp-mf"):
        print_mean_metrics(f"imputed {name}", measure_holdout_accuracy(name, X_imputed, y, 1250))
    sources = np.arange(64).reshape(4, 16).tolist()
    print_mean_metrics(
        "fusion", measure_holdout_accuracy("learnpp-fusion", X, y, 1250, sources=sources)
    )
    for source in sources:
        print_mean_metrics(
            f"source from pixel {source[0]}",
            measure_holdout_accuracy("learnpp", X[:, source], y, 1250),
        )


def report_recurring_concepts() -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 6))
    normals = rng.normal(size=(4, 6))[np.arange(len(X)) // 5000 % 4]
    y = ((X * normals).sum(axis=1) > 0) ^ (rng.random(len(X)) < 0.05)
    for parameters in ({}, {"prune": "none"}, {"prune": "age", "archive_size": 0}):
        model = streamens.make("learnpp-nse", seed=1, **PAPER_PARAMETERS, **parameters)
        print_mean_metrics(
            f"recurring {parameters}", [np.mean(model.predict_learn_many(X, y) == y)]
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.published", description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory that contains weather.csv")
    report_weather(parser.parse_args().directory)
    report_new_classes()
    report_missing_features_and_fusion()
    report_recurring_concepts()


if __name__ == "__main__":
    main()
