"""Incremental classifiers for data streams."""

from streamens.errors import BadRecordError, ConfigError, InputError, SnapshotError, StreamensError
from streamens.evaluation.bootstrap.estimate import ErrorEstimate, estimate_error
from streamens.models.base import Model, Prediction
from streamens.models.boosting.model import GradientBoosting
from streamens.models.chunked.adaboost import AdaBoost
from streamens.models.chunked.forgetting import AccuracyUpdated, WeightedMajority
from streamens.models.chunked.learnpp import LearnPP, LearnPPFusion, LearnPPMF, LearnPPNC
from streamens.models.chunked.nonstationary import LearnPPCDS, LearnPPNIE, LearnPPNSE
from streamens.models.chunked.out_of_bag import DoubleBagging, SelectiveBagging
from streamens.models.chunked.resampled import Bagging, Pasting, RandomForest, RandomSubspace
from streamens.models.event_log import PRUNE_REASONS
from streamens.models.inspection import MemberEvent, MemberInfo
from streamens.models.mixture.model import Mixture
from streamens.models.online.ensembles import (
    AdwinBagging,
    Forest,
    LeveragingBagging,
    OnlineBagging,
    OnlineBoosting,
    RandomPatches,
)
from streamens.models.persistence import load, save
from streamens.models.registry import MODELS, make
from streamens.models.sparse_linear.model import SparseLinear
from streamens.models.voting.ensembles import Stacking, Voting

__all__ = [
    "MODELS",
    "PRUNE_REASONS",
    "AccuracyUpdated",
    "AdaBoost",
    "AdwinBagging",
    "BadRecordError",
    "Bagging",
    "ConfigError",
    "DoubleBagging",
    "ErrorEstimate",
    "Forest",
    "GradientBoosting",
    "InputError",
    "LearnPP",
    "LearnPPCDS",
    "LearnPPFusion",
    "LearnPPMF",
    "LearnPPNC",
    "LearnPPNIE",
    "LearnPPNSE",
    "LeveragingBagging",
    "MemberEvent",
    "MemberInfo",
    "Mixture",
    "Model",
    "OnlineBagging",
    "OnlineBoosting",
    "Pasting",
    "Prediction",
    "RandomForest",
    "RandomPatches",
    "RandomSubspace",
    "SelectiveBagging",
    "SnapshotError",
    "SparseLinear",
    "Stacking",
    "StreamensError",
    "Voting",
    "WeightedMajority",
    "estimate_error",
    "load",
    "make",
    "save",
]
