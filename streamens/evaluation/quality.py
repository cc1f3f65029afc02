"""Classification metrics of emitted predictions, over the whole stream and a recent window."""

from collections.abc import Sequence

import numpy as np

from streamens.data.table import ABSENT
from streamens.data.values import Label
from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.evaluation.intervals import History, bootstrap_interval
from streamens.evaluation.score_histogram import ScoreHistogram, convert_to_scores
from streamens.evaluation.summary import AccuracyCurve, ClassMetrics, QualityMetrics
from streamens.jit.arrays import Int64Array
from streamens.storage.state import State

RECENT_WINDOW_ROWS = 1000
MIN_PROBABILITY = 1e-6  # for the log loss
MIN_RANKED_PROBABILITY = 1e-46  # below every positive float32
CALIBRATION_BIN_COUNT = 10
# Losses and confidences are summed as integers, so that sums are independent of batch size.
FIXED_POINT_SCALE = 1_000_000

# The columns of the int64 matrix of labelled rows. The indices are part of the stored format.
ROW_NUMBER = 0
CORRECT = 1
NO_CHANGE_CORRECT = 2
MAJORITY_CORRECT = 3
LOSS = 4
SCORED = 5  # 0 for a null prediction, and then the columns CORRECT to LOSS are 0 too
TRUE_CLASS = 6
PREDICTED_CLASS = 7
SCORE = 8
CONFIDENCE = 9  # the highest probability, or 0 if it is unknown
TOP_CLASS_CORRECT = 10  # differs from CORRECT if a decision rule selected another class
COLUMN_COUNT = 11
HISTORY_COLUMN_COUNT = 6  # ROW_NUMBER to SCORED


