"""The online ensembles' hyperparameters. A saved model stores them, so the defaults can change."""

from typing import Annotated

import msgspec

from streamens.models.vote_hyperparameters import (
    DEFAULT_VOTE_HYPERPARAMETERS,
    Decay,
    VoteHyperparameters,
)


class OnlineHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Every setting of the online ensembles that is not a constructor parameter."""

    vote: VoteHyperparameters = msgspec.field(name="vote")
    # The factors per learned row on a member's weights of correct and incorrect predictions.
    accuracy_decay: Decay = msgspec.field(name="accuracy_decay")
    boosting_decay: Decay = msgspec.field(name="boosting_decay")
    # When voting by accuracy, a member's weight is its accuracy to this power.
    accuracy_exponent: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(name="accuracy_exponent")
    # The maximum number of recent rows from which a replaced member is retrained.
    max_replay_rows: Annotated[int, msgspec.Meta(ge=0)] = msgspec.field(name="max_replay_rows")


DEFAULT_HYPERPARAMETERS = OnlineHyperparameters(
    vote=DEFAULT_VOTE_HYPERPARAMETERS,
    accuracy_decay=0.99,
    boosting_decay=0.999,
    accuracy_exponent=4,
    max_replay_rows=256,
)
