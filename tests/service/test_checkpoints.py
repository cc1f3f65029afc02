"""Checkpoints of a file service: restarts, SIGKILL, corruption, config changes and restores."""

import datetime
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import streamens as library
from streamens.service.checkpoint.retention import RetentionPolicy
from streamens.service.config import StateConfig
from tests.events import (
    as_csv,
    as_json_lines,
    build_file_service_config,
    delay_labels,
    generate_events,
)
from tests.processes import STREAMENS, find_free_port, read_json_lines, wait_until, write_toml

FREQUENT_COMMITS = {"commit_every": 0.05}


@pytest.fixture
def run_service(streamens, tmp_path):
    """A function that appends rows to the input and runs the service until the input ends."""

    def run(rows=(), **tables):
        source = tmp_path / "rows.csv"
        if rows:
            text = as_csv(rows, header=not source.exists())
            with source.open("a") as file:
                file.write(text)
        return streamens(
            "run", write_toml(tmp_path / "config.toml", build_file_service_config(**tables))
        )

    return run


def read_predictions(directory):
    return read_json_lines(directory / "predictions.jsonl")


def list_snapshots(directory):
    return sorted((directory / "state" / "all").glob("all-*.streamens"))


def replay_predictions(streamens, directory, *options):
    assert (
        streamens(
            "replay", "rows.csv", "--model", "forest", "--predictions", "replayed.jsonl", *options
        ).status
        == 0
    )
    return read_json_lines(directory / "replayed.jsonl")


def test_restarts_learn_each_row_once(run_service, streamens, tmp_path):
    rows = generate_events(10)
    for batch in (rows[:4], [], rows[4:9], rows[9:]):
        assert run_service(batch).status == 0
    assert read_predictions(tmp_path) == replay_predictions(streamens, tmp_path)
    assert library.load(list_snapshots(tmp_path)[-1]).n_learned == 10
    assert len(list_snapshots(tmp_path)) == 3


@pytest.mark.parametrize("has_late_labels", [False, True])
def test_output_after_random_sigkills_matches_uninterrupted_run(
    has_late_labels, streamens, tmp_path
):
    rows = generate_events(
        200_000 if has_late_labels else 400_000
    )  # too many to finish in six killed runs
    rows[777]["a"] = "invalid"
    name = "rows.jsonl" if has_late_labels else "rows.csv"
    (tmp_path / name).write_text(
        as_json_lines(delay_labels(rows, 5000)) if has_late_labels else as_csv(rows)
    )
    for run_name in ("killed", "uninterrupted"):
        tables = build_file_service_config(
            name,
            state=FREQUENT_COMMITS | {"path": f"{run_name}/state"},
            sink={"path": f"{run_name}/out.jsonl"},
        )
        write_toml(tmp_path / f"{run_name}.toml", tables)
    assert streamens("run", "uninterrupted.toml").status == 0

    rng, output = random.Random(0), tmp_path / "killed/out.jsonl"
    for _ in range(6):
        size = output.stat().st_size if output.exists() else 0
        process = subprocess.Popen([STREAMENS, "run", "killed.toml"], stderr=subprocess.DEVNULL)
        wait_until(
            lambda: (
                process.poll() is not None or (output.exists() and output.stat().st_size > size)
            ),
            step=0.002,
        )
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        assert process.wait() != 0
    assert streamens("run", "killed.toml").status == 0
    for file in ("out.jsonl", "out.rejected.jsonl"):
        assert (tmp_path / "killed" / file).read_bytes() == (
            tmp_path / "uninterrupted" / file
        ).read_bytes()
    assert len(list((tmp_path / "killed/state/all").iterdir())) < 40


def test_sigterm_commits_and_exits_0(start_service, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(100)))
    service = start_service(
        build_file_service_config(source={"follow": True}, state={"commit_every": "1h"})
    )
    service.wait_until_ready()
    time.sleep(1)
    assert read_predictions(tmp_path) == []
    assert service.stop() == 0
    assert len(read_predictions(tmp_path)) == 100
    assert all(
        {"time", "level", "message"} <= record.keys() for record in read_json_lines(service.log)
    )


def test_second_service_on_same_state_directory_fails(start_service, run_service, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(10)))
    start_service(build_file_service_config(source={"follow": True})).wait_until_ready()
    assert "another streamens is using" in run_service().error


