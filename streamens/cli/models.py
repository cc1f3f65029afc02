"""`streamens models`."""

import inspect
import re
from typing import Annotated

import typer

from streamens.cli.terminal import print_table
from streamens.models.registry import DEFAULT_MODEL, MODELS, make


def describe_models(
    name: Annotated[
        str | None, typer.Argument(help="Describe this model and its parameters.")
    ] = None,
) -> None:
    """List the models, or describe one."""
    if name is None:
        _print_model_list()
    else:
        _print_model_details(name)


def _print_model_list() -> None:
    rows = [
        [
            f"{name} (default)" if name == DEFAULT_MODEL else name,
            (model_class.__doc__ or "").partition("\n")[0],
        ]
        for name, model_class in MODELS.items()
    ]
    print_table(["model", "description"], rows)


def _print_model_details(name: str) -> None:
    model = make(name)
    docstring = inspect.cleandoc(model.__doc__ or "")
    print(docstring.partition("\nParameters\n")[0].partition("\nExamples\n")[0], end="\n\n")
    descriptions = _parse_parameter_descriptions(type(model))
    rows = [
        [parameter, repr(default), descriptions.get(parameter, "")]
        for parameter, default in model.get_parameters().items()
    ]
    print_table(["parameter", "default", "description"], rows)


def _parse_parameter_descriptions(model_class: type) -> dict[str, str]:
    """Return the entries of the "Parameters" docstring sections of a class and its bases."""
    descriptions = {}
    for base in reversed(model_class.__mro__):
        section = inspect.cleandoc(base.__doc__ or "").partition("Parameters\n----------\n")[2]
        for names, text in re.findall(r"^(\w[\w, ]*)\n((?: {4}.*\n?)+)", section, re.MULTILINE):
            descriptions.update(dict.fromkeys(names.split(", "), " ".join(text.split())))
    return descriptions
