"""A pool of incremental decision trees whose leaves hold decaying class probabilities."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    Index,
    Int64Array,
    StructuredArray,
    UInt32Array,
)
from streamens.jit.compilation import jit_inline, jit_noinline
from streamens.jit.randomness import mix_seed
from streamens.members.pool import SEGMENT_ROWS, Shape, compute_category_capacity
from streamens.members.tree.arrays import (
    CATEGORY_BITS,
    DETAIL_DTYPE,
    FAST,
    LINK_DTYPE,
    MAX_SAMPLE_ROWS,
    NODE_DTYPE,
    PROBABILITY_EPSILON,
    SLOW,
    TREE_DTYPE,
    LeafSample,
    TreeSettings,
    allocate_leaf_sample,
    compute_node_limit,
    get_category_bit,
    get_ring_slot,
    goes_right,
)
from streamens.members.tree.categories import encode_category, update_category_profile
from streamens.members.tree.pruning import prune_stale_leaves
from streamens.members.tree.split_search import search_split
from streamens.members.tree.traversal import ROOT, find_leaf, traverse_to_leaf
from streamens.storage.arrays import Stored

PROFILE_BYTES = 1 << 20
BLEND_DECAY = 0.998
MAX_BACKOFF_EXPONENT = 6


class _Scratch(NamedTuple):
    rows: Float64Array  # (SEGMENT_ROWS, features): the segment, with categories encoded
    row_nodes: UInt32Array  # (members, SEGMENT_ROWS): the node that each row has reached
    new_indices: Int64Array  # (nodes,): for pruning
    sample: LeafSample


class TreePool(NamedTuple):
    """Incremental trees. See `Pool` for the methods, and `tree.arrays` for the record dtypes."""

    feature_mask: Annotated[BoolArray, Stored("feature_mask")]  # (members, features)
    trees: Annotated[StructuredArray, Stored("trees")]  # TREE_DTYPE (members,)
    nodes: Annotated[StructuredArray, Stored("nodes")]  # NODE_DTYPE (members, nodes)
    details: Annotated[StructuredArray, Stored("details")]  # DETAIL_DTYPE (members, nodes)
    # (members, nodes, 2, classes): the third axis is SLOW or FAST
    class_probabilities: Annotated[Float32Array, Stored("class_probabilities")]
    links: Annotated[StructuredArray, Stored("links")]  # LINK_DTYPE (members, window rows)
    # (window rows, features): a ring buffer, indexed by `get_ring_slot`
    window: Annotated[Float64Array, Stored("window")]
    window_labels: Annotated[Int64Array, Stored("window_labels")]  # (window rows,)
    # (1,): rows before this step were discarded when the window was shortened
    window_start_step: Annotated[Int64Array, Stored("window_start_step")]
    category_profiles: Annotated[Float32Array, Stored("category_profiles")]  # (categories, classes)
    # (categories,): the subset mask bit + 1, or 0 for a category that has not been learned
    category_bits: Annotated[Int64Array, Stored("category_bits")]
    category_bit_counts: Annotated[Int64Array, Stored("category_bit_counts")]  # (features,)
    settings: TreeSettings
    scratch: _Scratch

    def prepare_segment(self, segment: Block, step: int) -> None:
        for row in range(len(segment.y)):
            values = self.scratch.rows[row]
            for feature in range(len(segment.categorical)):
                value = segment.X[row, feature]
                if segment.categorical[feature] and value == value:
                    value = _encode_and_learn_category(self, segment, row, feature)
                values[feature] = value
            if segment.y[row] != NO_LABEL:
                slot = get_ring_slot(step, self.window)
                self.window_labels[slot] = segment.y[row]
                for feature in range(self.window.shape[1]):
                    self.window[slot, feature] = values[feature]
                step += 1

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        nodes, details = self.nodes[member], self.details[member]
        rows, row_nodes = self.scratch.rows[: len(segment.y)], self.scratch.row_nodes[member]
        leaf = find_leaf(nodes, goes_right, details, rows, row, row_nodes)
        tree, probabilities = self.trees[member], self.class_probabilities[member, leaf]
        blend = np.float32(
            min(max(tree.blend_numerator / (tree.blend_denominator + 1.0), 0.0), 1.0)
        )
        for label in range(count_classes(segment)):
            out[label] = probabilities[SLOW, label] + blend * (
                probabilities[FAST, label] - probabilities[SLOW, label]
            )
        return bool(details[leaf].slow_weight > 0.0)

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        self.links[member, get_ring_slot(step, self.window)].weight = weight
        if weight > 0.0:
            _learn_in_leaf(
                self, member, self.scratch.row_nodes[member, row], segment, step, random_seed
            )

    def reset_member(
        self, member: int, segment: Block, n_recent: int, step: int, random_seed: int
    ) -> None:
        nodes, details = self.nodes[member], self.details[member]
        self.trees[member].n_splits = 0
        self.scratch.row_nodes[member] = 0
        _reset_leaf(self, member, 0, 0)
        for past_step in range(max(step - n_recent, _get_oldest_step(self, step)), step):
            slot = get_ring_slot(past_step, self.window)
            if self.links[member, slot].weight > 0.0:
                leaf = traverse_to_leaf(nodes, goes_right, details, ROOT, self.window[slot])
                _learn_in_leaf(
                    self, member, leaf, segment, past_step, mix_seed(random_seed, past_step)
                )


def allocate_tree_pool(shape: Shape, settings: TreeSettings) -> TreePool:
    n_nodes = min(settings.max_nodes, compute_node_limit(shape.n_rows))
    # A segment is written to the window before any tree learns it, so it needs extra capacity.
    n_rows = min(settings.max_row_age + SEGMENT_ROWS, shape.n_rows)
    n_categories = compute_category_capacity(shape, PROFILE_BYTES)
    return TreePool(
        feature_mask=np.zeros((shape.n_members, shape.n_features), np.bool_),
        trees=np.zeros(shape.n_members, TREE_DTYPE),
        nodes=np.zeros((shape.n_members, n_nodes), NODE_DTYPE),
        details=np.zeros((shape.n_members, n_nodes), DETAIL_DTYPE),
        class_probabilities=np.zeros((shape.n_members, n_nodes, 2, shape.n_classes), np.float32),
        links=np.zeros((shape.n_members, n_rows), LINK_DTYPE),
        window=np.full((n_rows, shape.n_features), np.nan),
        window_labels=np.zeros(n_rows, np.int64),
        window_start_step=np.zeros(1, np.int64),
        category_profiles=np.zeros((n_categories, shape.n_classes), np.float32),
        category_bits=np.zeros(n_categories, np.int64),
        category_bit_counts=np.zeros(shape.n_features, np.int64),
        settings=settings,
        scratch=_Scratch(
            rows=np.full((SEGMENT_ROWS, shape.n_features), np.nan),
            row_nodes=np.zeros((shape.n_members, SEGMENT_ROWS), np.uint32),
            new_indices=np.empty(n_nodes, np.int64),
            sample=allocate_leaf_sample(shape.n_features, shape.n_classes),
        ),
    )


@jit_inline
def replace_settings(pool: TreePool, settings: TreeSettings) -> TreePool:
    """Return `pool` with other `settings`, which must have the same node and window limits."""
    fields: Any = pool[:-2] + (settings, pool.scratch)  # noqa: RUF005 (numba lacks star unpacking)
    return TreePool(*fields)


@jit_inline
def _encode_and_learn_category(pool: TreePool, segment: Block, row: int, feature: int) -> float:
    """Return the row's encoded category, then update its profile if the row is labelled."""
    code = int(segment.X[row, feature])
    value = encode_category(
        pool.category_profiles, pool.category_bits, code, count_classes(segment)
    )
    if value == value and pool.category_bit_counts[feature] <= pool.settings.plain_categories:
        value = float(get_category_bit(value))
    if segment.y[row] != NO_LABEL and code < len(pool.category_bits):
        if pool.category_bits[code] == 0:
            pool.category_bit_counts[feature] = min(
                pool.category_bit_counts[feature] + 1, CATEGORY_BITS
            )
            pool.category_bits[code] = pool.category_bit_counts[feature]
        update_category_profile(
            pool.category_profiles[code], count_classes(segment), segment.y[row], segment.w[row]
        )
    return value


