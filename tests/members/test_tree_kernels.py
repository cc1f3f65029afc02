"""The compiled split search, traversal and pruning of trees, against reference implementations."""

import numba
import numpy as np
import pytest

from streamens.members.tree.arrays import DETAIL_DTYPE, NODE_DTYPE, allocate_leaf_sample, goes_right
from streamens.members.tree.pruning import prune_stale_leaves
from streamens.members.tree.split_search import search_split
from streamens.members.tree.traversal import find_leaf

search_split_compiled = numba.njit(lambda *arguments: search_split(*arguments))


def compute_gini_gain(labels, weights, is_right):
    def compute_purity(rows):
        counts = np.bincount(labels[rows], weights[rows], minlength=3)
        return (counts**2).sum() / counts.sum() if rows.any() else 0

    return (
        compute_purity(is_right) + compute_purity(~is_right) - compute_purity(is_right | ~is_right)
    )


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_search_split_matches_gain_of_exhaustive_search(seed, categorical):
    rng = np.random.default_rng(seed)
    window = rng.integers(6, size=(256, 3)).astype(float)
    window[rng.random((256, 3)) < 0.1] = np.nan
    true_concept = np.isin(window[:, 1], [0, 2, 5]) if categorical else window[:, 1] > 2
    labels = (true_concept ^ (rng.random(256) < 0.1)).astype(int)
    weights = rng.uniform(0.5, 2, 256)
    sample = allocate_leaf_sample(3, 2)
    sample.steps[:256], sample.labels[:256], sample.weights[:256] = range(256), labels, weights
    search_split_compiled(sample, 256, window, np.full(3, categorical), np.ones(3, bool), 1.0, seed)

    best_split = sample.best_split[0]
    is_right = np.array(
        [goes_right(best_split, best_split, value) for value in window[:, best_split.feature]]
    )
    subsets = [[value for value in range(6) if mask >> value & 1] for mask in range(64)]
    right_value_sets = subsets if categorical else [range(low, 6) for low in range(7)]
    expected = max(
        compute_gini_gain(
            labels, weights, np.isin(column, right_values) | (np.isnan(column) & missing_right)
        )
        for column in window.T
        for right_values in right_value_sets
        for missing_right in (False, True)
    )
    assert compute_gini_gain(labels, weights, is_right) == pytest.approx(expected)


def create_random_tree(rng):
    nodes = np.zeros(41, NODE_DTYPE)
    for left in range(1, 41, 2):
        nodes["left_child"][rng.choice(np.flatnonzero(nodes["left_child"][:left] == 0))] = left
    return nodes, np.zeros(41, DETAIL_DTYPE)


@numba.njit
def find_leaves_compiled(nodes, details, rows):
    row_nodes = np.full(len(rows), 7, np.uint32)
    return [find_leaf(nodes, goes_right, details, rows, row, row_nodes) for row in range(len(rows))]


@pytest.mark.parametrize("n_rows", [1, 4, 7, 128])
def test_interleaved_traversal_matches_recursive_traversal(n_rows):
    rng = np.random.default_rng(n_rows)
    nodes, details = create_random_tree(rng)
    # Leaves get split fields too, because a reused node keeps those of its earlier split.
    for field, bound in (("feature", 3), ("threshold", 8), ("missing_right", 2), ("by_subset", 2)):
        nodes[field] = rng.integers(bound, size=41)
    details["right_subset"] = rng.integers(256, size=41)
    rows = np.where(rng.random((n_rows, 3)) < 0.1, np.nan, rng.integers(8, size=(n_rows, 3)))

    def find_reference_leaf(row, node=0):
        threshold, left, feature, missing_right, by_subset = nodes[node].tolist()
        if not left:
            return node
        if np.isnan(row[feature]):
            return find_reference_leaf(row, left + missing_right)
        in_right_subset = details[node].right_subset >> int(row[feature]) & 1
        return find_reference_leaf(
            row, left + (in_right_subset if by_subset else row[feature] > threshold)
        )

    assert find_leaves_compiled(nodes, details, rows) == list(map(find_reference_leaf, rows))


prune_compiled = numba.njit(lambda *arguments: prune_stale_leaves(*arguments))


@pytest.mark.parametrize("seed", range(10))
def test_pruning_keeps_recent_leaves_in_order_and_updates_depths(seed):
    rng = np.random.default_rng(seed)
    nodes, details = create_random_tree(rng)
    details["last_row_end"] = rng.permutation(41) + 1
    probabilities = np.tile(details["last_row_end"][:, None, None], (1, 2, 2)).astype(np.float32)

    def list_leaves(node=0, depth=0):
        left = nodes[node].left_child
        if not left:
            return [(probabilities[node, 1, 1], depth, details[node].depth)]
        return list_leaves(left, depth + 1) + list_leaves(left + 1, depth + 1)

    expected_leaf_ids = [leaf_id for leaf_id, *_ in list_leaves() if leaf_id > 20]
    n_nodes = prune_compiled(nodes, details, probabilities, 41, 20, np.empty(41, np.int64))
    assert [leaf_id for leaf_id, *_ in list_leaves()] == expected_leaf_ids
    assert n_nodes == 2 * len(expected_leaf_ids) - 1
    assert all(depth == stored_depth for _, depth, stored_depth in list_leaves())
