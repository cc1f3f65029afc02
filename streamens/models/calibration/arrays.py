"""The gate's arrays, and the layout of the contexts that it writes.

A context is a header, the experts' statistics, and one entry for each of the most probable
classes. Any other classes share one last entry. An entry holds the class index, a score offset,
the score that was served, each combiner's score, and the evidence.
"""

from typing import Annotated, NamedTuple

from streamens.jit.arrays import (
    Float32Array,
    Float64Array,
    Int64Array,
    StructuredArray,
)
from streamens.models.combiner import CombinerScratch, CombinerSettings
from streamens.storage.arrays import Stored, create_stored_dtype

LENGTH, SIGNATURE, N_CLASSES, N_INPUTS, N_STATISTICS, HEADER_LENGTH = range(6)
CLASS_INDEX, SCORE_OFFSET, SERVED_SCORE, COMBINER_SCORES = range(4)
OTHER_CLASSES = -1
MAX_ENTRIES = 8

GATE_TOTALS = create_stored_dtype(
    step=("learned_row_count", "i8"),
    mean_log_weight=("mean_log_weight", "f8"),
    class_weight_sum=("class_weight_sum", "f8"),
    class_weight_square_sum=("class_weight_square_sum", "f8"),
    # Sums over the contexts with all inputs. The owner reads and resets them.
    compared_row_count=("compared_row_count", "f8"),
    served_loss=("served_loss", "f8"),
    first_combiner_loss=("first_combiner_loss", "f8"),
    # Sums of the served loss over all contexts. The owner reads and resets them.
    scored_row_count=("scored_row_count", "f8"),
    loss_sum=("loss_sum", "f8"),
)


class GateSettings(NamedTuple):
    combiner: CombinerSettings  # all but the process noise, which is the next field
    process_noises: Float64Array  # (combiners,)
    input_counts: Int64Array  # (combiners,): each combiner uses this many of the first inputs
    min_weights: Float64Array  # (combiners, inputs)
    n_statistics: int
    prior_memory_rows: float
    max_row_weight: float
    max_evidence_range: float
    loss_decay: float
    blend_rate: float


class GateScratch(NamedTuple):
    combiner: CombinerScratch  # for `MAX_ENTRIES` classes
    input_weights: Float64Array  # (inputs,): the blend of the combiners' weights
    scores: Float64Array  # (classes,)
    probabilities: Float64Array  # (classes,)
    context: Float32Array  # for a row that is predicted and learned at once


class GateArrays(NamedTuple):
    totals: Annotated[StructuredArray, Stored("totals")]  # (1,) GATE_TOTALS
    class_weights: Annotated[Float64Array, Stored("class_weights")]  # (classes,), decayed
    log_priors: Annotated[Float32Array, Stored("log_priors")]  # (classes,)
    # (classes,): a hash of the labels up to each class, to detect the context of another model
    signatures: Annotated[Float32Array, Stored("signatures")]
    weights: Annotated[Float64Array, Stored("weights")]  # (combiners, inputs)
    covariances: Annotated[Float64Array, Stored("covariances")]  # (combiners, inputs, inputs)
    row_weight_statistics: Annotated[Float64Array, Stored("row_weight_statistics")]
    losses: Annotated[Float64Array, Stored("losses")]  # (combiners,): decayed sums of log loss
    # (the first combiner's inputs,): the recent error rate of the prior plus each input
    input_errors: Annotated[Float64Array, Stored("input_errors")]
    settings: GateSettings
    scratch: GateScratch