def test_full_disk_fails_readiness_and_loses_no_records(start_service, streamens, tmp_path):
    rows = generate_events(3000)
    (tmp_path / "rows.csv").write_text(as_csv(rows[:100]))
    service = start_service(
        build_file_service_config(source={"follow": True}, state=FREQUENT_COMMITS)
    )
    wait_until(lambda: len(read_predictions(tmp_path)) == 100)
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (50_000, unlimited))
    with (tmp_path / "rows.csv").open("a") as file:
        file.write(as_csv(rows[100:], header=False))
    wait_until(lambda: service.get_metric("failures_total") >= 3)
    assert "cannot write" in service.probe_endpoint("/readyz").text
    assert len(list_snapshots(tmp_path)) <= 3
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    wait_until(lambda: len(read_predictions(tmp_path)) == 3000)
    service.wait_until_ready()
    assert read_predictions(tmp_path) == replay_predictions(streamens, tmp_path)


def test_damaged_snapshot_falls_back_to_predecessor(run_service, streamens, tmp_path):
    rows = generate_events(900)
    run_service(rows[:300])
    run_service(rows[300:600])
    latest = list_snapshots(tmp_path)[-1]
    latest.write_bytes(latest.read_bytes()[:-5])
    assert run_service(rows[600:]).status == 0
    actual, expected = read_predictions(tmp_path), replay_predictions(streamens, tmp_path)
    is_same_version = [
        first.pop("model_version") == second.pop("model_version")
        for first, second in zip(actual, expected, strict=True)
    ]
    assert (actual, is_same_version) == (expected, [True] * 600 + [False] * 300)
    event_kinds = [
        event["event"] for event in read_json_lines(tmp_path / "predictions.events.jsonl")
    ]
    assert event_kinds.count("snapshot_damaged") == 1


def test_missing_snapshots_require_explicit_restore(run_service, streamens, tmp_path):
    rows = generate_events(200)
    run_service(rows[:100])
    for path in list_snapshots(tmp_path):
        path.unlink()
    assert "streamens restore" in run_service(rows[100:]).error
    assert (
        streamens("restore", "config.toml", next((tmp_path / "state/all").glob("daily-*"))).status
        == 0
    )
    assert run_service().status == 0
    assert [record["id"] for record in read_predictions(tmp_path)] == list(range(200))


def test_output_file_from_other_state_is_not_modified(run_service, tmp_path):
    run_service(generate_events(10))
    written = read_predictions(tmp_path)
    shutil.rmtree(tmp_path / "state")
    assert "not from this state" in run_service().error
    assert read_predictions(tmp_path) == written
    (tmp_path / "predictions.jsonl").unlink()
    assert run_service().status == 0
    assert read_predictions(tmp_path) == written


def test_output_supports_size_based_and_external_rotation(run_service, tmp_path):
    rows, sink = generate_events(400), {"rotate_bytes": 20_000}
    run_service(rows[:50], sink=sink)
    (tmp_path / "predictions.jsonl").rename(tmp_path / "predictions-000000.jsonl")
    run_service(rows[50:350], sink=sink)
    run_service(rows[350:], sink=sink)
    output_paths = [*sorted(tmp_path.glob("predictions-*.jsonl")), tmp_path / "predictions.jsonl"]
    assert len(output_paths) == 3
    assert [record["id"] for path in output_paths for record in read_json_lines(path)] == list(
        range(400)
    )


def test_restore_replaces_model_and_keeps_position(run_service, streamens, tmp_path):
    rows = generate_events(1200)
    run_service(rows[:500])
    backup = shutil.copy(next((tmp_path / "state/all").glob("hourly-*")), tmp_path / "backup")
    learned_count = library.load(backup).n_learned
    run_service([row | {"label": "wrong"} for row in rows[500:1000]])
    assert streamens("restore", "config.toml", backup).status == 0
    run_service(rows[1000:])
    predictions = read_predictions(tmp_path)
    assert [record["id"] for record in predictions] == list(range(1200))
    assert (predictions[999]["prediction"], "wrong" in predictions[1000]["probabilities"]) == (
        "wrong",
        False,
    )
    base_version, _, learned = predictions[1000]["model_version"].partition(".")
    assert (base_version != predictions[999]["model_version"][:8], int(learned)) == (
        True,
        learned_count,
    )


def test_retention_limits_hourly_and_daily_backups(tmp_path):
    config = StateConfig(path=str(tmp_path), keep_hourly=3, keep_daily=2)
    store = config.open_store("all")
    retention = RetentionPolicy(store, config)
    for minutes in range(0, 5000, 25):
        now = datetime.datetime(2030, 1, 1) + datetime.timedelta(minutes=minutes)
        retention.write_due_backups(now, lambda: b"model")
    assert [name.partition(".")[0] for name in store.list_files()] == [
        "daily-2030-01-03",
        "daily-2030-01-04",
        *(f"hourly-2030-01-04T{hour:02}" for hour in (8, 9, 10)),
    ]


