"""The base class of the chunk ensembles."""

import abc
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, override

import msgspec

from streamens.members import Member
from streamens.members.combining import CombinationRule
from streamens.members.registry import resolve_member
from streamens.models import pruning
from streamens.models.base import Model
from streamens.models.block_estimator import LearnerContext
from streamens.models.calibration.calibrator import Calibrated
from streamens.models.chunked.hyperparameters import DEFAULT_HYPERPARAMETERS, ChunkHyperparameters
from streamens.models.chunked.learner import Chunk, ChunkAlgorithm, ChunkLearner
from streamens.models.chunked.pruner import MemberPruner

ChunkSize = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
Count = Annotated[int, msgspec.Meta(ge=1, le=10_000)]
ArchiveSize = Annotated[int, msgspec.Meta(ge=0, le=1000)]

MAX_INITIAL_CAPACITY = 256
# Parameters, by member name, for members that are specified by name or dict.
CHUNK_MEMBER_DEFAULTS: Mapping[str, Mapping[str, Any]] = {"tree": {"max_nodes": 1024}}


class ChunkEnsemble(Calibrated, Model):
    """An ensemble that adds members for each chunk of rows, and prunes to stay within its limits.

    A subclass implements `_learn_chunk` with the operations of `ChunkLearner`.

    Parameters
    ----------
    member
        A member's name; a dict of `kind` and its parameters; a member from `streamens.members`;
        or a river or scikit-learn classifier.
    combine
        The rule that combines the members' votes.
    chunk_size
        The number of learned rows in a chunk.
    max_models
        The maximum number of voting members.
    prune
        Which member is removed at a limit: "age", "error", "weight", "stale", "redundant", or a
        callable that receives a list of `MemberInfo` and returns an index. "none" disables all
        limits.
    max_bytes
        The byte budget for the members and the archive. One member is always kept.
    stale_chunks
        With "stale", a member is also removed after this many chunks with an insignificant weight.
    archive_size
        The number of pruned members that are kept for recall if their concept recurs.
    """

    _member_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = CHUNK_MEMBER_DEFAULTS

    member: Any = "cart"
    combine: CombinationRule = "sum"
    chunk_size: ChunkSize = 250
    max_models: Count = 50
    prune: Any = "error"
    max_bytes: Annotated[int, msgspec.Meta(ge=1024)] | None = None
    stale_chunks: Count = 10
    archive_size: ArchiveSize = 0

    @abc.abstractmethod
    def _learn_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        """Fit and activate new members, and set the weights of the active members."""

    def _get_max_members(self) -> int:
        return self.max_models

    def _get_members_per_chunk(self) -> int:
        return 1

    def _get_initial_capacity(self) -> int:
        capacity = self._get_max_members() + self.archive_size + self._get_members_per_chunk()
        return 1 if self.max_bytes else min(capacity, MAX_INITIAL_CAPACITY)

    @property
    def _hyperparameters(self) -> ChunkHyperparameters:
        """The current hyperparameters, which `restore_state` replaces."""
        return self._pruner.learner.hyperparameters

    def _create_algorithm(self) -> ChunkAlgorithm:
        """Return the learner's settings. Subclasses modify them with `copy.replace`."""
        return ChunkAlgorithm(
            chunk_size=self.chunk_size,
            process_chunk=self._process_chunk,
            combine=self.combine,
            get_initial_capacity=self._get_initial_capacity,
        )

    def _resolve_pool_member(self) -> Member:
        """Resolve the member parameters, and return the config from which the pool is built."""
        self._member_config = resolve_member(self.member, self._member_defaults)
        return self._member_config

    @override
    def _create_learner(self, context: LearnerContext) -> ChunkLearner:
        learner = ChunkLearner(
            context, self._resolve_pool_member(), self._create_algorithm(), DEFAULT_HYPERPARAMETERS
        )
        pruning.validate_policy(self.name, self.prune)
        self._pruner = MemberPruner(
            learner=learner,
            policy=self.prune,
            get_max_members=self._get_max_members,
            max_bytes=self.max_bytes,
            stale_chunks=self.stale_chunks,
            archive_size=self.archive_size,
        )
        return learner

    def _process_chunk(self, learner: ChunkLearner, chunk: Chunk) -> None:
        self._pruner.recall_after_drift(chunk)
        self._learn_chunk(learner, chunk)
        self._pruner.enforce_limits(chunk)

    @override
    def get_member_configs(self) -> dict[str, Any]:
        return {"member": self._member_config}
