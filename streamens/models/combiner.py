"""An online softmax over weighted inputs, whose weights are estimated by a Kalman filter.

Each input has one weight for all classes, so classes can be added at any row and few rows are
needed to fit it. The filter tracks the weights' covariance, so correlated inputs divide their
weight between them.
"""

import math
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from streamens.jit.arrays import Float64Array
from streamens.jit.compilation import jit_noinline
from streamens.members.combining import apply_softmax
from streamens.storage.arrays import Stored


class CombinerHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The stored settings of a `SoftmaxCombiner`."""

    initial_weights: tuple[float, ...] = msgspec.field(name="initial_weights")
    initial_variance: float = msgspec.field(name="initial_variance")
    # The variance that each row adds to a weight.
    process_noise: float = msgspec.field(name="process_noise")
    # The penalty per row on the distance from `initial_weights`.
    ridge_penalty: float = msgspec.field(name="ridge_penalty")
    # The loss is almost flat at a confident error, where a Newton step would be far too long.
    min_curvature: float = msgspec.field(name="min_curvature", default=0.1)
    # Row weights are divided by their geometric mean over about this many rows, and then capped.
    weight_memory_rows: float = msgspec.field(name="weight_memory_rows", default=1000.0)
    max_relative_weight: float = msgspec.field(name="max_relative_weight", default=1e4)


class CombinerSettings(NamedTuple):
    """`CombinerHyperparameters` in a form that kernels accept."""

    initial_weights: Float64Array
    initial_variance: float
    process_noise: float
    ridge_penalty: float
    min_curvature: float
    weight_memory_rows: float
    max_relative_weight: float


class CombinerScratch(NamedTuple):
    evidence: Float64Array  # (classes, inputs), written by the caller
    probabilities: Float64Array  # (classes,), from the last `predict_probabilities`
    contrast: Float64Array  # (inputs,)
    gain: Float64Array  # (inputs,)
    ridge_gradient: Float64Array  # (inputs,)


class SoftmaxCombiner(NamedTuple):
    weights: Annotated[Float64Array, Stored("weights")]  # (inputs,)
    covariance: Annotated[Float64Array, Stored("covariance")]  # (inputs, inputs)
    # (2,): the row count and the value of the running mean of log(row weight)
    row_weight_statistics: Annotated[Float64Array, Stored("row_weight_statistics")]
    settings: CombinerSettings
    scratch: CombinerScratch


def allocate_combiner(n_classes: int, hyperparameters: CombinerHyperparameters) -> SoftmaxCombiner:
    n_inputs = len(hyperparameters.initial_weights)
    settings = CombinerSettings(
        initial_weights=np.array(hyperparameters.initial_weights, np.float64),
        initial_variance=hyperparameters.initial_variance,
        process_noise=hyperparameters.process_noise,
        ridge_penalty=hyperparameters.ridge_penalty,
        min_curvature=hyperparameters.min_curvature,
        weight_memory_rows=hyperparameters.weight_memory_rows,
        max_relative_weight=hyperparameters.max_relative_weight,
    )
    return SoftmaxCombiner(
        weights=settings.initial_weights.copy(),
        covariance=np.eye(n_inputs) * settings.initial_variance,
        row_weight_statistics=np.zeros(2),
        settings=settings,
        scratch=CombinerScratch(
            evidence=np.zeros((n_classes, n_inputs)),
            probabilities=np.empty(n_classes),
            contrast=np.empty(n_inputs),
            gain=np.empty(n_inputs),
            ridge_gradient=np.empty(n_inputs),
        ),
    )


@jit_noinline
def predict_probabilities(combiner: SoftmaxCombiner, out: Float64Array, write_output: bool) -> None:
    """Compute `scratch.probabilities` from `scratch.evidence`.

    out : (classes,) float64. Receives a copy if `write_output` is true.
    """
    evidence, scores = combiner.scratch.evidence, combiner.scratch.probabilities
    for label in range(len(out)):
        score = 0.0
        for index in range(len(combiner.weights)):
            score += combiner.weights[index] * evidence[label, index]
        scores[label] = score
    apply_softmax(scores, len(out), scores)
    for label in range(len(out) if write_output else 0):
        out[label] = scores[label]


@jit_noinline
def update_weights(combiner: SoftmaxCombiner, n_classes: int, label: int, weight: float) -> None:
    """Apply the Kalman update for the row last passed to `predict_probabilities`.

    The row is treated as binary: `label` against the probability-weighted mean of other classes.
    """
    evidence, probabilities, contrast, gain, ridge_gradient = combiner.scratch
    settings, n_inputs = combiner.settings, len(combiner.weights)
    # Only relative row weights matter. A geometric mean recovers quickly from one huge weight.
    statistics = combiner.row_weight_statistics
    statistics[0] = min(statistics[0] + 1.0, settings.weight_memory_rows)
    statistics[1] += (math.log(weight) - statistics[1]) / statistics[0]
    weight = min(weight / math.exp(statistics[1]), settings.max_relative_weight)

    residual = 0.0
    for index in range(n_inputs):
        contrast[index] = gain[index] = 0.0
    for other_label in range(n_classes):
        if other_label != label:
            residual += probabilities[other_label]
            for index in range(n_inputs):
                margin = evidence[label, index] - evidence[other_label, index]
                contrast[index] += probabilities[other_label] * margin
    if residual < 1e-100:
        return
    for index in range(n_inputs):
        contrast[index] /= residual
        for other in range(n_inputs):
            gain[other] += combiner.covariance[index, other] * contrast[index]
    variance = 0.0
    for index in range(n_inputs):
        variance += gain[index] * contrast[index]

    curvature = max(probabilities[label], settings.min_curvature)
    step_size = weight * residual / (1.0 + weight * residual * curvature * variance)
    for index in range(n_inputs):
        distance = settings.initial_weights[index] - combiner.weights[index]
        ridge_gradient[index] = settings.ridge_penalty * distance
    for index in range(n_inputs):
        combiner.weights[index] += step_size * gain[index]
        for other in range(n_inputs):
            # Scaling by the covariance limits the penalty to directions with high uncertainty.
            combiner.weights[other] += combiner.covariance[index, other] * ridge_gradient[index]
            reduction = (gain[index] * gain[other]) * (step_size * curvature)
            combiner.covariance[index, other] -= reduction
        if combiner.covariance[index, index] < settings.initial_variance:
            combiner.covariance[index, index] += settings.process_noise
