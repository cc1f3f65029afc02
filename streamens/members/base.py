"""The interface between an ensemble and a type of member."""

import abc
from typing import Any, ClassVar

import numpy as np

from streamens.data.block import Block, count_classes
from streamens.data.schema import Schema
from streamens.jit.arrays import Float64Array, copy_overlap
from streamens.jit.compilation import run_on_pool
from streamens.members.pool import Pool, Shape, fit_member
from streamens.parameters import Parameterized
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State


class Member(Parameterized, abc.ABC):
    """The hyperparameters of one type of member. Learned state is in the pool that it allocates."""

    # Whether members can learn one row at a time. If not, they can only be fitted to a chunk.
    incremental: ClassVar[bool] = True
    # The number of passes that the default `fit` makes over its rows.
    fit_passes: ClassVar[int] = 1
    # The fields of `pool.scratch` that threads use in common: those that `prepare_segment` fills,
    # and those with one row per member. None means that the pool is not thread-safe.
    shared_scratch: ClassVar[tuple[str, ...] | None] = None

    @abc.abstractmethod
    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> Pool:
        """Allocate an untrained pool with the capacity `shape`."""

    def copy_for_thread(self, pool: Any, shape: Shape, schema: Schema) -> Any:
        """Return a pool with the same learned arrays and with thread-local scratch arrays."""
        single_member_pool: Any = self.allocate_pool(shape._replace(n_members=1), schema, 0)
        shared_arrays = {name: getattr(pool.scratch, name) for name in self.shared_scratch or ()}
        return pool._replace(scratch=single_member_pool.scratch._replace(**shared_arrays))

    def fit(self, pool: Any, member: int, rows: Block, step: int, random_seed: int) -> None:
        """Reset `member` and train it on `rows`. `step` is the step of the first row."""
        probabilities = np.empty(count_classes(rows), np.float32)
        run_on_pool(
            fit_member, pool, member, rows, self.fit_passes, step, random_seed, probabilities
        )

    def compute_importances(self, pool: Any, schema: Schema) -> Float64Array | None:
        """Return feature importances as float64 (members, features), or None if unsupported."""
        return None

    def copy_state(self, source: Any, target: Any, step: int) -> None:
        """Copy the learned state to a pool of another shape, after `step` learned rows."""
        copy_overlap(source, target)

    def get_pool_state(self, pool: Any) -> State:
        """Return views of the pool's persistent arrays, by stored name."""
        return get_array_state(pool)

    def restore_pool_state(self, state: State, pool: Any) -> None:
        """Copy `state` into `pool`, or raise `IncompatibleSnapshotError`."""
        restore_array_state(state, pool)
