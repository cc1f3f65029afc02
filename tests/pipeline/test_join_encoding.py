"""The stored forms of pending rows and their predictions."""

import math
import random
import struct

import msgspec
import numpy as np
import pytest

from streamens.data.table import Table
from streamens.evaluation.emitted_predictions import EmittedPredictionBatch
from streamens.pipeline.join import row_encoding
from streamens.pipeline.join.prediction_encoding import decode_predictions, encode_predictions


@pytest.mark.parametrize(
    ("numeric_count", "text_count"), [(0, 0), (0, 3), (1, 0), (17, 2), (300, 1)]
)
@pytest.mark.parametrize("missing_fraction", [0, 0.2, 1])
def test_row_encoding_matches_msgpack_and_round_trips(
    numeric_count, text_count, missing_fraction, monkeypatch
):
    monkeypatch.setattr(row_encoding, "MAX_CHUNK_BYTES", 1000)
    rng = random.Random(0)
    names = [n if n % 5 == 4 else "é" * (n % 20) + str(n) for n in range(numeric_count)]
    columns = {name: [rng.gauss() for _ in range(60)] for name in names}
    columns |= {f"t{n}": rng.choices(["a", "ü" * 200, 2.5], k=60) for n in range(text_count)}
    for cells in columns.values():
        cells[:] = [None if rng.random() < missing_fraction else cell for cell in cells]
    table, rows = Table.from_columns(columns, 60), np.array(rng.sample(range(60), 40))
    weights = np.arange(40.0)
    expected = list(zip(table.to_dicts(rows), weights.tolist(), strict=True))
    payloads = row_encoding.encode_rows(table, rows, weights)
    assert payloads == list(map(msgspec.msgpack.encode, expected))
    decoded, decoded_weights = row_encoding.decode_rows(payloads, math.inf)
    assert list(zip(decoded.to_dicts(range(40)), decoded_weights, strict=True)) == expected


def encode_prediction(predicted_class, probabilities, context):
    batch = EmittedPredictionBatch(
        has_prediction=np.array([True]),
        predicted_classes=np.array([predicted_class]),
        no_change_classes=np.array([-1]),
        majority_classes=np.array([0]),
        probabilities=np.array([probabilities], np.float32),
        class_epochs=np.array([5]),
    )
    (encoded,) = encode_predictions(batch, np.array([context], np.float32))
    return encoded


def test_prediction_encoding_has_documented_layout():
    expected = struct.pack("<HI3hI4f", 2, 2, 1, -1, 0, 5, 0.25, 0.75, 2.0, 7.0)
    assert encode_prediction(1, [0.25, 0.75], [2.0, 7.0, 0.0]) == expected


def test_predictions_of_different_sizes_are_decoded_in_order_with_padding():
    decoded, contexts = decode_predictions(
        [
            encode_prediction(1, [0.25, 0.75], [2.0, 7.0]),
            encode_prediction(-1, [], [0.0]),
            b"",
            encode_prediction(0, [1.0], [3.0, 8.0, 9.0]),
        ]
    )
    assert decoded.has_prediction.tolist() == [True, True, False, True]
    assert decoded.predicted_classes.tolist() == [1, -1, -1, 0]
    assert decoded.probabilities.tolist() == [[0.25, 0.75], [0, 0], [0, 0], [1, 0]]
    assert contexts.tolist() == [[2, 7, 0], [0, 0, 0], [0, 0, 0], [3, 8, 9]]
