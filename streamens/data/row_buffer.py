"""A reusable single-row block, for `learn_one` and `predict_proba_one`."""

import math
import operator
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamens.data.block import Block
from streamens.data.schema import Row, Schema
from streamens.data.values import MAX_MAGNITUDE, FeatureName


class RowBuffer:
    """A single-row block for the schema's current features and classes, with array views."""

    def __init__(self, schema: Schema) -> None:
        names = schema.names
        self.block = Block(
            X=np.zeros((1, len(names))),
            categorical=schema.get_categorical_mask(),
            y=np.zeros(1, np.int64),
            w=np.ones(1),
            predict=np.zeros(1, np.bool_),
            probabilities=np.zeros((1, len(schema.classes))),
        )
        # Scalar access through a memoryview is several times faster than through an array.
        self.y: Any = self.block.y.data
        self.w: Any = self.block.w.data
        self.predict: Any = self.block.predict.data
        self.probabilities: Any = self.block.probabilities[0].data

        self._schema = schema
        self._feature_version = schema.feature_version
        self._n_features = len(names)
        self._codes = list(schema.codes.items())
        self._row = self.block.X[0]
        self._row_values = self._row.data
        self._values: Any = ()
        self._record_class = schema.class_dictionary.record_row
        self._pack_into = struct.Struct(f"{len(names)}d").pack_into
        self._get_values: Any = (
            operator.itemgetter(*names) if len(names) > 1 else lambda x: [x[name] for name in names]
        )

    def matches_schema(self) -> bool:
        """Return whether the schema still has this buffer's features and class count."""
        schema = self._schema
        has_same_classes = len(self.probabilities) == len(schema.classes)
        return has_same_classes and self._feature_version == schema.feature_version

    def try_fill_from_dict(self, x: Mapping[FeatureName, Any]) -> bool:
        """Encode `x` on the fast path, or return False if it needs full validation.

        The fast path takes a dict with exactly the schema's features, in which every value is a
        number within `MAX_MAGNITUDE` or a category that the schema already has.
        """
        if type(x) is not dict or len(x) != self._n_features:
            return False
        try:
            values = self._get_values(x)
            if self._codes:
                self._values = values = list(values)
                for column, codes in self._codes:
                    values[column] = codes[values[column]]
            # One `hypot` call raises on non-numbers and detects NaN and out-of-range values.
            if not math.hypot(*values) <= MAX_MAGNITUDE:
                return False
        except KeyError, TypeError, ValueError, OverflowError:
            return False
        self._pack_into(self._row_values, 0, *values)
        return True

    def record_learned_row(self, class_index: int) -> None:
        """Record in the schema that the row from `try_fill_from_dict` is learned."""
        schema = self._schema
        schema.row_count = row_number = schema.row_count + 1
        self._record_class(class_index, row_number)
        if self._codes:
            values, last_rows = self._values, schema.category_dictionary.last_rows
            for column, _ in self._codes:
                last_rows[values[column]] = row_number

    def fill_from_learned_row(self, row: Row, class_index: int) -> None:
        """Encode a row after `Schema.extend_from_row`, and record it as learned."""
        self._schema.record_row(row, class_index, self._row)

    def fill_from_row(self, row: Row) -> None:
        """Encode a row that `Schema.validate_row` returned."""
        self._schema.encode_row(row, self._row)
