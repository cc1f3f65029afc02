"""The HTML page. Its scripts and data are inline, so it makes no network requests."""

import functools
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from streamens.report import charts
from streamens.report.formatting import format_comparison, format_event, format_metric_table
from streamens.report.results import ModelResult

if TYPE_CHECKING:
    import jinja2

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
MAX_EVENTS_SHOWN = 8


def render_page(
    title: str,
    results: Sequence[ModelResult],
    subtitle: str | None = None,
    true_drift_rows: Sequence[int] = (),
    refresh_seconds: int | None = None,
) -> str:
    """Return the page for `results`. With `refresh_seconds`, the browser reloads it."""
    return _load_template().render(
        title=title,
        subtitle=subtitle,
        refresh_seconds=refresh_seconds,
        comparison=format_comparison(results),
        names=[result.name for result in results],
        metric_table=format_metric_table(results),
        accuracy_chart=charts.build_accuracy_chart(results, true_drift_rows),
        sections=[_build_section(result) for result in results],
    )


@functools.cache
def _load_template() -> jinja2.Template:
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    constants = {"plotly_script": get_plotlyjs(), "security_policy": CONTENT_SECURITY_POLICY}
    return environment.from_string(source, constants)


def _build_section(result: ModelResult) -> dict[str, Any]:
    """Return the template variables of one model's section."""
    evaluation = result.summary.evaluation
    events = reversed(evaluation.drift.recent_events[-MAX_EVENTS_SHOWN:])
    return {
        "name": result.name,
        "failed_expectations": result.failed_expectations,
        "events": [(f"{event['row']:,}", format_event(event)) for event in events],
        "charts": {
            "Recall by class": charts.build_recall_chart(evaluation),
            "Drifting features": charts.build_drift_chart(evaluation),
            "Members' lifetimes": charts.build_lifetime_chart(result.summary.ensemble.lifetimes),
        },
    }
