"""The entry points of `streamens run` and `streamens restore`."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from streamens.connector_api.contracts import Assignment, Context, Sink, Source, create_connector
from streamens.errors import SnapshotError, UnavailableError
from streamens.models.persistence import restore_model
from streamens.pipeline.pipeline import Pipeline
from streamens.service.checkpoint.recovery import recover_with_model
from streamens.service.config import ServiceConfig, load_config
from streamens.service.model_settings import apply_config_overrides, requires_pickle
from streamens.service.ownership import StateOwnership
from streamens.service.shard import Shard
from streamens.service.status import HEARTBEAT_TIMEOUT_SECONDS, Status
from streamens.service.warmup import compile_kernels, load_warmup_model
from streamens.service.worker import Worker
from streamens.storage import container
from streamens.storage.snapshot_store import get_local_directory
from streamens.storage.state import State

logger = logging.getLogger(__name__)

STALLED_EXIT_STATUS = 70
# Consecutive one-second checks, so that a process that was only suspended can continue.
STALLED_CHECKS_BEFORE_EXIT = 5
ASSIGNMENT_TIMEOUT_SECONDS = 60.0
STOP_CHECK_SECONDS = 0.1


def open_source(config: ServiceConfig, config_path: Path) -> Source:
    state = config.state
    context = Context(
        config.data,
        shard_by=state.shard_by,
        state_directory=get_local_directory(state.path),
        needs_labels=state.warm_start is None,
        label_topics=config.labels.topics,
    )
    source: Source = create_connector("source", config.source, config_path, context)
    return source


def _open_connectors(config: ServiceConfig, config_path: Path) -> tuple[Source, Sink]:
    source = open_source(config, config_path)
    config.check_event_time_available(source.has_times)
    return source, create_connector("sink", config.sink, config_path, source.context, source)


def run_service(config_path: Path, stop_event: threading.Event) -> list[Pipeline]:
    """Run until the source ends or `stop_event` is set.

    Return each shard's pipeline if the source ended, and otherwise an empty list.
    """
    config = load_config(config_path)
    source, sink = _open_connectors(config, config_path)
    status = Status()
    worker = Worker(config, source, sink, status, stop_event)
    with contextlib.ExitStack() as stack:
        if config.http is not None:
            from streamens.service.http.server import run_http_server

            stack.enter_context(run_http_server(config.http, status))
        _warm_up_kernels(config, status, stop_event)
        stack.enter_context(_run_watchdog(status, config.state.give_up_after))
        worker.run()
    return [shard.pipeline for shard in worker.shards.values()] if source.finished else []


def _warm_up_kernels(config: ServiceConfig, status: Status, stop_event: threading.Event) -> None:
    """Compile the model's kernels, and exit the process with status 0 if `stop_event` is set.

    Signal handlers run only in the main thread, so it must not block in the compiler.
    """
    model = load_warmup_model(config)
    with ThreadPoolExecutor(1) as executor:
        compilation = executor.submit(compile_kernels, model)
        while wait([compilation], STOP_CHECK_SECONDS).not_done:
            status.last_heartbeat_time = time.monotonic()
            if stop_event.is_set():
                # The compiler cannot be interrupted, and no shard has been assigned yet.
                logger.info("stopped during compilation")
                os._exit(0)
    compilation.result()
    status.last_heartbeat_time = time.monotonic()


def install_stop_handlers() -> threading.Event:
    """Install handlers for SIGTERM and SIGINT, and return the event that they set."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        # `Event.set` acquires a lock that the interrupted thread may hold, so use another thread.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())
    return stop_event


@contextlib.contextmanager
def _run_watchdog(status: Status, timeout_seconds: float) -> Iterator[None]:
    """Exit the process if the worker stalls.

    A blocked call cannot be interrupted, but the supervisor can start a new process.
    """
    cancelled = threading.Event()

    def monitor_heartbeat() -> None:
        failed_checks = 0
        while not cancelled.wait(1):
            is_stalled = status.get_seconds_since_heartbeat() > max(
                timeout_seconds, HEARTBEAT_TIMEOUT_SECONDS
            )
            failed_checks = failed_checks + 1 if is_stalled else 0
            if failed_checks == STALLED_CHECKS_BEFORE_EXIT:
                logger.critical(
                    "exiting: no worker heartbeat for %.0f s", status.get_seconds_since_heartbeat()
                )
                os._exit(STALLED_EXIT_STATUS)

    threading.Thread(target=monitor_heartbeat, daemon=True).start()
    try:
        yield
    finally:
        cancelled.set()


def read_snapshot(location: str, options: dict[str, Any] | None = None) -> State:
    """Read a snapshot or saved model from a path, or from a URL with fsspec `options`."""
    if "://" not in location:
        return container.read(location)
    import fsspec

    def read_url(url: str) -> bytes:
        try:
            with fsspec.open(url, **options or {}) as file:
                return bytes(file.read())
        except Exception as error:  # fsspec file systems have no common exception class.
            is_missing_blob = isinstance(error, FileNotFoundError) and url != location
            message = f"cannot read {url}: {type(error).__name__}: {error}"
            raise (error if is_missing_blob else SnapshotError(message)) from None

    directory = location.rpartition("/")[0]
    return container.decode(
        read_url(location), location, lambda name: read_url(f"{directory}/{name}")
    )


def restore_service(config_path: Path, location: str, shard_name: str | None) -> list[Shard]:
    """Replace the service's model with the one at `location`, keeping the committed positions."""
    config = load_config(config_path)
    model_file = read_snapshot(location, config.state.options)
    source, sink = _open_connectors(config, config_path)
    try:
        requested_shard = shard_name or model_file.get("shard")
        names = _select_shards_to_restore(_wait_for_assignment(source), requested_shard, location)
        commits = {name: sink.recover_last_commit(name) for name in names}
        shards = []
        for name, commit in commits.items():
            model = apply_config_overrides(
                restore_model(model_file, location, requires_pickle(config)),
                config,
                error_prefix=f"[model] does not describe {location}",
                remedy="Change [model] to match, or restore another file",
            )
            store = config.state.open_store(name)
            recovered = recover_with_model(store, config, commit, model, model_file)
            source.seek(name, recovered.position)
            shards.append(Shard(store, config, recovered))
        StateOwnership(config, sink).replace_owner()
        Worker(config, source, sink, Status(), threading.Event()).commit(shards)
    finally:
        sink.close()
        source.close()
    return shards


def _select_shards_to_restore(
    assigned_shards: list[str], requested_shard: str | None, location: str
) -> list[str]:
    """Return the requested shard, else the one whose directory has `location`, else all."""
    parent_directory = location.rstrip("/").split("/")[-2:][0]
    if not requested_shard and parent_directory in assigned_shards:
        requested_shard = parent_directory
    if not assigned_shards or (requested_shard and requested_shard not in assigned_shards):
        raise UnavailableError(
            f"cannot restore shard {requested_shard or 'all'!r}, which is not assigned to this "
            "process; stop the workers first"
        )
    return [requested_shard] if requested_shard else assigned_shards


def _wait_for_assignment(source: Source) -> list[str]:
    deadline = time.monotonic() + ASSIGNMENT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        for item in source.poll(1, 1.0):
            if isinstance(item, Assignment) and item.final:
                return item.shards
    raise UnavailableError(f"no shard was assigned within {ASSIGNMENT_TIMEOUT_SECONDS:.0f} s")
