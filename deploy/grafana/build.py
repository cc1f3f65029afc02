"""Write the two dashboards as JSON with the Grafana SDK: python deploy/grafana/build.py"""

from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode
from grafana_foundation_sdk.models.dashboard import DataSourceRef, VariableRefresh

DATA_SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")


def select_metric(name, labels=""):
    return f'streamens_{name}{{job=~"$job"{labels and ", " + labels}}}'


def select_recent(name, labels=""):
    """Return the selector of a quality metric over the recent window."""
    return select_metric(name, 'window="recent"' + (labels and ", " + labels))


def sum_rate(name, group_by="", labels=""):
    return f"sum by ({group_by}) (rate({select_metric(name, labels)}[$__rate_interval]))"


def build_quantile_queries(name):
    """Return {legend: query} for the median and the 99th percentile of a histogram."""
    buckets = sum_rate(f"{name}_seconds_bucket", "le")
    return {
        f"{quantile:.0%}": f"histogram_quantile({quantile}, {buckets})" for quantile in (0.5, 0.99)
    }


def aggregate_by(label, series, operator="max"):
    """Return {legend template: query} for one line per value of `label`."""
    return {f"{{{{{label}}}}}": f"{operator} by ({label}) ({series})"}


def build_accuracy_query(name):
    """Return an accuracy query from counters, because per-worker ratios cannot be averaged."""
    return f"{sum_rate(name)} / {sum_rate('scored_rows_total')}"


RECENT_ACCURACY = select_recent("accuracy_ratio")
RECENT_MAJORITY_ACCURACY = select_recent("majority_accuracy_ratio")
ACCURACY_DRIFT_COUNT = select_metric("drifts_total", 'kind="accuracy_drift"')
LABELLED_FILTER = 'outcome=~"joined|defaulted"'
RESOLVED_FILTER = 'outcome=~"joined|defaulted|expired|evicted"'

# A dashboard is (stat panels, time series panels), and a panel is (title, unit, {legend: query}).
MODEL_PANELS = (
    [
        ("Recent accuracy", "percentunit", {"": f"avg({RECENT_ACCURACY})"}),
        (
            "Ahead of the majority class by",
            "percentunit",
            {"": f"avg({RECENT_ACCURACY} - {RECENT_MAJORITY_ACCURACY})"},
        ),
        (
            "Accuracy drifts in this range",
            "short",
            {"": f"round(sum(increase({ACCURACY_DRIFT_COUNT}[$__range])))"},
        ),
        (
            "Since the last label",
            "s",
            {"": f"time() - max({select_metric('last_label_timestamp_seconds')})"},
        ),
    ],
    [
        (
            "Accuracy against the baselines",
            "percentunit",
            {
                "model": build_accuracy_query("correct_rows_total"),
                "repeat the last label": build_accuracy_query("no_change_correct_rows_total"),
                "majority": build_accuracy_query("majority_correct_rows_total"),
            },
        ),
        (
            "Accuracy of the last 1,000 rows, with its 95% interval",
            "percentunit",
            {"accuracy": f"avg({RECENT_ACCURACY})"}
            | aggregate_by("bound", select_recent("accuracy_bound_ratio"), "avg"),
        ),
        (
            "Recall by class",
            "percentunit",
            aggregate_by("class", select_recent("recall_ratio"), "avg"),
        ),
        (
            "Precision by class",
            "percentunit",
            aggregate_by("class", select_recent("precision_ratio"), "avg"),
        ),
        (
            "Drifting features (effect size)",
            "none",
            aggregate_by("feature", select_metric("feature_drift_ratio")),
        ),
        (
            "Missing values",
            "percentunit",
            aggregate_by("feature", select_metric("feature_missing_ratio")),
        ),
        (
            "Kappa, log loss and calibration error",
            "none",
            {
                "kappa": f"avg({select_recent('kappa')})",
                "log loss": f"avg({select_recent('log_loss')})",
                "calibration error": f"avg({select_recent('calibration_error_ratio')})",
            },
        ),
        (
            "Feature importance",
            "percentunit",
            aggregate_by("feature", select_metric("feature_importance_ratio"), "avg"),
        ),
        (
            "Members added, pruned and recalled",
            "ops",
            {
                "added": sum_rate("members_added_total"),
                "pruned: {{reason}}": sum_rate("members_pruned_total", "reason"),
                "recalled": sum_rate("members_recalled_total"),
            },
        ),
        (
            "Members' ages in rows",
            "short",
            aggregate_by("statistic", select_metric("member_age_rows")),
        ),
        (
            "Vote shares and diversity",
            "percentunit",
            aggregate_by("statistic", select_metric("member_vote_ratio"))
            | {"disagreement": f"avg({select_metric('diversity_ratio')})"},
        ),
        ("Members", "short", aggregate_by("shard", select_metric("members"))),
    ],
)
SERVICE_PANELS = (
    [
        ("Workers ready", "short", {"": f"sum({select_metric('ready')})"}),
        ("Rows a second", "short", {"": sum_rate("rows_total")}),
        ("Lag in messages", "short", {"": f"sum({select_metric('lag_messages')})"}),
        (
            "Since the last commit",
            "s",
            {"": f"time() - min({select_metric('last_commit_timestamp_seconds')})"},
        ),
    ],
    [
        (
            "Throughput",
            "ops",
            {
                "predicted": sum_rate("rows_total"),
                "learned": sum_rate("learned_rows_total"),
                "unanswered": sum_rate("unanswered_rows_total"),
            },
        ),
        ("Lag in messages", "short", aggregate_by("shard", select_metric("lag_messages"))),
        ("From reading a record to committing it", "s", build_quantile_queries("latency")),
        ("Commit time", "s", build_quantile_queries("commit")),
        (
            "Waiting",
            "short",
            {
                "rows": f"sum({select_metric('waiting_rows')})",
                "labels": f"sum({select_metric('waiting_labels')})",
            },
        ),
        (
            "Rows that got their label",
            "percentunit",
            {
                "join rate": " / ".join(
                    sum_rate("join_outcomes_total", labels=labels)
                    for labels in (LABELLED_FILTER, RESOLVED_FILTER)
                )
            },
        ),
        (
            "Late rows and labels",
            "ops",
            {
                "{{outcome}}": sum_rate("join_outcomes_total", "outcome"),
                "labels received": sum_rate("received_labels_total"),
                "labels too late": sum_rate("late_labels_total"),
            },
        ),
        (
            "Rejected records",
            "ops",
            {
                "{{reason}}": f"{sum_rate('rejected_records_total', 'reason')} > 0",
                "all": sum_rate("rejected_records_total"),
            },
        ),
        ("Answering /predict", "s", build_quantile_queries("predict")),
        (
            "Returns to the last commit",
            "ops",
            {"{{instance}}": sum_rate("failures_total", "instance")},
        ),
        (
            "Memory",
            "bytes",
            aggregate_by("instance", 'process_resident_memory_bytes{job=~"$job"}')
            | {"models": f"sum({select_metric('model_bytes')})"},
        ),
        ("Shards held", "short", aggregate_by("instance", select_metric("shards"))),
    ],
)


