"""The arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from streamens.errors import ConfigError, quote_value

MAX_SEEDS = 10_000

# These are not `type` statements, because typer reads the `Annotated` metadata directly.
INPUT = Annotated[
    str,
    typer.Argument(
        metavar="INPUT",
        help="A data file, directory, glob or recording; - for standard input; or a scenario.",
    ),
]
CONFIG = Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The service's config.")]
MODEL_NAMES = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="NAME",
        help="A model, or a river classifier's import path. Repeat to compare.",
    ),
]
SEED = Annotated[int | None, typer.Option(metavar="N", min=0, help="The random seed (default 1).")]
LABEL = Annotated[str | None, typer.Option(metavar="COLUMN", help="The label column.")]
DELAY = Annotated[
    int | None, typer.Option(metavar="ROWS", min=0, help="Delay each label by this many rows.")
]
OVERRIDES = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="[MODEL.]KEY=VALUE",
        help="A model's parameter, or a key of data, labels or decision, such as data.ignore=a,b.",
    ),
]
SPEED = Annotated[
    float | None, typer.Option(metavar="N", min=1e-6, help="Run at N times event-time speed.")
]
RATE = Annotated[
    float | None, typer.Option(metavar="N", min=1e-6, help="Run at N records per second.")
]
AS_JSON = Annotated[bool, typer.Option("--json", help="Print JSON, one object per line.")]


def parse_seeds(text: str) -> list[int]:
    """Return the distinct seeds of a list of integers and inclusive ranges, such as "1-3,7"."""
    seeds: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r" *([0-9]{1,18})(?:-([0-9]{1,18}))? *", item)
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(seed_range) <= MAX_SEEDS - len(seeds):
            raise ConfigError(
                f"--seeds needs 1 to {MAX_SEEDS} integers, such as 1-10 or 1,2,5, "
                f"not {quote_value(text)}"
            )
        seeds += seed_range
    return list(dict.fromkeys(seeds))


def validate_output_paths(
    output_paths: list[Path | None], input_paths: list[Path | str | None]
) -> None:
    """Raise ConfigError for an output that cannot be created or would overwrite another path."""
    used_paths = {Path(path).resolve() for path in input_paths if path}
    for path in filter(None, output_paths):
        if path.is_dir():
            raise ConfigError(f"cannot write {path}: it is a directory")
        if not path.resolve().parent.is_dir():
            raise ConfigError(f"cannot write {path}: no such directory")
        if path.resolve() in used_paths:
            raise ConfigError(f"writing {path} would destroy an input, or another output")
        used_paths.add(path.resolve())
