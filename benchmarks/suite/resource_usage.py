"""Start-up time, speed and memory over 10 million rows, and the monitors' overhead."""

import json
import os
from unittest import mock

from typer.testing import CliRunner

import streamens
from benchmarks.inputs import MILLION, generate_million_row_frames, write_csv
from benchmarks.measurement import run_replay, run_replay_for_summary, time_call
from benchmarks.streams import generate_linear_drift
from streamens import cli

# No option disables the monitors, so their entry point is replaced by a stub that has no events.
MONITOR_ENTRY_POINT = "streamens.pipeline.model_group.ModelGroup.evaluate_predictions"


def measure_startup(directory, targets):
    path = write_csv(directory / "small.csv", [generate_linear_drift(100)])
    for name in ("mixture", "forest"):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / name)}
        cold_seconds, *warm_seconds = (
            run_replay(path, "--model", name, environment=environment).wall_seconds
            for _ in range(4)
        )
        targets.check_bounds(f"{name}'s cold start, in seconds", cold_seconds, maximum=60)
        targets.check_bounds(f"{name}'s warm start, in seconds", min(warm_seconds), maximum=2)


def measure_steady_state(targets):
    for name, max_megabytes in (("forest", 16), ("learnpp-nse", 16), ("mixture", 64)):
        model, speeds, sizes = streamens.make(name, seed=1), [], []
        # The warm-up must be long enough to prune a member, which compiles further kernels.
        model.clone().learn_many(*generate_linear_drift(100_000))
        for X, y in generate_million_row_frames(10):
            speeds.append(len(y) / time_call(lambda: model.predict_learn_many(X, y)))
            sizes.append(model.n_bytes / 1e6)
        print(
            f"{name}, first and tenth million: {speeds[0]:,.0f} and {speeds[-1]:,.0f} rows a second"
        )
        targets.check_bounds(f"{name}'s largest size in MB", max(sizes), maximum=max_megabytes)
        targets.check_bounds(
            f"{name}'s last size over its first", sizes[-1] / sizes[0], maximum=1.05
        )
        targets.check_bounds(
            f"{name}'s last speed over its first", speeds[-1] / speeds[0], minimum=0.85
        )


def measure_file_replay(directory, targets):
    X, y = generate_linear_drift(MILLION)
    streamens.make().learn_many(X[:2000], y[:2000])
    batch_speed = len(y) / time_call(lambda: streamens.make(seed=1).predict_learn_many(X, y))
    peaks = []
    for frame_count in (1, 10):
        path = write_csv(directory / "rows.csv", generate_million_row_frames(frame_count))
        summary, peak_megabytes = run_replay_for_summary(path)
        peaks.append(peak_megabytes)
    speed = summary["rows_per_second"]
    print(f"replay: {speed:,.0f} rows a second, in {peaks[0]:.0f} and {peaks[1]:.0f} MB")
    targets.check_bounds(
        "peak memory on 10 million rows over 1 million", peaks[1] / peaks[0], maximum=1.05
    )
    targets.check_bounds("replay speed over batch speed", speed / batch_speed, minimum=0.5)


def _measure_replay_speed(path):
    """Run the CLI in this process, so that a patch applies to it."""
    result = CliRunner().invoke(cli.app, ["replay", str(path), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)["rows_per_second"]


def measure_monitor_overhead(directory, targets):
    for feature_count, row_count in ((10, 300_000), (100, 50_000)):
        path = write_csv(directory / "rows.csv", [generate_linear_drift(row_count, feature_count)])
        monitored_speeds, unmonitored_speeds = [], []
        for _ in range(3):
            monitored_speeds.append(_measure_replay_speed(path))
            with mock.patch(MONITOR_ENTRY_POINT, lambda *_: []):
                unmonitored_speeds.append(_measure_replay_speed(path))
        overhead = 1 - max(monitored_speeds) / max(unmonitored_speeds)
        targets.check_bounds(
            f"the monitors' overhead with {feature_count} features", overhead, maximum=0.15
        )
