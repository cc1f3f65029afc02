"""Benchmark every model and the service against their peers. Needs the `peers` extra and Java."""

import argparse
import tempfile
from pathlib import Path

import streamens
from benchmarks.inputs import collect_inputs
from benchmarks.measurement import pin_to_core
from benchmarks.reporting import TargetChecker
from benchmarks.suite import (
    latency,
    peer_benchmark,
    resource_usage,
    result_tables,
    scaling,
    service_comparison,
)

PARTS = ["models", "threads", "growth", "resources", "service", "latency"]
MODELS = [*streamens.MODELS, "linear"]
SCALING_MODELS = ["mixture", "forest", "online-bagging", "learnpp-nse"]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("directory", help="a directory of CSV files whose last column is `label`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    parser.add_argument("--inputs", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument("--seconds", type=float, default=1.0, help="the CPU time limit of a run")
    parser.add_argument("--output", metavar="FILE.csv", help="write each run's metrics here")
    return parser.parse_args()


def main():
    arguments, targets = parse_arguments(), TargetChecker()
    with tempfile.TemporaryDirectory() as directory_name:
        temporary_directory = Path(directory_name)
        if {"models", "threads"} & set(arguments.parts):
            inputs = collect_inputs(arguments.directory, temporary_directory, arguments.inputs)
        with pin_to_core():
            if "models" in arguments.parts:
                results = peer_benchmark.measure_models(arguments.models, inputs, arguments.seconds)
                if arguments.output:
                    results.to_csv(arguments.output, index=False)
                result_tables.report_results(results, targets)
            if "growth" in arguments.parts:
                scaling.measure_input_scaling(SCALING_MODELS, targets)
            if "resources" in arguments.parts:
                resource_usage.measure_startup(temporary_directory, targets)
                resource_usage.measure_steady_state(targets)
                resource_usage.measure_file_replay(temporary_directory, targets)
                resource_usage.measure_monitor_overhead(temporary_directory, targets)
        if "threads" in arguments.parts:
            public_inputs = [dataset for dataset in inputs if dataset.is_public]
            scaling.measure_thread_speedup(public_inputs, targets)
    if "service" in arguments.parts:
        service_comparison.report_comparison(targets)
    if "latency" in arguments.parts:
        latency.report_latency()
    targets.exit_with_status()


if __name__ == "__main__":
    main()
