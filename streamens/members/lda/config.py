"""Hyperparameters of the linear discriminant analysis member."""

from typing import Annotated

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.data.schema import Schema
from streamens.jit.arrays import Float64Array
from streamens.jit.compilation import run_on_pool
from streamens.members.base import Member
from streamens.members.lda.kernel import (
    LdaPool,
    LdaSettings,
    allocate_lda_pool,
    fit_lda,
)
from streamens.members.pool import Shape
from streamens.members.scaling import WARMUP_VALUE_COUNT
from streamens.parameters import ByteBudget, UnitFraction


class Lda(Member):
    """Gaussian classes with a pooled covariance. Categorical features are scored as in naive Bayes.

    Parameters
    ----------
    shrinkage
        The fraction by which correlations are shrunk towards zero, or None to estimate it.
    max_correlated
        The number of features whose correlations are modelled, at quadratic time and memory cost.
        Further features count as independent.
    max_category_bytes
        The memory limit for each member's categories. Further categories count as missing.
    """

    name = "lda"
    shared_scratch = ("values",)

    shrinkage: UnitFraction | None = None
    max_correlated: Annotated[int, msgspec.Meta(ge=0, le=2048)] = 128
    max_category_bytes: ByteBudget = 1 << 20

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> LdaPool:
        settings = LdaSettings(self.shrinkage or 0.0)
        return allocate_lda_pool(shape, settings, self.max_correlated, self.max_category_bytes)

    def fit(self, pool: LdaPool, member: int, rows: Block, step: int, random_seed: int) -> None:
        # A pool's first rows only initialize its feature scales, so fit them a second time.
        needs_warmup = len(rows.y) >= WARMUP_VALUE_COUNT and not pool.scales["count"].any()
        for _ in range(2 if needs_warmup else 1):
            run_on_pool(fit_lda, pool, member, rows)

    def compute_importances(self, pool: LdaPool, schema: Schema) -> Float64Array:
        """Return the change in class scores per standard deviation of each numeric feature."""
        standard_deviations = np.sqrt(
            pool.squared_deviations / np.maximum(pool.mean_weights.sum(axis=1), 1e-300)
        )
        importances: Float64Array = np.abs(pool.coefficients).sum(axis=1) * standard_deviations
        return importances
