"""One member of any type as a `BlockLearner`, for use inside another learner."""

from streamens.data.schema import Schema
from streamens.members import Member
from streamens.models.block_estimator import LearnerContext
from streamens.models.chunked.hyperparameters import ChunkHyperparameters
from streamens.models.chunked.kernel import FREE
from streamens.models.chunked.learner import Chunk, ChunkAlgorithm, ChunkLearner
from streamens.models.event_log import allocate_event_log

# An incremental member is never refitted, so this only sets how often the kernel pauses.
INCREMENTAL_CHUNK_SIZE = 256


def create_single_learner(
    member_config: Member,
    schema: Schema,
    chunk_size: int,
    seed: int,
    hyperparameters: ChunkHyperparameters,
) -> ChunkLearner:
    """Return a learner whose member, in slot 0, learns each row or is refitted to each chunk."""
    algorithm = ChunkAlgorithm(
        chunk_size=INCREMENTAL_CHUNK_SIZE if member_config.incremental else chunk_size,
        process_chunk=_refit_unless_incremental,
        updates_members=True,
    )
    # Refits are not member events of the enclosing model, so this log is never read.
    context = LearnerContext(seed, schema, allocate_event_log(capacity=1))
    return ChunkLearner(context, member_config, algorithm, hyperparameters)


def _refit_unless_incremental(learner: ChunkLearner, chunk: Chunk) -> None:
    if not learner.updates_members:
        learner.deactivate_member(0, FREE)
        learner.activate_member(learner.fit_candidate(chunk, [chunk.rows]), weight=1.0, error=0.0)