@jit_inline
def _get_oldest_step(pool: TreePool, step: int) -> int:
    """Return the step of the oldest window row that may be read after `step` learned rows."""
    return max(step - pool.settings.max_row_age, int(pool.window_start_step[0]))


@jit_inline
def _reset_leaf(pool: TreePool, member: int, leaf: int, depth: int) -> None:
    pool.nodes[member, leaf].left_child = 0
    detail = pool.details[member, leaf]
    detail.last_row_end = detail.error_count = detail.failed_search_count = 0
    detail.slow_weight = detail.fast_weight = 0.0
    detail.depth = depth


@jit_inline
def _add_to_leaf(pool: TreePool, member: int, leaf: Index, n_classes: int, step: int) -> None:
    """Prepend the window row of `step` to the leaf's list, and update the leaf's probabilities."""
    slot = get_ring_slot(step, pool.window)
    link, label = pool.links[member, slot], pool.window_labels[slot]
    detail, probabilities = pool.details[member, leaf], pool.class_probabilities[member, leaf]
    link.previous_offset = (
        min(step + 1 - detail.last_row_end, 1 << 30) if detail.last_row_end else 0
    )
    detail.last_row_end = step + 1
    detail.slow_weight = detail.slow_weight * pool.settings.slow_decay + link.weight
    detail.fast_weight = detail.fast_weight * pool.settings.fast_decay + link.weight
    slow_rate, fast_rate = link.weight / detail.slow_weight, link.weight / detail.fast_weight
    slow_retention, fast_retention = np.float32(1.0) - slow_rate, np.float32(1.0) - fast_rate
    for index in range(n_classes):
        indicator = np.float32(index == label)
        probabilities[SLOW, index] = probabilities[SLOW, index] * slow_retention + (
            indicator * slow_rate + PROBABILITY_EPSILON
        )
        probabilities[FAST, index] = probabilities[FAST, index] * fast_retention + (
            indicator * fast_rate + PROBABILITY_EPSILON
        )


