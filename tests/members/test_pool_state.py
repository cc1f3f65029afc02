"""Stored names, index validation on restore, and the migration of pickles from format 1."""

import copy
import pickle
import sys
import types
from typing import NamedTuple

import numpy as np
import pytest
from river.naive_bayes import GaussianNB

from streamens.data.schema import Schema
from streamens.errors import IncompatibleSnapshotError, SnapshotError
from streamens.members import Bayes, Cart, Lda, Linear, Neighbors, Tree
from streamens.members.adapters.river import RiverMember
from streamens.members.pool import Shape
from streamens.members.registry import get_member_state, restore_member
from streamens.members.two_stage.config import TwoStageMember
from streamens.storage.migrations.format_1.members import migrate_pools

SHAPE = Shape(n_members=2, n_features=3, n_classes=2, n_categories=4, n_rows=128)
TWO_STAGE = TwoStageMember(helper=Lda(), main=Cart())
INTERPRETED_TWO_STAGE = TwoStageMember(helper=RiverMember(template=GaussianNB()), main=TWO_STAGE)


def allocate_pool(member):
    return member.allocate_pool(SHAPE, Schema(), 0)


@pytest.mark.parametrize("member", [Tree(), Cart(), Bayes(), Linear(), Lda(), Neighbors()])
def test_state_includes_every_array_of_pool(member):
    pool = allocate_pool(member)
    n_arrays = sum(isinstance(field, np.ndarray) for field in pool)
    assert len(member.get_pool_state(pool)) == n_arrays


@pytest.mark.parametrize("member", [TWO_STAGE, INTERPRETED_TWO_STAGE])
def test_two_stage_state_round_trips(member):
    state = copy.deepcopy(member.get_pool_state(allocate_pool(member)))
    assert set(state) == {"feature_mask", "n_features", "n_classes", "helper", "main"}
    state["n_features"][1] = 3
    state["main"]["feature_mask"][1] = True
    pool = allocate_pool(member)
    member.restore_pool_state(state, pool)
    np.testing.assert_equal(member.get_pool_state(pool), state)


@pytest.mark.parametrize(
    ("member", "array_name", "invalid_value"),
    [
        (Tree(), "trees.n_splits", -1),
        (Tree(max_nodes=7), "trees.n_splits", 4),
        (Tree(max_nodes=7), "nodes.left_child", 6),
        (Tree(), "nodes.feature", 3),
        (Tree(), "window_labels", 2),
        (Cart(max_nodes=7), "nodes.left_child", 6),
        (Cart(max_nodes=7), "nodes.left_child", 1),  # Node 1 would be its own child.
        (Cart(), "nodes.feature", 3),
        (Neighbors(), "learned_row_counts", -1),
        (Neighbors(), "scales.count", -1),
        (Neighbors(), "labels", 2),
        (TWO_STAGE, "n_features", 4),
        (INTERPRETED_TWO_STAGE, "n_classes", 3),
    ],
)
def test_restore_rejects_out_of_range_index(member, array_name, invalid_value):
    state = member.get_pool_state(allocate_pool(member))
    key, _, field = array_name.partition(".")
    (state[key][field] if field else state[key])[...] = invalid_value
    with pytest.raises(IncompatibleSnapshotError, match=f"snapshot array '{array_name}"):
        member.restore_pool_state(state, allocate_pool(member))


def test_member_list_pickles_only_third_party_items():
    state = get_member_state([Tree(grace=9), RiverMember(template=GaussianNB())])
    assert "pickle" in state
    assert ["pickle" in item for item in state["items"]] == [False, True]
    with pytest.raises(SnapshotError, match="allow_pickle=True"):
        restore_member(state, allow_pickle=False)
    tree, classifier = restore_member(state, allow_pickle=True)
    assert (tree.grace, type(classifier)) == (9, GaussianNB)


def pickle_with_format_1_module(value, value_class, module_name):
    """Pickle `value` as release 0.2.0 did, which defined `value_class` in `module_name`."""
    module = types.ModuleType(module_name)
    setattr(module, value_class.__name__, value_class)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module_name, module)
        patch.setattr(value_class, "__module__", module_name)
        return np.frombuffer(pickle.dumps(value), np.uint8)


class _Inputs(NamedTuple):
    numeric: np.ndarray
    means: np.ndarray


def test_migration_converts_sklearn_input_encoders_to_tuples():
    # The large array makes the pickle span several frames.
    models = [(_Inputs(np.arange(size), np.ones(2)), "estimator") for size in (20_000, 3)]
    data = pickle_with_format_1_module(models, _Inputs, "streamens.members.sklearn_adapter")
    pool = {"uses": np.ones((2, 3), bool), "pickle": data}
    model = {"parts": {}, "state": {"learned": {"members": {"0": {"pool": pool}}}}}
    migrated_pool = migrate_pools(model)["state"]["learned"]["members"]["0"]["pool"]
    assert set(migrated_pool) == {"feature_mask", "pickle"}
    migrated_models = pickle.loads(migrated_pool["pickle"].tobytes())
    assert [type(encoder) for encoder, _ in migrated_models] == [tuple, tuple]
    np.testing.assert_equal(migrated_models, models)


def test_migration_updates_module_names_in_pickled_member_list():
    data = pickle_with_format_1_module([Tree(grace=9)], Tree, "streamens.members.tree")
    model = {"parts": {"member": {"kind": "list", "pickle": data}}, "state": {"learned": None}}
    (tree,) = restore_member(migrate_pools(model)["parts"]["member"], allow_pickle=True)
    assert (type(tree), tree.grace) == (Tree, 9)
