"""Prometheus metrics, as of the last commit. Every label has a bounded set of values."""

from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from typing import NamedTuple

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from streamens.connector_api.contracts import SourceEventKind
from streamens.errors import REJECTION_REASONS
from streamens.evaluation.summary import EnsembleSummary, EvaluationSummary, QualityMetrics
from streamens.pipeline.join.counts import JOIN_OUTCOMES, LABEL_STATISTICS
from streamens.service.status import CommittedShardView, Status

MAX_CLASSES = 50
MAX_CONFUSION_CLASSES = 10
MAX_LABEL_LENGTH = 100
_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2.5, 5, 10, 30)

# By name without the "streamens_" prefix. A name in "_total" is a counter, and any other a gauge.
_HELP_TEXTS = {
    "build_info": "The version of streamens.",
    "ready": "Whether /readyz returns 200.",
    "shards": "Shards assigned to this worker.",
    "failures_total": "Failures after which the worker recovered its last commit.",
    "last_source_event_timestamp_seconds": "Time of the last event about the input topics, or 0.",
    "lag_messages": "Messages not yet read.",
    "model_info": "The model's name.",
    "rows_total": "Rows predicted.",
    "learned_rows_total": "Rows learned.",
    "unanswered_rows_total": "Rows with a null prediction, which no quality metric counts.",
    "scored_rows_total": "Non-null predictions whose label has arrived.",
    "correct_rows_total": "Scored predictions that were correct.",
    "no_change_correct_rows_total": "Scored rows whose label was the last label learned.",
    "majority_correct_rows_total": "Scored rows whose label was the most frequent class.",
    "members": "Members in the ensemble.",
    "model_bytes": "The size of the model's arrays.",
    "waiting_rows": "Rows buffered until their label arrives.",
    "waiting_labels": "Labels buffered until their row arrives.",
    "unmatched_settings": "Configured columns and classes that have matched nothing so far.",
    "rejected_records_total": "Records rejected.",
    "join_outcomes_total": "Outcomes of the label join.",
    "received_labels_total": "Labels in the input, alone or in a row. Default labels do not count.",
    "early_labels_total": "Labels that were buffered because their row had not arrived.",
    "late_labels_total": "Labels that arrived after their row expired or got the default label.",
    "learned_corrections_total": "Late labels that were learned.",
    "provisional_labels_total": "Reports and default labels learned before their row expired.",
    "last_commit_timestamp_seconds": "Time of the last commit.",
    "last_label_timestamp_seconds": "Time of the last commit with a true label, or of the start.",
    "drifts_total": "Drift events.",
    "last_drift_timestamp_seconds": "Time of the last drift event, or 0.",
    "feature_drift_ratio": "Drift effect size of the features with the most drift.",
    "feature_missing_ratio": "Fraction of missing values of the features with the most drift.",
    "accuracy_ratio": "Accuracy of the emitted predictions.",
    "no_change_accuracy_ratio": "Accuracy of predicting the last label learned.",
    "majority_accuracy_ratio": "Accuracy of predicting the most frequent class.",
    "kappa": "Cohen's kappa.",
    "log_loss": "Mean log loss, in nats.",
    "pr_auc_ratio": "Area under the precision-recall curve of the rarer of two classes.",
    "roc_auc_ratio": "Area under the ROC curve, for two classes.",
    "calibration_error_ratio": "Expected calibration error of the most probable class, in 10 bins.",
    "accuracy_bound_ratio": "Bounds of the 95% confidence interval of accuracy.",
    "precision_ratio": "Precision of a class.",
    "recall_ratio": "Recall of a class.",
    "confusion_rows": "The confusion matrix.",
    "member_age_rows": "Members' ages in learned rows.",
    "member_vote_ratio": "Members' normalized vote weights.",
    "diversity_ratio": "Fraction of member pairs that disagree on a row.",
    "feature_importance_ratio": "Importance of the most important features.",
    "members_added_total": "Members added.",
    "members_recalled_total": "Members restored from the archive.",
    "members_pruned_total": "Members removed.",
}


class _Sample(NamedTuple):
    """One value of the metric `name`. It is not exported if it is None."""

    name: str
    value: float | None
    labels: Mapping[str, object] = {}


