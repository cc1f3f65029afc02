"""Saving and loading models."""

import os
from pathlib import Path

import msgspec

from streamens.errors import IncompatibleSnapshotError, SnapshotError, quote_value
from streamens.members.registry import get_member_state, pickle_object, restore_member
from streamens.models.base import Model
from streamens.models.registry import MODELS, make
from streamens.storage import container
from streamens.storage.state import State


def get_model_state(model: Model) -> State:
    """Return the name, parameters and learned state of a registered model."""
    if MODELS.get(getattr(model, "name", "")) is not type(model):
        raise SnapshotError(
            f"only streamens's own models can be saved, not a {type(model).__name__}"
        )
    # Every member parameter is saved, so that a later release's defaults cannot change this model.
    parts = {key: get_member_state(member) for key, member in model.get_member_configs().items()}
    if callable(policy := model.get_parameters().get("prune")):
        parts["prune"] = pickle_object(policy)
    parameters = {key: value for key, value in model.get_parameters().items() if key not in parts}
    return {
        "kind": model.name,
        "parameters": parameters,
        "parts": parts,
        "state": model.get_state(),
    }


def restore_model(state: State, source: str, allow_pickle: bool) -> Model:
    """Return the model in a decoded snapshot. `source` names the snapshot in error messages."""
    try:
        saved = state["model"]
        if saved["kind"] not in MODELS:
            raise IncompatibleSnapshotError(
                f"its model {quote_value(saved['kind'])} needs a newer streamens"
            )
        parts = {key: restore_member(part, allow_pickle) for key, part in saved["parts"].items()}
        model = make(saved["kind"], **saved["parameters"], **parts)
        model.restore_state(saved["state"])
    except SnapshotError as error:
        raise type(error)(f"cannot load {source}: {error}") from None
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        # The checksum matched, so the file is not damaged. Reporting damage would make a service
        # fall back to an older snapshot and discard what this one has learned.
        detail = f"key {error} is missing" if isinstance(error, KeyError) else error
        raise IncompatibleSnapshotError(
            f"cannot load {source}: its model state is incompatible: {detail}"
        ) from error
    return model


def save(model: Model, path: str | os.PathLike[str], *, extra_state: State | None = None) -> None:
    """Write `model` to `path`, atomically replacing any existing file.

    The entries of `extra_state` are stored beside the model, and `load` ignores them.
    """
    with model.lock:
        data = container.encode((extra_state or {}) | {"model": get_model_state(model)})
    try:
        container.write_durably(Path(path), data)
    except OSError as error:
        raise SnapshotError(f"cannot write {path}: {error.strerror}") from error


def load(path: str | os.PathLike[str], *, allow_pickle: bool = False) -> Model:
    """Read a model from a file that `save` wrote, or from a service's snapshot.

    Third-party members are pickled, so they load only with `allow_pickle`.
    """
    return restore_model(container.read(path), str(path), allow_pickle)
