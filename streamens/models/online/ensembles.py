"""The online ensembles, whose members learn each row as it arrives."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, override

import msgspec

from streamens.errors import ConfigError
from streamens.jit.randomness import MAX_POISSON_RATE
from streamens.members.combining import CombinationRule
from streamens.members.registry import resolve_member
from streamens.models import pruning
from streamens.models.base import Model
from streamens.models.block_estimator import LearnerContext
from streamens.models.calibration.calibrator import Calibrated
from streamens.models.online import kernel
from streamens.models.online.hyperparameters import DEFAULT_HYPERPARAMETERS
from streamens.models.online.learner import OnlineAlgorithm, OnlineLearner
from streamens.parameters import Rate, UnitFraction

PoissonRate = Annotated[float, msgspec.Meta(gt=0, le=MAX_POISSON_RATE)]


class OnlineEnsemble(Calibrated, Model):
    """A fixed number of members, each learning every row with a Poisson weight.

    Parameters
    ----------
    member
        A member's name; a dict of `kind` and its parameters; a member from `streamens.members`;
        or a river classifier.
    combine
        The rule that combines the members' votes.
    n_models
        The number of members.
    resample_rate
        The mean of the Poisson weights.
    subspace
        The fraction of features that is drawn for each new member.
    n_jobs
        The maximum number of threads for a batch, or -1 for one per core. The results do not
        depend on it. Boosting and members from other libraries always use one thread.
    """

    _member_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    _voting: ClassVar[int] = kernel.VOTE_EQUALLY

    member: Any = "tree"
    combine: CombinationRule = "sum"
    n_models: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 10
    resample_rate: PoissonRate = 1.0
    subspace: UnitFraction = 1.0
    n_jobs: Annotated[int, msgspec.Meta(ge=-1, le=1024)] = 1

    @override
    def _create_learner(self, context: LearnerContext) -> OnlineLearner:
        self._member_config = resolve_member(self.member, self._member_defaults)
        if self.n_jobs == 0:
            raise ConfigError(f"{self.name}: n_jobs = 0 is not allowed: use -1, or 1 or more")
        if not self._member_config.incremental:
            raise ConfigError(
                f"{self.name} learns row by row, which {self._member_config.name} members cannot; "
                "use tree, bayes, linear, neighbors or a river classifier, or a chunk model such "
                "as learnpp-nse"
            )
        policy, drift_delta = self._get_drift_handling()
        algorithm = OnlineAlgorithm(
            resample_rate=self.resample_rate,
            subspace=self.subspace,
            voting=self._voting,
            combine=self.combine,
            drift_delta=0.0 if policy == "none" else drift_delta,
            replaces_drifted_member=isinstance(policy, str) and policy == "drift",
        )
        return OnlineLearner(
            context,
            self._member_config,
            algorithm,
            DEFAULT_HYPERPARAMETERS,
            n_members=self.n_models,
            n_jobs=self.n_jobs,
            policy=policy,
        )

    def _get_drift_handling(self) -> tuple[pruning.PruningPolicy, float]:
        """Return the validated replacement policy and ADWIN's delta."""
        return "none", 0.0

    @override
    def get_member_configs(self) -> dict[str, Any]:
        return {"member": self._member_config}


class AdaptiveEnsemble(OnlineEnsemble):
    """An online ensemble that monitors each member's error with ADWIN, and replaces members.

    Parameters
    ----------
    drift_delta
        ADWIN's false positive probability per test. Smaller values detect drift later.
    prune
        Which member is replaced after a drift: "drift" for the one that detected it, "none", or
        the one that any pruning policy selects.
    """

    drift_delta: Rate = 0.002
    prune: Any = "error"

    @override
    def _get_drift_handling(self) -> tuple[pruning.PruningPolicy, float]:
        pruning.validate_policy(self.name, self.prune, extra_names=("drift",))
        return self.prune, self.drift_delta


class OnlineBagging(OnlineEnsemble):
    """Bagging with Poisson weights; members are never replaced.

    Oza and Russell, "Online bagging and boosting", 2001.
    """

    name = "online-bagging"


class OnlineBoosting(OnlineEnsemble):
    """Boosting in which each member upweights the rows that earlier ones misclassified.

    Oza and Russell, "Online bagging and boosting", 2001.
    """

    name = "online-boosting"
    _voting = kernel.VOTE_BY_BOOSTING


class AdwinBagging(AdaptiveEnsemble):
    """Online bagging that replaces its worst member when any member's error rises.

    Bifet, Holmes, Pfahringer, Kirkby and Gavalda, "New ensemble methods for evolving data
    streams", 2009.
    """

    name = "adwin-bagging"


class LeveragingBagging(AdaptiveEnsemble):
    """ADWIN bagging with a higher Poisson rate, so that each member learns nearly every row.

    Bifet, Holmes and Pfahringer, "Leveraging bagging for evolving data streams", 2010.
    """

    name = "leveraging-bagging"

    resample_rate: PoissonRate = 6.0


class Forest(AdaptiveEnsemble):
    """Adaptive random forest: trees on random features, each replaced when its error rises.

    Gomes and others, "Adaptive random forests for evolving data stream classification", 2017.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> evaluate.progressive_val_score(datasets.Phishing(), Forest(seed=1), metrics.Accuracy())
    Accuracy: 89.51%
    """

    name = "forest"
    _member_defaults = {"tree": {"max_features": "sqrt"}}  # noqa: RUF012
    _voting = kernel.VOTE_BY_ACCURACY

    resample_rate: PoissonRate = 6.0
    drift_delta: Rate = 1e-5
    prune: Any = "drift"


class RandomPatches(AdaptiveEnsemble):
    """Each member has its own rows and features, and is replaced when its error rises.

    Gomes, Read and Bifet, "Streaming random patches for evolving data stream classification",
    2019.
    """

    name = "random-patches"
    _voting = kernel.VOTE_BY_ACCURACY

    resample_rate: PoissonRate = 6.0
    drift_delta: Rate = 1e-5
    prune: Any = "drift"
    subspace: UnitFraction = 0.6
