"""The online kernel on several threads, each of which runs a range of members."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from streamens.data.block import Block
from streamens.jit.compilation import compile_entry_point
from streamens.members.pool import SEGMENT_ROWS
from streamens.models.event_log import allocate_event_log, move_events
from streamens.models.member_loop import get_next_segment
from streamens.models.online import kernel

# Below this many (row, member) pairs per thread, dispatch costs more than the thread saves.
MIN_THREAD_WORK = 1024


def count_threads(n_jobs: int, n_members: int) -> int:
    """Return how many threads to use, given the work in one full segment."""
    if n_jobs == -1:
        from joblib import cpu_count

        n_jobs = cpu_count()
    return max(min(n_jobs, n_members * SEGMENT_ROWS // MIN_THREAD_WORK), 1)


class ParallelRunner:
    """Runs blocks with results bit-identical to those of one thread.

    `pools` has one view of the same pool per thread, each with its own scratch arrays.
    """

    def __init__(self, pools: list[Any], loop: kernel.OnlineState, prototype_block: Block) -> None:
        self._pools, self._loop = pools, loop
        bounds = [len(loop.members) * index // len(pools) for index in range(len(pools) + 1)]
        self._member_ranges = list(itertools.pairwise(bounds))
        # Each thread writes to its own event log, which can hold all events of one segment.
        n_events = kernel.MAX_SEGMENT_EVENTS * len(loop.members)
        self._thread_loops = [loop._replace(event_log=allocate_event_log(n_events)) for _ in pools]
        arguments = pools[0], loop, prototype_block
        self._begin_segment = compile_entry_point(kernel.begin_segment, *arguments)
        self._run_members = compile_entry_point(kernel.run_members, *arguments, 0, 0)
        self._finish_segment = compile_entry_point(kernel.finish_segment, loop, prototype_block)
        self._move_events = compile_entry_point(move_events, loop.event_log, loop.event_log)

    def should_use_threads(self, block: Block) -> bool:
        return len(block.y) * len(self._loop.members) >= MIN_THREAD_WORK * len(self._pools)

    def run_block(self, block: Block, replace_members: Callable[[Block], None]) -> None:
        """Run `block`, and call `replace_members` wherever `run_online` would pause."""
        main_task, *worker_tasks = zip(
            self._pools, self._thread_loops, self._member_ranges, strict=True
        )
        start = 0
        # No thread outlives the call, so a model can be forked and need not be closed.
        with ThreadPoolExecutor(len(worker_tasks)) as executor:
            while start < len(block.y):
                segment = get_next_segment(block, start, int(self._loop.step[0]))
                self._begin_segment(self._pools[0], self._loop, segment)
                futures = [executor.submit(self._run_task, segment, *task) for task in worker_tasks]
                self._run_task(segment, *main_task)
                for future in futures:
                    future.result()
                for loop in self._thread_loops:
                    self._move_events(loop.event_log, self._loop.event_log)
                if self._finish_segment(self._loop, segment):
                    replace_members(block)
                start += len(segment.y)

    def _run_task(
        self, segment: Block, pool: Any, loop: kernel.OnlineState, member_range: tuple[int, int]
    ) -> None:
        self._run_members(pool, loop, segment, *member_range)
