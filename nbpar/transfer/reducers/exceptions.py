"""This reducer sends any exception with its traceback and causes, whatever its constructor.

An exception often holds something that cannot travel, such as an open connection. A note then
stands in for that part, and the exception's own code may trip over the note. So the text that the
exception showed travels too, and it shows that text if it can no longer make it.
"""

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from nbpar.transfer.objects.members import attributes_of
from .base import BasePickler
from .tracebacks import frames_of, traceback_of, variables_of

#: By built-in class, the fields that its constructor sets, and that code may set later.
_FIELDS: dict[type, tuple[str, ...]] = {
    AttributeError: ("name",),  # Its `obj` is left out, since that may be anything.
    NameError: ("name",),
    OSError: ("errno", "strerror", "filename", "filename2"),
    SyntaxError: ("msg", "filename", "lineno", "offset", "text", "end_lineno", "end_offset"),
}
#: An exception that shows its text from before the trip has that text under this name.
_SHOWN = "_nbpar_shown"
#: Containers are searched to this depth, so that only the part that cannot be sent is replaced.
_DEEPEST = 4
_Texts = tuple[str | None, str | None]


def reduce_exception(pickler: BasePickler, error: BaseException) -> Any:
    replaced = []

    def safe(value: Any, depth: int = 0) -> Any:
        if _can_send(pickler, value):
            return value
        if type(value) in (list, tuple) and depth < _DEEPEST:
            return type(value)(safe(part, depth + 1) for part in value)
        if type(value) is dict and depth < _DEEPEST and pickler.can_pickle(list(value)):
            return {key: safe(part, depth + 1) for key, part in value.items()}
        replaced.append(value)
        return f"<{type(value).__name__} that was not sent>"

    kind: Any = type(error).__base__ if issubclass(type(error), _ShowsOldText) else type(error)
    args, state = _builtin_parts(error)
    own = _own_reduction(error)
    # A compiled class keeps its data out of reach, so only its own reduction can carry that.
    is_compiled = not isinstance(kind.__reduce__, FunctionType)
    if own and all(_can_send(pickler, part) for part in (own[0], *(() if is_compiled else own[1]))):
        notes = {"__notes__": state["__notes__"]} if "__notes__" in state else {}
        call = own[0], tuple(map(safe, own[1]))
        state = own[2] if len(own) > 2 and own[2] is not None else {}
        args = tuple(arg for arg in args if type(arg) in (str, int))
    else:
        call, notes = None, {}
        args = tuple(map(safe, args))
    if isinstance(state, dict):
        state = {name: safe(value) for name, value in state.items()}
    is_whole = not replaced
    chain = safe(error.__cause__), safe(error.__context__), error.__suppress_context__
    texts = _text(str, error), _text(repr, error)
    parts: tuple[Any, ...] = state, notes, chain, frames_of(error), texts, is_whole
    if pickler.frame_variables:
        parts += (variables_of(error, pickler.frame_variables),)
    return _rebuild, (kind, call, args), parts, None, None, _fill


def _can_send(pickler: BasePickler, value: Any) -> bool:
    """Return whether a value can be pickled. An exception can be if its class can.

    Trying a whole exception would try each of its causes again, at every depth.
    """
    parts = value if type(value) is list and value else [value]
    if all(isinstance(part, BaseException) for part in parts):
        return all(map(pickler.can_pickle, {type(part) for part in parts}))
    return pickler.can_pickle(value)


def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _builtin_parts(error: Any) -> tuple[tuple[Any, ...], Any]:
    """Return the arguments and the attributes that the nearest built-in class would need."""
    _, args, *rest = _builtin_base(type(error)).__reduce__(error)
    state = {**(rest[0] or {} if rest else {}), **attributes_of(error)}
    if isinstance(error, AttributeError):
        state.pop("args", None)  # From Python 3.12, its reduction repeats them here.
    for kind, fields in _FIELDS.items():
        if isinstance(error, kind):
            values = {name: vars(kind)[name].__get__(error) for name in fields}
            state |= {name: value for name, value in values.items() if value is not None}
    if any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__):
        args = error.message, list(error.exceptions)  # A subclass's `args` may be anything.
    return args, state


