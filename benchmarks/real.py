"""Compare streamens with retrained boosted trees on real classification streams with late labels.

DIRECTORY holds .csv or .csv.gz files in time order, with a `label` column. Each label arrives
1,000 rows after its row is predicted. The last 90% of the rows are scored, and probabilities are
clipped below at 1e-6. Everything runs on one core. The peers, and streamens in batch mode, get the
hour, weekday and day of the year in place of each timestamp. A replay gets the file as it is.
"""

import argparse
import hashlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import streamens
from benchmarks.measurement import pin_to_core
from benchmarks.peers.late_labels import PEERS, DelayedStream
from benchmarks.predictions import Predictions, predict_by_replay, read_labels
from benchmarks.reporting import print_table

LABEL_DELAY = 1000
UNSCORED_FRACTION = 0.1
MIN_PROBABILITY = 1e-6
TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\d([T ].*)?"


class Scores(NamedTuple):
    log_loss: float
    calibration_error: float
    rows_per_second: float


class StreamResults(NamedTuple):
    peer_scores: dict[str, Scores]  # without the peers that do not support the stream
    model_scores: dict[str, Scores]  # with the speed of the replay
    batch_speeds: dict[str, float]


class PeerCache:
    """Peers' scores in a JSON file. A change to the stream or the settings invalidates an entry."""

    def __init__(self, path):
        self._path = path
        self._entries = json.loads(path.read_text()) if path and path.exists() else {}

    def get_scores(self, key, fingerprint):
        entry = self._entries.get(key)
        return Scores(**entry["scores"]) if entry and entry["fingerprint"] == fingerprint else None

    def store_scores(self, key, fingerprint, scores):
        """Write the file at once, so that an interrupted run keeps its finished results."""
        self._entries[key] = {"fingerprint": fingerprint, "scores": scores._asdict()}
        if self._path:
            temporary_path = self._path.with_name(f"{self._path.name}.tmp")
            temporary_path.write_text(json.dumps(self._entries, indent=1, sort_keys=True) + "\n")
            temporary_path.replace(self._path)


def find_stream_paths(directory):
    paths = sorted([*directory.glob("*.csv"), *directory.glob("*.csv.gz")])
    return {path.name.removesuffix(".gz").removesuffix(".csv"): path for path in paths}


def read_stream(path):
    features = {}
    frame = pd.read_csv(path, low_memory=False, keep_default_na=False, na_values=["", "NA", "NaN"])
    for name, column in frame.drop(columns="label").items():
        if pd.api.types.is_numeric_dtype(column):
            features[name] = column.astype(float)
        elif column.dropna().astype(str).str.fullmatch(TIMESTAMP_PATTERN).all():
            timestamps = pd.to_datetime(column, format="ISO8601").dt
            for field in ("hour", "day_of_week", "day_of_year"):
                features[f"{name}.{field}"] = getattr(timestamps, field).astype(float)
        else:
            features[name] = column.astype("category")
    labels = read_labels(path).astype("category")
    first_scored_row = int(UNSCORED_FRACTION * len(labels))
    return DelayedStream(pd.DataFrame(features), labels, LABEL_DELAY, first_scored_row)


def compute_scores(predictions, rows_per_second):
    log_loss = predictions.compute_log_loss(MIN_PROBABILITY)
    return Scores(log_loss, predictions.compute_calibration_error(), rows_per_second)


def measure_peer(peer, stream):
    probabilities, rows_per_second = peer.predict_stream(stream)
    predictions = Predictions(
        pd.DataFrame(probabilities, columns=stream.labels.cat.categories),
        stream.labels.astype(str).iloc[stream.first_scored_row :],
    )
    return compute_scores(predictions, rows_per_second)


def measure_replay(model_name, path, stream):
    predictions, summary = predict_by_replay(path, model_name, stream.delay)
    scored_predictions = predictions.skip_rows(stream.first_scored_row)
    return compute_scores(scored_predictions, summary["rows_per_second"])


def predict_in_batch(model, X, y):
    """Predict and learn every row. Labels are as late as in the replay."""
    model.predict_learn_many(X, y, delay=LABEL_DELAY)


def measure_batch_speed(model_name, stream):
    """Return rows per CPU second in the faster of two runs, because the first may compile."""
    X = stream.features.astype(dict.fromkeys(stream.categorical_columns, "str"))
    y, durations = stream.labels.astype(str), []
    for _ in range(2):
        model, start_time = streamens.make(model_name, seed=1), time.process_time()
        predict_in_batch(model, X, y)
        durations.append(time.process_time() - start_time)
    return len(y) / min(durations)


