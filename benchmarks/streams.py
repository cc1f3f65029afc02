"""Seeded synthetic streams. Unless stated otherwise, each is a frame with `label` last."""

import numpy as np
import pandas as pd

CONCEPT_ROWS = 20_000


def generate_linear_drift(row_count, feature_count=10, class_count=2, seed=0):
    """Return (X, y) for a linear concept that is redrawn every `CONCEPT_ROWS` rows.

    Only the first ten features are informative, and 5% of the labels are random.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count)).round(4)
    y = np.empty(row_count, np.int64)
    for start in range(0, row_count, CONCEPT_ROWS):
        rows = slice(start, start + CONCEPT_ROWS)
        weights = rng.normal(size=(min(feature_count, 10), class_count))
        y[rows] = (X[rows, :10] @ weights).argmax(axis=1)
    y = np.where(rng.random(row_count) < 0.05, rng.integers(class_count, size=row_count), y)
    return pd.DataFrame(X).add_prefix("x"), pd.Series(y, name="label")


def _create_frame(X, y):
    return pd.DataFrame(X).add_prefix("x").assign(label=np.asarray(y, int))


def _flip_labels(rng, y, probability):
    return y ^ (rng.random(len(y)) < probability)


def _format_categories(codes, prefix="v"):
    return np.char.add(prefix, codes.astype(str))


def generate_rotating_hyperplane(rng):
    """Fast gradual drift: a hyperplane whose normal vector follows a random walk."""
    X, normals = rng.normal(size=(10_000, 8)), np.empty((10_000, 8))
    normal = rng.normal(size=8)
    for row in range(len(X)):
        normals[row] = normal = 0.998 * normal + 0.063 * rng.normal(size=8)
    return _create_frame(X, _flip_labels(rng, (X * normals).sum(axis=1) > 0, 0.05))


def generate_switching_boxes(rng):
    """Fast abrupt drift: a new threshold rule on two features every 250 rows."""
    X = rng.random((10_000, 5))
    y = []
    for segment in np.split(X, 40):
        first, second = rng.choice(5, 2, replace=False)
        y.append(((segment[:, first] > 0.3) & (segment[:, second] > 0.3)) ^ (rng.random() < 0.5))
    return _create_frame(X, _flip_labels(rng, np.concatenate(y), 0.05))


def generate_moving_clusters(rng):
    """Random RBF: eight Gaussian clusters of four classes that move fast in the unit cube.

    Each centre moves a third of the clusters' standard deviation per row, and reflects off the
    cube's faces.
    """
    row_count, cluster_count, feature_count, standard_deviation = 20_000, 8, 5, 0.03
    origins = rng.random((cluster_count, feature_count))
    velocities = rng.normal(size=(cluster_count, feature_count))
    velocities *= standard_deviation / 3 / np.linalg.norm(velocities, axis=1, keepdims=True)
    clusters = rng.integers(cluster_count, size=row_count)
    unbounded_centres = origins[clusters] + np.arange(row_count)[:, None] * velocities[clusters]
    centres = 1 - np.abs(unbounded_centres % 2 - 1)
    return _create_frame(centres + rng.normal(0, standard_deviation, centres.shape), clusters % 4)


def generate_category_rules(rng):
    """The label is a lookup table over three of eight categorical features, redrawn twice."""
    codes = rng.integers(5, size=(12_000, 8))
    tables = rng.random((3, 5, 5, 5)) < 0.5
    y = tables[np.arange(len(codes)) // 4000, *codes[:, :3].T]
    return _create_frame(_format_categories(codes), _flip_labels(rng, y, 0.05))


def generate_category_pairs(rng):
    """The XOR of two categorical features of 20 values each, with two numeric noise features."""
    first, second = rng.integers(20, size=(2, 10_000))
    y = (rng.random(20) < 0.5)[first] ^ (rng.random(20) < 0.4)[second]
    columns = [*map(_format_categories, (first, second)), rng.random(len(y)), rng.random(len(y))]
    return _create_frame(dict(enumerate(columns)), y)


def generate_categorical_trees(rng):
    """A random tree of depth 2 to 4 over 20 categorical features, with 10% of labels flipped.

    The tree is redrawn halfway through the stream.
    """
    row_count, feature_count, category_count = 40_000, 20, 4
    codes = rng.integers(category_count, size=(row_count, feature_count))
    y = np.empty(row_count, bool)

    def label_subtree(rows, split_features):
        depth = len(split_features)
        if depth == 4 or (depth >= 2 and rng.random() < 0.5):
            y[rows] = rng.random() < 0.5
            return
        feature = rng.choice(np.setdiff1d(np.arange(feature_count), split_features))
        for category in range(category_count):
            label_subtree(rows[codes[rows, feature] == category], [*split_features, feature])

    for rows in np.split(np.arange(row_count), 2):
        label_subtree(rows, [])
    return _create_frame(_format_categories(codes), _flip_labels(rng, y, 0.1))


def _generate_gaussian_classes(rng, row_count, class_count, standard_deviation):
    y = rng.integers(class_count, size=row_count)
    centres = rng.normal(size=(class_count, 10))
    return _create_frame(centres[y] + rng.normal(0, standard_deviation, (row_count, 10)), y)


def generate_many_classes(rng):
    return _generate_gaussian_classes(rng, 6000, 50, 0.8)


def generate_short_gaussian_stream(rng):
    return _generate_gaussian_classes(rng, 300, 3, 1.5)


def generate_short_rule_stream(rng):
    X = rng.random((400, 6))
    y = (X[:, 0] > 0.7) | ((X[:, 1] > 0.5) & (X[:, 2] < 0.6))
    return _create_frame(X, _flip_labels(rng, y, 0.05))


def generate_stationary_tree(rng):
    """No drift: a tree of depth 2, with 20% of labels flipped."""
    X = rng.normal(size=(20_000, 8))
    y = np.where(X[:, 0] > 0.3, X[:, 1] > 0, X[:, 2] < 0.5)
    return _create_frame(X, _flip_labels(rng, y, 0.2))


def generate_stationary_friedman(rng):
    """No drift: Friedman's first function, thresholded at its median."""
    X = rng.random((20_000, 10))
    target = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2
    target += 10 * X[:, 3] + 5 * X[:, 4] + rng.normal(size=len(X))
    return _create_frame(X, target > np.median(target))


