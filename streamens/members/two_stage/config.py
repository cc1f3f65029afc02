"""The member of double bagging: a main learner whose features include a helper's log-odds."""

import sys
from typing import Any, cast

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes, create_labelled_block
from streamens.data.schema import Schema
from streamens.jit.compilation import run_on_pool
from streamens.members.base import Member
from streamens.members.pool import Shape
from streamens.members.two_stage.kernel import (
    AnyTwoStagePool,
    TwoStagePool,
    allocate_two_stage_pool,
    compute_log_odds,
    unwrap_pool,
)
from streamens.members.validation import validate_index_range
from streamens.storage.state import State


class _NumberedSchema:
    names = range(sys.maxsize)

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def __getattr__(self, name: str) -> Any:
        return getattr(self._schema, name)


def create_numbered_schema(schema: Schema) -> Schema:
    """Return a live view of `schema` in which each feature's name is its column index.

    It serves members whose input has derived columns, which `schema` has no names for.
    """
    return cast(Schema, _NumberedSchema(schema))


class TwoStageMember(Member):
    """A `helper` member and a `main` member, which is two-stage too if there are more helpers.

    Call `fit_helpers` before `fit`, with different rows.
    """

    name = "two-stage"

    helper: Any
    main: Any

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> Any:
        main_shape = shape._replace(n_features=shape.n_features + shape.n_classes)
        main = self.main.allocate_pool(main_shape, create_numbered_schema(schema), seed)
        return allocate_two_stage_pool(shape, self.helper.allocate_pool(shape, schema, seed), main)

    def fit_helpers(
        self, pool: AnyTwoStagePool, member: int, rows: Block, n_features: int, random_seed: int
    ) -> None:
        """Fit each helper to the first `n_features` columns, which exclude any log-odds."""
        pool = unwrap_pool(pool)
        pool.n_classes[member] = count_classes(rows) if len(rows.y) else 0
        if len(rows.y):
            _fit_stage(self.helper, pool.helper, member, rows, n_features, random_seed)
        if isinstance(self.main, TwoStageMember):
            augmented_rows = _augment_features(pool, member, rows)
            main_pool = cast(AnyTwoStagePool, pool.main)
            self.main.fit_helpers(main_pool, member, augmented_rows, n_features, random_seed)

    def fit(
        self, pool: AnyTwoStagePool, member: int, rows: Block, step: int, random_seed: int
    ) -> None:
        pool = unwrap_pool(pool)
        pool.n_features[member] = len(rows.categorical)
        augmented_rows = _augment_features(pool, member, rows)
        n_columns = len(augmented_rows.categorical)
        _fit_stage(self.main, pool.main, member, augmented_rows, n_columns, random_seed)

    def copy_state(self, source: AnyTwoStagePool, target: AnyTwoStagePool, step: int) -> None:
        source, target = unwrap_pool(source), unwrap_pool(target)
        super().copy_state(source, target, step)
        self.helper.copy_state(source.helper, target.helper, step)
        self.main.copy_state(source.main, target.main, step)

    def get_pool_state(self, pool: AnyTwoStagePool) -> State:
        pool = unwrap_pool(pool)
        return super().get_pool_state(pool) | {
            "helper": self.helper.get_pool_state(pool.helper),
            "main": self.main.get_pool_state(pool.main),
        }

    def restore_pool_state(self, state: State, pool: AnyTwoStagePool) -> None:
        pool = unwrap_pool(pool)
        super().restore_pool_state(state, pool)
        self.helper.restore_pool_state(state["helper"], pool.helper)
        self.main.restore_pool_state(state["main"], pool.main)
        max_features = pool.feature_mask.shape[1]
        max_classes = len(pool.scratch.helper_probabilities)
        validate_index_range("n_features", pool.n_features, max_features + 1)
        validate_index_range("n_classes", pool.n_classes, max_classes + 1)


def _fit_stage(
    stage: Member, pool: Any, member: int, rows: Block, n_features: int, random_seed: int
) -> None:
    """Fit one member of the stage's `pool` to the first `n_features` columns of `rows`."""
    pool.feature_mask[member] = np.arange(pool.feature_mask.shape[1]) < n_features
    stage.fit(pool, member, rows, 0, random_seed)


def _augment_features(pool: TwoStagePool, member: int, rows: Block) -> Block:
    """Return `rows` with one extra numeric column per class: the helper's log-odds."""
    log_odds = np.empty((len(rows.y), pool.n_classes[member]))
    unlabelled_rows = rows._replace(y=np.full(len(rows.y), NO_LABEL))
    probabilities = pool.scratch.helper_probabilities
    run_on_pool(compute_log_odds, pool.helper, member, unlabelled_rows, probabilities, log_odds)
    categorical = np.concatenate([rows.categorical, np.zeros(log_odds.shape[1], np.bool_)])
    X = np.hstack([rows.X, log_odds])
    return create_labelled_block(rows._replace(categorical=categorical), X, rows.y, rows.w)