def configure_panel(panel, panel_id, title, unit, queries):
    panel.id(panel_id).title(title).unit(unit).datasource(DATA_SOURCE)
    for ref_id, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(ref_id).expr(query).legend_format(legend))
    return panel


def build_drift_annotation(name, kinds, color):
    # The sample value is the annotation's time in milliseconds, which is finer than the query step.
    timestamp_query = (
        f"({select_metric('last_drift_timestamp_seconds', f'kind=~{kinds!r}')} > 0) * 1000"
    )
    return (
        dashboard.AnnotationQuery()
        .name(name)
        .datasource(DATA_SOURCE)
        .enable(True)
        .icon_color(color)
        .expr(timestamp_query)
        .title_format("{{kind}}")
        .use_value_for_time(True)
    )


def build_dashboard_json(name, stat_specs, time_series_specs):
    job = (
        dashboard.QueryVariable("job")
        .datasource(DATA_SOURCE)
        .query("label_values(streamens_build_info, job)")
        .refresh(VariableRefresh.ON_DASHBOARD_LOAD)
    )
    builder = (
        dashboard.Dashboard(f"streamens: {name}")
        .uid(f"streamens-{name}")
        .tags(["streamens"])
        .refresh("10s")
        .time("now-30m", "now")
        .with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
        .with_variable(job)
        .annotation(build_drift_annotation("Accuracy drift", "accuracy_drift|class_drift", "red"))
        .annotation(
            build_drift_annotation("Input drift", "feature_drift|prediction_drift|new_.*", "orange")
        )
    )
    for panel_id, spec in enumerate(stat_specs, 1):
        panel = stat.Panel().span(6).height(4).color_mode(BigValueColorMode.NONE)
        builder.with_panel(configure_panel(panel, panel_id, *spec))
    for panel_id, spec in enumerate(time_series_specs, 1 + len(stat_specs)):
        legend = common.VizLegendOptions().show_legend(True)
        builder.with_panel(
            configure_panel(timeseries.Panel().span(12).height(8).legend(legend), panel_id, *spec)
        )
    return JSONEncoder(sort_keys=True, indent=1).encode(builder.build()) + "\n"


def build_dashboards():
    output_directory = Path(__file__).with_name("dashboards")
    panels_by_name = {"model": MODEL_PANELS, "service": SERVICE_PANELS}
    return {
        output_directory / f"{name}.json": build_dashboard_json(name, *panels)
        for name, panels in panels_by_name.items()
    }


if __name__ == "__main__":
    for path, text in build_dashboards().items():
        path.write_text(text)
