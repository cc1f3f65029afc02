"""A format 1 model, apart from its member pools.

Format 1 did not store hyperparameters. The literals here are the values that its releases used, and
must not follow later defaults.
"""

import numpy as np
from numpy.lib import recfunctions

from streamens.storage.migrations.format_1.adwin import ADWIN_FIELDS
from streamens.storage.migrations.format_1.schema import migrate_schema
from streamens.storage.migrations.renaming import rename_fields, rename_keys
from streamens.storage.state import State

_LOOP_KEYS = {"clock": "learned_row_count", "choices": "predicted_classes"}
_CHUNK_LOOP_KEYS = _LOOP_KEYS | {
    "stop_at": "pause_at_row",
    "usual_error": "error_ema",
    "verdicts": "ensemble_predictions",
    "true_shares": "true_class_probabilities",
    "knows": "class_mask",
}
_VOTING_LOOP_KEYS = _LOOP_KEYS | {"recent_weight": "total_weight", "mistakes": "error_weights"}
_ONLINE_MEMBER_FIELDS = {
    "alarmed": "drift_detected",
    "doomed": "pending_replacement",
    "right": "correct_weight",
    "wrong": "error_weight",
}
_CHUNK_MEMBER_FIELDS = {
    "born": "created_at_row",
    "joined": "activated_at_row",
    "last_say": "last_active_row",
}
_EVENT_FIELDS = {"clock": "learned_row_count", "born": "created_at_row"}
_ONLINE_KINDS = (
    "online-bagging",
    "online-boosting",
    "adwin-bagging",
    "leveraging-bagging",
    "forest",
    "random-patches",
)
_NONSTATIONARY_KINDS = ("learnpp-nse", "learnpp-cds", "learnpp-nie")


def migrate_model(model: State) -> State:
    state = model["state"]
    event_log, learned, rebalancer = state["ledger"], state["learned"], state["rebalancer"]
    if learned is not None:
        event_log = event_log | {"events": rename_fields(event_log["events"], _EVENT_FIELDS)}
        learned = _migrate_learner(learned)
    parameters = model["parameters"]
    if model["kind"] in _NONSTATIONARY_KINDS:
        parameters = parameters | {"open_chunk": False}
    return model | {
        "parameters": parameters,
        "state": {
            "seed": state["seed"],
            "n_learned": state["n_learned"],
            "schema": migrate_schema(state["schema"], state["n_learned"]),
            "hyperparameters": _build_hyperparameters(model["kind"]),
            "event_log": event_log,
            "learned": learned,
            "layers": {"rebalancer": _migrate_rebalancer(rebalancer)} if rebalancer else {},
        },
    }


def _migrate_learner(learned: State) -> State:
    if "gate" in learned:
        return _migrate_mixture(learned)
    if "committee" in learned:
        return _migrate_voting(learned)
    return _migrate_chunk(learned) if "own" in learned else _migrate_online(learned)


def _migrate_member_loop(loop: State) -> State:
    detectors = rename_fields(loop["detectors"], ADWIN_FIELDS)
    return rename_keys(loop, _LOOP_KEYS) | {"detectors": detectors}


def _migrate_online(learned: State) -> State:
    members = learned["loop"]["members"]
    other_fields = recfunctions.drop_fields(members, "born", usemask=False)
    loop = _migrate_member_loop(learned["loop"]) | {
        "members": rename_fields(other_fields, _ONLINE_MEMBER_FIELDS),
        "created_at_rows": np.ascontiguousarray(members["born"]),
    }
    return learned | {"loop": loop}


def _migrate_mixture(learned: State) -> State:
    return rename_keys(learned, {"gate": "combiner"}) | {
        "loop": rename_keys(_migrate_member_loop(learned["loop"]), {"born": "created_at_rows"}),
        "combiner": _migrate_combiner(learned["gate"]),
    }


def _migrate_chunk(learned: State) -> State:
    members = rename_fields(learned["loop"]["members"], _CHUNK_MEMBER_FIELDS)
    return {
        "loop": rename_keys(learned["loop"], _CHUNK_LOOP_KEYS) | {"members": members},
        "pool": learned["pool"],
        "extra_arrays": rename_keys(learned["own"], {"n_seen": "n_appended"}),
    }


def _migrate_voting(learned: State) -> State:
    return {
        "loop": rename_keys(learned["committee"], _VOTING_LOOP_KEYS),
        "members": {index: _migrate_chunk(member) for index, member in learned["members"].items()},
    }


def _migrate_combiner(state: State) -> State:
    return {
        "weights": state["weights"],
        "covariance": state["covariance"],
        "row_weight_statistics": state["row_weights"],
    }


