"""Typed summaries of a model's prediction quality, drift and ensemble.

A field's `name=` is its key in `replay --json`. The keys and their order are public.
"""

from typing import Any, Literal

from msgspec import Struct, field

from streamens.data.values import Label

# The lower and upper bound of a 95% confidence interval.
type Interval = tuple[float, float]
# A drift event as the events output has it. Its keys depend on its "event" (docs/monitoring.md).
type EventObject = dict[str, Any]
# Statistics over the members. Empty if there are no members.
type MemberDistribution = dict[Literal["min", "median", "max"], int | float]


class ClassMetrics(Struct, frozen=True, kw_only=True):
    """One class's counts and ratios. A ratio is None if its denominator is 0."""

    label: Label = field(name="class")
    scored_count: int = field(name="scored")
    predicted_count: int = field(name="predicted")
    correct_count: int = field(name="correct")
    precision: float | None
    recall: float | None


class QualityMetrics(Struct, frozen=True, kw_only=True):
    """The quality of the non-null predictions in one window. An undefined metric is None.

    The "no change" baseline predicts the last label learned, and "majority" the most frequent.
    `confusion` is indexed by true class and then by predicted class, in the order of `classes`.
    """

    scored_count: int = field(name="scored")
    correct_count: int = field(name="correct")
    no_change_correct_count: int = field(name="no_change_correct")
    majority_correct_count: int = field(name="majority_correct")
    accuracy: float | None
    accuracy_interval: Interval | None
    no_change_accuracy: float | None
    majority_accuracy: float | None
    kappa: float | None
    log_loss: float | None
    pr_auc: float | None
    roc_auc: float | None
    calibration_error: float | None
    classes: list[ClassMetrics]
    confusion: list[list[int]]


class AccuracyCurve(Struct, frozen=True, kw_only=True):
    """Accuracy over consecutive periods of the stream, without those that have no scored row.

    Each list has one item per period. For models that learned the same rows, equal
    `period_indices` denote the same rows.
    """

    end_rows: list[int] = field(name="row")
    scored_counts: list[int] = field(name="scored")
    accuracy: list[float]
    no_change_accuracy: list[float]
    majority_accuracy: list[float]
    period_indices: list[int] = field(name="period")


class FeatureDriftMetrics(Struct, frozen=True, kw_only=True):
    """One feature's distance from its reference window.

    `effect_size` is that of the latest window. `score` ranks the features, and also reflects a
    recent drift after the reference window has been replaced.
    """

    feature: str
    score: float
    effect_size: float = field(name="size")
    missing_rate: float
    last_drift_row: int | None
    last_drift_size: float | None
    last_drift_direction: str | None


class DriftSummary(Struct, frozen=True, kw_only=True):
    """`event_counts` has lifetime totals by event type. The lists are capped in length."""

    accuracy_drift_rows: list[int] = field(name="drifts")
    event_counts: dict[str, int] = field(name="drift_counts")
    recent_events: list[EventObject] = field(name="events")
    top_features: list[FeatureDriftMetrics] = field(name="drifting_features")


class EvaluationSummary(Struct, frozen=True, kw_only=True):
    """All that an evaluator measures. `overall` and `recent` list the same classes.

    `unanswered_count` is the number of null predictions, whether or not their label has arrived.
    """

    unanswered_count: int = field(name="unanswered")
    overall: QualityMetrics
    recent: QualityMetrics
    drift: DriftSummary
    curve: AccuracyCurve


class FeatureImportance(Struct, frozen=True, array_like=True):
    """A feature's fraction of the total importance."""

    feature: str
    importance: float


class MemberLifetime(Struct, frozen=True, kw_only=True):
    """A span of learned rows. An active member's ends at the current row, with no reason."""

    start_row: int = field(name="born")
    end_row: int = field(name="ended")
    prune_reason: str | None = field(name="reason")


class EnsembleSummary(Struct, frozen=True, kw_only=True):
    """The current members, and lifetime totals of the changes to them."""

    added_count: int = field(name="added")
    recalled_count: int = field(name="recalled")
    pruned_by_reason: dict[str, int]
    ages: MemberDistribution
    vote_weights: MemberDistribution
    diversity: float | None
    feature_importance: list[FeatureImportance]
    lifetimes: list[MemberLifetime]
