"""The stored form of a pending row: MessagePack of `[{name: value}, weight]`."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from streamens.data.schema import Row
from streamens.data.table import ABSENT, Column, Table
from streamens.data.values import FeatureName
from streamens.jit.arrays import Float64Array, Int64Array

encode_value = msgspec.msgpack.Encoder().encode
decode_value = msgspec.msgpack.Decoder().decode

MAX_CHUNK_BYTES = 1 << 20
# MessagePack type markers.
_ARRAY_OF_TWO, _FIXMAP, _MAP_16, _FLOAT_64 = b"\x92", 0x80, b"\xde", b"\xcb"


def encode_rows(table: Table, rows: Int64Array, weights: Float64Array) -> list[bytes]:
    """Encode the `rows` of `table`, with one of `weights` each, omitting missing values.

    It works by column, because building a dict for each row costs more than learning the row.
    """
    numbers = table.numbers[rows]
    value_counts = np.count_nonzero(~np.isnan(numbers), axis=1)
    map_entries = [list(_encode_numbers(table.number_names, numbers))] if numbers.size else []
    for name, column in table.texts.items():
        codes = column.codes[rows]
        value_counts += codes != ABSENT
        distinct_codes, indices = np.unique(codes, return_inverse=True)
        key = encode_value(name)
        distinct_entries = [
            b"" if code == ABSENT else key + encode_value(column.values[code])
            for code in distinct_codes
        ]
        map_entries.append(Column(indices, distinct_entries).to_list())
    counts = Column.from_values(value_counts.tolist())
    headers = Column(counts.codes, list(map(_encode_row_header, counts.values))).to_list()
    encoded_weights = map(encode_value, weights.tolist())
    return list(map(b"".join, zip(headers, *map_entries, encoded_weights, strict=True)))


def _encode_row_header(value_count: int) -> bytes:
    if value_count < 16:
        return _ARRAY_OF_TWO + bytes([_FIXMAP + value_count])
    return _ARRAY_OF_TWO + _MAP_16 + value_count.to_bytes(2)


def _encode_numbers(names: Sequence[FeatureName], numbers: Float64Array) -> Iterator[bytes]:
    """Yield, for each row of `numbers`, the map entries of its non-NaN values."""
    keys = [encode_value(name) + _FLOAT_64 for name in names]
    entry_sizes = np.array([len(key) + 8 for key in keys], np.int64)
    template = np.frombuffer(b"".join(key + bytes(8) for key in keys), np.uint8)
    row_size = len(template)
    chunk_rows = max(MAX_CHUNK_BYTES // row_size, 1)
    for start in range(0, len(numbers), chunk_rows):
        chunk = numbers[start : start + chunk_rows]
        buffer = np.tile(template, (len(chunk), 1))
        # This view has a float at every byte offset, so one assignment fills the unaligned values.
        floats = np.ndarray((len(chunk), row_size - 7), ">f8", buffer, strides=(row_size, 1))
        floats[:, entry_sizes.cumsum() - 8] = chunk
        is_present = ~np.isnan(chunk)
        if not is_present.all():
            buffer = buffer[is_present.repeat(entry_sizes, axis=1)]
        data = buffer.tobytes()
        offsets = [0, *(is_present @ entry_sizes).cumsum().tolist()]
        yield from [data[begin:end] for begin, end in itertools.pairwise(offsets)]


def decode_features(payload: bytes) -> Row:
    features: Row = decode_value(payload)[0]
    return features


def decode_rows(
    payloads: Sequence[bytes], max_feature_count: float
) -> tuple[Table, Float64Array] | None:
    """Return the features and weights of one or more rows, or None if they have too many names."""
    features, weights = zip(*map(decode_value, payloads), strict=True)
    if len(set().union(*features)) > max_feature_count:
        return None
    return Table.from_dicts(features), np.array(weights)
