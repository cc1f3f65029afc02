"""The number of records to request in each poll."""

import contextlib
import time
from collections.abc import Iterator

MIN_RECORDS, INITIAL_RECORDS, MAX_RECORDS = 1, 256, 8192
TARGET_BATCH_SECONDS = 0.1


class AdaptiveBatchSize:
    """Keeps batches near `TARGET_BATCH_SECONDS`, so that a slow model commits and stops on time."""

    def __init__(self) -> None:
        self.max_records = INITIAL_RECORDS

    @contextlib.contextmanager
    def measure_batch(self, record_count: int) -> Iterator[None]:
        """Time the processing of `record_count` records, and adjust `max_records`."""
        start_time = time.perf_counter()
        yield
        seconds = time.perf_counter() - start_time
        if seconds > 2 * TARGET_BATCH_SECONDS:
            # Shrink by a fixed factor only, since one slow batch may be due to compilation.
            self.max_records = max(self.max_records // 4, MIN_RECORDS)
        elif seconds < TARGET_BATCH_SECONDS / 2 and 2 * record_count >= self.max_records:
            self.max_records = min(self.max_records * 2, MAX_RECORDS)
