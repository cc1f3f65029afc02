"""The boosting expert: between intervals it replaces its oldest tree with a new one."""

from typing import Annotated, override

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.errors import IncompatibleSnapshotError
from streamens.jit.arrays import Float64Array, Int64Array, copy_overlap, round_up_capacity
from streamens.jit.compilation import bind_arrays, compile_entry_point, run_on_pool
from streamens.jit.randomness import mix_seed
from streamens.models.binning.arrays import N_BINS, WindowArrays
from streamens.models.boosting import fitting, trees
from streamens.models.boosting.loss import compute_softmax_derivatives
from streamens.models.boosting.trees import BoostingArrays, BoostingScratch, BoostingSettings
from streamens.models.calibration.rows import SliceRows
from streamens.models.event_log import ADDED, CAUSES, MemberEventLog, record_event
from streamens.models.expert import Expert, ExpertContext, ExpertRunner
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

# Leaf indices are bytes.
TreeDepth = Annotated[int, msgspec.Meta(ge=1, le=7)]
TreeCount = Annotated[int, msgspec.Meta(ge=1, le=2000)]
_PRUNED_FOR_AGE = CAUSES.index(("pruned", "age"))
_BIN_SHIFTS = np.arange(N_BINS, dtype=np.uint64)


class BoostingHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    n_trees: TreeCount = msgspec.field(name="n_trees", default=128)
    depth: TreeDepth = msgspec.field(name="depth", default=5)
    learning_rate: float = msgspec.field(name="learning_rate", default=0.1)
    l2_penalty: float = msgspec.field(name="l2_penalty", default=5.0)
    min_child_hessian: float = msgspec.field(name="min_child_hessian", default=0.2)
    sample_rows: Annotated[int, msgspec.Meta(ge=1)] = msgspec.field(
        name="sample_rows", default=4096
    )
    max_sample_fraction: float = msgspec.field(name="max_sample_fraction", default=0.6)
    sampling_hessian_weight: float = msgspec.field(name="sampling_hessian_weight", default=0.2)
    # A tree considers this fraction of the columns, within these limits.
    column_fraction: float = msgspec.field(name="column_fraction", default=0.7)
    min_columns: int = msgspec.field(name="min_columns", default=6)
    max_columns: Annotated[int, msgspec.Meta(ge=1)] = msgspec.field(name="max_columns", default=32)
    # Gains are on the scale of a chi-squared statistic, so a split must beat chance by this much.
    min_gain: float = msgspec.field(name="min_gain", default=6.0)
    # A split into two sets of categories can fit noise, so its gain loses this much per category.
    category_penalty: float = msgspec.field(name="category_penalty", default=1.0)
    # It counts at most this many categories for each one in the smaller set.
    freedom_per_category: float = msgspec.field(name="freedom_per_category", default=3.0)
    # A tree costs time in proportion to slots times outputs. This many of those cells are
    # allowed per learned row, and `idle_slowdown` times fewer below `idle_gate_weight`.
    cells_per_row: float = msgspec.field(name="cells_per_row", default=128.0)
    idle_gate_weight: float = msgspec.field(name="idle_gate_weight", default=0.0)
    idle_slowdown: float = msgspec.field(name="idle_slowdown", default=4.0)


