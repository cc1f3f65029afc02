"""Creation of the configured model, and compatibility of a config with stored state."""

from collections.abc import Iterable
from typing import Any

from streamens.errors import ConfigError, quote_value
from streamens.members.registry import get_member_state
from streamens.models.base import Model
from streamens.models.persistence import load
from streamens.models.registry import DEFAULT_MODEL, make
from streamens.pipeline.config import LearningConfig
from streamens.service.config import ServiceConfig
from streamens.service.model_version import (
    MUTABLE_LEARNING_PARAMETERS,
    SETTINGS_HASH_KEY,
    compute_settings_hash,
)
from streamens.storage.state import State

# Changing these affects later rows only, and does not change the meaning of the learned state.
MUTABLE_PARAMETERS = (*MUTABLE_LEARNING_PARAMETERS, "n_jobs")


def make_model(config: LearningConfig) -> Model:
    """Create an untrained model from `[model]`."""
    parameters = dict(config.model)
    model_name = parameters.pop("kind", DEFAULT_MODEL)
    if config.data.categorical:
        parameters.setdefault("categorical", config.data.categorical)
    return make(model_name, **parameters)


def has_pickled_members(model: Model) -> bool:
    """Return whether `model` has a third-party member, which can only be stored as a pickle."""
    member_configs = model.get_member_configs().values()
    return any("pickle" in get_member_state(member) for member in member_configs)


def requires_pickle(config: LearningConfig) -> bool:
    return has_pickled_members(make_model(config))


def create_initial_model(config: ServiceConfig) -> Model:
    """Load `state.warm_start` if it is set, and otherwise create an untrained model."""
    warm_start = config.state.warm_start
    if warm_start is None:
        return make_model(config)
    return apply_config_overrides(
        load(warm_start, allow_pickle=requires_pickle(config)),
        config,
        error_prefix=f"[model] does not describe {warm_start}",
        remedy="Remove those keys, or save a model that has them",
    )


def get_stored_settings(config: ServiceConfig) -> State:
    """Return the settings on which stored state depends, and the keys that `[model]` sets.

    Other connector settings are omitted, because they can contain secrets.
    """
    return {
        "source.kind": config.source.get("kind"),
        "data.id": config.data.id,
        "data.label": config.data.label,
        "data.categorical": config.data.categorical,
        "model": sorted(config.model),
        SETTINGS_HASH_KEY: compute_settings_hash(config),
    }


def validate_resumed_model(model: Model, config: ServiceConfig, stored_settings: State) -> Model:
    """Return a snapshot's `model` under `config`, or raise `ConfigError` with the differences."""
    current_settings = get_stored_settings(config)
    changes = [
        f"{key}: {quote_value(value)} -> {quote_value(current_settings[key])}"
        for key, value in stored_settings.items()
        if key not in ("model", SETTINGS_HASH_KEY) and value != current_settings[key]
    ]
    if changes:
        raise ConfigError(
            f"the config differs from the stored state ({'; '.join(changes)}). Undo the change; "
            "or apply it to the stored model with `streamens restore CONFIG LATEST_SNAPSHOT`; "
            "or start from an empty model with a new [state] path, sink and consumer group"
        )
    return apply_config_overrides(
        model,
        config,
        error_prefix="the config differs from the stored model",
        remedy="Undo the change, or train the new model with `streamens replay --config CONFIG "
        "--save FILE` and install it with `streamens restore CONFIG FILE`",
        previous_keys=stored_settings["model"],
    )


def apply_config_overrides(
    model: Model,
    config: LearningConfig,
    *,
    error_prefix: str,
    remedy: str,
    previous_keys: Iterable[str] = (),
) -> Model:
    """Apply the `MUTABLE_PARAMETERS` of `[model]`, and raise `ConfigError` if another differs.

    Only the keys in `[model]` and in `previous_keys`, those of the previous config, are compared.
    A changed default in a new release therefore does not invalidate a stored model.
    """
    model_name = config.model.get("kind", model.name)
    if model_name != model.name:
        raise ConfigError(
            f"{error_prefix} (model.kind: {model.name!r} -> {quote_value(model_name)}). {remedy}"
        )
    config = config.model_copy(update={"model": config.model | {"kind": model_name}})
    actual = _get_comparable_parameters(model)
    expected = _get_comparable_parameters(make_model(config))
    # Without a configured seed, any seed is acceptable.
    keys = dict.fromkeys(key for key in previous_keys if key != "seed") | config.model
    changes = {
        key: expected[key] for key in keys if key in expected and actual[key] != expected[key]
    }
    conflicts = [
        f"model.{key}: {quote_value(actual[key], 200)} -> {quote_value(value, 200)}"
        for key, value in changes.items()
        if key not in MUTABLE_PARAMETERS
    ]
    if conflicts:
        raise ConfigError(f"{error_prefix} ({'; '.join(conflicts)}). {remedy}")
    return model.clone(changes, include_attributes=True) if changes else model


def _get_comparable_parameters(model: Model) -> dict[str, Any]:
    """Return the parameters, with each member config as its single-line `repr`."""
    member_descriptions = {
        key: " ".join(repr(getattr(member, "template", member)).split())
        for key, member in model.get_member_configs().items()
    }
    return model.get_parameters() | member_descriptions
