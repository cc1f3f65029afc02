"""The per-feature drift state: the current effect size and the last reported drift."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamens.evaluation.drift import kernel
from streamens.evaluation.drift.kernel import COMPARISON_DTYPE, DIRECTIONS, DRIFT_STATE_DTYPE
from streamens.evaluation.summary import FeatureDriftMetrics
from streamens.jit.arrays import Float64Array, StructuredArray
from streamens.jit.compilation import compile_entry_point
from streamens.storage.arrays import restore_array, to_stored_array
from streamens.storage.state import State


class DriftKernels(NamedTuple):
    summarize_windows: Callable[..., None]
    compare_summaries: Callable[..., None]
    update_drift_states: Callable[..., None]


@functools.cache
def load_kernels() -> DriftKernels:
    """Return the compiled kernels. The first call compiles them or reads the disk cache."""
    matrix = np.zeros((0, 0))
    states, comparisons = np.zeros(0, DRIFT_STATE_DTYPE), np.zeros(0, COMPARISON_DTYPE)
    return DriftKernels(
        compile_entry_point(kernel.summarize_windows, matrix, matrix),
        compile_entry_point(kernel.compare_summaries, matrix, matrix, matrix, comparisons),
        compile_entry_point(kernel.update_drift_states, states, comparisons, 0),
    )


class FeatureDriftStates:
    """One `DRIFT_STATE_DTYPE` record per feature name, numeric or categorical."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}
        self._records: StructuredArray = np.zeros(0, DRIFT_STATE_DTYPE)

    def register_features(self, names: Sequence[str]) -> list[int]:
        """Return the record index of each name, appending a zeroed record for each new name."""
        indices = [self._indices.setdefault(name, len(self._indices)) for name in names]
        if new_count := len(self._indices) - len(self._records):
            new_records = np.zeros(new_count, DRIFT_STATE_DTYPE)
            self._records = np.concatenate([self._records, new_records]).view(DRIFT_STATE_DTYPE)
        return indices

    def update(self, comparisons: StructuredArray, row: int) -> None:
        """Apply the comparisons of the window that ends at `row`, and set their output fields."""
        load_kernels().update_drift_states(self._records, comparisons, row)

    def rank_by_effect_size(self, names: Sequence[str], limit: int) -> list[dict[str, Any]]:
        """Return event entries for the `limit` of `names` with the largest current effect size."""
        effect_sizes = self._records["effect_size"][[self._indices[name] for name in names]]
        return [
            {
                "feature": name,
                "size": effect_size,
                "direction": DIRECTIONS[self._records[self._indices[name]]["direction"]],
            }
            for name, effect_size in _select_top(names, effect_sizes, limit)
        ]

    def rank_by_score(self, limit: int) -> list[FeatureDriftMetrics]:
        """Return summary entries for the `limit` features with the most current or recent drift."""
        scores = np.maximum(self._records["effect_size"], self._records["rank_score"])
        return [
            self._build_summary_entry(name, score)
            for name, score in _select_top(list(self._indices), scores, limit)
        ]

    def _build_summary_entry(self, name: str, score: float) -> FeatureDriftMetrics:
        record = self._records[self._indices[name]]
        last_direction = DIRECTIONS[record["last_drift_direction"]]
        return FeatureDriftMetrics(
            feature=name,
            score=score,
            effect_size=float(record["effect_size"]),
            missing_rate=float(record["missing_rate"]),
            last_drift_row=int(record["last_drift_row"]) if last_direction else None,
            last_drift_size=float(record["last_drift_size"]) if last_direction else None,
            last_drift_direction=last_direction,
        )

    def get_state(self) -> State:
        return {"names": list(self._indices), "records": to_stored_array(self._records)}

    def restore_state(self, state: State) -> None:
        self._indices = {name: index for index, name in enumerate(state["names"])}
        self._records = np.zeros(len(self._indices), DRIFT_STATE_DTYPE)
        restore_array(state["records"], to_stored_array(self._records), "drift_states.records")


def _select_top(names: Sequence[str], scores: Float64Array, limit: int) -> list[tuple[str, float]]:
    """Return the `limit` (name, score) pairs with the highest scores, breaking ties by name."""
    ranked = sorted(zip((-scores).tolist(), names, strict=True))[:limit]
    return [(name, -negated_score) for negated_score, name in ranked]
