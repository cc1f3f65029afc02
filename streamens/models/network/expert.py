"""The network expert: its hyperparameters, initialization and state."""

from typing import Annotated, override

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.errors import IncompatibleSnapshotError
from streamens.jit.arrays import Float32Array, copy_overlap
from streamens.jit.compilation import bind_arrays, compile_entry_point
from streamens.models.binning.arrays import NUMBER, SLOW_MEAN, WindowArrays
from streamens.models.calibration.rows import SliceRows
from streamens.models.expert import Expert, ExpertContext, ExpertRunner
from streamens.models.network import kernel
from streamens.models.network.kernel import HIDDEN_UNITS, NetworkArrays
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

_EMBEDDING_STREAM, _OUTPUT_STREAM = range(2)


class NetworkHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    embedding_rate: float = msgspec.field(name="embedding_rate", default=0.2)
    output_rate: float = msgspec.field(name="output_rate", default=0.05)
    bias_rate: float = msgspec.field(name="bias_rate", default=0.1)
    initial_scale: float = msgspec.field(name="initial_scale", default=0.1)
    initial_accumulator: float = msgspec.field(name="initial_accumulator", default=1.0)
    accumulator_decay: float = msgspec.field(name="accumulator_decay", default=0.99999)
    weight_decay: float = msgspec.field(name="weight_decay", default=0.01)
    averaging_rate: float = msgspec.field(name="averaging_rate", default=0.1)
    # Each learned row is accompanied by this many random rows of the window.
    replays_per_row: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(
        name="replays_per_row", default=1
    )
    # Early on, when rows are few, it has early_replay_rows // step more, up to the maximum.
    max_early_replays: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(
        name="max_early_replays", default=3
    )
    early_replay_rows: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(
        name="early_replay_rows", default=8192
    )
    # A category gets an embedding at this row count, and may lose it after `max_idle_rows`.
    min_category_rows: Annotated[int, msgspec.Meta(ge=1)] = msgspec.field(
        name="min_category_rows", default=4
    )
    max_category_embeddings: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(
        name="max_category_embeddings", default=4096
    )
    max_idle_rows: int = msgspec.field(name="max_idle_rows", default=16_384)
    # A replayed category is dropped with up to this probability, halved at `dropout_rows` rows.
    category_dropout: float = msgspec.field(name="category_dropout", default=0.5)
    dropout_rows: float = msgspec.field(name="dropout_rows", default=100.0)


