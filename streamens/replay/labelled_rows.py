"""Loading of a scenario's labelled rows into memory, for methods that need several passes."""

from typing import NamedTuple

import numpy as np

from streamens.data.batch import Batch
from streamens.data.batch_encoder import extend_schema
from streamens.data.schema import Schema
from streamens.data.table import ABSENT, Column, Table
from streamens.errors import ConfigError, InputError
from streamens.models.base import Model
from streamens.pipeline.decoding.decoder import RecordDecoder
from streamens.pipeline.decoding.input_schema import InputSchema
from streamens.pipeline.records import RecordBatch
from streamens.pipeline.rejections import RejectionStatistics, create_rejections
from streamens.replay.scenario import Scenario, open_input, read_to_end


class LabelledRows(NamedTuple):
    table: Table
    labels: list[object]
    rejections: list[str]  # the location and error message of each rejected record
    unlabelled_count: int  # records without a label, and label-only records


def read_labelled_rows(scenario: Scenario, model: Model, max_rows: int) -> LabelledRows:
    """Decode and validate the input as a replay with `model` does, without joining late labels."""
    if scenario.data.weight is not None:
        raise ConfigError("data.weight cannot be used, because rows are resampled uniformly")
    categorical = model.categorical or ()
    schema = Schema(categorical)
    input_schema = InputSchema(categorical_features=set(map(str, categorical)))
    decoder = RecordDecoder(scenario.data, input_schema)
    rejection_statistics = RejectionStatistics()
    rejection_messages: list[str] = []
    tables: list[Table] = []
    labels: list[object] = []
    for raw in read_to_end(open_input(scenario)):
        for records in decoder.decode(raw):
            batch = _create_training_batch(records)
            row_errors = extend_schema(schema, batch)
            rejections = create_rejections(records, row_errors)
            rejection_statistics.update(rejections)
            rejection_messages += [rejection.format_message() for rejection in rejections]
            rows = np.setdiff1d(np.flatnonzero(batch.learn), list(row_errors)).astype(np.int64)
            tables.append(records.table.take(rows))
            labels += records.labels.take(rows).to_list()
        if max(len(labels), len(rejection_messages)) > max_rows:
            break

    rejection_statistics.check_limit(decoder.record_count)
    if messages := decoder.column_tracker.describe_unmatched_names():
        raise ConfigError(". ".join(messages))
    if len(labels) > max_rows:
        raise InputError(
            f"the input has over {max_rows:,} labelled rows, which is the limit; "
            "pass a sample of it, or use `streamens replay`"
        )
    if not labels:
        raise InputError("no record has both features and a label; name its field with --label")
    unlabelled_count = decoder.record_count - len(labels) - len(rejection_messages)
    return LabelledRows(_concatenate_tables(tables), labels, rejection_messages, unlabelled_count)


def _create_training_batch(records: RecordBatch) -> Batch:
    codes = np.where(records.label_only, ABSENT, records.labels.codes)
    labels = Column(codes, records.labels.values)
    predict = np.zeros(len(records), np.bool_)
    return Batch(records.table, labels, records.weights, predict, validates_types=False)


def _concatenate_tables(tables: list[Table]) -> Table:
    """Concatenate by recursive halving, since appending one at a time takes quadratic time."""
    if len(tables) == 1:
        return tables[0]
    first_half, second_half = tables[: len(tables) // 2], tables[len(tables) // 2 :]
    return _concatenate_tables(first_half).concatenate_with(_concatenate_tables(second_half))
