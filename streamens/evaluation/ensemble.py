"""Summary statistics of an ensemble's current members and membership changes."""

import statistics
from collections import Counter
from collections.abc import Sequence

from streamens.evaluation.summary import (
    EnsembleSummary,
    FeatureImportance,
    MemberDistribution,
    MemberLifetime,
)
from streamens.models.base import Model

MAX_RANKED_FEATURES = 20
MAX_LIFETIMES = 200


def describe_ensemble(model: Model) -> EnsembleSummary:
    """Return the "ensemble" object of the summary."""
    members, event_counts = model.members(), model.member_counts()
    totals: Counter[str] = Counter()
    for (kind, _), count in event_counts.items():
        totals[kind] += count
    importances = sorted(model.feature_importance().items(), key=lambda item: -item[1])
    recent_events = model.member_events(max(model.n_member_events - 2 * MAX_LIFETIMES, 0))
    pruned_lifetimes = [
        MemberLifetime(
            start_row=event.born, end_row=event.born + event.age, prune_reason=event.reason
        )
        for event in recent_events
        if event.kind == "pruned"
    ]
    active_lifetimes = [
        MemberLifetime(start_row=member.born, end_row=model.n_learned, prune_reason=None)
        for member in members
    ]
    return EnsembleSummary(
        added_count=totals["added"],
        recalled_count=totals["recalled"],
        pruned_by_reason={
            reason: count for (kind, reason), count in event_counts.items() if kind == "pruned"
        },
        ages=_summarize_values([member.age for member in members]),
        vote_weights=_summarize_values([member.vote_weight for member in members]),
        diversity=model.diversity(),
        feature_importance=[
            FeatureImportance(str(name), importance)
            for name, importance in importances[:MAX_RANKED_FEATURES]
        ],
        lifetimes=(pruned_lifetimes + active_lifetimes)[-MAX_LIFETIMES:],
    )


def _summarize_values(values: Sequence[float]) -> MemberDistribution:
    if not values:
        return {}
    return {"min": min(values), "median": statistics.median(values), "max": max(values)}
