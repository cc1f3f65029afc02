"""The `Estimator` inside every model: it encodes rows, grows arrays and calls a learner."""

import abc
import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from streamens.data.batch import Batch
from streamens.data.batch_encoder import EncodedBlock, RowErrors, find_row_errors, iter_blocks
from streamens.data.block import NO_LABEL, Block
from streamens.data.classes import select_active_probabilities
from streamens.data.contexts import NO_CONTEXTS, ContextTable, widen_contexts
from streamens.data.row_buffer import RowBuffer
from streamens.data.schema import Schema, SchemaSizes
from streamens.data.values import FeatureName, Label, read_label
from streamens.jit.arrays import Float32Array, Int64Array, round_up_capacity
from streamens.members.pool import Shape
from streamens.models.category_reset import reset_categories
from streamens.models.estimator import PredictionBatch
from streamens.models.event_log import MemberEventLog
from streamens.models.prediction_collector import PredictionCollector
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

# Predicts and learns the rows of a block in order, and writes to `block.probabilities`.
type BlockRunner = Callable[[Block], object]

MIN_ROW_CAPACITY = 256
MIN_CATEGORY_CAPACITY = 64


@dataclasses.dataclass
class LearnerContext:
    """What an estimator shares with its learner.

    `restore_state` replaces `seed`, so a learner must not read it before `allocate_arrays`.
    """

    seed: int
    schema: Schema
    event_log: MemberEventLog
    # The prediction contexts of the block that is being run, with one slot index for each row.
    served: ContextTable = NO_CONTEXTS


class BlockLearner(abc.ABC):
    """A learning algorithm over encoded blocks, and the arrays that hold what it has learned."""

    @abc.abstractmethod
    def allocate_arrays(self, shape: Shape) -> None:
        """Resize the arrays to `shape` and keep their contents. `shape.n_members` is unset."""

    @abc.abstractmethod
    def create_runner(self, prototype_block: Block) -> BlockRunner:
        """Return a runner for blocks typed as `prototype_block`, valid until `allocate_arrays`."""

    @abc.abstractmethod
    def get_state(self) -> State:
        """Return the learned state. It is called only after `allocate_arrays`."""

    @abc.abstractmethod
    def restore_state(self, state: State) -> None:
        """Load `state` into arrays that have been allocated for the saved schema."""

    def count_context_values(self) -> int:
        """Return the maximum length of a prediction's context under the current schema."""
        return 0

    def get_hyperparameters(self) -> State | None:
        """Return the settings to store that are not constructor parameters of the model."""
        return None

    def restore_hyperparameters(self, state: State) -> None:  # noqa: B027
        """Replace the default hyperparameters. It is called before `allocate_arrays`."""


class Layer(Protocol):
    """A stateful wrapper around a learner that can modify its inputs and its probabilities."""

    def allocate_arrays(self, shape: Shape) -> None:
        """Resize the arrays to `shape` and keep their contents."""

    def wrap_runner(self, run_block: BlockRunner, prototype_block: Block) -> BlockRunner:
        """Return a runner that calls `run_block`. It is valid until `allocate_arrays`."""

    def count_context_values(self) -> int:
        """Return the maximum length of a prediction's context under the current schema."""

    def get_state(self) -> State:
        """Return the hyperparameters and the learned state."""

    def restore_state(self, state: State) -> None:
        """Load `state`. `allocate_arrays` has been called unless `n_learned` is 0."""