class ServiceMetrics:
    """A registry with the latency histograms and a collector that reads `status` on each scrape."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self.registry = prometheus_client.CollectorRegistry()
        self.registry.register(self)
        prometheus_client.ProcessCollector(registry=self.registry)
        self.predict_seconds = self._create_histogram("predict", "Time to handle POST /predict.")
        self._commit_seconds = self._create_histogram(
            "commit", "Time to write snapshots and commit."
        )
        self._latency_seconds = self._create_histogram(
            "latency", "Time from reading a commit's first record to the end of the commit."
        )
        status.observe_commit = self._observe_commit

    def collect(self) -> Iterator[Metric]:
        """Yield the metric families. This is prometheus_client's collector interface."""
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        exported_series = set()
        for name, value, labels in _iter_worker_samples(self._status):
            label_values = tuple(str(item)[:MAX_LABEL_LENGTH] for item in labels.values())
            # Truncation can make two label values equal, and a duplicate series fails the scrape.
            if value is None or (name, label_values) in exported_series:
                continue
            exported_series.add((name, label_values))
            if name not in families:
                family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families[name] = family_class(
                    f"streamens_{name}", _HELP_TEXTS[name], labels=list(labels)
                )
            families[name].add_metric(label_values, value)
        yield from families.values()

    def _create_histogram(self, name: str, help_text: str) -> prometheus_client.Histogram:
        return prometheus_client.Histogram(
            f"streamens_{name}_seconds", help_text, buckets=_BUCKET_SECONDS, registry=self.registry
        )

    def _observe_commit(self, duration_seconds: float, latency_seconds: float | None) -> None:
        self._commit_seconds.observe(duration_seconds)
        if latency_seconds is not None:
            self._latency_seconds.observe(latency_seconds)


def _add_labels(samples: Iterable[_Sample], **labels: object) -> Iterator[_Sample]:
    for sample in samples:
        yield _Sample(sample.name, sample.value, {**labels, **sample.labels})


def _iter_labelled_samples[K](
    name: str, label_name: str, values: Mapping[K, float]
) -> Iterator[_Sample]:
    """Yield one sample per item of `values`, with its key as the label `label_name`."""
    for label_value, value in values.items():
        yield _Sample(name, value, {label_name: label_value})


def _iter_worker_samples(status: Status) -> Iterator[_Sample]:
    yield _Sample("build_info", 1, {"version": metadata.version("streamens")})
    yield _Sample("ready", status.get_readiness_error() is None)
    yield _Sample("shards", len(status.shards))
    yield _Sample("failures_total", status.failure_count)
    timestamps = {kind: status.source_event_timestamps.get(kind, 0.0) for kind in SourceEventKind}
    yield from _iter_labelled_samples("last_source_event_timestamp_seconds", "kind", timestamps)
    for shard, view in status.shards.items():
        yield _Sample("lag_messages", status.lags.get(shard), {"shard": shard})
        yield from _add_labels(_iter_shard_samples(view), shard=shard)


def _iter_shard_samples(view: CommittedShardView) -> Iterator[_Sample]:
    summary = view.summary
    overall = summary.evaluation.overall
    yield _Sample("model_info", 1, {"model": summary.model_name})
    yield _Sample("rows_total", summary.predicted_count)
    yield _Sample("learned_rows_total", summary.learned_count)
    yield _Sample("unanswered_rows_total", summary.evaluation.unanswered_count)
    yield _Sample("scored_rows_total", overall.scored_count)
    yield _Sample("correct_rows_total", overall.correct_count)
    yield _Sample("no_change_correct_rows_total", overall.no_change_correct_count)
    yield _Sample("majority_correct_rows_total", overall.majority_correct_count)
    yield _Sample("members", summary.member_count)
    yield _Sample("model_bytes", summary.model_bytes)
    yield _Sample("waiting_rows", summary.pending_row_count)
    yield _Sample("waiting_labels", summary.pending_label_count)
    yield _Sample("unmatched_settings", len(summary.unmatched_settings))
    # Export every reason from 0, or PromQL's `increase` would miss its first rejection.
    rejection_counts = dict.fromkeys(REJECTION_REASONS, 0) | summary.rejected_by_reason
    yield from _iter_labelled_samples("rejected_records_total", "reason", rejection_counts)
    for outcome in JOIN_OUTCOMES:
        yield _Sample("join_outcomes_total", summary.join_counts[outcome], {"outcome": outcome})
    for statistic in LABEL_STATISTICS:
        yield _Sample(f"{statistic}_total", summary.join_counts[statistic])
    yield _Sample("last_commit_timestamp_seconds", view.commit_timestamp)
    yield _Sample("last_label_timestamp_seconds", view.last_label_timestamp)
    yield from _iter_drift_samples(view)
    yield from _iter_quality_samples(summary.evaluation)
    yield from _iter_ensemble_samples(summary.ensemble)


