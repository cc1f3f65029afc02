"""The peers of `benchmarks.real`: class frequencies, LightGBM, CatBoost and Vowpal Wabbit.

Each peer's `predict_stream` returns a `PeerRun` for the stream's scored rows. A library is
imported only when its peer runs, so cached results need none of them.
"""

import itertools
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

# Above this class count, LightGBM is refitted less often and CatBoost is not run.
MAX_FEW_CLASSES = 10


class DelayedStream(NamedTuple):
    """A stream in which row i's label arrives just after row i + `delay` is predicted."""

    features: pd.DataFrame  # numeric columns and columns of dtype "category"
    labels: pd.Series  # of dtype "category"
    delay: int
    first_scored_row: int

    @property
    def class_indices(self):
        return self.labels.cat.codes.to_numpy(np.int64)

    @property
    def class_count(self):
        return len(self.labels.cat.categories)

    @property
    def categorical_columns(self):
        return list(self.features.select_dtypes("category"))


class PeerRun(NamedTuple):
    probabilities: np.ndarray  # float64 (scored rows, classes)
    rows_per_second: float  # in CPU time, without imports and input preparation


def compute_class_frequencies(stream):
    """Return (scored rows, classes): the frequencies of the labels that had arrived at each row."""
    row_count = len(stream.labels)
    counts = np.zeros((row_count + stream.delay + 1, stream.class_count))
    counts[np.arange(row_count) + stream.delay + 1, stream.class_indices] = 1
    counts = counts.cumsum(axis=0)[stream.first_scored_row : row_count]
    return counts / counts.sum(axis=1, keepdims=True).clip(1)


def run_retraining_loop(stream, refit_count, fit_and_predict):
    """Split the scored rows into `refit_count` periods, and refit before each on all labels so far.

    `fit_and_predict(training_row_count, y, test_rows)` gets `y` as consecutive indices of the
    classes seen so far, and returns one column for each. Until there are two such classes, the
    class frequencies are used instead. Nothing is fitted before the first scored row, so the speed
    counts only scored rows.
    """
    probabilities, first_row = compute_class_frequencies(stream), stream.first_scored_row
    boundaries = np.unique(np.linspace(first_row, len(stream.labels), refit_count + 1).astype(int))
    start_time = time.process_time()
    for start, stop in itertools.pairwise(boundaries.tolist()):
        training_row_count = max(start - stream.delay, 0)
        seen_classes, y = np.unique(stream.class_indices[:training_row_count], return_inverse=True)
        if len(seen_classes) > 1:
            period = probabilities[start - first_row : stop - first_row]
            period[:] = 0
            period[:, seen_classes] = fit_and_predict(training_row_count, y, slice(start, stop))
    return PeerRun(probabilities, len(probabilities) / (time.process_time() - start_time))


@dataclass(frozen=True)
class ClassFrequencyPeer:
    def supports_stream(self, stream):
        return True

    def predict_stream(self, stream):
        start_time = time.process_time()
        probabilities = compute_class_frequencies(stream)
        return PeerRun(probabilities, len(stream.labels) / (time.process_time() - start_time))


@dataclass(frozen=True)
class LightGbmPeer:
    """On 100,000 rows it refits every 2,000 rows, or every 10,000 if there are many classes."""

    refit_count: int = 45
    tree_count: int = 100
    many_class_refit_count: int = 9
    many_class_tree_count: int = 50
    learning_rate: float = 0.07
    leaf_count: int = 31
    min_child_samples: int = 50
    reg_lambda: float = 10
    cat_smooth: float = 50
    column_fraction: float = 0.7
    row_fraction: float = 0.8

    def supports_stream(self, stream):
        return True

    def predict_stream(self, stream):
        import lightgbm

        has_many_classes = stream.class_count > MAX_FEW_CLASSES
        tree_count = self.many_class_tree_count if has_many_classes else self.tree_count
        refit_count = self.many_class_refit_count if has_many_classes else self.refit_count
        parameters = {
            "learning_rate": self.learning_rate,
            "num_leaves": self.leaf_count,
            "min_child_samples": self.min_child_samples,
            "reg_lambda": self.reg_lambda,
            "cat_smooth": self.cat_smooth,
            "colsample_bytree": self.column_fraction,
            "subsample": self.row_fraction,
            "subsample_freq": 1,
            "num_threads": 1,
            "seed": 1,
            "verbosity": -1,
        }
        # LightGBM rejects column names that contain JSON punctuation.
        X = stream.features.set_axis(range(stream.features.shape[1]), axis=1).add_prefix("f")

        def fit_and_predict(training_row_count, y, test_rows):
            is_binary = y.max() == 1
            objective = {"objective": "binary"}
            if not is_binary:
                objective = {"objective": "multiclass", "num_class": y.max() + 1}
            dataset = lightgbm.Dataset(X.iloc[:training_row_count], y)
            booster = lightgbm.train(parameters | objective, dataset, tree_count)
            output = booster.predict(X.iloc[test_rows], num_threads=1)
            return np.column_stack([1 - output, output]) if is_binary else output

        return run_retraining_loop(stream, refit_count, fit_and_predict)


