"""The default model: long-memory and adaptive experts behind a gate."""

from collections.abc import Callable
from typing import Annotated, override

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.jit.arrays import Float32Array, Float64Array
from streamens.members.neighbors.config import WindowRows
from streamens.members.pool import ABSTAIN, Shape
from streamens.models.base import Model
from streamens.models.block_estimator import BlockLearner, BlockRunner, LearnerContext
from streamens.models.calibration.gate import Gate
from streamens.models.event_log import record_initial_members
from streamens.models.expert_stack import ExpertStack
from streamens.models.inspection import MemberStatistics
from streamens.models.mixture.adaptive_experts import AdaptiveExperts
from streamens.models.mixture.hyperparameters import DEFAULT_HYPERPARAMETERS, MixtureHyperparameters
from streamens.models.mixture.suspension import Suspension
from streamens.storage.state import State


class Mixture(Model):
    """Boosted trees, a network, a sparse linear model and fast-forgetting experts behind a gate.

    Parameters
    ----------
    n_models
        The number of incremental trees. There are always 13 other members.
    window
        The number of most recent rows that the neighbors search, limited to 1 MB.
    """

    name = "mixture"

    n_models: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 8
    window: WindowRows = 2048

    @override
    def _create_learner(self, context: LearnerContext) -> MixtureLearner:
        return MixtureLearner(context, self.n_models, self.window, DEFAULT_HYPERPARAMETERS)


class MixtureLearner(BlockLearner):
    """Runs the adaptive experts as the optional experts of a stack, or alone if it has no stack."""

    def __init__(
        self,
        context: LearnerContext,
        n_trees: int,
        window: int,
        hyperparameters: MixtureHyperparameters,
    ) -> None:
        self._context = context
        self._n_trees = n_trees
        self._window = window
        self._apply_hyperparameters(hyperparameters)

    def _apply_hyperparameters(self, hyperparameters: MixtureHyperparameters) -> None:
        self._hyperparameters = hyperparameters
        self.adaptive = AdaptiveExperts(self._context, self._n_trees, self._window, hyperparameters)
        self.suspension = Suspension()
        self.stack = hyperparameters.stack and ExpertStack(
            self._context, Mixture.name, hyperparameters.stack, self
        )

    # The `OptionalExperts` protocol

    @property
    def n_inputs(self) -> int:
        return self._hyperparameters.count_adaptive_experts()

    @property
    def is_active(self) -> bool:
        return self.suspension.is_active

    def create_evidence_runner(
        self, prototype_block: Block
    ) -> Callable[[Block, Float32Array], object]:
        return self.adaptive.create_runner(prototype_block)

    def run_maintenance(self, gate: Gate, step: int) -> None:
        was_active = self.is_active
        self.suspension.update(gate.arrays.totals[0], step, self._hyperparameters.suspension)
        if self.is_active and not was_active:
            self.adaptive.skip_to_step(step)
            gate.arrays.losses[0] = 0.0
            gate.arrays.losses[1:] = self._hyperparameters.suspension.resume_loss

    # The `BlockLearner` interface

    @override
    def get_hyperparameters(self) -> State:
        state: State = msgspec.to_builtins(self._hyperparameters)
        return state

    @override
    def restore_hyperparameters(self, state: State) -> None:
        self._apply_hyperparameters(msgspec.convert(state, MixtureHyperparameters))

    @override
    def count_context_values(self) -> int:
        return self.stack.count_context_values() if self.stack else 0

    @override
    def allocate_arrays(self, shape: Shape) -> None:
        if self.adaptive.pools is None:
            record_initial_members(self._context.event_log, self.count_members())
        self.adaptive.allocate_arrays(shape)
        if self.stack:
            self.stack.allocate_arrays(shape)

    @override
    def create_runner(self, prototype_block: Block) -> BlockRunner:
        if self.stack:
            return self.stack.create_runner(prototype_block)
        run_experts = self.adaptive.create_runner(prototype_block)
        no_evidence = np.zeros((0, 0, 0), np.float32)
        return lambda block: run_experts(block, no_evidence)

    @override
    def get_state(self) -> State:
        state = self.adaptive.get_state()
        if self.stack:
            state |= {
                "stack": self.stack.get_state(),
                "suspension": msgspec.to_builtins(self.suspension),
            }
        return state

    @override
    def restore_state(self, state: State) -> None:
        self.adaptive.restore_state(state)
        if self.stack:
            self.stack.restore_state(state["stack"])
            self.suspension = msgspec.convert(state["suspension"], Suspension)

    # The `InspectableLearner` protocol. The stack's experts are the last members.

    def count_members(self) -> int:
        stack = self._hyperparameters.stack
        experts = (stack.boosting, stack.sparse_linear, stack.network) if stack else ()
        return self.adaptive.count_members() + sum(expert is not None for expert in experts)

    def get_member_statistics(self) -> MemberStatistics:
        # A negative weight only compensates for correlated experts, so it is reported as zero.
        if not (stack := self.stack):
            return self.adaptive.get_member_statistics(self.adaptive.combiner.weights.clip(0))
        weights = stack.gate.compute_input_weights(stack.n_active_inputs).clip(0)
        adaptive = self.adaptive.get_member_statistics(weights[stack.n_required_inputs :])
        first_inputs, padding = list(stack.experts), (0, len(stack.experts))
        expert_weights = np.add.reduceat(weights[: stack.n_required_inputs], first_inputs)
        return MemberStatistics(
            learned_row_count=stack.window.step,
            created_at_rows=np.pad(adaptive.created_at_rows, padding),
            errors=np.append(adaptive.errors, stack.gate.arrays.input_errors[first_inputs]),
            weights=np.append(adaptive.weights, expert_weights),
            idle_rows=np.pad(adaptive.idle_rows, padding),
            predicted_classes=np.pad(
                adaptive.predicted_classes, (padding, (0, 0)), constant_values=ABSTAIN
            ),
        )

    def compute_importances(self) -> Float64Array:
        importances = self.adaptive.compute_importances()
        if not self.stack:
            return importances
        return np.vstack([importances, self.stack.compute_expert_importances(importances.shape[1])])
