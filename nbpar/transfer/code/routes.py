"""This module finds how the user's code reaches an object, and what it could replace on the way."""

import functools
import reprlib
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbpar.transfer.objects.members import attributes_of, closure_of, entries_of
from nbpar.transfer.objects.type_checks import ATOMS
from .code_names import is_users_module

_SEARCH_LIMIT = 2_000_000
#: These only hold what the user has put in them.
_HOLDERS = (dict, list, tuple, deque, set, frozenset, functools.partial)
_NAMESPACES = ("SimpleNamespace", "Namespace")


class Step(NamedTuple):
    """This is one step from an object to one of its parts."""

    #: This is how code would write the step, such as ``.reader`` or ``[0]``.
    text: str
    value: Any
    #: Whether the user can put another value there by assigning to it.
    assignable: bool = False
    #: If the value is in a closure, this is the variable's name.
    variable: str = ""

    @property
    def is_private(self) -> bool:
        return self.text.startswith("._") and not self.text.endswith("__")


def is_method(value: Any) -> bool:
    """Return whether a value is a bound method, of Python or of compiled code."""
    kind = type(value)
    return callable(value) and hasattr(kind, "__self__") and not issubclass(kind, type)


def _steps(obj: Any) -> Iterator[Step]:
    """Yield the steps to what pickling an object would reach next."""
    kind = type(obj)
    for key, value in enumerate(obj) if kind in (deque, set, frozenset) else entries_of(obj):
        if type(value) not in ATOMS:
            shown = str(key) if type(key) is int else reprlib.repr(key)
            is_literal = type(key) in ATOMS and shown == repr(key)
            yield Step(f"[{shown}]", value, is_literal and issubclass(kind, (dict, list, deque)))
        if type(key) not in ATOMS:
            yield Step(" (a key)", key)
    if is_method(obj):
        yield Step(".__self__", obj.__self__)
    elif kind is functools.partial:
        yield from (Step(f".{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif kind is FunctionType:
        yield Step(".__defaults__", obj.__defaults__)
        yield Step(".__kwdefaults__", obj.__kwdefaults__)
        own = is_users_module(obj.__globals__.get("__name__"))
        for name, value in closure_of(obj).items():
            yield Step(f".<closure {name}>", value, variable=name if own else "")
    if issubclass(kind, ModuleType) or (issubclass(kind, type) and obj.__module__ != "__main__"):
        return
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    for name, held in attributes_of(obj).items():
        if name in ("_modules", "_parameters", "_buffers") and isinstance(held, dict):
            yield from (Step(f".{k}", v) for k, v in held.items())  # It is a torch module.
        yield Step(f".{name}", held, not frozen)
    yield from (Step("", base) for base in (obj.__bases__ if issubclass(kind, type) else [kind]))


def route_to(culprit: object, root: object) -> list[Step] | None:
    """Return the shortest route to an object. Its first step is the root itself."""
    first = Step("", root, assignable=True)
    queue: deque[tuple[Step, Any]] = deque([(first, None)])
    seen = {id(root)}
    while queue and len(seen) < _SEARCH_LIMIT:
        link: Any = queue.popleft()
        if link[0].value is culprit:
            route = []
            while link:
                step, link = link
                route.append(step)
            return route[::-1]
        for step in _steps(link[0].value):
            if id(step.value) not in seen and type(step.value) not in ATOMS:
                seen.add(id(step.value))
                queue.append((step, link))
    return None


def _is_users_own(value: Any) -> bool:
    kind = type(value)
    is_definition = kind is FunctionType or issubclass(kind, type)
    return is_users_module(value.__module__ if is_definition else kind.__module__)


def _is_holder(value: Any) -> bool:
    kind = type(value)
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    is_container = issubclass(kind, _HOLDERS) or kind.__name__ in _NAMESPACES
    return (is_standard and is_container) or is_method(value)


def outside_libraries(route: list[Step]) -> list[Step]:
    """Cut a route off at the library's object inside which the rest of it lies."""
    start = 0
    for at, step in enumerate(route):
        if step.is_private and not _is_users_own(route[at - 1].value):
            break
        if _is_users_own(step.value):
            start = at  # A library's wrapper may hold an object of the user's.
    for at, step in enumerate(route[start:], start):
        if not (_is_users_own(step.value) or _is_holder(step.value)):
            return route[: at + 1]
    return route


def public_part(route: list[Step]) -> list[Step]:
    """Cut a route off before its first private attribute."""
    return route[: next((at for at, step in enumerate(route) if step.is_private), None)]


def users_names() -> dict[int, list[str]]:
    """Return by id the public names that values have in the user's running code and notebook."""
    scopes: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_users_module(frame.f_globals.get("__name__")):
            scopes += frame.f_locals, frame.f_globals
        frame = frame.f_back
    names: dict[int, list[str]] = {}
    for scope in (*scopes, vars(sys.modules["__main__"])):
        for name, value in list(scope.items()):
            if isinstance(name, str) and name.isidentifier() and not name.startswith("_"):
                names.setdefault(id(value), []).append(name)
    return names


def method_in_use(owner: object) -> str:
    """Return the name of a method of this object that the running call was given, or else ""."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users_module(frame.f_globals.get("__name__")):
        for value in list(frame.f_locals.values()):
            if is_method(value) and getattr(value, "__self__", None) is owner:
                return str(getattr(value, "__name__", ""))
        frame = frame.f_back
    return ""


def assignment_target(route: list[Step], root_name: str, names: dict[int, list[str]]) -> str:
    """Return what to assign to in order to replace a route's last value, or else "".

    ``root_name`` is the user's name for the route's first value, if it has one.
    """
    start = max(at for at, step in enumerate(route) if at == 0 or not step.assignable)
    for at in range(start, len(route)):
        step = route[at]
        name = (root_name if at == 0 else step.variable) or names.get(id(step.value), [""])[0]
        if name and not (name in ("self", "cls") and at == len(route) - 1):
            return name + "".join(later.text for later in route[at + 1 :])
    return ""
