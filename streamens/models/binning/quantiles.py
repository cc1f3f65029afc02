"""Choosing the bins of one column from a sample of its values."""

import statistics
from typing import NamedTuple

import numpy as np

from streamens.jit.arrays import Float32Array, Int64Array
from streamens.models.binning.arrays import MISSING_BIN, N_BINS

# Edges are denser in the tails, where rare classes tend to be.
_EDGE_RANKS = np.sin(np.pi / 2 * np.linspace(0.02, 0.98, MISSING_BIN - 1)) ** 2
_RANK_GRID = np.linspace(0.002, 0.998, 499)
_NORMAL_SCORES = np.array(list(map(statistics.NormalDist().inv_cdf, _RANK_GRID)))
TOKEN_QUANTILES = 16
MAX_EXACT_TOKENS = 32
MIN_CATEGORY_ROWS = 4


class NumericBins(NamedTuple):
    """Each array has `N_BINS` entries. `examples` holds a value that falls in each bin."""

    edges: Float32Array
    normal_scores: Float32Array
    tokens: Int64Array
    examples: Float32Array


def compute_numeric_bins(sorted_values: Float32Array, origin: float) -> NumericBins:
    """Return quantile bins for ascending values, which are offsets from `origin` and not NaN."""
    count = len(sorted_values)
    starts = np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1
    if len(starts) >= MISSING_BIN:
        # Cut on both sides of a quantile's value only if that value is frequent.
        after = np.searchsorted(starts, _EDGE_RANKS * count).clip(1, len(starts) - 1)
        is_nearer_before = starts[after] + starts[after - 1] > 2 * _EDGE_RANKS * count
        starts = starts[np.unique(after - is_nearer_before)]
    below, above = sorted_values[starts - 1], sorted_values[starts]
    middles = below / 2 + above / 2
    edges = np.full(N_BINS, np.inf, np.float32)
    edges[: len(starts)] = np.where(middles < above, middles, below)

    bounds = np.full(N_BINS + 1, count)
    bounds[0], bounds[1 : len(starts) + 1] = 0, starts
    middle_indices = (bounds[:-1] + bounds[1:]) / 2
    examples = sorted_values[np.minimum(middle_indices.astype(np.int64), count - 1)]
    ranks = middle_indices / count
    tokens = (ranks * TOKEN_QUANTILES).astype(np.int64)
    if len(starts) < MAX_EXACT_TOKENS:
        tokens = (examples + np.float64(origin)).astype(np.float32).view(np.uint32) + np.int64(
            N_BINS
        )
    normal_scores = np.interp(ranks, _RANK_GRID, _NORMAL_SCORES).astype(np.float32)
    return NumericBins(edges, normal_scores, tokens, examples)


def select_frequent_categories(sorted_codes: Float32Array) -> tuple[Int64Array, float]:
    """Return the codes that get their own bin, most frequent first, and the others' fraction."""
    codes, counts = np.unique(sorted_codes.astype(np.int64), return_counts=True)
    order = np.argsort(-counts, kind="stable")[: MISSING_BIN - 1]
    order = order[counts[order] >= MIN_CATEGORY_ROWS]
    return codes[order], 1.0 - counts[order].sum() / len(sorted_codes)
