"""The gate's hyperparameters, allocation and state."""

import zlib
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from streamens.data.values import Label
from streamens.jit.arrays import Float64Array, copy_overlap
from streamens.jit.compilation import run_on_pool
from streamens.models.calibration import kernel
from streamens.models.calibration.arrays import (
    GATE_TOTALS,
    MAX_ENTRIES,
    GateArrays,
    GateScratch,
    GateSettings,
)
from streamens.models.calibration.rows import PRIOR_INPUT, allocate_slice_rows
from streamens.models.combiner import CombinerHyperparameters, allocate_combiner
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

# Signatures are stored as float32, which holds 24 bits exactly.
_SIGNATURE_MASK = (1 << 24) - 1


class GateCombiner(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One estimate of the input weights. It uses as many of the first inputs as it has weights."""

    initial_weights: Annotated[tuple[float, ...], msgspec.Meta(min_length=1)] = msgspec.field(
        name="initial_weights"
    )
    process_noise: float = msgspec.field(name="process_noise")
    # A head start for the other combiners in the blend, which decays like any loss.
    initial_loss: float = msgspec.field(name="initial_loss", default=0.0)
    # Lower limits on the first weights. Without them a run of errors could invert a vote.
    min_weights: tuple[float, ...] = msgspec.field(name="min_weights", default=())


class GateHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # The first one has the fewest inputs.
    combiners: Annotated[tuple[GateCombiner, ...], msgspec.Meta(min_length=1)] = msgspec.field(
        name="combiners"
    )
    initial_variance: float = msgspec.field(name="initial_variance", default=0.01)
    prior_variance: float = msgspec.field(name="prior_variance", default=0.003)
    min_curvature: float = msgspec.field(name="min_curvature", default=0.1)
    prior_memory_rows: float = msgspec.field(name="prior_memory_rows", default=65_536.0)
    max_row_weight: float = msgspec.field(name="max_row_weight", default=100.0)
    # No input of the first combiner, but for the prior, sets two classes further apart than this.
    max_evidence_range: float = msgspec.field(name="max_evidence_range", default=8.0)
    # A combiner's fraction of the blend is proportional to exp(-blend_rate * decayed loss).
    loss_decay: float = msgspec.field(name="loss_decay", default=0.9998)
    blend_rate: float = msgspec.field(name="blend_rate", default=0.05)


class Gate:
    """Owns the gate's arrays and the slice's scratch rows. `resize_arrays` replaces both."""

    def __init__(self, hyperparameters: GateHyperparameters, model_name: str) -> None:
        self._hyperparameters = hyperparameters
        self._model_name = model_name
        self.n_inputs = max(len(combiner.initial_weights) for combiner in hyperparameters.combiners)
        self.arrays = self._allocate_arrays(0, 0)
        self.rows = allocate_slice_rows(self.n_inputs, 1, 0)

    def count_context_values(self, n_classes: int, n_statistics: int) -> int:
        """Return the maximum length of a context."""
        n_combiners = len(self._hyperparameters.combiners)
        return kernel.count_context_values(n_combiners, self.n_inputs, n_classes, n_statistics)

    def resize_arrays(
        self, classes: Sequence[Label], n_statistics: int, n_columns: int = 0
    ) -> None:
        """Grow the arrays to exactly these classes, and keep what was learned."""
        arrays = self._allocate_arrays(len(classes), n_statistics)
        copy_overlap(self.arrays, arrays)
        for index in range(len(self.arrays.signatures), len(classes)):
            previous = int(arrays.signatures[index - 1]) if index else 0
            text = f"{self._model_name} {classes[index]!r}".encode(errors="replace")
            arrays.signatures[index] = zlib.crc32(text, previous) & _SIGNATURE_MASK
        self.arrays = arrays
        self.rows = allocate_slice_rows(self.n_inputs, len(classes), n_columns)

    def _allocate_arrays(self, n_classes: int, n_statistics: int) -> GateArrays:
        hyperparameters, n_inputs = self._hyperparameters, self.n_inputs
        combiners = hyperparameters.combiners
        template = allocate_combiner(
            MAX_ENTRIES,
            CombinerHyperparameters(
                initial_weights=(0.0,) * n_inputs,
                initial_variance=hyperparameters.initial_variance,
                process_noise=0.0,
                ridge_penalty=0.0,
                min_curvature=hyperparameters.min_curvature,
            ),
        )
        template.covariance[PRIOR_INPUT, PRIOR_INPUT] = hyperparameters.prior_variance
        weights = np.zeros((len(combiners), n_inputs))
        min_weights = np.full_like(weights, -np.inf)
        for index, combiner in enumerate(combiners):
            weights[index, : len(combiner.initial_weights)] = combiner.initial_weights
            min_weights[index, : len(combiner.min_weights)] = combiner.min_weights
        return GateArrays(
            totals=np.zeros(1, GATE_TOTALS),
            class_weights=np.zeros(n_classes),
            log_priors=np.zeros(n_classes, np.float32),
            signatures=np.zeros(n_classes, np.float32),
            weights=weights,
            covariances=np.array([template.covariance] * len(combiners)),
            row_weight_statistics=np.zeros((len(combiners), 2)),
            losses=np.array([combiner.initial_loss for combiner in combiners], np.float64),
            input_errors=np.zeros(len(combiners[0].initial_weights)),
            settings=GateSettings(
                combiner=template.settings,
                process_noises=np.array([combiner.process_noise for combiner in combiners]),
                input_counts=np.array([len(combiner.initial_weights) for combiner in combiners]),
                min_weights=min_weights,
                n_statistics=n_statistics,
                prior_memory_rows=hyperparameters.prior_memory_rows,
                max_row_weight=hyperparameters.max_row_weight,
                max_evidence_range=hyperparameters.max_evidence_range,
                loss_decay=hyperparameters.loss_decay,
                blend_rate=hyperparameters.blend_rate,
            ),
            scratch=GateScratch(
                combiner=template.scratch,
                input_weights=np.zeros(n_inputs),
                scores=np.zeros(n_classes),
                probabilities=np.zeros(n_classes),
                context=np.zeros(self.count_context_values(n_classes, n_statistics), np.float32),
            ),
        )

    def compute_input_weights(self, n_inputs: int) -> Float64Array:
        """Return the weight of each input in a prediction from the first `n_inputs` inputs."""
        run_on_pool(kernel.blend_combiners, self.arrays, n_inputs)
        return self.arrays.scratch.input_weights.copy()

    def get_state(self) -> State:
        return get_array_state(self.arrays)

    def restore_state(self, state: State) -> None:
        """Load `state`, after `resize_arrays` for the saved classes."""
        restore_array_state(state, self.arrays)
