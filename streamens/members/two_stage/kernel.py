"""A pool of two-stage members: a helper's log-odds are extra features for a main learner."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, slice_block
from streamens.jit.arrays import BoolArray, Float32Array, Float64Array, Int64Array
from streamens.jit.compilation import get_layout, jit_inline
from streamens.members.pool import SEGMENT_ROWS, Pool, Shape
from streamens.storage.arrays import Stored

MIN_PROBABILITY = 1e-36


class _Scratch(NamedTuple):
    X: Float64Array  # (1, features + classes): the current row, followed by its log-odds
    categorical: BoolArray  # (features + classes,)
    no_label: Int64Array  # (1,)
    step: Int64Array  # (1,): of the segment's first row
    helper_probabilities: Float32Array  # (classes,)


class TwoStagePool(NamedTuple):
    """Fitted two-stage members. See `Pool` for the methods.

    A member keeps the feature and class counts of its fit, so its log-odds columns never move.
    """

    feature_mask: Annotated[BoolArray, Stored("feature_mask")]  # (members, features)
    n_features: Annotated[Int64Array, Stored("n_features")]  # (members,)
    n_classes: Annotated[Int64Array, Stored("n_classes")]  # (members,): 0 if its helper is unfitted
    helper: Pool
    main: Pool  # another two-stage pool if there are several helpers
    scratch: _Scratch

    @property
    def layout(self) -> tuple[Any, ...]:
        return TwoStagePool, get_layout(self.helper), get_layout(self.main)

    def prepare_segment(self, segment: Block, step: int) -> None:
        self.helper.prepare_segment(segment, step)
        self.scratch.step[0] = step

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        scratch, n_features = self.scratch, self.n_features[member]
        n_columns = n_features + self.n_classes[member]
        for feature in range(n_features):
            scratch.X[0, feature] = segment.X[row, feature]
            scratch.categorical[feature] = segment.categorical[feature]
        scratch.categorical[n_features:n_columns] = False
        _predict_log_odds(
            self.helper,
            member,
            segment,
            row,
            scratch.helper_probabilities,
            scratch.X[0, n_features:n_columns],
        )
        augmented_row = Block(
            scratch.X[:, :n_columns],
            scratch.categorical[:n_columns],
            scratch.no_label,
            segment.w[row : row + 1],
            segment.predict[row : row + 1],
            segment.probabilities[row : row + 1],
        )
        self.main.prepare_segment(augmented_row, scratch.step[0])
        return self.main.predict_row(member, augmented_row, 0, out)

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        """Do nothing: a fitted member is immutable."""


class InterpretedTwoStagePool:
    """Wraps a `TwoStagePool` that has a third-party stage, because every tuple pool is compiled."""

    def __init__(self, arrays: TwoStagePool) -> None:
        self.arrays = arrays
        self.feature_mask = arrays.feature_mask
        self.prepare_segment = arrays.prepare_segment
        self.predict_row = arrays.predict_row
        self.learn_row = arrays.learn_row


type AnyTwoStagePool = TwoStagePool | InterpretedTwoStagePool


def unwrap_pool(pool: AnyTwoStagePool) -> TwoStagePool:
    return pool.arrays if isinstance(pool, InterpretedTwoStagePool) else pool


def allocate_two_stage_pool(shape: Shape, helper: Pool, main: Pool) -> Any:
    n_columns = shape.n_features + shape.n_classes
    pool = TwoStagePool(
        feature_mask=np.zeros((shape.n_members, shape.n_features), np.bool_),
        n_features=np.zeros(shape.n_members, np.int64),
        n_classes=np.zeros(shape.n_members, np.int64),
        helper=helper,
        main=main,
        scratch=_Scratch(
            X=np.empty((1, n_columns)),
            categorical=np.empty(n_columns, np.bool_),
            no_label=np.full(1, NO_LABEL),
            step=np.zeros(1, np.int64),
            helper_probabilities=np.empty(shape.n_classes, np.float32),
        ),
    )
    is_compilable = isinstance(helper, tuple) and isinstance(main, tuple)
    return pool if is_compilable else InterpretedTwoStagePool(pool)


def compute_log_odds(
    helper: Pool, member: int, rows: Block, probabilities: Float32Array, out: Float64Array
) -> None:
    """Write the helper's log-odds for the unlabelled `rows` to `out`, float64 (rows, classes).

    probabilities : float32 (classes,). Scratch.
    """
    for start in range(0, len(rows.y), SEGMENT_ROWS):
        segment = slice_block(rows, start, start + SEGMENT_ROWS)
        helper.prepare_segment(segment, 0)
        for row in range(len(segment.y)):
            _predict_log_odds(helper, member, segment, row, probabilities, out[start + row])


@jit_inline
def _predict_log_odds(
    helper: Pool,
    member: int,
    segment: Block,
    row: int,
    probabilities: Float32Array,
    out: Float64Array,
) -> None:
    """Write log(p[class] / max(p[other classes])) to `out`, float64 (classes,).

    Unlike log(p / (1 - p)), this still ranks rows whose top probability rounds to 1. If the helper
    abstains, `out` is NaN.
    """
    if not len(out) or not helper.predict_row(member, segment, row, probabilities):
        out[:] = math.nan
        return
    highest = second_highest = math.log(MIN_PROBABILITY)
    for label in range(len(out)):
        out[label] = math.log(max(float(probabilities[label]), MIN_PROBABILITY))
        highest, second_highest = (
            max(highest, out[label]),
            max(second_highest, min(highest, out[label])),
        )
    for label in range(len(out)):
        out[label] -= second_highest if out[label] == highest else highest
