"""The batch of validated records that the decoder passes to the later stages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamens.data.table import Column, Table
from streamens.jit.arrays import BoolArray, Float64Array, Int64Array
from streamens.pipeline.label_aliases import LabelAliases

# Precedes the number of a record without an id, in a stream in which other records have ids.
POSITION_ID_PREFIX = "#"


class RecordSource(NamedTuple):
    """Where a record came from, such as "rows.csv:12", and its raw text, possibly truncated."""

    location: str
    text: str


@dataclass
class RecordBatch:
    """Records in input order. For those in `table.row_errors`, all other values are undefined.

    Attributes
    ----------
    table : the features
    ids : each record's id, or else one made from its position
    join_keys : what labels are joined on; the ids, unless a replay delays the labels
    has_id : (records,). The join key is an id from the input, and was not generated.
    label_only : (records,). The record is a label, whatever the join's state.
    learn_only : (records,). The record is learned without being predicted.
    times : (records,). Event times in seconds since the epoch, or NaN.
    label_aliases : the aliases by which `labels` were normalized
    get_source : returns the source of the record at an index; computed only for rejections
    feature_error_rows : the records in `table.row_errors` of which only a feature is invalid
    label_times : (records,). The values of `data.label_time`, if it is set; NaN where missing.
    partitions : the name of each record's partition, if the join needs it and the source has any
    """

    table: Table
    ids: list[Any]
    join_keys: list[Any]
    has_id: BoolArray
    labels: Column
    label_only: BoolArray
    learn_only: BoolArray
    times: Float64Array
    weights: Float64Array
    label_aliases: LabelAliases
    get_source: Callable[[int], RecordSource]
    feature_error_rows: list[int] = field(default_factory=list)
    label_times: Float64Array | None = None
    partitions: list[str] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def select_rows(self, rows: Int64Array) -> RecordBatch:
        """Return the records at the indices `rows`, which may repeat."""
        indices = rows.tolist()

        def take_items[Item](items: list[Item]) -> list[Item]:
            return list(map(items.__getitem__, indices))

        return RecordBatch(
            table=self.table.take(rows),
            ids=take_items(self.ids),
            join_keys=take_items(self.join_keys),
            has_id=self.has_id[rows],
            labels=self.labels.take(rows),
            label_only=self.label_only[rows],
            learn_only=self.learn_only[rows],
            times=self.times[rows],
            weights=self.weights[rows],
            label_aliases=self.label_aliases,
            get_source=lambda row: self.get_source(indices[row]),
            feature_error_rows=np.flatnonzero(np.isin(rows, self.feature_error_rows)).tolist(),
            label_times=None if self.label_times is None else self.label_times[rows],
            partitions=self.partitions and take_items(self.partitions),
        )
