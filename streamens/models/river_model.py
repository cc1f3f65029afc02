"""A river classifier as a `Model`, so that replays can compare it on identical rows."""

import inspect
import pickle
import pkgutil
from typing import Any, override

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.data.schema import Schema
from streamens.errors import ConfigError, StreamensError, quote_value
from streamens.members.adapters.river import (
    accepts_weight,
    decode_rows,
    is_multiclass,
    predict_class_scores,
    set_nominal_attributes,
    wrap_one_vs_rest,
)
from streamens.members.pool import Shape
from streamens.models.base import Model
from streamens.models.block_estimator import BlockLearner, BlockRunner, LearnerContext
from streamens.storage.state import State


class RiverModel(Model):
    """Calls `classifier` row by row. Only its `nominal_attributes` parameter is modified."""

    name = "river"

    classifier: Any

    @override
    def _create_learner(self, context: LearnerContext) -> RiverLearner:
        self._river_learner = RiverLearner(self.classifier, context.schema)
        return self._river_learner

    @property
    @override
    def n_members(self) -> int:
        classifier = self._river_learner.classifier
        return len(getattr(classifier, "models", [classifier]))


class RiverLearner(BlockLearner):
    """Decodes each block to dicts for a river classifier."""

    def __init__(self, classifier: Any, schema: Schema) -> None:
        self.classifier = classifier
        self._schema = schema
        self._has_started = False

    @override
    def allocate_arrays(self, shape: Shape) -> None:
        """Do nothing: the classifier manages its own memory."""

    @override
    def create_runner(self, prototype_block: Block) -> BlockRunner:
        if not self._has_started:
            self.classifier = set_nominal_attributes(self.classifier, self._schema)
        self._has_started = True
        return self._run_block

    def _run_block(self, block: Block) -> None:
        classifier, classes = self.classifier, self._schema.classes[: count_classes(block)]
        is_weighted = accepts_weight(classifier)
        try:
            for row, features in enumerate(decode_rows(block, self._schema)):
                x = {name: value for _, name, value in features}
                if block.predict[row]:
                    block.probabilities[row] = predict_class_scores(classifier, x, classes)
                if block.y[row] != NO_LABEL:
                    weight = {"w": block.w[row]} if is_weighted and block.w[row] != 1 else {}
                    classifier.learn_one(x, classes[block.y[row]], **weight)
        except Exception as error:
            raise StreamensError(f"{classifier} failed: {error!r}") from error

    @override
    def get_state(self) -> State:
        return {"pickle": np.frombuffer(pickle.dumps(self.classifier), np.uint8)}

    @override
    def restore_state(self, state: State) -> None:
        self.classifier = pickle.loads(state["pickle"].tobytes())
        self._has_started = True


def _resolve_classifier_class(path: str) -> Any:
    try:
        classifier_class = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"there is no model {quote_value(path)}: {error}") from None
    if not isinstance(classifier_class, type) or not hasattr(classifier_class, "predict_proba_one"):
        raise ConfigError(f"{quote_value(path)} is not a river classifier")
    return classifier_class


def get_river_parameter_names(path: str) -> list[str]:
    """Return the constructor parameters of the river classifier with import path `path`."""
    return list(inspect.signature(_resolve_classifier_class(path)).parameters)


def make_river_model(table: dict[str, Any], categorical: list[str]) -> RiverModel:
    """Create a model from a `[model]` table whose `kind` is a river classifier's import path."""
    parameters = dict(table)
    path, seed = parameters.pop("kind"), parameters.pop("seed")
    if "seed" in get_river_parameter_names(path):
        parameters["seed"] = seed
    try:
        classifier = _resolve_classifier_class(path)(**parameters)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot make {quote_value(path)}: {error}") from None
    if not is_multiclass(classifier):
        classifier = wrap_one_vs_rest(classifier)
    return RiverModel(classifier=classifier, categorical=list(categorical), seed=seed)