class BlockEstimator:
    """Maintains the schema and the array capacity for `learner`, and passes it encoded blocks.

    `layers` maps stored names to layers, innermost first.
    """

    def __init__(
        self, context: LearnerContext, learner: BlockLearner, layers: Mapping[str, Layer]
    ) -> None:
        self.context = context
        self.schema = context.schema
        self.learner = learner
        self.n_learned = 0
        # Kernels release the GIL and write to shared scratch arrays, even to predict.
        self.lock = threading.RLock()
        self._layers = layers
        self._shape: Shape | None = None
        self._allocated_sizes: SchemaSizes | None = None
        self._row_capacity = 0
        self._runner: BlockRunner | None = None
        self._row_buffer: RowBuffer | None = None

    def learn_row(
        self,
        x: Mapping[FeatureName, Any],
        y: Any,
        weight: float,
        served: ContextTable = NO_CONTEXTS,
    ) -> None:
        """Learn one row without building a batch. `weight` must already be validated."""
        with self.lock:
            buffer, schema = self._row_buffer, self.schema
            try:
                label = schema.class_indices.get(y)
            except TypeError:
                label = None
            if label is None or buffer is None or not buffer.try_fill_from_dict(x):
                row = schema.validate_row(x)
                if weight == 0.0:
                    read_label(y)
                    return
                label = schema.extend_from_row(row, y)
                self._prepare_arrays(schema.sizes, 1)
                buffer = self.get_row_buffer()
                buffer.fill_from_learned_row(row, label)
            elif weight == 0.0:
                return
            else:
                buffer.record_learned_row(label)
                if self.n_learned == self._row_capacity:
                    self._ensure_capacity(schema.sizes, 1)
            buffer.y[0], buffer.w[0], buffer.predict[0] = label, weight, False
            self.n_learned += 1
            self.context.served = served
            (self._runner or self._create_runner(buffer.block))(buffer.block)

    def predict_row(
        self, x: Mapping[FeatureName, Any], served: ContextTable = NO_CONTEXTS
    ) -> list[float]:
        """Return the probability of each of `get_classes()`, without building a batch."""
        with self.lock:
            buffer = self._row_buffer
            if buffer is None or not buffer.try_fill_from_dict(x):
                row = self.schema.validate_row(x)
                if not self.n_learned:
                    return []
                buffer = self.get_row_buffer()
                buffer.fill_from_row(row)
            buffer.y[0], buffer.predict[0] = NO_LABEL, True
            self.context.served = served
            (self._runner or self._create_runner(buffer.block))(buffer.block)
            probabilities = buffer.probabilities
            if (active_indices := self.schema.class_dictionary.active_indices) is not None:
                (probabilities,) = select_active_probabilities(
                    buffer.block.probabilities, active_indices
                )
            values: list[float] = probabilities.tolist()
            return values

    def get_classes(self) -> list[Label]:
        """Return the live list of the classes that are predicted: those that have not expired."""
        return self.schema.class_dictionary.active_labels

    def count_context_values(self) -> int:
        """Return the maximum length of a prediction's context. It is 0 if the model needs none."""
        counts = [layer.count_context_values() for layer in self._layers.values()]
        return max([self.learner.count_context_values(), *counts])

    def get_row_buffer(self) -> RowBuffer:
        """Return the reusable one-row block, rebuilt if the schema has changed."""
        if self._row_buffer is None or not self._row_buffer.matches_schema():
            self._row_buffer = RowBuffer(self.schema)
        return self._row_buffer

    def process(self, batch: Batch) -> PredictionBatch:
        """Predict and learn the rows of `batch` in order. Invalid rows are reported and skipped."""
        with self.lock:
            collector = PredictionCollector(batch, self.get_classes())
            row_errors: RowErrors = {}
            contexts, slots = batch.contexts
            if len(slots):
                contexts = widen_contexts(contexts, self.count_context_values())
            try:
                for encoded in iter_blocks(self.schema, batch, row_errors):
                    contexts = self._run_block(encoded, ContextTable(contexts, slots))
                    collector.add_block(encoded)
            finally:
                self.context.served = NO_CONTEXTS
                if self._row_buffer is not None and not self._row_buffer.matches_schema():
                    self._row_buffer = None
                # The schema may be ahead of the blocks, and must fit even after an exception.
                if self.schema.classes:
                    self._ensure_capacity(self.schema.sizes, 0)
            return collector.build_predictions(row_errors, contexts)

    def process_or_raise(
        self, batch: Batch, input_rows: Int64Array | None = None
    ) -> PredictionBatch:
        """Process `batch`, or raise the error of its first invalid row and change nothing.

        `input_rows` has the number that an error gives each row, if that is not its index.
        """
        with self.lock:
            if row_errors := find_row_errors(self.schema, batch):
                row_index = min(row_errors)
                raise row_errors[row_index].at_row(
                    row_index if input_rows is None else int(input_rows[row_index])
                )
            return self.process(batch)

    def _run_block(self, encoded: EncodedBlock, batch_contexts: ContextTable) -> Float32Array:
        """Run a block, and return the batch's context values, widened if the schema needs it."""
        block, (contexts, slots) = encoded.block, batch_contexts
        n_labelled = int(np.count_nonzero(block.y != NO_LABEL))
        self._prepare_arrays(encoded.sizes, n_labelled)
        self.n_learned += n_labelled
        if len(slots):
            slots = slots[encoded.rows]
            if (width := self.count_context_values()) > contexts.shape[1]:
                contexts = widen_contexts(contexts, width)
        self.context.served = ContextTable(contexts, slots)
        (self._runner or self._create_runner(block))(block)
        return contexts

    def _prepare_arrays(self, sizes: SchemaSizes, n_new_rows: int) -> None:
        """Grow the arrays, and reset them for the categories that the schema has evicted."""
        self._ensure_capacity(sizes, n_new_rows)
        if codes := self.schema.category_dictionary.pop_evicted_codes():
            reset_categories(self.learner.get_state(), np.array(codes))

    def _ensure_capacity(self, sizes: SchemaSizes, n_new_rows: int) -> None:
        if sizes == self._allocated_sizes and self.n_learned + n_new_rows <= self._row_capacity:
            return
        n_rows = max(self.n_learned + n_new_rows, MIN_ROW_CAPACITY)
        n_categories = sizes.n_categories and max(sizes.n_categories, MIN_CATEGORY_CAPACITY)
        shape = Shape(
            n_members=0,
            n_features=round_up_capacity(sizes.n_features),
            n_classes=round_up_capacity(sizes.n_classes),
            n_categories=round_up_capacity(n_categories),
            n_rows=1 << (n_rows - 1).bit_length(),
        )
        if shape != self._shape:
            self.learner.allocate_arrays(shape)
            for layer in self._layers.values():
                layer.allocate_arrays(shape)
            self._shape, self._row_capacity, self._runner = shape, shape.n_rows, None
        self._allocated_sizes = sizes

    def _create_runner(self, prototype_block: Block) -> BlockRunner:
        runner = self.learner.create_runner(prototype_block)
        for layer in self._layers.values():
            runner = layer.wrap_runner(runner, prototype_block)
        self._runner = runner
        return runner

    def get_state(self) -> State:
        """Return the learned state. Its arrays are views, not copies."""
        return {
            "seed": self.context.seed,
            "n_learned": self.n_learned,
            "schema": self.schema.get_state(),
            "hyperparameters": self.learner.get_hyperparameters(),
            "event_log": get_array_state(self.context.event_log) if self.n_learned else None,
            "learned": self.learner.get_state() if self.n_learned else None,
            "layers": {name: layer.get_state() for name, layer in self._layers.items()},
        }

    def restore_state(self, state: State) -> None:
        """Load `state` into a new estimator that has the same parameters."""
        self.context.seed, self.n_learned = int(state["seed"]), int(state["n_learned"])
        self.schema.restore_state(state["schema"])
        self.learner.restore_hyperparameters(state["hyperparameters"])
        if self.n_learned:
            self._ensure_capacity(self.schema.sizes, 0)
            self.learner.restore_state(state["learned"])
            restore_array_state(state["event_log"], self.context.event_log)
        for name, layer in self._layers.items():
            layer.restore_state(state["layers"][name])
