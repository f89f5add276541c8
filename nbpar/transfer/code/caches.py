"""This module tells the attributes that an object fills when it is read from those that hold data.

Python has no mark for a cache, so this goes by the conventions that classes follow:

- A cached property keeps its value under its own name.
- A private attribute, or any of a library's, may say "cache", "memo" or "lazy" in its name.
- A library's private attribute that was missing, None or False is being set up on first use.
- A library's private int is its own bookkeeping, unless a public member has the same name.
- In the user's classes, a lazy attribute is one that a method looks at first, and then sets.
"""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from nbpar.transfer.objects.pickle_diff import ABSENT
from .code_names import is_users_class

CACHE_NAME = re.compile(r"cache|lazy|memo(?!r)", re.IGNORECASE)


class CacheRules:
    """These are the `pickle_diff.Rules` under which reading an object does not change it."""

    def __init__(self) -> None:
        self._is_users = functools.cache(is_users_class)
        self._is_filled_on_use = functools.cache(_is_filled_on_use)

    def is_cache(self, kind: type | None, name: str, old: Any, new: Any) -> bool:
        users, private = self._is_users(kind), name.startswith("_")
        if (private or not users) and CACHE_NAME.search(name):
            return True
        if old is ABSENT and _is_cached_property(_member(kind, name)):
            return True
        if private and not users and type(old) is type(new) is int:
            return _member(kind, name.lstrip("_")) is None
        if not (old is ABSENT or old is None or old is False) or old is new:
            return False
        if users:
            return self._is_filled_on_use(kind, name)
        return private and not _was_assigned(kind, name, new)

    def is_library(self, kind: type | None) -> bool:
        return not self._is_users(kind)

    def is_cache_class(self, kind: type | None) -> bool:
        return bool(kind and self.is_library(kind) and CACHE_NAME.search(kind.__name__))

    def is_order_flag(self, name: str) -> bool:
        return "sorted" in name or "canonical" in name


class StrictCacheRules(CacheRules):
    """These rules are for a copy that later runs will use. A new dict of entries may be a setting."""

    def is_cache(self, kind: type | None, name: str, old: Any, new: Any) -> bool:
        may_be_setting = type(new) is dict and self.is_library(kind) and not CACHE_NAME.search(name)
        return not may_be_setting and super().is_cache(kind, name, old, new)


def _member(kind: type | None, name: str) -> Any:
    return kind and inspect.getattr_static(kind, name, None)


def _is_cached_property(member: Any) -> bool:
    """Return whether a class's member computes a value that it may keep in the instance."""
    is_method = isinstance(member, (FunctionType, classmethod, staticmethod))
    computes = hasattr(type(member), "__get__") and not is_method
    is_property_subclass = isinstance(member, property) and type(member) is not property
    return computes and (is_property_subclass or not hasattr(type(member), "__set__"))


def _was_assigned(kind: type | None, name: str, value: Any) -> bool:
    """Return whether a private attribute holds a label or a dict that its property was given."""
    public = _member(kind, name.lstrip("_"))
    is_settable = isinstance(public, property) and public.fset is not None
    return is_settable and type(value) in (str, dict) and bool(value)


def _is_filled_on_use(kind: type, name: str) -> bool:
    """Return whether a method tests an attribute and then sets it, as a getter would.

    A method that takes arguments and returns nothing is an update, and not a getter. What a
    library's base class does to a private attribute is the library's own business.
    """
    for base in kind.__mro__:
        for code in _methods(base):
            if name not in code.co_names:
                continue
            steps = list(dis.get_instructions(code))
            uses = [step.opname for step in steps if step.argval == name]
            if "STORE_ATTR" not in uses:
                continue
            if not is_users_class(base):
                if name.startswith("_"):
                    return True
            elif uses[0] != "STORE_ATTR" and (code.co_argcount == 1 or _returns_value(steps)):
                return True
    return False


def _methods(kind: type) -> Iterator[CodeType]:
    for member in list(vars(kind).values()):
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            yield getattr(inspect.unwrap(function), "__code__", function.__code__)


def _returns_value(steps: list[dis.Instruction]) -> bool:
    return any(
        step.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, step in itertools.pairwise(steps)
    )
