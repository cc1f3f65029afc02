"""Seeded data streams and model helpers that the tests share."""

import numpy as np
import pandas as pd

from streamens.models.persistence import get_model_state
from streamens.storage import container


def generate_separable_rows(n_rows, seed=0, n_features=4, noise=0.0):
    """Return `(X, y)`, where y is `X[:, 0] > 0`, flipped with probability `noise`."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    return X, ((X[:, 0] > 0) ^ (rng.random(n_rows) < noise)).astype(int)


def generate_evolving_stream(n_rows, seed=0):
    """Return `(rows, labels, weights)` with a changing schema and one abrupt concept drift."""
    rng = np.random.default_rng(seed)
    rows, labels, weights = [], [], []
    for index in range(n_rows):
        progress = index / n_rows
        row = {"a": rng.normal(), "b": rng.normal(), "colour": f"c{rng.integers(3 + index // 20)}"}
        label = "yes" if (row["a"] > 0) == (progress < 0.6) else "no"
        if progress > 0.3:
            row["late"] = rng.exponential()
            label = "rare" if row["late"] > 2 else label
        if progress > 0.5:
            row["shape"] = str(rng.choice(["round", "flat"]))
        if progress > 0.8 or rng.random() < 0.1:
            del row["b"]
        if rng.random() < 0.05:
            row["colour"] = None
        rows.append(row)
        labels.append(label)
        weights.append(float(rng.choice([0.0, 0.5, 1.0, 1.0, 1.0, 3.0])))
    return rows, labels, weights


def convert_to_dicts(X):
    return pd.DataFrame(X).to_dict("records")


def run_row_loop(model, rows, labels, weights=None):
    """Predict and then learn one row at a time, and return each row's probabilities."""
    probabilities = []
    for row, label, weight in zip(rows, labels, weights or [1.0] * len(rows), strict=True):
        probabilities.append(model.predict_proba_one(row))
        model.learn_one(row, label, w=weight)
    return probabilities


def serialize_model(model):
    return container.encode({"model": get_model_state(model)})


def compute_accuracy(model, X, y):
    return np.mean(model.predict_many(X) == y)
