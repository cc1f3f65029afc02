"""Ownership of output files and state paths, and the durability of the file sink."""

import os
import shutil
import stat

import pytest

from streamens.connector_api import ONLY_SHARD, Commit, ConfigError, Context, DataConfig, Outputs
from streamens_connectors.files.sink import FileSink, FileSinkSettings
from streamens_connectors.files.source import FileSource, FileSourceSettings
from tests.events import as_csv, build_file_service_config, generate_events
from tests.processes import read_json_lines, wait_until, write_toml


@pytest.fixture
def open_sink(tmp_path):
    """A function that returns a recovered sink, whose state and outputs are in `tmp_path`."""
    sinks = []
    (tmp_path / "rows.csv").write_text("a,label\n")

    def create_sink(state_name, output_name="out.jsonl", **settings):
        context = Context(DataConfig(), state_directory=tmp_path / state_name)
        source = FileSource(FileSourceSettings(path=str(tmp_path / "rows.csv")), context)
        sink_settings = FileSinkSettings(path=str(tmp_path / output_name), **settings)
        sinks.append(FileSink(sink_settings, context, source))
        sinks[-1].recover_last_commit(ONLY_SHARD)
        return sinks[-1]

    yield create_sink
    for sink in sinks:
        sink.close()


@pytest.fixture(autouse=True)
def shorten_lock_timeout(monkeypatch):
    monkeypatch.setattr("streamens_connectors.files.ownership.LOCK_TIMEOUT_SECONDS", 0.05)


def commit_line(sink, line=b"{}"):
    sink.commit({ONLY_SHARD: (Commit(["snapshot"], 1), Outputs([line], [0], [], []))})


def test_output_of_running_service_is_refused_under_any_name(open_sink, tmp_path):
    first = open_sink("first")
    (tmp_path / "link.jsonl").symlink_to("out.jsonl")
    for output_name, settings in (
        ("out.jsonl", {}),
        ("link.jsonl", {}),
        ("other.jsonl", {"events": str(tmp_path / "out.events.jsonl")}),
    ):
        with pytest.raises(ConfigError, match=r"another streamens is using .*\.jsonl"):
            open_sink("second", output_name, **settings)
    commit_line(first)
    commit_line(open_sink("second", "other.jsonl"))
    assert (tmp_path / "out.jsonl").read_bytes() == b"{}\n"


def test_empty_output_of_stopped_service_is_refused_while_its_state_exists(open_sink, tmp_path):
    open_sink("first").close()
    with pytest.raises(ConfigError, match=r"output of the service .*first/manifest\.json"):
        open_sink("second")
    shutil.rmtree(tmp_path / "first")
    open_sink("second")


def test_previous_owner_does_not_truncate_lines_of_next_owner(open_sink, tmp_path):
    open_sink("first").close()
    (tmp_path / "out.jsonl").unlink()
    second = open_sink("second")
    commit_line(second)
    second.close()
    with pytest.raises(ConfigError, match="not from this state"):
        open_sink("first")
    assert (tmp_path / "out.jsonl").read_bytes() == b"{}\n"


def test_moved_state_keeps_its_output(open_sink, tmp_path):
    sink = open_sink("first")
    commit_line(sink)
    sink.close()
    (tmp_path / "first").rename(tmp_path / "moved")
    commit_line(open_sink("moved"))
    assert (tmp_path / "out.jsonl").read_bytes() == b"{}\n{}\n"


def test_missing_output_is_reported_once_and_own_rotation_is_not(open_sink, tmp_path, caplog):
    sink = open_sink("state", rotate_bytes=5)
    for _ in range(3):
        commit_line(sink)
    sink.close()
    assert caplog.records == []
    (tmp_path / "out.jsonl").unlink()
    for _ in range(2):
        open_sink("state").close()
    (record,) = caplog.records
    assert (record.path, record.committed_bytes) == (str(tmp_path / "out.jsonl"), 3)


def test_directory_entries_are_synced_before_manifest_names_them(open_sink, tmp_path, monkeypatch):
    durable_entries, fsync = set(), os.fsync
    output_directory = tmp_path / "new" / "outputs"

    def record_fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            inode = os.fstat(descriptor).st_ino
            durable_entries.update((inode, name) for name in os.listdir(descriptor))  # noqa: PTH208
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    sink = open_sink("state", "new/outputs/out.jsonl", rotate_bytes=5)
    for _ in range(3):
        sink.commit({ONLY_SHARD: (Commit(["snapshot"], 1), Outputs([b"{}"], [0], [b"1"], [b"2"]))})
        for path in (output_directory.parent, output_directory, *output_directory.glob("out*")):
            assert (path.parent.stat().st_ino, path.name) in durable_entries


def test_state_url_has_one_owner_until_restore_transfers_it(streamens, start_service, tmp_path):
    # With a URL, each sink keeps its manifest beside its output, and no lock is shared.
    state = {"path": f"local://{tmp_path}/shared/state", "commit_every": 0.05}
    (tmp_path / "rows.csv").write_text("a,label\n")
    source = {"follow": True}
    first = start_service(build_file_service_config(source=source, state=state)).wait_until_ready()
    snapshot_paths = list((tmp_path / "shared/state/all").iterdir())
    tables = build_file_service_config(state=state, sink={"path": "second.jsonl"})
    config = write_toml(tmp_path / "second.toml", tables)
    assert "belongs to another service" in streamens("run", config).error
    assert list((tmp_path / "shared/state/all").iterdir()) == snapshot_paths

    (snapshot_path,) = (tmp_path / "shared/state/all").glob("all-*.streamens")
    assert streamens("restore", config, snapshot_path).status == 0
    first.running.discard(first)
    with (tmp_path / "rows.csv").open("a") as file:
        file.write("1,up\n2,down\n")
    wait_until(lambda: first.process.poll() is not None)
    assert "belongs to another service" in first.log.read_text()
    assert read_json_lines(tmp_path / "predictions.jsonl") == []
    assert streamens("run", config).status == 0
    assert len(read_json_lines(tmp_path / "second.jsonl")) == 2


def test_state_without_owner_record_is_claimed_only_by_its_service(streamens, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(10)))
    state, owner_path = {"path": f"local://{tmp_path}/state"}, tmp_path / "state/owner.json"
    first, second = (
        write_toml(
            tmp_path / f"{name}.toml",
            build_file_service_config(state=state, sink={"path": f"{name}.jsonl"}),
        )
        for name in ("first", "second")
    )
    assert streamens("run", first).status == 0
    owner = owner_path.read_text()
    owner_path.unlink()
    assert "no commit names one" in streamens("run", second).error
    assert streamens("run", first).status == 0
    assert owner_path.read_text() == owner
