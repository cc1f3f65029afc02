"""The block: the input rows and the output probabilities of every model kernel."""

from typing import NamedTuple

import numpy as np

from streamens.jit.arrays import BoolArray, Float64Array, Int64Array
from streamens.jit.compilation import jit_inline

NO_LABEL = -1


class Block(NamedTuple):
    """Rows in stream order, over a fixed set of features and classes. Arrays are C-contiguous.

    X : float64 (rows, features). NaN is missing. Category codes are unique across features.
    categorical : bool (features,)
    y : int64 (rows,). The class index to learn after any prediction, or `NO_LABEL`.
    w : float64 (rows,). Row weights, positive for labelled rows.
    predict : bool (rows,). Whether to predict the row.
    probabilities : float64 (rows, classes). Output, written for the rows to predict.
    """

    X: Float64Array
    categorical: BoolArray
    y: Int64Array
    w: Float64Array
    predict: BoolArray
    probabilities: Float64Array


def create_labelled_block(
    template: Block, X: Float64Array, y: Int64Array, w: Float64Array
) -> Block:
    """Create a block of rows to learn, with the features and classes of `template`."""
    probabilities = np.empty((len(y), count_classes(template)))
    return Block(
        np.ascontiguousarray(X),
        template.categorical,
        y,
        w,
        np.zeros(len(y), np.bool_),
        probabilities,
    )


def take_rows(block: Block, rows: Int64Array) -> Block:
    """Copy the rows at the indices `rows` into a block that is learned and not predicted."""
    return create_labelled_block(block, block.X[rows], block.y[rows], block.w[rows])


@jit_inline
def slice_block(block: Block, start: int, stop: int) -> Block:
    """Return a view of the rows in [start, stop)."""
    return Block(
        block.X[start:stop],
        block.categorical,
        block.y[start:stop],
        block.w[start:stop],
        block.predict[start:stop],
        block.probabilities[start:stop],
    )


@jit_inline
def count_classes(block: Block) -> int:
    return int(block.probabilities.shape[1])
