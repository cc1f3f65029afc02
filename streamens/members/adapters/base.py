"""Base classes for third-party estimators, whose pools hold Python objects instead of arrays."""

import pickle
from typing import Any

import numpy as np

from streamens.data.block import Block
from streamens.members.base import Member
from streamens.members.pool import Shape
from streamens.storage.arrays import restore_array
from streamens.storage.state import State


class ExternalEstimatorPool:
    """An interpreted pool. `models[member]` is the member's estimator, or None if untrained."""

    def __init__(self, shape: Shape) -> None:
        self.feature_mask = np.zeros((shape.n_members, shape.n_features), np.bool_)
        self.models: list[Any] = [None] * shape.n_members

    def reset_member(
        self, member: int, segment: Block, n_recent: int, step: int, random_seed: int
    ) -> None:
        self.models[member] = None


class ExternalEstimatorAdapter(Member):
    """Members that are cloned from `template` and pickled in snapshots."""

    template: Any

    def copy_state(
        self, source: ExternalEstimatorPool, target: ExternalEstimatorPool, step: int
    ) -> None:
        target.models[: len(source.models)] = source.models
        target.feature_mask[: len(source.models), : source.feature_mask.shape[1]] = (
            source.feature_mask
        )

    def get_pool_state(self, pool: ExternalEstimatorPool) -> State:
        return {
            "feature_mask": pool.feature_mask,
            "pickle": np.frombuffer(pickle.dumps(pool.models), np.uint8),
        }

    def restore_pool_state(self, state: State, pool: ExternalEstimatorPool) -> None:
        restore_array(state["feature_mask"], pool.feature_mask, "feature_mask")
        pool.models = pickle.loads(state["pickle"].tobytes())
