"""The command line. Commands import their dependencies when they run, to keep start-up fast."""

import atexit
import gc
import logging
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from streamens.cli import demo, estimate, inspect, models, publish, record, replay, restore, run
from streamens.cli.terminal import escape_control_characters
from streamens.errors import StreamensError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.run_demo)
app.command("replay")(replay.replay_input)
app.command("run")(run.start_service)
app.command("restore")(restore.restore_snapshot)
app.command("record")(record.record_messages)
app.command("publish")(publish.publish_input)
app.command("estimate")(estimate.estimate_model_error)
app.command("inspect")(inspect.inspect_snapshot)
app.command("models")(models.describe_models)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(metadata.version("streamens"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """A classifier that keeps learning from a stream."""


def main() -> None:
    """Run the command line. A user error exits with status 1 and a one-line message."""
    logging.basicConfig(format="%(message)s")
    # Batches allocate many short-lived acyclic objects, so frequent collections would free nothing.
    gc.set_threshold(100_000, 20, 100)
    atexit.register(gc.freeze)  # Skips the final collection, which takes 10% of a short run.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except StreamensError as error:
        sys.exit(f"error: {escape_control_characters(str(error))}")
    except BrokenPipeError:
        # Redirect stdout, or flushing it at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {escape_control_characters(prefix)}{error.strerror or error}")
