"""The window's maintenance between kernel calls: new columns, slot reuse and rebinning."""

from typing import Annotated, Any

import msgspec
import numpy as np

from streamens.errors import IncompatibleSnapshotError
from streamens.jit.arrays import BoolArray, Int64Array, copy_overlap
from streamens.jit.compilation import compile_entry_point
from streamens.models.binning import kernel
from streamens.models.binning.arrays import (
    CATEGORY,
    CATEGORY_STATISTICS,
    COLUMN,
    FAST_MEAN,
    FREQUENCY,
    MAX_VALUE,
    MISSING_BIN,
    N_BINS,
    NUMBER,
    RARE_CATEGORY_BIN,
    SLOW_MEAN,
    WINDOW_TOTALS,
    Categories,
    Columns,
    EncodedRows,
    WindowArrays,
    WindowRows,
    WindowSettings,
)
from streamens.models.binning.quantiles import compute_numeric_bins, select_frequent_categories
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

MIN_WINDOW_ROWS = 256
# A stored cell is a float32 value and a one-byte bin.
_CELL_BYTES = 5
# Padding each column by this much keeps one row's bins from competing for the same cache set.
_CACHE_LINE_BYTES = 64
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 4096, 1 << 21
_OUTLIER_FRACTION_TO_REBIN = 0.2


class WindowHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_rows: Annotated[int, msgspec.Meta(ge=1)] = msgspec.field(name="max_rows", default=1 << 17)
    max_bytes: int = msgspec.field(name="max_bytes", default=20 << 20)
    # A limit on rows times classes, which boosting's time and memory are proportional to.
    max_class_cells: int = msgspec.field(name="max_class_cells", default=1 << 19)
    has_statistics: bool = msgspec.field(name="has_statistics", default=True)
    slow_memory_rows: float = msgspec.field(name="slow_memory_rows", default=100_000.0)
    fast_memory_rows: float = msgspec.field(name="fast_memory_rows", default=1000.0)
    smoothing_rows: float = msgspec.field(name="smoothing_rows", default=10.0)
    # Rows of a class below this fraction of the largest class are retained this many times.
    rare_class_fraction: float = msgspec.field(name="rare_class_fraction", default=0.05)
    max_retentions: int = msgspec.field(name="max_retentions", default=7)
    # Bins are recomputed when a column has aged by this factor of its age at the last binning.
    binning_age_factor: float = msgspec.field(name="binning_age_factor", default=2.0)
    max_binning_interval: int = msgspec.field(name="max_binning_interval", default=1 << 17)