def test_warm_start_resumes_model_saved_by_replay(run_service, streamens, tmp_path):
    rows = generate_events(600)
    (tmp_path / "history.csv").write_text(as_csv(rows[:500]))
    assert streamens("replay", "history.csv", "--model", "forest", "--save", "warm").status == 0
    assert (
        "model.n_models: 10 -> 3"
        in run_service(rows[500:], state={"warm_start": "warm"}, model={"n_models": 3}).error
    )
    assert run_service(state={"warm_start": "warm"}).status == 0
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    expected = replay_predictions(streamens, tmp_path)[500:]
    assert [record["probabilities"] for record in read_predictions(tmp_path)] == [
        record["probabilities"] for record in expected
    ]


@pytest.mark.parametrize(
    ("tables", "difference"),
    [
        ({"model": {"n_models": 3}}, "model.n_models: 10 -> 3"),
        ({"model": {"kind": "online-bagging"}}, "model.kind: 'forest' -> 'online-bagging'"),
        ({"model": {"member": "bayes"}}, "model.member"),
        ({"data": {"label": "colour"}}, "data.label: None -> 'colour'"),
    ],
)
def test_incompatible_config_change_fails_with_difference_and_remedy(
    run_service, tables, difference
):
    run_service(generate_events(50))
    error = run_service(**tables).error
    assert difference in error
    assert "streamens restore" in error
    assert run_service().status == 0


def test_compatible_config_change_is_applied(run_service, tmp_path):
    rows = generate_events(100)
    run_service(rows[:50])
    tables = {
        "model": {"combine": "majority", "n_models": 10},
        "labels": {"max_waiting": 5},
        "data": {"ignore": "b"},
    }
    assert run_service(rows[50:], **tables).status == 0
    model = library.load(list_snapshots(tmp_path)[-1])
    assert (model.combine, model.n_learned) == ("majority", 100)


def test_config_can_change_before_first_record(run_service, tmp_path):
    rows = [{"a": row["a"], "y": row["label"]} for row in generate_events(20)]
    assert "Its columns are 'a', 'y'" in run_service(rows).error
    assert run_service(data={"label": "y"}).status == 0
    assert len(read_predictions(tmp_path)) == 20


def test_warm_start_can_be_added_before_first_record(run_service, streamens, tmp_path):
    (tmp_path / "history.csv").write_text(as_csv(generate_events(500)))
    assert streamens("replay", "history.csv", "--model", "forest", "--save", "warm").status == 0
    assert "no label column" in run_service([{"a": 2, "b": 0}]).error
    assert run_service(state={"warm_start": "warm"}).status == 0
    assert read_predictions(tmp_path)[0]["prediction"] == "up"


def test_predict_uses_added_warm_start_before_next_commit(
    run_service, streamens, start_service, tmp_path
):
    (tmp_path / "history.csv").write_text(as_csv(generate_events(500)))
    assert streamens("replay", "history.csv", "--model", "forest", "--save", "warm").status == 0
    (tmp_path / "rows.jsonl").touch()
    source = {"path": "rows.jsonl", "follow": True}
    for state, expected in (({}, None), ({"warm_start": "warm"}, "up")):
        service = start_service(
            build_file_service_config(source=source, state=state)
        ).wait_until_ready()
        response = service.request("/predict", "POST", json={"a": 2, "b": 0}).json()
        assert (response["prediction"], service.stop()) == (expected, 0)
    assert len(list_snapshots(tmp_path)) == 1


@pytest.mark.parametrize(
    "invalidate_file", [Path.unlink, lambda path: path.write_text("something else")]
)
def test_warm_start_file_is_not_read_once_state_exists(
    invalidate_file, streamens, tmp_path, monkeypatch
):
    compiled, rows = [], generate_events(600)
    monkeypatch.setattr("streamens.service.application.compile_kernels", compiled.append)
    (tmp_path / "history.csv").write_text(as_csv(rows[:500]))
    assert streamens("replay", "history.csv", "--model", "forest", "--save", "warm").status == 0
    tables = build_file_service_config(state={"warm_start": "warm"}) | {"model": {}}
    config = write_toml(tmp_path / "config.toml", tables)
    (tmp_path / "rows.csv").write_text(as_csv(rows[500:550]))
    assert streamens("run", config).status == 0
    invalidate_file(tmp_path / "warm")
    (tmp_path / "rows.csv").write_text(as_csv(rows[500:]))
    assert streamens("run", config).status == 0
    assert library.load(list_snapshots(tmp_path)[-1]).n_learned == 600
    assert [model.name for model in compiled] == ["forest", "forest"]


