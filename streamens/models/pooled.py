"""The base of the online and chunk learners: one kernel over one pool of members."""

import abc
from collections.abc import Callable
from typing import Any, override

from streamens.data.block import Block
from streamens.jit.arrays import copy_overlap
from streamens.jit.compilation import compile_for_pool
from streamens.members import Member
from streamens.members.pool import FINISHED, Shape
from streamens.models.block_estimator import BlockLearner, BlockRunner, LearnerContext
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State


class PooledLearner(BlockLearner):
    """Runs a kernel that pauses at fixed counts of learned rows for decisions in Python.

    `kernel(pool, loop, block, start)` returns `FINISHED`, or the row at which to resume. `loop` is
    the kernel's named tuple of arrays. It and `pool` are None until `allocate_arrays`.
    """

    def __init__(
        self, context: LearnerContext, member_config: Member, kernel: Callable[..., int]
    ) -> None:
        self.context = context
        self.member_config = member_config
        self.loop: Any = None
        self.pool: Any = None
        self._kernel = kernel

    @abc.abstractmethod
    def _handle_pause(self, block: Block) -> None:
        """Make the decision for which the kernel paused in `block`."""

    @property
    def step(self) -> int:
        """The number of rows that the kernel has learned."""
        return int(self.loop.step[0])

    def _replace_arrays(self, loop: Any, pool_shape: Shape, is_pool_incremental: bool) -> None:
        """Switch to `loop` and a new pool of `pool_shape`, and copy the old contents into them."""
        pool = self.member_config.allocate_pool(pool_shape, self.context.schema, self.context.seed)
        if self.pool is not None:
            copy_overlap(self.loop, loop)
            self.member_config.copy_state(self.pool, pool, self.step if is_pool_incremental else 0)
        self.loop, self.pool = loop, pool

    @override
    def create_runner(self, prototype_block: Block) -> BlockRunner:
        kernel = compile_for_pool(self._kernel, self.pool, self.loop, prototype_block, 0)

        def run_block(block: Block) -> None:
            start = 0
            # `_handle_pause` may reallocate `self.pool` and `self.loop`.
            while (start := kernel(self.pool, self.loop, block, start)) != FINISHED:
                self._handle_pause(block)

        return run_block

    @override
    def get_state(self) -> State:
        return {
            "loop": get_array_state(self.loop),
            "pool": self.member_config.get_pool_state(self.pool),
        }

    @override
    def restore_state(self, state: State) -> None:
        restore_array_state(state["loop"], self.loop)
        self.member_config.restore_pool_state(state["pool"], self.pool)
