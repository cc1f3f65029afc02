"""The ids of records that have none, made from their positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamens.jit.arrays import BoolArray
from streamens.pipeline.records import POSITION_ID_PREFIX, RecordBatch


def find_present_ids(ids: Sequence[Any]) -> BoolArray:
    missing_count = ids.count(None)
    if missing_count in (0, len(ids)):
        return np.full(len(ids), not missing_count)
    return np.array([record_id is not None for record_id in ids], np.bool_)


class IdGenerator:
    """Names a record by its location or its number. Among real ids, a number gets a prefix."""

    def __init__(self) -> None:
        self.has_records_with_ids = False

    def fill_missing_ids(
        self, records: RecordBatch, first_number: int, id_from_location: bool, has_id_column: bool
    ) -> None:
        """Set the missing `ids` and `join_keys`. `has_id_column` tells of ids in later records."""
        has_real_id = records.has_id & ~records.label_only
        has_real_id[list(records.table.row_errors)] = False
        needs_prefix = np.logical_or.accumulate(has_real_id) | self.has_records_with_ids
        self.has_records_with_ids |= bool(has_real_id.any())
        ids, rows = records.ids, np.flatnonzero(~records.has_id).tolist()
        if id_from_location:
            for row in rows:
                ids[row] = records.get_source(row).location
        elif len(rows) == len(ids) and not (has_id_column or self.has_records_with_ids):
            ids[:] = range(first_number, first_number + len(ids))
        elif rows:
            records.join_keys = list(ids)
            for row in rows:
                number = records.join_keys[row] = first_number + row
                is_prefixed = has_id_column or needs_prefix[row]
                ids[row] = f"{POSITION_ID_PREFIX}{number}" if is_prefixed else number
