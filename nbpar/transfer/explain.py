"""This module turns a pickling failure into the route to the object at fault, and a remedy.

The object that pickle refuses is often a lock deep inside a library's object. The user can do
nothing about that lock, so the error names the nearest object that their own code makes.
"""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from nbpar.errors import TransferError, add_note
from .code import routes
from .code.routes import Step
from .objects.type_checks import is_instance
from .reducers.base import Unsendable

#: These labels stand for a value that was passed with no name of its own.
_UNNAMED = re.compile(r"(item|function|initializer|initargs|target|process|args\[\d+\])(\.args.*)?")
_UNNAMED_TITLES = {"initargs": "An argument of the initializer"}
_LOCKS = {"_thread.lock": "Lock", "_thread.RLock": "RLock"}


class _Fault(NamedTuple):
    """This says where the object that could not be pickled is, in the user's terms."""

    culprit: Any
    #: This is the object that the user should replace, and what to assign to in order to do so.
    replaced: Any
    target: str
    #: Whether something else already holds that object, so that assigning now would be too late.
    is_held: bool
    #: If the object is the user's, and keeps what is at fault in a private attribute, this is that.
    private_part: Any


def _type_name(kind: type) -> str:
    """Return a class's name, with the shortest module path under which it is public."""
    parts = str(kind.__module__).split(".")
    homes = (".".join(parts[:count]) for count in range(1, len(parts)))
    exported = (
        home for home in homes if vars(sys.modules.get(home, sys)).get(kind.__name__) is kind
    )
    module = next(exported, ".".join(parts)).lstrip("_")
    prefix = "" if module in ("builtins", "main__") else f"{module}."
    return prefix + kind.__qualname__


def _nature(error: Exception, culprit: Any) -> str:
    """Say what an object is, and why that cannot be pickled."""
    kind = type(culprit)
    if kind.__name__ == "coroutine":
        return "a coroutine, which has not run"
    if kind.__name__ in ("generator", "async_generator"):
        return f"a {kind.__name__}, which cannot be copied"
    if issubclass(kind, io.IOBase):
        return "an open file, which belongs to one process"
    if isinstance(error, TypeError) and "pickl" in str(error):
        return f"a {_type_name(kind)}, which belongs to one process"
    return f"a {_type_name(kind)}, and pickling it raised {type(error).__name__}: {error}"


def _special_case(error: Exception, culprit: Any, route: str) -> tuple[str, str] | None:
    """Return the reason and the remedy, if they do not depend on what holds the object."""
    if isinstance(error, Unsendable):
        return error.args[0], error.args[1]
    if isinstance(error, RecursionError):
        # From Python 3.12, the limit no longer applies to pickle's compiled code.
        limit = ", or raise the limit with sys.setrecursionlimit" * (sys.version_info < (3, 12))
        return "is nested too deeply", f"Flatten it{limit}."
    if route.startswith(("exit._ip", "quit._ip")):
        return "is part of the notebook itself", "Use return or raise in place of exit()."
    in_notebook = str(type(culprit).__module__).startswith(("IPython", "ipykernel"))
    if in_notebook or route.startswith("get_ipython"):
        return "is part of the notebook itself", "Magics and `!` commands cannot run in workers."
    if "fork context" in str(error):
        remedy = "Make it with nbpar.get_context(), or after nbpar.install()."
        return "was made for forked processes", remedy
    return None


def _returning_remedy(culprit: Any) -> str:
    return {
        "coroutine": "Call it as asyncio.run(function(item)).",
        "generator": "Make it a list first: list(...)",
    }.get(type(culprit).__name__, "Return plain data in its place.")


def _opening_code(value: Any) -> str:
    """Return the code that makes an object like this one, or "..." if that is not known."""
    kind = type(value)
    if lock := _LOCKS.get(f"{kind.__module__}.{kind.__name__}"):
        return f"threading.{lock}()"
    with contextlib.suppress(Exception):  # The object may be closed.
        if kind in (io.TextIOWrapper, io.BufferedReader) and value.mode in ("r", "rb"):
            encoding = f", encoding={value.encoding!r}" if value.mode == "r" else ', "rb"'
            if isinstance(value.name, str):
                return f"open({value.name!r}{encoding})"
        if is_instance(value, "sqlite3", "Connection") and value.row_factory is None:
            [(_, _, path)] = value.execute("PRAGMA database_list")
            return f"sqlite3.connect({path!r})" if path else "..."
    return "..."


def _is_written_file(value: Any) -> bool:
    return isinstance(value, io.IOBase) and not value.closed and value.writable()


