"""Learn++ and its variants for new classes, missing features and multiple sources."""

import copy
import math
from typing import Annotated, Any, NamedTuple, override

import msgspec
import numpy as np

from streamens.data.block import Block
from streamens.errors import ConfigError, quote_value
from streamens.jit.arrays import BoolArray, Float64Array, Int64Array
from streamens.members.pool import Shape
from streamens.models.chunked.base import ChunkEnsemble, Count
from streamens.models.chunked.kernel import REQUIRE_ALL, REQUIRE_ANY
from streamens.models.chunked.learner import Chunk, ChunkAlgorithm, ChunkLearner
from streamens.models.chunked.odds import compute_error_odds, compute_log_odds_weight
from streamens.models.chunked.resampling import (
    append_rows,
    draw_bootstrap,
    find_present_features,
    reweight_rows,
)
from streamens.parameters import UnitFraction
from streamens.storage.arrays import Stored


class LearnPP(ChunkEnsemble):
    """Each chunk adds members whose samples favor the rows that the ensemble misclassifies.

    Polikar, Udpa, Udpa and Honavar, "Learn++: an incremental learning algorithm for supervised
    neural networks", 2001.

    Parameters
    ----------
    members_per_chunk
        The number of members that each chunk adds.
    """

    name = "learnpp"

    members_per_chunk: Count = 5

    @override
    def _get_members_per_chunk(self) -> int:
        return self.members_per_chunk

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        self._boost_group(learner, chunk, group=0, features=None)

    def _boost_group(
        self, learner: ChunkLearner, chunk: Chunk, group: int, features: Int64Array | None
    ) -> None:
        """Add members to `group`, each boosted against the majority vote of that group."""
        distribution, odds_floor = chunk.normalized_weights, learner.hyperparameters.vote.odds_floor
        for _ in range(self.members_per_chunk):
            active = learner.active_members
            group_members = active[learner.loop.members["group"][active] == group]
            if len(group_members):
                is_wrong = learner.predict_by_majority(group_members, chunk) != chunk.rows.y
                distribution = upweight_errors(distribution, is_wrong, odds_floor)
            member = self._add_member(learner, chunk, distribution, features)
            learner.loop.members["group"][member] = group

    def _add_member(
        self,
        learner: ChunkLearner,
        chunk: Chunk,
        distribution: Float64Array,
        features: Int64Array | None,
    ) -> int:
        """Add a member fitted to a sample from `distribution`, weighted by its error under it."""
        for _ in range(learner.hyperparameters.max_fit_attempts):
            copies = draw_bootstrap(distribution, chunk.rng)
            sample = self._build_sample(learner, chunk, copies)
            member = learner.fit_candidate(chunk, [sample], features)
            error = learner.compute_errors(member, distribution)
            if error <= 0.5:
                break
        odds_floor = learner.hyperparameters.vote.odds_floor
        weight = compute_log_odds_weight(compute_error_odds(error), odds_floor)
        out_of_bag_error = learner.compute_out_of_bag_error(member, chunk, copies)
        learner.activate_member(member, weight, out_of_bag_error)
        return member

    def _build_sample(self, learner: ChunkLearner, chunk: Chunk, copies: Float64Array) -> Block:
        return reweight_rows(chunk.rows, copies)


def upweight_errors(
    distribution: Float64Array, is_wrong: BoolArray, odds_floor: float
) -> Float64Array:
    """Return `distribution`, rescaled so that the misclassified rows have half of its mass."""
    error = distribution[is_wrong].sum()
    if error == 0.0:
        return distribution
    correct_factor = max(compute_error_odds(error), odds_floor)
    rescaled: Float64Array = np.where(is_wrong, distribution, distribution * correct_factor)
    return rescaled / float(rescaled.sum())


class _ReplayBuffer(NamedTuple):
    # (classes, `remember`, features): a ring buffer of each class's most recent rows
    rows: Annotated[Float64Array, Stored("rows")]
    n_appended: Annotated[Int64Array, Stored("n_appended")]  # (classes,)


class LearnPPNC(LearnPP):
    """Learn++ for new classes: members are downweighted when others predict a class they lack.

    Muhlbaier, Topalis and Polikar, "Learn++.NC", 2009.

    Parameters
    ----------
    remember
        The number of rows kept per class, which are added to the samples of a chunk that has
        fewer rows of that class. With 0 this is the published algorithm.
    """

    name = "learnpp-nc"

    member: Any = "linear"
    remember: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 30

    @override
    def _create_algorithm(self) -> ChunkAlgorithm:
        return copy.replace(
            super()._create_algorithm(),
            uses_consult_and_vote=True,
            allocate_extra_arrays=self._allocate_replay_buffer,
        )

    def _allocate_replay_buffer(self, shape: Shape) -> _ReplayBuffer:
        return _ReplayBuffer(
            np.full((shape.n_classes, self.remember, shape.n_features), np.nan),
            np.zeros(shape.n_classes, np.int64),
        )

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        super()._learn_chunk(learner, chunk)
        if not self.remember:
            return
        buffer = learner.extra_arrays
        for label in np.unique(chunk.rows.y):
            X = chunk.rows.X[chunk.rows.y == label][-self.remember :]
            indices = (buffer.n_appended[label] + np.arange(len(X))) % self.remember
            buffer.rows[label, indices, : X.shape[1]] = X
            buffer.n_appended[label] += len(X)

    @override
    def _build_sample(self, learner: ChunkLearner, chunk: Chunk, copies: Float64Array) -> Block:
        sample, buffer = super()._build_sample(learner, chunk, copies), learner.extra_arrays
        is_scarce = np.bincount(chunk.rows.y, minlength=len(buffer.n_appended)) < self.remember
        n_replayed = buffer.n_appended * is_scarce
        labels, indices = np.nonzero(np.arange(self.remember) < n_replayed[:, None])
        X = buffer.rows[labels, indices, : sample.X.shape[1]]
        return append_rows(sample, X, np.ascontiguousarray(labels), np.ones(len(labels)))


