"""Timed test-then-train runs of a classifier: row by row, in batches, or through a replay."""

import gc
import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measurement import read_peak_megabytes, run_replay_for_summary

ROWS_PER_STEP = 100
MAX_REPEATS = 5


class TimedRun(NamedTuple):
    is_correct: np.ndarray  # bool (rows processed within the time limit,)
    seconds: float
    peak_megabytes: float

    @property
    def rows_per_second(self):
        return len(self.is_correct) / self.seconds


def time_steps(steps, time_limit):
    """Run steps until they end or their CPU time exceeds `time_limit` seconds.

    A step is a (function that returns predictions, true labels) pair. Only the functions are
    timed, not the iterator that prepares their input.
    """
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM to the current resident size.
    is_correct, cpu_seconds = [], 0.0
    for run_step, labels in steps:
        start_time = time.process_time()
        predictions = run_step()
        cpu_seconds += time.process_time() - start_time
        is_correct.append(np.array(list(predictions), object) == np.array(labels, object))
        if cpu_seconds > time_limit:
            break
    return TimedRun(np.concatenate(is_correct), cpu_seconds, read_peak_megabytes(os.getpid()))


def select_fastest_run(run_once, time_limit):
    """Return the fastest of up to `MAX_REPEATS` runs. Only short runs, which are noisy, repeat."""
    runs = [run_once()]
    while len(runs) < MAX_REPEATS and sum(run.seconds for run in runs) < time_limit / 4:
        runs.append(run_once())
    return max(runs, key=lambda run: run.rows_per_second)


def time_row_interface(model, frames, time_limit):
    def predict_and_learn(rows, labels):
        predictions = []
        for x, y in zip(rows, labels, strict=True):
            predictions.append(model.predict_one(x))
            model.learn_one(x, y)
        return predictions

    def iter_steps():
        for X, y in frames:
            names, matrix, labels = list(X), X.to_numpy(object), y.tolist()
            for start in range(0, len(y), ROWS_PER_STEP):
                step = slice(start, start + ROWS_PER_STEP)
                rows = [dict(zip(names, values, strict=True)) for values in matrix[step].tolist()]
                yield lambda: predict_and_learn(rows, labels[step]), labels[step]

    return time_steps(iter_steps(), time_limit)


def time_batch_interface(model, frames, time_limit):
    return time_steps(((lambda: model.predict_learn_many(X, y), y) for X, y in frames), time_limit)


def time_replay(path, batch_run, *options):
    """Replay the rows that `batch_run` processed, and assert that the accuracy is the same."""
    with path.open("rb") as file, tempfile.NamedTemporaryFile(suffix=".csv") as truncated_file:
        truncated_file.writelines(itertools.islice(file, len(batch_run.is_correct) + 1))
        truncated_file.flush()
        summary, peak_megabytes = run_replay_for_summary(truncated_file.name, *options)
    # `is_correct` counts a null prediction as an error, and `summary["accuracy"]` omits it.
    accuracy = summary["correct"] / summary["rows"]
    assert abs(accuracy - batch_run.is_correct.mean()) < 1e-3, (path, options)
    seconds = summary["rows"] / summary["rows_per_second"]
    return TimedRun(batch_run.is_correct, seconds, peak_megabytes)