def test_river_member_resumes_and_its_exception_keeps_last_commit(run_service, tmp_path):
    rows = [{"a": row["a"], "label": row["label"]} for row in generate_events(60)]
    model = {"n_models": 2, "member": "river.naive_bayes.GaussianNB"}
    for batch in (rows[:30], rows[30:]):
        assert run_service(batch, model=model).status == 0
    assert "allow_pickle" in run_service().error
    (tmp_path / "more.csv").write_text(as_csv(generate_events(50)))
    with pytest.raises(TypeError):
        run_service(model=model, source={"path": "more.csv"})
    assert len(read_predictions(tmp_path)) == 60


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"state": {"pth": "x"}}, "unknown key 'state.pth'; did you mean 'path'"),
        ({"source": {"folow": True}}, "unknown key 'source.folow'; did you mean 'follow'"),
        ({"modle": {"kind": "forest"}}, "did you mean 'model'"),
        ({"source": {"kind": "ftp"}}, "'source.kind' cannot be 'ftp'"),
        ({"source": {"path": "nothing.csv"}}, "nothing.csv: no such file"),
        ({"model": {"kind": "jungle"}}, "no model 'jungle'"),
        ({"model": {"n_model": 3}}, "no parameter 'n_model'"),
        ({"labels": {"wait": "soon"}}, "'labels.wait' is wrong"),
        ({"labels": {"wait": "1h"}}, "needs [data] time"),
        ({"labels": {"default": 0}}, "`default` needs `wait`"),
        ({"data": {"ignore": ["color"]}}, "has no column 'color'"),
        ({"sink": {"path": "rows.csv"}}, "the source would read the output"),
        ({"state": {"shard_by": "partition"}}, "needs a source with partitions"),
        ({"state": {"warm_start": "rows.csv"}}, "is not a streamens file"),
        ({"state": {"warm_start": "gone"}}, "gone: No such file"),
        ({"state": {"options": {"secret": "hunter2"}}}, "must come from the environment"),
    ],
)
def test_invalid_config_reports_one_line_error(run_service, tables, message):
    error = run_service(generate_events(5), **tables).error
    assert message in error
    assert "hunter2" not in error


def test_rejection_rate_over_limit_exits_1_after_commit(run_service, tmp_path):
    rows = generate_events(100)
    rows[10]["a"] = rows[20]["a"] = "invalid"
    assert "2 of 100 records were rejected" in run_service(rows).error
    assert len(read_predictions(tmp_path)) == 98
    rejected = read_json_lines(tmp_path / "predictions.rejected.jsonl")
    assert [(record["position"], record["reason"]) for record in rejected] == [
        (f"{tmp_path}/rows.csv:12", "not_a_number"),
        (f"{tmp_path}/rows.csv:22", "not_a_number"),
    ]
    assert rejected[0]["record"].startswith("10,invalid,")


def test_state_on_s3_resumes_and_restores(run_service, streamens, tmp_path, monkeypatch):
    import httpx

    url = f"http://127.0.0.1:{find_free_port()}"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", url.rpartition(":")[2]]
    server = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def create_bucket():
        try:
            return httpx.put(f"{url}/models", trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        wait_until(create_bucket)
        monkeypatch.setenv("S3_SECRET", "not-a-real-secret")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        options = {"endpoint_url": url, "key": "test", "secret": "${S3_SECRET}"}
        state = {"path": "s3://models/fraud", "options": options}
        records = delay_labels(generate_events(600), 100)
        for start in range(0, 1200, 200):
            with (tmp_path / "rows.jsonl").open("a") as file:
                file.write(as_json_lines(records[start : start + 200]))
            assert run_service(state=state, source={"path": "rows.jsonl"}).status == 0
        store = StateConfig.model_validate(state).open_store("all")
        assert len(store.list_snapshots()) == 3
        assert (
            store.read_state(store.list_snapshots()[-1])["pipeline"]["join"]["counts"]["joined"]
            == 600
        )
        assert (
            streamens(
                "restore", "config.toml", store.format_location(store.list_snapshots()[0])
            ).status
            == 0
        )
        assert [record["id"] for record in read_predictions(tmp_path)] == list(range(600))
    finally:
        server.kill()
        server.wait()
