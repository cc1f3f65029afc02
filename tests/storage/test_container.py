"""The file format: detection of damaged and incompatible files."""

import numpy as np
import pytest

import streamens
from streamens.errors import IncompatibleSnapshotError
from streamens.models.persistence import get_model_state
from streamens.storage import container
from tests.streams import generate_separable_rows


@pytest.fixture
def model():
    model = streamens.make("forest", seed=1, n_models=2)
    model.learn_many(*generate_separable_rows(100))
    return model


def test_changed_or_truncated_byte_is_detected(model, tmp_path):
    path = tmp_path / "model"
    streamens.save(model, path)
    original = path.read_bytes()
    for offset in [*range(80), *np.random.default_rng(0).integers(len(original), size=40)]:
        flipped = original[:offset] + bytes([original[offset] ^ 4]) + original[offset + 1 :]
        for damaged in (flipped, original[:offset]):
            path.write_bytes(damaged)
            with pytest.raises(streamens.SnapshotError, match=r"damaged|newer"):
                streamens.load(path)


def test_newer_format_error_suggests_upgrade(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
        streamens.save(model, tmp_path / "model")
    with pytest.raises(streamens.SnapshotError, match=r"newer .* upgrade streamens"):
        streamens.load(tmp_path / "model")


def test_missing_file_or_directory_error_names_path(model, tmp_path):
    with pytest.raises(streamens.SnapshotError, match=r"cannot read .*nothing"):
        streamens.load(tmp_path / "nothing")
    with pytest.raises(streamens.SnapshotError, match=r"cannot write .*nowhere"):
        streamens.save(model, tmp_path / "nowhere" / "model")


def test_out_of_range_array_index_is_rejected(model, tmp_path):
    state = get_model_state(model)
    state["state"]["learned"]["pool"]["nodes"]["left_child"][0, 0] = 10**6
    (tmp_path / "model").write_bytes(container.encode({"model": state}))
    with pytest.raises(IncompatibleSnapshotError, match=r"cannot load .*outside"):
        streamens.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("modify_state", "message"),
    [
        (lambda saved: saved.update(kind="future-model"), "needs a newer streamens"),
        (lambda saved: saved["parameters"].update(future=1), "no parameter 'future'"),
        (lambda saved: saved["state"]["learned"]["loop"].pop("labels"), "'labels' is missing"),
        (lambda saved: saved["state"]["learned"]["loop"].update(labels=np.zeros(3)), "has shape"),
    ],
)
def test_intact_file_with_other_layout_is_incompatible_not_damaged(
    model, tmp_path, modify_state, message
):
    state = get_model_state(model)
    modify_state(state)
    (tmp_path / "model").write_bytes(container.encode({"model": state}))
    with pytest.raises(IncompatibleSnapshotError, match=message):
        streamens.load(tmp_path / "model")


def test_file_contains_no_module_name(model, tmp_path):
    streamens.save(model, tmp_path / "model")
    assert b"streamens." not in (tmp_path / "model").read_bytes()