@jit_inline
def _learn_in_leaf(
    pool: TreePool, member: int, leaf: Index, segment: Block, step: int, random_seed: int
) -> None:
    """Learn the window row of `step` in `leaf`, and search for a split after enough errors."""
    label = pool.window_labels[get_ring_slot(step, pool.window)]
    tree = pool.trees[member]
    detail = pool.details[member, leaf]
    probabilities = pool.class_probabilities[member, leaf]
    numerator = probabilities[FAST, label] - probabilities[SLOW, label]
    denominator = np.float32(0.0)
    max_probability = np.float32(0.0)
    for index in range(count_classes(segment)):
        difference = probabilities[FAST, index] - probabilities[SLOW, index]
        numerator -= probabilities[SLOW, index] * difference
        denominator += difference * difference
        max_probability = max(max_probability, probabilities[SLOW, index])
    tree.blend_numerator = tree.blend_numerator * BLEND_DECAY + numerator + 1e-100
    tree.blend_denominator = tree.blend_denominator * BLEND_DECAY + denominator + 1e-100
    # Only errors trigger a split search, so an accurate leaf never pays for one.
    detail.error_count += probabilities[SLOW, label] < max_probability

    _add_to_leaf(pool, member, leaf, count_classes(segment), step)
    if detail.error_count >= pool.settings.grace << detail.failed_search_count:
        detail.error_count = 0
        _try_split_leaf(pool, member, leaf, segment, step, random_seed)


@jit_noinline
def _try_split_leaf(
    pool: TreePool, member: int, leaf: Index, segment: Block, step: int, random_seed: int
) -> None:
    """Split `leaf` if a split reaches `min_merit`. At a size limit, prune the tree instead.

    Each failed search doubles the leaf's error threshold and its sample size.
    """
    settings, sample = pool.settings, pool.scratch.sample
    tree, detail = pool.trees[member], pool.details[member, leaf]
    n_nodes = 2 * tree.n_splits + 1
    if n_nodes + 2 > settings.max_nodes or detail.depth >= settings.max_depth:
        if step - tree.last_prune_step >= settings.max_nodes:
            tree.last_prune_step = step
            n_nodes = prune_stale_leaves(
                pool.nodes[member],
                pool.details[member],
                pool.class_probabilities[member],
                n_nodes,
                step - settings.max_row_age,
                pool.scratch.new_indices,
            )
            tree.n_splits = n_nodes // 2
            pool.scratch.row_nodes[member] = 0
        return
    if n_nodes + 2 > compute_node_limit(step):
        return

    n_rows = _collect_leaf_rows(
        pool, member, step, settings.sample_rows << detail.failed_search_count
    )
    merit = search_split(
        sample,
        n_rows,
        pool.window,
        segment.categorical,
        pool.feature_mask[member],
        settings.feature_fraction,
        random_seed,
    )
    if merit >= settings.min_merit:
        _apply_split(pool, member, leaf, n_rows, count_classes(segment))
    else:
        detail.failed_search_count = min(detail.failed_search_count + 1, MAX_BACKOFF_EXPONENT)


