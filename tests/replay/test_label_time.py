"""`[data] label_time`, and pending rows in a saved model."""

import pytest

from tests.events import (
    as_csv,
    as_json_lines,
    build_file_service_config,
    create_label_record,
    generate_events,
    remove_label,
)
from tests.processes import read_json_lines, write_toml

OPTIONS = ["--model", "forest", "--json", "--set", "data.time=t"]


def create_timed_rows():
    """Return rows whose labels are 0 to 60 seconds late. Every fifth is never reported."""
    return [
        row | {"t": 10 * n, "known": "" if n % 5 == 0 else 10 * n + 15 * (n % 7 % 5)}
        for n, row in enumerate(generate_events(300))
    ]


@pytest.mark.parametrize(
    "labels", [[], ["--set", "labels.wait=100", "--set", "labels.default=down"]]
)
def test_label_time_matches_stream_with_separate_labels(labels, streamens, tmp_path):
    rows, arrivals = create_timed_rows(), []
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    for row in map(dict, rows):
        label_time = row.pop("known")
        arrivals.append(((row["t"], row["id"], 0), remove_label(row)))
        if label_time != "":
            label = create_label_record(row) | {"t": label_time}
            arrivals.append(((label_time, row["id"], 1), label))
    arrivals.sort(key=lambda arrival: arrival[0])
    (tmp_path / "events.jsonl").write_text(as_json_lines(record for _, record in arrivals))
    options = [*OPTIONS, *labels, "--predictions"]
    (expected,) = streamens("replay", "events.jsonl", *options, "expected.jsonl").results
    (actual,) = streamens(
        "replay", "rows.csv", *options, "actual.jsonl", "--set", "data.label_time=known"
    ).results
    actual_lines, expected_lines = (
        [line | {"model_version": None} for line in read_json_lines(tmp_path / name)]
        for name in ("actual.jsonl", "expected.jsonl")
    )
    assert actual_lines == expected_lines
    assert actual["join"] == expected["join"]
    assert actual["join"]["received_labels"] == 240


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "needs [data] time"), ([*OPTIONS, "--delay", 5], "mutually exclusive")],
)
def test_label_time_with_conflicting_settings_is_refused(options, message, streamens, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(create_timed_rows()))
    result = streamens("replay", "rows.csv", "--set", "data.label_time=known", *options)
    assert message in result.error


@pytest.mark.parametrize("origin", ["replay", "service"])
def test_warm_start_carries_over_pending_rows_and_labels(origin, streamens, tmp_path):
    rows = generate_events(200)
    history = [*rows[:100], *map(remove_label, rows[100:150]), create_label_record(rows[150])]
    (tmp_path / "history.jsonl").write_text(as_json_lines(history))
    if origin == "replay":
        warm_start = "model.streamens"
        assert (
            streamens("replay", "history.jsonl", "--model", "forest", "--save", warm_start).status
            == 0
        )
    else:
        tables = build_file_service_config(
            "history.jsonl", state={"path": "old"}, sink={"path": "old.jsonl"}
        )
        assert streamens("run", write_toml(tmp_path / "old.toml", tables)).status == 0
        warm_start = str(max(tmp_path.glob("old/all/all-*.streamens")))

    tables = build_file_service_config("live.jsonl", state={"warm_start": warm_start})
    config_path = write_toml(tmp_path / "config.toml", tables)
    live = [remove_label(rows[150]), *map(create_label_record, rows[100:150])]
    for record_count in 0, 20, 51:  # The first run commits only the initial snapshot.
        with (tmp_path / "live.jsonl").open("a") as file:
            file.write(
                as_json_lines(live[:record_count][len(read_json_lines(tmp_path / "live.jsonl")) :])
            )
        streamens("run", config_path)
    snapshot = max(tmp_path.glob("state/all/all-*.streamens"))
    (properties,) = streamens("inspect", snapshot, "--json").results
    assert (properties["learned"], properties["join"]["joined"]) == (151, 51)
