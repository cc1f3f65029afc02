"""Quality metrics against scikit-learn, on the non-null predictions that were emitted."""

import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.evaluation.evaluator import Evaluator
from streamens.evaluation.score_histogram import MAX_BIN_COUNT
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.pipeline import Pipeline
from streamens.pipeline.summary import build_run_summary, build_summary
from streamens.replay.comparison import compare_models
from streamens.replay.scenario import Scenario
from streamens.storage import container
from tests.events import create_pipeline, delay_labels, feed_records, generate_events

# docs/monitoring.md states these.
PR_AUC_TOLERANCE, ROC_AUC_TOLERANCE = 0.002, 0.0005


def assert_matches_sklearn(quality, true_classes, predicted_classes, probabilities):
    """The classes are indices into `quality.classes`, as are the columns of `probabilities`."""
    classes = range(len(quality.classes))
    pair = true_classes, predicted_classes
    precision, recall, *_ = metrics.precision_recall_fscore_support(
        *pair, labels=classes, average=None, zero_division=np.nan
    )
    actual = np.array([[entry.precision, entry.recall] for entry in quality.classes], float)
    np.testing.assert_allclose(actual.T, [precision, recall])
    assert quality.scored_count == len(true_classes)
    assert quality.accuracy == metrics.accuracy_score(*pair)
    assert quality.kappa == pytest.approx(metrics.cohen_kappa_score(*pair), abs=1e-9)
    assert quality.confusion == metrics.confusion_matrix(*pair, labels=classes).tolist()

    true_probabilities = probabilities[np.arange(len(true_classes)), true_classes].clip(1e-6, 1)
    log_loss = metrics.log_loss(np.ones_like(true_classes), true_probabilities, labels=[0, 1])
    assert quality.log_loss == pytest.approx(log_loss, abs=1e-6)
    confidences = probabilities.max(axis=1)
    residuals = (probabilities.argmax(axis=1) == true_classes) - confidences
    bin_residuals, _ = np.histogram(confidences, 10, (0, 1), weights=residuals)
    calibration_error = np.abs(bin_residuals).sum() / len(residuals)
    assert quality.calibration_error == pytest.approx(calibration_error, abs=1e-5)

    if len(classes) > 2:
        assert (quality.pr_auc, quality.roc_auc) == (None, None)
        return
    rare_class = np.bincount(true_classes).argmin()
    pair = true_classes == rare_class, probabilities[:, rare_class]
    pr_auc, roc_auc = metrics.average_precision_score(*pair), metrics.roc_auc_score(*pair)
    assert quality.pr_auc == pytest.approx(pr_auc, abs=PR_AUC_TOLERANCE)
    assert quality.roc_auc == pytest.approx(roc_auc, abs=ROC_AUC_TOLERANCE)


def score_probabilities(evaluator, true_classes, probabilities):
    """Score the most probable class. A row of zeros is a null prediction."""
    evaluator.register_classes([0, 1])
    classes = np.where(probabilities.any(axis=1), probabilities.argmax(axis=1), -1)
    emitted = probabilities.astype(np.float32)
    has_prediction = np.ones(len(classes), bool)
    predictions = EmittedPredictionBatch(
        has_prediction, classes, classes, classes, emitted, 0 * classes
    )
    return evaluator.score_predictions(np.zeros_like(classes), true_classes, predictions, classes)


def generate_binary_scores(row_count, positive_rate, offset, scale, seed=0):
    """Return true classes, and probabilities with log-odds `offset + scale * signal`."""
    rng = np.random.default_rng(seed)
    true_classes = (rng.random(row_count) < positive_rate).astype(np.int64)
    log_odds = (offset + scale * (rng.normal(size=row_count) + 2.5 * true_classes)).clip(-92, 92)
    return true_classes, expit(np.column_stack([-log_odds, log_odds]))


@pytest.mark.parametrize("rare_class", [0, 1])
@pytest.mark.parametrize(
    ("row_count", "positive_rate", "offset", "scale"),
    [
        pytest.param(100_000, 0.002, -8, 2, id="rare"),
        pytest.param(10_000, 0.002, -8, 2, id="few positives"),
        pytest.param(30_000, 0.01, -4.6, 0.002, id="narrow range"),
        pytest.param(30_000, 0.02, -50, 12, id="confident negatives"),
        pytest.param(30_000, 0.05, -10, 20, id="confident in both classes"),
        pytest.param(30_000, 0.4, -1, 1, id="balanced"),
    ],
)
def test_binned_metrics_match_sklearn(row_count, positive_rate, offset, scale, rare_class):
    true_classes, probabilities = generate_binary_scores(row_count, positive_rate, offset, scale)
    if rare_class == 0:
        true_classes, probabilities = 1 - true_classes, probabilities[:, ::-1]
    evaluator = Evaluator()
    score_probabilities(evaluator, true_classes, probabilities)
    overall = evaluator.get_summary().overall
    assert_matches_sklearn(overall, true_classes, probabilities.argmax(axis=1), probabilities)


def test_state_is_bounded_and_independent_of_batches_and_restores():
    true_classes, probabilities = generate_binary_scores(40_000, 0.1, -3, 2)
    probabilities[:700] = 0
    expected, actual = Evaluator(), Evaluator()
    score_probabilities(expected, true_classes, probabilities)
    for rows in np.split(np.arange(40_000), [1, 500, 701, 5000, 5001, 30_000]):
        score_probabilities(actual, true_classes[rows], probabilities[rows])
        state, actual = container.encode(actual.get_state()), Evaluator()
        actual.restore_state(container.decode(state, "state"))
    assert container.encode(actual.get_state()) == container.encode(expected.get_state())
    assert len(actual.get_state()["quality"]["score_histogram"]["bins"]) <= MAX_BIN_COUNT


