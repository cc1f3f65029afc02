"""The interface between a model's kernel and the members that it runs."""

from typing import NamedTuple, Protocol

from streamens.data.block import Block, slice_block
from streamens.jit.arrays import BoolArray, Float32Array
from streamens.jit.compilation import jit_method
from streamens.jit.randomness import mix_seed

# A kernel passes a pool segments of at most this many rows, and runs each member over a segment.
SEGMENT_ROWS = 128
# The predicted class of a member that does not vote.
ABSTAIN = -1
# A kernel's return value after the last row of a block, if it did not stop early for its caller.
FINISHED = -1


class Shape(NamedTuple):
    """The capacity of a pool. All counts except `n_members` are rounded up."""

    n_members: int
    n_features: int
    n_classes: int
    n_categories: int
    n_rows: int


class Pool(Protocol):
    """Members of one type. A named tuple of arrays is compiled; any other object is interpreted.

    `member` is an index into the pool and `row` an index into `segment`. `step` is the number of
    rows learned before the current one. `random_seed` is a new `mix_seed` result for each call.
    """

    @property
    def feature_mask(self) -> BoolArray:
        """bool (members, features): the features that each member may use. The model writes it."""

    @jit_method
    def prepare_segment(self, segment: Block, step: int) -> None:
        """Do the preprocessing of `segment` that is common to all members."""

    @jit_method
    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        """Write probabilities to `out`, float32 (classes,), and return False to abstain."""

    @jit_method
    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        """Learn the row of this member's preceding `predict_row` call. `weight` may be zero."""

    @jit_method
    def reset_member(
        self, member: int, segment: Block, n_recent: int, step: int, random_seed: int
    ) -> None:
        """Reset `member`. A pool that stores rows may retrain it on the last `n_recent` of them."""


def fit_member(
    pool: Pool,
    member: int,
    rows: Block,
    n_passes: int,
    step: int,
    random_seed: int,
    probabilities: Float32Array,
) -> None:
    """Reset `member` and train it on `rows`, one at a time, `n_passes` times.

    probabilities : float32 (classes,). Scratch.
    """
    pool.reset_member(member, rows, 0, step, random_seed)
    for _ in range(n_passes):
        for start in range(0, len(rows.y), SEGMENT_ROWS):
            segment = slice_block(rows, start, start + SEGMENT_ROWS)
            pool.prepare_segment(segment, step)
            for row in range(len(segment.y)):
                pool.predict_row(member, segment, row, probabilities)
                pool.learn_row(
                    member, segment, row, segment.w[row], step, mix_seed(random_seed, step)
                )
                step += 1


def compute_category_capacity(shape: Shape, max_bytes: int) -> int:
    """Return how many categories fit in `max_bytes`, at one float32 per category and class.

    Categories with higher codes are treated as missing.
    """
    return min(shape.n_categories, max_bytes // (4 * shape.n_classes))
