"""Field types and validation for the tables of a TOML config."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from streamens.errors import ConfigError, quote_value
from streamens.parameters import format_suggestion

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _parse_duration(value: object) -> object:
    """Convert text such as "12h" to seconds, and leave other types for pydantic to validate."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", value.strip().lower())
    if match is None or (match[2] or "s") not in _SECONDS_PER_UNIT:
        raise ValueError('write seconds, or a number with a unit, such as "90s", "12h" or "30d"')
    return float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]


def _resolve_path(path: str, info: pydantic.ValidationInfo) -> str:
    if path == "-" or "://" in path:
        return path
    return str((info.context or {}).get("config_directory", Path()) / Path(path).expanduser())


def _expand_variables(value: Any) -> Any:
    """Replace each string of the form "${NAME}" with that environment variable, recursively."""
    if isinstance(value, dict):
        return {key: _expand_variables(item) for key, item in value.items()}
    if not (isinstance(value, str) and (match := re.fullmatch(r"\$\{(\w+)\}", value))):
        return value
    if match[1] not in os.environ:
        raise ValueError(f"the environment variable {match[1]} is not set")
    return os.environ[match[1]]


def _resolve_options(options: dict[str, Any]) -> Any:
    """Reject literal secrets, and expand environment variables."""
    for key, value in options.items():
        if re.search("password|secret|token", key) and not str(value).startswith("${"):
            raise ValueError(f'{key} must come from the environment: write {key} = "${{NAME}}"')
    return _expand_variables(options)


# A positive duration: a number of seconds, or text with a unit.
Seconds = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0, allow_inf_nan=False)]
# A path relative to the config file, a URL, or "-" for standard input.
Location = Annotated[str, Field(min_length=1), AfterValidator(_resolve_path)]
# Makes a list field accept a single string too.
STRING_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Names = Annotated[list[str], STRING_AS_LIST]
# Options that are passed to another library. "${NAME}" is replaced by an environment variable.
Options = Annotated[dict[str, Any], AfterValidator(_resolve_options), Field(repr=False)]


class ConfigSection(pydantic.BaseModel):
    """The base class of config tables, which are immutable and reject unknown keys."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def validate_table[Section: ConfigSection](
    section_class: type[Section], table: dict[str, Any], path: Path, *parent_keys: str
) -> Section:
    """Validate `table`, which is under `parent_keys` in the config file at `path`.

    Relative paths in `table` are resolved against the directory of `path`.
    """
    try:
        return section_class.model_validate(table, context={"config_directory": path.parent})
    except pydantic.ValidationError as error:
        # A typo causes both an unknown key and a missing key. The unknown one is more informative.
        details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    keys = [str(key) for key in details["loc"]]
    dotted_key = quote_value(".".join([*parent_keys, *keys]))
    # These messages omit the value, because it may be a secret.
    if details["type"] == "extra_forbidden":
        suggestion = format_suggestion(keys[-1], _list_valid_keys(section_class, keys[:-1]))
        raise ConfigError(f"{path}: unknown key {dotted_key}; {suggestion}")
    reason = "is missing" if details["type"] == "missing" else f"is wrong: {details['msg']}"
    raise ConfigError(f"{path}: {dotted_key} {reason.replace('Value error, ', '')}")


def _list_valid_keys(section_class: Any, key_path: list[str]) -> list[str]:
    """Return the keys of the nested table at `key_path`, in which list indices are skipped."""
    for key in filter(lambda key: not key.isdigit(), key_path):
        annotation = section_class.model_fields[key].annotation
        section_class = getattr(annotation, "__args__", [annotation])[0]
    return [field.alias or name for name, field in section_class.model_fields.items()]