def _migrate_rebalancer(state: State) -> State:
    return {
        "hyperparameters": {
            "count_decay": 0.9999,
            "max_class_ratio": 1000.0,
            "probability_floor": 1e-4,
            "combiner": _build_combiner_hyperparameters(
                [1.0, -1.0], initial_variance=0.3, process_noise=1e-7, ridge_penalty=0.0
            ),
        },
        "counts": {"weighting_counts": state["before"], "calibration_counts": state["after"]},
        "combiner": _migrate_combiner(state),
    }


def _build_hyperparameters(kind: str) -> State:
    if kind == "mixture":
        return _build_mixture_hyperparameters()
    if kind in _ONLINE_KINDS:
        return {
            "vote": _build_vote_hyperparameters(),
            "accuracy_decay": 0.99,
            "boosting_decay": 0.999,
            "accuracy_exponent": 4,
            "max_replay_rows": 256,
        }
    if kind in ("voting", "stacking"):
        return {
            "vote": _build_vote_hyperparameters(),
            "error_decay": 0.995,
            "single_learner": _build_chunk_hyperparameters(),
        }
    return _build_chunk_hyperparameters()


def _build_vote_hyperparameters() -> State:
    return {
        "trimmed_fraction": 0.2,
        "product_floor": 1e-12,
        "frequency_weight": 1e-3,
        "odds_floor": 0.01,
    }


def _build_chunk_hyperparameters() -> State:
    return {
        "vote": _build_vote_hyperparameters(),
        "min_warmup_interval_rows": 8,
        "member_error_decay": 0.5,
        "significant_weight_fraction": 0.05,
        "ensemble_error_decay": 0.9,
        "drift_sigmas": 2.0,
        "archive_comparison_rows": 64,
        "max_fit_attempts": 3,
        "max_smote_candidates": 256,
        "min_undersampling_divisor": 5,
        "accuracy_exponent": 4,
        "default_subsample": 0.5,
        "max_default_bite_size": 500,
        "pasting_error_decay": 0.75,
        "min_pasting_error": 0.01,
        "min_selected_members": 3,
        "n_folds": 5,
        "min_sample_factor": 0.1,
    }


def _build_combiner_hyperparameters(
    initial_weights: list[float],
    initial_variance: float,
    process_noise: float,
    ridge_penalty: float,
) -> State:
    return {
        "initial_weights": initial_weights,
        "initial_variance": initial_variance,
        "process_noise": process_noise,
        "ridge_penalty": ridge_penalty,
        "min_curvature": 0.1,
        "weight_memory_rows": 1000.0,
        "max_relative_weight": 1e4,
    }


def _build_mixture_hyperparameters() -> State:
    tree_limits = {"max_depth": 40, "max_nodes": 4096, "max_bytes": 900_000}
    fast_tree = {
        "max_features": "sqrt",
        "grace": 2,
        "min_merit": 2.0,
        "sample_rows": 32,
        "slow_fade": 0.9,
        "fast_fade": 0.5,
        "plain_categories": 32,
    }
    deep_tree = {
        "max_features": 0.6,
        "grace": 2,
        "min_merit": 1.5,
        "sample_rows": 96,
        "slow_fade": 0.99,
        "fast_fade": 0.95,
        "plain_categories": 0,
    }
    conservative_tree = {
        "max_features": 1.0,
        "grace": 4,
        "min_merit": 6.0,
        "sample_rows": 256,
        "slow_fade": 0.998,
        "fast_fade": 0.98,
        "plain_categories": 0,
    }
    return {
        "stack": None,
        "has_nearest_vote": False,
        "forests": [
            {"tree": fast_tree | tree_limits, "drift_delta": 1e-5},
            {"tree": deep_tree | tree_limits, "drift_delta": 0.0},
            {"tree": conservative_tree | tree_limits, "drift_delta": 1e-5},
        ],
        "resample_rate": 6.0,
        "max_replay_rows": 256,
        "regression": {"learning_rate": 0.004, "rate_ratio": 25.0, "max_category_bytes": 1 << 20},
        "n_regressions": 2,
        "bayes": {"variance_floor": 0.01, "max_category_bytes": 1 << 20},
        "bayes_drift_delta": 0.002,
        "neighbors": {
            "n_neighbors": 12,
            "window": 1024,
            "weighting": "rank",
            "relevance_rate": 0.02,
            "max_bytes": 1 << 20,
        },
        "short_horizons": [16, 256],
        "evidence_scale": 4.0,
        "combiner": _build_combiner_hyperparameters(
            [0.12, 0.12, 0.08, 0.08, 0.07, 0.05, 0.0, 0.0, 0.06, 0.06, 0.2, 0.16],
            initial_variance=0.03,
            process_noise=5e-6,
            ridge_penalty=0.01,
        ),
    }
