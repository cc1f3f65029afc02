"""Compare ways to learn when only one class is reported, late, and all other rows get a default.

The two settings of `[labels] learn_early` run through the pipeline. The alternatives are simulated
through the model's batch interface, and are given the true delay distribution. The metrics cover
the rows that `learn_early = false` answers. A label is positive if it is reported within `wait`.

DIRECTORY holds the real streams of `REAL_STREAMS`, with `label` and `label_time` columns.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import streamens
from benchmarks.reporting import print_table
from streamens.connector_api.contracts import Messages
from streamens.data.batch import Batch
from streamens.data.contexts import ContextTable
from streamens.data.frames import read_table
from streamens.data.table import ABSENT, Column
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.join.early_learning import RELEASE_INTERVAL_ROWS, compute_default_weights
from streamens.pipeline.pipeline import Pipeline

DAY = 86_400.0
START_TIME = 1_600_000_000.0
MIN_PROBABILITY = 1e-6
MAX_CONTEXT_VALUES = 400
# By name: the time column, and `wait` in seconds.
REAL_STREAMS = {
    "hotel_cancellation": ("booking_date", 90 * DAY),
    "ad_click_conversion": ("click_time", 0.55 * DAY),
}


class Stream(NamedTuple):
    features: pd.DataFrame
    times: np.ndarray  # ascending, in seconds
    delays: np.ndarray  # inf for a row that is not reported
    timeout: float


def generate_fraud(has_drift=True, is_weekly=False, row_count=120_000):
    """Return 270 days with 2% fraud. With drift, one of three patterns changes every 40 days."""
    rng = np.random.default_rng(2)
    days = np.sort(rng.uniform(0, 270, row_count))
    is_fraud = rng.random(row_count) < 0.02
    patterns = (days / 40 * has_drift + rng.integers(0, 3, row_count)).astype(int)
    centers = rng.normal(size=(10, 6))
    centers *= 2.8 / np.linalg.norm(centers, axis=1, keepdims=True)
    values = rng.normal(size=(row_count, 6))
    values[is_fraud] = 0.6 * values[is_fraud] + centers[patterns[is_fraud]]
    is_targeted = is_fraud & (rng.random(row_count) < 0.4)
    merchants = np.where(is_targeted, patterns, rng.integers(0, 40, row_count))
    features = pd.DataFrame(values.round(4), columns=list("abcdef"))
    features["merchant"] = [f"m{merchant}" for merchant in merchants]
    delays = 45 * rng.beta(1.5, 3.5, row_count)
    if is_weekly:
        delays = np.minimum(np.ceil((days + delays) / 7) * 7 - days, 44.9)
    return Stream(features, days * DAY, np.where(is_fraud, delays * DAY, np.inf), 45 * DAY)


def read_real_stream(path, time_column, timeout):
    frame = pd.read_csv(path, parse_dates=[time_column, "label_time"])
    times = (frame[time_column] - frame[time_column][0]).dt.total_seconds().to_numpy()
    delays = (frame["label_time"] - frame[time_column]).dt.total_seconds().to_numpy().clip(0)
    delays = np.where((frame["label"] == "yes") & (delays <= timeout), delays, np.inf)
    return Stream(frame.drop(columns=[time_column, "label_time", "label"]), times, delays, timeout)


def predict_by_pipeline(stream, learn_early):
    """Return each row's probability of a report, or NaN if it is not answered."""
    times = START_TIME + stream.times
    rows = stream.features.assign(id=range(len(times)), t=times)
    payloads = rows.to_json(orient="records", lines=True).encode().splitlines()
    reported_rows = np.flatnonzero(np.isfinite(stream.delays))
    report_times = (times + stream.delays)[reported_rows]
    for row, time in zip(reported_rows.tolist(), report_times.tolist(), strict=True):
        payloads.append(json.dumps({"id": row, "t": time, "label": "yes"}).encode())
    order = np.append(times, report_times).argsort(kind="stable")
    labels = {"wait": stream.timeout, "default": "no", "learn_early": learn_early}
    config = LearningConfig.model_validate({"data": {"time": "t"}, "labels": labels})
    pipeline = Pipeline(config, streamens.make(seed=1), "benchmark")
    probabilities = np.full(len(times), np.nan)
    for indices in np.array_split(order, len(order) // 4096):
        output = pipeline.process_input(
            Messages([payloads[i] for i in indices], [""] * len(indices))
        )
        for prediction in map(json.loads, pipeline.encoder.encode_output(output).predictions):
            if prediction["probabilities"]:
                probabilities[prediction["id"]] = prediction["probabilities"].get("yes", 0.0)
    return probabilities


def simulate_alternative(stream, window_fraction, correction):
    """Learn each row after `window_fraction` of the timeout, as the default unless it is reported.

    correction
        "odds": learn later reports too, and correct the output (Ktena and others 2019).
        "weights": learn later reports too, and reduce the weight of defaults.
        "scaling": drop later reports, scale up the others, and reduce the weight of defaults.
    """
    times, delays, window = stream.times, stream.delays, window_fraction * stream.timeout
    survival = (delays[np.isfinite(delays)] > window).mean()
    default_rows = np.flatnonzero(delays > window)
    reported_rows = np.flatnonzero(
        delays <= (window if correction == "scaling" else stream.timeout)
    )
    rows = np.append(default_rows, reported_rows)
    labels = (np.arange(len(rows)) >= len(default_rows)).astype(np.int64)
    due_times = times[rows] + np.where(labels, np.maximum(delays[rows], window), window)
    steps = np.maximum(times.searchsorted(due_times), rows + 1)
    steps = -(-steps // RELEASE_INTERVAL_ROWS)
    order = np.lexsort((rows, due_times))

    model, table = streamens.make(seed=1), read_table(stream.features, ())
    contexts = np.zeros((len(times), MAX_CONTEXT_VALUES), np.float32)
    probabilities = np.full(len(times), np.nan)
    for step, start in enumerate(range(0, len(times), RELEASE_INTERVAL_ROWS)):
        new_rows = np.arange(start, min(start + RELEASE_INTERVAL_ROWS, len(times)))
        due = order[steps[order] == step]
        weights = np.ones(len(due))
        if correction != "odds":
            weights = compute_default_weights(np.nan_to_num(1 - probabilities[rows[due]]), survival)
            weights[labels[due] == 1] = 1 / (1 - survival) if correction == "scaling" else 1
        batch_rows = np.append(rows[due], new_rows)
        codes = np.append(labels[due], np.full(len(new_rows), ABSENT))
        result = model.process(
            Batch(
                table.take(batch_rows),
                Column(codes, [0, 1]),
                np.append(weights, np.ones(len(new_rows))),
                codes == ABSENT,
                ContextTable(contexts[batch_rows], np.arange(len(batch_rows))),
            )
        )
        contexts[new_rows] = result.contexts[len(due) :]
        if model.classes:
            probabilities[new_rows] = result.probabilities[len(due) :] @ model.classes
    if correction == "odds":
        return (probabilities / (1 - probabilities).clip(MIN_PROBABILITY)).clip(max=0.999)
    return probabilities


METHODS = {
    "`learn_early = false`": lambda stream: predict_by_pipeline(stream, False),
    "**the default**": lambda stream: predict_by_pipeline(stream, True),
    "duplicates": lambda stream: simulate_alternative(stream, 0.0, "odds"),
    "short wait": lambda stream: simulate_alternative(stream, 0.25, "weights"),
    "scaled reports": lambda stream: simulate_alternative(stream, 0.25, "scaling"),
}


def measure_stream(name, stream):
    """Yield a table row for each method."""
    results = {method: predict(stream) for method, predict in METHODS.items()}
    is_reported = np.isfinite(stream.delays)
    is_scored = ~np.isnan(list(results.values())).any(axis=0)
    is_initial = stream.times < stream.timeout
    for index, (method, probabilities) in enumerate(results.items()):
        scored = probabilities[is_scored].clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        labels, initial = is_reported[is_scored], is_initial & ~np.isnan(probabilities)
        initial_count = is_reported[initial].sum()
        yield [
            "" if index else name,
            method,
            f"{-np.log(np.where(labels, scored, 1 - scored)).mean():#.3g}",
            f"{average_precision_score(labels, scored):.3f}",
            f"{scored.mean() / labels.mean():.2f}",
            f"{probabilities[initial].sum() / initial_count:.2f}" if initial_count else "",
            f"{np.isnan(probabilities).mean():.1%}",
        ]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.implicit_negatives", description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", metavar="DIRECTORY")
    directory = parser.parse_args().directory
    streams = {
        "fraud with drift": generate_fraud(),
        "the same, reported weekly": generate_fraud(is_weekly=True),
        "fraud without drift": generate_fraud(has_drift=False),
    }
    for name, settings in REAL_STREAMS.items() if directory else ():
        if not (path := directory / f"{name}.csv.gz").exists():
            parser.error(f"{path} does not exist")
        streams[name] = read_real_stream(path, *settings)
    print_table(
        ["stream", "method", "log loss", "PR-AUC", "mean / rate", "in first `wait`", "null"],
        [row for name, stream in streams.items() for row in measure_stream(name, stream)],
    )


if __name__ == "__main__":
    main()
