"""The loss that boosting minimizes. The other kernels see only its derivatives.

Another task needs only another function with the signature of `compute_softmax_derivatives`.
"""

import numpy as np

from streamens.jit.arrays import Float32Array
from streamens.jit.compilation import jit_inline
from streamens.models.binning.arrays import WindowArrays
from streamens.models.boosting.trees import BoostingArrays

MAX_SCORE = np.float32(25.0)


@jit_inline
def approximate_exp(score: np.float32) -> np.float32:
    """Return exp(score), within 0.1% and clipped to `MAX_SCORE`, in a form that vectorizes."""
    score = score if score < MAX_SCORE else MAX_SCORE
    x = (score if score > -MAX_SCORE else -MAX_SCORE) * np.float32(1 / 256)
    one = np.float32(1.0)
    value = one + x * (one + x * (np.float32(1 / 2) + x * np.float32(1 / 6)))
    for _ in range(8):
        value *= value
    return value


def compute_softmax_derivatives(
    boosting: BoostingArrays, window: WindowArrays, offsets: Float32Array
) -> None:
    """Write the weighted negative gradient and the Hessian diagonal of the log loss.

    offsets : float32 (classes,). The logarithms of the class frequencies, with a maximum of 0.
    The results are `scratch.gradients` and `scratch.hessians`, float32 (classes, slots). With two
    classes, the score of class 0 stays at zero and only class 1 is written.
    """
    scratch, n_slots, n_classes = boosting.scratch, window.totals[0].n_slots, len(offsets)
    labels, weights, totals = window.rows.labels, scratch.row_weights, scratch.row_totals
    for slot in range(n_slots):
        weights[slot] = window.rows.weights[slot] * window.class_factors[np.uint16(labels[slot])]
        totals[slot] = 1.0 if n_classes == 2 else 0.0
    first_output = 1 if n_classes == 2 else 0
    for output in range(first_output, n_classes):
        scores, exponentials = boosting.scores[output], scratch.gradients[output]
        offset = offsets[output] - (offsets[0] if n_classes == 2 else np.float32(0.0))
        for slot in range(n_slots):
            exponentials[slot] = approximate_exp(scores[slot] + offset)
            totals[slot] += exponentials[slot]
    for output in range(first_output, n_classes):
        gradients, hessians = scratch.gradients[output], scratch.hessians[output]
        for slot in range(n_slots):
            probability = gradients[slot] / totals[slot]
            gradients[slot] = (np.float32(labels[slot] == output) - probability) * weights[slot]
            hessians[slot] = probability * (np.float32(1.0) - probability) * weights[slot]
