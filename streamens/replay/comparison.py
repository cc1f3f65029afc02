"""From run summaries to results: means over seeds, model comparison, alarms and expectations."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamens.evaluation.intervals import MAX_PERIODS, bootstrap_interval
from streamens.jit.arrays import Float64Array
from streamens.pipeline.run_validation import check_rejections, check_scored, check_settings_matched
from streamens.pipeline.summary import JsonObject, RunSummary
from streamens.replay.runs import Candidate, replay_once
from streamens.replay.scenario import Scenario
from streamens.report.results import (
    AccuracyDifference,
    DetectionMetrics,
    ModelResult,
    SeedStatistics,
)

_AVERAGED_QUALITY_METRICS = (
    "accuracy",
    "kappa",
    "log_loss",
    "pr_auc",
    "roc_auc",
    "calibration_error",
)


def sweep(
    scenario: Scenario, candidates: Sequence[Candidate], seeds: Sequence[int | None], jobs: int
) -> list[list[JsonObject]]:
    """Return the summaries of `run_sweep` as dicts with the keys of `replay --json`."""
    return [
        [summary.to_json_object() for summary in summaries]
        for summaries in run_sweep(scenario, candidates, seeds, jobs)
    ]


def run_sweep(
    scenario: Scenario, candidates: Sequence[Candidate], seeds: Sequence[int | None], jobs: int
) -> list[list[RunSummary]]:
    """Replay each candidate with each seed. Return the summaries by candidate, then by seed.

    The runs use `jobs` workers of the backend that `joblib.parallel_config` selects.
    """
    import joblib

    summaries = joblib.Parallel(n_jobs=jobs)(
        joblib.delayed(_run_candidate)(scenario, candidate, seed)
        for candidate, seed in itertools.product(candidates, seeds)
    )
    return [list(batch) for batch in itertools.batched(summaries, len(seeds), strict=True)]


def compare_models(
    scenario: Scenario, summaries_by_model: Sequence[Sequence[RunSummary]]
) -> list[ModelResult]:
    """Return one result per model, from its summaries for one or more seeds."""
    results = [
        _check_expectations(scenario, _build_result(scenario, summaries))
        for summaries in summaries_by_model
    ]
    if len(results) == 1:
        return results
    best_summaries = max(summaries_by_model, key=_compute_correct_fraction)
    return [
        replace(result, versus_best=_compute_difference(summaries, best_summaries))
        for result, summaries in zip(results, summaries_by_model, strict=True)
    ]


def evaluate_alarms(
    alarm_rows: Sequence[int], drift_rows: Sequence[int], max_delay_rows: int
) -> DetectionMetrics:
    """Match alarms to true drifts.

    A drift is detected by the first alarm that follows it within `max_delay_rows` and precedes
    the next drift. Every other alarm is false.
    """
    delays = []
    for drift_row, next_drift_row in itertools.pairwise([*sorted(drift_rows), math.inf]):
        stop_row = min(next_drift_row, drift_row + max_delay_rows + 1)
        delays += [row - drift_row for row in alarm_rows if drift_row <= row < stop_row][:1]
    return DetectionMetrics(
        missed_drifts=len(drift_rows) - len(delays),
        false_alarms=len(alarm_rows) - len(delays),
        detection_delay=statistics.fmean(delays) if delays else None,
    )


def _run_candidate(scenario: Scenario, candidate: Candidate, seed: int | None) -> RunSummary:
    (run,) = replay_once(scenario, [candidate], seed)
    check_scored(run.pipeline)
    check_rejections(run.pipeline)
    check_settings_matched(run.pipeline)
    return run.get_summary()


def _build_result(scenario: Scenario, summaries: Sequence[RunSummary]) -> ModelResult:
    detections = []
    if scenario.drifts is not None:
        max_delay_rows = scenario.detect_within + scenario.delay
        detections = [
            evaluate_alarms(
                run.evaluation.drift.accuracy_drift_rows, scenario.drifts, max_delay_rows
            )
            for run in summaries
        ]
    if len(summaries) > 1:
        return _average_over_seeds(summaries, detections)
    (summary,) = summaries
    return ModelResult(
        name=summary.model_name, summary=summary, detection=detections[0] if detections else None
    )


def _average_over_seeds(
    summaries: Sequence[RunSummary], detections: Sequence[DetectionMetrics]
) -> ModelResult:
    """Return the first seed's result, with its main metrics replaced by means over all seeds."""
    qualities = [summary.evaluation.overall for summary in summaries]
    quality, quality_stds = _average_fields(qualities, _AVERAGED_QUALITY_METRICS)
    summary, throughput_stds = _average_fields(summaries, ["rows_per_second"])
    detection, detection_stds = (
        _average_fields(detections, DetectionMetrics.__struct_fields__)
        if detections
        else (None, {})
    )
    correct_counts, scored_counts = _count_correct_by_period(summaries)
    interval = bootstrap_interval(
        correct_counts[scored_counts > 0], scored_counts[scored_counts > 0]
    )
    evaluation = replace(summary.evaluation, overall=replace(quality, accuracy_interval=interval))
    return ModelResult(
        name=summary.model_name,
        summary=replace(summary, evaluation=evaluation),
        detection=detection,
        seed_statistics=SeedStatistics(
            standard_deviations=quality_stds | throughput_stds | detection_stds,
            seeds=[run.seed for run in summaries],
            accuracies=[metrics.accuracy for metrics in qualities],
        ),
    )


