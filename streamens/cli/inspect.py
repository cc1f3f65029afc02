"""`streamens inspect`."""

import datetime
import json
from typing import Annotated, Any

import typer

from streamens.cli import options
from streamens.cli.terminal import print_table
from streamens.errors import DamagedSnapshotError
from streamens.storage.state import State

MAX_LIST_ITEMS_SHOWN = 20
MAX_JSON_LENGTH_SHOWN = 2000


def inspect_snapshot(
    snapshot: Annotated[str, typer.Argument(help="A saved model or a service's snapshot.")],
    as_json: options.AS_JSON = False,
) -> None:
    """Show a snapshot's contents. It unpickles nothing, so it is safe on untrusted files."""
    from streamens.service.application import read_snapshot

    try:
        state = read_snapshot(snapshot)
        properties = _get_model_properties(state["model"]) | _get_checkpoint_properties(state)
    except (LookupError, TypeError) as error:
        raise DamagedSnapshotError(f"{snapshot} has an incomplete model state: {error}") from None
    if as_json:
        print(json.dumps(properties))
    else:
        rows = [[key.replace("_", " "), _format_value(value)] for key, value in properties.items()]
        print_table(["", ""], rows)


def _get_model_properties(stored_model: State) -> dict[str, Any]:
    from streamens.storage.arrays import count_bytes

    model_state = stored_model["state"]
    parameters = _redact_pickles(stored_model["parameters"] | stored_model["parts"])
    return {
        "model": stored_model["kind"],
        "parameters": parameters | {"seed": model_state["seed"]},
        "learned": model_state["n_learned"],
        "classes": model_state["schema"]["classes"],
        "features": model_state["schema"]["features"],
        "model_bytes": count_bytes(model_state),
    }


def _get_checkpoint_properties(state: State) -> dict[str, Any]:
    """Return what a service's checkpoint holds besides its model, or {} for a saved model."""
    pipeline_state = state.get("pipeline")
    if pipeline_state is None:
        return {}
    base_version = pipeline_state["models"]["champion"]["base_version"]
    written_at = datetime.datetime.fromtimestamp(state["written_at"], datetime.UTC)
    return {
        "model_version": f"{base_version}.{state['model']['state']['n_learned']}",
        "shard": state["shard"],
        "sequence": state["sequence"],
        "written_at": written_at.isoformat(timespec="seconds"),
        "rows": pipeline_state["models"]["predicted_row_count"],
        "rejected": pipeline_state["rejections"]["counts"],
        "join": pipeline_state["join"]["counts"],
        "position": state["position"],
    }


def _redact_pickles(value: Any) -> Any:
    """Return `value` with True in place of the value of every nested "pickle" key."""
    if isinstance(value, list):
        return list(map(_redact_pickles, value))
    if isinstance(value, dict):
        return {key: key == "pickle" or _redact_pickles(item) for key, item in value.items()}
    return value


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        omitted_count = len(value) - MAX_LIST_ITEMS_SHOWN
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        return ", ".join(map(str, value[:MAX_LIST_ITEMS_SHOWN])) + suffix
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)[:MAX_JSON_LENGTH_SHOWN]
    return str(value)
