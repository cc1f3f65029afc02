"""The sparse linear expert: its hyperparameters, its growing hash table and its state."""

from typing import Annotated, override

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.data.schema import MAX_CLASSES
from streamens.errors import IncompatibleSnapshotError
from streamens.jit.compilation import bind_arrays, compile_entry_point
from streamens.models.binning.arrays import CATEGORY, NUMBER, WindowArrays
from streamens.models.calibration.rows import SliceRows
from streamens.models.expert import Expert, ExpertContext, ExpertRunner
from streamens.models.sparse_linear import kernel
from streamens.storage.arrays import get_array_state, restore_array_state
from streamens.storage.state import State

HashBits = Annotated[int, msgspec.Meta(ge=10, le=26)]
PairedFeatureCount = Annotated[int, msgspec.Meta(ge=0, le=100)]
_INITIAL_SLOTS = 1 << 14
# The table doubles until it has this many slots for each learned row and class.
_SLOTS_PER_ROW_AND_CLASS = 16


class SparseLinearHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    hash_bits: HashBits = msgspec.field(name="hash_bits", default=20)
    paired_features: PairedFeatureCount = msgspec.field(name="paired_features", default=7)
    learning_rate: float = msgspec.field(name="learning_rate", default=0.05)
    many_class_rate_factor: float = msgspec.field(name="many_class_rate_factor", default=3.0)
    initial_accumulator: float = msgspec.field(name="initial_accumulator", default=1.0)
    accumulator_decay: float = msgspec.field(name="accumulator_decay", default=0.99998)


class SparseLinearExpert(Expert):
    stored_name = "sparse_linear"

    def __init__(
        self, hyperparameters: SparseLinearHyperparameters, context: ExpertContext
    ) -> None:
        self._hyperparameters = hyperparameters
        self._context = context
        self._max_slots = 1 << hyperparameters.hash_bits
        self._weights = np.zeros(min(_INITIAL_SLOTS, self._max_slots) + MAX_CLASSES, np.float32)
        self._accumulators = np.zeros_like(self._weights)
        self.arrays: kernel.SparseLinearArrays

    @property
    def _n_slots(self) -> int:
        return len(self._weights) - MAX_CLASSES

    @override
    def resize_arrays(self, window: WindowArrays) -> None:
        hyperparameters, roles = self._hyperparameters, window.columns.descriptions["role"]
        candidates = np.append(np.flatnonzero(roles == CATEGORY), np.flatnonzero(roles == NUMBER))
        paired_columns = candidates[: hyperparameters.paired_features].copy()
        self.arrays = kernel.SparseLinearArrays(
            weights=self._weights,
            accumulators=self._accumulators,
            settings=kernel.SparseLinearSettings(
                seed=self._context.seed,
                input_index=self._context.input_index,
                index_mask=self._n_slots - 1,
                learning_rate=hyperparameters.learning_rate,
                many_class_rate_factor=hyperparameters.many_class_rate_factor,
                initial_accumulator=hyperparameters.initial_accumulator,
                accumulator_decay=hyperparameters.accumulator_decay,
                paired_columns=paired_columns,
            ),
            scratch=kernel.SparseLinearScratch(
                hashes=np.zeros(len(roles), np.int64),
                offsets=np.zeros(2 + len(roles) + len(paired_columns) ** 2, np.uint64),
                gradients=np.zeros(len(window.class_weights), np.float32),
            ),
        )

    @override
    def create_runner(self, window: WindowArrays, rows: SliceRows, block: Block) -> ExpertRunner:
        run_rows = compile_entry_point(kernel.run_sparse_linear, self.arrays, window, rows, block)
        return bind_arrays(run_rows, self.arrays)

    @override
    def run_maintenance(self, window: WindowArrays, gate_weight: float) -> bool:
        n_slots, step = self._n_slots, int(window.totals["step"][0])
        required_slots = _SLOTS_PER_ROW_AND_CLASS * step * len(window.class_weights)
        if n_slots >= min(required_slots, self._max_slots):
            return False
        # A key's offset gains one bit, so both halves start as copies of the old table.
        self._weights = np.append(self._weights[:n_slots], self._weights)
        self._accumulators = np.append(self._accumulators[:n_slots], self._accumulators)
        self.resize_arrays(window)
        return True

    @override
    def compute_importances(self, window: WindowArrays) -> None:
        return None

    @override
    def get_state(self) -> State:
        return get_array_state(self.arrays)

    @override
    def restore_state(self, state: State, window: WindowArrays) -> None:
        n_slots = len(state["weights"]) - MAX_CLASSES
        if n_slots < 1 or n_slots.bit_count() != 1:
            raise IncompatibleSnapshotError(f"the hash table's size {n_slots} is not a power of 2")
        self._weights, self._accumulators = np.zeros((2, n_slots + MAX_CLASSES), np.float32)
        self.resize_arrays(window)
        restore_array_state(state, self.arrays)
