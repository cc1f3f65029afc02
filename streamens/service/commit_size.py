"""The limit on the size of a commit, which adapts to the throughput of the sink."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from streamens.errors import UnavailableError

logger = logging.getLogger(__name__)

# Growth is gradual, because a quota lets a short burst pass at full speed.
SHRINK_FACTOR, MAX_GROWTH_FACTOR = 8, 2
TARGET_COMMIT_SECONDS = 10.0


class AdaptiveCommitSize:
    """Limits the messages per commit after a failure, or a retry would time out in the same way.

    Attributes
    ----------
    message_count : the input messages whose outputs are buffered
    max_messages : the `message_count` at which the worker must commit
    """

    def __init__(self) -> None:
        self.message_count = 0
        self.max_messages = sys.maxsize

    @property
    def remaining_count(self) -> int:
        return max(self.max_messages - self.message_count, 0)

    @contextlib.contextmanager
    def measure_commit(self) -> Iterator[None]:
        """Time the sink's commit of the buffered outputs, and adjust `max_messages`."""
        message_count, self.message_count = self.message_count, 0
        start_time = time.monotonic()
        try:
            yield
        except UnavailableError:
            # A slow link causes several kinds of error. After any other failure, the next commits
            # are fast and raise the limit again.
            if message_count:
                self.max_messages = max(message_count // SHRINK_FACTOR, 1)
                logger.warning("shrinking commits", extra={"max_messages": self.max_messages})
            raise
        seconds = max(time.monotonic() - start_time, TARGET_COMMIT_SECONDS / MAX_GROWTH_FACTOR)
        affordable_count = int(message_count * TARGET_COMMIT_SECONDS / seconds)
        self.max_messages = max(self.max_messages, affordable_count)