class _WindowCounts:
    """The counts of one window's scored rows that are not kept by period.

    Attributes
    ----------
    confusion_matrix : (classes, classes). By true class, then by predicted class.
    score_histogram : empty if there are over two classes
    calibration_sums : (2, CALIBRATION_BIN_COUNT). By confidence bin, the row count and the sum of
        correctness minus confidence.
    """

    def __init__(self) -> None:
        self.confusion_matrix = np.zeros((0, 0), np.int64)
        self.score_histogram = ScoreHistogram()
        self.calibration_sums = np.zeros((2, CALIBRATION_BIN_COUNT), np.int64)

    def ensure_class_count(self, class_count: int) -> None:
        if (padding := class_count - len(self.confusion_matrix)) > 0:
            self.confusion_matrix = np.pad(self.confusion_matrix, (0, padding))
            if class_count > 2:
                self.score_histogram = ScoreHistogram()

    def add_rows(self, scored: Int64Array, class_count: int) -> None:
        self.ensure_class_count(class_count)
        true_labels, confidences = scored[:, TRUE_CLASS], scored[:, CONFIDENCE]
        matrix_indices = true_labels * len(self.confusion_matrix) + scored[:, PREDICTED_CLASS]
        np.add.at(self.confusion_matrix.reshape(-1), matrix_indices, 1)
        if class_count <= 2:
            self.score_histogram.add_rows(scored[:, SCORE], true_labels)
        bin_width = FIXED_POINT_SCALE // CALIBRATION_BIN_COUNT
        bins = np.minimum(confidences // bin_width, CALIBRATION_BIN_COUNT - 1)
        residuals = scored[:, TOP_CLASS_CORRECT] * FIXED_POINT_SCALE - confidences
        np.add.at(self.calibration_sums[0], bins, np.sign(confidences))
        np.add.at(self.calibration_sums[1], bins, residuals)

    def compute_calibration_error(self) -> float | None:
        row_counts, residuals = self.calibration_sums
        return _divide_or_none(np.abs(residuals).sum() / FIXED_POINT_SCALE, int(row_counts.sum()))


class QualityAccumulator:
    """Accumulates the counts from which `QualityMetrics` are computed."""

    def __init__(self) -> None:
        # Its periods include unanswered rows, so that they are the same for all models.
        self._history = History(HISTORY_COLUMN_COUNT)
        self._overall_counts = _WindowCounts()
        self._recent_rows = np.zeros((0, COLUMN_COUNT), np.int64)

    def update(
        self, row_numbers: Int64Array, true_labels: Int64Array, predictions: EmittedPredictionBatch
    ) -> None:
        """Score the non-null `predictions`, which must have a probability for every class."""
        rows = _create_row_matrix(row_numbers, true_labels, predictions)
        is_scored = predictions.predicted_classes != ABSENT
        scored = rows
        if not is_scored.all():
            rows[~is_scored, CORRECT:] = 0
            scored = rows[is_scored]
        self._history.append_rows(rows[:, :HISTORY_COLUMN_COUNT])
        recent_rows = np.concatenate([self._recent_rows, scored[-RECENT_WINDOW_ROWS:]])
        self._recent_rows = np.ascontiguousarray(recent_rows[-RECENT_WINDOW_ROWS:])
        self._overall_counts.add_rows(scored, predictions.probabilities.shape[1])

    def ensure_class_count(self, class_count: int) -> None:
        self._overall_counts.ensure_class_count(class_count)

    def merge_class(self, source: int, target: int) -> None:
        """Move the counts of class index `source` to `target`."""
        confusion_matrix = self._overall_counts.confusion_matrix
        for matrix in confusion_matrix, confusion_matrix.T:
            matrix[target] += matrix[source]
            matrix[source] = 0
        self._recent_rows = self._recent_rows.copy()  # It may be part of a state being saved.
        class_columns = self._recent_rows[:, TRUE_CLASS : PREDICTED_CLASS + 1]
        class_columns[class_columns == source] = target

    def compute_overall_metrics(self, classes: Sequence[Label]) -> QualityMetrics:
        _, sums = self._get_scored_periods()
        return _compute_metrics(sums, self._overall_counts, classes)

    def compute_recent_metrics(self, classes: Sequence[Label]) -> QualityMetrics:
        counts = _WindowCounts()
        counts.add_rows(self._recent_rows, len(classes))
        return _compute_metrics(self._recent_rows, counts, classes)

    def compute_accuracy_curve(self) -> AccuracyCurve:
        period_indices, sums = self._get_scored_periods()
        scored_counts = sums[:, SCORED]
        return AccuracyCurve(
            end_rows=sums[:, ROW_NUMBER].tolist(),
            scored_counts=scored_counts.tolist(),
            accuracy=(sums[:, CORRECT] / scored_counts).tolist(),
            no_change_accuracy=(sums[:, NO_CHANGE_CORRECT] / scored_counts).tolist(),
            majority_accuracy=(sums[:, MAJORITY_CORRECT] / scored_counts).tolist(),
            period_indices=period_indices.tolist(),
        )

    def _get_scored_periods(self) -> tuple[Int64Array, Int64Array]:
        """Return the indices and the column sums of the periods that have a scored row."""
        _, sums = self._history.get_periods()
        period_indices = np.flatnonzero(sums[:, SCORED])
        return period_indices, sums[period_indices]

    def get_state(self) -> State:
        counts = self._overall_counts
        return {
            "history": self._history.get_state(),
            "confusion_matrix": counts.confusion_matrix,
            "score_histogram": counts.score_histogram.get_state(),
            "calibration_sums": counts.calibration_sums,
            "recent_rows": self._recent_rows,
        }

    def restore_state(self, state: State) -> None:
        counts = self._overall_counts
        self._history.restore_state(state["history"])
        counts.confusion_matrix = np.array(state["confusion_matrix"], order="C")
        counts.score_histogram.restore_state(state["score_histogram"])
        counts.calibration_sums = np.array(state["calibration_sums"])
        self._recent_rows = state["recent_rows"]


def _create_row_matrix(
    row_numbers: Int64Array, true_labels: Int64Array, predictions: EmittedPredictionBatch
) -> Int64Array:
    """Return (rows, `COLUMN_COUNT`), in column-major order."""
    probabilities = predictions.probabilities
    row_count, class_count = probabilities.shape
    row_indices, top_classes = np.arange(row_count), probabilities.argmax(axis=1)
    true_probabilities = probabilities[row_indices, true_labels].astype(np.float64)
    confidences = probabilities[row_indices, top_classes].astype(np.float64)
    odds = np.full((2, row_count), MIN_RANKED_PROBABILITY)
    odds[: min(class_count, 2)] += probabilities[:, :2].T

    rows = np.empty((row_count, COLUMN_COUNT), np.int64, order="F")
    rows[:, ROW_NUMBER] = row_numbers
    rows[:, CORRECT] = predictions.predicted_classes == true_labels
    rows[:, NO_CHANGE_CORRECT] = predictions.no_change_classes == true_labels
    rows[:, MAJORITY_CORRECT] = predictions.majority_classes == true_labels
    rows[:, LOSS] = np.rint(-np.log(true_probabilities.clip(MIN_PROBABILITY)) * FIXED_POINT_SCALE)
    rows[:, SCORED] = 1
    rows[:, TRUE_CLASS] = true_labels
    rows[:, PREDICTED_CLASS] = predictions.predicted_classes
    rows[:, SCORE] = convert_to_scores(np.log(odds[1] / odds[0]))
    rows[:, CONFIDENCE] = np.rint(confidences * FIXED_POINT_SCALE)
    rows[:, TOP_CLASS_CORRECT] = top_classes == true_labels
    return rows


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _compute_metrics(
    sums: Int64Array, counts: _WindowCounts, classes: Sequence[Label]
) -> QualityMetrics:
    """Compute the metrics of one window. `sums` has one row per period."""
    totals = sums[:, :HISTORY_COLUMN_COUNT].sum(axis=0).tolist()
    row_count, confusion_matrix = totals[SCORED], counts.confusion_matrix
    true_counts, predicted_counts = confusion_matrix.sum(axis=1), confusion_matrix.sum(axis=0)
    correct_counts = confusion_matrix.diagonal().tolist()
    marginal_product = float(true_counts.astype(np.float64) @ predicted_counts)
    correct_by_chance = _divide_or_none(marginal_product, row_count) or 0.0
    is_binary = len(classes) == 2
    return QualityMetrics(
        scored_count=row_count,
        correct_count=totals[CORRECT],
        no_change_correct_count=totals[NO_CHANGE_CORRECT],
        majority_correct_count=totals[MAJORITY_CORRECT],
        accuracy=_divide_or_none(totals[CORRECT], row_count),
        accuracy_interval=bootstrap_interval(sums[:, CORRECT], sums[:, SCORED]),
        no_change_accuracy=_divide_or_none(totals[NO_CHANGE_CORRECT], row_count),
        majority_accuracy=_divide_or_none(totals[MAJORITY_CORRECT], row_count),
        kappa=_divide_or_none(totals[CORRECT] - correct_by_chance, row_count - correct_by_chance),
        log_loss=_divide_or_none(totals[LOSS] / FIXED_POINT_SCALE, row_count),
        pr_auc=counts.score_histogram.compute_pr_auc() if is_binary else None,
        roc_auc=counts.score_histogram.compute_roc_auc() if is_binary else None,
        calibration_error=counts.compute_calibration_error(),
        classes=[
            ClassMetrics(
                label=label,
                scored_count=int(true_counts[index]),
                predicted_count=int(predicted_counts[index]),
                correct_count=correct_counts[index],
                precision=_divide_or_none(correct_counts[index], predicted_counts[index]),
                recall=_divide_or_none(correct_counts[index], true_counts[index]),
            )
            for index, label in enumerate(classes)
        ],
        confusion=confusion_matrix.tolist(),
    )
