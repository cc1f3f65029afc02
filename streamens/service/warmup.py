"""JIT compilation before the first record, so that it delays no rebalance and skews no timing."""

from streamens.codecs.inference import TableProfile
from streamens.connector_api.contracts import ONLY_SHARD, Columns
from streamens.errors import StreamensError
from streamens.models.base import Model
from streamens.models.persistence import restore_model
from streamens.models.registry import MODELS
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.pipeline import Pipeline
from streamens.service.config import ServiceConfig
from streamens.service.model_settings import (
    create_initial_model,
    has_pickled_members,
    make_model,
    requires_pickle,
)

WARMUP_ROW_COUNT = 16


def load_warmup_model(config: ServiceConfig) -> Model:
    """Return a model with the kernels that the service will need, before any shard is assigned."""
    if config.state.warm_start is None:
        return make_model(config)
    # With a warm start, `[model]` can be empty, and the file can be deleted once there is state.
    try:
        store = config.state.open_store(ONLY_SHARD if config.state.shard_by == "none" else "0")
        if names := store.list_snapshots(min_sequence=1):
            return restore_model(store.read_state(names[-1]), names[-1], requires_pickle(config))
    except StreamensError:  # Recovery retries, falls back to an older snapshot, or reports it.
        return make_model(config)
    return create_initial_model(config)


def compile_kernels(model: Model) -> None:
    """Trigger JIT compilation by running synthetic rows through a clone of `model`.

    Skipped for river models, and for models with river or scikit-learn members.
    """
    if model.name not in MODELS or has_pickled_members(model):
        return
    # Some kernels first run when a chunk is full.
    overrides = {"chunk_size": WARMUP_ROW_COUNT // 2} if hasattr(model, "chunk_size") else {}
    cells = {"x": list(range(WARMUP_ROW_COUNT)), "label": [0, 1] * (WARMUP_ROW_COUNT // 2)}
    rows = Columns(cells, [""] * WARMUP_ROW_COUNT, TableProfile(list(cells), "label"))
    Pipeline(LearningConfig(), model.clone(overrides), "").process_input(rows)
