"""Window statistics of one categorical feature: its most frequent and its new categories."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from streamens.evaluation.drift.kernel import MIN_VALUE_COUNT
from streamens.storage.state import State

TOP_CATEGORY_COUNT = 8
MAX_SEEN_CATEGORIES = 1000
MAX_CATEGORIES_PER_EVENT = 10


class CategorySummary(NamedTuple):
    """The summary of one closed window."""

    # The most frequent categories, each with its fraction of the non-missing values. Empty if
    # the window had fewer than `MIN_VALUE_COUNT` values.
    top_frequencies: dict[str, float]
    missing_rate: float


@dataclass
class CategoryTracker:
    """Counts one feature's categories in the open window, and keeps earlier windows' summaries."""

    window_counts: Counter[str] = field(default_factory=Counter)
    seen_categories: dict[str, None] = field(default_factory=dict)  # an insertion-ordered set
    reference_summary: CategorySummary | None = None
    previous_summary: CategorySummary | None = None
    had_new_categories: bool = True  # in the last closed window
    distinct_fraction: float = 0.0  # distinct categories per row, in the last closed window

    def summarize_window(self, row_count: int) -> CategorySummary:
        """Summarize the open window, which has `row_count` rows including missing values."""
        counts, value_count = self.window_counts, self.window_counts.total()
        missing_rate = 1 - value_count / row_count
        if value_count < MIN_VALUE_COUNT:
            return CategorySummary({}, missing_rate)
        # The outer sort is stable, so ties stay in name order.
        ranked = sorted(sorted(counts), key=counts.__getitem__, reverse=True)[:TOP_CATEGORY_COUNT]
        frequencies = {category: counts[category] / value_count for category in ranked}
        return CategorySummary(frequencies, missing_rate)

    def compute_distance(self, earlier: CategorySummary, current: CategorySummary) -> float:
        """Return a lower bound on the total variation distance from `earlier` to the open window.

        `current` must be the summary of the open window. The result is 0 if either window had
        too few values.
        """
        earlier_frequencies = earlier.top_frequencies
        if not current.top_frequencies or not earlier_frequencies:
            return 0.0
        counts, value_count = self.window_counts, self.window_counts.total()
        # A category that `earlier` omits was at most as frequent as the rarest one that it lists.
        is_truncated = len(earlier_frequencies) == TOP_CATEGORY_COUNT
        omitted_frequency = min(earlier_frequencies.values()) if is_truncated else 0.0
        total_decrease = sum(
            max(frequency - counts[category] / value_count, 0.0)
            for category, frequency in earlier_frequencies.items()
        )
        total_increase = sum(
            max(frequency - earlier_frequencies.get(category, omitted_frequency), 0.0)
            for category, frequency in current.top_frequencies.items()
        )
        return float(max(total_decrease, total_increase))

    def detect_new_categories(self, row_count: int) -> dict[str, Any] | None:
        """Mark the open window's categories as seen, and return event fields for the new ones.

        Return None if the previous window also had new categories. Otherwise a feature with
        unbounded cardinality would raise an event in every window.
        """
        if len(self.seen_categories) >= MAX_SEEN_CATEGORIES:
            return None
        counts = self.window_counts
        new_categories = sorted(
            counts.keys() - self.seen_categories.keys(),
            key=lambda category: (-counts[category], category),
        )
        self.seen_categories.update(dict.fromkeys(new_categories))
        should_report = bool(new_categories) and not self.had_new_categories
        self.had_new_categories = bool(new_categories)
        if not should_report:
            return None
        return {
            "size": sum(counts[category] for category in new_categories) / row_count,
            "categories": new_categories[:MAX_CATEGORIES_PER_EVENT],
        }

    def reset_window(self, row_count: int) -> None:
        """Record the open window's `distinct_fraction`, and start an empty window."""
        self.distinct_fraction = len(self.window_counts) / row_count
        self.window_counts = Counter()

    def get_state(self) -> State:
        return {
            "window_counts": list(self.window_counts.items()),
            "seen_categories": list(self.seen_categories),
            "reference_summary": _serialize_summary(self.reference_summary),
            "previous_summary": _serialize_summary(self.previous_summary),
            "had_new_categories": self.had_new_categories,
            "distinct_fraction": self.distinct_fraction,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(
            window_counts=Counter(dict(state["window_counts"])),
            seen_categories=dict.fromkeys(state["seen_categories"]),
            reference_summary=_deserialize_summary(state["reference_summary"]),
            previous_summary=_deserialize_summary(state["previous_summary"]),
            had_new_categories=state["had_new_categories"],
            distinct_fraction=state["distinct_fraction"],
        )


def _serialize_summary(summary: CategorySummary | None) -> State | None:
    if summary is None:
        return None
    return {
        "top_frequencies": list(summary.top_frequencies.items()),
        "missing_rate": summary.missing_rate,
    }


def _deserialize_summary(state: State | None) -> CategorySummary | None:
    if state is None:
        return None
    return CategorySummary(dict(state["top_frequencies"]), state["missing_rate"])
