"""Each hyperparameter of the online, chunk and voting models takes effect and is stored."""

import pytest
from msgspec import Struct
from msgspec.structs import asdict, replace

import streamens
from streamens.errors import IncompatibleSnapshotError
from streamens.members import Neighbors
from streamens.models.chunked import base as chunked
from streamens.models.chunked.open_chunk import layer as open_chunk
from streamens.models.online import ensembles as online
from streamens.models.persistence import get_model_state
from streamens.models.voting import ensembles as voting
from streamens.storage import container
from tests.streams import generate_evolving_stream, serialize_model

ARCHIVE = {"chunk_size": 25, "max_models": 3, "archive_size": 4}
# The module with the defaults, the path to a field, a new value, and a model that it affects.
CASES = [
    (online, "vote.trimmed_fraction", 0.4, "forest", {"combine": "trimmed-mean"}),
    (online, "vote.product_floor", 0.3, "forest", {"combine": "product"}),
    (online, "vote.frequency_weight", 0.1, "forest", {}),
    (online, "vote.odds_floor", 0.5, "online-boosting", {}),
    (online, "accuracy_decay", 0.5, "forest", {}),
    (online, "boosting_decay", 0.5, "online-boosting", {}),
    (online, "accuracy_exponent", 3, "forest", {}),
    (online, "max_replay_rows", 0, "forest", {"drift_delta": 0.1}),
    (voting, "vote.odds_floor", 0.5, "voting", {"combine": "weighted-majority"}),
    (voting, "error_decay", 0.5, "stacking", {}),
    (voting, "single_learner.min_warmup_interval_rows", 100, "voting", {"member": ["cart"]}),
    (chunked, "vote.frequency_weight", 0.1, "learnpp", {}),
    *[
        (chunked, "vote.odds_floor", 0.5, name, {})
        for name in ("learnpp", "learnpp-nse", "learnpp-fusion", "adaboost")
    ],
    (chunked, "min_warmup_interval_rows", 100, "learnpp", {}),
    (chunked, "member_error_decay", 0.9, "bagging", {}),
    (
        chunked,
        "significant_weight_fraction",
        0.9,
        "learnpp",
        {"prune": "stale", "stale_chunks": 1, "chunk_size": 100},
    ),
    (chunked, "ensemble_error_decay", 0.0, "learnpp-nse", ARCHIVE | {"chunk_size": 10}),
    (chunked, "drift_sigmas", 0.0, "learnpp-nse", ARCHIVE),
    (chunked, "archive_comparison_rows", 1, "learnpp-nse", ARCHIVE),
    (chunked, "max_fit_attempts", 1, "learnpp", {"chunk_size": 10, "members_per_chunk": 1}),
    (chunked, "max_smote_candidates", 2, "learnpp-cds", {}),
    (chunked, "min_undersampling_divisor", 1, "learnpp-nie", {"bag_size": 1}),
    (chunked, "accuracy_exponent", 1, "bagging", {}),
    (chunked, "default_subsample", 0.1, "bagging", {"replace": False}),
    (chunked, "max_default_bite_size", 20, "pasting", {}),
    (chunked, "pasting_error_decay", 0.1, "pasting", {}),
    (chunked, "min_pasting_error", 0.5, "pasting", {}),
    (chunked, "min_selected_members", 30, "selective-bagging", {}),
    (chunked, "n_folds", 2, "selective-bagging", {"select": "nice"}),
    (chunked, "min_sample_factor", 0.9, "selective-bagging", {}),
    (open_chunk, "neighbors", Neighbors(n_neighbors=3, window=200), "learnpp-nse", {}),
    (open_chunk, "short_horizons", (4,), "learnpp-nse", {}),
    (open_chunk, "evidence_scale", 2.0, "learnpp-nse", {}),
    (open_chunk, "count_decay", 0.5, "learnpp-nie", {}),
    (open_chunk, "combiner.process_noise", 1e-3, "learnpp-nse", {}),
]
# The concept reverses three times, so that archived members are recalled.
STREAM = [part * 2 for part in generate_evolving_stream(500)]


def replace_nested(struct: Struct, path: str, value):
    field, _, remainder = path.partition(".")
    if remainder:
        value = replace_nested(getattr(struct, field), remainder, value)
    return replace(struct, **{field: value})


def learn_and_predict(model, start):
    """Learn `STREAM` from row `start`, and return probabilities at regular intervals."""
    probabilities = []
    for index in range(start, len(STREAM[0]), 50):
        model.learn_many(*(part[index : index + 50] for part in STREAM))
        probabilities += [model.predict_proba_one(row) for row in STREAM[0][::100]]
    return probabilities


@pytest.mark.parametrize(
    ("module", "path", "value", "name", "parameters"),
    CASES,
    ids=[f"{name}-{path}" for _, path, _, name, _ in CASES],
)
def test_changed_default_affects_new_models_only(
    module, path, value, name, parameters, monkeypatch, tmp_path
):
    expected = {}
    for save_index in (0, 50):
        original = streamens.make(name, seed=1, **parameters)
        if save_index:
            original.learn_many(*(part[:save_index] for part in STREAM))
        streamens.save(original, tmp_path / f"model-{save_index}")
        expected[save_index] = learn_and_predict(original, save_index), serialize_model(original)

    defaults = replace_nested(module.DEFAULT_HYPERPARAMETERS, path, value)
    monkeypatch.setattr(module, "DEFAULT_HYPERPARAMETERS", defaults)
    for save_index, results in expected.items():
        loaded = streamens.load(tmp_path / f"model-{save_index}")
        assert (learn_and_predict(loaded, save_index), serialize_model(loaded)) == results
    assert learn_and_predict(streamens.make(name, seed=1, **parameters), 0) != expected[0][0]


@pytest.mark.parametrize("module", [online, voting, chunked, open_chunk])
def test_every_hyperparameter_has_a_case(module):
    fields = {path.partition(".")[0] for case_module, path, *_ in CASES if case_module is module}
    assert fields == set(asdict(module.DEFAULT_HYPERPARAMETERS))


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        # The kernels use these two for indexing, without bounds checks.
        ("forest", ["vote", "trimmed_fraction"], -1.0),
        ("learnpp", ["min_warmup_interval_rows"], 0),
        ("voting", ["future_setting"], 1),
    ],
)
def test_invalid_stored_hyperparameters_are_incompatible(name, path, value, tmp_path):
    state = get_model_state(streamens.make(name))
    fields = state["state"]["hyperparameters"]
    for key in path[:-1]:
        fields = fields[key]
    fields[path[-1]] = value
    (tmp_path / "model").write_bytes(container.encode({"model": state}))
    with pytest.raises(IncompatibleSnapshotError, match=path[-1]):
        streamens.load(tmp_path / "model")
