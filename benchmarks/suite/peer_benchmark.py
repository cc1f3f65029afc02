"""Timing of models and their peers on the same inputs, each in its own process."""

import itertools
import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pandas as pd

import streamens
from benchmarks.peers.incremental import PEERS_BY_MODEL, RIVER_FOREST
from benchmarks.timed_runs import (
    select_fastest_run,
    time_batch_interface,
    time_replay,
    time_row_interface,
)

INTERFACES = ["batch", "row", "replay"]
# Their batch runs have no time limit. Neither does `RIVER_FOREST` on the public inputs.
PRIMARY_MODELS = ("forest", "mixture")


def _create_model(name):
    """Create a seeded model. The name "linear" means a voting model with one linear member."""
    if name == "linear":
        return streamens.make("voting", seed=1, member=["linear"])
    return streamens.make(name, seed=1)


def _get_replay_options(name):
    if name == "linear":
        return ["--model", "voting", "--seed", 1, "--set", 'member=["linear"]']
    return ["--model", name, "--seed", 1]


def _warm_up_model(name, dataset):
    time_batch_interface(_create_model(name), [dataset.read_first_frame()], 0)


def _time_model(name, inputs, time_limit):
    """Return {input name: one `TimedRun` for each of `INTERFACES`}."""
    _warm_up_model(name, inputs[0])
    runs, batch_limit = {}, math.inf if name in PRIMARY_MODELS else time_limit
    for dataset in inputs:
        first_frame = dataset.read_first_frame()

        def iter_frames():
            return itertools.chain([first_frame], itertools.islice(dataset.iter_frames(), 1, None))

        batch_run = select_fastest_run(
            lambda: time_batch_interface(_create_model(name), iter_frames(), batch_limit),
            time_limit,
        )
        row_run = select_fastest_run(
            lambda: time_row_interface(_create_model(name), [first_frame], time_limit), time_limit
        )
        expected = batch_run.is_correct[: len(row_run.is_correct)]
        assert (row_run.is_correct == expected).all(), (name, dataset.name)
        replay_run = time_replay(dataset.path, batch_run, *_get_replay_options(name))
        runs[dataset.name] = batch_run, row_run, replay_run
    return runs


def _time_peer(peer, inputs, time_limit):
    peer.warm_up(inputs[0])
    runs = {}
    for dataset in inputs:
        run_limit = math.inf if peer == RIVER_FOREST and dataset.is_public else time_limit
        runs[dataset.name] = select_fastest_run(lambda: peer.run(dataset, run_limit), time_limit)
    return runs


def _run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def _compare_runs(model_runs, peer_run):
    """Return one result row's metrics. Accuracies cover the rows that both sides processed."""
    is_correct = model_runs[0].is_correct
    common_row_count = min(len(is_correct), len(peer_run.is_correct))
    metrics = {
        "rows": len(is_correct),
        "compared rows": common_row_count,
        "accuracy": 100 * is_correct[:common_row_count].mean(),
    }
    for interface, run in zip(INTERFACES, model_runs, strict=True):
        metrics |= {interface: run.rows_per_second, f"{interface} MB": run.peak_megabytes}
    return metrics | {
        "peer speed": peer_run.rows_per_second,
        "peer accuracy": 100 * peer_run.is_correct[:common_row_count].mean(),
        "peer MB": peer_run.peak_megabytes,
    }


def measure_models(names, inputs, time_limit):
    """Return a frame with one row for each combination of model, peer and input."""
    peer_runs, rows = {}, []
    for name in names:
        print(f"timing {name} and its peers", file=sys.stderr, flush=True)
        # Compile in a separate process, so that the compiler does not add to the peak memory.
        _run_in_subprocess(_warm_up_model, name, inputs[0])
        model_runs = _run_in_subprocess(_time_model, name, inputs, time_limit)
        for peer in PEERS_BY_MODEL[name]:
            if peer not in peer_runs:
                peer_runs[peer] = _run_in_subprocess(_time_peer, peer, inputs, time_limit)
            rows += [
                {"model": name, "input": dataset.name, "public": dataset.is_public}
                | {"peer": str(peer)}
                | _compare_runs(model_runs[dataset.name], peer_runs[peer][dataset.name])
                for dataset in inputs
            ]
    return pd.DataFrame(rows)
