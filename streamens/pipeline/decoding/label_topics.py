"""The records of `[labels] topics`, each of which is a label."""

from collections.abc import Sequence

import numpy as np

from streamens.codecs.text_values import MISSING_LABELS
from streamens.data.values import Label
from streamens.errors import BadRecordError
from streamens.jit.arrays import BoolArray
from streamens.pipeline.decoding.fields import Cells, RowErrors, reject_rows


def find_label_topic_records(partitions: Sequence[str], topics: Sequence[str]) -> BoolArray:
    """Return which of `partitions`, each "TOPIC/PARTITION", belong to one of `topics`."""
    matches = {name for name in set(partitions) if name.rpartition("/")[0] in topics}
    return np.fromiter(map(matches.__contains__, partitions), np.bool_, len(partitions))


def fill_missing_labels(
    cells: Cells | None, is_from_label_topic: BoolArray, value: Label | None
) -> Cells | None:
    """Return the label `cells`, with `value` for each record of a label topic that has none."""
    if value is None:
        return cells
    filled: list[object] = [None] * len(is_from_label_topic) if cells is None else list(cells)
    for row in np.flatnonzero(is_from_label_topic).tolist():
        if filled[row] is None or str(filled[row]).strip().lower() in MISSING_LABELS:
            filled[row] = value
    return filled


def reject_incomplete_labels(
    is_from_label_topic: BoolArray, has_id: BoolArray, has_label: BoolArray, row_errors: RowErrors
) -> None:
    error = BadRecordError("bad_id", "a record of [labels] topics needs an id; see [data] id")
    reject_rows(is_from_label_topic & ~has_id, error, row_errors)
    error = BadRecordError(
        "bad_label", "a record of [labels] topics needs a label, unless [labels] value is set"
    )
    reject_rows(is_from_label_topic & ~has_label, error, row_errors)
