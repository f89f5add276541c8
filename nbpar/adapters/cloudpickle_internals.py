"""This adapter reaches the reducers that cloudpickle keeps private."""

import enum
import re
from types import FunctionType
from typing import Any

from cloudpickle import cloudpickle

reduce_builtin_class = cloudpickle._class_reduce
reduce_module = cloudpickle._module_reduce


def is_importable(obj: Any) -> bool:
    """Return whether another process can import a function, class or module by its name."""
    if type(obj) is FunctionType and obj.__globals__.get("__name__") == "__main__":
        return False  # It may have taken the name and the place of a library's function.
    return bool(cloudpickle._should_pickle_by_reference(obj))


def split_class(kind: type) -> tuple[Any, Any, Any]:
    """Return a function that makes an empty copy of a class, its arguments, and the contents."""
    make, args, state, *_ = cloudpickle._dynamic_class_reduce(kind)
    # Drop cloudpickle's tracking id, with which an arriving class overwrites the one that is there.
    args = (*args[:-2], None, args[-1])
    # A library may keep its own cache on the user's class, and fills it again when it is missing.
    for name in [name for name in state[0] if re.fullmatch(r"__\w*cache__", name)]:
        del state[0][name]
    members = {}
    if "__slots__" in vars(kind) and not issubclass(kind, enum.Enum | tuple):
        # cloudpickle sets them after the class is made, which gives its instances a dict instead.
        args[3]["__slots__"] = kind.__slots__  # type: ignore[attr-defined]
    if issubclass(kind, enum.Enum):
        # cloudpickle drops aliases, and what an Enum's __init__ stored on its members.
        for alias, member in kind.__members__.items():
            state[0].pop(alias, None)
            extras = {k: v for k, v in vars(member).items() if not k[:1] == k[-1:] == "_"}
            members[alias] = member.name, extras
    return make, args, (state, members)


def members_in(contents: Any) -> dict[str, Any]:
    """Return the attributes among the contents that `split_class` gave."""
    (members, _), _ = contents
    return {name: value for name, value in members.items() if name != "_abc_impl"}


def fill_class(kind: Any, contents: Any) -> None:
    state, members = contents
    cloudpickle._class_setstate(kind, state)
    for name, (canonical, extras) in members.items():
        if (member := kind._member_map_.get(canonical)) is not None:
            vars(member).update(extras)
            if name not in kind._member_map_:
                type.__setattr__(kind, name, member)
                kind._member_map_[name] = member
