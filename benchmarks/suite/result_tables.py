"""The tables and target checks for the results of `peer_benchmark.measure_models`."""

from statistics import geometric_mean

import pandas as pd

from benchmarks.peers.incremental import RIVER_FOREST, SAME_ALGORITHM_PEERS
from benchmarks.reporting import print_table
from benchmarks.suite.peer_benchmark import INTERFACES, PRIMARY_MODELS

# Minimum speedups over river's forest on the public streams.
MIN_FOREST_SPEEDUPS = {"forest": {"batch": 50, "row": 5}, "mixture": {"batch": 10, "row": 2}}
MIN_SAME_ALGORITHM_SPEEDUP = 15
MIN_PEER_SPEEDUP = 2


def _aggregate_rows(rows):
    """Return the geometric mean of each speed, the mean accuracies and the maximum memory."""
    speeds = rows[[*INTERFACES, "peer speed"]].agg(geometric_mean)
    return pd.concat([speeds, rows.filter(like="accuracy").mean(), rows.filter(like="MB").max()])


def _format_speedup(value):
    """Format a speedup, in bold if the peer is faster."""
    if value < 1:
        return f"**{value:.2f}**"
    return f"{value:.1f}" if value < 9.95 else f"{value:,.0f}"


def _format_cells(row):
    return [
        f"{float(format(row['peer speed'], '.3g')):,.0f}",
        *(_format_speedup(row[interface] / row["peer speed"]) for interface in INTERFACES),
        f"{row['accuracy']:.1f} ({row['peer accuracy']:.1f})",
        f"{row['batch MB']:.0f}, {row['replay MB']:.0f} ({row['peer MB']:.0f})",
    ]


_COLUMNS = ["peer's rows a second", *INTERFACES, "accuracy", "peak MB"]


def _report_against_river_forest(name, rows, targets):
    public_rows = rows[rows["public"]]
    mean = _aggregate_rows(public_rows)
    table = [[row["input"], *_format_cells(row)] for _, row in rows.iterrows()]
    table.insert(len(public_rows), ["**mean**", *_format_cells(mean)])
    print_table([f"`{name}`", *_COLUMNS], table)
    for interface, min_speedup in MIN_FOREST_SPEEDUPS[name].items():
        speedup = mean[interface] / mean["peer speed"]
        targets.check_bounds(
            f"{name}, {interface}, speedup over river's forest", speedup, minimum=min_speedup
        )
    targets.check_bounds(f"{name}'s accuracy", mean["accuracy"], minimum=mean["peer accuracy"])


def _report_public_means(fastest_peer_rows, targets):
    rows_by_model = dict(
        list(fastest_peer_rows[fastest_peer_rows["public"]].groupby("model", sort=False))
    )
    means = {name: _aggregate_rows(rows) for name, rows in rows_by_model.items()}
    print_table(
        ["model", "most frequent peer", *_COLUMNS],
        [
            [f"`{name}`", rows_by_model[name]["peer"].mode()[0], *_format_cells(means[name])]
            for name in means
        ],
    )
    for name in [name for name in means if name in SAME_ALGORITHM_PEERS]:
        mean = means[name]
        speedup = mean["batch"] / mean["peer speed"]
        targets.check_bounds(
            f"{name}, batch, speedup over its fastest peer",
            speedup,
            minimum=MIN_SAME_ALGORITHM_SPEEDUP,
        )
        targets.check_bounds(f"{name}'s accuracy", mean["accuracy"], minimum=mean["peer accuracy"])


def _report_each_input(fastest_peer_rows, targets):
    """Print the speedups per input. An asterisk means that at least one peer is more accurate."""
    speedups = fastest_peer_rows[INTERFACES].div(fastest_peer_rows["peer speed"], axis=0)
    markers = fastest_peer_rows["is_less_accurate"].map({True: " \\*", False: ""})
    cells = fastest_peer_rows.assign(
        cell=speedups.map(_format_speedup).agg(" / ".join, axis=1) + markers
    )
    for _, group in cells.groupby("public", sort=False):
        print_table(
            ["batch / row / replay", *group["input"].unique()],
            [
                [f"`{name}`", *model_rows["cell"]]
                for name, model_rows in group.groupby("model", sort=False)
            ],
        )
    ensembles = speedups[fastest_peer_rows["model"] != "linear"]
    for interface in INTERFACES:
        slow_count = (ensembles[interface] < MIN_PEER_SPEEDUP).sum()
        description = (
            f"the count of {interface} runs (of {len(ensembles)}) with speedup < {MIN_PEER_SPEEDUP}"
        )
        targets.check_bounds(description, slow_count, maximum=0)


def report_results(results, targets):
    river_forest_rows = results[results["peer"] == str(RIVER_FOREST)]
    for name, rows in river_forest_rows.groupby("model", sort=False):
        if name in PRIMARY_MODELS:
            _report_against_river_forest(name, rows, targets)
    accuracy_difference = results["accuracy"] - results["peer accuracy"]
    results = results.assign(accuracy_difference=accuracy_difference)
    groups = results.groupby(["model", "input"], sort=False)
    is_less_accurate = groups["accuracy_difference"].transform("min") < 0
    fastest_peer_indices = groups["peer speed"].idxmax()
    fastest_peer_rows = results.assign(is_less_accurate=is_less_accurate).loc[fastest_peer_indices]
    _report_public_means(fastest_peer_rows, targets)
    _report_each_input(fastest_peer_rows, targets)
