"""The `Layer` that rebalances classes."""

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.jit.arrays import copy_overlap
from streamens.jit.compilation import compile_entry_point
from streamens.members.pool import Shape
from streamens.models.block_estimator import BlockRunner
from streamens.models.combiner import CombinerHyperparameters, SoftmaxCombiner, allocate_combiner
from streamens.models.rebalancing import kernel
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State


class RebalancerHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings that a saved model stores, so that the defaults can change freely."""

    # The factor on every class count per learned row.
    count_decay: float = msgspec.field(name="count_decay")
    # The cap on the ratio of the largest class count to another.
    max_class_ratio: float = msgspec.field(name="max_class_ratio")
    # Added to the learner's probabilities before taking their logarithm.
    probability_floor: float = msgspec.field(name="probability_floor")
    # Its inputs are log(probability) and log(class weight).
    combiner: CombinerHyperparameters = msgspec.field(name="combiner")

    def __post_init__(self) -> None:
        # The kernel writes both inputs without bounds checks.
        if (n_weights := len(self.combiner.initial_weights)) != 2:
            raise ValueError(f"initial_weights has {n_weights} entries; expected 2")


DEFAULT_HYPERPARAMETERS = RebalancerHyperparameters(
    count_decay=0.9999,
    max_class_ratio=1000.0,
    probability_floor=1e-4,
    combiner=CombinerHyperparameters(
        initial_weights=(1.0, -1.0), initial_variance=0.3, process_noise=1e-7, ridge_penalty=0.0
    ),
)


class Rebalancer:
    """Weights each row by (largest class count / its class count) ** `strength`."""

    def __init__(self, strength: float) -> None:
        self._strength = float(strength)
        self._hyperparameters = DEFAULT_HYPERPARAMETERS
        self._counts, self._combiner = self._create_arrays(0)

    def _create_arrays(self, n_classes: int) -> tuple[kernel.RebalancingState, SoftmaxCombiner]:
        hyperparameters = self._hyperparameters
        settings = kernel.RebalancingSettings(
            strength=self._strength,
            count_decay=hyperparameters.count_decay,
            max_class_ratio=hyperparameters.max_class_ratio,
            probability_floor=hyperparameters.probability_floor,
        )
        counts = kernel.RebalancingState(np.zeros(n_classes), np.zeros(n_classes), settings)
        return counts, allocate_combiner(n_classes, hyperparameters.combiner)

    def allocate_arrays(self, shape: Shape) -> None:
        counts, combiner = self._create_arrays(shape.n_classes)
        copy_overlap(self._counts, counts)
        copy_overlap(self._combiner, combiner)
        self._counts, self._combiner = counts, combiner

    def wrap_runner(self, run_block: BlockRunner, prototype_block: Block) -> BlockRunner:
        counts, combiner = self._counts, self._combiner
        upweight = compile_entry_point(
            kernel.upweight_rare_classes, counts, prototype_block, prototype_block
        )
        calibrate = compile_entry_point(
            kernel.calibrate_probabilities, counts, combiner, prototype_block
        )

        def run_rebalanced(block: Block) -> None:
            weighted_block = block._replace(w=block.w.copy(), predict=np.empty_like(block.predict))
            upweight(counts, block, weighted_block)
            run_block(weighted_block)
            calibrate(counts, combiner, block)

        return run_rebalanced

    def count_context_values(self) -> int:
        return 0

    def get_state(self) -> State:
        return {
            "hyperparameters": msgspec.to_builtins(self._hyperparameters),
            "counts": get_array_state(self._counts),
            "combiner": get_array_state(self._combiner),
        }

    def restore_state(self, state: State) -> None:
        self._hyperparameters = msgspec.convert(state["hyperparameters"], RebalancerHyperparameters)
        n_classes = len(self._counts.weighting_counts)
        self._counts, self._combiner = self._create_arrays(n_classes)
        if n_classes:
            restore_array_state(state["counts"], self._counts)
            restore_array_state(state["combiner"], self._combiner)