@jit_inline
def _collect_leaf_rows(pool: TreePool, member: int, step: int, max_rows: int) -> int:
    """Copy a leaf's list, from the row of `step` backwards, to the sample. Return the row count."""
    sample = pool.scratch.sample
    oldest_step = _get_oldest_step(pool, step + 1)
    n_rows = 0
    while step >= oldest_step and n_rows < min(max_rows, MAX_SAMPLE_ROWS):
        slot = get_ring_slot(step, pool.window)
        link = pool.links[member, slot]
        sample.steps[n_rows] = step
        sample.labels[n_rows] = pool.window_labels[slot]
        sample.weights[n_rows] = link.weight
        n_rows += 1
        if link.previous_offset == 0:
            break
        step -= link.previous_offset
    return n_rows


@jit_inline
def _apply_split(pool: TreePool, member: int, leaf: Index, n_rows: int, n_classes: int) -> None:
    """Split `leaf` by `sample.best_split`, and initialize its children from the sample's rows."""
    sample, tree = pool.scratch.sample, pool.trees[member]
    node = pool.nodes[member, leaf]
    detail = pool.details[member, leaf]
    best_split = sample.best_split[0]
    left = 2 * tree.n_splits + 1
    tree.n_splits += 1
    node.left_child, node.feature, node.threshold = left, best_split.feature, best_split.threshold
    node.missing_right, node.by_subset = best_split.missing_right, best_split.by_subset
    detail.right_subset = best_split.right_subset

    # The search is over, so `histogram_indices` is reused to hold each row's side.
    n_left = n_right = np.uint64(0)
    for row in range(n_rows):
        value = pool.window[get_ring_slot(sample.steps[row], pool.window), node.feature]
        sample.histogram_indices[row] = goes_right(node, detail, value)
    for row in range(n_rows):  # Write to both sides, because a branch here would be mispredicted.
        is_right = np.uint64(sample.histogram_indices[row])
        sample.child_steps[0, n_left] = sample.child_steps[1, n_right] = sample.steps[row]
        n_left, n_right = n_left + (np.uint64(1) - is_right), n_right + is_right
    for child in range(2):
        steps = sample.child_steps[child, : n_right if child else n_left]
        _initialize_leaf(pool, member, left + child, leaf, steps, n_classes)


@jit_inline
def _initialize_leaf(
    pool: TreePool, member: int, leaf: int, parent: Index, steps: Int64Array, n_classes: int
) -> None:
    """Initialize `leaf` as if it had learned the window rows of `steps`: int64, newest first."""
    detail, probabilities = pool.details[member, leaf], pool.class_probabilities[member, leaf]
    _reset_leaf(pool, member, leaf, pool.details[member, parent].depth + 1)
    detail.last_row_end = steps[0] + 1 if len(steps) else 0
    for label in range(n_classes):
        probabilities[SLOW, label] = probabilities[FAST, label] = 0.0
    slow_factor = fast_factor = 1.0
    slow_weight = fast_weight = 0.0
    for row in range(len(steps)):
        slot = get_ring_slot(steps[row], pool.window)
        link, row_label = pool.links[member, slot], np.uint64(pool.window_labels[slot])
        link.previous_offset = steps[row] - steps[min(row + 1, len(steps) - 1)]
        probabilities[SLOW, row_label] += link.weight * slow_factor
        probabilities[FAST, row_label] += link.weight * fast_factor
        slow_weight += link.weight * slow_factor
        fast_weight += link.weight * fast_factor
        slow_factor = slow_factor * pool.settings.slow_decay + float(PROBABILITY_EPSILON)
        fast_factor = fast_factor * pool.settings.fast_decay + float(PROBABILITY_EPSILON)

    # The parent's probabilities are a prior worth one row, which regularizes a small child.
    prior_weight = float(pool.scratch.sample.weights[0])
    parent_probabilities = pool.class_probabilities[member, parent]
    slow_factor, fast_factor = slow_factor * prior_weight, fast_factor * prior_weight
    detail.slow_weight, detail.fast_weight = slow_weight + slow_factor, fast_weight + fast_factor
    for label in range(n_classes):
        slow = (
            probabilities[SLOW, label] + slow_factor * parent_probabilities[SLOW, label]
        ) / detail.slow_weight
        fast = (
            probabilities[FAST, label] + fast_factor * parent_probabilities[FAST, label]
        ) / detail.fast_weight
        probabilities[SLOW, label] = slow + PROBABILITY_EPSILON
        probabilities[FAST, label] = fast + PROBABILITY_EPSILON
