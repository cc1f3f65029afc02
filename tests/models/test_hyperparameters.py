"""A saved model uses its stored hyperparameters, whatever the current defaults are."""

import pytest
from msgspec.structs import replace

import streamens
from streamens.errors import IncompatibleSnapshotError
from streamens.members import Bayes, Linear, Neighbors, Tree
from streamens.models.combiner import CombinerHyperparameters
from streamens.models.mixture import model as mixture
from streamens.models.mixture.hyperparameters import ForestHyperparameters
from streamens.models.mixture.suspension import SuspensionHyperparameters
from streamens.models.persistence import get_model_state
from streamens.models.rebalancing import rebalancer
from streamens.storage import container
from tests.streams import generate_evolving_stream, run_row_loop, serialize_model

STACK = mixture.DEFAULT_HYPERPARAMETERS.stack


def change_stack(part, **changes):
    return {"stack": replace(STACK, **{part: replace(getattr(STACK, part), **changes)})}


CHANGED_DEFAULTS = [
    (mixture, {"forests": (ForestHyperparameters(Tree(max_depth=2), 0.5),) * 3}),
    (mixture, {"resample_rate": 2.0}),
    (mixture, {"max_replay_rows": 0}),
    (mixture, {"regression": Linear(learning_rate=0.1)}),
    (mixture, {"bayes": Bayes(variance_floor=0.5)}),
    (mixture, {"bayes_drift_delta": 0.0}),
    (mixture, {"neighbors": Neighbors(n_neighbors=3)}),
    (mixture, {"short_horizons": (4, 32)}),
    (mixture, {"short_horizons": (16,), "n_regressions": 4}),
    (mixture, {"evidence_scale": 2.0}),
    (mixture, change_stack("gate", min_curvature=0.5)),
    (mixture, change_stack("window", smoothing_rows=1.0)),
    (mixture, change_stack("boosting", learning_rate=0.5)),
    (mixture, change_stack("sparse_linear", learning_rate=0.5)),
    (mixture, change_stack("network", output_rate=0.5)),
    (mixture, {"suspension": SuspensionHyperparameters(comparison_rows=100, min_gain=1.0)}),
    (rebalancer, {"count_decay": 0.9}),
    (rebalancer, {"max_class_ratio": 2.0}),
    (rebalancer, {"probability_floor": 0.1}),
    (rebalancer, {"combiner": CombinerHyperparameters((0.5, 0.0), 0.1, 1e-4, 0.1)}),
]


def create_model():
    return streamens.make("mixture", seed=1, rebalance=0.5)


@pytest.mark.parametrize("save_index", [0, 300])
@pytest.mark.parametrize(("module", "changes"), CHANGED_DEFAULTS)
def test_changed_default_affects_new_models_only(
    module, changes, save_index, monkeypatch, tmp_path
):
    rows, labels, _ = generate_evolving_stream(1000)
    remaining_stream = rows[save_index:], labels[save_index:]
    original = create_model()
    run_row_loop(original, rows[:save_index], labels[:save_index])
    streamens.save(original, tmp_path / "model")
    expected = run_row_loop(original, *remaining_stream)

    defaults = replace(module.DEFAULT_HYPERPARAMETERS, **changes)
    monkeypatch.setattr(module, "DEFAULT_HYPERPARAMETERS", defaults)
    loaded = streamens.load(tmp_path / "model")
    assert run_row_loop(loaded, *remaining_stream) == expected
    assert serialize_model(loaded) == serialize_model(original)
    assert run_row_loop(create_model(), rows, labels)[save_index:] != expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_regressions": 3}, "input counts are .5, 18.; expected .5, 19."),
        ({"short_horizons": [256, 16]}, "ascending order"),
        ({"forests": []}, "forests"),
        ({"future_setting": 1}, "future_setting"),
    ],
)
def test_invalid_stored_hyperparameters_are_incompatible(changes, message, tmp_path):
    state = get_model_state(create_model())
    state["state"]["hyperparameters"] |= changes
    (tmp_path / "model").write_bytes(container.encode({"model": state}))
    with pytest.raises(IncompatibleSnapshotError, match=message):
        streamens.load(tmp_path / "model")
