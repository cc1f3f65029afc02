"""Bagging and related ensembles. On a single chunk, each equals its batch algorithm."""

import abc
import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, override

import numpy as np

from streamens.data.block import count_classes
from streamens.jit.arrays import Float64Array, Int64Array
from streamens.members.pool import ABSTAIN
from streamens.models.chunked.base import CHUNK_MEMBER_DEFAULTS, ChunkEnsemble, Count
from streamens.models.chunked.learner import Chunk, ChunkAlgorithm, ChunkLearner
from streamens.models.chunked.resampling import (
    draw_bootstrap,
    draw_subsample,
    find_present_features,
    reweight_rows,
)
from streamens.parameters import Parameterized, UnitFraction

# Trees grow to full depth.
RESAMPLED_MEMBER_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    **CHUNK_MEMBER_DEFAULTS,
    "cart": {"min_leaf_rows": 1, "smoothing": 0.0, "max_depth": 100},
}


def is_first_chunk(learner: ChunkLearner) -> bool:
    return learner.step == learner.chunk_size


def add_sampled_member(
    learner: ChunkLearner, chunk: Chunk, weights: Float64Array, features: Int64Array | None = None
) -> int:
    """Fit a member to `chunk` with row `weights`, activate it, and return its index."""
    member = learner.fit_candidate(chunk, [reweight_rows(chunk.rows, weights)], features)
    learner.activate_member(member, 1.0, learner.compute_out_of_bag_error(member, chunk, weights))
    return member


class ResampledEnsemble(ChunkEnsemble):
    """The first chunk fits all members. Each later chunk replaces a few.

    Parameters
    ----------
    n_models
        The number of members fitted to the first chunk.
    max_models
        The maximum number of voting members, or None for `n_models`.
    members_per_chunk
        The number of members fitted to each later chunk.
    """

    _member_defaults = RESAMPLED_MEMBER_DEFAULTS
    _weights_by_accuracy: ClassVar[bool] = True

    n_models: Count = 50
    max_models: Count | None = None  # type: ignore[assignment]
    members_per_chunk: Count = 5

    @abc.abstractmethod
    def _add_members(self, learner: ChunkLearner, chunk: Chunk, count: int) -> None:
        """Fit and activate up to `count` members."""

    @override
    def _get_max_members(self) -> int:
        return self.max_models or self.n_models

    @override
    def _get_members_per_chunk(self) -> int:
        return min(self.members_per_chunk, self.n_models)

    @override
    def _create_algorithm(self) -> ChunkAlgorithm:
        return copy.replace(super()._create_algorithm(), max_sample_ratio=1)

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        if is_first_chunk(learner):
            self._add_members(learner, chunk, min(self.n_models, self.max_models or self.n_models))
            return
        self._add_members(learner, chunk, self._get_members_per_chunk())
        # Members fitted to different chunks differ in accuracy, so equal weights no longer apply.
        if self._weights_by_accuracy:
            members, active = learner.loop.members, learner.active_members
            exponent = learner.hyperparameters.accuracy_exponent
            members["weight"][active] = (1.0 - members["error"][active]) ** exponent


class BaggingMixin(Parameterized):
    """Implements `ResampledEnsemble._add_members` with an independent sample for each member.

    Parameters
    ----------
    replace
        Whether rows are drawn with replacement. Without replacement, this is subagging.
    sample
        The number of draws as a fraction of the rows. None is 1 with replacement, and 0.5 without.
    """

    replace: bool = True
    sample: UnitFraction | None = None

    def _add_members(self, learner: ChunkLearner, chunk: Chunk, count: int) -> None:
        for _ in range(count):
            self._add_member(learner, chunk, self._draw_row_weights(learner, chunk))

    def _add_member(self, learner: ChunkLearner, chunk: Chunk, weights: Float64Array) -> None:
        add_sampled_member(learner, chunk, weights)

    def _draw_row_weights(self, learner: ChunkLearner, chunk: Chunk) -> Float64Array:
        """Return each row's weight for one member. Out-of-bag rows have weight zero."""
        fraction = self.sample or self._get_default_sample(learner, chunk)
        n_draws = math.ceil(fraction * len(chunk.rows.y))
        if self.replace:
            return draw_bootstrap(chunk.normalized_weights, chunk.rng, n_draws)
        return draw_subsample(chunk.rows.w, chunk.rng, n_draws)

    def _get_default_sample(self, learner: ChunkLearner, chunk: Chunk) -> float:
        return 1.0 if self.replace else learner.hyperparameters.default_subsample