class BinnedWindow:
    """Owns `arrays`, and replaces it whenever an array's size changes."""

    def __init__(self, hyperparameters: WindowHyperparameters) -> None:
        self._hyperparameters = hyperparameters
        self._n_features = 0
        self.interval_end_step = 0  # the step at which the reserved slots are used up
        self.arrays = WindowArrays(
            totals=np.zeros(1, WINDOW_TOTALS),
            reserved_slots=np.zeros(0, np.int64),
            class_weights=np.zeros(0),
            retained_weights=np.zeros(0),
            class_factors=np.zeros(0, np.float32),
            columns=_allocate_columns(0),
            categories=_allocate_categories(0),
            rows=_allocate_rows(0, 0),
            encoded=_allocate_encoded_rows(0, 0),
            settings=WindowSettings(
                hyperparameters.slow_memory_rows,
                hyperparameters.fast_memory_rows,
                hyperparameters.smoothing_rows,
            ),
        )

    @property
    def step(self) -> int:
        return int(self.arrays.totals["step"][0])

    @property
    def n_slots(self) -> int:
        return int(self.arrays.totals["n_slots"][0])

    @property
    def n_statistics(self) -> int:
        """The number of columns whose values are stored in a context."""
        return len(self.arrays.columns.descriptions) - self._n_features

    @property
    def max_slots(self) -> int:
        return self._count_max_slots(len(self.arrays.columns.descriptions))

    def count_statistics(self, n_categorical: int) -> int:
        return 3 * n_categorical * self._hyperparameters.has_statistics

    def _count_max_slots(self, n_columns: int) -> int:
        hyperparameters = self._hyperparameters
        limit = min(
            hyperparameters.max_bytes // (_CELL_BYTES * max(n_columns, 1)),
            hyperparameters.max_class_cells // max(len(self.arrays.class_weights), 1),
        )
        # Keeping two significant bits makes the window shrink rarely as the schema grows.
        shift = max(limit.bit_length() - 2, 0)
        return max(min(limit >> shift << shift, hyperparameters.max_rows), MIN_WINDOW_ROWS)

    def resize_categories(self, n_categories: int) -> None:
        categories = _allocate_categories(n_categories)
        copy_overlap(self.arrays.categories, categories)
        self.arrays = self.arrays._replace(categories=categories)

    def resize_slice(self, n_rows: int) -> None:
        encoded = _allocate_encoded_rows(n_rows, len(self.arrays.columns.descriptions))
        self.arrays = self.arrays._replace(encoded=encoded)

    def extend_schema(self, categorical: BoolArray, n_classes: int) -> bool:
        """Add columns and classes. Return whether rows were dropped, which moves the others."""
        arrays = self.arrays
        padding = (0, n_classes - len(arrays.class_weights))
        self.arrays = arrays._replace(
            class_weights=np.pad(arrays.class_weights, padding),
            retained_weights=np.pad(arrays.retained_weights, padding),
            class_factors=np.pad(arrays.class_factors, padding, constant_values=1.0),
        )
        n_old_columns = len(arrays.columns.descriptions)
        new_columns = self._describe_new_columns(categorical)
        n_columns = n_old_columns + len(new_columns)
        must_shrink = self.n_slots > self._count_max_slots(n_columns)
        if must_shrink:
            self._keep_newest_rows(self._count_max_slots(n_columns))
        if new_columns:
            columns = _allocate_columns(n_columns)
            copy_overlap(arrays.columns, columns)
            added = columns.descriptions[n_old_columns:]
            added["feature"], added["role"] = np.transpose(new_columns)
            added["created_at_step"] = self.step
            self.arrays = self.arrays._replace(columns=columns)
        self._resize_rows(min(len(self.arrays.rows.labels), self.max_slots))
        self._n_features = len(categorical)
        return must_shrink

    def _describe_new_columns(self, categorical: BoolArray) -> list[tuple[int, int]]:
        """Return the feature and role of each column that the window lacks."""
        has_statistics = self._hyperparameters.has_statistics
        category_roles = [CATEGORY] + [SLOW_MEAN, FAST_MEAN, FREQUENCY] * has_statistics
        return [
            (feature, role)
            for feature in range(self._n_features, len(categorical))
            for role in (category_roles if categorical[feature] else [NUMBER])
        ]

    def _resize_rows(self, capacity: int) -> None:
        shape = capacity, len(self.arrays.columns.descriptions)
        if shape != self.arrays.rows.values.shape:
            rows = _allocate_rows(*shape)
            copy_overlap(self.arrays.rows, rows)
            self.arrays = self.arrays._replace(rows=rows)

    def _keep_newest_rows(self, n_slots: int) -> None:
        """Move the newest rows to the first slots, followed by the pending reservations."""
        old, totals = self.arrays.rows, self.arrays.totals[0]
        n_pending = min(self.interval_end_step - self.step, n_slots // 4)
        filled = np.flatnonzero(old.weights)
        kept = filled[np.argsort(-old.steps[filled])][: n_slots - n_pending][::-1]
        rows = _allocate_rows(n_slots, old.values.shape[1])
        rows.bins[:, : len(kept)] = old.bins[:, kept]
        for name in ("values", "labels", "weights", "steps", "retention_counts"):
            getattr(rows, name)[: len(kept)] = getattr(old, name)[kept]
        totals.n_slots, totals.next_slot = len(kept) + n_pending, 0
        self.arrays = self.arrays._replace(rows=rows)
        self._begin_interval(np.arange(len(kept), len(kept) + n_pending))
        self._recount_class_weights()

    def _begin_interval(self, reserved_slots: Int64Array) -> None:
        self.arrays.totals["reserved_at_step"] = self.step
        self.arrays = self.arrays._replace(reserved_slots=reserved_slots)
        self.interval_end_step = self.step + len(reserved_slots)

    def _recount_class_weights(self) -> None:
        arrays, rows = self.arrays, self.arrays.rows
        n_classes, retained = len(arrays.class_weights), rows.weights * (rows.retention_counts > 0)
        arrays.class_weights[:] = np.bincount(rows.labels, rows.weights, n_classes)
        arrays.retained_weights[:] = np.bincount(rows.labels, retained, n_classes)

    def reserve_slots(self, count: int) -> None:
        """Empty the slots for the next `count` rows, or for a quarter of the window."""
        totals, count = self.arrays.totals[0], min(count, self.max_slots // 4)
        slots = np.arange(
            self.n_slots, max(min(self.n_slots + count, self.max_slots), self.n_slots)
        )
        if len(slots) < count:
            slots = np.append(slots, self._evict_rows(count - len(slots)))
        totals.n_slots = max(self.n_slots, slots.max() + 1)
        if self.n_slots > len(self.arrays.rows.labels):
            capacity = max(1 << (self.n_slots - 1).bit_length(), MIN_WINDOW_ROWS)
            self._resize_rows(min(capacity, self.max_slots))
        self._begin_interval(slots)

    def _evict_rows(self, count: int) -> Int64Array:
        """Empty the next `count` slots of the ring, skipping rows of rare classes."""
        arrays, rows, hyperparameters = self.arrays, self.arrays.rows, self._hyperparameters
        totals, n_classes = arrays.totals[0], len(arrays.class_weights)
        recent_weights = arrays.class_weights - arrays.retained_weights
        is_rare = recent_weights < hyperparameters.rare_class_fraction * recent_weights.max()
        slots = (totals.next_slot + np.arange(count + count // 2)) % self.n_slots
        is_retained = is_rare[rows.labels[slots]]
        is_retained &= rows.retention_counts[slots] < hyperparameters.max_retentions
        is_retained &= is_retained.cumsum() <= count // 2
        n_visited = np.searchsorted((~is_retained).cumsum(), count) + 1
        slots, is_retained = slots[:n_visited], is_retained[:n_visited]
        totals.next_slot = (slots[-1] + 1) % self.n_slots

        labels, weights = rows.labels[slots], rows.weights[slots]
        retention_change = is_retained.astype(np.int64) - (rows.retention_counts[slots] > 0)
        arrays.class_weights[:] -= np.bincount(labels, weights * ~is_retained, n_classes)
        arrays.retained_weights[:] += np.bincount(labels, weights * retention_change, n_classes)
        recent_weights = np.maximum(arrays.class_weights - arrays.retained_weights, 0.0)
        arrays.class_factors[:] = (recent_weights + 0.5) / (arrays.class_weights.clip(0) + 0.5)
        rows.retention_counts[slots[is_retained]] += 1
        evicted: Int64Array = slots[~is_retained]
        rows.weights[evicted] = 0.0
        return evicted

    def is_binning_due(self) -> bool:
        """Return whether a column's age has tripled, or many values no longer fit its bins."""
        descriptions = self.arrays.columns.descriptions
        binned_at_step = int(self.arrays.totals["binned_at_step"][0])
        elapsed = self.step - binned_at_step
        youngest_age = binned_at_step - descriptions["created_at_step"].max(initial=0)
        # Binning costs time in proportion to the window, so that also sets the shortest interval.
        if elapsed >= min(
            max(self._hyperparameters.binning_age_factor * youngest_age, self.n_slots // 16),
            self._hyperparameters.max_binning_interval,
        ):
            return True
        excess = descriptions["outlier_count"] / elapsed - descriptions["outlier_fraction"]
        return bool(
            elapsed >= max(self.n_slots * 2 // 3, MIN_WINDOW_ROWS)
            and excess.max(initial=0.0) > _OUTLIER_FRACTION_TO_REBIN
        )

    def recompute_bins(self, random: np.random.Generator) -> Int64Array:
        """Choose new bins. Return (columns, N_BINS): the old bin that matches each new bin."""
        arrays, rows, columns = self.arrays, self.arrays.rows, self.arrays.columns
        n_columns = len(columns.descriptions)
        slots = np.flatnonzero(rows.weights)
        sample_rows = max(min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // max(n_columns, 1)), 256)
        if len(slots) > sample_rows:
            slots = np.sort(random.choice(slots, sample_rows, replace=False))
        sample = np.sort(rows.values[slots].T.copy(), axis=1)
        present_counts = np.count_nonzero(sample == sample, axis=1)

        old_bins = np.tile(np.arange(N_BINS), (n_columns, 1))
        old_category_bins = arrays.categories.bins.copy()
        arrays.categories.bins[:] = RARE_CATEGORY_BIN
        for column in np.flatnonzero(present_counts).tolist():
            description, values = columns.descriptions[column], sample[column]
            values = values[: present_counts[column]]
            if description.role == CATEGORY:
                codes, description.outlier_fraction = select_frequent_categories(values)
                arrays.categories.bins[codes] = np.arange(1, len(codes) + 1)
                old_bins[column, 1 : len(codes) + 1] = old_category_bins[codes]
            else:
                old_bins[column, :MISSING_BIN] = self._rebin_numeric_column(column, values)
        columns.descriptions["outlier_count"] = 0
        arrays.totals["binned_at_step"] = self.step
        self._recount_class_weights()
        compile_entry_point(kernel.rebin_rows, arrays)(arrays)
        return old_bins

    def _rebin_numeric_column(self, column: int, sorted_values: Any) -> Int64Array:
        """Replace the column's bins. Return the old bin that matches each new one."""
        columns, stored_values = self.arrays.columns, self.arrays.rows.values[:, column]
        description = columns.descriptions[column]
        count = len(sorted_values)
        median, shift = sorted_values[count // 2], np.float32(0.0)
        spread = sorted_values[count * 3 // 4] - sorted_values[count // 4]
        if description.role == NUMBER and abs(median) > 1000 * max(spread, 1.0):
            shift = median
            description.origin += float(shift)
            stored_values[:] = (stored_values - shift).clip(-MAX_VALUE, MAX_VALUE)
        values = (sorted_values - shift).clip(-MAX_VALUE, MAX_VALUE)
        bins = compute_numeric_bins(values, description.origin)
        old_bins = np.searchsorted(columns.edges[column], bins.examples[:MISSING_BIN] + shift)
        columns.edges[column], columns.tokens[column] = bins.edges, bins.tokens
        columns.normal_scores[column] = bins.normal_scores
        description.lowest, description.highest = values[0], values[-1]
        return old_bins

    def get_state(self) -> State:
        arrays = self.arrays
        return {
            "window": get_array_state(arrays),
            "columns": get_array_state(arrays.columns),
            "categories": get_array_state(arrays.categories),
            "rows": get_array_state(arrays.rows),
        }

    def restore_state(self, state: State) -> None:
        """Load `state`, after `resize_categories` and `extend_schema` for the saved schema."""
        self._resize_rows(len(state["rows"]["labels"]))
        reserved_slots = np.zeros(len(state["window"]["reserved_slots"]), np.int64)
        arrays = self.arrays = self.arrays._replace(reserved_slots=reserved_slots)
        expected_columns = arrays.columns.descriptions[["feature", "role"]].copy()
        restore_array_state(state["window"], arrays)
        restore_array_state(state["columns"], arrays.columns)
        restore_array_state(state["categories"], arrays.categories)
        restore_array_state(state["rows"], arrays.rows)
        # Kernels follow these indices without bounds checks.
        totals, rows = arrays.totals[0], arrays.rows
        self.interval_end_step = int(totals.reserved_at_step) + len(reserved_slots)
        codes = rows.values[:, arrays.columns.descriptions["role"] == CATEGORY]
        if not (
            (arrays.columns.descriptions[["feature", "role"]] == expected_columns).all()
            and 0 <= totals.step - totals.reserved_at_step < len(reserved_slots)
            and 0 <= reserved_slots.min() <= reserved_slots.max() < self.n_slots <= len(rows.labels)
            and 0 <= rows.labels.min() <= rows.labels.max() < len(arrays.class_weights)
            and max(rows.bins.max(initial=0), arrays.categories.bins.max(initial=0)) < N_BINS
            and np.isposinf(arrays.columns.edges[:, MISSING_BIN - 1 :]).all()
            and not ((codes < 0) | (codes >= len(arrays.categories.bins))).any()
        ):
            raise IncompatibleSnapshotError("the snapshot's window has an index out of range")


def _allocate_columns(n_columns: int) -> Columns:
    return Columns(
        descriptions=np.zeros(n_columns, COLUMN),
        edges=np.full((n_columns, N_BINS), np.inf, np.float32),
        normal_scores=np.zeros((n_columns, N_BINS), np.float32),
        tokens=np.zeros((n_columns, N_BINS), np.int64),
    )


def _allocate_categories(n_categories: int) -> Categories:
    return Categories(np.zeros(n_categories, CATEGORY_STATISTICS), np.zeros(n_categories, np.uint8))


def _allocate_rows(capacity: int, n_columns: int) -> WindowRows:
    return WindowRows(
        values=np.full((capacity, n_columns), np.nan, np.float32),
        bins=np.full((n_columns, capacity + _CACHE_LINE_BYTES), MISSING_BIN, np.uint8),
        labels=np.zeros(capacity, np.int16),
        weights=np.zeros(capacity, np.float32),
        steps=np.zeros(capacity, np.int64),
        retention_counts=np.zeros(capacity, np.uint8),
    )


def _allocate_encoded_rows(n_rows: int, n_columns: int) -> EncodedRows:
    return EncodedRows(
        values=np.zeros((n_rows, n_columns), np.float32),
        bins=np.zeros((n_rows, n_columns), np.uint8),
        steps=np.zeros(n_rows, np.int64),
        slots=np.zeros(n_rows, np.int64),
    )