class NetworkExpert(Expert):
    stored_name = "network"
    n_inputs = 2

    def __init__(self, hyperparameters: NetworkHyperparameters, context: ExpertContext) -> None:
        self._hyperparameters = hyperparameters
        self._context = context
        self.arrays = self._allocate_arrays(n_columns=0, n_categories=0, n_rows=0, n_classes=0)

    def _allocate_arrays(
        self, n_columns: int, n_categories: int, n_rows: int, n_classes: int
    ) -> NetworkArrays:
        hyperparameters = self._hyperparameters
        descriptions = np.zeros(n_rows, kernel.EMBEDDING)
        descriptions["code"] = kernel.NO_CATEGORY
        return NetworkArrays(
            totals=np.zeros(1, kernel.NETWORK_TOTALS),
            column_rows=np.zeros(n_columns, np.int64),
            category_rows=np.zeros(n_categories, np.int32),
            descriptions=descriptions,
            embeddings=np.zeros((2, n_rows, HIDDEN_UNITS), np.float32),
            output_weights=np.zeros((2, n_classes, HIDDEN_UNITS), np.float32),
            biases=np.zeros((2, n_classes), np.float32),
            output_accumulators=np.zeros((2, n_classes), np.float32),
            settings=kernel.NetworkSettings(
                seed=self._context.seed >> 1,
                input_index=self._context.input_index,
                embedding_rate=hyperparameters.embedding_rate,
                output_rate=hyperparameters.output_rate,
                bias_rate=hyperparameters.bias_rate,
                initial_accumulator=hyperparameters.initial_accumulator,
                accumulator_decay=hyperparameters.accumulator_decay,
                weight_decay=hyperparameters.weight_decay,
                averaging_rate=hyperparameters.averaging_rate,
                replays_per_row=hyperparameters.replays_per_row,
                max_early_replays=hyperparameters.max_early_replays,
                early_replay_rows=hyperparameters.early_replay_rows,
                min_category_rows=hyperparameters.min_category_rows,
                max_category_embeddings=hyperparameters.max_category_embeddings,
                max_idle_rows=hyperparameters.max_idle_rows,
                category_dropout=hyperparameters.category_dropout,
                dropout_rows=hyperparameters.dropout_rows,
            ),
            scratch=kernel.NetworkScratch(
                input_rows=np.zeros(n_columns + 1 + kernel.INPUT_PADDING, np.uint32),
                input_scales=np.zeros(n_columns + 1 + kernel.INPUT_PADDING, np.float32),
                replayed_bins=np.zeros(n_columns, np.uint8),
                hidden=np.zeros(HIDDEN_UNITS, np.float32),
                hidden_gradients=np.zeros(HIDDEN_UNITS, np.float32),
                scores=np.zeros(n_classes, np.float32),
                gradients=np.zeros(n_classes, np.float32),
            ),
        )

    @override
    def resize_arrays(self, window: WindowArrays) -> None:
        old, hyperparameters = self.arrays, self._hyperparameters
        n_categories, n_classes = len(window.categories.bins), len(window.class_weights)
        is_dense = np.isin(window.columns.descriptions["role"], (NUMBER, SLOW_MEAN))
        n_rows = 1 + 2 * int(is_dense.sum())
        n_rows += min(n_categories, hyperparameters.max_category_embeddings)
        new = self._allocate_arrays(len(is_dense), n_categories, n_rows, n_classes)
        copy_overlap(old, new)
        self.arrays = new

        new_columns = len(old.column_rows) + np.flatnonzero(is_dense[len(old.column_rows) :])
        first_row = int(new.totals["n_embeddings"][0])
        needs_bias_row = first_row == 0
        new.column_rows[new_columns] = first_row + needs_bias_row + 2 * np.arange(len(new_columns))
        if count := needs_bias_row + 2 * len(new_columns):
            values = self._sample_normal(_EMBEDDING_STREAM, first_row, count)
            new.embeddings[:, first_row : first_row + count] = (
                hyperparameters.initial_scale * values
            )
            new.totals["n_embeddings"] += count
        for label in range(old.biases.shape[1], n_classes):
            values = self._sample_normal(_OUTPUT_STREAM, label, 1)
            new.output_weights[:, label] = 0.5 / HIDDEN_UNITS**0.5 * values

    def _sample_normal(self, stream: int, index: int, count: int) -> Float32Array:
        random = np.random.default_rng([self._context.seed, stream, index])
        return random.standard_normal((count, HIDDEN_UNITS), np.float32)

    @override
    def create_runner(self, window: WindowArrays, rows: SliceRows, block: Block) -> ExpertRunner:
        run_rows = compile_entry_point(kernel.run_network, self.arrays, window, rows, block)
        return bind_arrays(run_rows, self.arrays)

    @override
    def compute_importances(self, window: WindowArrays) -> None:
        return None

    @override
    def get_state(self) -> State:
        return get_array_state(self.arrays)

    @override
    def restore_state(self, state: State, window: WindowArrays) -> None:
        arrays = self.arrays
        n_dense_rows = int(arrays.totals["n_embeddings"][0])
        restore_array_state(state, arrays)
        # Kernels follow these indices without bounds checks.
        totals, codes = arrays.totals[0], arrays.descriptions["code"]
        if not (
            min(totals.n_category_embeddings, totals.eviction_index) >= 0
            and totals.n_embeddings == n_dense_rows + totals.n_category_embeddings <= len(codes)
            and arrays.column_rows.min(initial=0) >= 0
            and arrays.column_rows.max(initial=0) + 1 < max(totals.n_embeddings, 2)
            and arrays.category_rows.max(initial=0) < totals.n_embeddings
            and kernel.NO_CATEGORY <= codes.min() <= codes.max() < len(arrays.category_rows)
        ):
            raise IncompatibleSnapshotError("the snapshot's network has an index out of range")
