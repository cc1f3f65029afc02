"""`replay` and the other commands, scenarios, comparisons and recordings."""

import json
import time

import numpy as np
import pyarrow.parquet
import pytest

import streamens as library
from streamens.pipeline.summary import build_summary
from streamens.replay.comparison import evaluate_alarms, sweep
from streamens.replay.publishing import Publisher
from streamens.replay.runs import Candidate
from streamens.replay.scenario import Scenario, find_bundled_scenarios, open_input, read_to_end
from streamens.report.results import DetectionMetrics
from tests.events import (
    as_csv,
    as_json_lines,
    build_file_service_config,
    delay_labels,
    generate_events,
)
from tests.processes import read_json_lines, run_command, write_toml

FOREST_OPTION = ("--model", "forest")


@pytest.fixture(autouse=True)
def rows(tmp_path):
    rows = generate_events(2000)
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    return rows


@pytest.mark.parametrize("delay", [0, 1, 100, 5000])
def test_replay_accuracy_matches_predict_then_learn_loop(streamens, rows, delay, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv([row | {"id": row["id"] % 7} for row in rows]))
    model, is_correct = library.make("forest", seed=3, n_models=4), []
    features = [{key: row[key] for key in ("a", "b", "colour")} for row in rows]
    for index, row in enumerate(rows):
        if (prediction := model.predict_one(features[index])) is not None:
            is_correct.append(prediction == row["label"])
        if index >= delay:
            model.learn_one(features[index - delay], rows[index - delay]["label"])
    options = ["--delay", delay, "--seed", 3, "--set", "n_models=4", "--json"]
    (result,) = streamens("replay", "rows.csv", *FOREST_OPTION, *options).results
    assert (result["rows"], result["members"]) == (2000, 4)
    assert (result["scored"], result["unanswered"]) == (len(is_correct), min(delay + 1, 2000))
    assert result["accuracy"] == (np.mean(is_correct) if is_correct else None)
    assert {
        "model",
        "rejected",
        "no_change_accuracy",
        "drifts",
        "pruned",
        "model_bytes",
        "rows_per_second",
    } <= result.keys()


def test_replay_summary_and_events_match_restarted_service(streamens, rows, tmp_path):
    from streamens.connector_api.contracts import Commit
    from streamens.service.checkpoint.recovery import recover_state
    from streamens.service.config import load_config

    rows[1000:] = [row | {"a": row["b"] + 3, "b": row["a"] + 3} for row in rows[1000:]]
    records = [record | {"t": index} for index, record in enumerate(delay_labels(rows, 20))]
    config = write_toml(
        tmp_path / "config.toml", build_file_service_config("rows.jsonl", data={"time": "t"})
    )
    for record_count in (777, 2222, 4000):
        (tmp_path / "rows.jsonl").write_text(as_json_lines(records[:record_count]))
        assert streamens("run", config).status == 0
    manifest = json.loads((tmp_path / "state/manifest.json").read_text())
    loaded, commit = load_config(config), Commit(*manifest["shards"]["all"])
    recovered = recover_state(loaded.state.open_store("all"), loaded, commit)
    service_summary = json.loads(json.dumps(build_summary(recovered.pipeline).to_json_object()))
    (result,) = streamens(
        "replay", "rows.jsonl", "--config", config, "--json", "--events", "events.jsonl"
    ).results
    del service_summary["curve"]
    assert {key: result[key] for key in service_summary} == service_summary
    drift_counts = service_summary["drift_counts"]
    assert drift_counts["accuracy_drift"] == drift_counts["feature_drift"] == 1
    assert read_json_lines(tmp_path / "events.jsonl") == read_json_lines(
        tmp_path / "predictions.events.jsonl"
    )


@pytest.mark.parametrize("name", find_bundled_scenarios())
def test_bundled_scenario_meets_expectations(streamens, name):
    (result,) = streamens("replay", name, "--json").results
    assert (result["failed"], result["rejected"]) == ([], 0)


SCENARIO = """
models = ["forest", { kind = "forest", name = "tiny", n_models = 1, member = { max_depth = 1 } }]
delay = 10
[input]
path = "../rows.csv"
[[expect]]
figure = "recent.accuracy"
min = 0.9
[[expect]]
figure = "classes.up.recall"
model = "forest"
min = 0.8
"""


def test_failed_expectation_exits_1_after_writing_results(streamens, tmp_path):
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "scenarios/check.toml").write_text(SCENARIO)
    command_result = streamens("replay", "scenarios/check.toml", "--report", "page.html")
    assert command_result.error.startswith(
        "error: expectations failed: tiny: recent.accuracy is 0."
    )
    assert "forest is the most accurate, and clearly ahead" in command_result.out
    assert "Expectation failed" in (tmp_path / "page.html").read_text()
    assert streamens("replay", "scenarios/check.toml", *FOREST_OPTION).status == 0


