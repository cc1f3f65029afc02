"""`model_version` across config changes, shards and restores, and the copy that `restore` keeps."""

import pytest

import streamens as library
from streamens.pipeline.config import LearningConfig
from streamens.service.model_version import compute_initial_version
from tests.events import as_csv, build_file_service_config, generate_events, remove_label
from tests.processes import read_json_lines, write_toml

DECISION = {"class": "up", "threshold": 0.3}


@pytest.fixture
def get_version_after_restart(streamens, tmp_path):
    """A function that restarts a trained service, and returns the version of a new prediction."""
    source = tmp_path / "rows.csv"
    source.write_text(as_csv(generate_events(50)))

    def restart_service(**tables):
        row = remove_label(generate_events(1, start=source.stat().st_size)[0]) | {"label": ""}
        with source.open("a") as file:
            file.write(as_csv([row], header=False))
        config = write_toml(tmp_path / "config.toml", build_file_service_config(**tables))
        assert streamens("run", config).status == 0
        return read_json_lines(tmp_path / "predictions.jsonl")[-1]["model_version"]

    return restart_service


@pytest.mark.parametrize(
    ("before", "after", "should_change"),
    [
        ({}, {"decision": DECISION}, True),
        ({"decision": DECISION}, {"decision": DECISION | {"threshold": 0.9}}, True),
        ({"decision": DECISION}, {}, True),
        ({}, {"data": {"ignore": ["b"]}}, True),
        ({}, {"model": {"combine": "majority"}}, True),
        ({"model": {"combine": "majority"}}, {}, True),
        ({}, {"state": {"commit_every": 5}, "labels": {"max_waiting": 9}}, False),
    ],
)
def test_version_changes_with_settings_that_affect_predictions(
    get_version_after_restart, before, after, should_change
):
    first, second, third = (
        get_version_after_restart(**tables) for tables in (before, after, after)
    )
    assert {version.partition(".")[2] for version in (first, second)} == {"50"}
    assert (first != second, second) == (should_change, third)


def test_initial_version_depends_on_shard_and_decision():
    model, config = library.make("forest", seed=1), LearningConfig()
    versions = {
        compute_initial_version(model, config, "0"),
        compute_initial_version(model, config, "1"),
        compute_initial_version(model, LearningConfig.model_validate({"decision": DECISION}), "0"),
    }
    assert len(versions) == 3


def test_restore_keeps_replaced_model_and_repeats_no_version(
    get_version_after_restart, streamens, tmp_path
):
    versions, copies = [get_version_after_restart()], []
    library.save(library.make("forest", seed=1), tmp_path / "untrained")
    for _ in range(2):
        copies.append(streamens("restore", "config.toml", "untrained").out.split()[-1])
        versions.append(get_version_after_restart())
    assert [library.load(path).n_learned for path in copies] == [50, 0]
    assert streamens("restore", "config.toml", copies[0]).status == 0
    versions.append(get_version_after_restart())
    assert len(set(versions)) == 4
    assert versions[-1].endswith(".50")
    events = read_json_lines(tmp_path / "predictions.events.jsonl")
    assert [event["replaced_model"] for event in events if event["event"] == "restored"][
        :2
    ] == copies
