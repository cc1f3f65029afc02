"""Results and events as text, shared by the page and the terminal."""

from collections.abc import Sequence

from streamens.evaluation.summary import EventObject, Interval
from streamens.report.results import ModelResult

NO_VALUE = "-"

_DIRECTION_PHRASES = {
    "up": "moved up",
    "down": "moved down",
    "stuck": "is stuck at one value",
    "missing": "is missing more often",
    "present": "is missing less often",
    "mix": "has another mix of categories",
}


def format_metric_table(results: Sequence[ModelResult]) -> dict[str, list[str]]:
    """Return each metric's title and its text for each result, omitting metrics that none has."""
    rows: dict[str, list[str | None]] = {}
    for result in results:
        for title, text in _format_metrics(result).items():
            rows.setdefault(title, []).append(text)
    return {
        title: [text or NO_VALUE for text in texts] for title, texts in rows.items() if any(texts)
    }


def format_comparison(results: Sequence[ModelResult]) -> str | None:
    """Return a sentence that names the most accurate model, or None if none were compared."""
    differences = [(result.name, result.versus_best) for result in results if result.versus_best]
    if not differences:
        return None
    best_model = differences[0][1].best_model
    not_significantly_worse = [
        name
        for name, difference in differences
        if name != best_model and (difference.interval is None or difference.interval[1] >= 0)
    ]
    if not_significantly_worse:
        names = ", ".join(not_significantly_worse)
        return f"{best_model} is the most accurate, but not clearly ahead of {names}."
    return f"{best_model} is the most accurate, and clearly ahead of the rest."


def format_event(event: EventObject) -> str:
    """Return a one-line description of a drift event."""
    match event["event"]:
        case "accuracy_drift" | "class_drift" as event_type:
            metric = "Accuracy" if event_type == "accuracy_drift" else f"Recall of {event['class']}"
            return f"{metric} fell from {event['before']:.0%} to {event['after']:.0%}"
        case "feature_drift":
            details = f"effect size {event['size']:.2f}"
            if other_count := len(event["features"]) - 1:
                details += f"; {other_count} more drifted"
            return f"{event['feature']} {_DIRECTION_PHRASES[event['direction']]} ({details})"
        case "new_category":
            return f"{event['feature']} has new categories: {', '.join(event['categories'])}"
        case "new_class":
            return f"A new class: {event['class']}"
        case _:
            return f"The mix of predicted classes changed (effect size {event['size']:.2f})"


def _format_metrics(result: ModelResult) -> dict[str, str | None]:
    """Return the text of each metric by title. None marks an absent optional metric."""
    summary, quality, detection = result.summary, result.quality, result.detection
    return {
        "accuracy": _format_accuracy(result),
        "95% interval": _format_interval(quality.accuracy_interval, ".1f"),
        "against the best": _format_difference(result),
        "recent accuracy": _format_percent(summary.evaluation.recent.accuracy),
        "repeat last label": _format_percent(quality.no_change_accuracy),
        "majority": _format_percent(quality.majority_accuracy),
        "kappa": _format_number(quality.kappa, ",.3f") or NO_VALUE,
        "log loss": _format_number(quality.log_loss, ",.3f") or NO_VALUE,
        "PR-AUC": _format_number(quality.pr_auc, ",.3f"),
        "ROC-AUC": _format_number(quality.roc_auc, ",.3f"),
        "calibration error": _format_number(quality.calibration_error, ",.3f"),
        "drift alarms": f"{summary.evaluation.drift.event_counts['accuracy_drift']:,}",
        "drifts missed": _format_number(detection.missed_drifts, "g") if detection else None,
        "false alarms": _format_number(detection.false_alarms, "g") if detection else None,
        "rows to detect": _format_number(detection.detection_delay, ",.0f") if detection else None,
        "rows": f"{summary.predicted_count:,}",
        "rows scored": f"{quality.scored_count:,}",
        "unanswered": f"{summary.evaluation.unanswered_count:,}",
        "rejected": f"{summary.rejected_count:,}",
        "members": f"{summary.member_count:,}",
        "pruned": f"{summary.pruned_count:,}",
        "size": f"{summary.model_bytes / 1e6:.1f} MB",
        "rows a second": _format_number(result.rows_per_second, ",.0f"),
    }


def _format_number(value: float | None, format_spec: str) -> str | None:
    return None if value is None else format(value, format_spec)


def _format_percent(fraction: float | None) -> str:
    return NO_VALUE if fraction is None else f"{100 * fraction:.2f}%"


def _format_interval(interval: Interval | None, format_spec: str) -> str | None:
    """Return the bounds in percentage points."""
    if interval is None:
        return None
    return " to ".join(format(100 * bound, format_spec) for bound in interval)


def _format_accuracy(result: ModelResult) -> str:
    text, statistics = _format_percent(result.quality.accuracy), result.seed_statistics
    std = statistics.standard_deviations["accuracy"] if statistics else None
    return text if std is None else f"{text} ± {100 * std:.2f}"


def _format_difference(result: ModelResult) -> str | None:
    versus_best = result.versus_best
    if versus_best is None:
        return None
    if versus_best.best_model == result.name:
        return "best"
    text = f"{100 * versus_best.difference:+.2f}"
    interval = _format_interval(versus_best.interval, "+.2f")
    return f"{text} ({interval})" if interval else text
