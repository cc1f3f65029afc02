"""Files that any earlier release stored must load completely."""

import json
import zipfile
from pathlib import Path

import pytest

import streamens as library
from tests.processes import read_json_lines
from tests.streams import generate_evolving_stream


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*.zip")), autouse=True)
def extracted_fixture(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)


def test_stored_models_keep_predictions_and_continue_learning(tmp_path):
    rows, labels, _ = generate_evolving_stream(100, seed=1)
    for name, cases in json.loads((tmp_path / "models.json").read_text()).items():
        model = library.load(tmp_path / f"{name}.streamens")
        for row, probabilities in cases:
            assert model.predict_proba_one(row) == pytest.approx(probabilities, abs=1e-5), name
        model.learn_many(rows, labels)
        assert model.n_learned == 230


def test_state_directory_resumes_from_last_commit(streamens, tmp_path):
    assert streamens("run", "config.toml").status == 0
    assert [line["id"] for line in read_json_lines(tmp_path / "predictions.jsonl")] == list(
        range(200)
    )
    (properties,) = streamens(
        "inspect", max((tmp_path / "state/all").glob("all-*.streamens")), "--json"
    ).results
    assert (properties["learned"], properties["join"]["joined"]) == (200, 200)


def test_stored_recording_and_scenario_replay(streamens):
    (recorded,) = streamens("replay", "recording.jsonl", "--json").results
    assert (recorded["scored"], recorded["unanswered"], recorded["members"]) == (179, 21, 2)
    assert (
        streamens("replay", "scenario.toml", "--model", "forest", "--json").results[0]["rows"]
        == 9000
    )