def _own_reduction(error: BaseException) -> Any:
    """Return the reduction that an exception's class defines for itself, if that works."""
    for base in () if issubclass(type(error), _ShowsOldText) else type(error).__mro__:
        if base.__module__ != "builtins" and vars(base).keys() & {"__reduce__", "__reduce_ex__"}:
            with contextlib.suppress(Exception):
                reduction = error.__reduce_ex__(5)
                return reduction if isinstance(reduction, tuple) else None
            break
    return None


def _text(show: Callable[[Any], str], error: BaseException) -> str | None:
    try:
        return show(error)
    except Exception:
        return None


def _rebuild(kind: Any, call: Any, args: tuple[Any, ...]) -> BaseException:
    """Make an exception of its own class if possible, or else of a class with the same name.

    The stock way calls __init__ with `args`, which fails or garbles the message when __init__ takes
    something else.
    """
    with contextlib.suppress(Exception):
        if call and isinstance(error := call[0](*call[1]), BaseException):
            return error
    base = _builtin_base(kind)
    with contextlib.suppress(Exception):
        made: BaseException = base.__new__(kind, *args)
        base.__init__(made, *args)
        return made
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    with contextlib.suppress(Exception):
        return type(kind.__name__, (base,), names)(*args)  # type: ignore[no-any-return]
    return type(kind.__name__, (Exception,), names)(*args)  # type: ignore[no-any-return]


def _fill(error: BaseException, parts: Any) -> None:
    state, notes, (cause, context, suppress), frames, texts, is_whole, *variables = parts
    try:
        if state and isinstance(type(error).__setstate__, FunctionType):
            error.__setstate__(state)
            state = {}
    except Exception:
        is_whole = False
    for name, value in {**(state if isinstance(state, dict) else {}), **notes}.items():
        try:
            object.__setattr__(error, name, value)  # This works on a frozen dataclass too.
        except Exception:  # The class has a property of the same name.
            vars(error)[name] = value
    for name, link in (("__cause__", cause), ("__context__", context)):
        object.__setattr__(error, name, link if isinstance(link, BaseException) else None)
    object.__setattr__(error, "__suppress_context__", suppress)
    if frames:
        BaseException.with_traceback(error, traceback_of(frames, *variables))
    if not _can_be_shown(error, texts, is_whole=is_whole):
        _show_old_text(error, texts)


def _can_be_shown(error: BaseException, texts: _Texts, *, is_whole: bool) -> bool:
    """Return whether an exception that has arrived can be shown as well as it could before."""
    try:
        getattr(error, "__notes__", None)  # Showing an error asks for names that it may lack.
        getattr(error, "no_such_attribute", None)
    except Exception:
        return False
    now = _text(str, error), _text(repr, error)
    if any(new is None and old is not None for old, new in zip(texts, now, strict=True)):
        return False
    if type(error).__module__ == "builtins":
        return True
    # The text of a whole exception may differ in an address. One with no text has lost it.
    return texts[0] in (None, now[0]) or (is_whole and bool(now[0]))


class _ShowsOldText:
    """This is mixed into the class of an exception whose own code can no longer describe it."""

    __slots__ = ()


@functools.lru_cache(maxsize=256)
def _showing_class(kind: Any) -> type:
    def find(error: Any, name: str) -> Any:
        with contextlib.suppress(Exception):
            return kind.__getattr__(error, name)
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")

    def reduce(error: Any, protocol: int = 0) -> Any:
        args, state = _builtin_parts(error)
        parts: Any = state, {}, (None, None, False), [], vars(error)[_SHOWN], False
        return _rebuild, (kind, None, args), parts, None, None, _fill

    members = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda error: vars(error)[_SHOWN][0] or "",
        "__repr__": lambda error: vars(error)[_SHOWN][1] or f"{kind.__name__}()",
        "__getattr__": find,
        "__reduce_ex__": reduce,
    }
    return type(kind)(kind.__name__, (kind, _ShowsOldText), members)  # type: ignore[no-any-return]


def _show_old_text(error: Any, texts: _Texts) -> None:
    try:
        object.__setattr__(error, "__class__", _showing_class(error.__class__))
        vars(error)[_SHOWN] = texts
    except Exception:  # A built-in class cannot be exchanged, but it shows only its arguments.
        object.__setattr__(error, "args", (texts[0],))
