"""Validation of labels against `[data] classes`."""

from collections.abc import Sequence

from streamens.data.values import Label
from streamens.errors import BadRecordError, quote_value
from streamens.pipeline.label_aliases import get_canonical_text


class DeclaredClasses:
    """The allowed labels, in any representation: 1 allows "1". None allows every label."""

    def __init__(self, classes: Sequence[Label] | None) -> None:
        self._classes = classes
        self._texts = set(map(get_canonical_text, classes or ()))

    def __contains__(self, label: Label) -> bool:
        return self._classes is None or get_canonical_text(label) in self._texts

    def validate_label(self, label: Label) -> None:
        if label not in self:
            raise BadRecordError(
                "bad_label",
                f"label {quote_value(label)} is not in [data] classes = "
                f"{quote_value(self._classes, 200)}",
            )
