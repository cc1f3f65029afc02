"""Hyperparameters of the softmax regression member."""

from typing import Annotated

import msgspec
import numpy as np

from streamens.data.schema import Schema
from streamens.jit.arrays import Float64Array
from streamens.members.base import Member
from streamens.members.linear.kernel import LinearPool, LinearSettings, allocate_linear_pool
from streamens.members.pool import Shape
from streamens.parameters import ByteBudget, UnitFraction


class Linear(Member):
    """Softmax regression by stochastic gradient descent. It standardizes its inputs.

    Parameters
    ----------
    learning_rate
        The step size for a row of average weight. The step size starts higher and decays to this
        value, not to zero, so the model keeps adapting to drift.
    rate_ratio
        The ratio of each member's learning rate to the previous member's. Rates are capped at 1.
    max_category_bytes
        The memory limit for each member's categories. Further categories count as missing.
    """

    name = "linear"
    shared_scratch = ("inputs",)
    fit_passes = 4

    learning_rate: UnitFraction = 0.01
    rate_ratio: Annotated[float, msgspec.Meta(ge=1, le=1000)] = 1.0
    max_category_bytes: ByteBudget = 1 << 20

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> LinearPool:
        exponents = np.arange(shape.n_members) * np.log(self.rate_ratio)
        rates = self.learning_rate * np.exp(exponents.clip(max=-np.log(self.learning_rate)))
        return allocate_linear_pool(shape, LinearSettings(rates), self.max_category_bytes)

    def compute_importances(self, pool: LinearPool, schema: Schema) -> Float64Array:
        """Return the change in class scores that a typical value of each feature causes."""
        importances: Float64Array = np.abs(pool.coefficients).sum(axis=2)
        for column, codes in schema.codes.items():
            stored_codes = [code for code in codes.values() if code < len(pool.category_row_counts)]
            row_counts = pool.category_row_counts[stored_codes]
            magnitudes = np.abs(pool.category_coefficients[:, stored_codes]).sum(axis=2)
            importances[:, column] = (magnitudes * row_counts).sum(axis=1) / max(
                row_counts.sum(), 1.0
            )
        return importances
