"""Compare the resampled models with scikit-learn in batch: `python -m benchmarks.batch`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from river import datasets
from sklearn import ensemble
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.neighbors import KNeighborsClassifier

import streamens

type Split = tuple[Any, Any, Any, Any]  # X_train, y_train, X_test, y_test
SEED_COUNT = 20
PEERS: dict[str, Callable[[], Any]] = {
    "random-forest": lambda: ensemble.RandomForestClassifier(100, random_state=0),
    "bagging": lambda: ensemble.BaggingClassifier(n_estimators=50, random_state=0),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=50, random_state=0),
}


def generate_twonorm(row_count: int, rng: np.random.Generator) -> tuple[Any, Any]:
    y = rng.integers(2, size=row_count)
    return rng.normal(size=(row_count, 20)) + (2 * y[:, None] - 1) * 2 / np.sqrt(20), y


def iter_twonorm_splits(
    corrupt_rows: Callable[..., Any] | None = None, outlier_fraction: float = 0.0
) -> Iterator[Split]:
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        X, y = generate_twonorm(300, rng)
        if corrupt_rows:
            is_outlier = rng.random(len(y)) < outlier_fraction
            X[is_outlier] = corrupt_rows(X[is_outlier], rng)
        yield X, y, *generate_twonorm(3000, rng)


def iter_cross_validation_splits(X: Any, y: Any) -> Iterator[Split]:
    for train_rows, test_rows in RepeatedStratifiedKFold(n_repeats=2, random_state=0).split(X, y):
        yield X[train_rows], y[train_rows], X[test_rows], y[test_rows]


def load_river_dataset(dataset: Any) -> tuple[Any, Any]:
    rows, labels = zip(*dataset, strict=True)
    return pd.DataFrame(rows).to_numpy(float), np.array(labels)


def score_streamens_model(name: str, splits: list[Split], **parameters: Any) -> float:
    scores = []
    for seed, (X, y, X_test, y_test) in enumerate(splits):
        model = streamens.make(name, seed=seed, chunk_size=len(y), calibrate=False, **parameters)
        model.learn_many(X, y)
        scores.append(np.mean(model.predict_many(X_test) == y_test))
    return 100 * float(np.mean(scores))


def score_sklearn_peer(name: str, splits: list[Split]) -> float:
    scores = [PEERS[name]().fit(X, y).score(X_test, y_test) for X, y, X_test, y_test in splits]
    return 100 * float(np.mean(scores))


OUTLIER_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "ten times as wide": lambda X, rng: rng.normal(0, 10, X.shape),
    "mirrored and five times as far": lambda X, rng: -5 * X,
    "shifted by 10": lambda X, rng: X + 10,
}


def main() -> None:
    splits_by_dataset = {
        "twonorm": list(iter_twonorm_splits()),
        "breast cancer": list(iter_cross_validation_splits(*load_breast_cancer(return_X_y=True))),
        "wine": list(iter_cross_validation_splits(*load_wine(return_X_y=True))),
        "digits": list(iter_cross_validation_splits(*load_digits(return_X_y=True))),
        "phishing": list(iter_cross_validation_splits(*load_river_dataset(datasets.Phishing()))),
    }
    for title, splits in splits_by_dataset.items():
        cells = []
        for name in (*PEERS, "double-bagging", "pasting"):
            peer_text = f" / {score_sklearn_peer(name, splits):.1f}" if name in PEERS else ""
            cells.append(f"{name} {score_streamens_model(name, splits):.1f}{peer_text}")
        print(title, *cells, sep=" | ", flush=True)
    for title, corrupt_rows in OUTLIER_TRANSFORMS.items():
        splits = list(iter_twonorm_splits(corrupt_rows, 0.05))
        selective_accuracy = score_streamens_model("selective-bagging", splits, member="lda")
        bagging_accuracy = score_streamens_model("bagging", splits, member="lda")
        print(
            f"5% outliers, {title}: "
            f"selective {selective_accuracy:.1f}, bagging {bagging_accuracy:.1f}",
            flush=True,
        )
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 5)), rng.integers(2, size=2000)
    for model in (KNeighborsClassifier(1), "random-forest"):
        estimate = streamens.estimate_error(model, X, y)
        print(
            f"random labels, {model}: "
            f".632 {estimate.point632:.3f}, .632+ {estimate.point632_plus:.3f}"
        )


if __name__ == "__main__":
    main()
