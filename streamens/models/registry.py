"""The registry of model classes by name."""

from typing import Any

from streamens.models.base import Model
from streamens.models.boosting.model import GradientBoosting
from streamens.models.chunked import (
    adaboost,
    forgetting,
    learnpp,
    nonstationary,
    out_of_bag,
    resampled,
)
from streamens.models.mixture import model as mixture
from streamens.models.online import ensembles as online
from streamens.models.sparse_linear.model import SparseLinear
from streamens.models.voting import ensembles as voting
from streamens.parameters import create_by_name

MODELS: dict[str, type[Model]] = {
    model_class.name: model_class
    for model_class in (
        mixture.Mixture,
        GradientBoosting,
        SparseLinear,
        online.Forest,
        online.RandomPatches,
        online.OnlineBagging,
        online.AdwinBagging,
        online.LeveragingBagging,
        online.OnlineBoosting,
        learnpp.LearnPP,
        learnpp.LearnPPNC,
        nonstationary.LearnPPNSE,
        nonstationary.LearnPPCDS,
        nonstationary.LearnPPNIE,
        learnpp.LearnPPMF,
        learnpp.LearnPPFusion,
        forgetting.WeightedMajority,
        forgetting.AccuracyUpdated,
        resampled.Bagging,
        resampled.RandomSubspace,
        resampled.RandomForest,
        adaboost.AdaBoost,
        resampled.Pasting,
        out_of_bag.SelectiveBagging,
        out_of_bag.DoubleBagging,
        voting.Voting,
        voting.Stacking,
    )
}
DEFAULT_MODEL = "mixture"


def make(name: str = DEFAULT_MODEL, /, **parameters: Any) -> Model:
    """Create the model `name`. `streamens models` lists the names and their parameters."""
    return create_by_name(MODELS, "model", name, parameters)
