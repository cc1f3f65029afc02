"""Reading Parquet files in batches of rows."""

from collections.abc import Iterator
from typing import Any, override

import numpy as np
import pyarrow
import pyarrow.parquet

from streamens.connector_api import (
    SAMPLE_ROWS,
    BadRecordError,
    Columns,
    DataConfig,
    TableProfile,
    find_numeric_candidates,
    flatten_record,
    infer_profile,
)
from streamens_connectors.files.arrow_arrays import convert_float_columns
from streamens_connectors.files.lines import IncompleteFileError, LineLocations
from streamens_connectors.files.readers import FilePosition, FileReader, compute_parquet_fingerprint
from streamens_connectors.files.tabular import validate_column_names

BATCH_ROWS = 4096
PANDAS_INDEX_PREFIX = "__index_level_"


class ParquetReader(FileReader):
    def __init__(self, path: str, position: FilePosition, data: DataConfig) -> None:
        self._position = position
        self._path = path
        try:
            self._file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        except (pyarrow.ArrowException, OSError) as error:
            raise self._translate_error(error) from None
        names = self._file.schema_arrow.names
        validate_column_names(names, path)
        self._column_names = [name for name in names if not name.startswith(PANDAS_INDEX_PREFIX)]
        self._profile = TableProfile(self._column_names)
        self._array_columns: set[str] = set()  # the columns that may be delivered as NumPy arrays
        first_batch = next(self._iter_batches(0), None)
        if first_batch is not None:
            sample = self._convert_batch(first_batch.slice(0, SAMPLE_ROWS), 0).cells
            self._profile = infer_profile(sample, data, path, None)
            self._array_columns = set(find_numeric_candidates(self._profile, data))
        position.fingerprint = compute_parquet_fingerprint(path)
        self._batches = self._iter_batches(position.offset)

    def _translate_error(self, error: Exception) -> IncompleteFileError:
        return IncompleteFileError(f"cannot read {self._path}: {' '.join(str(error).split())}")

    def _iter_batches(self, skipped_rows: int) -> Iterator[Any]:
        metadata = self._file.metadata
        for group in range(metadata.num_row_groups):
            if skipped_rows >= metadata.row_group(group).num_rows:
                skipped_rows -= metadata.row_group(group).num_rows
                continue
            try:
                for batch in self._file.iter_batches(
                    BATCH_ROWS, [group], self._column_names, use_threads=False
                ):
                    if skipped_rows < len(batch):
                        yield batch.slice(skipped_rows)
                    skipped_rows = max(skipped_rows - len(batch), 0)
            except (pyarrow.ArrowException, OSError) as error:
                raise self._translate_error(error) from None

    @override
    def read_batch(
        self, max_records: int, is_complete: bool, stop_offset: int | None
    ) -> Columns | None:
        first_row = self._position.offset
        if stop_offset is not None and first_row >= stop_offset:
            return None
        batch = next(self._batches, None)
        if batch is None:
            return None
        batch = batch.slice(0, None if stop_offset is None else stop_offset - first_row)
        self._position.offset += len(batch)
        return self._convert_batch(batch, first_row)

    def _convert_batch(self, batch: Any, first_row: int) -> Columns:
        locations = LineLocations(self._path, range(first_row + 1, first_row + 1 + len(batch)))
        if not any(pyarrow.types.is_nested(field.type) for field in batch.schema):
            cells = {
                name.strip(): _convert_column(column, name.strip() in self._array_columns)
                for name, column in zip(batch.schema.names, batch.columns, strict=True)
            }
            return Columns(cells, locations, self._profile)
        records, row_errors = [], {}
        for row, record in enumerate(batch.to_pylist()):
            try:
                records.append(flatten_record(record))
            except BadRecordError as error:
                records.append({})
                row_errors[row] = error
        names = dict.fromkeys(name for record in records for name in record)
        cells = {name: [record.get(name) for record in records] for name in names}
        return Columns(cells, locations, self._profile, row_errors)

    @override
    def get_progress(self) -> float:
        return self._position.offset / max(int(self._file.metadata.num_rows), 1)

    @override
    def close(self) -> None:
        self._file.close()


def _convert_column(column: Any, allow_array: bool) -> Any:
    """Return an Arrow column as a list, or as a NumPy array if it is numeric and `allow_array`."""
    if pyarrow.types.is_timestamp(column.type):  # `datetime` cannot hold nanoseconds.
        column = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    if pyarrow.types.is_decimal(column.type) or pyarrow.types.is_float16(column.type):
        column = column.cast(pyarrow.float64())
    if pyarrow.types.is_floating(column.type):
        batch = pyarrow.RecordBatch.from_arrays([column], ["values"])
        values = convert_float_columns(batch)["values"].astype(np.float64)
        return values if allow_array else values.tolist()
    if allow_array and pyarrow.types.is_integer(column.type) and not column.null_count:
        return np.from_dlpack(column)
    return column.to_pylist()
