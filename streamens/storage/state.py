"""The type of everything that is stored."""

from typing import Any

# JSON values, with NumPy arrays anywhere among them. Keys are explicit string literals.
type State = dict[str, Any]