class LearnPPMF(LearnPP):
    """Learn++ for missing features: each member uses a few, and votes only if they are present.

    Polikar, DePasquale, Syed Mohammed, Brown and Kuncheva, "Learn++.MF", 2010.

    Parameters
    ----------
    subspace
        The fraction of features that is drawn for each member, or None for the square root.
    strict
        Whether a member needs all of its features in order to vote, as published, or only one.
    """

    name = "learnpp-mf"

    members_per_chunk: Count = 20
    max_models: Count = 200
    prune: Any = "age"
    subspace: UnitFraction | None = None
    strict: bool = False

    @override
    def _create_algorithm(self) -> ChunkAlgorithm:
        required_features = REQUIRE_ALL if self.strict else REQUIRE_ANY
        return copy.replace(super()._create_algorithm(), required_features=required_features)

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        present = find_present_features(chunk.rows)
        target_size = self.subspace * len(present) if self.subspace else math.sqrt(len(present))
        size = min(max(round(target_size), 1), len(present))
        # Each use multiplies a feature's sampling weight by size / len(present).
        penalty = math.log(len(present) / size) if size else 0.0
        use_counts = learner.pool.feature_mask[learner.active_members].sum(axis=0)[present]
        for _ in range(self.members_per_chunk):
            sort_keys = penalty * use_counts - chunk.rng.gumbel(size=len(present))
            selected = sort_keys.argsort()[:size]
            self._add_member(learner, chunk, chunk.normalized_weights, present[selected])
            use_counts[selected] += 1


class LearnPPFusion(LearnPP):
    """Learn++ on each source of features, with the sources weighted by their reliability.

    Parikh and Polikar, "An ensemble-based incremental learning approach to data fusion", 2007.

    Parameters
    ----------
    sources
        The features of each source, as lists or as a dict of lists. Other features are grouped
        by the prefix before the first dot in their names, and those with no dot form one source.
    """

    name = "learnpp-fusion"

    max_models: Count = 100
    prune: Any = "age"
    sources: dict[str, list[str | int]] | list[list[str | int]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        sources = self.sources.values() if isinstance(self.sources, dict) else self.sources or ()
        self._source_by_feature: dict[object, int] = {}
        for source, names in enumerate(sources):
            for name in names:
                if self._source_by_feature.setdefault(name, source) != source:
                    raise ConfigError(f"{self.name}: feature {quote_value(name)} is in two sources")

    @override
    def _create_algorithm(self) -> ChunkAlgorithm:
        return copy.replace(
            super()._create_algorithm(),
            required_features=REQUIRE_ANY,
            compute_vote_weights=_compute_fusion_weights,
        )

    @override
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        columns_by_source: dict[object, list[int]] = {}
        for column, name in enumerate(self.schema.names[: len(chunk.rows.categorical)]):
            prefix = name.partition(".")[0] if isinstance(name, str) and "." in name else None
            source = self._source_by_feature.get(name, prefix)
            columns_by_source.setdefault(source, []).append(column)
        is_present = ~np.isnan(chunk.rows.X)
        # Column indices never change, so a source's first column is a stable group id.
        groups = [
            (columns[0], columns)
            for columns in columns_by_source.values()
            if is_present[:, columns].any()
        ]
        for group, features in groups or [(-1, [])]:
            has_source = is_present[:, features].any(axis=1) if features else 1.0
            weights = chunk.normalized_weights * has_source
            source_chunk = copy.replace(chunk, normalized_weights=weights / weights.sum())
            source_chunk.rng = chunk.rng
            self._boost_group(learner, source_chunk, group, np.array(features, np.int64))


def _compute_fusion_weights(learner: ChunkLearner) -> Float64Array:
    """Return vote weights that sum, per source, to the log-odds of its mean held-out accuracy."""
    members = learner.loop.members[learner.active_members]
    _, sources, sizes = np.unique(members["group"], return_inverse=True, return_counts=True)
    errors = (np.bincount(sources, members["error"]) / sizes).clip(1e-9, 1 - 1e-9)
    n_other_classes = max(np.count_nonzero(learner.loop.class_weights) - 1, 1)
    error_odds = np.maximum(errors / (1 - errors), learner.hyperparameters.vote.odds_floor)
    reliability = np.log(n_other_classes / error_odds).clip(0)
    member_weights = members["weight"] + 1e-9
    source_factors = reliability / np.bincount(sources, member_weights)
    weights: Float64Array = member_weights * source_factors[sources]
    return weights
