"""The voting models' hyperparameters. A saved model stores them, so the defaults can change."""

import msgspec

from streamens.models.chunked import hyperparameters as chunked
from streamens.models.vote_hyperparameters import (
    DEFAULT_VOTE_HYPERPARAMETERS,
    Decay,
    VoteHyperparameters,
)


class VotingHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Every setting of voting and stacking that is not a constructor parameter."""

    vote: VoteHyperparameters = msgspec.field(name="vote")
    # The factor per learned row on the weights from which error rates are computed.
    error_decay: Decay = msgspec.field(name="error_decay")
    # For the `ChunkLearner` that runs each member and the meta-learner.
    single_learner: chunked.ChunkHyperparameters = msgspec.field(name="single_learner")


DEFAULT_HYPERPARAMETERS = VotingHyperparameters(
    vote=DEFAULT_VOTE_HYPERPARAMETERS,
    error_decay=0.995,
    single_learner=chunked.DEFAULT_HYPERPARAMETERS,
)
