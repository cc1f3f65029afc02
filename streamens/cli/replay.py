"""`streamens replay`."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamens.cli import options
from streamens.cli.terminal import print_notice, print_table
from streamens.errors import ConfigError, StreamensError

if TYPE_CHECKING:
    from streamens.pipeline.summary import RunSummary
    from streamens.replay.runs import Candidate
    from streamens.replay.scenario import Scenario
    from streamens.report.results import ModelResult

DASK_CONNECT_TIMEOUT_SECONDS = 10


def _create_file_option(flag: str, help_text: str) -> Any:
    return typer.Option(flag, metavar="FILE", help=help_text)


def replay_input(
    input_name: options.INPUT,
    model_names: options.MODEL_NAMES = None,
    overrides: options.OVERRIDES = None,
    label: options.LABEL = None,
    delay: options.DELAY = None,
    seed: options.SEED = None,
    seed_ranges: Annotated[
        str | None, typer.Option("--seeds", metavar="1-10", help="Average over these seeds.")
    ] = None,
    jobs: Annotated[
        int, typer.Option(metavar="N", min=1, help="Run models and seeds in N processes.")
    ] = 1,
    dask_address: Annotated[
        str | None,
        typer.Option("--dask", metavar="ADDRESS", help="Run models and seeds on a Dask cluster."),
    ] = None,
    config_path: Annotated[
        Path | None, _create_file_option("--config", "A service's config, for its model and data.")
    ] = None,
    as_json: options.AS_JSON = False,
    predictions_path: Annotated[
        Path | None, _create_file_option("--predictions", "Write predictions as JSON Lines.")
    ] = None,
    rejected_path: Annotated[
        Path | None, _create_file_option("--rejected", "Write rejected records as JSON Lines.")
    ] = None,
    events_path: Annotated[
        Path | None,
        _create_file_option("--events", "Write drift and pruning events as JSON Lines."),
    ] = None,
    report_path: Annotated[
        Path | None, _create_file_option("--report", "Write an HTML page.")
    ] = None,
    model_path: Annotated[Path | None, _create_file_option("--save", "Save the model.")] = None,
    speed: options.SPEED = None,
    rate: options.RATE = None,
    listen_address: Annotated[
        str | None,
        typer.Option("--listen", metavar="HOST:PORT", help="Serve metrics and the live page."),
    ] = None,
) -> None:
    """Predict and learn a finite stream, and print the quality metrics."""
    from streamens.cli.overrides import build_candidates, load_scenario
    from streamens.cli.progress import open_replay_hooks
    from streamens.pipeline.run_validation import (
        check_rejections,
        check_scored,
        check_settings_matched,
    )
    from streamens.replay.runs import replay_once
    from streamens.service.warm_start import save_with_pending_entries

    scenario = load_scenario(input_name, overrides, label, delay, config_path)
    candidates = build_candidates(scenario, model_names, overrides)
    seeds: list[int | None] = [seed] if seed_ranges is None else [*options.parse_seeds(seed_ranges)]
    output_paths = {
        "predictions": predictions_path,
        "rejected": rejected_path,
        "events": events_path,
    }
    options.validate_output_paths(
        [*output_paths.values(), report_path, model_path],
        [input_name, scenario.input.path, config_path],
    )
    is_sweep = len(seeds) > 1 or dask_address or (jobs > 1 and len(candidates) > 1)
    if (predictions_path or events_path or model_path) and (is_sweep or len(candidates) > 1):
        raise ConfigError("--predictions, --events and --save need one model and one seed")
    if model_path and "." in str(candidates[0].table["kind"]):
        raise ConfigError("--save does not support river classifiers")

    if is_sweep:
        if rejected_path or speed or rate or listen_address or scenario.input.path == "-":
            raise ConfigError(
                "a sweep (--seeds, --jobs or --dask) reads its input once per run, so it does not "
                "support --rejected, --speed, --rate, --listen or standard input"
            )
        summaries = _run_sweep(scenario, candidates, seeds, jobs, dask_address)
        _report_results(input_name, scenario, summaries, as_json, report_path)
        return
    with open_replay_hooks(output_paths, listen_address, {"speed": speed, "rate": rate}) as hooks:
        runs = replay_once(scenario, candidates, seeds[0], hooks)
    pipeline = runs[0].pipeline
    check_scored(pipeline)
    for reason, count in pipeline.rejections.counts.most_common():
        example = pipeline.rejections.first_examples[reason]
        print_notice(f"rejected {count:,} for {reason}, first at {example}")
    check_settings_matched(pipeline)
    if model_path:
        save_with_pending_entries(pipeline, model_path)
    summaries = [[run.get_summary()] for run in runs]
    _report_results(input_name, scenario, summaries, as_json, report_path)
    check_rejections(pipeline)


def _run_sweep(
    scenario: Scenario,
    candidates: list[Candidate],
    seeds: list[int | None],
    jobs: int,
    dask_address: str | None,
) -> list[list[RunSummary]]:
    import joblib

    from streamens.replay.comparison import run_sweep

    with contextlib.ExitStack() as exit_stack:
        if dask_address:
            try:
                from distributed import Client
            except ImportError:
                raise ConfigError("--dask needs the package `distributed`") from None
            exit_stack.enter_context(Client(dask_address, timeout=DASK_CONNECT_TIMEOUT_SECONDS))
            exit_stack.enter_context(joblib.parallel_config(backend="dask"))
        return run_sweep(scenario, candidates, seeds, -1 if dask_address else jobs)


def _report_results(
    input_name: str,
    scenario: Scenario,
    summaries_by_model: list[list[RunSummary]],
    as_json: bool,
    report_path: Path | None,
) -> None:
    """Print the results and write the page, and then raise if an expectation failed."""
    from streamens.replay.comparison import compare_models

    results = compare_models(scenario, summaries_by_model)
    (_print_json_results if as_json else _print_result_table)(results)
    if report_path:
        from streamens.report.page import render_page

        title = Path(input_name).name.removesuffix(".toml")
        page = render_page(title, results, scenario.description, scenario.drifts or ())
        report_path.write_text(page, "utf-8", "backslashreplace")
    failures = [
        f"{result.name}: {failure}" for result in results for failure in result.failed_expectations
    ]
    if failures:
        raise StreamensError(f"expectations failed: {'; '.join(failures)}")


def _print_json_results(results: list[ModelResult]) -> None:
    for result in results:
        output = result.to_json_object()
        del output["curve"]  # It has up to 512 points, which only the page uses.
        print(json.dumps(output))


def _print_result_table(results: list[ModelResult]) -> None:
    from streamens.report.formatting import format_comparison, format_metric_table

    rows = [[title, *texts] for title, texts in format_metric_table(results).items()]
    print_table(["", *(result.name for result in results)], rows, align_right=True)
    if comparison := format_comparison(results):
        print(f"\n{comparison}")
