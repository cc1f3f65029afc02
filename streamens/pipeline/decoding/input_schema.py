"""What the decoder has established about the input's columns. It is saved with the model."""

import dataclasses
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from streamens.codecs.text_values import canonicalize_value
from streamens.data.schema import MAX_FEATURES, Schema
from streamens.data.table import ABSENT, Table
from streamens.data.values import MAX_NAME_LENGTH, FeatureName
from streamens.models.base import Model
from streamens.pipeline.decoding.feature_types import FeatureTypes
from streamens.pipeline.label_aliases import LabelAliases
from streamens.storage.state import State

MAX_IGNORED_COLUMNS = 1000
MAX_IGNORED_NAME_LENGTH = 200
MAX_INSPECTED_CATEGORIES = 1000


@dataclass
class InputSchema:
    """It starts from the model's features and classes, and only the decoder extends it.

    Attributes
    ----------
    feature_names : each feature's name by its text. A model that was trained on a matrix has
        integer names, whereas the input's names are always strings.
    categorical_features : the features whose values are categories even if they are numbers
    ignored_columns : the columns that are not used as features, each with the reason
    label_column : the case-folded name of the inferred label column, if none is configured
    model_schema : the live schema of the model, whose size limits the length of arrays
    """

    feature_names: dict[str, FeatureName] = field(default_factory=dict)
    categorical_features: set[str] = field(default_factory=set)
    ignored_columns: dict[str, str] = field(default_factory=dict)
    label_column: str | None = None
    label_aliases: LabelAliases = field(default_factory=LabelAliases)
    feature_types: FeatureTypes = field(default_factory=FeatureTypes)
    model_schema: Schema = field(default_factory=Schema)

    @classmethod
    def from_model(cls, model: Model) -> InputSchema:
        categorical = [*(model.categorical or ()), *_find_features_with_numeric_categories(model)]
        return cls(
            feature_names={str(name): name for name, _ in model.features},
            categorical_features=set(map(str, categorical)),
            label_aliases=LabelAliases.from_classes(model.classes),
            feature_types=FeatureTypes.from_schema(model.schema),
            model_schema=model.schema,
        )

    def clone(self) -> InputSchema:
        return dataclasses.replace(
            self,
            feature_names=dict(self.feature_names),
            categorical_features=set(self.categorical_features),
            ignored_columns=dict(self.ignored_columns),
            feature_types=self.feature_types.copy(),
        )

    def validate_types(self, table: Table, numeric_names: Collection[str]) -> None:
        """Reject the rows with stray text in a numeric feature, and evict stale feature names."""
        types = self.feature_types
        if types.validate_table(table, numeric_names, self.categorical_features):
            self.feature_names = {
                text: name
                for text, name in self.feature_names.items()
                if text in types.balances or text != name
            }

    def add_feature_names(self, table: Table) -> None:
        """Add the names that have a value in a valid row, up to `MAX_FEATURES` in total."""
        present_masks = {
            name: ~np.isnan(table.numbers[:, column])
            for column, name in enumerate(table.number_names)
            if str(name) not in self.feature_names
        }
        for name, column in table.texts.items():
            if str(name) not in self.feature_names:
                present_masks[name] = (column.codes != ABSENT) | present_masks.get(name, False)
        invalid_rows = list(table.row_errors)
        for name, present_mask in present_masks.items():
            if len(self.feature_names) >= MAX_FEATURES:
                return
            present_mask[invalid_rows] = False
            if present_mask.any() and len(str(name)) <= MAX_NAME_LENGTH:
                self.feature_names[str(name)] = name

    def add_ignored_column(self, name: str, reason: str) -> None:
        if len(self.ignored_columns) < MAX_IGNORED_COLUMNS:
            self.ignored_columns.setdefault(name[:MAX_IGNORED_NAME_LENGTH], reason)

    def get_state(self) -> State:
        # Mappings are stored as pairs, because the input could contain a reserved key ("$array").
        return {
            "feature_names": list(self.feature_names),
            "categorical_features": sorted(self.categorical_features),
            "ignored_columns": list(self.ignored_columns.items()),
            "label_column": self.label_column,
            "label_aliases": list(self.label_aliases.labels_by_text.items()),
            "feature_types": self.feature_types.get_state(),
        }

    def restore_state(self, state: State) -> None:
        """Merge in `state`. Names and aliases from the model, which may be a new one, win."""
        self.feature_names = {name: name for name in state["feature_names"]} | self.feature_names
        self.categorical_features.update(state["categorical_features"])
        self.ignored_columns = dict(state["ignored_columns"])
        self.label_column = state["label_column"]
        if state["feature_types"] is not None:
            self.feature_types.restore_state(state["feature_types"])
        self.label_aliases = LabelAliases(
            {**dict(state["label_aliases"]), **self.label_aliases.labels_by_text}
        )


def _find_features_with_numeric_categories(model: Model) -> list[FeatureName]:
    """Return the categorical features with a category, such as "10115", that parses as a number."""
    schema = model.schema
    return [
        schema.names[column]
        for column, codes in schema.codes.items()
        if any(
            isinstance(canonicalize_value(category), int | float)
            for category in itertools.islice(codes, MAX_INSPECTED_CATEGORIES)
        )
    ]
