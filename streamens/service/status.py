"""The worker's state as other threads see it. They never access a live pipeline."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from streamens.connector_api.contracts import Messages
from streamens.pipeline.pipeline import Pipeline
from streamens.pipeline.summary import PipelineSummary

logger = logging.getLogger(__name__)

# The liveness probe fails after this long without a heartbeat, or this long of failures.
HEARTBEAT_TIMEOUT_SECONDS = 60.0
MAX_FAILURE_SECONDS = 15.0
# For this long after a prediction request, each commit's pipeline is loaded before it is needed.
PRELOAD_WINDOW_SECONDS = 60.0

# Deserializes a private copy of a shard's committed pipeline.
type PipelineLoader = Callable[[], Pipeline]


class CommittedShardView:
    """A read-only view of a shard at its last commit.

    Timestamps are Unix times. They are not persisted, so they reset when the worker restarts.
    """

    def __init__(
        self,
        summary: PipelineSummary,
        load_pipeline: PipelineLoader | None,
        previous: CommittedShardView | None,
    ) -> None:
        now = time.time()
        self.summary = summary
        self.commit_timestamp = now
        self.last_label_timestamp: float = now
        self.last_drift_timestamps: dict[str, float] = {}  # by event type
        self._last_request_time: float = -math.inf  # time.monotonic()
        if previous is not None:
            # A row that gets the default label is learned, but shows nothing about the feed.
            if _get_label_count(previous.summary) == _get_label_count(summary):
                self.last_label_timestamp = previous.last_label_timestamp
            previous_counts = previous.summary.evaluation.drift.event_counts
            self.last_drift_timestamps = previous.last_drift_timestamps | {
                event_type: now
                for event_type, count in summary.evaluation.drift.event_counts.items()
                if count > previous_counts[event_type]
            }
            self._last_request_time = previous._last_request_time
        self._load_pipeline = load_pipeline
        self._lock = threading.Lock()
        # Loading takes about as long as 40 predictions, which a request should not wait for.
        should_preload = time.monotonic() - self._last_request_time < PRELOAD_WINDOW_SECONDS
        self._pipeline = load_pipeline() if load_pipeline and should_preload else None

    def predict_records(self, messages: Messages) -> list[bytes | dict[str, str]] | None:
        """Return an encoded prediction or a rejection per record, or None without a loader."""
        if self._load_pipeline is None:
            return None
        with self._lock:
            self._pipeline = self._pipeline or self._load_pipeline()
            self._last_request_time = time.monotonic()
            return list(self._pipeline.predict_records(messages))


def _get_label_count(summary: PipelineSummary) -> int:
    return summary.join_counts["received_labels"]


@dataclass
class Status:
    """The worker replaces attributes and never mutates their values, so readers need no lock.

    `first_failure_time` and `last_heartbeat_time` are values of `time.monotonic()`.
    """

    shards: dict[str, CommittedShardView] = field(default_factory=dict)
    lags: dict[str, int] = field(default_factory=dict)  # unread messages by shard
    is_assigned: bool = False  # A standby is assigned, but has no shards.
    last_error: str | None = None  # the last error, until the worker has recovered
    first_failure_time: float | None = None
    last_heartbeat_time: float = field(
        default_factory=time.monotonic
    )  # the poll loop's last heartbeat
    failure_count: int = 0
    source_event_timestamps: dict[str, float] = field(default_factory=dict)  # Unix times, by kind
    # Receives a commit's duration, and the latency of its first record, in seconds.
    observe_commit: Callable[[float, float | None], None] = lambda duration, latency: None

    def publish_shard(
        self, shard: str, summary: PipelineSummary, load_pipeline: PipelineLoader | None
    ) -> None:
        """Replace the view of `shard`. Without `load_pipeline` it serves no predictions."""
        previous = self.shards.get(shard)
        self.shards = self.shards | {shard: CommittedShardView(summary, load_pipeline, previous)}
        if load_pipeline is not None:  # A replay reports these at its end instead.
            logged_messages = previous.summary.unmatched_settings if previous else []
            for message in summary.unmatched_settings:
                if message not in logged_messages:
                    logger.warning("%s", message, extra={"shard": shard})

    def get_seconds_since_heartbeat(self) -> float:
        """Return the seconds since the last heartbeat."""
        return time.monotonic() - self.last_heartbeat_time

    def get_failure_seconds(self) -> float:
        """Return the seconds since the first of the current failures, or 0."""
        return (
            0.0 if self.first_failure_time is None else time.monotonic() - self.first_failure_time
        )

    def get_liveness_error(self) -> str | None:
        """Return why `/healthz` fails, or None."""
        if (stalled_seconds := self.get_seconds_since_heartbeat()) > HEARTBEAT_TIMEOUT_SECONDS:
            return f"the poll loop has had no heartbeat for {stalled_seconds:.0f} s"
        return self.last_error if self.get_failure_seconds() > MAX_FAILURE_SECONDS else None

    def get_readiness_error(self) -> str | None:
        """Return why `/readyz` fails, or None."""
        return (
            self.get_liveness_error()
            or self.last_error
            or (None if self.is_assigned else "starting")
        )
