"""The first part of `model_version`. The second part is the number of rows learned.

A new base version is derived whenever a learned row count could otherwise name two different
answers to the same request.
"""

import hashlib

import msgspec

from streamens.connector_api.contracts import ONLY_SHARD
from streamens.models.base import Model
from streamens.pipeline.config import LearningConfig
from streamens.pipeline.model_group import compute_model_hash
from streamens.storage.state import State

# The `[model]` keys that can change on a restart and affect later predictions.
MUTABLE_LEARNING_PARAMETERS = ("combine", "drift_delta")
# The key of `compute_settings_hash` in a snapshot's "settings".
SETTINGS_HASH_KEY = "prediction_settings_hash"


def compute_short_hash(*values: object) -> str:
    """Return 8 hexadecimal digits that depend on the JSON-serializable `values`."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:8]


def compute_initial_version(model: Model, config: LearningConfig, shard: str = ONLY_SHARD) -> str:
    """Return the base version of a new pipeline. Shards differ, as they learn different rows."""
    return compute_short_hash(compute_model_hash(model), _get_pipeline_settings(config), shard)


def compute_settings_hash(config: LearningConfig) -> str:
    """Return a hash of the settings that affect predictions and can change on a restart."""
    parameters = [repr(config.model.get(key)) for key in MUTABLE_LEARNING_PARAMETERS]
    return compute_short_hash(_get_pipeline_settings(config), parameters)


def compute_resumed_version(snapshot: State, config: LearningConfig) -> str:
    """Return the snapshot's base version, or a new one if `config` changes its predictions."""
    base_version: str = snapshot["pipeline"]["models"]["champion"]["base_version"]
    settings_hash = compute_settings_hash(config)
    if settings_hash == snapshot["settings"][SETTINGS_HASH_KEY]:
        return base_version
    return compute_short_hash(base_version, settings_hash)


def _get_pipeline_settings(config: LearningConfig) -> State:
    """Omit default values, so that a key added by a later release changes no version."""
    return {
        "data": config.data.model_dump(mode="json", exclude_defaults=True),
        "decision": config.decision and config.decision.model_dump(exclude_defaults=True),
    }