class Bagging(BaggingMixin, ResampledEnsemble):
    """Each member is fitted to its own random sample of a chunk's rows.

    Breiman, "Bagging predictors", 1996.
    """

    name = "bagging"


class RandomSubspace(BaggingMixin, ResampledEnsemble):
    """Each member is fitted to its own random subset of the features.

    Ho, "The random subspace method for constructing decision forests", 1998.

    Parameters
    ----------
    subspace
        The fraction of features that is drawn for each member.
    """

    name = "random-subspace"
    # Full trees on identical rows and few features would overfit.
    _member_defaults = CHUNK_MEMBER_DEFAULTS

    replace: bool = False
    sample: UnitFraction | None = 1.0
    subspace: UnitFraction = 0.5

    @override
    def _add_member(self, learner: ChunkLearner, chunk: Chunk, weights: Float64Array) -> None:
        present = find_present_features(chunk.rows)
        features = chunk.rng.permutation(present)[: math.ceil(self.subspace * len(present))]
        add_sampled_member(learner, chunk, weights, features)


class RandomForest(BaggingMixin, ResampledEnsemble):
    """Bagged full trees, in which each node searches a random subset of the features.

    Breiman, "Random forests", 2001.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = RandomForest(chunk_size=1000, seed=1)
    >>> model.learn_many(X[:1000], y[:1000])
    >>> model.n_members, bool((model.predict_many(X[1000:]) == y[1000:]).mean() > 0.9)
    (100, True)
    """

    name = "random-forest"
    _member_defaults = {  # noqa: RUF012
        member_name: {**parameters, "max_features": "sqrt"}
        for member_name, parameters in RESAMPLED_MEMBER_DEFAULTS.items()
    }

    n_models: Count = 100


class Pasting(ResampledEnsemble):
    """Each member is fitted to a small sample, by default half of it misclassified rows.

    Breiman, "Pasting small votes for classification in large databases and on-line", 1999.

    Parameters
    ----------
    method
        "ivotes" oversamples rows that the out-of-bag vote misclassifies; "rvotes" does not.
    bite_size
        The number of rows drawn for each member. None is half a chunk, and at most 500.
    """

    name = "pasting"

    method: Literal["ivotes", "rvotes"] = "ivotes"
    bite_size: Count | None = None
    # Members fitted to hard rows have a high individual error, so it is a poor pruning criterion.
    prune: Any = "age"

    @override
    def _add_members(self, learner: ChunkLearner, chunk: Chunk, count: int) -> None:
        hyperparameters = learner.hyperparameters
        max_bite_size = hyperparameters.max_default_bite_size
        n_draws = self.bite_size or min(math.ceil(self.chunk_size / 2), max_bite_size)
        # Every row of this chunk is out of bag for the existing members.
        tally = _count_votes(learner, learner.active_members, chunk)
        row_weights = sampling_weights = chunk.normalized_weights
        error_ema = None
        for _ in range(count):
            has_votes = tally.any(axis=1)
            if self.method == "ivotes" and has_votes.any():
                is_wrong = (tally.argmax(axis=1) != chunk.rows.y) | ~has_votes
                error = row_weights[is_wrong & has_votes].sum() / row_weights[has_votes].sum()
                if error_ema is not None:
                    error += hyperparameters.pasting_error_decay * (error_ema - error)
                error_ema = error
                clipped = min(max(error_ema, hyperparameters.min_pasting_error), 0.5)
                sampling_weights = row_weights * np.where(is_wrong, 1.0, clipped / (1.0 - clipped))
            copies = draw_bootstrap(sampling_weights, chunk.rng, n_draws)
            member = add_sampled_member(learner, chunk, copies)
            tally += _count_votes(learner, np.array([member]), chunk) * (copies == 0)[:, None]


def _count_votes(learner: ChunkLearner, members: Int64Array, chunk: Chunk) -> Int64Array:
    """Return the (rows, classes) vote counts of `members`."""
    predicted_classes = learner.loop.predicted_classes[members]
    n_rows, n_classes = learner.chunk_size, count_classes(chunk.rows)
    flat_indices = (np.arange(n_rows) * n_classes + predicted_classes)[predicted_classes != ABSTAIN]
    return np.bincount(flat_indices, minlength=n_rows * n_classes).reshape(-1, n_classes)
