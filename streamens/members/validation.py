"""Validation of the indices in a restored pool. Kernels do no bounds checks."""

import math
from typing import Any

from numpy.typing import NDArray

from streamens.errors import IncompatibleSnapshotError


def validate_index_range(
    name: str, indices: NDArray[Any], stop: float = math.inf, start: int = 0
) -> None:
    """Raise unless all `indices` are in [start, stop). `name` is the array's stored name."""
    invalid_indices = indices[(indices < start) | (indices >= stop)]
    if invalid_indices.size:
        raise IncompatibleSnapshotError(
            f"snapshot array {name!r} points outside its valid range: "
            f"it holds {invalid_indices[0]}; expected values in [{start}, {stop})"
        )


def validate_nodes(nodes: NDArray[Any], n_features: int) -> None:
    """Validate the child and feature indices of tree `nodes`, records of shape (members, nodes)."""
    validate_index_range("nodes.left_child", nodes["left_child"], max(nodes.shape[1] - 1, 1))
    validate_index_range("nodes.feature", nodes["feature"], max(n_features, 1))
