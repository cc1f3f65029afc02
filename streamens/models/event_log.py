"""The log of added, pruned and recalled members: a ring buffer of events, and lifetime totals."""

from typing import Annotated, NamedTuple

import numpy as np

from streamens.jit.arrays import Int64Array, StructuredArray
from streamens.jit.compilation import jit_noinline
from streamens.storage.arrays import Stored, create_stored_dtype

EVENT_LOG_CAPACITY = 4096
PRUNE_REASONS = ("drift", "age", "error", "weight", "stale", "redundant", "custom", "bytes")
# Snapshots store indices into this tuple, so changing it needs a migration.
CAUSES = (("added", ""), ("recalled", ""), *(("pruned", reason) for reason in PRUNE_REASONS))
ADDED, RECALLED, PRUNED_FOR_DRIFT = range(3)

EVENT = create_stored_dtype(
    step=("learned_row_count", "i8"),
    created_at_row=("created_at_row", "i8"),
    error=("error", "f8"),
    cause=("cause", "u1"),
)


class MemberEventLog(NamedTuple):
    events: Annotated[StructuredArray, Stored("events")]  # event n is at index n % capacity
    totals: Annotated[Int64Array, Stored("totals")]  # (causes,)
    n_events: Annotated[Int64Array, Stored("n_events")]  # (1,)


def allocate_event_log(capacity: int = EVENT_LOG_CAPACITY) -> MemberEventLog:
    return MemberEventLog(
        np.zeros(capacity, EVENT), np.zeros(len(CAUSES), np.int64), np.zeros(1, np.int64)
    )


def record_initial_members(event_log: MemberEventLog, n_members: int) -> None:
    """Write `n_members` "added" events at step 0 to an empty log."""
    event_log.events[:n_members] = (0, 0, 0.0, ADDED)
    event_log.totals[ADDED] = event_log.n_events[0] = n_members


@jit_noinline
def record_event(
    event_log: MemberEventLog, cause: int, step: int, created_at_row: int, error: float
) -> None:
    """Insert an event in order of `step`.

    Members process a segment one after another, so events can arrive out of order.
    """
    events, index = event_log.events, int(event_log.n_events[0])
    event_log.totals[cause] += 1
    event_log.n_events[0] += 1
    oldest_index = max(index + 1 - len(events), 0)
    if oldest_index and events[index % len(events)].step > step:
        # The new event is older than every retained one, so reinsert the one it would evict.
        evicted = events[index % len(events)]
        cause, step = evicted.cause, evicted.step
        created_at_row, error = evicted.created_at_row, evicted.error
        insert_after_step = step - 1
    else:
        insert_after_step = step
    while index > oldest_index and events[(index - 1) % len(events)].step > insert_after_step:
        events[index % len(events)] = events[(index - 1) % len(events)]
        index -= 1
    event = events[index % len(events)]
    event.step, event.created_at_row, event.error, event.cause = step, created_at_row, error, cause


def move_events(source: MemberEventLog, target: MemberEventLog) -> None:
    """Move all events from `source`, whose ring buffer must not have wrapped, to `target`."""
    for event in source.events[: source.n_events[0]]:
        record_event(target, event.cause, event.step, event.created_at_row, event.error)
    source.n_events[0] = 0
