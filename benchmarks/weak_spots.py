"""Compare the default model with the strongest peers on generated streams that were hard for it.

Run it as `python -m benchmarks.weak_spots`. It needs the `peers` extra and Java.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks import streams
from benchmarks.accuracy import measure_peer_accuracies, print_metrics
from benchmarks.inputs import Dataset
from benchmarks.peers.incremental import MoaPeer
from benchmarks.peers.late_labels import LightGbmPeer
from benchmarks.predictions import predict_by_replay
from benchmarks.real import LABEL_DELAY, read_stream

MOA_PEERS = (
    MoaPeer("AdaptiveRandomForest", "-s 30"),
    MoaPeer("StreamingRandomPatches", "-s 30"),
    MoaPeer("LeveragingBag"),
)


def write_stream(generate_stream, directory):
    frame, path = generate_stream(np.random.default_rng(1)), Path(directory, "rows.csv")
    frame.assign(label="class " + frame["label"].astype(str)).to_csv(path, index=False)
    return frame, path


def report_accuracy(directory):
    metrics = {}
    for generate_stream in (streams.generate_moving_clusters, streams.generate_categorical_trees):
        frame, path = write_stream(generate_stream, directory)
        dataset = Dataset(path.stem, path, is_public=False)
        metrics[generate_stream.__name__.removeprefix("generate_")] = {
            "mixture": predict_by_replay(path, "mixture")[0].compute_accuracy_percent(),
            **{str(peer): peer.measure_accuracy(dataset) for peer in MOA_PEERS},
            **measure_peer_accuracies(frame),
        }
    print_metrics(metrics, include_mean=False)


def report_rare_classes(directory):
    metrics = {}
    for name, generate_stream in streams.IMBALANCED_STREAMS.items():
        _, path = write_stream(generate_stream, directory)
        stream = read_stream(path)
        scored = predict_by_replay(path, "mixture", LABEL_DELAY)[0].skip_rows(
            stream.first_scored_row
        )
        rare_label = scored.labels.value_counts().idxmin()
        peer_probabilities = LightGbmPeer().predict_stream(stream).probabilities
        scores = {
            "mixture": scored.probabilities[rare_label],
            "LightGBM": peer_probabilities[:, stream.labels.cat.categories.get_loc(rare_label)],
        }
        metrics[name] = {
            f"PR-AUC of {model}": average_precision_score(scored.labels == rare_label, values)
            for model, values in scores.items()
        }
    print_metrics(metrics, include_mean=False)


def main():
    reports = {"accuracy": report_accuracy, "rare": report_rare_classes}
    parser = argparse.ArgumentParser("python -m benchmarks.weak_spots", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=reports, default=list(reports))
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as directory:
        for name in names:
            reports[name](directory)


if __name__ == "__main__":
    main()
