"""This module remembers a value by its name, so that its latest version can be found later."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from nbpar.errors import NbparError
from nbpar.runtime.common.tasks import FunctionWrapper
from nbpar.transfer.code.code_names import name_in, users_file
from nbpar.transfer.objects.type_checks import ATOMS

Latest = Callable[[], Any]


def as_it_is(value: Any) -> Latest:
    return lambda: value


def _look_up(namespace: dict[str, Any], name: str) -> Any:
    if name not in namespace:
        raise NbparError(f"The failed item needs `{name}`, which has been deleted since.")
    return namespace[name]


def remember(value: Any, namespace: dict[str, Any]) -> Latest:
    """Return a function that gives the value as it is when that is called.

    A value with no name stays as it is, except that a wrapper is made anew from its parts.
    """
    kind = type(value)
    if kind in ATOMS:
        return as_it_is(value)
    if isinstance(value, FunctionType):
        module: Any = sys.modules.get(value.__module__)
        home = vars(module) if users_file(module) else namespace
        if home.get(own_name := value.__name__) is value:
            return functools.partial(_look_up, home, own_name)
    is_wrapper = kind in (functools.partial, MethodType) or issubclass(kind, FunctionWrapper)
    if not is_wrapper and (name := name_in(namespace, value)):
        return functools.partial(_look_up, namespace, name)
    if kind is MethodType:
        owner, method = remember(value.__self__, namespace), value.__name__
        is_found = getattr(value.__self__, method, None) == value
        return (lambda: getattr(owner(), method)) if is_found else as_it_is(value)
    if kind is functools.partial:
        return _call(kind, [value.func, *value.args], value.keywords, namespace)
    if kind is tuple and len(value) < 20:
        return _call(lambda *parts: parts, value, {}, namespace)
    if is_wrapper:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _call(kind, (), fields, namespace)
    return as_it_is(value)


def _call(make: Any, args: Any, keywords: dict[str, Any], namespace: dict[str, Any]) -> Latest:
    parts = [remember(arg, namespace) for arg in args]
    named = {name: remember(part, namespace) for name, part in keywords.items()}
    return lambda: make(*[part() for part in parts], **{n: part() for n, part in named.items()})
