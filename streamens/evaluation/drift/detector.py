"""Unsupervised drift detection: the effect size between each window and a reference window."""

import itertools
from typing import Any

import numpy as np

from streamens.data.table import ABSENT, Column, Table
from streamens.evaluation.drift.categorical import CategoryTracker
from streamens.evaluation.drift.kernel import COMPARISON_DTYPE, MIX, SUMMARY_LENGTH
from streamens.evaluation.drift.states import FeatureDriftStates, load_kernels
from streamens.evaluation.summary import FeatureDriftMetrics
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.storage.state import State

WINDOW_ROWS = 500
MAX_MONITORED_FEATURES = 1000  # applies to numeric and categorical features separately
MAX_TEXT_LENGTH = 200  # of feature names and categories, which go into events and snapshots
MAX_FEATURES_PER_EVENT = 20
ID_DISTINCT_FRACTION = 0.98


class FeatureDriftDetector:
    """Detects drift in the columns of a stream of tables, in tumbling windows of `WINDOW_ROWS`.

    A feature's first reference is the stream's first window. If the feature appears later, it is
    the window after the one in which it appeared, because that one covers it only in part.
    """

    def __init__(self) -> None:
        self._row_count = 0
        self._drift_states = FeatureDriftStates()
        self._category_trackers: dict[str, CategoryTracker] = {}
        # The arrays below have one row per numeric feature, in the order of `_numeric_indices`.
        # All but `_numeric_window` omit the trailing features that have no reference yet.
        self._numeric_indices: dict[str, int] = {}
        self._numeric_window = np.zeros((0, WINDOW_ROWS))
        self._reference_summaries = self._previous_summaries = np.zeros((0, 0))
        self._comparisons = np.zeros(0, COMPARISON_DTYPE)
        self._numeric_count_at_window_start = 0

    def update(self, table: Table) -> list[dict[str, Any]]:
        """Add the next rows of the stream, and return the events of the windows that they close.

        An event's `offset` is the index in `table` of its window's last row.
        """
        load_kernels()  # Compile at the first row, so that closing a window never stalls a run.
        events = []
        numeric_names = [str(name)[:MAX_TEXT_LENGTH] for name in table.number_names]
        indices = self._get_numeric_indices(numeric_names)
        categorical_columns = [
            (str(name)[:MAX_TEXT_LENGTH], _stringify_categories(column))
            for name, column in table.texts.items()
        ]
        start = 0
        while start < len(table):
            window_start = self._row_count % WINDOW_ROWS
            stop = min(len(table), start + WINDOW_ROWS - window_start)
            if numeric_names:
                values = table.numbers[start:stop].T
                if indices.min() == ABSENT:
                    self._add_numeric_features(numeric_names, values, indices)
                    indices = self._get_numeric_indices(numeric_names)
                    values = values[indices != ABSENT]
                window_stop = window_start + stop - start
                self._numeric_window[indices[indices != ABSENT], window_start:window_stop] = values
            for name, column in categorical_columns:
                self._count_categories(name, column.codes[start:stop], column.values)
            self._row_count += stop - start
            if self._row_count % WINDOW_ROWS == 0:
                events += [event | {"offset": stop - 1} for event in self._close_window()]
            start = stop
        return events

    def _get_numeric_indices(self, names: list[str]) -> Int64Array:
        return np.array([self._numeric_indices.get(name, ABSENT) for name in names], np.int64)

    def _add_numeric_features(
        self, names: list[str], values: Float64Array, indices: Int64Array
    ) -> None:
        """Start monitoring each feature whose index is `ABSENT` and that has a value in `values`.

        `values` is (features, rows). Features are added in the order of their first values, so
        their indices do not depend on batch boundaries.
        """
        if len(self._numeric_indices) >= MAX_MONITORED_FEATURES:
            return
        new_columns = np.flatnonzero(indices == ABSENT)
        is_present = ~np.isnan(values[new_columns])
        first_rows = is_present.argmax(axis=1).tolist()
        candidates = zip(first_rows, [names[column] for column in new_columns], strict=True)
        for _, name in sorted(itertools.compress(candidates, is_present.sum(axis=1))):
            if len(self._numeric_indices) < MAX_MONITORED_FEATURES:
                self._numeric_indices.setdefault(name, len(self._numeric_indices))
        if new_count := len(self._numeric_indices) - len(self._numeric_window):
            new_windows = np.full((new_count, WINDOW_ROWS), np.nan)
            self._numeric_window = np.vstack([self._numeric_window, new_windows])

    def _count_categories(self, name: str, codes: Int64Array, categories: list[str]) -> None:
        trackers = self._category_trackers
        counts = np.bincount(codes - ABSENT)[1:]
        (present_codes,) = counts.nonzero()
        if len(present_codes) and name not in trackers and len(trackers) < MAX_MONITORED_FEATURES:
            trackers[name] = CategoryTracker()
        if name in trackers:
            present_categories = map(categories.__getitem__, present_codes.tolist())
            pairs = zip(present_categories, counts[present_codes].tolist(), strict=True)
            trackers[name].window_counts.update(dict(pairs))

    def _close_window(self) -> list[dict[str, Any]]:
        drifted_names = self._detect_numeric_drift() if self._numeric_indices else []
        events = []
        for name, tracker in sorted(self._category_trackers.items()):
            if fields := tracker.detect_new_categories(WINDOW_ROWS):
                events.append(
                    {"event": "new_category", "feature": name, "direction": "new"} | fields
                )
            # A column with both numbers and text is compared by its numbers only.
            if name not in self._numeric_indices and self._detect_categorical_drift(name, tracker):
                drifted_names.append(name)
            tracker.reset_window(WINDOW_ROWS)
        if drifted_names:
            ranked = self._drift_states.rank_by_effect_size(drifted_names, MAX_FEATURES_PER_EVENT)
            events.append({"event": "feature_drift", **ranked[0], "features": ranked})
        return events

    def _detect_numeric_drift(self) -> list[str]:
        """Close the numeric features' window, and return the names with a newly confirmed drift."""
        summaries = np.empty((len(self._numeric_window), SUMMARY_LENGTH))
        self._numeric_window.sort(axis=1)
        load_kernels().summarize_windows(self._numeric_window, summaries)
        self._numeric_window.fill(np.nan)

        reference_count = len(self._reference_summaries)
        drifted_names = self._compare_numeric_summaries(summaries) if reference_count else []
        is_first_window = self._row_count == WINDOW_ROWS
        complete_count = len(summaries) if is_first_window else self._numeric_count_at_window_start
        if complete_count > reference_count:
            existing = [self._reference_summaries] if reference_count else []
            new_references = summaries[reference_count:complete_count]
            self._reference_summaries = np.vstack([*existing, new_references])
        self._previous_summaries = summaries[:complete_count]
        self._numeric_count_at_window_start = len(summaries)
        return drifted_names

    def _compare_numeric_summaries(self, summaries: Float64Array) -> list[str]:
        """Update the features that have a reference, and return the names that drifted."""
        references = self._reference_summaries
        if len(self._comparisons) < len(references):
            names = list(self._numeric_indices)[: len(references)]
            self._comparisons = np.zeros(len(references), COMPARISON_DTYPE)
            self._comparisons["state_index"] = self._drift_states.register_features(names)
        comparisons = self._comparisons
        load_kernels().compare_summaries(
            references, self._previous_summaries, summaries, comparisons
        )
        self._drift_states.update(comparisons, self._row_count - 1)
        should_replace = comparisons["replace_reference"][:, None]
        np.copyto(references, summaries[: len(references)], where=should_replace)
        drift_detected = comparisons["drift_detected"].tolist()
        return list(itertools.compress(self._numeric_indices, drift_detected))

    def _detect_categorical_drift(self, name: str, tracker: CategoryTracker) -> bool:
        """Summarize one feature's window, and return whether that confirms a new drift."""
        current = tracker.summarize_window(WINDOW_ROWS)
        reference, previous = tracker.reference_summary, tracker.previous_summary
        tracker.previous_summary = current
        if reference is None or previous is None:
            if previous is not None or self._row_count == WINDOW_ROWS:
                tracker.reference_summary = current
            return False
        distances = [
            tracker.compute_distance(earlier, current) for earlier in (reference, previous)
        ]
        missing_rates = [summary.missing_rate for summary in (current, reference, previous)]
        (state_index,) = self._drift_states.register_features([name])
        comparison = np.array(
            [(state_index, MIX, *distances, *missing_rates, False, False)], COMPARISON_DTYPE
        )
        self._drift_states.update(comparison, self._row_count - 1)
        if comparison["replace_reference"][0]:
            tracker.reference_summary = current
        return bool(comparison["drift_detected"][0])

    def get_names(self) -> list[str]:
        """Return the sorted names of the monitored features."""
        return sorted({*self._numeric_indices, *self._category_trackers})

    def get_id_like_names(self) -> list[str]:
        """Return the categorical features whose values were nearly unique in the last window."""
        return [
            name
            for name, tracker in self._category_trackers.items()
            if tracker.distinct_fraction > ID_DISTINCT_FRACTION
        ]

    def rank_features(self, limit: int) -> list[FeatureDriftMetrics]:
        """Return summary entries for the `limit` features with the most current or recent drift."""
        return self._drift_states.rank_by_score(limit)

    def get_state(self) -> State:
        # Names and categories go in lists, never in keys: the container reserves the key "$array".
        return {
            "row_count": self._row_count,
            "drift_states": self._drift_states.get_state(),
            "category_trackers": [
                [name, tracker.get_state()] for name, tracker in self._category_trackers.items()
            ],
            "numeric_names": list(self._numeric_indices),
            "numeric_window": self._numeric_window[:, : self._row_count % WINDOW_ROWS],
            "reference_summaries": self._reference_summaries,
            "previous_summaries": self._previous_summaries,
            "numeric_count_at_window_start": self._numeric_count_at_window_start,
        }

    def restore_state(self, state: State) -> None:
        self._row_count = state["row_count"]
        self._drift_states.restore_state(state["drift_states"])
        self._category_trackers = {
            name: CategoryTracker.from_state(tracker_state)
            for name, tracker_state in state["category_trackers"]
        }
        self._numeric_indices = {name: index for index, name in enumerate(state["numeric_names"])}
        self._numeric_window = np.full((len(self._numeric_indices), WINDOW_ROWS), np.nan)
        self._numeric_window[:, : self._row_count % WINDOW_ROWS] = state["numeric_window"]
        self._reference_summaries = np.array(state["reference_summaries"], np.float64, order="C")
        self._previous_summaries = np.array(state["previous_summaries"], np.float64, order="C")
        self._comparisons = np.zeros(0, COMPARISON_DTYPE)
        self._numeric_count_at_window_start = state["numeric_count_at_window_start"]


def _stringify_categories(column: Column) -> Column:
    """Convert categories to the truncated strings that events show, merging any that collide."""
    strings = [str(value)[:MAX_TEXT_LENGTH] for value in column.values]
    if strings == column.values:
        return column
    merged = Column.from_values(strings)
    return Column(column.map_codes(merged.codes.tolist(), ABSENT), merged.values)
