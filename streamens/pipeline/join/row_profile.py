"""The features that a stream's rows have, by which a label with extra fields is told from a row."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from streamens.data.table import ABSENT, Table
from streamens.jit.arrays import BoolArray, Int64Array
from streamens.storage.state import State

# Every row is sampled at first, and then one in `SAMPLE_INTERVAL`, which is a prime so that
# alternating kinds of rows are all sampled.
FULLY_SAMPLED_ROWS, SAMPLE_INTERVAL = 64, 61
# The counts are halved at `MAX_SAMPLE_COUNT`, so that they follow changes of the input.
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 20, 256
MAX_FEATURE_NAMES = 2000
# A feature is a core feature if this fraction of rows has it.
CORE_FRACTION = 0.98
MIN_UNLABELLED_RUN = 3
# See `RowProfile.classify_as_label`.
MIN_LABEL_RUN_LIMIT, MAX_LABEL_RUN_LIMIT = 100, 10_000


class FeatureSets:
    """The names of the features that each record of `table` has, computed on demand."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._names = [*map(str, table.number_names), *map(str, table.texts)]
        self._names_by_mask: dict[bytes, frozenset[str]] = {}

    @functools.cached_property
    def _is_present(self) -> BoolArray:
        table = self._table
        columns = [column.codes != ABSENT for column in table.texts.values()]
        # The last column keeps the masks of a table without columns from being empty.
        return np.column_stack([~np.isnan(table.numbers), *columns, np.zeros(len(table), np.bool_)])

    @functools.cached_property
    def _masks(self) -> list[bytes]:
        packed = np.ascontiguousarray(np.packbits(self._is_present, axis=1))
        masks: list[bytes] = packed.view(f"V{packed.shape[1]}").ravel().tolist()
        return masks

    def find_common_names(self, indices: Int64Array) -> frozenset[str]:
        """Return the features that all the records at `indices` have, with one type."""
        is_common = self._is_present[indices].all(axis=0).tolist()
        return frozenset(itertools.compress(self._names, is_common))

    def get_names(self, index: int) -> frozenset[str]:
        mask = self._masks[index]
        if (names := self._names_by_mask.get(mask)) is None:
            columns = np.unpackbits(np.frombuffer(mask, np.uint8)).nonzero()[0].tolist()
            names = self._names_by_mask[mask] = frozenset(map(self._names.__getitem__, columns))
        return names


class _Overlap(NamedTuple):
    """How a record's features compare with those of the sampled rows."""

    lacks_any: bool  # core feature
    lacks_half: bool  # of the core features
    is_disjoint: bool  # from every sampled row
    is_small: bool  # at most half as many features as there are core features