def log_progress(message):
    print(message, file=sys.stderr, flush=True)


def measure_stream(stream_name, path, model_names, peer_names, cache):
    stream, results = read_stream(path), StreamResults({}, {}, {})
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    for name in peer_names:
        if not (peer := PEERS[name]).supports_stream(stream):
            continue
        key = f"{stream_name}/{name}"
        fingerprint = (
            f"{checksum} {stream.delay} {stream.first_scored_row} {MIN_PROBABILITY} {peer}"
        )
        scores = cache.get_scores(key, fingerprint)
        log_progress(
            f"{stream_name}: {name}" + (" (cached, including its speed)" if scores else "")
        )
        if scores is None:
            try:
                scores = measure_peer(peer, stream)
            except ModuleNotFoundError as error:
                raise SystemExit(
                    f"peer {name} needs the package {error.name}; install it or change --peers"
                ) from None
            cache.store_scores(key, fingerprint, scores)
        results.peer_scores[name] = scores
    for name in model_names:
        log_progress(f"{stream_name}: {name}")
        results.model_scores[name] = measure_replay(name, path, stream)
        results.batch_speeds[name] = measure_batch_speed(name, stream)
    return results


def collect_metric(results, metric):
    """Return {column title: value} of one `Scores` field, for the peers and then the models."""
    titled_scores = results.peer_scores | {
        f"`{name}`": scores for name, scores in results.model_scores.items()
    }
    return {title: getattr(scores, metric) for title, scores in titled_scores.items()}


def collect_loss_ratios(results):
    if not results.peer_scores:
        return {}
    best_loss = min(scores.log_loss for scores in results.peer_scores.values())
    return {title: loss / best_loss for title, loss in collect_metric(results, "log_loss").items()}


def collect_speeds(results):
    speeds = {name: scores.rows_per_second for name, scores in results.peer_scores.items()}
    for name, scores in results.model_scores.items():
        speeds[f"`{name}`, replay"] = scores.rows_per_second
        speeds[f"`{name}`, batch"] = results.batch_speeds[name]
    return speeds


def print_metric_table(title, values_by_stream, format_spec, include_mean=False):
    """Print one row per stream. A column that lacks a stream gets no geometric mean."""
    longest_first = sorted(values_by_stream.values(), key=len, reverse=True)
    columns = list(dict.fromkeys(column for values in longest_first for column in values))
    rows = dict(values_by_stream)
    if include_mean:
        rows["**geometric mean**"] = {
            column: statistics.geometric_mean(values[column] for values in longest_first)
            for column in columns
            if all(column in values for values in longest_first)
        }
    if columns:
        print_table(
            [title, *columns],
            [
                [
                    name,
                    *(format(values[key], format_spec) if key in values else "" for key in columns),
                ]
                for name, values in rows.items()
            ],
        )


def print_results(results_by_stream):
    tables = [
        ("log loss", lambda results: collect_metric(results, "log_loss"), "#.4g", False),
        ("log loss over the best peer's", collect_loss_ratios, ".3f", True),
        (
            "expected calibration error",
            lambda results: collect_metric(results, "calibration_error"),
            ".4f",
            False,
        ),
        ("rows a second", collect_speeds, ",.0f", True),
    ]
    for title, collect_values, format_spec, include_mean in tables:
        values = {name: collect_values(results) for name, results in results_by_stream.items()}
        print_metric_table(title, values, format_spec, include_mean)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.real", description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument(
        "--models",
        nargs="*",
        choices=streamens.MODELS,
        default=[streamens.make().name],
        metavar="NAME",
        help="default: the default model",
    )
    parser.add_argument("--streams", nargs="+", metavar="NAME", help="default: every file")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all"
    )
    parser.add_argument("--cache", type=Path, metavar="FILE.json", help="reuse the peers' results")
    arguments = parser.parse_args()
    paths = find_stream_paths(arguments.directory)
    if not paths:
        parser.error(f"{arguments.directory} contains no .csv or .csv.gz file")
    if unknown_names := set(arguments.streams or ()) - paths.keys():
        parser.error(f"unknown streams {sorted(unknown_names)}; choose from {list(paths)}")
    if arguments.cache and not arguments.cache.parent.is_dir():
        parser.error(f"the directory of --cache {arguments.cache} does not exist")
    cache = PeerCache(arguments.cache)
    with pin_to_core():
        results_by_stream = {
            name: measure_stream(name, paths[name], arguments.models, arguments.peers, cache)
            for name in arguments.streams or paths
        }
    print_results(results_by_stream)


if __name__ == "__main__":
    main()
