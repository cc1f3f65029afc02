"""The kernel that combines a chunk ensemble's vote with the votes of the nearest recent rows."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import Float32Array, Float64Array, Int64Array
from streamens.jit.compilation import jit_inline
from streamens.members.neighbors import kernel as neighbors
from streamens.models.combiner import SoftmaxCombiner, predict_probabilities, update_weights
from streamens.storage.arrays import Stored


class OpenChunkSettings(NamedTuple):
    horizons: Int64Array  # ascending; each has two votes, weighted by distance and by rank
    evidence_scale: float
    count_decay: float
    max_class_weight: float


class _Scratch(NamedTuple):
    vote: Float32Array  # (classes,)


class OpenChunkState(NamedTuple):
    # (classes,): exponentially decayed row counts
    class_counts: Annotated[Float64Array, Stored("class_counts")]
    settings: OpenChunkSettings
    scratch: _Scratch


def allocate_open_chunk(n_classes: int, settings: OpenChunkSettings) -> OpenChunkState:
    return OpenChunkState(np.zeros(n_classes), settings, _Scratch(np.empty(n_classes, np.float32)))


def combine_with_neighbors(
    pool: neighbors.NeighborPool, state: OpenChunkState, combiner: SoftmaxCombiner, block: Block
) -> None:
    """Replace the ensemble's `block.probabilities` with the combined ones, and learn the rows."""
    n_classes, vote = count_classes(block), state.scratch.vote
    # numba would compile the callees a second time for a literal 0.
    slot = n_classes - n_classes
    for row in range(len(block.y)):
        out, label = block.probabilities[row], block.y[row]
        neighbors.measure_distances(pool, slot, block, row)
        # Nothing has a vote before the first learned row.
        has_votes = pool.learned_row_counts[slot] > 0
        if has_votes:
            _write_evidence(state, combiner, slot, out, n_classes)
        input_index, n_searched = slot + 1, slot
        for horizon in state.settings.horizons:
            neighbors.search_neighbors(pool, slot, n_searched, horizon)
            n_searched = horizon
            for by_distance in (True, False):
                neighbors.tally_votes(pool, slot, by_distance, n_classes, vote)
                _write_evidence(state, combiner, input_index, vote, n_classes)
                input_index += 1
        if has_votes:
            predict_probabilities(combiner, out, has_votes)
        if label != NO_LABEL:
            weight = block.w[row] * _update_class_weight(state, n_classes, label)
            if has_votes:
                update_weights(combiner, n_classes, label, weight)
            pool.learn_row(slot, block, row, weight, slot, slot)


@jit_inline
def _write_evidence(
    state: OpenChunkState,
    combiner: SoftmaxCombiner,
    input_index: int,
    probabilities: Float32Array | Float64Array,
    n_classes: int,
) -> None:
    """Write the scaled square roots of `probabilities` as one input of `combiner`."""
    for label in range(n_classes):
        probability = float(probabilities[label])
        root = math.sqrt(probability if probability > 0.0 else 0.0)
        combiner.scratch.evidence[label, input_index] = state.settings.evidence_scale * root


@jit_inline
def _update_class_weight(state: OpenChunkState, n_classes: int, label: int) -> float:
    """Count the row, and return (largest count / its class's count) up to `max_class_weight`."""
    counts, max_count = state.class_counts, 0.0
    for index in range(n_classes):
        # Adding 1e-100 keeps the counts out of the slow subnormal range.
        counts[index] = counts[index] * state.settings.count_decay + (index == label) + 1e-100
        max_count = max(max_count, counts[index])
    return min(float(max_count / counts[label]), state.settings.max_class_weight)
