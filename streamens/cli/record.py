"""`streamens record`."""

from pathlib import Path
from typing import Annotated

import typer

from streamens.cli import options


def record_messages(
    config_path: options.CONFIG,
    output: Annotated[
        Path, typer.Argument(help="The recording. It is compressed if it ends in .gz or .zst.")
    ],
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep reading new messages until Ctrl-C.")
    ] = False,
    since: Annotated[
        str | None,
        typer.Option(metavar="12h", help="Start at messages of this age (Kafka only)."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after N messages.")
    ] = None,
) -> None:
    """Record the messages of the config's source, without affecting the service."""
    from streamens.replay.recorder import record_source
    from streamens.service.application import install_stop_handlers

    message_count = record_source(
        config_path, output, install_stop_handlers(), follow, since, limit
    )
    print(f"Recorded {message_count:,} messages in {output}.")
