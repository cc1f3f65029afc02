"""`streamens restore`."""

from typing import Annotated

import typer

from streamens.cli import options


def restore_snapshot(
    config_path: options.CONFIG,
    snapshot: Annotated[
        str, typer.Argument(help="A snapshot, an hourly or daily copy, or a saved model.")
    ],
    shard: Annotated[str | None, typer.Option(help="Restore only this shard.")] = None,
) -> None:
    """Replace a stopped service's model with a stored one, keeping its source positions."""
    from streamens.service.application import restore_service

    for restored_shard in restore_service(config_path, snapshot, shard):
        model_version = restored_shard.pipeline.version
        print(f"Shard {restored_shard.name} will resume with model {model_version}.")
        if location := restored_shard.replaced_model_location:
            print(f"The model that it replaces is saved as {location}")
        else:
            print("It had no readable model to keep a copy of.")
