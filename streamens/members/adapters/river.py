"""Any river classifier as a member, and the functions that call river classifiers."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

from river import base
from river.base.estimator import unwrap_estimator

from streamens.data.block import Block, count_classes
from streamens.data.schema import Schema
from streamens.data.values import FeatureName, Label
from streamens.jit.arrays import Float32Array
from streamens.jit.randomness import mix_seed, sample_uniform
from streamens.members.adapters.base import ExternalEstimatorAdapter, ExternalEstimatorPool
from streamens.members.pool import Shape

# The (column, name, value) of each feature that is not missing.
type DecodedRow = list[tuple[int, FeatureName, float | str]]

# A classifier without a weight parameter learns a row repeatedly, at most this many times.
MAX_REPEATS = 1000


def is_river_classifier(candidate: object) -> bool:
    return isinstance(candidate, base.Estimator) and isinstance(
        unwrap_estimator(candidate), base.Classifier
    )


def is_multiclass(classifier: Any) -> bool:
    return bool(classifier._multiclass)


def accepts_weight(classifier: Any) -> bool:
    return "w" in inspect.signature(classifier.learn_one).parameters


def wrap_one_vs_rest(classifier: Any) -> Any:
    from river.multiclass import OneVsRestClassifier

    return OneVsRestClassifier(classifier)


def set_nominal_attributes(classifier: Any, schema: Schema) -> Any:
    """Return `classifier`, or an untrained clone with `nominal_attributes` set if it lacks them.

    river's trees raise on text in a feature that `nominal_attributes` does not list.
    """
    if schema.text_columns and getattr(classifier, "nominal_attributes", ()) is None:
        return classifier.clone({"nominal_attributes": list(schema.text_columns)})
    return classifier


def decode_rows(block: Block, schema: Schema) -> Iterator[DecodedRow]:
    """Yield the rows of `block`, with category codes converted back to text."""
    names, categories = schema.names, schema.categories
    is_categorical = block.categorical.tolist()
    for row_values in block.X.tolist():
        yield [
            (column, names[column], categories[int(value)] if is_categorical[column] else value)
            for column, value in enumerate(row_values)
            if not math.isnan(value)
        ]


def predict_class_scores(
    classifier: Any, x: dict[FeatureName, Any], classes: Sequence[Label]
) -> list[float]:
    """Return the probability of each of `classes`, or a one-hot vote if there are none."""
    try:
        probabilities = classifier.predict_proba_one(x)
    except NotImplementedError:
        probabilities = {classifier.predict_one(x): 1.0}
    return [probabilities.get(label, 0.0) for label in classes]


class RiverPool(ExternalEstimatorPool):
    """A `Pool` of clones of a river classifier. Kernels run it uncompiled."""

    def __init__(self, template: Any, shape: Shape, schema: Schema, seed: int) -> None:
        super().__init__(shape)
        self._template = template
        self._schema = schema
        self._seed = seed
        final_estimator = unwrap_estimator(template)
        self._accepts_weight = accepts_weight(final_estimator)
        self._is_multiclass = is_multiclass(final_estimator)
        self._rows: list[DecodedRow] = []

    def prepare_segment(self, segment: Block, step: int) -> None:
        self._rows = list(decode_rows(segment, self._schema))

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        model = self.models[member]
        if model is None:
            return False
        classes = self._schema.classes[: count_classes(segment)]
        scores = predict_class_scores(model, self._select_features(member, row), classes)
        total = sum(scores)
        if not 0.0 < total < math.inf:
            return False
        out[: len(scores)] = [score / total for score in scores]
        return True

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        if weight == 0.0:
            return
        label = self._schema.classes[segment.y[row]]
        if self.models[member] is None:
            self.models[member] = self._clone_template(random_seed)
        if not self._is_multiclass and label not in (False, True):
            from river.multiclass import OneVsRestClassifier

            if not isinstance(self.models[member], OneVsRestClassifier):
                self.models[member] = wrap_one_vs_rest(self._clone_template(random_seed))
        model, x = self.models[member], self._select_features(member, row)
        if self._accepts_weight:
            model.learn_one(x, label, w=float(weight))
        else:
            for _ in range(min(int(weight + sample_uniform(random_seed)), MAX_REPEATS)):
                model.learn_one(x, label)

    def _select_features(self, member: int, row: int) -> dict[FeatureName, Any]:
        feature_mask = self.feature_mask[member].tolist()
        return {name: value for column, name, value in self._rows[row] if feature_mask[column]}

    def _clone_template(self, random_seed: int) -> Any:
        seed = mix_seed(self._seed, random_seed) % 2**31
        clone = self._template.clone(_replace_seeds(self._template._get_params(), seed))
        return set_nominal_attributes(clone, self._schema)


def _replace_seeds(parameters: Any, seed: int) -> Any:
    """Return `parameters` with every nested `seed` replaced.

    river represents a nested estimator as a dict of parameters or as a (class, dict) pair.
    """
    if isinstance(parameters, dict):
        return {
            name: seed if name == "seed" else _replace_seeds(value, seed)
            for name, value in parameters.items()
        }
    if isinstance(parameters, tuple) and len(parameters) == 2 and inspect.isclass(parameters[0]):
        return parameters[0], _replace_seeds(parameters[1], seed)
    return parameters


class RiverMember(ExternalEstimatorAdapter):
    """Members cloned from `template`, each with its own seed."""

    name = "river"

    def allocate_pool(self, shape: Shape, schema: Schema, seed: int) -> RiverPool:
        return RiverPool(self.template, shape, schema, seed)