def _iter_drift_samples(view: CommittedShardView) -> Iterator[_Sample]:
    drift = view.summary.evaluation.drift
    for event_type, count in drift.event_counts.items():
        timestamp = view.last_drift_timestamps.get(event_type, 0.0)
        yield _Sample("drifts_total", count, {"kind": event_type})
        yield _Sample("last_drift_timestamp_seconds", timestamp, {"kind": event_type})
    for metrics in drift.top_features:
        yield _Sample("feature_drift_ratio", metrics.score, {"feature": metrics.feature})
        yield _Sample("feature_missing_ratio", metrics.missing_rate, {"feature": metrics.feature})


def _iter_quality_samples(evaluation: EvaluationSummary) -> Iterator[_Sample]:
    # Both windows rank classes by overall frequency, so that they export the same classes.
    classes = evaluation.overall.classes
    class_ranking = sorted(range(len(classes)), key=lambda index: -classes[index].scored_count)
    for window, quality in (("overall", evaluation.overall), ("recent", evaluation.recent)):
        yield from _add_labels(_iter_window_samples(quality, class_ranking), window=window)


def _iter_window_samples(quality: QualityMetrics, class_ranking: list[int]) -> Iterator[_Sample]:
    """`class_ranking` has the indices of `quality.classes`, most frequent class first."""
    yield _Sample("accuracy_ratio", quality.accuracy)
    yield _Sample("no_change_accuracy_ratio", quality.no_change_accuracy)
    yield _Sample("majority_accuracy_ratio", quality.majority_accuracy)
    yield _Sample("kappa", quality.kappa)
    yield _Sample("log_loss", quality.log_loss)
    yield _Sample("pr_auc_ratio", quality.pr_auc)
    yield _Sample("roc_auc_ratio", quality.roc_auc)
    yield _Sample("calibration_error_ratio", quality.calibration_error)
    for bound, value in zip(("lower", "upper"), quality.accuracy_interval or (), strict=False):
        yield _Sample("accuracy_bound_ratio", value, {"bound": bound})
    classes = quality.classes
    for index in class_ranking[:MAX_CLASSES]:
        yield _Sample("precision_ratio", classes[index].precision, {"class": classes[index].label})
        yield _Sample("recall_ratio", classes[index].recall, {"class": classes[index].label})
    for actual in class_ranking[:MAX_CONFUSION_CLASSES]:
        for predicted in class_ranking[:MAX_CONFUSION_CLASSES]:
            labels = {"actual": classes[actual].label, "predicted": classes[predicted].label}
            yield _Sample("confusion_rows", quality.confusion[actual][predicted], labels)


def _iter_ensemble_samples(ensemble: EnsembleSummary) -> Iterator[_Sample]:
    """Yield statistics over the members, since a series per member would be unbounded."""
    yield from _iter_labelled_samples("member_age_rows", "statistic", ensemble.ages)
    yield from _iter_labelled_samples("member_vote_ratio", "statistic", ensemble.vote_weights)
    yield _Sample("diversity_ratio", ensemble.diversity)
    for entry in ensemble.feature_importance:
        yield _Sample("feature_importance_ratio", entry.importance, {"feature": entry.feature})
    yield _Sample("members_added_total", ensemble.added_count)
    yield _Sample("members_recalled_total", ensemble.recalled_count)
    yield from _iter_labelled_samples("members_pruned_total", "reason", ensemble.pruned_by_reason)