@dataclass(frozen=True)
class CatBoostPeer:
    refit_count: int = 18
    tree_count: int = 200
    learning_rate: float = 0.08

    def supports_stream(self, stream):
        return stream.class_count <= MAX_FEW_CLASSES

    def predict_stream(self, stream):
        import catboost

        # CatBoost rejects NaN in a categorical column, so missing values get the code -1.
        columns = stream.categorical_columns
        X = stream.features.assign(**{name: stream.features[name].cat.codes for name in columns})

        def fit_and_predict(training_row_count, y, test_rows):
            model = catboost.CatBoostClassifier(
                iterations=self.tree_count,
                learning_rate=self.learning_rate,
                cat_features=columns,
                thread_count=1,
                random_seed=1,
                verbose=False,
                allow_writing_files=False,
            )
            model.fit(X.iloc[:training_row_count], y)
            return model.predict_proba(X.iloc[test_rows], thread_count=1)

        return run_retraining_loop(stream, self.refit_count, fit_and_predict)


@dataclass(frozen=True)
class VowpalWabbitPeer:
    """One-against-all logistic regression on categories and quantile bins, in VW's native loop.

    The bin edges come from the whole stream's features, which favours this peer.
    """

    hash_bits: int = 22
    bin_count: int = 16

    def supports_stream(self, stream):
        return True

    def predict_stream(self, stream):
        import vowpalwabbit

        examples, is_scored = self._format_examples(stream)
        with tempfile.TemporaryDirectory() as directory:
            input_path, output_path = Path(directory, "examples"), Path(directory, "predictions")
            input_path.write_text("".join(examples))
            arguments = [
                *("--oaa", stream.class_count, "--loss_function", "logistic", "--probabilities"),
                *("--bit_precision", self.hash_bits, "--quiet"),
                *("--data", input_path, "--predictions", output_path),
            ]
            start_time = time.process_time()
            vowpalwabbit.Workspace(arg_list=list(map(str, arguments))).finish()
            cpu_seconds = time.process_time() - start_time
            output_lines = output_path.read_text().splitlines()
        # There is one line per example, in the form "1:0.25 2:0.75".
        probabilities = [
            [float(pair.partition(":")[2]) for pair in line.split()]
            for line in itertools.compress(output_lines, is_scored)
        ]
        return PeerRun(np.array(probabilities), len(stream.labels) / cpu_seconds)

    def _format_examples(self, stream):
        """Return the input lines, and for each whether it is a scored row's prediction.

        A row appears unlabelled, which VW only predicts, and again with its label when it arrives.
        """
        tokens = [
            np.char.add(f"f{index}_", self._discretize_column(column).astype(str)).tolist()
            for index, (_, column) in enumerate(stream.features.items())
        ]
        feature_texts = [" ".join(row_tokens) for row_tokens in zip(*tokens, strict=True)]
        labels, examples, is_scored = (stream.class_indices + 1).tolist(), [], []
        for row, feature_text in enumerate(feature_texts):
            examples.append(f"| {feature_text}\n")
            is_scored.append(row >= stream.first_scored_row)
            if (labelled_row := row - stream.delay) >= 0:
                examples.append(f"{labels[labelled_row]} | {feature_texts[labelled_row]}\n")
                is_scored.append(False)
        return examples, is_scored

    def _discretize_column(self, column):
        """Return each value's category code or quantile bin, with -1 for a missing value."""
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column.cat.codes.to_numpy()
        edges = np.unique(column.quantile(np.arange(1, self.bin_count) / self.bin_count))
        return np.where(column.isna(), -1, np.searchsorted(edges, column))


PEERS = {
    "constant": ClassFrequencyPeer(),
    "lightgbm": LightGbmPeer(),
    "catboost": CatBoostPeer(),
    "vowpal-wabbit": VowpalWabbitPeer(),
}