def generate_rare_positives(rng):
    """0.5% of the rows are positive, in two clusters that drift both gradually and abruptly."""
    X, y = rng.normal(size=(60_000, 8)), rng.random(60_000) < 0.005
    progress = np.flatnonzero(y) / len(y) * 3
    endpoints = rng.normal(0, 1.3, (2, 3, 2, 8))
    start, stop = endpoints[:, progress.astype(int), rng.integers(2, size=len(progress))]
    X[y] = 0.6 * X[y] + start + 0.5 * (progress % 1)[:, None] * (stop - start)
    return _create_frame(X, y)


def generate_rare_positives_with_ids(rng):
    """The rows of `generate_rare_positives`, with two id columns independent of the label."""
    frame = generate_rare_positives(rng)
    for name, id_count in (("card_id", 20_000), ("device_id", 5000)):
        ids = _format_categories(rng.integers(id_count, size=len(frame)), prefix=name[0])
        frame.insert(frame.shape[1] - 1, name, ids)
    return frame


# Keyed by the stream's name in the result tables.
def generate_rare_rules(rng):
    """0.5% of the rows are positive, by stationary rules over skewed numbers and categories."""
    row_count = 150_000
    frame = pd.DataFrame(rng.lognormal(size=(row_count, 10))).add_prefix("x")
    country, merchant = rng.zipf(1.6, size=row_count) % 40, rng.zipf(1.2, size=row_count) % 3000
    risk = (
        0.0012
        + 0.5 * ((frame["x0"] > 6) & (frame["x1"] < 0.4))
        + 0.3 * ((frame["x2"] > 4) & (frame["x3"] > 2) & (country % 3 == 0))
        + 0.1 * ((rng.random(3000) < 0.01)[merchant] & (frame["x0"] > 1))
    )
    return frame.assign(
        country=_format_categories(country),
        merchant=_format_categories(merchant),
        label=(rng.random(row_count) < risk).astype(int),
    )


ACCURACY_STREAMS = {
    "turning plane": generate_rotating_hyperplane,
    "switching boxes": generate_switching_boxes,
    "moving clusters": generate_moving_clusters,
    "category rules": generate_category_rules,
    "category pairs": generate_category_pairs,
    "categorical trees": generate_categorical_trees,
    "many classes": generate_many_classes,
    "few rows": generate_short_gaussian_stream,
    "few rows of rules": generate_short_rule_stream,
    "steady noise": generate_stationary_tree,
    "steady curve": generate_stationary_friedman,
}
IMBALANCED_STREAMS = {
    "rare rules": generate_rare_rules,
    "rare positives": generate_rare_positives,
    "rare positives with ids": generate_rare_positives_with_ids,
}
