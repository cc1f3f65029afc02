"""Reports of configured columns and classes that match nothing, and lists in `--set`."""

import pytest

from streamens.cli.overrides import build_candidates, load_scenario
from streamens.pipeline.summary import build_summary
from tests.events import (
    as_csv,
    as_json_lines,
    build_file_service_config,
    create_pipeline,
    feed_records,
    generate_events,
)
from tests.processes import write_toml

FOREST_OPTION = ("--model", "forest")


@pytest.fixture(autouse=True)
def write_input_files(tmp_path):
    rows = generate_events(60)
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    (tmp_path / "rows.jsonl").write_text(as_json_lines(rows))


@pytest.mark.parametrize("command", ["replay", "estimate"])
@pytest.mark.parametrize("file_name", ["rows.csv", "rows.jsonl"])
@pytest.mark.parametrize(
    "override", ["ignore=a,color", "categorical=color", "features=a,color", "features=color"]
)
def test_unmatched_column_fails_with_nearest_match(streamens, command, file_name, override):
    error = streamens(command, file_name, *FOREST_OPTION, "--set", f"data.{override}").error
    assert "'color'" in error
    assert "the nearest match is 'colour'" in error


@pytest.mark.parametrize("options", [[], ["--seeds", "1-2"]])
def test_unmatched_decision_class_fails_with_nearest_match(streamens, options):
    overrides = ["--set", "decision.class=upp", "--set", "decision.threshold=0.2"]
    error = streamens("replay", "rows.csv", *FOREST_OPTION, *overrides, *options).error
    assert "[decision] class is 'upp'" in error
    assert "the nearest match is 'up'" in error


def test_service_logs_each_unmatched_setting_once(streamens, tmp_path, caplog):
    tables = build_file_service_config(
        "rows.jsonl", data={"ignore": ["color"]}, decision={"class": "upp", "threshold": 0.2}
    )
    assert streamens("run", write_toml(tmp_path / "config.toml", tables)).status == 0
    assert [message for message in caplog.messages if "nearest match" in message] == [
        "[data] ignore names 'color', which no record has; the nearest match is 'colour'",
        "[decision] class is 'upp', which the model has not learned; the nearest match is 'up'",
    ]


def test_setting_is_matched_by_later_or_nested_field():
    pipeline = create_pipeline(
        data={"ignore": ["user", "id"], "categorical": ["zip"]},
        decision={"class": "rare", "threshold": 0.2},
    )
    assert build_summary(pipeline).unmatched_settings == []
    feed_records(pipeline, generate_events(5))
    assert len(build_summary(pipeline).unmatched_settings) == 3
    feed_records(pipeline, [{"id": 9, "a": 1, "user": {"age": 3}, "zip": 7, "label": "rare"}])
    assert build_summary(pipeline).unmatched_settings == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b", ["a", "b"]),
        ("a, unit price", ["a", "unit price"]),
        ("7", ["7"]),
        ("1,2", ["1", "2"]),
        ('["a", "b,c"]', ["a", "b,c"]),
        ('"a,b"', ["a,b"]),
        ("", []),
    ],
)
def test_set_option_parses_lists(tmp_path, text, expected):
    keys = ("data.ignore", "data.features", "data.categorical", "forest.categorical")
    overrides = [*(f"{key}={text}" for key in keys), "data.decimal=,"]
    scenario = load_scenario(str(tmp_path / "rows.csv"), overrides, None)
    (candidate,) = build_candidates(scenario, ["forest"], overrides)
    data = scenario.data
    lists = [data.ignore, data.features, data.categorical, candidate.table["categorical"]]
    assert (lists, data.decimal) == ([expected] * 4, ",")
