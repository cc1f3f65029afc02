"""Hyperparameters of the naive Bayes member."""

from streamens.data.schema import Schema
from streamens.members.base import Member
from streamens.members.bayes.kernel import BayesPool, BayesSettings, allocate_bayes_pool
from streamens.members.pool import Shape
from streamens.parameters import ByteBudget, UnitFraction


class Bayes(Member):
    """Naive Bayes, with Gaussians for numeric features and smoothed counts for categorical ones.

    Parameters
    ----------
    variance_floor
        The fraction of a feature's overall variance that is added to each class's variance.
    max_category_bytes
        The memory limit for each member's categories. Further categories count as missing.
    """

    name = "bayes"
    shared_scratch = ("contexts",)

    variance_floor: UnitFraction = 0.01
    max_category_bytes: ByteBudget = 1 << 20

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> BayesPool:
        return allocate_bayes_pool(
            shape, BayesSettings(self.variance_floor), self.max_category_bytes
        )
