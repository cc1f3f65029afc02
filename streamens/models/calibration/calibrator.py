"""The `Layer` that calibrates any model's probabilities on the predictions that it served."""

import math

import msgspec
import numpy as np

from streamens.data.block import Block, count_classes, slice_block
from streamens.data.contexts import NO_CONTEXT, NO_CONTEXTS, ContextTable
from streamens.jit.compilation import compile_entry_point
from streamens.members.pool import Shape
from streamens.models.block_estimator import BlockRunner, LearnerContext
from streamens.models.calibration import kernel
from streamens.models.calibration.arrays import GateArrays
from streamens.models.calibration.gate import Gate, GateCombiner, GateHyperparameters
from streamens.models.calibration.rows import SliceRows
from streamens.parameters import Parameterized
from streamens.storage.state import State

_LOG_INPUT, _ROOT_INPUT, _N_INPUTS = range(1, 4)


class Calibrated(Parameterized):
    """A mixin for the models that have no gate of their own.

    Parameters
    ----------
    calibrate
        Whether to correct the probabilities by how earlier predictions turned out. If false, they
        are the members' combined vote.
    """

    calibrate: bool = True


class CalibratorHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # The inputs are the prior, log(p + floor), and root_scale * sqrt(p).
    gate: GateHyperparameters = msgspec.field(name="gate")
    probability_floor: float = msgspec.field(name="probability_floor")
    root_scale: float = msgspec.field(name="root_scale")


DEFAULT_HYPERPARAMETERS = CalibratorHyperparameters(
    gate=GateHyperparameters(
        combiners=(GateCombiner((0.0, 1.0, 0.0), 1e-8, min_weights=(0.0, 0.02, 0.0)),),
        initial_variance=0.03,
        prior_variance=0.03,
        max_evidence_range=100.0,
    ),
    probability_floor=1e-4,
    root_scale=4.0,
)


def calibrate_block(
    gate: GateArrays,
    rows: SliceRows,
    block: Block,
    contexts: ContextTable,
    floor: float,
    root_scale: float,
) -> None:
    """Replace the model's `block.probabilities` with the gate's, and learn the labelled rows."""
    # numba would compile each callee again for a literal argument.
    n_inputs, no_stop_step = rows.evidence.shape[1], -len(block.y)
    for start in range(0, len(block.y), len(rows.weights)):
        current = slice_block(block, start, start + len(rows.weights))
        current_contexts = ContextTable(contexts.values, contexts.slots[start:])
        kernel.begin_slice(gate, rows, current, current_contexts, n_inputs, no_stop_step)
        for row in range(len(current.y)):
            evidence = rows.evidence[row]
            for label in range(count_classes(block) if rows.needs_evidence[row] else 0):
                probability = current.probabilities[row, label]
                probability = min(probability, 1.0) if probability > 0.0 else 0.0
                evidence[_LOG_INPUT, label] = math.log(probability + floor)
                evidence[_ROOT_INPUT, label] = root_scale * math.sqrt(probability)
        kernel.finish_slice(gate, rows, current, current_contexts, n_inputs)


class Calibrator:
    """Replaces the wrapped model's probabilities with the gate's."""

    def __init__(self, context: LearnerContext, model_name: str) -> None:
        self._context = context
        self._schema = context.schema
        self._model_name = model_name
        self._apply_hyperparameters(DEFAULT_HYPERPARAMETERS)

    def _apply_hyperparameters(self, hyperparameters: CalibratorHyperparameters) -> None:
        self._hyperparameters = hyperparameters
        self._gate = Gate(hyperparameters.gate, self._model_name)
        if self._gate.n_inputs != _N_INPUTS:
            raise ValueError(f"the gate has {self._gate.n_inputs} inputs; expected {_N_INPUTS}")

    def allocate_arrays(self, shape: Shape) -> None:
        """Do nothing. The runner resizes the gate to each block's exact class count."""

    def count_context_values(self) -> int:
        return self._gate.count_context_values(len(self._schema.classes), 0)

    def wrap_runner(self, run_block: BlockRunner, prototype_block: Block) -> BlockRunner:
        gate = self._gate
        floor, root_scale = (
            self._hyperparameters.probability_floor,
            self._hyperparameters.root_scale,
        )
        calibrate = compile_entry_point(
            calibrate_block, gate.arrays, gate.rows, prototype_block, NO_CONTEXTS, floor, root_scale
        )
        last_block, inner_block = None, prototype_block

        def run_calibrated(block: Block) -> None:
            nonlocal last_block, inner_block
            # The row methods reuse one block, and some learners cache their work for it.
            if block is not last_block:
                # With one class there is nothing to calibrate, and the model may be empty.
                has_classes = count_classes(block) > 1
                inner_block = (
                    block._replace(predict=np.ones_like(block.predict)) if has_classes else block
                )
                last_block = block if len(block.y) == 1 else None
                if count_classes(block) != len(gate.arrays.signatures):
                    gate.resize_arrays(self._schema.classes[: count_classes(block)], 0)
            contexts = self._context.served
            if len(contexts.slots) and last_block is None and inner_block is not block:
                # A label that brings its context needs no new prediction.
                inner_block.predict[:] = block.predict | (contexts.slots == NO_CONTEXT)
            run_block(inner_block)
            calibrate(gate.arrays, gate.rows, block, contexts, floor, root_scale)

        return run_calibrated

    def get_state(self) -> State:
        return {
            "hyperparameters": msgspec.to_builtins(self._hyperparameters),
            "gate": self._gate.get_state(),
        }

    def restore_state(self, state: State) -> None:
        self._apply_hyperparameters(
            msgspec.convert(state["hyperparameters"], CalibratorHyperparameters)
        )
        self._gate.resize_arrays(self._schema.classes[: len(state["gate"]["signatures"])], 0)
        self._gate.restore_state(state["gate"])
