"""Training samples drawn from the rows of a chunk."""

import numpy as np

from streamens.data.block import Block, create_labelled_block
from streamens.jit.arrays import Float64Array, Int64Array


def reweight_rows(rows: Block, weights: Float64Array) -> Block:
    """Return the rows whose entry in `weights` is positive, with those weights."""
    indices = (weights > 0).nonzero()[0]
    X, w = rows.X.take(indices, axis=0), weights[indices].astype(np.float64, copy=False)
    return create_labelled_block(rows, X, rows.y[indices], w)


def append_rows(rows: Block, X: Float64Array, y: Int64Array, w: Float64Array) -> Block:
    return create_labelled_block(
        rows, np.concatenate([rows.X, X]), np.concatenate([rows.y, y]), np.concatenate([rows.w, w])
    )


def find_present_features(rows: Block) -> Int64Array:
    """Return the columns that have at least one value."""
    return np.flatnonzero(~np.isnan(rows.X).all(axis=0))


def draw_bootstrap(
    weights: Float64Array, rng: np.random.Generator, n_draws: int | None = None
) -> Float64Array:
    """Return each row's count in `n_draws` weighted draws, by default one draw per row."""
    return rng.multinomial(n_draws or len(weights), weights / weights.sum()).astype(np.float64)


def draw_subsample(weights: Float64Array, rng: np.random.Generator, n_draws: int) -> Float64Array:
    """Return `weights` for `n_draws` rows drawn without replacement, and zero for the others."""
    return weights * (rng.permutation(len(weights)) < n_draws)


def undersample_majority(rows: Block, min_draws: int, rng: np.random.Generator) -> Block:
    """Resample the largest class to the size of the second largest, or to `min_draws` rows."""
    counts = np.bincount(rows.y, minlength=2)
    is_majority = rows.y == counts.argmax()
    indices = rng.choice(np.flatnonzero(is_majority), max(np.sort(counts)[-2], min_draws, 1))
    copies = np.bincount(indices, minlength=len(is_majority)) + ~is_majority
    return reweight_rows(rows, copies * rows.w)


def apply_smote(
    rows: Block, ratio: float, n_neighbors: int, max_candidates: int, rng: np.random.Generator
) -> Block:
    """Append up to `ratio` synthetic rows per minority row, interpolated to a nearest neighbor.

    Neighbors are searched among up to `max_candidates` random rows of the class.

    Chawla, Bowyer, Hall and Kegelmeyer, "SMOTE", 2002.
    """
    counts = np.bincount(rows.y)
    n_synthetic = np.minimum(ratio * counts, counts.max() - counts).astype(np.int64) * (counts > 1)
    if not n_synthetic.any():
        return rows
    standardized = _standardize_columns(rows.X[:, ~rows.categorical])
    origins_by_class, targets_by_class = [], []
    for label in np.flatnonzero(n_synthetic):
        class_rows = rng.permutation(np.flatnonzero(rows.y == label))
        selected = class_rows[: n_synthetic[label]]
        candidates = class_rows[:max_candidates]
        distances = np.where(selected[:, None] == candidates, np.inf, 0.0)
        for column in standardized.T:
            distances += (column[selected, None] - column[candidates]) ** 2
        nearest = distances.argsort(axis=1)[:, : min(n_neighbors, len(candidates) - 1)]
        indices = np.arange(n_synthetic[label]) % len(selected)
        neighbor_ranks = rng.integers(nearest.shape[1], size=len(indices))
        origins_by_class.append(selected[indices])
        targets_by_class.append(candidates[nearest[indices, neighbor_ranks]])

    origins, targets = np.concatenate(origins_by_class), np.concatenate(targets_by_class)
    offsets = rng.random((len(origins), 1)) * (rows.X[targets] - rows.X[origins])
    X = rows.X[origins] + np.where(rows.categorical | np.isnan(offsets), 0.0, offsets)
    return append_rows(rows, X, rows.y[origins], rows.w[origins])


def _standardize_columns(X: Float64Array) -> Float64Array:
    """Return z-scores, with 0 for missing values."""
    counts = np.maximum((~np.isnan(X)).sum(axis=0), 1)
    centered = np.nan_to_num(X - np.nansum(X, axis=0) / counts)
    scales = np.maximum(np.sqrt((centered**2).sum(axis=0) / counts), 1e-150)
    standardized: Float64Array = centered / scales
    return standardized
