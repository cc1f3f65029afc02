"""Typed events: drift alarms, ensemble membership changes and service notifications."""

import enum
from typing import Any, NamedTuple


class EventCategory(enum.Enum):
    DRIFT = enum.auto()
    MEMBER = enum.auto()
    SERVICE = enum.auto()


class Event(NamedTuple):
    """An event located in the stream.

    Attributes
    ----------
    kind : the documented event name, such as "accuracy_drift"
    row : the index of the last row that was predicted when the event occurred
    time : seconds since the epoch; event time if the record has one, otherwise wall time
    details : the JSON fields that are specific to `kind`
    """

    category: EventCategory
    kind: str
    row: int
    time: float
    details: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the documented JSON object."""
        return {"event": self.kind, **self.details, "row": self.row, "time": self.time}


class BatchEvent(NamedTuple):
    """An event located only by `offset`, the index of its row in the current batch."""

    kind: str
    offset: int
    details: dict[str, Any]
    category: EventCategory = EventCategory.DRIFT
