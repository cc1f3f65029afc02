"""The page's charts, as plotly.js specifications. A chart with no data is None."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamens.evaluation.summary import AccuracyCurve, EvaluationSummary, MemberLifetime
from streamens.report.results import ModelResult

type Chart = dict[str, Any]  # {"data": traces, "layout": layout}
type Trace = dict[str, Any]

PALETTE = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#ca8a04", "#0891b2", "#db2777"]
GRAY, RED = "#94a3b8", "#dc2626"
MIN_POINTS, MAX_POINTS = 10, 128
MIN_ROWS_PER_POINT = 100
MAX_ALARM_MARKERS = 200
MAX_BARS = 12
MAX_LABEL_LENGTH = 40


def build_accuracy_chart(
    results: Sequence[ModelResult], true_drift_rows: Sequence[int]
) -> Chart | None:
    """Return each model's accuracy and drift alarms by row, with the baselines."""
    results = [result for result in results if result.quality.scored_count]
    if not results:
        return None
    traces = []
    for index, result in enumerate(results):
        evaluation, name = result.summary.evaluation, _escape_label(result.name)
        curve, color = evaluation.curve, _get_color(index)
        accuracy_trace = _build_curve_trace(curve, curve.accuracy, name, color=color, width=2)
        traces.append(accuracy_trace)
        if alarm_rows := evaluation.drift.accuracy_drift_rows[-MAX_ALARM_MARKERS:]:
            alarm_name = f"drift alarm ({name})" if len(results) > 1 else "drift alarm"
            traces.append(_build_alarm_trace(alarm_rows, accuracy_trace, alarm_name, color))
    curve = results[0].summary.evaluation.curve
    for accuracies, name, dash in (
        (curve.no_change_accuracy, "repeat the last label", "dash"),
        (curve.majority_accuracy, "majority", "dot"),
    ):
        traces.append(_build_curve_trace(curve, accuracies, name, color=GRAY, width=1.5, dash=dash))
    shapes = [
        {"type": "line", "x0": row, "x1": row, "y0": 0, "y1": 1, "yref": "paper"}
        | {"line": {"color": RED, "width": 1, "dash": "dot"}}
        | {"name": "known drift", "showlegend": row == true_drift_rows[0]}
        for row in true_drift_rows
    ]
    return _build_chart(traces, "row", yaxis={"tickformat": ".0%"}, shapes=shapes)


def build_recall_chart(evaluation: EvaluationSummary) -> Chart | None:
    """Return the recent and overall recall of the classes with the lowest overall recall."""
    overall, recent = evaluation.overall.classes, evaluation.recent.classes
    indices = [index for index, metrics in enumerate(overall) if metrics.scored_count]
    indices = sorted(indices, key=lambda index: overall[index].recall or 0.0)[:MAX_BARS]
    series = {
        "recent": [recent[index].recall for index in indices],
        "overall": [overall[index].recall for index in indices],
    }
    return _build_bar_chart([overall[index].label for index in indices], series, "recall")


def build_drift_chart(evaluation: EvaluationSummary) -> Chart | None:
    """Return the drift score and missing rate of the features with the highest scores."""
    features = evaluation.drift.top_features[:MAX_BARS]
    series = {
        "now or lately": [metrics.score for metrics in features],
        "missing": [metrics.missing_rate for metrics in features],
    }
    return _build_bar_chart([metrics.feature for metrics in features], series, "effect size")


def build_lifetime_chart(lifetimes: Sequence[MemberLifetime]) -> Chart | None:
    """Return one horizontal segment per member, colored by the reason that it was pruned."""
    if not lifetimes:
        return None
    # One trace per reason. None separates a trace's segments.
    points: dict[str, tuple[list[int | None], list[int | None]]] = {}
    for index, lifetime in enumerate(sorted(lifetimes, key=lambda lifetime: lifetime.start_row)):
        x_values, y_values = points.setdefault(lifetime.prune_reason or "", ([], []))
        x_values += [lifetime.start_row, lifetime.end_row, None]
        y_values += [index, index, None]
    line_width = min(120 / len(lifetimes) + 1, 6)
    traces = [
        {
            "x": x_values,
            "y": y_values,
            "name": f"pruned: {reason}" if reason else "living",
            "mode": "lines",
            "line": {"color": _get_color(index), "width": line_width},
        }
        for index, (reason, (x_values, y_values)) in enumerate(sorted(points.items()))
    ]
    return _build_chart(traces, "rows learned", yaxis={"visible": False}, showlegend=True)


def _get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def _escape_label(value: object) -> str:
    """Truncate and escape user-supplied text, since plotly.js renders links and other tags."""
    return html.escape(str(value)[:MAX_LABEL_LENGTH], quote=False)


def _build_chart(traces: list[Trace], x_title: str, **layout: Any) -> Chart:
    axis = {"gridcolor": "#e2e8f0", "zeroline": False, "automargin": True}
    return {
        "data": traces,
        "layout": layout
        | {
            "xaxis": axis | {"title": {"text": x_title}} | layout.get("xaxis", {}),
            "yaxis": axis | layout.get("yaxis", {}),
            "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#334155"},
            "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        },
    }


def _build_curve_trace(
    curve: AccuracyCurve, accuracies: Sequence[float], name: str, **line_style: Any
) -> Trace:
    """Plot `accuracies`, one of `curve`'s lists, merging adjacent periods to reduce noise."""
    counts = np.array(curve.scored_counts)
    point_count = min(max(int(counts.sum()) // MIN_ROWS_PER_POINT, MIN_POINTS), MAX_POINTS)
    starts = np.arange(0, len(counts), max(len(counts) // point_count, 1))
    if len(starts) > 1 and counts[starts[-1] :].sum() < counts[: starts[1]].sum() / 2:
        starts = starts[:-1]  # Merge a last point with under half the rows into the previous one.
    means = np.add.reduceat(counts * accuracies, starts) / np.add.reduceat(counts, starts)
    rows = np.maximum.reduceat(curve.end_rows, starts)
    return {
        "x": rows.tolist(),
        "y": means.tolist(),
        "name": name,
        "mode": "lines",
        "line": line_style,
    }


def _build_alarm_trace(rows: list[int], accuracy_trace: Trace, name: str, color: str) -> Trace:
    """Put a marker on `accuracy_trace` at each of `rows`."""
    y_values = np.interp(rows, accuracy_trace["x"], accuracy_trace["y"]).tolist()
    outline = {"color": RED, "width": 2}
    marker = {"symbol": "triangle-down", "size": 12, "color": color, "line": outline}
    return {"x": rows, "y": y_values, "name": name, "mode": "markers", "marker": marker}


def _build_bar_chart(
    labels: Sequence[object], series: Mapping[str, Sequence[float | None]], x_title: str
) -> Chart | None:
    """Plot two series of values from 0 to 1, each with one horizontal bar per label."""
    if not labels:
        return None
    positions = list(range(len(labels)))
    traces = [
        {"type": "bar", "orientation": "h", "name": name, "x": values, "y": positions}
        | {"marker": {"color": color}, "hovertemplate": "%{x:.3f}"}
        for (name, values), color in zip(series.items(), (PALETTE[0], GRAY), strict=True)
    ]
    y_axis = {
        "tickvals": positions,
        "ticktext": [f"{_escape_label(label)} " for label in labels],
        "autorange": "reversed",
    }
    return _build_chart(traces, x_title, xaxis={"range": [0, 1]}, yaxis=y_axis)
