"""This module turns a pickling failure into the route to the object at fault, and a remedy."""

import functools
import io
import reprlib
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nbpar.errors import TransferError, add_note
from .objects.members import attributes_of, closure_of, entries_of
from .objects.type_checks import ATOMS
from .reducers.remote import HostBound

_SEARCH_LIMIT = 2_000_000


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    """Yield what pickling an object would reach next, each with the step that leads to it."""
    kind = type(obj)
    for key, value in enumerate(obj) if kind in (deque, set, frozenset) else entries_of(obj):
        if type(value) not in ATOMS:
            yield f"[{key if type(key) is int else reprlib.repr(key)}]", value
        if type(key) not in ATOMS:
            yield " (a key)", key
    if kind is MethodType or kind is type(len):
        yield ".__self__", obj.__self__
    elif kind is functools.partial:
        yield from ((".func", obj.func), (".args", obj.args), (".keywords", obj.keywords))
    elif kind is FunctionType:
        yield from ((".__defaults__", obj.__defaults__), (".__kwdefaults__", obj.__kwdefaults__))
        yield from ((f".<closure {name}>", value) for name, value in closure_of(obj).items())
    if issubclass(kind, ModuleType) or (issubclass(kind, type) and obj.__module__ != "__main__"):
        return
    for name, held in attributes_of(obj).items():
        if name in ("_modules", "_parameters", "_buffers") and isinstance(held, dict):
            yield from ((f".{k}", v) for k, v in held.items())  # It is a torch module.
        yield f".{name}", held
    yield "", kind


def _route(label: str, root: object, culprit: object) -> str | None:
    queue, seen = deque([(label, root)]), {id(root)}
    while queue and len(seen) < _SEARCH_LIMIT:
        route, obj = queue.popleft()
        if obj is culprit:
            return route
        for step, part in _parts(obj):
            if id(part) not in seen and type(part) not in ATOMS:
                seen.add(id(part))
                queue.append((route + step, part))
    return None


def _type_name(kind: type) -> str:
    module = kind.__module__.lstrip("_")
    prefix = "" if module in ("builtins", "main__") else f"{module}."
    return prefix + kind.__qualname__


def _diagnosis(error: Exception, culprit: Any, route: str, returning: bool) -> tuple[str, str]:
    kind = type(culprit)
    if isinstance(error, HostBound):
        return error.args[0], error.args[1]
    if isinstance(error, RecursionError):
        return "is nested too deeply", "Flatten it, or raise the limit with sys.setrecursionlimit."
    if kind.__name__ == "coroutine":
        return "is a coroutine, which has not run", "Call it as asyncio.run(function(item))."
    if kind.__name__ in ("generator", "async_generator"):
        return f"is a {kind.__name__}, which cannot be copied", "Make it a list first: list(...)"
    if route.startswith(("exit._ip", "quit._ip")):
        return "is part of the notebook itself", "Use return or raise in place of exit()."
    if kind.__module__.startswith(("IPython", "ipykernel")) or route.startswith("get_ipython"):
        return "is part of the notebook itself", "Magics and `!` commands cannot run in workers."
    reason = f"is a {_type_name(kind)}, which belongs to one process"
    if not isinstance(error, TypeError) or "pickl" not in str(error):
        reason = f"is a {_type_name(kind)}, and pickling it raised {type(error).__name__}: {error}"
    if issubclass(kind, io.IOBase):
        reason = "is an open file, which belongs to one process"
    if "fork context" in str(error):
        remedy = "Make it with nbpar.get_context(), or after nbpar.install()."
        return "was made for forked processes", remedy
    if returning:
        return reason, "Return plain data in its place."
    if issubclass(kind, io.IOBase) and not culprit.closed and culprit.writable():
        return reason, (
            "Return the text and write it in the notebook, or give each worker a file of its own: "
            'nbpar.per_worker(lambda: open(f"part-{os.getpid()}.txt", "a"))'
        )
    name = route if all(map(str.isidentifier, route.split("."))) else "handle"
    opener = {"Connection": "sqlite3.connect(path)", "lock": "threading.Lock()"}
    opener |= {"RLock": "threading.RLock()"}
    call = "open(path)" if issubclass(kind, io.IOBase) else opener.get(kind.__name__, "...")
    return reason, f"Make it in each worker: {name} = nbpar.per_worker(lambda: {call})"


def explain(
    error: Exception, culprit: object, roots: list[tuple[str, Any]], direction: str
) -> TransferError:
    """Return the error to raise. ``roots`` are the values being pickled, innermost first."""
    label, root = roots[0]
    named = " " not in label
    start = label if named else "result" if "result" in label else "item"
    route = None if isinstance(error, RecursionError) else _route(start, root, culprit)
    reason, remedy = _diagnosis(error, culprit, route or "", direction.startswith("back"))
    if type(root).__module__ == "distributed.client":
        remedy = "Use the client in the notebook only, and pass it as on=client or --on client."
    subject = route or (start if isinstance(error, RecursionError) else f"Something in {start}")
    title = f"`{label}`" if named else label[:1].upper() + label[1:]
    message = f"{title} cannot be sent {direction}.\n  {subject} {reason}.\n  {remedy}"
    refusal = TransferError(message)
    if users := [name for name, _ in roots[1:] if name != label and name.isidentifier()]:
        add_note(refusal, f"It is needed by `{users[0]}`.")
    return refusal
