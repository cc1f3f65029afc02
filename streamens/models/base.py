"""The public base class of models: river's row and frame methods over a `BlockEstimator`."""

import abc
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np
from river import base

from streamens.data.batch import Batch
from streamens.data.contexts import NO_CONTEXTS, ContextTable
from streamens.data.schema import Schema
from streamens.data.table import ABSENT, Column
from streamens.data.values import FeatureName, Label, read_weight
from streamens.models.block_estimator import BlockEstimator, BlockLearner, Layer, LearnerContext
from streamens.models.calibration.calibrator import Calibrated, Calibrator
from streamens.models.estimator import PredictionBatch
from streamens.models.event_log import allocate_event_log
from streamens.models.inspection import MemberEvent, MemberInfo, MemberInspector
from streamens.models.late_labels import (
    decode_context,
    encode_context,
    interleave_late_labels,
    select_predicted_rows,
)
from streamens.models.rebalancing.rebalancer import Rebalancer
from streamens.parameters import Parameterized
from streamens.storage.arrays import count_bytes
from streamens.storage.state import State


class Prediction(NamedTuple):
    """One row's prediction. Pass `context` to `learn_one` when the row's label arrives."""

    label: Label | None
    probabilities: dict[Label, float]
    context: bytes


class Model(Parameterized, base.Classifier):
    """An incremental classifier. A subclass declares its parameters and creates its learner.

    Parameters
    ----------
    categorical
        Features whose numbers are category codes. Text is always categorical.
    rebalance
        How strongly rare classes are upweighted for learning: from 0 (off) to 1 (all classes have
        equal total weight). Try 0.5 first. Probabilities still follow the stream's class priors.
    seed
        The same seed and rows give bit-identical results. If None, a random seed is generated and
        saved with the model.
    """

    categorical: list[str | int] | None = None
    rebalance: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        context = LearnerContext(
            seed=secrets.randbits(63) if self.seed is None else self.seed % 2**63,
            schema=Schema(self.categorical or ()),
            event_log=allocate_event_log(),
        )
        layers = self._create_inner_layers(context)
        if self.rebalance:
            layers["rebalancer"] = Rebalancer(self.rebalance)
        if isinstance(self, Calibrated) and self.calibrate:
            layers["calibrator"] = Calibrator(context, self.name)
        self._learner = self._create_learner(context)
        self._estimator = BlockEstimator(context, self._learner, layers)
        self._inspector = MemberInspector(self._estimator)
        self.lock = self._estimator.lock

    @abc.abstractmethod
    def _create_learner(self, context: LearnerContext) -> BlockLearner:
        """Validate the subclass's parameters and return its learner."""

    def _create_inner_layers(self, context: LearnerContext) -> dict[str, Layer]:
        """Return the subclass's own layers by stored name. They wrap the learner first."""
        return {}

    def get_member_configs(self) -> dict[str, Any]:
        """Return the resolved `Member`, or list of them, for each parameter that names members."""
        return {}

    # The `Estimator` protocol

    def process(self, batch: Batch) -> PredictionBatch:
        """Predict and learn the rows of `batch` in order. Invalid rows are reported and skipped."""
        return self._estimator.process(batch)

    def get_state(self) -> State:
        """Return the learned state. Its arrays are views, not copies."""
        return self._estimator.get_state()

    def restore_state(self, state: State) -> None:
        """Load `state` into a new model that has the same parameters."""
        self._estimator.restore_state(state)

    # Schema and size

    @property
    def schema(self) -> Schema:
        """The live schema of learned features, categories and classes. Do not modify it."""
        return self._estimator.schema

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order in which they were first learned, except after evictions."""
        return list(self._estimator.get_classes())

    @property
    def features(self) -> list[tuple[FeatureName, str]]:
        """The name and type, "numeric" or "categorical", of each feature."""
        types = np.where(self.schema.get_categorical_mask(), "categorical", "numeric").tolist()
        return list(zip(self.schema.names, types, strict=True))

    @property
    def n_learned(self) -> int:
        """The number of rows learned."""
        return self._estimator.n_learned

    @property
    def n_bytes(self) -> int:
        """The total size of the arrays in a snapshot."""
        return count_bytes(self.get_state())

    def count_context_values(self) -> int:
        """Return the maximum length of a prediction's context. It is 0 if the model needs none."""
        return self._estimator.count_context_values()

    # river's row and frame methods

    @property
    def _multiclass(self) -> bool:
        return True

    def learn_one(
        self, x: Mapping[FeatureName, Any], y: Any, w: float = 1.0, *, context: bytes | None = None
    ) -> None:
        """Learn one row. An invalid value, label or weight raises and changes nothing.

        With a late label, pass the `context` that `predict_with_context` returned for the row.
        """
        weight = w if w.__class__ is float and w == 1.0 else read_weight(w)
        served = NO_CONTEXTS if context is None else decode_context(context)
        self._estimator.learn_row(x, y, weight, served)

    def predict_with_context(self, x: Mapping[FeatureName, Any]) -> Prediction:
        """Predict one row, and return what the model needs to learn its label later."""
        estimator = self._estimator
        with self.lock:
            values = np.zeros((1, max(estimator.count_context_values(), 1)), np.float32)
            row = estimator.predict_row(x, ContextTable(values, np.zeros(1, np.int64)))
            probabilities = dict(zip(estimator.get_classes(), row, strict=False))
        label = max(probabilities, key=probabilities.__getitem__, default=None)
        return Prediction(label, probabilities, encode_context(values[0]))

    def predict_proba_one(self, x: Mapping[FeatureName, Any], **kwargs: Any) -> dict[Any, float]:
        """Return the probability of each learned class."""
        estimator = self._estimator
        with self.lock:
            return dict(zip(estimator.get_classes(), estimator.predict_row(x), strict=False))

    def predict_one(self, x: Mapping[FeatureName, Any], **kwargs: Any) -> Any:
        """Return the most probable class, or None if no row has been learned."""
        estimator = self._estimator
        with self.lock:
            probabilities = estimator.predict_row(x)
            if not probabilities:
                return None
            return estimator.get_classes()[probabilities.index(max(probabilities))]

    def learn_many(self, X: Any, y: Any, w: Any = 1.0) -> None:
        """Learn rows in order. If any row is invalid, raise and learn none."""
        self._process_frame(X, (y, w), predict=False)

    def predict_learn_many(self, X: Any, y: Any, w: Any = 1.0, *, delay: int = 0) -> Any:
        """Predict each row, and learn it `delay` rows later. Return the predicted classes.

        The last `delay` rows are learned after the last prediction.
        """
        return self._predict_labels(X, (y, w), delay)

    def predict_many(self, X: Any) -> Any:
        """Return each row's most probable class, as a series or array of the library of `X`."""
        return self._predict_labels(X, None)

    def predict_proba_many(self, X: Any) -> Any:
        """Return probabilities with one column for each of `classes`, in the library of `X`."""
        from streamens.data.frames import as_frame, write_probabilities

        X = as_frame(X)
        with self.lock:
            predictions = self._process_frame(X, None, predict=True)
            return write_probabilities(predictions.probabilities, self.classes, X)

    def _predict_labels(self, X: Any, targets: tuple[Any, Any] | None, delay: int = 0) -> Any:
        from streamens.data.frames import as_frame, write_labels

        X = as_frame(X)
        predictions = self._process_frame(X, targets, predict=True, delay=delay)
        return write_labels(*predictions.get_predicted_labels(), X)

    def _process_frame(
        self, X: Any, targets: tuple[Any, Any] | None, predict: bool, delay: int = 0
    ) -> PredictionBatch:
        """Process `X` as one batch. `targets` is `(y, w)`, or None to learn nothing."""
        from streamens.data.frames import read_labels, read_table, read_weights

        table = read_table(X, self.schema.declared_categorical)
        n_rows = len(table)
        labels, weights = Column(np.full(n_rows, ABSENT), []), np.ones(n_rows)
        if targets is not None:
            labels, weights = read_labels(targets[0], n_rows), read_weights(targets[1], n_rows)
        batch = Batch(table, labels, weights, np.full(n_rows, predict))
        if delay == 0:
            return self._estimator.process_or_raise(batch)
        batch, input_rows = interleave_late_labels(batch, delay)
        return select_predicted_rows(self._estimator.process_or_raise(batch, input_rows), batch)

    # Copying

    def __getstate__(self) -> State:
        return {"parameters": self.get_parameters(), "state": self.get_state()}

    def __setstate__(self, pickled: State) -> None:
        type(self).__init__(self, **pickled["parameters"])
        self.restore_state(pickled["state"])

    def clone(
        self, new_params: dict[str, Any] | None = None, include_attributes: bool = False
    ) -> Self:
        """Return a model with the same parameters and, if `include_attributes`, the same state."""
        cloned_model = super().clone(new_params)
        if include_attributes:
            cloned_model.restore_state(self.get_state())
        return cloned_model

    # Member inspection. The results are empty unless the learner is an `InspectableLearner`.

    @property
    def n_members(self) -> int:
        """The current number of members."""
        return self._inspector.count_members()

    @property
    def n_pruned(self) -> int:
        """The total number of members removed or replaced."""
        return self._inspector.count_pruned()

    @property
    def n_member_events(self) -> int:
        """The total number of member events, which is also the next event's sequence number."""
        return self._inspector.count_events()

    def member_events(self, since: int = 0) -> list[MemberEvent]:
        """Return the events from sequence number `since` on. The last 4,096 are retained."""
        return self._inspector.read_events(since)

    def member_counts(self) -> dict[tuple[str, str], int]:
        """Return the lifetime event count for every `(kind, reason)`, including zero counts."""
        return self._inspector.count_events_by_cause()

    def members(self) -> list[MemberInfo]:
        """Return the voting members. The list is empty until a row has been learned."""
        return self._inspector.describe_members()

    def diversity(self) -> float | None:
        """Return the mean pairwise disagreement on recent rows, or None if no pair has voted."""
        return self._inspector.compute_diversity()

    def feature_importance(self) -> dict[FeatureName, float]:
        """Return feature importances that sum to 1, or `{}` if the members provide none."""
        return self._inspector.compute_feature_importance()
