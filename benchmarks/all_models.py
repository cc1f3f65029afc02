"""Print the table of docs/choosing.md: `python -m benchmarks.all_models STREAMS_DIRECTORY`."""

import argparse
import itertools
import statistics
from pathlib import Path

import pandas as pd

import streamens
from benchmarks.accuracy import LABEL_DELAY, get_public_stream_paths
from benchmarks.reporting import print_table


def measure_model(name, frames):
    """Return the table row of one model: its mean accuracies and its largest size."""
    accuracies, sizes = {0: [], LABEL_DELAY: []}, []
    for frame, (delay, results) in itertools.product(frames, accuracies.items()):
        model, labels = streamens.make(name, seed=1), frame["label"]
        predictions = model.predict_learn_many(frame.drop(columns="label"), labels, delay=delay)
        results.append(100 * (predictions.to_numpy(object, na_value=None) == labels).mean())
        sizes.append(model.n_bytes / 1e6)
    values = *map(statistics.mean, accuracies.values()), max(sizes)
    return [f"`{name}`", *(f"{value:.1f}" for value in values)]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.all_models", description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory of the public CSV streams")
    parser.add_argument("models", nargs="*", default=list(streamens.MODELS), help="default: all")
    arguments = parser.parse_args()
    frames = list(map(pd.read_csv, get_public_stream_paths(arguments.directory).values()))
    header = ["model", "accuracy, %", f"with a delay of {LABEL_DELAY}", "largest size, MB"]
    print_table(header, [measure_model(name, frames) for name in arguments.models])


if __name__ == "__main__":
    main()