class BoostingExpert(Expert):
    """With an `event_log`, it records each tree as a member."""

    stored_name = "boosting"

    def __init__(
        self,
        hyperparameters: BoostingHyperparameters,
        context: ExpertContext,
        event_log: MemberEventLog | None = None,
    ) -> None:
        self._hyperparameters = hyperparameters
        self._context = context
        self._event_log = event_log
        self.arrays = self._allocate_arrays(0, 0)

    def _allocate_arrays(self, n_slots: int, n_classes: int) -> BoostingArrays:
        hyperparameters = self._hyperparameters
        n_trees, n_leaves = hyperparameters.n_trees, 1 << hyperparameters.depth
        n_samples = min(hyperparameters.sample_rows, n_slots) + 1
        by_slot = np.zeros((4, n_slots), np.float32)
        return BoostingArrays(
            tree_count=np.zeros(1, np.int64),
            created_at_steps=np.zeros(n_trees, np.int64),
            columns=np.zeros((n_trees, n_leaves), np.uint32),
            masks=np.zeros((n_trees, n_leaves), np.uint64),
            gains=np.zeros((n_trees, n_leaves), np.float32),
            leaf_scores=np.zeros((n_trees, n_leaves, n_classes), np.float32),
            scores=np.zeros((n_classes, n_slots), np.float32),
            settings=BoostingSettings(
                input_index=self._context.input_index,
                depth=hyperparameters.depth,
                learning_rate=hyperparameters.learning_rate,
                l2_penalty=hyperparameters.l2_penalty,
                min_child_hessian=hyperparameters.min_child_hessian,
                sample_rows=hyperparameters.sample_rows,
                max_sample_fraction=hyperparameters.max_sample_fraction,
                sampling_hessian_weight=hyperparameters.sampling_hessian_weight,
                freedom_per_category=hyperparameters.freedom_per_category,
                min_gain=hyperparameters.min_gain,
                category_penalty=hyperparameters.category_penalty,
            ),
            scratch=BoostingScratch(
                row_nodes=np.zeros(n_trees, np.uint32),
                leaves=np.zeros(n_slots, np.uint8),
                turns=np.zeros(n_slots, np.uint8),
                gradients=np.zeros((n_classes, n_slots), np.float32),
                hessians=np.zeros((n_classes, n_slots), np.float32),
                row_weights=by_slot[0],
                row_totals=by_slot[1],
                split_gradients=by_slot[2],
                split_hessians=by_slot[3],
                sample_slots=np.zeros(n_slots + 1, np.uint32),
                sample_derivatives=np.zeros(n_samples, np.int64),
                sample_nodes=np.zeros(n_samples, np.uint8),
                sample_bins=np.zeros((n_samples, hyperparameters.max_columns), np.uint8),
                selected_rows=np.zeros(n_samples + 1, np.uint32),
                histograms=np.zeros((n_leaves, hyperparameters.max_columns, N_BINS), np.int64),
                node_counts=np.zeros(2 * n_leaves, np.int64),
                bin_values=np.zeros((4, N_BINS), np.float32),
                bin_order=np.zeros(N_BINS + 1, np.int64),
                leaf_sums=np.zeros((2, 4 * n_leaves)),
            ),
        )

    @property
    def n_trees(self) -> int:
        return min(int(self.arrays.tree_count[0]), self._hyperparameters.n_trees)

    @override
    def resize_arrays(self, window: WindowArrays) -> None:
        shape = round_up_capacity(len(window.class_weights)), len(window.rows.labels)
        if shape != self.arrays.scores.shape:
            arrays = self._allocate_arrays(shape[1], shape[0])
            copy_overlap(self.arrays, arrays)
            self.arrays = arrays

    @override
    def create_runner(self, window: WindowArrays, rows: SliceRows, block: Block) -> ExpertRunner:
        predict_rows = compile_entry_point(trees.predict_rows, self.arrays, window, rows, block)
        return bind_arrays(predict_rows, self.arrays)

    @override
    def handle_rebinning(self, window: WindowArrays, old_bins: Int64Array | None) -> None:
        arrays, n_trees = self.arrays, self.n_trees
        if old_bins is not None and n_trees:
            shifts = old_bins.astype(np.uint64)[arrays.columns[:n_trees]]
            turns = arrays.masks[:n_trees, :, None] >> shifts & np.uint64(1)
            arrays.masks[:n_trees] = (turns << _BIN_SHIFTS).sum(axis=2)
        arrays.scores[:] = 0.0
        for tree in range(n_trees):
            self._add_tree_scores(window, tree, 1.0)

    def _add_tree_scores(self, window: WindowArrays, tree: int, sign: float) -> None:
        run_on_pool(trees.find_leaves, self.arrays, window, tree)
        run_on_pool(
            trees.add_leaf_scores, self.arrays, window, tree, len(window.class_weights), sign
        )

    @override
    def run_maintenance(self, window: WindowArrays, gate_weight: float) -> bool:
        arrays, hyperparameters = self.arrays, self._hyperparameters
        step, n_slots = int(window.totals["step"][0]), int(window.totals["n_slots"][0])
        n_classes, tree_count = len(window.class_weights), int(arrays.tree_count[0])
        elapsed = step - arrays.created_at_steps[(tree_count - 1) % hyperparameters.n_trees]
        n_outputs = n_classes - trees.get_first_output(n_classes)
        interval = n_slots * n_outputs / hyperparameters.cells_per_row
        if gate_weight < hyperparameters.idle_gate_weight:
            interval = hyperparameters.idle_slowdown * max(interval, len(window.reserved_slots))
        if n_classes > 1 and len(window.columns.descriptions) and elapsed >= interval:
            self._replace_oldest_tree(window, step)
        return False

    def _replace_oldest_tree(self, window: WindowArrays, step: int) -> None:
        arrays, hyperparameters = self.arrays, self._hyperparameters
        n_classes, tree_count = len(window.class_weights), int(arrays.tree_count[0])
        tree = tree_count % hyperparameters.n_trees
        if tree_count >= hyperparameters.n_trees:
            self._add_tree_scores(window, tree, -1.0)
            self._record_event(_PRUNED_FOR_AGE, step, int(arrays.created_at_steps[tree]))

        class_weights = (window.class_weights - window.retained_weights).clip(0) + 0.5
        offsets = np.log(class_weights / class_weights.max()).astype(np.float32)
        run_on_pool(compute_softmax_derivatives, arrays, window, offsets)
        random_seed = mix_seed(self._context.seed, step)
        columns = self._sample_columns(len(window.columns.descriptions), random_seed)
        run_on_pool(fitting.fit_splits, arrays, window, tree, columns, n_classes, random_seed)
        run_on_pool(trees.find_leaves, arrays, window, tree)
        arrays.leaf_scores[tree] = 0.0
        run_on_pool(fitting.fit_leaves, arrays, window, tree, n_classes)
        run_on_pool(trees.add_leaf_scores, arrays, window, tree, n_classes, 1.0)
        arrays.tree_count[0], arrays.created_at_steps[tree] = tree_count + 1, step
        self._record_event(ADDED, step, step)

    def _sample_columns(self, n_columns: int, random_seed: int) -> Int64Array:
        """Sample columns, favoring those with gain if the limit leaves out most of them."""
        hyperparameters = self._hyperparameters
        count = max(round(hyperparameters.column_fraction * n_columns), hyperparameters.min_columns)
        keys = np.random.default_rng(random_seed).random(n_columns)
        if count > hyperparameters.max_columns:
            gains = self._sum_gains(n_columns)
            keys /= 1.0 + gains * n_columns / max(gains.sum(), 1e-30)
        return np.sort(np.argsort(keys)[: min(count, hyperparameters.max_columns)])

    def _sum_gains(self, n_columns: int) -> Float64Array:
        gains = np.bincount(self.arrays.columns.ravel(), self.arrays.gains.ravel(), n_columns)
        return gains[:n_columns].astype(np.float64)

    def _record_event(self, cause: int, step: int, created_at_step: int) -> None:
        if self._event_log is not None:
            run_on_pool(record_event, self._event_log, cause, step, created_at_step, 0.0)

    @override
    def compute_importances(self, window: WindowArrays) -> Float64Array:
        return self._sum_gains(len(window.columns.descriptions))

    @override
    def get_state(self) -> State:
        return get_array_state(self.arrays)

    @override
    def restore_state(self, state: State, window: WindowArrays) -> None:
        restore_array_state(state, self.arrays)
        n_columns = len(window.columns.descriptions)
        if self.arrays.columns.max() >= max(n_columns, 1) or self.arrays.tree_count[0] < 0:
            raise IncompatibleSnapshotError(f"a boosted tree's column is not below {n_columns}")
