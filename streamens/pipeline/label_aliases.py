"""Normalization of labels that have several representations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from streamens.codecs.text_values import canonicalize_value
from streamens.data.values import Label

BOOLEAN_LITERALS = ("true", "false")


@dataclass(frozen=True)
class LabelAliases:
    """An immutable mapping from a label's canonical text to the representation in use.

    `true`, "true" and "TRUE" are one class, represented as it first appeared. So are 1 and "1",
    which a model that was trained in Python may have as a string.
    """

    labels_by_text: Mapping[str, Label] = field(default_factory=dict)

    @classmethod
    def from_classes(cls, classes: Iterable[Label]) -> LabelAliases:
        """Return the aliases that map labels to a model's existing `classes`."""
        labels_by_text: dict[str, Label] = {}
        for label in classes:
            text = get_canonical_text(label)
            if text in BOOLEAN_LITERALS or type(canonicalize_value(label)) is not type(label):
                labels_by_text.setdefault(text, label)
        return cls(labels_by_text)

    def with_label(self, label: Label) -> LabelAliases:
        """Return aliases that include `label`, if it is the first form of a boolean literal."""
        text = get_canonical_text(label)
        if text not in BOOLEAN_LITERALS or text in self.labels_by_text:
            return self
        return LabelAliases({**self.labels_by_text, text: label})

    def normalize_label(self, label: Any) -> Any:
        return self.labels_by_text.get(get_canonical_text(label), canonicalize_value(label))


def get_canonical_text(label: Any) -> str:
    text = str(canonicalize_value(label))
    return text.lower() if text.lower() in BOOLEAN_LITERALS else text
