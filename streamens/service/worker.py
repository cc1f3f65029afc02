"""The service loop: poll, process, commit, and recover the last commit after a failure."""

import functools
import logging
import threading
import time
from collections.abc import Iterable, Sequence

from streamens.connector_api.contracts import Assignment, Delivery, Sink, Source
from streamens.errors import UnavailableError
from streamens.pipeline.run_validation import describe_columns
from streamens.pipeline.summary import build_summary
from streamens.service.batch_size import AdaptiveBatchSize
from streamens.service.checkpoint.contents import load_prediction_pipeline
from streamens.service.checkpoint.recovery import recover_state
from streamens.service.commit_size import AdaptiveCommitSize
from streamens.service.config import ServiceConfig
from streamens.service.ownership import StateOwnership
from streamens.service.shard import Shard
from streamens.service.status import Status

logger = logging.getLogger(__name__)

MAX_BUFFERED_OUTPUTS = 200_000
MAX_BUFFERED_BYTES = 64 << 20
POLL_TIMEOUT_SECONDS = 0.2
MAX_RETRY_DELAY_SECONDS = 5.0
# Kafka deletes the offsets of a consumer group that commits nothing for a week.
IDLE_COMMIT_INTERVAL_SECONDS = 3600.0


class Worker:
    """Processes the shards that `source` assigns, and commits them to `sink`."""

    def __init__(
        self,
        config: ServiceConfig,
        source: Source,
        sink: Sink,
        status: Status,
        stop_event: threading.Event,
    ) -> None:
        self.shards: dict[str, Shard] = {}
        self._config = config
        self._source = source
        self._sink = sink
        self._status = status
        self._stop_event = stop_event
        self._batch_size = AdaptiveBatchSize()
        self._commit_size = AdaptiveCommitSize()
        self._ownership = StateOwnership(config, sink)
        self._logged_columns: dict[str, dict[str, str]] = {}  # by shard
        self._dirty_shards: set[str] = set()
        self._last_commit_time = time.monotonic()
        self._first_uncommitted_time: float | None = None

    def run(self) -> None:
        """Process records until the source ends or the stop event is set, then commit."""
        status = self._status
        try:
            while True:
                try:
                    self._run_poll_loop()
                    return
                except UnavailableError as error:
                    self._record_failure(error)
                self._disconnect_all()
                self._assign_shards([])
                status.is_assigned = False
                retry_delay = min(0.2 + status.get_failure_seconds() / 4, MAX_RETRY_DELAY_SECONDS)
                if self._stop_event.wait(retry_delay):
                    return
        finally:
            self._disconnect_all()

    def _record_failure(self, error: UnavailableError) -> None:
        """Update the status, and raise if failures have lasted over `state.give_up_after`."""
        status = self._status
        status.last_error, status.failure_count = str(error), status.failure_count + 1
        status.first_failure_time = status.first_failure_time or time.monotonic()
        if status.get_failure_seconds() > self._config.state.give_up_after:
            message = f"giving up after {status.get_failure_seconds():.0f} s: {error}"
            raise UnavailableError(message) from error
        logger.error("going back to the last commit: %s", error)

    def _clear_failure(self) -> None:
        if self._status.last_error is not None:
            logger.info("recovered from the failure")
            self._status.last_error = self._status.first_failure_time = None

    def _run_poll_loop(self) -> None:
        status, commit_interval = self._status, self._config.state.commit_every
        # After a failure of the last commit, a finished source must be assigned and read again.
        while not (self._stop_event.is_set() or (self._source.finished and status.is_assigned)):
            status.last_heartbeat_time = now = time.monotonic()
            timeout = POLL_TIMEOUT_SECONDS
            if self._dirty_shards:
                timeout = min(max(self._last_commit_time + commit_interval - now, 0.0), timeout)
            max_records = min(self._batch_size.max_records, self._commit_size.remaining_count or 1)
            for item in self._source.poll(max_records, timeout):
                if isinstance(item, Assignment):
                    self._assign_shards(item.shards)
                    status.is_assigned = item.final
                else:
                    self._process_delivery(item)
            self._buffer_source_events(self.shards.values())
            lags = {name: self._source.get_lag(name) for name in self.shards}
            status.lags = {name: lag for name, lag in lags.items() if lag is not None}

            seconds_since_commit = time.monotonic() - self._last_commit_time
            if seconds_since_commit > IDLE_COMMIT_INTERVAL_SECONDS:
                self._dirty_shards.update(self.shards)
            if seconds_since_commit >= commit_interval or self._are_buffers_full():
                self._commit_dirty_shards()
                # An idle worker makes no commit that would show that a failure has ended.
                is_idle = status.is_assigned and not self._dirty_shards
                if is_idle and seconds_since_commit > 2 * MAX_RETRY_DELAY_SECONDS:
                    self._clear_failure()
        self._commit_dirty_shards()

    def _assign_shards(self, names: list[str]) -> None:
        """Discard all uncommitted state, and recover the shards `names` from their commits."""
        self.shards, self._dirty_shards, self._status.shards = {}, set(), {}
        self._last_commit_time, self._first_uncommitted_time = time.monotonic(), None
        self._commit_size.message_count = 0
        self._sink.close()
        for name in names:
            self._status.last_heartbeat_time = time.monotonic()
            self._recover_shard(name)

    def _recover_shard(self, name: str) -> None:
        commit = self._sink.recover_last_commit(name)
        self._ownership.check_owner()
        store = self._config.state.open_store(name)
        recovered = recover_state(store, self._config, commit)
        # Only a service that can recover from a path without a recorded owner may claim it.
        self._ownership.claim_path()
        shard = self.shards[name] = Shard(store, self._config, recovered)
        if recovered.used_fallback:
            self._source.seek(name, recovered.position, commit.position)
            self._dirty_shards.add(name)
        else:
            self._source.seek(name, recovered.position)
        if commit.snapshots:
            self._publish_status(shard)
        else:
            # Without this initial commit, lost offsets would later look like a first start.
            self.commit([shard])
        logger.info("took over", extra={"shard": name, "model_version": shard.pipeline.version})

    def _process_delivery(self, delivery: Delivery) -> None:
        shard = self.shards[delivery.shard]
        self._first_uncommitted_time = self._first_uncommitted_time or time.monotonic()
        with self._batch_size.measure_batch(len(delivery.records)):
            output = shard.pipeline.process_input(delivery.records)
            if not delivery.repeated:  # The outputs of repeated records are already committed.
                shard.buffer_output(output)
                self._commit_size.message_count += len(delivery.records)
        self._dirty_shards.add(shard.name)

    def _buffer_source_events(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            for event in self._source.pop_events(shard.name):
                shard.buffer_source_event(event)
                self._dirty_shards.add(shard.name)
                timestamps = self._status.source_event_timestamps
                self._status.source_event_timestamps = timestamps | {event.kind: time.time()}

    def _are_buffers_full(self) -> bool:
        if not self._commit_size.remaining_count:
            return True
        buffers = [
            buffer
            for shard in self.shards.values()
            for buffer in (shard.outputs.predictions, shard.outputs.rejected)
            if buffer
        ]
        output_count = sum(map(len, buffers))
        estimated_bytes = sum(len(buffer) * len(buffer[-1]) for buffer in buffers)
        return output_count >= MAX_BUFFERED_OUTPUTS or estimated_bytes >= MAX_BUFFERED_BYTES

    def _commit_dirty_shards(self) -> None:
        names = sorted(name for name in self._dirty_shards if not self._source.is_repeating(name))
        if names:
            self.commit([self.shards[name] for name in names])
            self._dirty_shards.difference_update(names)
            self._clear_failure()

    def commit(self, shards: Sequence[Shard]) -> None:
        """Checkpoint `shards`. After a crash before step 2 ends, the previous commit is valid."""
        start_time = time.monotonic()
        self._ownership.claim_path()
        self._source.prepare_commit()
        self._buffer_source_events(shards)
        # 1. Write each snapshot durably, under a new name.
        commits = {}
        try:
            for shard in shards:
                commit = shard.write_snapshot(self._source.get_position(shard.name))
                commits[shard.name] = (commit, shard.outputs)
        except UnavailableError:
            for shard in shards:
                shard.writer.delete_uncommitted_files()
            raise
        # 2. Commit the outputs, the position and that name atomically.
        for shard in shards:
            shard.writer.mark_commit_started()
        with self._commit_size.measure_commit():
            self._sink.commit(commits)
        # 3. Publish the committed state, and delete the files that it no longer needs.
        for shard in shards:
            shard.log_outputs()
            self._log_changed_columns(shard)
            self._publish_status(shard)
            shard.clear_outputs()
            shard.apply_retention()
        now, first_record_time = time.monotonic(), self._first_uncommitted_time
        # Even with slow storage, leave half a commit interval for processing records.
        self._last_commit_time = max(start_time, now - self._config.state.commit_every / 2)
        self._status.observe_commit(now - start_time, first_record_time and now - first_record_time)
        self._first_uncommitted_time = None

    def _publish_status(self, shard: Shard) -> None:
        load_pipeline = functools.partial(
            load_prediction_pipeline, shard.snapshot_data, shard.name, self._config
        )
        self._status.publish_shard(shard.name, build_summary(shard.pipeline), load_pipeline)

    def _log_changed_columns(self, shard: Shard) -> None:
        columns = describe_columns(shard.pipeline)
        if columns and columns != self._logged_columns.get(shard.name):
            self._logged_columns[shard.name] = columns
            logger.info("columns", extra={"shard": shard.name, "columns": columns})

    def _disconnect_all(self) -> None:
        self._status.last_heartbeat_time = time.monotonic()
        try:
            self._sink.close()
        finally:
            self._source.close()
