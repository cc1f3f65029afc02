"""A replay's side effects while it runs: output files, the progress bar and the HTTP server."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from streamens.cli.terminal import print_notice
from streamens.connector_api.contracts import Outputs
from streamens.pipeline.run_validation import describe_columns
from streamens.replay.runs import Hooks, Run
from streamens.replay.scenario import COMMAND_LINE
from streamens.service.config import HttpConfig
from streamens.service.status import Status
from streamens.settings import validate_table

if TYPE_CHECKING:
    from rich.progress import Progress

# The inferred column types are printed after this many rows, when they are usually stable.
PRINT_COLUMNS_AFTER_ROWS = 1000
PUBLISH_INTERVAL_SECONDS = 1.0


class _OutputWriter:
    """Writes JSON Lines files. `paths` is keyed by the field of `Outputs` that each receives."""

    def __init__(self, paths: dict[str, Path | None], exit_stack: contextlib.ExitStack) -> None:
        self._paths = {field: path for field, path in paths.items() if path}
        self._files: dict[str, BinaryIO] = {}
        self._exit_stack = exit_stack

    def write_outputs(self, outputs: Outputs) -> None:
        for field, path in self._paths.items():
            # Opened on first use, so that an invalid input does not truncate an existing file.
            if field not in self._files:
                self._files[field] = self._exit_stack.enter_context(path.open("wb"))
            self._files[field].write(b"\n".join([*getattr(outputs, field), b""]))


class _ProgressReporter:
    """Prints the column types and a progress bar, and publishes summaries to `status` if set."""

    def __init__(self, status: Status | None, exit_stack: contextlib.ExitStack) -> None:
        self._status = status
        self._exit_stack = exit_stack
        self._runs: Sequence[Run] = ()
        self._has_printed_columns = False
        self._progress_bar: Progress | None = None
        self._last_publish_time = 0.0

    def report_progress(self, runs: Sequence[Run], fraction_read: float | None) -> None:
        self._runs, row_count = runs, runs[0].pipeline.models.predicted_row_count
        if row_count >= PRINT_COLUMNS_AFTER_ROWS:
            self.print_columns_once()
        if self._has_printed_columns and sys.stderr.isatty():
            self._update_progress_bar(row_count, fraction_read)
        now = time.monotonic()
        if self._status is not None and now - self._last_publish_time >= PUBLISH_INTERVAL_SECONDS:
            self._last_publish_time = self._status.last_heartbeat_time = now
            for run in runs:
                self._status.publish_shard(run.name, run.get_summary(), None)

    def print_columns_once(self) -> None:
        if self._runs and not self._has_printed_columns:
            self._has_printed_columns = True
            for title, names in describe_columns(self._runs[0].pipeline).items():
                print_notice(f"{title}: {names}")

    def _update_progress_bar(self, row_count: int, fraction_read: float | None) -> None:
        if self._progress_bar is None:
            self._progress_bar = self._exit_stack.enter_context(_create_progress_bar())
        self._progress_bar.update(
            self._progress_bar.task_ids[0],
            completed=fraction_read or 0,
            total=None if fraction_read is None else 1.0,
            description=f"{row_count:,} rows",
        )


def _create_progress_bar() -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    progress_bar = Progress(console=Console(stderr=True), transient=True)
    progress_bar.add_task("")
    return progress_bar


@contextlib.contextmanager
def open_replay_hooks(
    output_paths: dict[str, Path | None], listen_address: str | None, pace: dict[str, float | None]
) -> Iterator[Hooks]:
    """Yield the hooks for `replay_once`. On exit, close the files and stop the server."""
    with contextlib.ExitStack() as exit_stack:
        status = None
        if listen_address is not None:
            from streamens.service.http.server import run_http_server

            status = Status(is_assigned=True)
            config = validate_table(HttpConfig, {"listen": listen_address}, COMMAND_LINE)
            exit_stack.enter_context(run_http_server(config, status))
        writer = _OutputWriter(output_paths, exit_stack)
        reporter = _ProgressReporter(status, exit_stack)
        writes_predictions = output_paths["predictions"] is not None
        yield Hooks(writer.write_outputs, reporter.report_progress, writes_predictions, pace)
        reporter.print_columns_once()
