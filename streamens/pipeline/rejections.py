"""Rejected records, their statistics, and the limit on their rate."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from streamens.errors import BadRecordError, InputError
from streamens.pipeline.records import RecordBatch, RecordSource
from streamens.storage.state import State

MAX_REJECTED_FRACTION = 0.01


class Rejection(NamedTuple):
    source: RecordSource
    error: BadRecordError

    def format_message(self) -> str:
        return f"{self.source.location}: {self.error}"

    def to_dict(self) -> dict[str, str]:
        """Return the documented JSON object."""
        return {
            "position": self.source.location,
            "reason": self.error.reason,
            "message": self.error.message,
            "record": self.source.text,
        }


def create_rejections(
    records: RecordBatch, errors: Mapping[int, BadRecordError]
) -> list[Rejection]:
    """Return a rejection for each record index in `errors`, in input order."""
    return [Rejection(records.get_source(index), errors[index]) for index in sorted(errors)]


class RejectionStatistics:
    """The number of rejections and the first one's message, by reason."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first_examples: dict[str, str] = {}

    def update(self, rejections: Iterable[Rejection]) -> None:
        for rejection in rejections:
            reason = rejection.error.reason
            self.counts[reason] += 1
            if reason not in self.first_examples:
                self.first_examples[reason] = rejection.format_message()

    def check_limit(self, record_count: int, quote_values: bool = True) -> None:
        """Raise `InputError` if over `MAX_REJECTED_FRACTION` of `record_count` were rejected.

        Without `quote_values`, the error omits the example's message, which can quote the record.
        """
        rejected_count = self.counts.total()
        if rejected_count > MAX_REJECTED_FRACTION * record_count:
            reason, count = self.counts.most_common(1)[0]
            example = self.first_examples[reason]
            if not quote_values:
                example = f"{example.partition(': ')[0]}; see the sink's rejected output"
            raise InputError(
                f"{rejected_count} of {record_count} records were rejected, which is over "
                f"{MAX_REJECTED_FRACTION:.0%}; the most frequent reason ({count}) is {reason}, "
                f"first at {example}"
            )

    def get_state(self) -> State:
        return {"counts": self.counts, "first_examples": self.first_examples}

    def restore_state(self, state: State) -> None:
        self.counts = Counter(state["counts"])
        self.first_examples = dict(state["first_examples"])
