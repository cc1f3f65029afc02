"""Collecting and scoring the probabilities of a test-then-train run."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.measurement import run_replay_for_summary

CALIBRATION_BIN_COUNT = 10


class Predictions(NamedTuple):
    """Each row's class probabilities from before its label was learned, and its true label."""

    probabilities: pd.DataFrame  # (rows, classes). All zero for a row without a prediction.
    labels: pd.Series

    def skip_rows(self, row_count):
        return Predictions(self.probabilities.iloc[row_count:], self.labels.iloc[row_count:])

    def compute_accuracy_percent(self):
        """A row without a prediction counts as an error."""
        return 100 * float(self._get_is_correct().mean())

    def compute_log_loss(self, min_probability):
        columns = self.probabilities.columns.get_indexer(self.labels)
        selected = self.probabilities.to_numpy()[np.arange(len(columns)), columns]
        true_class_probabilities = np.where(columns >= 0, selected, 0.0)
        return float(-np.log(true_class_probabilities.clip(min_probability)).mean())

    def compute_calibration_error(self):
        """Return the expected calibration error of the top class, in bins of equal width."""
        confidences = self.probabilities.to_numpy().max(axis=1)
        bins = (confidences * CALIBRATION_BIN_COUNT).astype(int).clip(max=CALIBRATION_BIN_COUNT - 1)
        bin_residuals = np.bincount(bins, weights=self._get_is_correct() - confidences)
        return float(np.abs(bin_residuals).sum() / len(confidences))

    def _get_is_correct(self):
        predicted = self.probabilities.idxmax(axis=1).where(self.probabilities.any(axis=1))
        return predicted.to_numpy() == self.labels.to_numpy()


def read_labels(path):
    """Return a CSV file's `label` column as strings, like the keys of emitted probabilities."""
    return pd.read_csv(path, usecols=["label"], dtype=str, keep_default_na=False)["label"]


def predict_by_replay(path, model_name, delay=0):
    """Run `streamens replay` on a CSV file, and return its `Predictions` and its JSON summary."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "predictions.jsonl")
        options = "--model", model_name, "--seed", 1, "--delay", delay, "--predictions", output_path
        summary, _ = run_replay_for_summary(path, *options)
        with output_path.open() as file:
            rows = [json.loads(line)["probabilities"] or {} for line in file]
    labels = read_labels(path)
    if len(rows) != len(labels):
        raise SystemExit(
            f"replay emitted {len(rows):,} predictions for the {len(labels):,} rows of {path}, "
            "so they cannot be aligned with the labels"
        )
    probabilities = _create_probability_frame(rows, labels)
    if unmatched := set(probabilities.columns) - set(labels):
        raise SystemExit(
            f"replay emitted classes {sorted(unmatched)} that are not labels in {path}"
        )
    return Predictions(probabilities, labels), summary


def predict_by_row(model, frame):
    """Run any model with river's interface over a frame, with immediate labels."""
    rows, labels = [], frame["label"]
    for x, y in zip(frame.drop(columns="label").to_dict("records"), labels.tolist(), strict=True):
        rows.append(model.predict_proba_one(x))
        model.learn_one(x, y)
    return Predictions(_create_probability_frame(rows, labels), labels)


def _create_probability_frame(rows, labels):
    """Columns follow the model's class order, which breaks ties, and then the other labels."""
    probabilities = pd.DataFrame(rows)
    classes = list(dict.fromkeys([*probabilities.columns, *labels.unique().tolist()]))
    return probabilities.reindex(columns=classes).fillna(0.0)