def _remedy(fault: _Fault, global_name: str) -> str:
    replaced, target, kind = fault.replaced, fault.target, type(fault.culprit).__name__
    when = ", before anything else takes it" if fault.is_held else ""

    def use(code: str) -> str:
        return f"{target} = {code}" if target else f"use {code} in its place"

    source = target or "..."
    if kind == "coroutine" and replaced is fault.culprit:
        return f"Await it first{when}: {use(f'await {source}')}"
    if kind == "async_generator" and replaced is fault.culprit:
        return f"Make it a list first{when}: {use(f'[x async for x in {source}]')}"
    if kind == "generator" and isinstance(replaced, Iterator):
        return f"Make it a list first{when}: {use(f'list({source})')}"
    if _is_written_file(replaced):
        suffix, mode = ("txt", "a") if isinstance(replaced, io.TextIOBase) else ("bin", "ab")
        own = f'nbpar.per_worker(lambda: open(f"part-{{os.getpid()}}.{suffix}", "{mode}"))'
        return (
            "Return the data and write it in the notebook, or give each worker a file of its "
            f"own{when}: {use(own)}"
        )
    code = _opening_code(replaced)
    what = _type_name(type(replaced))
    lines = [f"Make it in each worker{when}: {use(f'nbpar.per_worker(lambda: {code})')}"]
    if code == "...":
        lines.append(f"The dots stand for the code that makes the {what} and sets it up.")
        if target and target == global_name:  # Only then would a worker use its set-up's own.
            lines.append("Or move that code to a cell that starts with %%nbpar --setup.")
    if method := routes.method_in_use(replaced):
        call = f"lambda *args: {target or 'it'}.{method}(*args)"
        lines.append(f"Then look its method up in the worker, by passing: {call}")
    if code.startswith("threading."):
        shared = code.replace("threading", "nbpar.get_context()")
        lines.append(f"Or, for one lock that all the workers share: {use(shared)}")
    if fault.private_part is not None:
        part = _type_name(type(fault.private_part))
        lines.append(f"Or have {what} itself make its {part} with nbpar.per_worker.")
    return "\n  ".join(lines)


def _fault_on(route: list[Step], culprit: Any, name: str, names: dict[int, list[str]]) -> _Fault:
    last, route = route[-1].value, routes.public_part(route)
    target = routes.assignment_target(route, name, names)
    is_direct = name and all(step.assignable or isinstance(step.value, type) for step in route)
    private_part = None if last is route[-1].value else last
    return _Fault(culprit, route[-1].value, target, bool(target and not is_direct), private_part)


def _name_of(label: str, root: object, names: dict[int, list[str]]) -> str:
    """Return the user's name for a value that is being pickled, or "" if it has none."""
    known = names.get(id(root), [])
    if label in known or not (" " in label or _UNNAMED.fullmatch(label)):
        return label
    return known[0] if known else ""


def _own_name(value: Any) -> str | None:
    is_function = isinstance(value, FunctionType) or routes.is_method(value)
    return getattr(value, "__name__", None) if is_function else None


def _title(label: str) -> str:
    if label.startswith("args["):
        return "An argument"
    text = _UNNAMED_TITLES.get(label, label if " " in label else f"the {label.partition('.')[0]}")
    return text[:1].upper() + text[1:]


def nature_of(refusal: TransferError) -> str:
    """Say what the object at fault is, without the route to it, as in "is an open file"."""
    return str(vars(refusal).get("nature", "cannot be sent"))


def explain(
    error: Exception,
    culprit: object,
    roots: list[tuple[str, Any]],
    direction: str,
    *,
    is_global: bool = False,
) -> TransferError:
    """Return the error to raise. ``roots`` are the values being pickled, innermost first.

    With ``is_global``, the innermost is a variable of the notebook that the code reads.
    """
    (label, root), returning = roots[0], direction.startswith("back")
    names = {} if returning else routes.users_names()
    name = _name_of(label, root, names)
    start = name or (label if " " not in label else "result" if "result" in label else "item")
    if routes.is_method(culprit):  # A compiled method may refuse before its object is tried.
        culprit = getattr(culprit, "__self__", culprit)
    whole = None if isinstance(error, RecursionError) else routes.route_to(culprit, root)
    # A part that only pickling makes has no route, and is somewhere inside the root.
    route = routes.outside_libraries(whole or [Step("", root, assignable=True)])
    subject, shown = start + "".join(step.text for step in route), route[-1].value

    if special := _special_case(error, culprit, start + "".join(s.text for s in whole or ())):
        reason, remedy = special
        nature = reason
        if shown is not culprit and not isinstance(error, RecursionError):
            subject = f"Something in {subject}"
    else:
        reason = nature = f"is {_nature(error, culprit)}"
        if shown is not culprit:
            reason = f"is a {_type_name(type(shown))} that holds {_nature(error, culprit)}"
        # A function's own name is not a variable that holds it.
        is_variable = name in names.get(id(root), ()) or name != _own_name(root)
        fault = _fault_on(route, culprit, name if is_variable else "", names)
        remedy = (
            _returning_remedy(culprit) if returning else _remedy(fault, label if is_global else "")
        )
    if type(root).__module__ == "distributed.client":
        remedy = "Use the client in the notebook only, and pass it as on=client or --on client."
    title = f"`{name}`" if name else _title(label)
    refusal = TransferError(
        f"{title} cannot be sent {direction}.\n  {subject} {reason}.\n  {remedy}"
    )
    vars(refusal)["nature"] = nature
    users = [_name_of(other, value, names) for other, value in roots[1:]]
    if users := [user for user in users if user != name and user.isidentifier()]:
        add_note(refusal, f"It is needed by `{users[0]}`.")
    return refusal
