"""The interface of a learner that reads a binned window and gives the gate evidence."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from streamens.data.block import Block
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.models.binning.arrays import WindowArrays
from streamens.models.calibration.rows import SliceRows
from streamens.storage.state import State

# Writes the evidence of a slice's rows and learns the labelled ones.
type ExpertRunner = Callable[[WindowArrays, SliceRows, Block], object]


class ExpertContext(NamedTuple):
    """`input_index` is the first of the gate's inputs that the expert writes."""

    seed: int
    input_index: int


class Expert(abc.ABC):
    """Its evidence is a score for each class, relative to the logarithm of its frequency."""

    stored_name: ClassVar[str]
    n_inputs: ClassVar[int] = 1

    @abc.abstractmethod
    def resize_arrays(self, window: WindowArrays) -> None:
        """Grow the arrays to the window's slots, columns, categories and classes."""

    @abc.abstractmethod
    def create_runner(self, window: WindowArrays, rows: SliceRows, block: Block) -> ExpertRunner:
        """Return a runner for arguments of these types, valid until `resize_arrays`."""

    def handle_rebinning(self, window: WindowArrays, old_bins: Int64Array | None) -> None:  # noqa: B027
        """React to new bins, or with None to moved rows. See `BinnedWindow.recompute_bins`."""

    def run_maintenance(self, window: WindowArrays, gate_weight: float) -> bool:
        """Do the work that falls between intervals. Return whether the runner is now invalid."""
        return False

    @abc.abstractmethod
    def compute_importances(self, window: WindowArrays) -> Float64Array | None:
        """Return the unnormalized importance of each window column, or None if it has none."""

    @abc.abstractmethod
    def get_state(self) -> State:
        """Return views of the learned arrays."""

    @abc.abstractmethod
    def restore_state(self, state: State, window: WindowArrays) -> None:
        """Load `state`, after `resize_arrays` for the restored window."""
