"""Print the tables of docs/mixture.md: `python -m benchmarks.accuracy STREAMS_DIRECTORY`."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from river import forest, imblearn, neighbors, tree
from sklearn.metrics import average_precision_score

import streamens
from benchmarks.predictions import predict_by_replay, predict_by_row
from benchmarks.streams import ACCURACY_STREAMS, IMBALANCED_STREAMS

LABEL_DELAY = 100
MIN_PROBABILITY = 1e-3  # bounds the log loss, because river's forest emits probabilities of 0
NEIGHBOR_WINDOW_ROWS = 32
# The best accuracy of ten river 0.28 and MOA models, with immediate and with delayed labels.
BEST_PEER_ACCURACIES = {
    "agrawal": (93.23, 92.88),
    "chessboard": (98.01, 96.48),
    "electricity": (90.02, 79.31),
    "gas": (97.21, 69.88),
    "led": (70.86, 69.83),
    "outdoor": (88.25, 53.60),
    "rbf": (87.53, 84.31),
    "sea": (88.74, 88.62),
    "usenet1": (72.40, 56.73),
    "weather": (79.53, 79.01),
}


def get_public_stream_paths(directory):
    return {name: directory / f"{name}.csv" for name in BEST_PEER_ACCURACIES}


def get_categorical_columns(frame):
    return list(frame.drop(columns="label").select_dtypes(exclude="number"))


def create_river_forest(frame):
    columns = get_categorical_columns(frame)
    return forest.ARFClassifier(n_models=10, nominal_attributes=columns, seed=1)


def create_nearest_neighbor():
    """Create a 1-nearest-neighbour classifier over the last `NEIGHBOR_WINDOW_ROWS` rows."""
    engine = neighbors.LazySearch(window_size=NEIGHBOR_WINDOW_ROWS)
    return neighbors.KNNClassifier(n_neighbors=1, engine=engine)


def create_mixture():
    return streamens.make("mixture", seed=1)


def print_metrics(metrics_by_row, include_mean=True):
    table = pd.DataFrame(metrics_by_row).T
    if include_mean:
        table.loc["mean"] = table.mean()
    print(table.round(4).to_string(), end="\n\n", flush=True)


def report_public_accuracy(directory):
    metrics = {}
    for name, path in get_public_stream_paths(directory).items():
        immediate, summary = predict_by_replay(path, "mixture")
        delayed, _ = predict_by_replay(path, "mixture", LABEL_DELAY)
        metrics[name] = {
            "mixture": immediate.compute_accuracy_percent(),
            "best peer": BEST_PEER_ACCURACIES[name][0],
            "late": delayed.compute_accuracy_percent(),
            "best peer, late": BEST_PEER_ACCURACIES[name][1],
            "MB": summary["model_bytes"] / 1e6,
        }
    print_metrics(metrics)


def report_public_log_loss(directory):
    metrics = {}
    for name, path in get_public_stream_paths(directory).items():
        frame = pd.read_csv(path)
        models = {"log loss": create_mixture(), "river's": create_river_forest(frame)}
        metrics[name] = {
            column: predict_by_row(model, frame).compute_log_loss(MIN_PROBABILITY)
            for column, model in models.items()
        }
    print_metrics(metrics)


def measure_peer_accuracies(frame):
    categorical_columns = get_categorical_columns(frame)
    one_hot_frame = pd.get_dummies(frame, columns=categorical_columns, dtype=float)
    adaptive_tree = tree.HoeffdingAdaptiveTreeClassifier(
        nominal_attributes=categorical_columns, seed=1
    )
    peers = {
        "ARF": (create_river_forest(frame), frame),
        "AMF": (forest.AMFClassifier(n_estimators=10, seed=1), one_hot_frame),
        "adaptive tree": (adaptive_tree, frame),
        "nearest neighbour": (create_nearest_neighbor(), one_hot_frame),
    }
    return {
        name: predict_by_row(peer, peer_frame).compute_accuracy_percent()
        for name, (peer, peer_frame) in peers.items()
    }


def report_generated_accuracy():
    metrics = {}
    for name, generate_stream in ACCURACY_STREAMS.items():
        frame = generate_stream(np.random.default_rng(1))
        peer_accuracies = measure_peer_accuracies(frame)
        metrics[name] = {
            "mixture": predict_by_row(create_mixture(), frame).compute_accuracy_percent(),
            "best peer": max(peer_accuracies.values()),
            **peer_accuracies,
        }
    print_metrics(metrics)


def create_imbalance_models(frame):
    models = {
        f"{name}, rebalance={strength}": streamens.make(name, seed=1, rebalance=strength)
        for name in ("mixture", "forest")
        for strength in (0, 0.5, 1)
    }
    balanced = {0: 0.5, 1: 0.5}
    river_forest = create_river_forest(frame)
    return models | {
        "ARF": river_forest,
        "ARF, undersampled": imblearn.RandomUnderSampler(river_forest.clone(), balanced, seed=1),
        "ARF, oversampled": imblearn.RandomOverSampler(river_forest.clone(), balanced, seed=1),
        "ARF, both": imblearn.RandomSampler(
            river_forest.clone(), balanced, sampling_rate=0.2, seed=1
        ),
    }


def report_imbalanced_streams():
    for stream_name, generate_stream in IMBALANCED_STREAMS.items():
        frame, metrics = generate_stream(np.random.default_rng(1)), {}
        for name, model in create_imbalance_models(frame).items():
            predictions = predict_by_row(model, frame)
            positive_probabilities = predictions.probabilities[1]
            metrics[name] = {
                "PR-AUC": average_precision_score(frame["label"], positive_probabilities),
                "log loss": predictions.compute_log_loss(MIN_PROBABILITY),
                "mean probability, %": 100 * positive_probabilities.mean(),
            }
        print(f"{stream_name}: {frame['label'].mean():.2%} of the rows are positive")
        print_metrics(metrics, include_mean=False)


def main():
    reports = {
        "public": lambda: report_public_accuracy(arguments.directory),
        "log_loss": lambda: report_public_log_loss(arguments.directory),
        "generated": report_generated_accuracy,
        "rare": report_imbalanced_streams,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory of the public CSV streams")
    parser.add_argument("--only", nargs="+", choices=reports, default=list(reports))
    arguments = parser.parse_args()
    for name in arguments.only:
        reports[name]()


if __name__ == "__main__":
    main()