class RowProfile:
    """Statistics of the rows so far. A model's `feature_names` stand for the rows that it learned.

    Attributes
    ----------
    has_separate_labels : whether a label has been joined with a row
    """

    def __init__(self, feature_names: Iterable[object], learned_count: int) -> None:
        self.has_separate_labels = False
        self._counts = Counter(dict.fromkeys(map(str, feature_names), MIN_SAMPLE_COUNT))
        self._sample_count = MIN_SAMPLE_COUNT if self._counts else 0
        self._row_count = learned_count
        self._has_labelled_rows = self._has_unlabelled_rows = False
        self._unlabelled_run = self._label_run = 0
        self._core_names: frozenset[str] | None = None
        self._overlaps: dict[frozenset[str], _Overlap] = {}

    def observe_row(self, feature_sets: FeatureSets, index: int, is_labelled: bool) -> None:
        row_count = self._row_count = self._row_count + 1
        is_sampled = row_count <= FULLY_SAMPLED_ROWS or not row_count % SAMPLE_INTERVAL
        self._label_run = 0
        if is_labelled:
            self._has_labelled_rows, self._unlabelled_run = True, 0
        else:
            is_sampled = is_sampled or not self._has_unlabelled_rows
            self._has_unlabelled_rows = True
            self._unlabelled_run += 1
        if is_sampled:
            self._add_sample(feature_sets.get_names(index))

    def observe_rows(
        self, feature_sets: FeatureSets, indices: Int64Array, is_labelled: bool
    ) -> None:
        """Do the same as `observe_row` for each index, skipping the rows that are not sampled."""
        position = 0
        while position < len(indices):
            self.observe_row(feature_sets, int(indices[position]), is_labelled)
            position += 1
            if self._row_count >= FULLY_SAMPLED_ROWS:
                skipped_count = min(
                    (-self._row_count - 1) % SAMPLE_INTERVAL, len(indices) - position
                )
                position += skipped_count
                self._row_count += skipped_count
                self._unlabelled_run += 0 if is_labelled else skipped_count

    def _add_sample(self, names: frozenset[str]) -> None:
        self._counts.update(names)
        self._sample_count += 1
        if self._sample_count == MAX_SAMPLE_COUNT:
            self._sample_count //= 2
            self._counts = +Counter({name: count // 2 for name, count in self._counts.items()})
        if len(self._counts) > 2 * MAX_FEATURE_NAMES:
            ranked = sorted(self._counts.items(), key=lambda item: (-item[1], item[0]))
            self._counts = Counter(dict(ranked[:MAX_FEATURE_NAMES]))
        self._core_names, self._overlaps = None, {}

    def _get_core_names(self) -> frozenset[str]:
        if self._core_names is None:
            min_count = CORE_FRACTION * self._sample_count
            self._core_names = frozenset(
                name for name, count in self._counts.items() if count >= min_count
            )
        return self._core_names

    def _compute_overlap(self, names: frozenset[str]) -> _Overlap:
        core_names = self._get_core_names()
        core_count, shared_count = len(core_names), len(core_names & names)
        return _Overlap(
            lacks_any=shared_count < core_count,
            lacks_half=0 < core_count >= 2 * shared_count,
            is_disjoint=bool(self._counts) and self._counts.keys().isdisjoint(names),
            is_small=2 * len(names) <= core_count,
        )

    def lacks_features(self, names: frozenset[str]) -> bool:
        """Return whether a record with these `names` lacks at least half of the core features."""
        return not names or self._compute_overlap(names).lacks_half

    def classifies_all_as_rows(self, common_names: frozenset[str]) -> bool:
        """Return whether labelled records that all have `common_names` are certainly rows."""
        has_separate_labels = self.has_separate_labels or self._has_unlabelled_rows
        return not has_separate_labels and not common_names.isdisjoint(self._get_core_names())

    def classify_as_label(self, names: frozenset[str], is_known_id: bool) -> bool:
        """Return whether a labelled record, whose id is not pending, is a label and not a row.

        The more evidence there is that labels arrive separately, the less it has to lack. If a long
        run of records looks like labels and none has ever joined, the statistics are discarded.
        """
        if (overlap := self._overlaps.get(names)) is None:
            if len(self._overlaps) > SAMPLE_INTERVAL:
                self._overlaps = {}
            overlap = self._overlaps[names] = self._compute_overlap(names)
        if not overlap.lacks_any and not overlap.is_disjoint:
            return False
        min_run = min(MIN_UNLABELLED_RUN, max(self._row_count, 1))
        if self.has_separate_labels or self._unlabelled_run >= min_run:
            is_label = overlap.is_disjoint or overlap.lacks_half or not self._has_labelled_rows
        else:
            is_unlike_rows = overlap.is_small and self._sample_count >= MIN_SAMPLE_COUNT
            is_label = (overlap.is_disjoint and overlap.lacks_any) and (
                is_known_id or self._has_unlabelled_rows or is_unlike_rows
            )
        if is_label and not self.has_separate_labels:
            self._label_run += 1
            if self._label_run > min(
                max(self._row_count, MIN_LABEL_RUN_LIMIT), MAX_LABEL_RUN_LIMIT
            ):
                self._counts, self._sample_count, self._row_count = Counter(), 0, 0
                self._core_names, self._overlaps = None, {}
                return False
        return is_label

    def get_state(self) -> State:
        return {
            "feature_counts": sorted(self._counts.items()),
            "sample_count": self._sample_count,
            "row_count": self._row_count,
            "has_separate_labels": self.has_separate_labels,
            "has_labelled_rows": self._has_labelled_rows,
            "has_unlabelled_rows": self._has_unlabelled_rows,
            "unlabelled_run": self._unlabelled_run,
            "label_run": self._label_run,
        }

    def restore_state(self, state: State) -> None:
        self._counts = Counter(dict(state["feature_counts"]))
        self._sample_count, self._row_count = state["sample_count"], state["row_count"]
        self.has_separate_labels = state["has_separate_labels"]
        self._has_labelled_rows = state["has_labelled_rows"]
        self._has_unlabelled_rows = state["has_unlabelled_rows"]
        self._unlabelled_run, self._label_run = state["unlabelled_run"], state["label_run"]