def test_builtin_and_river_models_are_compared_in_one_pass(streamens, rows):
    from river import tree

    path = "river.tree.HoeffdingTreeClassifier"
    overrides = [
        "--set",
        f"{path}.grace_period=50",
        "--set",
        "n_models=5",
        "--set",
        "forest.member.grace=3",
    ]
    forest_result, river_result = streamens(
        "replay", "rows.csv", *FOREST_OPTION, "--model", path, *overrides, "--json"
    ).results
    model, correct_count = (
        tree.HoeffdingTreeClassifier(grace_period=50, nominal_attributes=["colour"]),
        0,
    )
    for row in rows:
        x = {key: row[key] for key in ("a", "b", "colour")}
        correct_count += model.predict_one(x) == row["label"]
        model.learn_one(x, row["label"])
    assert (forest_result["members"], river_result["accuracy"]) == (
        5,
        pytest.approx(correct_count / 1999, abs=0.001),
    )
    worse, better = sorted([forest_result, river_result], key=lambda result: result["accuracy"])
    low, high = worse["versus_best"]["interval"]
    assert (
        low
        < worse["versus_best"]["difference"]
        == pytest.approx(worse["accuracy"] - better["accuracy"])
    )
    assert worse["versus_best"]["difference"] < high


def test_seed_statistics_are_equal_for_serial_process_and_dask_sweeps(streamens):
    from distributed import LocalCluster

    command = ["replay", "rows.csv", *FOREST_OPTION, "--json"]
    accuracies = [streamens(*command, "--seed", seed).results[0]["accuracy"] for seed in (1, 2, 3)]
    with LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        for options in ([], ["--jobs", 2], ["--dask", cluster.scheduler_address]):
            (result,) = streamens(*command, "--seeds", "1-3", *options).results
            assert result["accuracies"] == accuracies
            assert (result["accuracy"], result["accuracy_std"]) == pytest.approx(
                (np.mean(accuracies), np.std(accuracies, ddof=1))
            )


QUALITY_KEYS = """
    scored correct no_change_correct majority_correct accuracy accuracy_interval no_change_accuracy
    majority_accuracy kappa log_loss pr_auc roc_auc calibration_error classes confusion
"""
SUMMARY_KEYS = f"""
    model model_version rows learned rejected rejected_by_reason unanswered {QUALITY_KEYS} recent
    drifts drift_counts events drifting_features curve members pruned model_bytes ensemble
    waiting_rows waiting_labels join unmatched_settings seed rows_per_second
"""


def test_sweep_returns_dicts_with_public_keys_by_candidate_and_seed(tmp_path):
    scenario = Scenario.model_validate({"input": {"path": str(tmp_path / "rows.csv")}})
    candidates = [Candidate(name, {"kind": "forest"}) for name in ("first", "second")]
    summaries = sweep(scenario, candidates, [1, 2], jobs=1)
    assert [[(run["model"], run["seed"]) for run in runs] for runs in summaries] == [
        [("first", 1), ("first", 2)],
        [("second", 1), ("second", 2)],
    ]
    summary = summaries[0][0]
    ensemble = summary["ensemble"]
    for json_object, expected_keys in (
        (summary, SUMMARY_KEYS),
        (summary["recent"], QUALITY_KEYS),
        (summary["classes"][0], "class scored predicted correct precision recall"),
        (summary["curve"], "row scored accuracy no_change_accuracy majority_accuracy period"),
        (
            summary["drifting_features"][0],
            "feature score size missing_rate last_drift_row last_drift_size last_drift_direction",
        ),
        (
            ensemble,
            "added recalled pruned_by_reason ages vote_weights diversity feature_importance "
            "lifetimes",
        ),
        (ensemble["lifetimes"][0], "born ended reason"),
    ):
        assert list(json_object) == expected_keys.split()
    assert [type(value) for value in ensemble["feature_importance"][0]] == [str, float]


def test_first_alarm_within_max_delay_detects_drift_and_others_are_false():
    detection = evaluate_alarms([50, 130, 150, 900], drift_rows=[100, 400], max_delay_rows=200)
    assert detection == DetectionMetrics(missed_drifts=1, false_alarms=3, detection_delay=30)


def test_replayed_recording_matches_service_predictions_and_rejections(streamens, rows, tmp_path):
    text = as_csv(
        [row | {"kids": ["1", "2", "3+"][row["id"] % 3], "direction": row["label"]} for row in rows]
    )
    text = text.replace(",", ";").replace(".", ",").replace("\n100;", "\nbroken\n100;")
    (tmp_path / "rows.csv").write_text(text)
    config = write_toml(
        tmp_path / "config.toml",
        build_file_service_config(data={"label": "direction", "ignore": ["label"]}),
    )
    assert streamens("run", config).status == 0
    assert streamens("record", config, "recording.jsonl").out.startswith("Recorded 2,001 messages")
    assert "never overwritten" in streamens("record", config, "recording.jsonl").error
    (tmp_path / "rows.csv").unlink()
    assert (
        streamens(
            "replay",
            "recording.jsonl",
            "--predictions",
            "replayed.jsonl",
            "--rejected",
            "rejected.jsonl",
        ).status
        == 0
    )
    assert read_json_lines(tmp_path / "replayed.jsonl") == read_json_lines(
        tmp_path / "predictions.jsonl"
    )
    (original,), (replayed,) = (
        read_json_lines(tmp_path / name)
        for name in ("predictions.rejected.jsonl", "rejected.jsonl")
    )
    assert (replayed["position"], replayed["reason"]) == (original["position"], original["reason"])


