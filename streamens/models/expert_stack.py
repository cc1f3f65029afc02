"""The learner behind `mixture`, `gradient-boosting` and `sparse-linear`.

It cuts a block into slices. For each, it encodes the rows into the window, runs the experts and
then the gate. Between intervals of learned rows it rebins, fits trees and frees window slots.
The intervals end at fixed row counts, so results do not depend on batch boundaries.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Protocol, override

import msgspec
import numpy as np

from streamens.data.block import Block, count_classes, slice_block
from streamens.data.contexts import NO_CONTEXTS, ContextTable
from streamens.jit.arrays import BoolArray, Float32Array, Float64Array
from streamens.jit.compilation import compile_entry_point
from streamens.members.pool import Shape
from streamens.models.binning.kernel import encode_rows
from streamens.models.binning.window import BinnedWindow, WindowHyperparameters
from streamens.models.block_estimator import BlockLearner, BlockRunner, LearnerContext
from streamens.models.boosting.expert import BoostingExpert, BoostingHyperparameters
from streamens.models.calibration.gate import Gate, GateHyperparameters
from streamens.models.calibration.kernel import begin_slice, finish_slice
from streamens.models.expert import Expert, ExpertContext, ExpertRunner
from streamens.models.network.expert import NetworkExpert, NetworkHyperparameters
from streamens.models.sparse_linear.expert import SparseLinearExpert, SparseLinearHyperparameters
from streamens.storage.state import State

RowInterval = Annotated[int, msgspec.Meta(ge=1, le=100_000)]
FIRST_INTERVAL_ROWS = 8


class StackHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    window: WindowHyperparameters = msgspec.field(name="window")
    # Its inputs are the prior, the experts below in order, and then any optional experts.
    gate: GateHyperparameters = msgspec.field(name="gate")
    boosting: BoostingHyperparameters | None = msgspec.field(name="boosting", default=None)
    sparse_linear: SparseLinearHyperparameters | None = msgspec.field(
        name="sparse_linear", default=None
    )
    network: NetworkHyperparameters | None = msgspec.field(name="network", default=None)
    # An interval is the rows learned so far divided by `interval_divisor`, within these limits.
    interval_divisor: RowInterval = msgspec.field(name="interval_divisor", default=32)
    min_interval: RowInterval = msgspec.field(name="min_interval", default=32)
    max_interval: RowInterval = msgspec.field(name="max_interval", default=512)
    records_trees: bool = msgspec.field(name="records_trees", default=False)


class OptionalExperts(Protocol):
    """Experts that do not use the window, and that are suspended while they do not help."""

    @property
    def n_inputs(self) -> int: ...

    @property
    def is_active(self) -> bool: ...

    def create_evidence_runner(
        self, prototype_block: Block
    ) -> Callable[[Block, Float32Array], object]:
        """Return a runner that writes the last inputs of a (rows, inputs, classes) array."""

    def run_maintenance(self, gate: Gate, step: int) -> None:
        """Decide whether to be active during the next interval."""


class ExpertStack(BlockLearner):
    def __init__(
        self,
        context: LearnerContext,
        model_name: str,
        hyperparameters: StackHyperparameters,
        optional_experts: OptionalExperts | None = None,
    ) -> None:
        self._context = context
        self._model_name = model_name
        self._optional_experts = optional_experts
        self._apply_hyperparameters(hyperparameters)

    def _apply_hyperparameters(self, hyperparameters: StackHyperparameters) -> None:
        self._hyperparameters = hyperparameters
        self.window = BinnedWindow(hyperparameters.window)
        self.gate = Gate(hyperparameters.gate, self._model_name)
        self.experts: dict[int, Expert] = {}  # by their first input
        self._sizes = (0, 0)  # features and classes
        self._expert_runners: list[ExpertRunner] | None = None
        self.n_required_inputs = 1 + sum(
            expert.n_inputs for expert in self._create_experts().values()
        )
        # Kernels index the gate's inputs without bounds checks.
        n_optional = self._optional_experts.n_inputs if self._optional_experts else 0
        expected = self.n_required_inputs, self.n_required_inputs + n_optional
        actual = int(self.gate.arrays.settings.input_counts[0]), self.gate.n_inputs
        if actual != expected:
            raise ValueError(f"the gate's input counts are {actual}; expected {expected}")

    def _create_experts(self) -> dict[int, Expert]:
        hyperparameters, experts = self._hyperparameters, dict[int, Expert]()
        event_log = self._context.event_log if hyperparameters.records_trees else None
        factories: list[tuple[Any, Callable[..., Expert]]] = [
            (hyperparameters.boosting, functools.partial(BoostingExpert, event_log=event_log)),
            (hyperparameters.sparse_linear, SparseLinearExpert),
            (hyperparameters.network, NetworkExpert),
        ]
        input_index = 1
        for settings, create_expert in factories:
            if settings is not None:
                expert = create_expert(settings, ExpertContext(self._context.seed, input_index))
                experts[input_index] = expert
                input_index += expert.n_inputs
        return experts

    @property
    def n_active_inputs(self) -> int:
        is_active = self._optional_experts is not None and self._optional_experts.is_active
        return self.gate.n_inputs if is_active else self.n_required_inputs

    @override
    def get_hyperparameters(self) -> State:
        state: State = msgspec.to_builtins(self._hyperparameters)
        return state

    @override
    def restore_hyperparameters(self, state: State) -> None:
        self._apply_hyperparameters(msgspec.convert(state, StackHyperparameters))

    @override
    def count_context_values(self) -> int:
        schema = self._context.schema
        n_statistics = self.window.count_statistics(int(schema.get_categorical_mask().sum()))
        return self.gate.count_context_values(len(schema.classes), n_statistics)

    @override
    def allocate_arrays(self, shape: Shape) -> None:
        """Resize for the categories. The runner resizes for each block's features and classes."""
        if not self.experts:  # Only now is the seed final.
            self.experts = self._create_experts()
            self.window.reserve_slots(FIRST_INTERVAL_ROWS)
        self.window.resize_categories(shape.n_categories)
        if self._sizes[1]:
            self._resize_experts()

    def _resize_experts(self) -> None:
        for expert in self.experts.values():
            expert.resize_arrays(self.window.arrays)
        self._expert_runners = None

    def _extend_schema(self, categorical: BoolArray, n_classes: int) -> None:
        has_moved_rows = self.window.extend_schema(categorical, n_classes)
        self.gate.resize_arrays(
            self._context.schema.classes[:n_classes], self.window.n_statistics, len(categorical)
        )
        self.window.resize_slice(len(self.gate.rows.weights))
        self._sizes = len(categorical), n_classes
        self._resize_experts()
        for expert in self.experts.values() if has_moved_rows else ():
            expert.handle_rebinning(self.window.arrays, None)

    @override
    def create_runner(self, prototype_block: Block) -> BlockRunner:
        context, gate, window = self._context, self.gate, self.window
        optional_experts = self._optional_experts
        arguments = gate.rows, prototype_block, NO_CONTEXTS
        begin = compile_entry_point(begin_slice, gate.arrays, *arguments, 0, 0)
        finish = compile_entry_point(finish_slice, gate.arrays, *arguments, 0)
        encode = compile_entry_point(encode_rows, window.arrays, *arguments)
        run_optional_experts = optional_experts and optional_experts.create_evidence_runner(
            prototype_block
        )

        def run_block(block: Block) -> None:
            if (len(block.categorical), block.probabilities.shape[1]) != self._sizes:
                self._extend_schema(block.categorical, count_classes(block))
            contexts = context.served
            while True:
                rows, n_inputs = gate.rows, self.n_active_inputs
                stop_step = window.interval_end_step
                n_rows = begin(gate.arrays, rows, block, contexts, n_inputs, stop_step)
                is_last = n_rows == len(block.y)
                current = block if is_last else slice_block(block, 0, n_rows)
                step = encode(window.arrays, rows, current, contexts)
                for run_expert in self._expert_runners or self._create_expert_runners(block):
                    run_expert(window.arrays, rows, current)
                if run_optional_experts and n_inputs > self.n_required_inputs:
                    run_optional_experts(current, rows.evidence)
                finish(gate.arrays, rows, current, contexts, n_inputs)
                if step == stop_step:
                    self._run_maintenance(step)
                if is_last:
                    return
                block = slice_block(block, n_rows, len(block.y))
                contexts = ContextTable(contexts.values, contexts.slots[n_rows:])

        return run_block

    def _create_expert_runners(self, block: Block) -> list[ExpertRunner]:
        self._expert_runners = [
            expert.create_runner(self.window.arrays, self.gate.rows, block)
            for expert in self.experts.values()
        ]
        return self._expert_runners

    def _run_maintenance(self, step: int) -> None:
        window, hyperparameters = self.window, self._hyperparameters
        if window.is_binning_due():
            old_bins = window.recompute_bins(np.random.default_rng([self._context.seed, step]))
            for expert in self.experts.values():
                expert.handle_rebinning(window.arrays, old_bins)
        input_weights = self.gate.compute_input_weights(self.n_active_inputs)
        for input_index, expert in self.experts.items():
            if expert.run_maintenance(window.arrays, input_weights[input_index]):
                self._expert_runners = None
        if self._optional_experts:
            self._optional_experts.run_maintenance(self.gate, step)

        capacity = len(window.arrays.rows.labels)
        interval = max(step // hyperparameters.interval_divisor, hyperparameters.min_interval)
        window.reserve_slots(min(interval, step, hyperparameters.max_interval))
        if len(window.arrays.rows.labels) != capacity:
            self._resize_experts()

    def compute_expert_importances(self, n_features: int) -> Float64Array:
        """Return unnormalized (experts, `n_features`) importances. They are zero if unknown."""
        features = self.window.arrays.columns.descriptions["feature"]
        importances = np.zeros((len(self.experts), n_features))
        for out, expert in zip(importances, self.experts.values(), strict=True):
            if (by_column := expert.compute_importances(self.window.arrays)) is not None:
                np.add.at(out, features, by_column)
        return importances

    @override
    def get_state(self) -> State:
        return {
            "feature_count": self._sizes[0],
            "gate": self.gate.get_state(),
            "window": self.window.get_state(),
        } | {expert.stored_name: expert.get_state() for expert in self.experts.values()}

    @override
    def restore_state(self, state: State) -> None:
        categorical = self._context.schema.get_categorical_mask()[: state["feature_count"]]
        self._extend_schema(categorical, len(state["gate"]["signatures"]))
        self.gate.restore_state(state["gate"])
        self.window.restore_state(state["window"])
        self._resize_experts()
        for expert in self.experts.values():
            expert.restore_state(state[expert.stored_name], self.window.arrays)
