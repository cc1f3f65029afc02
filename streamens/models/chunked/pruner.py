"""The limits on a chunk ensemble: pruning, the byte budget, and the archive of pruned members."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from streamens.data.block import count_classes, slice_block
from streamens.jit.arrays import Int64Array, round_up_capacity
from streamens.members.pool import Shape
from streamens.models import pruning
from streamens.models.chunked.kernel import ARCHIVED, FREE
from streamens.models.chunked.learner import Chunk, ChunkLearner
from streamens.models.chunked.odds import compute_error_odds, compute_log_odds_weight
from streamens.models.event_log import CAUSES, RECALLED
from streamens.storage.arrays import count_bytes


@dataclasses.dataclass(kw_only=True)
class MemberPruner:
    """Prunes, archives and recalls the members of `learner`. See `ChunkEnsemble` for the limits."""

    learner: ChunkLearner
    policy: pruning.PruningPolicy
    get_max_members: Callable[[], int]
    max_bytes: int | None
    stale_chunks: int
    archive_size: int
    _cached_member_bytes: tuple[Shape, int] | None = dataclasses.field(default=None, init=False)

    def enforce_limits(self, chunk: Chunk) -> None:
        """Prune stale members, then apply `max_members`, `max_bytes` and `archive_size`."""
        learner = self.learner
        if self.policy == "none":
            return
        if self.policy == "stale":
            active = learner.active_members
            idle_rows = learner.step - learner.loop.members["last_active_row"][active]
            is_stale = idle_rows > self.stale_chunks * learner.chunk_size
            self.prune_unless_protected(active[is_stale], "stale")
        self.prune_to_count(self.get_max_members(), pruning.get_prune_reason(self.policy))
        archive_capacity = self.archive_size
        if self.max_bytes is not None:
            n_within_budget = max(self.max_bytes // self._measure_member_bytes(chunk), 1)
            self.prune_to_count(n_within_budget, "bytes")
            archive_capacity = min(archive_capacity, n_within_budget - learner.count_members())
        self._trim_archive(chunk, archive_capacity)

    def prune_to_count(self, max_count: int, reason: str) -> None:
        """Prune by `policy` until at most `max_count` members are active."""
        learner, active = self.learner, self.learner.active_members
        if len(active) <= max_count:
            return
        # The kernel's vote weights do not yet reflect the current chunk.
        weights = learner.compute_vote_weights()
        indices = pruning.select_members_to_prune(
            self.policy,
            learner.get_member_statistics()._replace(weights=weights),
            len(active) - max_count,
            class_mask=learner.loop.class_mask[active],
            is_new=learner.loop.members["activated_at_row"][active] == learner.step,
        )
        for index in indices:
            self._prune_member(int(active[index]), reason)

    def prune_unless_protected(self, members: Int64Array, reason: str) -> None:
        """Prune `members` in order, except any that alone has learned some class."""
        class_mask = self.learner.loop.class_mask
        for member in members.tolist():
            active = self.learner.active_members
            if member not in active[pruning.find_unique_class_members(class_mask[active])]:
                self._prune_member(member, reason)

    def _prune_member(self, member: int, reason: str) -> None:
        self.learner.deactivate_member(member, ARCHIVED if self.archive_size else FREE)
        self.learner.log_event(CAUSES.index(("pruned", reason)), member)

    def _get_archived_members(self) -> Int64Array:
        return np.flatnonzero(self.learner.loop.members["status"] == ARCHIVED)

    def _trim_archive(self, chunk: Chunk, capacity: int) -> None:
        """Free the older of the two most similar members until `capacity` remain."""
        archived = self._get_archived_members()
        if len(archived) <= capacity:
            return
        n_rows = self.learner.hyperparameters.archive_comparison_rows
        self.learner.score_members(archived, slice_block(chunk.rows, 0, n_rows))
        members, predicted_classes = self.learner.loop.members, self.learner.loop.predicted_classes
        while len(archived) > capacity:
            redundancy = pruning.compute_redundancy(predicted_classes[archived, :n_rows])
            most_similar = archived[redundancy == redundancy.max()]
            members["status"][most_similar[members["created_at_row"][most_similar].argmin()]] = FREE
            archived = self._get_archived_members()

    def recall_after_drift(self, chunk: Chunk) -> None:
        """After a significant rise in error, reactivate significantly better archived members."""
        if not self.archive_size:
            return
        learner, hyperparameters = self.learner, self.learner.hyperparameters
        error = float(chunk.normalized_weights[chunk.is_misclassified].sum())
        error_ema = float(learner.loop.error_ema[0])
        decay = min(hyperparameters.ensemble_error_decay, 1.0 - learner.chunk_size / learner.step)
        learner.loop.error_ema[0] = decay * error_ema + (1.0 - decay) * error
        standard_error = math.sqrt(max(error * (1.0 - error), 0.0) / learner.chunk_size)
        margin = hyperparameters.drift_sigmas * standard_error
        if error <= error_ema + margin or not len(archived := self._get_archived_members()):
            return
        learner.score_members(archived, chunk.rows)
        errors = learner.compute_errors(archived, chunk.normalized_weights)
        # One slot is reserved for the member that this chunk adds.
        for index in np.argsort(errors, kind="stable")[: self.get_max_members() - 1]:
            if errors[index] < error - margin:
                error_odds = compute_error_odds(errors[index])
                weight = compute_log_odds_weight(error_odds, hyperparameters.vote.odds_floor)
                learner.activate_member(int(archived[index]), weight, errors[index], RECALLED)

    def _measure_member_bytes(self, chunk: Chunk) -> int:
        """Return the size of one member.

        The live pool's capacity depends on batch boundaries, so the shape is derived from `chunk`.
        """
        learner = self.learner
        if not isinstance(learner.pool, tuple):  # Third-party members have no padding.
            n_fitted = int(learner.loop.class_mask.any(axis=1).sum())
            pool_bytes = count_bytes(learner.member_config.get_pool_state(learner.pool))
            return pool_bytes // max(n_fitted, 1)
        codes = np.nan_to_num(chunk.rows.X[:, chunk.rows.categorical], nan=-1.0)
        n_categories = max(learner.loop.n_categories[0], codes.max(initial=-1.0) + 1)
        learner.loop.n_categories[0] = n_categories
        shape = Shape(
            n_members=1,
            n_features=round_up_capacity(len(chunk.rows.categorical)),
            n_classes=round_up_capacity(count_classes(chunk.rows)),
            n_categories=round_up_capacity(int(n_categories)),
            n_rows=1 << (learner.step - 1).bit_length(),
        )
        if self._cached_member_bytes is None or self._cached_member_bytes[0] != shape:
            # The difference excludes the arrays that all members share.
            two_member_bytes = self._measure_pool_bytes(shape._replace(n_members=2))
            self._cached_member_bytes = shape, two_member_bytes - self._measure_pool_bytes(shape)
        return self._cached_member_bytes[1]

    def _measure_pool_bytes(self, shape: Shape) -> int:
        member_config, context = self.learner.member_config, self.learner.context
        pool_shape = self.learner.get_pool_shape(shape)
        pool = member_config.allocate_pool(pool_shape, context.schema, context.seed)
        return count_bytes(member_config.get_pool_state(pool))
