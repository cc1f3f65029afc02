"""Checkpoints with blobs: retention, damage, takeover, and commands that read a snapshot."""

import contextlib
import random
import shutil

import fsspec
import pytest

import streamens as library
from streamens.connector_api.contracts import Commit
from streamens.errors import SnapshotError, UnavailableError
from streamens.service.application import read_snapshot
from streamens.service.checkpoint.contents import load_prediction_pipeline
from streamens.service.checkpoint.recovery import recover_state
from streamens.service.config import ServiceConfig
from streamens.service.shard import Shard
from streamens.storage import blob_chain, large_values
from streamens.storage.snapshot_store import SnapshotStore
from tests.events import as_csv, build_file_service_config, feed_records, generate_events
from tests.processes import write_toml
from tests.streams import serialize_model

MAX_CHAIN_LENGTH = 4


@pytest.fixture(autouse=True)
def lower_blob_limits(monkeypatch):
    """Make a small forest use blobs, and merge them within a few commits."""
    monkeypatch.setattr(large_values, "MIN_TOTAL_BYTES", 1)
    monkeypatch.setattr(blob_chain, "MAX_CHAIN_LENGTH", MAX_CHAIN_LENGTH)


@pytest.fixture(params=["local", "remote"])
def state_path(request, tmp_path):
    yield str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


class ShardDriver:
    """Runs the steps of `Worker.commit` on one shard, with `last_commit` in place of a sink."""

    def __init__(self, path, keep_snapshots=3):
        state = {"path": path, "keep_snapshots": keep_snapshots, "keep_hourly": 0, "keep_daily": 0}
        self.config = ServiceConfig.model_validate(build_file_service_config(state=state))
        self.store = self.config.state.open_store("all")
        self.last_commit = Commit([], None)
        self.models = {}  # serialized, by snapshot name
        self.recover_shard()

    def recover_shard(self):
        recovered = recover_state(self.store, self.config, self.last_commit)
        self.shard = Shard(self.store, self.config, recovered)

    def write_snapshot(self):
        seed = len(self.models)
        feed_records(self.shard.pipeline, generate_events(10, seed, start=10 * seed))
        commit = self.shard.write_snapshot(None)
        self.models[commit.snapshots[0]] = self.serialize_model()
        return commit

    def commit_rows(self, commit_count=1):
        for _ in range(commit_count):
            self.last_commit = self.write_snapshot()
            self.shard.writer.mark_commit_started()
            self.shard.apply_retention()

    def serialize_model(self):
        return serialize_model(self.shard.pipeline.model)

    def list_blobs(self):
        return [name for name in self.store.list_files() if name.endswith(".blob")]

    def get_blob_names(self, snapshot_index):
        return self.store.read_state(self.last_commit.snapshots[snapshot_index])["blobs"]


@pytest.mark.parametrize("keep_snapshots", [2, 3])
def test_recovery_survives_random_crashes_and_any_one_damaged_file(state_path, keep_snapshots):
    rng, driver = random.Random(keep_snapshots), ShardDriver(state_path, keep_snapshots)
    store, fallback_count = driver.store, 0
    driver.commit_rows(2)
    for _ in range(20):
        driver.commit_rows(rng.randint(1, 5))
        assert not set(driver.get_blob_names(0)) & set(driver.get_blob_names(1))
        assert len(driver.list_blobs()) <= (keep_snapshots + 1) * MAX_CHAIN_LENGTH
        latest, previous = driver.last_commit.snapshots[:2]
        required_files, expected = {latest, *driver.get_blob_names(0)}, latest
        if rng.random() < 0.3:
            driver.write_snapshot()  # A crash follows, before the sink commits it.
        if rng.random() < 0.7:
            name = rng.choice(store.list_files())
            if rng.random() < 0.5:
                store.delete_files([name])
            else:
                store.write_file(name, store.read_bytes(name)[:-1])
            if name in required_files:
                expected, fallback_count = previous, fallback_count + 1
        driver.recover_shard()
        assert driver.serialize_model() == driver.models[expected]
        driver.commit_rows()
    assert fallback_count


def test_retention_keeps_exactly_the_blobs_of_retained_snapshots(state_path):
    driver = ShardDriver(state_path)
    driver.commit_rows(3)
    for _ in range(12):
        driver.commit_rows()
        expected = {name for index in range(3) for name in driver.get_blob_names(index)}
        assert set(driver.list_blobs()) == expected


