"""`streamens estimate`."""

import json
from typing import Annotated, Any

import typer

from streamens.cli import options
from streamens.cli.terminal import print_notice, print_table
from streamens.evaluation.bootstrap.estimate import (
    DEFAULT_RESAMPLES,
    MAX_RESAMPLES,
    MAX_ROWS,
    estimate_error,
)

# By JSON key.
_ESTIMATOR_TITLES = {
    "632+": ".632+ (recommended)",
    "632": ".632",
    "loo_bootstrap": "leave-one-out bootstrap (pessimistic)",
    "resubstitution": "resubstitution (optimistic)",
    "out_of_bag": "out of bag (if the model were bagged)",
    "no_information": "no information",
}


def estimate_model_error(
    input_name: options.INPUT,
    model_names: options.MODEL_NAMES = None,
    overrides: options.OVERRIDES = None,
    label: options.LABEL = None,
    resamples: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_RESAMPLES, help="Bootstrap samples to fit.")
    ] = DEFAULT_RESAMPLES,
    seed: options.SEED = None,
    as_json: options.AS_JSON = False,
) -> None:
    """Estimate a model's error by the bootstrap, from up to 100,000 rows that do not drift."""
    from streamens.cli.overrides import build_candidates, load_scenario
    from streamens.replay.labelled_rows import read_labelled_rows

    scenario = load_scenario(input_name, overrides, label)
    candidates = build_candidates(scenario, model_names, overrides)
    models = [candidate.make(scenario, seed) for candidate in candidates]
    rows = read_labelled_rows(scenario, models[0], MAX_ROWS)
    if rows.rejections:
        print_notice(f"rejected {len(rows.rejections):,}, first at {rows.rejections[0]}")
    if rows.unlabelled_count:
        print_notice(f"left out {rows.unlabelled_count:,} records that lack a label or features")
    results: list[dict[str, Any]] = []
    for candidate, model in zip(candidates, models, strict=True):
        estimate = estimate_error(
            model, rows.table, rows.labels, n_resamples=resamples, seed=model.seed
        )
        metadata = {"model": candidate.name, "seed": model.seed, "rejected": len(rows.rejections)}
        results.append(metadata | estimate.as_dict())
    if as_json:
        for result in results:
            print(json.dumps(result))
        return
    columns = [_format_metrics(result) for result in results]
    table_rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    print_table(["", *(result["model"] for result in results)], table_rows, align_right=True)


def _format_metrics(result: dict[str, Any]) -> dict[str, str]:
    """Return the text of each metric in a line of `estimate --json`, by title."""
    texts = {key: f"{result[key]:,}" for key in ("rows", "resamples")}
    texts |= {f"error: {title}": f"{result[key]:.2%}" for key, title in _ESTIMATOR_TITLES.items()}
    for group in ("bias_variance", "margins", "diversity"):
        for key, value in result[group].items():
            title = f"{group.replace('_', ' and ')}: {key.replace('_', ' ')}"
            texts[title] = "-" if value is None else f"{value:.3f}"
    return texts
