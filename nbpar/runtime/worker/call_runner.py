"""A worker's side of an executor or a pool: it opens each call's letter and makes the call."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbpar.errors import NbparError, warn
from nbpar.runtime.common.hooks import TaskHooks
from nbpar.runtime.common.protocol import Stage
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.status_page import STAGE
from nbpar.runtime.run import advice, failures
from nbpar.transfer.mutations import Baseline
from nbpar.transfer.receiver import Receiver
from nbpar.transfer.standalone import StandaloneMessage

#: Looking for lost writes may take this share of a worker's time, and this many seconds at once.
_SHARE = 0.02
_BURST = 0.03


class SharedFunction(NamedTuple):
    """A function that many calls use. Each worker opens it once."""

    number: int
    name: str
    letter: StandaloneMessage


class Request(NamedTuple):
    """One call. With ``shared``, that is the first argument of the function in the letter."""

    name: str
    letter: StandaloneMessage
    shared: SharedFunction | None


def call_each(function: Any, chunk: Sequence[Any], star: bool) -> list[Any]:
    return [function(*item) if star else function(item) for item in chunk]


def call_one(function: Any, item: Any) -> Any:
    return function(item)


class _Lookout:
    """Warns of writes that stay in the worker: on each function's first call, then as time allows."""

    def __init__(self) -> None:
        #: What the initializer uses is meant to be the worker's own.
        self._told = {binding.label for binding in STATE.run.globals.receiver.watched}
        self._seen: set[str] = set()
        self._due = 0.0

    def is_due(self, name: str) -> bool:
        return name not in self._seen or time.monotonic() >= self._due

    def call(self, name: str, brought: Receiver, function: Any, args: Any, kwargs: Any) -> Any:
        self._seen.add(name)
        began = time.monotonic()
        baseline = Baseline(brought, _BURST)
        called = time.monotonic()
        result = function(*args, **kwargs)
        returned = time.monotonic()
        mutated, rebound = baseline.changed()
        spent = called - began + time.monotonic() - returned
        self._due = max(self._due, began - _BURST / _SHARE) + spent / _SHARE
        lost = mutated | rebound
        arguments = {binding.label for binding in brought.watched if binding.home is None}
        # A function that returns something is free to use up its arguments.
        if any(value is not None for value in (result if function is call_each else [result])):
            lost -= arguments
        if lost := lost - self._told:
            self._told |= lost
            # Several calls' arguments would each have a warning otherwise.
            named = {label for label in lost if not label.startswith("args[")}
            warn(advice.lost_writes(named) if named else advice.LOST_ITEMS)
        return result


@dataclass
class CallRunner(TaskHooks):
    """The task's function."""

    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    _opened: dict[int, tuple[Any, Receiver]] = field(default_factory=dict)

    loses_writes = False

    def arrive(self, *_: object) -> None:
        STATE.run.globals.remember()
        self._lookout = _Lookout()
        if self.initializer:
            try:
                self.initializer(*self.initargs)
            except BaseException as error:
                raise NbparError(
                    f"The initializer raised {type(error).__name__}: {error}"
                ) from error

    def __call__(self, request: Request) -> tuple[Any]:
        """The result is wrapped, to tell it from an exception that was raised."""
        brought = Receiver({}) if self._lookout.is_due(request.name) else None
        self.fields[STAGE] = Stage.LOADING
        try:
            function, args, kwargs = request.letter.open(STATE.run.globals, brought)
            if request.shared:
                args = self._open(request.shared, brought), *args
        except Exception as error:
            raise failures.undeliverable(
                "The call could not be rebuilt in the worker", error
            ) from error
        self.fields[STAGE] = Stage.RUNNING
        if brought and brought.watched:
            return (self._lookout.call(request.name, brought, function, args, kwargs),)
        return (function(*args, **kwargs),)

    def _open(self, shared: SharedFunction, brought: Receiver | None) -> Any:
        if shared.number not in self._opened:
            record = Receiver({})
            self._opened = {shared.number: (shared.letter.open(STATE.run.globals, record), record)}
        function, record = self._opened[shared.number]
        if brought:
            brought.watched += record.watched
            brought.mapped += record.mapped
        return function
