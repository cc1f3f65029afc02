"""The mixture's hyperparameters. A saved model stores them, so the defaults can change freely."""

from typing import Annotated

import msgspec

from streamens.jit.randomness import MAX_POISSON_RATE
from streamens.members import Bayes, Linear, Neighbors, Tree
from streamens.models.binning.window import WindowHyperparameters
from streamens.models.boosting.expert import BoostingHyperparameters
from streamens.models.calibration.gate import GateCombiner, GateHyperparameters
from streamens.models.combiner import CombinerHyperparameters
from streamens.models.expert_stack import StackHyperparameters
from streamens.models.mixture.suspension import SuspensionHyperparameters
from streamens.models.network.expert import NetworkHyperparameters
from streamens.models.sparse_linear.expert import SparseLinearHyperparameters

PositiveCount = Annotated[int, msgspec.Meta(ge=1)]


class ForestHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tree: Tree = msgspec.field(name="tree")
    # ADWIN's delta for replacing a tree. With 0, trees are never replaced.
    drift_delta: float = msgspec.field(name="drift_delta")


class MixtureHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Every setting of the mixture that is not a constructor parameter."""

    # The count is fixed because it is part of the kernel's type signature. All trees share one
    # window of rows, so the first forest's settings determine how categories are encoded.
    forests: tuple[ForestHyperparameters, ForestHyperparameters, ForestHyperparameters] = (
        msgspec.field(name="forests")
    )
    # The mean of the trees' Poisson weights.
    resample_rate: Annotated[float, msgspec.Meta(gt=0, le=MAX_POISSON_RATE)] = msgspec.field(
        name="resample_rate"
    )
    # The maximum number of recent rows from which a replaced member is retrained.
    max_replay_rows: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(name="max_replay_rows")
    regression: Linear = msgspec.field(name="regression")
    n_regressions: PositiveCount = msgspec.field(name="n_regressions")
    bayes: Bayes = msgspec.field(name="bayes")
    bayes_drift_delta: float = msgspec.field(name="bayes_drift_delta")
    # The model's `window` parameter overrides `neighbors.window`, and is the longest horizon.
    neighbors: Neighbors = msgspec.field(name="neighbors")
    short_horizons: tuple[PositiveCount, ...] = msgspec.field(name="short_horizons")
    has_nearest_vote: bool = msgspec.field(name="has_nearest_vote")
    # The factor on the square root of each vote.
    evidence_scale: float = msgspec.field(name="evidence_scale")
    # Without a stack, this combines the adaptive experts: forests, regressions, Bayes, neighbors.
    combiner: CombinerHyperparameters | None = msgspec.field(name="combiner")
    stack: StackHyperparameters | None = msgspec.field(name="stack")
    suspension: SuspensionHyperparameters = msgspec.field(
        name="suspension", default_factory=SuspensionHyperparameters
    )

    def count_neighbor_votes(self) -> int:
        return 2 * (len(self.short_horizons) + 1) + self.has_nearest_vote

    def count_adaptive_experts(self) -> int:
        return len(self.forests) + self.n_regressions + 1 + self.count_neighbor_votes()

    def __post_init__(self) -> None:
        # Kernels index by expert and by horizon without bounds checks.
        n_experts = self.count_adaptive_experts()
        n_weights = len(self.combiner.initial_weights) if self.combiner else 0
        if self.stack is None and n_weights != n_experts:
            raise ValueError(f"initial_weights has {n_weights} entries; expected {n_experts}")
        if list(self.short_horizons) != sorted(self.short_horizons):
            raise ValueError(f"short_horizons = {self.short_horizons} is not in ascending order")


# The gate's inputs: the prior, boosting, the sparse linear expert, and the network's two versions.
_LONG_MEMORY_WEIGHTS = (1.0, 0.3, 0.2, 0.2, 0.3)
# Those, and then the forests, regressions, Bayes, and the neighbor votes by horizon.
_ALL_WEIGHTS = (
    *(0.3 * weight for weight in _LONG_MEMORY_WEIGHTS),
    *(0.08, 0.08, 0.06, 0.06, 0.05, 0.03),
    *(0.0, 0.0, 0.0, 0.04, 0.04, 0.14, 0.11),
)

DEFAULT_HYPERPARAMETERS = MixtureHyperparameters(
    forests=(
        # Fast decay, to follow drift.
        ForestHyperparameters(
            Tree(
                max_features="sqrt",
                plain_categories=32,
                grace=2,
                min_merit=2,
                sample_rows=32,
                slow_fade=0.9,
                fast_fade=0.5,
            ),
            drift_delta=1e-5,
        ),
        # A low split threshold and no replacement, for fine boundaries and recurring concepts.
        ForestHyperparameters(
            Tree(max_features=0.6, grace=2, min_merit=1.5, slow_fade=0.99, fast_fade=0.95),
            drift_delta=0.0,
        ),
        # A high split threshold, for noisy labels.
        ForestHyperparameters(
            Tree(grace=4, min_merit=6, sample_rows=256, slow_fade=0.998, fast_fade=0.98),
            drift_delta=1e-5,
        ),
    ),
    resample_rate=6.0,
    max_replay_rows=256,
    regression=Linear(learning_rate=0.004, rate_ratio=25),
    n_regressions=2,
    bayes=Bayes(),
    bayes_drift_delta=0.002,
    neighbors=Neighbors(n_neighbors=12),
    short_horizons=(32, 256),
    has_nearest_vote=True,
    evidence_scale=4.0,
    combiner=None,
    stack=StackHyperparameters(
        window=WindowHyperparameters(),
        gate=GateHyperparameters(
            combiners=(
                GateCombiner(
                    _LONG_MEMORY_WEIGHTS,
                    process_noise=1e-8,
                    initial_loss=100.0,
                    min_weights=(0.0,) * 5,
                ),
                GateCombiner(_ALL_WEIGHTS, process_noise=1e-8, min_weights=(0.0,) * 18),
                GateCombiner(_ALL_WEIGHTS, process_noise=5e-6, initial_loss=30.0),
            )
        ),
        boosting=BoostingHyperparameters(n_trees=64, learning_rate=0.25, idle_gate_weight=0.03),
        sparse_linear=SparseLinearHyperparameters(),
        network=NetworkHyperparameters(),
    ),
)
