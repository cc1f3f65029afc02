"""Applying `--config`, `--model`, `--set` and related options to a scenario."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from streamens.errors import ConfigError, quote_value
from streamens.models.registry import DEFAULT_MODEL, MODELS
from streamens.pipeline.config import LearningConfig
from streamens.replay.runs import Candidate
from streamens.replay.scenario import Scenario, load_scenario_table
from streamens.service.config import ServiceConfig
from streamens.settings import read_toml, validate_table

# A `--set` key that starts with none of these is a model parameter.
_CONFIG_SECTIONS = ("data", "labels", "decision")
_LIST_MODEL_PARAMETERS = ("categorical", "weights")


def load_scenario(
    input_name: str,
    overrides: list[str] | None,
    label: str | None,
    delay: int | None = None,
    config_path: Path | None = None,
) -> Scenario:
    """Return the scenario for `input_name`.

    Options take precedence over the file at `config_path`, and that over the scenario's tables.
    """
    table, path = load_scenario_table(input_name)
    if config_path is not None:
        config_tables = _read_learning_tables(config_path)
        table = table | config_tables | ({"models": []} if "model" in config_tables else {})
    for key, value in map(_parse_override, overrides or ()):
        if _is_config_key(key):
            _set_dotted_key(table, key, value)
    if label is not None:
        _set_dotted_key(table, "data.label", label)
    if delay is not None:
        table["delay"] = delay
    return validate_table(Scenario, table, path)


def build_candidates(
    scenario: Scenario, model_names: list[str] | None, overrides: list[str] | None
) -> list[Candidate]:
    """Return the models in `model_names`, or else the scenario's, with `overrides` applied."""
    tables = [{"kind": model} if isinstance(model, str) else model for model in scenario.models]
    tables = [{"kind": DEFAULT_MODEL} | table for table in tables or [scenario.model]]
    tables_by_name = {str(table.pop("name", table["kind"])): table for table in tables}
    if len(tables_by_name) < len(tables):
        raise ConfigError("two of the scenario's models have the same name; set `name` for each")
    if model_names:
        tables_by_name = {name: tables_by_name.get(name, {"kind": name}) for name in model_names}
    for key, value in map(_parse_override, overrides or ()):
        if not _is_config_key(key):
            _set_model_parameter(tables_by_name, key, value)
    return [Candidate(name, table) for name, table in tables_by_name.items()]


def _read_learning_tables(config_path: Path) -> dict[str, Any]:
    """Return a service config without the tables that only the service uses."""
    service_keys = ServiceConfig.model_fields.keys() - LearningConfig.model_fields.keys()
    tables = {
        key: value for key, value in read_toml(config_path).items() if key not in service_keys
    }
    validate_table(LearningConfig, tables, config_path)
    return tables


def _parse_override(override: str) -> tuple[str, Any]:
    """Split KEY=VALUE. VALUE is TOML, Python's None, True or False, "null", or else a string.

    If KEY takes a list, VALUE can also be its comma-separated items.
    """
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator or not key:
        raise ConfigError(f"--set needs KEY=VALUE, not {quote_value(override)}")
    if text in ("None", "null"):
        return key, None
    value = _parse_value(text)
    is_member_list = key.endswith("member") and "," in text
    if not (_is_list_key(key) or is_member_list) or isinstance(value, list | dict):
        return key, value
    if isinstance(value, str) and value != text:  # A quoted string is one item, commas included.
        return key, [value]
    items = list(filter(None, map(str.strip, text.split(","))))
    # All other lists hold names, which may consist of digits.
    return key, list(map(_parse_value, items)) if key.endswith("weights") else items


def _parse_value(text: str) -> Any:
    toml_literal = text.lower() if text in ("True", "False") else text
    try:
        return tomllib.loads(f"value = {toml_literal}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _is_list_key(key: str) -> bool:
    if not _is_config_key(key):
        return key.rpartition(".")[2] in _LIST_MODEL_PARAMETERS
    section_name, _, field_name = key.partition(".")
    return any(
        get_origin(field_type) is list
        for section in _iter_nested_types(LearningConfig.model_fields[section_name].annotation)
        if (field := getattr(section, "model_fields", {}).get(field_name))
        for field_type in _iter_nested_types(field.annotation)
    )


def _iter_nested_types(annotation: Any) -> Iterator[Any]:
    """Yield `annotation` and, recursively, its type arguments."""
    yield annotation
    for argument in get_args(annotation):
        yield from _iter_nested_types(argument)


def _is_config_key(key: str) -> bool:
    return key.partition(".")[0] in _CONFIG_SECTIONS


def _set_dotted_key(table: dict[str, Any], key: str, value: Any) -> None:
    """Set a nested key. Nested tables are copied, since several models may refer to one."""
    head, separator, tail = key.partition(".")
    if not separator:
        table[head] = value
        return
    child = table.get(head, {})
    # `member = "tree"` is short for `member = { kind = "tree" }`.
    table[head] = dict(child) if isinstance(child, dict) else {"kind": child}
    _set_dotted_key(table[head], tail, value)


def _set_model_parameter(tables_by_name: dict[str, dict[str, Any]], key: str, value: Any) -> None:
    """Set `key` in the model whose name is its prefix, or else in each model that accepts it."""
    if prefixes := [name for name in tables_by_name if key.startswith(f"{name}.")]:
        name = max(prefixes, key=len)
        _set_dotted_key(tables_by_name[name], key.removeprefix(f"{name}."), value)
        return
    tables = list(tables_by_name.values())
    # If no model accepts the key, set it in all, so that creating the first reports the error.
    for table in [table for table in tables if _has_parameter(table["kind"], key)] or tables:
        _set_dotted_key(table, key, value)


def _has_parameter(model_name: Any, key: str) -> bool:
    if isinstance(model_name, str) and "." in model_name:
        from streamens.models.river_model import get_river_parameter_names

        return key in get_river_parameter_names(model_name)
    model_class = MODELS.get(str(model_name))
    return model_class is not None and key.partition(".")[0] in model_class.get_parameter_names()
