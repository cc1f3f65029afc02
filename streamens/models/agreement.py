"""The kernel for pairwise agreement between members."""

from streamens.jit.arrays import ClassIndexArray, Float64Array


def compute_max_agreement(predicted_classes: ClassIndexArray, out: Float64Array) -> None:
    """Compute, for each member, the highest fraction of rows on which another agrees with it.

    predicted_classes : (members, rows) int16
    out : (members,) float64. Output.
    """
    out[:] = 0.0
    for first in range(len(predicted_classes)):
        for second in range(first):
            n_equal = 0
            for row in range(predicted_classes.shape[1]):
                n_equal += predicted_classes[first, row] == predicted_classes[second, row]
            agreement = n_equal / max(predicted_classes.shape[1], 1)
            out[first], out[second] = max(out[first], agreement), max(out[second], agreement)
