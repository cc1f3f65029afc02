"""Voting and stacking, over members of any mix of types."""

import itertools
from typing import Annotated, Any, override

import msgspec

from streamens.errors import ConfigError
from streamens.members import Member
from streamens.members.combining import CombinationRule
from streamens.members.registry import resolve_member, resolve_members
from streamens.models.base import Model
from streamens.models.block_estimator import LearnerContext
from streamens.models.calibration.calibrator import Calibrated
from streamens.models.chunked.base import ChunkSize
from streamens.models.voting.hyperparameters import DEFAULT_HYPERPARAMETERS
from streamens.models.voting.learner import VotingLearner

MAX_MEMBERS = 1000
# Without feature sampling, two trees would be identical.
_MEMBER_DEFAULTS = {"tree": {"max_features": 0.75}}


class Voting(Calibrated, Model):
    """Members of different types each learn every row, and a rule combines their votes.

    Kittler, Hatef, Duin and Matas, "On combining classifiers", 1998.

    Parameters
    ----------
    member
        A list of members: names, dicts, members, or river or scikit-learn classifiers.
    n_models
        The number of members, cycling through `member`. None is one of each.
    combine
        The rule that combines the members' votes.
    weights
        One weight per member, for "sum" and "weighted-majority". With None, "sum" uses equal
        weights, and "weighted-majority" uses the log-odds of each member's recent accuracy.
    chunk_size
        Members that cannot learn row by row are refitted to each chunk of this many rows.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> model = Voting(member=["cart", "lda", "linear"], combine="median", seed=1)
    >>> evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy()).get() > 0.85
    True
    """

    name = "voting"

    member: Any = ("tree", "linear", "lda")
    n_models: Annotated[int, msgspec.Meta(ge=1, le=MAX_MEMBERS)] | None = None
    combine: CombinationRule = "sum"
    weights: list[Annotated[float, msgspec.Meta(ge=0, le=1e12)]] | None = None
    chunk_size: ChunkSize = 250

    def _resolve_meta_learner(self) -> Member | None:
        return None

    @override
    def _create_learner(self, context: LearnerContext) -> VotingLearner:
        self._member_configs = resolve_members(self.member, _MEMBER_DEFAULTS, "member")
        n_members = self.n_models or len(self._member_configs)
        if self.weights is not None and len(self.weights) != n_members:
            raise ConfigError(
                f"{self.name}: there are {len(self.weights)} weights for {n_members} members"
            )
        self._meta_config = self._resolve_meta_learner()
        return VotingLearner(
            context,
            list(itertools.islice(itertools.cycle(self._member_configs), n_members)),
            self._meta_config,
            DEFAULT_HYPERPARAMETERS,
            combine=self.combine,
            weights=self.weights,
            chunk_size=self.chunk_size,
        )

    @override
    def get_member_configs(self) -> dict[str, Any]:
        return {"member": self._member_configs}


class Stacking(Voting):
    """A meta-learner predicts from the probabilities that members gave before learning a row.

    The members' combined vote is used instead while its recent error is no higher.

    Wolpert, "Stacked generalization", 1992.

    Parameters
    ----------
    meta
        The meta-learner, specified like a member.
    """

    name = "stacking"

    meta: Any = "linear"

    @override
    def _resolve_meta_learner(self) -> Member:
        return resolve_member(self.meta, {})

    @override
    def get_member_configs(self) -> dict[str, Any]:
        return super().get_member_configs() | {"meta": self._meta_config}