def _average_fields[S: Struct](
    structs: Sequence[S], field_names: Sequence[str]
) -> tuple[S, dict[str, float | None]]:
    """Return `structs[0]` with each named field set to its mean, and the standard deviations.

    None values are skipped.
    """
    means, standard_deviations = {}, {}
    for name in field_names:
        values = [value for struct in structs if (value := getattr(struct, name)) is not None]
        means[name] = statistics.fmean(values) if values else None
        standard_deviations[name] = statistics.stdev(values) if len(values) > 1 else None
    return replace(structs[0], **means), standard_deviations


def _check_expectations(scenario: Scenario, result: ModelResult) -> ModelResult:
    """Return `result` with a message for each of the scenario's expectations that it fails."""
    metrics = result.to_json_object()
    failures = [
        failure
        for expectation in scenario.expect
        if expectation.model in (None, result.name)
        if (failure := expectation.find_violation(metrics))
    ]
    return replace(result, failed_expectations=failures)


def _compute_correct_fraction(summaries: Sequence[RunSummary]) -> float:
    """Return the correct predictions per labelled row, which null predictions cannot increase."""
    return statistics.fmean(
        run.evaluation.overall.correct_count / max(run.learned_count, 1) for run in summaries
    )


def _compute_difference(
    summaries: Sequence[RunSummary], best_summaries: Sequence[RunSummary]
) -> AccuracyDifference | None:
    """Return the paired difference in accuracy, or None unless both learned the same rows.

    Both models are scored on the rows that either one answered.
    """
    correct_counts, scored_counts = _count_correct_by_period(summaries)
    best_correct_counts, best_scored_counts = _count_correct_by_period(best_summaries)
    # Null predictions precede a model's first answer, so one set of rows contains the other.
    row_counts = np.maximum(scored_counts, best_scored_counts)
    if not row_counts.any() or summaries[0].learned_count != best_summaries[0].learned_count:
        return None
    # Bootstrapping the differences cancels the variation between periods that both models have.
    differences = correct_counts - best_correct_counts
    return AccuracyDifference(
        best_model=best_summaries[0].model_name,
        difference=float(differences.sum() / row_counts.sum()),
        interval=bootstrap_interval(differences[row_counts > 0], row_counts[row_counts > 0]),
    )


def _count_correct_by_period(summaries: Sequence[RunSummary]) -> tuple[Float64Array, Float64Array]:
    """Return the correct and the scored rows by period index, averaged over seeds."""
    correct_counts, scored_counts = np.zeros((2, MAX_PERIODS))
    for summary in summaries:
        curve = summary.evaluation.curve
        correct_counts[curve.period_indices] += np.multiply(curve.accuracy, curve.scored_counts)
        scored_counts[curve.period_indices] += curve.scored_counts
    return correct_counts / len(summaries), scored_counts / len(summaries)
