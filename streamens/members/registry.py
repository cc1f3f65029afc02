"""Resolution of the `member` parameter to a `Member`, and its stored form in snapshots."""

import pickle
import pkgutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamens.errors import ConfigError, SnapshotError, quote_value
from streamens.members.adapters.base import ExternalEstimatorAdapter
from streamens.members.adapters.river import RiverMember, is_river_classifier
from streamens.members.adapters.sklearn import SklearnMember, is_sklearn_classifier
from streamens.members.base import Member
from streamens.members.bayes.config import Bayes
from streamens.members.cart.config import Cart, Stump
from streamens.members.lda.config import Lda
from streamens.members.linear.config import Linear
from streamens.members.neighbors.config import Neighbors
from streamens.members.tree.config import Tree
from streamens.parameters import create_by_name
from streamens.storage.state import State

MEMBERS: dict[str, type[Member]] = {
    member_class.name: member_class
    for member_class in (Tree, Cart, Stump, Bayes, Linear, Lda, Neighbors)
}


def resolve_member(member: object, defaults: Mapping[str, Mapping[str, Any]]) -> Member:
    """Convert a member, a river or scikit-learn classifier, a name, or a dict with a "kind" key.

    A name with a dot is the import path of a classifier class. `defaults` maps member names to the
    ensemble's default parameters, which apply only to names and dicts.
    """
    if isinstance(member, Member):
        return member
    if is_river_classifier(member):
        return RiverMember(template=member)
    if is_sklearn_classifier(member):
        return SklearnMember(template=member)
    if not isinstance(member, str | Mapping):
        raise ConfigError(
            "member must be a name, a member, or a river or scikit-learn classifier, "
            f"not {quote_value(member)}"
        )
    parameters = {"kind": member} if isinstance(member, str) else dict(member)
    name = str(parameters.pop("kind", Tree.name))
    if "." not in name:
        return create_by_name(MEMBERS, "member", name, {**defaults.get(name, {}), **parameters})
    try:
        estimator_class = pkgutil.resolve_name(name)
        if not isinstance(estimator_class, type) or not {"learn_one", "fit"} & set(
            dir(estimator_class)
        ):
            raise TypeError("it is not a river classifier or a scikit-learn classifier")
        return resolve_member(estimator_class(**parameters), defaults)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot create the member {quote_value(name)}: {error}") from None


def resolve_members(
    members: object, defaults: Mapping[str, Mapping[str, Any]], parameter_name: str
) -> list[Member]:
    """Apply `resolve_member` to a list or a single value. `parameter_name` is for errors."""
    member_list = members if isinstance(members, list | tuple) else [members]
    if not member_list:
        raise ConfigError(f"{parameter_name} must not be an empty list")
    return [resolve_member(member, defaults) for member in member_list]


def get_member_state(member: Member | list[Member]) -> State:
    """Return the stored form of `member`. Only third-party and user-defined members are pickled."""
    if isinstance(member, list):
        items = [get_member_state(item) for item in member]
        # Pickling the whole list would put the built-in members' class paths in the file.
        # The "pickle" key tells callers that an item requires `allow_pickle`.
        has_pickle = any("pickle" in item for item in items)
        return {"kind": "list", "items": items} | ({"pickle": True} if has_pickle else {})
    if MEMBERS.get(member.name) is type(member):
        return {"kind": member.name, **member.get_parameters()}
    return pickle_object(
        member.template if isinstance(member, ExternalEstimatorAdapter) else member
    )


def pickle_object(user_object: object) -> State:
    """Pickle `user_object` into a state that `restore_member` reads."""
    try:
        data = pickle.dumps(user_object)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SnapshotError(
            f"cannot save {quote_value(user_object)}, because it does not pickle: {error}"
        ) from None
    return {"kind": type(user_object).__name__, "pickle": np.frombuffer(data, np.uint8)}


def restore_member(state: State, allow_pickle: bool) -> Any:
    """Invert `get_member_state` or `pickle_object`. Unpickling requires `allow_pickle`."""
    parameters = dict(state)
    name = parameters.pop("kind")
    if "items" in parameters:
        return [restore_member(item, allow_pickle) for item in parameters["items"]]
    if "pickle" not in parameters:
        return create_by_name(MEMBERS, "member", name, parameters)
    if not allow_pickle:
        raise SnapshotError(
            f"it holds a pickled {quote_value(name)}, and unpickling can run any code; "
            "if you trust the file, load it with allow_pickle=True"
        )
    return pickle.loads(parameters["pickle"].tobytes())
