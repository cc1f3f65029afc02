"""A pool of softmax regressions on standardized numeric and one-hot categorical features."""

from typing import Annotated, NamedTuple

import numpy as np

from streamens.data.block import NO_LABEL, Block, count_classes
from streamens.jit.arrays import BoolArray, Float32Array, Float64Array, StructuredArray
from streamens.members.combining import apply_softmax
from streamens.members.pool import SEGMENT_ROWS, Shape, compute_category_capacity
from streamens.members.scaling import SCALE_DTYPE, standardize_value, update_scale
from streamens.storage.arrays import Stored

# These raise the learning rate of a category or a member that has learned few rows. The increase is
# inversely proportional to the row count.
NEW_CATEGORY_RATE_FACTOR = 150.0
NEW_MEMBER_RATE_FACTOR = 200.0


class LinearSettings(NamedTuple):
    learning_rates: Float64Array  # (members,)


class _Scratch(NamedTuple):
    # (SEGMENT_ROWS, features): a z-score, a category's learning rate multiplier, or 0 if missing
    inputs: Float64Array
    probabilities: Float64Array  # (classes,): from the last `predict_row` call


class LinearPool(NamedTuple):
    """Softmax regression members. See `Pool` for the methods."""

    feature_mask: Annotated[BoolArray, Stored("feature_mask")]  # (members, features)
    scales: Annotated[StructuredArray, Stored("scales")]  # SCALE_DTYPE (features,)
    category_row_counts: Annotated[Float64Array, Stored("category_row_counts")]  # (categories,)
    learned_row_counts: Annotated[Float64Array, Stored("learned_row_counts")]  # (members,)
    mean_row_weights: Annotated[Float64Array, Stored("mean_row_weights")]  # (members,)
    intercepts: Annotated[Float64Array, Stored("intercepts")]  # (members, classes)
    coefficients: Annotated[Float64Array, Stored("coefficients")]  # (members, features, classes)
    # (members, categories, classes)
    category_coefficients: Annotated[Float32Array, Stored("category_coefficients")]
    settings: LinearSettings
    scratch: _Scratch

    def prepare_segment(self, segment: Block, step: int) -> None:
        for row in range(len(segment.y)):
            is_labelled = segment.y[row] != NO_LABEL
            inputs = self.scratch.inputs[row]
            for feature in range(len(segment.categorical)):
                value = segment.X[row, feature]
                if not segment.categorical[feature]:
                    inputs[feature] = standardize_value(self.scales[feature], value)
                    if is_labelled:
                        update_scale(self.scales[feature], value)
                elif value < len(self.category_row_counts):
                    inputs[feature] = 1.0 + NEW_CATEGORY_RATE_FACTOR / (
                        1.0 + self.category_row_counts[int(value)]
                    )
                    self.category_row_counts[int(value)] += is_labelled
                else:
                    inputs[feature] = 0.0

    def predict_row(self, member: int, segment: Block, row: int, out: Float32Array) -> bool:
        scores = self.scratch.probabilities[: count_classes(segment)]
        for label in range(len(scores)):
            scores[label] = self.intercepts[member, label]
        for feature in range(len(segment.categorical)):
            value = self.scratch.inputs[row, feature]
            if value == 0.0 or not self.feature_mask[member, feature]:
                continue
            if segment.categorical[feature]:
                category_coefficients = self.category_coefficients[
                    member, int(segment.X[row, feature])
                ]
                for label in range(len(scores)):
                    scores[label] += category_coefficients[label]
            else:
                for label in range(len(scores)):
                    scores[label] += self.coefficients[member, feature, label] * value
        apply_softmax(scores, len(scores), scores)
        for label in range(len(scores)):
            out[label] = scores[label]
        return bool(self.learned_row_counts[member] > 0.0)

    def learn_row(
        self, member: int, segment: Block, row: int, weight: float, step: int, random_seed: int
    ) -> None:
        if weight == 0.0:
            return
        self.learned_row_counts[member] += 1.0
        self.mean_row_weights[member] += (weight - self.mean_row_weights[member]) / min(
            self.learned_row_counts[member], 1000.0
        )
        inputs = self.scratch.inputs[row]
        squared_norm = 1.0
        for feature in range(len(segment.categorical)):
            if self.feature_mask[member, feature]:
                squared_norm += inputs[feature] * (
                    1.0 if segment.categorical[feature] else inputs[feature]
                )
        # Normalize by the mean row weight, and damp by the squared input norm, so that neither a
        # large weight nor a large feature count makes the update overshoot.
        rate = self.settings.learning_rates[member] * weight / self.mean_row_weights[member]
        rate *= 1.0 + NEW_MEMBER_RATE_FACTOR / (10.0 + self.learned_row_counts[member])
        rate /= 1.0 + 0.25 * rate * squared_norm

        updates = self.scratch.probabilities[: count_classes(segment)]
        for label in range(len(updates)):
            updates[label] = rate * ((label == segment.y[row]) - updates[label])
            self.intercepts[member, label] += updates[label]
        for feature in range(len(segment.categorical)):
            if inputs[feature] == 0.0 or not self.feature_mask[member, feature]:
                continue
            if segment.categorical[feature]:
                category_coefficients = self.category_coefficients[
                    member, int(segment.X[row, feature])
                ]
                for label in range(len(updates)):
                    category_coefficients[label] += updates[label] * inputs[feature]
            else:
                for label in range(len(updates)):
                    self.coefficients[member, feature, label] += updates[label] * inputs[feature]

    def reset_member(
        self, member: int, segment: Block, n_recent: int, step: int, random_seed: int
    ) -> None:
        self.learned_row_counts[member] = 0.0
        self.intercepts[member] = 0.0
        self.coefficients[member] = 0.0
        self.category_coefficients[member] = 0.0


def allocate_linear_pool(
    shape: Shape, settings: LinearSettings, max_category_bytes: int
) -> LinearPool:
    n_categories = compute_category_capacity(shape, max_category_bytes)
    return LinearPool(
        feature_mask=np.zeros((shape.n_members, shape.n_features), np.bool_),
        scales=np.zeros(shape.n_features, SCALE_DTYPE),
        category_row_counts=np.zeros(n_categories),
        learned_row_counts=np.zeros(shape.n_members),
        mean_row_weights=np.zeros(shape.n_members),
        intercepts=np.zeros((shape.n_members, shape.n_classes)),
        coefficients=np.zeros((shape.n_members, shape.n_features, shape.n_classes)),
        category_coefficients=np.zeros(
            (shape.n_members, n_categories, shape.n_classes), np.float32
        ),
        settings=settings,
        scratch=_Scratch(
            inputs=np.empty((SEGMENT_ROWS, shape.n_features)),
            probabilities=np.empty(shape.n_classes),
        ),
    )
