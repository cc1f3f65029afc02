"""The member pools and pickled members of a format 1 model."""

import pickletools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamens.storage.migrations.renaming import rename_fields, rename_keys
from streamens.storage.state import State

# Every format 1 pool has this key, and no other part of a model does.
_FEATURE_MASK_KEY = "uses"
_SCALE_FIELDS = {"centre": "running_mean", "reach": "clip_radius", "first_values": "warmup_values"}


class _PoolFormat(NamedTuple):
    """A built-in pool's format 1 keys. The pool does not store its type, so they identify it."""

    unchanged_keys: tuple[str, ...]
    new_keys: dict[str, str]
    new_fields: dict[str, dict[str, str]]  # by the format 1 key of the structured array


_TREE = _PoolFormat(
    unchanged_keys=(
        "trees",
        "nodes",
        "details",
        "links",
        "window",
        "window_labels",
        "category_bits",
    ),
    new_keys={
        "shares": "class_probabilities",
        "window_start": "window_start_step",
        "profiles": "category_profiles",
        "bits_taken": "category_bit_counts",
    },
    new_fields={
        "trees": {
            "pruned_at": "last_prune_step",
            "blend_gain": "blend_numerator",
            "blend_norm": "blend_denominator",
        },
        "details": {
            "newest": "last_row_end",
            "mistakes": "error_count",
            "failures": "failed_search_count",
        },
        "links": {"gap": "previous_offset"},
    },
)
_CART = _PoolFormat(
    unchanged_keys=("nodes",),
    new_keys={"shares": "class_probabilities", "gains": "feature_gains"},
    new_fields={},
)
_BAYES = _PoolFormat(
    unchanged_keys=("scales", "class_weights", "gaussians", "category_weights"),
    new_keys={"rows_learned": "learned_row_counts"},
    new_fields={
        "scales": _SCALE_FIELDS,
        "gaussians": {
            "rows": "row_count",
            "centre": "running_mean",
            "squares": "squared_deviations",
            "log_spread": "log_std",
        },
    },
)
_LINEAR = _PoolFormat(
    unchanged_keys=("scales",),
    new_keys={
        "category_rows": "category_row_counts",
        "rows_learned": "learned_row_counts",
        "mean_weights": "mean_row_weights",
        "biases": "intercepts",
        "slopes": "coefficients",
        "effects": "category_coefficients",
    },
    new_fields={"scales": _SCALE_FIELDS},
)
_LDA = _PoolFormat(
    unchanged_keys=("scales", "class_weights", "category_weights", "mean_weights", "means"),
    new_keys={
        "rows_learned": "learned_row_counts",
        "progress": "totals",
        "squares": "squared_deviations",
        "products": "cross_products",
        "centres": "overall_means",
        "slopes": "coefficients",
        "offsets": "intercepts",
    },
    new_fields={"scales": _SCALE_FIELDS, "progress": {"solve_at": "next_solve_row_count"}},
)
_NEIGHBORS = _PoolFormat(
    unchanged_keys=("scales", "axes", "points", "labels", "weights"),
    new_keys={"n_stored": "learned_row_counts"},
    new_fields={"scales": _SCALE_FIELDS, "axes": {"slope_square": "mean_squared_gradient"}},
)
_FORMATS_BY_KEYS = {
    frozenset({_FEATURE_MASK_KEY, *pool_format.unchanged_keys, *pool_format.new_keys}): pool_format
    for pool_format in (_TREE, _CART, _BAYES, _LINEAR, _LDA, _NEIGHBORS)
}

# Pickles name classes by module. A list of members was pickled whole if any was third-party.
_MOVED_MODULES = {
    f"streamens.members.{name}": f"streamens.members.{name}.config"
    for name in ("tree", "cart", "bayes", "linear", "lda", "neighbors")
} | {
    "streamens.members.river_adapter": "streamens.members.adapters.river",
    "streamens.members.sklearn_adapter": "streamens.members.adapters.sklearn",
}


class _Inputs:
    """Unpickles format 1's scikit-learn input encoder as the plain tuple that format 2 stores."""

    def __new__(cls, *fields: NDArray[Any]) -> Any:
        return fields


def migrate_pools(model: State) -> State:
    """Migrate the pools under `model["state"]["learned"]` and the pickles in `model["parts"]`.

    The keys around the pools are unchanged.
    """
    learned = _migrate_nested_pools(model["state"]["learned"])
    parts = {key: _migrate_pickle(part, _MOVED_MODULES) for key, part in model["parts"].items()}
    return model | {"parts": parts, "state": model["state"] | {"learned": learned}}


def _migrate_nested_pools(value: Any) -> Any:
    """Migrate the pools at any depth. Voting models and two-stage pools nest them."""
    if not isinstance(value, dict):
        return value
    state = {key: _migrate_nested_pools(item) for key, item in value.items()}
    return _migrate_pool(state) if _FEATURE_MASK_KEY in state else state


def _migrate_pool(pool: State) -> State:
    if pool_format := _FORMATS_BY_KEYS.get(frozenset(pool)):
        renamed_arrays = {
            key: rename_fields(pool[key], new_names)
            for key, new_names in pool_format.new_fields.items()
        }
        pool = rename_keys(pool | renamed_arrays, pool_format.new_keys)
    pool = _migrate_pickle(pool, {"streamens.members.sklearn_adapter": __name__})
    return rename_keys(pool, {_FEATURE_MASK_KEY: "feature_mask"})


def _migrate_pickle(state: State, new_modules: dict[str, str]) -> State:
    """Replace module names in `state["pickle"]`, if it exists.

    This edits opcodes and does not unpickle, because the caller may not trust the file.
    """
    if "pickle" not in state:
        return state
    data = state["pickle"].tobytes()
    if not any(module.encode() in data for module in new_modules):
        return state
    operations = list(pickletools.genops(data))
    stops = [start for _, _, start in operations[1:]] + [len(data)]
    migrated = bytearray()
    for (opcode, argument, start), stop in zip(operations, stops, strict=True):
        if opcode.name == "SHORT_BINUNICODE" and argument in new_modules:
            module = new_modules[argument].encode()
            migrated += opcode.code.encode("latin-1") + bytes([len(module)]) + module
        elif opcode.name != "FRAME":  # Frames are optional, and their lengths would be wrong.
            migrated += data[start:stop]
    return state | {"pickle": np.frombuffer(bytes(migrated), np.uint8)}
