"""The `sparse-linear` model."""

from typing import override

from streamens.models.base import Model
from streamens.models.binning.window import WindowHyperparameters
from streamens.models.block_estimator import LearnerContext
from streamens.models.calibration.gate import GateCombiner, GateHyperparameters
from streamens.models.expert_stack import ExpertStack, StackHyperparameters
from streamens.models.sparse_linear.expert import (
    HashBits,
    PairedFeatureCount,
    SparseLinearHyperparameters,
)
from streamens.parameters import UnitFraction


class SparseLinear(Model):
    """Softmax regression on hashed categories and binned numbers, with an AdaGrad step.

    Parameters
    ----------
    learning_rate
        The base step, which each weight divides by the root of its summed squared gradients.
    paired_features
        Every two of this many features also form a feature. Categorical ones are taken first.
    hash_bits
        The table of weights grows to 2 ** `hash_bits` entries, of 8 bytes each.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> model = SparseLinear(seed=1)
    >>> evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy()).get() > 0.85
    True
    """

    name = "sparse-linear"

    learning_rate: UnitFraction = 0.05
    paired_features: PairedFeatureCount = 7
    hash_bits: HashBits = 20

    @override
    def _create_learner(self, context: LearnerContext) -> ExpertStack:
        hyperparameters = StackHyperparameters(
            # The window only supplies the sample from which bins are chosen.
            window=WindowHyperparameters(max_rows=4096, has_statistics=False, max_retentions=0),
            gate=GateHyperparameters((GateCombiner((1.0, 1.0), 1e-8, min_weights=(0.0, 0.1)),)),
            sparse_linear=SparseLinearHyperparameters(
                hash_bits=self.hash_bits,
                paired_features=self.paired_features,
                learning_rate=self.learning_rate,
            ),
            interval_divisor=4,
            max_interval=1024,
        )
        return ExpertStack(context, self.name, hyperparameters)
