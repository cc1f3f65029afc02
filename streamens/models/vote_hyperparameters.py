"""The hyperparameters that the online, chunk and voting models have in common."""

from typing import Annotated

import msgspec

from streamens.members.combining import RULES, CombinationRule, VoteSettings
from streamens.parameters import Rate

Decay = Annotated[float, msgspec.Meta(ge=0, le=1)]
PositiveCount = Annotated[int, msgspec.Meta(ge=1)]


class VoteHyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The stored settings with which members' votes are weighted and combined."""

    # The fraction of votes that "trimmed-mean" drops at each end.
    trimmed_fraction: Annotated[float, msgspec.Meta(ge=0, lt=0.5)] = msgspec.field(
        name="trimmed_fraction"
    )
    # The lower bound on each factor in "product".
    product_floor: Rate = msgspec.field(name="product_floor")
    # The weight of the class frequencies in every prediction, so that no class has probability 0.
    frequency_weight: Rate = msgspec.field(name="frequency_weight")
    # The lower bound on the error odds in log-odds vote weights, so that no weight is infinite.
    odds_floor: Rate = msgspec.field(name="odds_floor")

    def build_settings(self, rule: CombinationRule) -> VoteSettings:
        return VoteSettings(rule=RULES.index(rule), **msgspec.structs.asdict(self))


DEFAULT_VOTE_HYPERPARAMETERS = VoteHyperparameters(
    trimmed_fraction=0.2, product_floor=1e-12, frequency_weight=1e-3, odds_floor=0.01
)