@pytest.mark.parametrize(
    ("options", "seconds"),
    [(["--speed", 100, "--set", "data.time=t"], 19.99), (["--rate", 500], 3.998)],
)
def test_speed_and_rate_set_duration_without_changing_accuracy(
    streamens, rows, tmp_path, monkeypatch, options, seconds
):
    (tmp_path / "rows.csv").write_text(as_csv([row | {"t": row["id"]} for row in rows]))
    command = ["replay", "rows.csv", *FOREST_OPTION, "--json", "--set", "data.time=t"]
    (expected,), fake_time = streamens(*command).results, [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: fake_time[0])
    monkeypatch.setattr(
        time, "sleep", lambda duration: fake_time.__setitem__(0, fake_time[0] + duration)
    )
    assert streamens(*command, *options).results[0]["accuracy"] == expected["accuracy"]
    assert fake_time[0] == pytest.approx(seconds, abs=0.03)


def test_saved_model_can_be_inspected_and_loaded(streamens):
    assert streamens("replay", "rows.csv", *FOREST_OPTION, "--save", "model").status == 0
    (properties,) = streamens("inspect", "model", "--json").results
    assert (properties["model"], properties["learned"], properties["features"]) == (
        "forest",
        2000,
        ["a", "b", "colour"],
    )
    assert "a, b, colour" in streamens("inspect", "model").out
    assert library.load("model").predict_one({"a": 2, "b": 0}) == "up"


def test_models_command_lists_and_describes_every_model(streamens):
    listing = streamens("models").out
    for name in library.MODELS:
        assert name in listing
        assert "seed" in streamens("models", name).out


def test_demo_writes_report_and_prints_its_path(streamens, tmp_path):
    assert streamens("demo").out.endswith(f"{tmp_path}/streamens-demo.html\n")
    assert "salary is missing more often" in (tmp_path / "streamens-demo.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("replay nothing.csv", "no such file, nor one of the scenarios"),
        ("replay rows.csv --model forrest", "did you mean 'forest'"),
        ("replay rows.csv --model river.nothing.Here", "there is no model"),
        ("replay rows.csv --set depth=3", "has no parameter 'depth'"),
        ("replay rows.csv --set n_models", "KEY=VALUE"),
        ("replay rows.csv --model forest --set n_models=many", "n_models = 'many' is not allowed"),
        ("replay rows.csv --set data.lable=x", "did you mean 'label'"),
        ("replay rows.csv --label direction", "no label column 'direction'"),
        ("replay rows.csv --seeds 3-1", "--seeds needs"),
        ("replay rows.csv --predictions rows.csv", "would destroy an input"),
        ("replay rows.csv --save nowhere/model", "no such directory"),
        ("replay rows.csv --seeds 1-2 --save model", "one model and one seed"),
        ("replay rows.csv --speed 2", "needs a recording or a time column"),
        ("replay rows.csv --config rows.csv", "not valid TOML"),
        ("run nothing.toml", "cannot read nothing.toml"),
        ("inspect rows.csv", "not a streamens file"),
        ("inspect nothing", "cannot read nothing"),
        ("publish rows.csv --topic events", "--bootstrap"),
    ],
)
def test_invalid_arguments_print_one_line_error(streamens, arguments, message):
    assert message in streamens(*arguments.split()).error


def test_installed_command_escapes_control_characters_in_errors(tmp_path):
    process = run_command("replay", "\x1b[31mnothing\n.csv", cwd=tmp_path)
    assert (process.returncode, process.stderr.count("\n"), "\x1b" in process.stderr) == (
        1,
        1,
        False,
    )


def test_publisher_preserves_parquet_numbers(tmp_path):
    rows = [{"id": n, "count": 2**60 + n, "fraction": n / 4, "label": "up"} for n in range(3)]
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    scenario = Scenario.model_validate({"input": {"path": str(path)}})
    messages = Publisher(scenario.data, False, 0).iter_messages(read_to_end(open_input(scenario)))
    assert [json.loads(payload) for _, payload, _ in messages] == rows


def test_recording_preserves_leading_zeros_of_categorical_features(streamens, tmp_path):
    rows = [{"a": 1, "code": ["007", "7"][n % 2], "label": "xy"[n % 2]} for n in range(600)]
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    config = write_toml(
        tmp_path / "config.toml", build_file_service_config(model={"categorical": ["code"]})
    )
    assert streamens("record", config, "recording.jsonl").status == 0
    assert streamens("replay", "recording.jsonl", "--json").results[0]["accuracy"] > 0.9
