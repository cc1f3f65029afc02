"""The `Layer` through which a chunk ensemble uses each row as soon as it is learned."""

from typing import Annotated, Any

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.jit.arrays import copy_overlap
from streamens.jit.compilation import compile_entry_point
from streamens.members import Neighbors
from streamens.members.pool import Shape
from streamens.models.block_estimator import BlockRunner, LearnerContext
from streamens.models.chunked.open_chunk import kernel
from streamens.models.combiner import CombinerHyperparameters, allocate_combiner
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State


class OpenChunkHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings that a saved model stores, so that the defaults can change freely."""

    # `neighbors.window` is the longest horizon.
    neighbors: Neighbors = msgspec.field(name="neighbors")
    short_horizons: tuple[Annotated[int, msgspec.Meta(ge=1)], ...] = msgspec.field(
        name="short_horizons"
    )
    # The factor on each combiner input.
    evidence_scale: float = msgspec.field(name="evidence_scale")
    # The factor on every class count per learned row.
    count_decay: float = msgspec.field(name="count_decay")
    # Its inputs are the ensemble's vote, and two votes per horizon.
    combiner: CombinerHyperparameters = msgspec.field(name="combiner")

    def __post_init__(self) -> None:
        # The kernel indexes by input and by horizon without bounds checks.
        horizons = self.get_horizons()
        n_inputs = 1 + 2 * len(horizons)
        if (n_weights := len(self.combiner.initial_weights)) != n_inputs:
            raise ValueError(f"initial_weights has {n_weights} entries; expected {n_inputs}")
        if horizons != sorted(horizons):
            raise ValueError(f"short_horizons and window, {horizons}, are not in ascending order")

    def get_horizons(self) -> list[int]:
        return [*self.short_horizons, self.neighbors.window]


DEFAULT_HYPERPARAMETERS = OpenChunkHyperparameters(
    neighbors=Neighbors(n_neighbors=8, window=1024),
    short_horizons=(128,),
    evidence_scale=4.0,
    count_decay=0.999,
    combiner=CombinerHyperparameters(
        # Votes are scored immediately before a row is learned, which overstates the accuracy of
        # the short horizon if labels are delayed. The ridge penalty shrinks its weights to zero.
        initial_weights=(0.5, 0.0, 0.0, 0.25, 0.25),
        initial_variance=0.03,
        process_noise=5e-6,
        ridge_penalty=0.01,
    ),
)


class OpenChunkLayer:
    """Combines the ensemble's vote with those of the nearest recent rows, by learned weights.

    The ensemble does not depend on this layer. Rows are upweighted by (largest class count / their
    class's count), up to `max_class_weight`.
    """

    def __init__(self, context: LearnerContext, max_class_weight: float) -> None:
        self._context = context
        self._max_class_weight = max_class_weight
        self._hyperparameters = DEFAULT_HYPERPARAMETERS
        self._shape: Shape | None = None
        # These are None until `allocate_arrays`.
        self._pool: Any = None
        self._loop: Any = None
        self._combiner: Any = None

    def _create_arrays(self, shape: Shape) -> None:
        context, hyperparameters = self._context, self._hyperparameters
        settings = kernel.OpenChunkSettings(
            horizons=np.array(hyperparameters.get_horizons(), np.int64),
            evidence_scale=hyperparameters.evidence_scale,
            count_decay=hyperparameters.count_decay,
            max_class_weight=self._max_class_weight,
        )
        self._shape = shape._replace(n_members=1)
        self._pool = hyperparameters.neighbors.allocate_pool(
            self._shape, context.schema, context.seed
        )
        self._loop = kernel.allocate_open_chunk(shape.n_classes, settings)
        self._combiner = allocate_combiner(shape.n_classes, hyperparameters.combiner)

    def allocate_arrays(self, shape: Shape) -> None:
        pool, loop, combiner = self._pool, self._loop, self._combiner
        self._create_arrays(shape)
        if pool is not None:
            n_learned = int(pool.learned_row_counts[0])
            self._hyperparameters.neighbors.copy_state(pool, self._pool, n_learned)
            copy_overlap(loop, self._loop)
            copy_overlap(combiner, self._combiner)
        self._pool.feature_mask[:] = True

    def wrap_runner(self, run_block: BlockRunner, prototype_block: Block) -> BlockRunner:
        pool, loop, combiner = self._pool, self._loop, self._combiner
        combine = compile_entry_point(
            kernel.combine_with_neighbors, pool, loop, combiner, prototype_block
        )

        def run_with_open_chunk(block: Block) -> None:
            run_block(block)
            combine(pool, loop, combiner, block)

        return run_with_open_chunk

    def count_context_values(self) -> int:
        return 0

    def get_state(self) -> State:
        state: State = {"hyperparameters": msgspec.to_builtins(self._hyperparameters)}
        if self._shape is None:
            return state
        return state | {
            "neighbors": self._hyperparameters.neighbors.get_pool_state(self._pool),
            "loop": get_array_state(self._loop),
            "combiner": get_array_state(self._combiner),
        }

    def restore_state(self, state: State) -> None:
        self._hyperparameters = msgspec.convert(state["hyperparameters"], OpenChunkHyperparameters)
        if self._shape is not None:
            self._create_arrays(self._shape)
            self._hyperparameters.neighbors.restore_pool_state(state["neighbors"], self._pool)
            restore_array_state(state["loop"], self._loop)
            restore_array_state(state["combiner"], self._combiner)
