"""Member statistics and events, for monitors and pruning policies."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from streamens.data.values import FeatureName
from streamens.jit.arrays import ClassIndexArray, Float64Array, Int64Array
from streamens.members.pool import ABSTAIN
from streamens.models.block_estimator import BlockEstimator
from streamens.models.event_log import CAUSES, MemberEventLog
from streamens.models.member_loop import HISTORY_ROWS, MemberLoopState

DIVERSITY_ROWS = 512


class MemberInfo(NamedTuple):
    """One member. `born` is the learned row count at its creation, and `age` is in rows."""

    born: int
    age: int
    vote_weight: float
    error: float


class MemberEvent(NamedTuple):
    """A member was "added", "pruned" or "recalled" when `clock` rows had been learned.

    `reason` is empty unless `kind` is "pruned". `born` and `age` are as in `MemberInfo`.
    """

    sequence: int
    clock: int
    kind: str
    reason: str
    born: int
    age: int
    error: float


class MemberStatistics(NamedTuple):
    """Per-member statistics. The first axis of every array is the member."""

    learned_row_count: int
    created_at_rows: Int64Array
    errors: Float64Array
    weights: Float64Array
    idle_rows: Int64Array  # rows since the member last had a significant vote weight
    predicted_classes: ClassIndexArray  # (members, recent rows)

    def select_members(self, indices: Int64Array) -> MemberStatistics:
        return MemberStatistics(
            self.learned_row_count,
            self.created_at_rows[indices],
            self.errors[indices],
            self.weights[indices],
            self.idle_rows[indices],
            self.predicted_classes[indices],
        )

    def normalize_weights(self) -> Float64Array:
        """Return vote weights that sum to 1. They are uniform if all weights are zero."""
        weights = self.weights if self.weights.any() else np.ones(len(self.weights))
        normalized_weights: Float64Array = weights / weights.sum()
        return normalized_weights

    def describe_members(self) -> list[MemberInfo]:
        ages = self.learned_row_count - self.created_at_rows
        columns = self.created_at_rows, ages, self.normalize_weights(), self.errors
        return list(map(MemberInfo, *(column.tolist() for column in columns), strict=True))

    def compute_disagreement(self) -> float | None:
        """Return the fraction of pairs of votes on a row that differ, or None if there are none."""
        predicted_classes = self.predicted_classes[:, -DIVERSITY_ROWS:]
        has_voted = predicted_classes != ABSTAIN
        n_votes = has_voted.sum(axis=0)
        n_pairs = (n_votes * (n_votes - 1)).sum()
        if not n_pairs:
            return None
        # Counting votes per (class, row) makes the cost linear in the number of members.
        counts = np.bincount(
            predicted_classes[has_voted].astype(np.int64) * len(n_votes) + has_voted.nonzero()[1]
        )
        return float(1.0 - (counts * (counts - 1)).sum() / n_pairs)

    def average_importances(
        self, by_member: Float64Array, names: Sequence[FeatureName]
    ) -> dict[FeatureName, float]:
        """Normalize each row of `by_member` (members, features), and average by vote weight."""
        by_member = by_member[:, : len(names)]
        fractions = by_member / np.maximum(by_member.sum(axis=1, keepdims=True), 1e-300)
        totals = (fractions * self.normalize_weights()[:, None]).sum(axis=0)
        if not totals.any():
            return {}
        importances = dict.fromkeys(names, 0.0)
        # A name has two columns if it has held both numbers and text.
        for name, fraction in zip(names, (totals / totals.sum()).tolist(), strict=True):
            importances[name] += fraction
        return importances


@runtime_checkable
class InspectableLearner(Protocol):
    """The optional interface of a `BlockLearner` that consists of members."""

    def count_members(self) -> int:
        """Return the current number of members."""

    def get_member_statistics(self) -> MemberStatistics:
        """Return the members' statistics. It is called only after a row has been learned."""

    def compute_importances(self) -> Float64Array | None:
        """Return unnormalized (members, features) importances, or None if there are none."""


class MemberInspector:
    """Thread-safe, read-only queries about the members of an estimator's learner."""

    def __init__(self, estimator: BlockEstimator) -> None:
        self._estimator = estimator
        self._event_log = estimator.context.event_log
        learner = estimator.learner
        self._learner = learner if isinstance(learner, InspectableLearner) else None

    def count_members(self) -> int:
        return self._learner.count_members() if self._learner else 0

    def count_events(self) -> int:
        return int(self._event_log.n_events[0])

    def count_events_by_cause(self) -> dict[tuple[str, str], int]:
        with self._estimator.lock:
            return dict(zip(CAUSES, self._event_log.totals.tolist(), strict=True))

    def count_pruned(self) -> int:
        counts = self.count_events_by_cause()
        return sum(count for (event_type, _), count in counts.items() if event_type == "pruned")

    def read_events(self, since: int) -> list[MemberEvent]:
        with self._estimator.lock:
            return read_events(self._event_log, since)

    def describe_members(self) -> list[MemberInfo]:
        with self._estimator.lock:
            learner = self._get_trained_learner()
            return learner.get_member_statistics().describe_members() if learner else []

    def compute_diversity(self) -> float | None:
        with self._estimator.lock:
            learner = self._get_trained_learner()
            return learner.get_member_statistics().compute_disagreement() if learner else None

    def compute_feature_importance(self) -> dict[FeatureName, float]:
        with self._estimator.lock:
            learner = self._get_trained_learner()
            if learner is None or (by_member := learner.compute_importances()) is None:
                return {}
            names = self._estimator.schema.names
            return learner.get_member_statistics().average_importances(by_member, names)

    def _get_trained_learner(self) -> InspectableLearner | None:
        return self._learner if self._estimator.n_learned else None


def compute_recent_statistics(state: MemberLoopState, weights: Float64Array) -> MemberStatistics:
    """Return statistics whose errors cover each member's last `HISTORY_ROWS` learned rows."""
    step, created_at_rows = int(state.step[0]), state.created_at_rows
    steps = np.arange(max(step - HISTORY_ROWS, 0), step)
    indices = steps % HISTORY_ROWS
    predicted_classes = state.predicted_classes.take(indices, axis=1)
    existed = steps >= created_at_rows[:, None]
    error_counts = ((predicted_classes != state.labels[indices]) & existed).sum(axis=1)
    errors = error_counts / np.maximum(existed.sum(axis=1), 1)
    idle_rows = np.zeros(len(created_at_rows), np.int64)
    return MemberStatistics(step, created_at_rows, errors, weights, idle_rows, predicted_classes)


def read_events(event_log: MemberEventLog, since: int) -> list[MemberEvent]:
    """Return the retained events whose sequence number is at least `since`."""
    stop, capacity = int(event_log.n_events[0]), len(event_log.events)
    sequences = range(max(since, stop - capacity, 0), stop)
    events = event_log.events[[sequence % capacity for sequence in sequences]].tolist()
    member_events = []
    for sequence, (step, created_at_row, error, cause) in zip(sequences, events, strict=True):
        (event_type, reason), age = CAUSES[cause], step - created_at_row
        member_events.append(
            MemberEvent(sequence, step, event_type, reason, created_at_row, age, error)
        )
    return member_events