def test_null_predictions_raise_no_alarm_and_keep_later_alarm_offsets():
    true_classes = np.arange(4000) % 2
    probabilities = np.eye(2)[true_classes]
    probabilities[1000:2000], probabilities[3000:] = 0, 1 - probabilities[3000:]
    (event,) = score_probabilities(Evaluator(), true_classes, probabilities)
    assert 3000 < event.offset < 3020


@pytest.mark.parametrize(
    ("delay", "common_labels", "tables"),
    [
        (0, ["common"], {}),
        (1200, ["common"], {}),
        (50, ["common"], {"decision": {"class": "rare", "threshold": 0.1}}),
        (50, ["first", "second", "third"], {}),
    ],
)
def test_pipeline_metrics_match_sklearn_on_emitted_predictions(delay, common_labels, tables):
    rng = np.random.default_rng(0)
    rows = [
        row | {"label": "rare" if row["a"] + rng.normal() > 2.5 else str(rng.choice(common_labels))}
        for row in generate_events(3000)
    ]
    pipeline = create_pipeline(**tables)
    predictions = feed_records(pipeline, delay_labels(rows, delay), [500, 501, 4000]).predictions
    evaluation = build_summary(pipeline).evaluation
    null_count = sum(prediction["prediction"] is None for prediction in predictions)
    assert evaluation.unanswered_count == null_count == delay + 1

    classes = [entry.label for entry in evaluation.overall.classes]
    true_classes = np.array([classes.index(row["label"]) for row in rows])
    answers = predictions[null_count:]
    columns = (
        true_classes[null_count:],
        np.array([classes.index(answer["prediction"]) for answer in answers]),
        np.array(
            [[answer["probabilities"].get(name, 0) for name in classes] for answer in answers]
        ),
    )
    assert_matches_sklearn(evaluation.overall, *columns)
    assert_matches_sklearn(evaluation.recent, *(column[-1000:] for column in columns))
    no_change_accuracy = np.mean(true_classes[null_count:] == true_classes[:-null_count])
    assert evaluation.overall.no_change_accuracy == no_change_accuracy
    majority_fraction = np.bincount(columns[0]).max() / len(answers)
    assert evaluation.overall.majority_accuracy == pytest.approx(majority_fraction, abs=0.03)


def test_null_predictions_are_counted_before_their_labels_arrive():
    pipeline = create_pipeline()
    feed_records(pipeline, delay_labels(generate_events(30), 100)[:30])
    evaluation = build_summary(pipeline).evaluation
    assert (evaluation.unanswered_count, evaluation.overall.scored_count) == (30, 0)


def create_warm_pipeline(rows):
    trained = create_pipeline()
    feed_records(trained, rows)
    return Pipeline(LearningConfig(), trained.model, "warm")


def test_baselines_predict_rows_that_precede_first_label_after_warm_start():
    rows = [row | {"label": "rare" if row["a"] > 1.3 else "common"} for row in generate_events(900)]
    pipeline = create_warm_pipeline(rows[:300])
    feed_records(pipeline, delay_labels(rows[300:], 600))
    overall = build_summary(pipeline).evaluation.overall
    common_fraction = np.mean([row["label"] == "common" for row in rows[300:]])
    assert overall.scored_count == 600
    assert overall.majority_accuracy == pytest.approx(common_fraction, abs=0.01)
    assert overall.no_change_accuracy == pytest.approx(common_fraction, abs=0.01)


def test_comparison_scores_both_models_on_rows_that_either_answered():
    rows = generate_events(1500)
    pipelines = {"cold": create_pipeline(), "warm": create_warm_pipeline(rows[:20])}
    for pipeline in pipelines.values():
        feed_records(pipeline, delay_labels(rows[500:], 400))
    summaries = [[build_run_summary(pipeline, name, 1)] for name, pipeline in pipelines.items()]
    scenario = Scenario.model_validate({"input": {"path": "unused.csv"}})
    cold, warm = compare_models(scenario, summaries)
    assert (cold.quality.scored_count, warm.quality.scored_count) == (599, 1000)
    assert cold.versus_best.best_model == "warm"
    expected_difference = (cold.quality.correct_count - warm.quality.correct_count) / 1000
    assert cold.versus_best.difference == pytest.approx(expected_difference)


def test_format_1_state_excludes_null_predictions(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored/format-1.zip") as archive:
        archive.extractall(tmp_path)
    snapshot = container.read(max((tmp_path / "state/all").glob("all-*.streamens")))
    evaluator = Evaluator()
    evaluator.restore_state(snapshot["pipeline"]["models"]["champion"]["evaluator"])
    summary = evaluator.get_summary()
    lines = (tmp_path / "predictions.jsonl").read_bytes().splitlines()
    null_count = sum(msgspec.json.decode(line)["prediction"] is None for line in lines)
    learned_count = snapshot["pipeline"]["models"]["learned_row_count"]
    assert summary.unanswered_count == null_count > 0
    assert summary.overall.scored_count == learned_count - null_count
    # The recent window holds all rows individually, so its nulls are separated exactly.
    assert summary.overall == summary.recent
    assert summary.overall.calibration_error is None