def test_restart_extends_both_chains(state_path):
    driver = ShardDriver(state_path)
    driver.commit_rows(2)
    bases = driver.list_blobs()
    driver.recover_shard()
    for base in bases:
        driver.last_commit = driver.shard.write_snapshot(None)
        assert driver.get_blob_names(0)[0] == base


def test_failed_write_leaves_no_blob(tmp_path, monkeypatch):
    driver, write_file = ShardDriver(str(tmp_path)), SnapshotStore.write_file
    driver.commit_rows(3)
    expected = driver.store.list_files()

    def write_all_but_snapshot(store, name, data):
        if name.endswith(".streamens"):
            raise UnavailableError("the disk is full")
        write_file(store, name, data)

    with monkeypatch.context() as patch:
        patch.setattr(SnapshotStore, "write_file", write_all_but_snapshot)
        with pytest.raises(UnavailableError):
            driver.write_snapshot()
    assert driver.store.list_files() != expected
    driver.shard.writer.delete_uncommitted_files()
    assert driver.store.list_files() == expected


@pytest.mark.parametrize("is_latest_damaged", [False, True])
def test_paused_worker_deletes_no_blob_of_its_successor(tmp_path, is_latest_damaged):
    driver = ShardDriver(str(tmp_path), keep_snapshots=2)
    driver.commit_rows(4)
    driver.last_commit = driver.write_snapshot()
    paused_shard = driver.shard  # It has committed, but has not yet applied retention.
    if is_latest_damaged:
        driver.store.write_file(driver.last_commit.snapshots[0], b"")
    driver.recover_shard()
    for _ in range(6):
        driver.commit_rows()
        paused_shard.apply_retention()
        for index in range(2):
            assert set(driver.get_blob_names(index)) <= set(driver.list_blobs())


def test_prediction_pipeline_has_committed_model_and_reads_no_file(tmp_path):
    driver = ShardDriver(str(tmp_path))
    driver.commit_rows(3)
    expected, written = driver.serialize_model(), driver.shard.snapshot_data
    driver.recover_shard()
    recovered = driver.shard.snapshot_data
    driver.commit_rows(3)
    driver.store.delete_files(driver.store.list_files())
    for snapshot in (written, recovered):
        pipeline = load_prediction_pipeline(snapshot, "all", driver.config)
        assert serialize_model(pipeline.model) == expected


def test_snapshot_is_read_by_location_and_error_names_missing_blob(state_path):
    driver = ShardDriver(state_path)
    driver.commit_rows(3)
    location = driver.store.format_location(driver.last_commit.snapshots[0])
    assert read_snapshot(location)["model"]["state"]["n_learned"] == 30
    blob = driver.get_blob_names(0)[0]
    driver.store.delete_files([blob])
    with pytest.raises(SnapshotError, match=f"needs the blob {blob}, which is missing"):
        read_snapshot(location)


def test_commands_read_snapshot_in_its_directory_and_backups_anywhere(streamens, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(generate_events(100)))
    config = write_toml(tmp_path / "config.toml", build_file_service_config())
    assert streamens("run", config).status == 0
    directory = tmp_path / "state/all"
    snapshot = max(directory.glob("all-*.streamens"))
    (tmp_path / "link").symlink_to(snapshot)
    backups = [shutil.copy(path, tmp_path) for path in directory.glob("[hd]*ly-*")]
    assert len(backups) >= 2
    for path in (snapshot, tmp_path / "link", *backups):
        assert streamens("inspect", path, "--json").results[0]["learned"] == 100
        assert library.load(path).n_learned == 100

    def run_warm_start(path):
        state, sink = {"path": "warm", "warm_start": str(path)}, {"path": "warm.jsonl"}
        tables = build_file_service_config(state=state, sink=sink)
        return streamens("run", write_toml(tmp_path / "warm.toml", tables))

    copied = shutil.copy(snapshot, tmp_path)
    message = f"needs the blob {read_snapshot(str(snapshot))['blobs'][0]}, which is missing"
    assert message in streamens("inspect", copied).error
    assert message in streamens("restore", config, copied).error
    assert message in run_warm_start(copied).error
    with pytest.raises(SnapshotError, match=message):
        library.load(copied)

    assert run_warm_start(snapshot).status == 0
    assert library.load(max(tmp_path.glob("warm/all/all-*.streamens"))).n_learned == 200
    assert streamens("restore", config, snapshot).status == 0
    assert library.load(max(directory.glob("all-*.streamens"))).n_learned == 100
