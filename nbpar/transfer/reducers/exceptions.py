"""This reducer sends any exception with its traceback and causes, whatever its constructor."""

from types import FunctionType
from typing import Any

from .base import BasePickler
from .tracebacks import frames_of, traceback_of


def reduce_exception(pickler: BasePickler, error: BaseException) -> Any:
    def safe(value: Any) -> Any:
        return value if pickler.can_pickle(value) else f"<{type(value).__name__} that was not sent>"

    kind = type(error)
    reduction: Any = error.__reduce_ex__(5)
    make, args, *rest = reduction
    state = rest[0] if rest else None
    if not any(isinstance(m, FunctionType) for m in (kind.__reduce__, kind.__reduce_ex__)):
        # The stock way calls __init__ with `args`, which fails or garbles the message
        # when __init__ takes something else.
        make, args = _make, (kind, tuple(map(safe, args)))
        if isinstance(error, (AttributeError, NameError)):
            state = {**vars(error), "name": error.name}  # Leave out `obj`, which may be anything.
    if isinstance(state, dict):
        state = {name: safe(value) for name, value in state.items()}
    chain = safe(error.__cause__), safe(error.__context__), error.__suppress_context__
    return make, args, (state, chain, frames_of(error)), None, None, _fill


def _make(kind: Any, args: tuple[Any, ...]) -> Any:
    base: Any = next(k for k in kind.__mro__ if k.__module__ == "builtins")
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def _fill(error: BaseException, parts: Any) -> None:
    state, (cause, context, suppress), frames = parts
    if state and isinstance(type(error).__setstate__, FunctionType):
        error.__setstate__(state)
    elif state:
        for name, value in state.items():
            object.__setattr__(error, name, value)  # This works on a frozen dataclass too.
    for name, link in (("__cause__", cause), ("__context__", context)):
        object.__setattr__(error, name, link if isinstance(link, BaseException) else None)
    object.__setattr__(error, "__suppress_context__", suppress)
    if frames:
        error.with_traceback(traceback_of(frames))
