"""This module is a worker's side of an executor or a pool. It unpacks and makes each call."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbpar.errors import NbparError
from nbpar.runtime.common.hooks import TaskHooks
from nbpar.runtime.common.protocol import RankInfo
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.status_page import Stage
from nbpar.runtime.common.user_frames import rebuild_error, text_of
from nbpar.transfer.receiver import Receiver
from nbpar.transfer.standalone import StandaloneMessage
from nbpar.transfer.worker_globals import WorkerGlobals
from .lost_writes import CallChecker


class PoolRank(RankInfo):
    """This is the rank of a pool's or an executor's worker, with what is particular to it."""

    #: If there is one, the worker runs the initializer and the calls in the context that it gives.
    setting: Callable[[], AbstractContextManager[None]] | None = None


class SharedFunction(NamedTuple):
    """This is a function that many calls use, as in a pool's map. Each worker unpacks it once."""

    number: int
    name: str
    message: StandaloneMessage


class CallRequest(NamedTuple):
    """This is one call. Its message holds a function, the arguments and the keywords."""

    name: str
    message: StandaloneMessage
    #: If there is one, it is passed before the other arguments.
    shared: SharedFunction | None


def call_each(function: Any, chunk: Sequence[Any], star: bool) -> list[Any]:
    return [function(*item) if star else function(item) for item in chunk]


def call_one(function: Any, item: Any) -> Any:
    return function(item)


@dataclass
class CallRunner(TaskHooks):
    """This is the task's function in a run whose items are `CallRequest`s."""

    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    #: By its number, the latest shared function and the record of what came with it.
    _shared: dict[int, tuple[Any, Receiver]] = field(default_factory=dict)

    warns_of_lost_writes = False

    def start_run(self, notebook: WorkerGlobals) -> None:
        self._notebook = notebook
        if setting := getattr(STATE.rank, "setting", None):
            STATE.run.cleanup.enter_context(setting())
        notebook.remember()
        # What the initializer uses is meant to be the worker's own.
        self._checker = CallChecker({binding.label for binding in notebook.receiver.watched})
        if self.initializer:
            try:
                self.initializer(*self.initargs)
            except BaseException as error:
                text = f"The initializer raised {type(error).__name__}: {text_of(error)}"
                raise NbparError(text) from error

    def __call__(self, request: CallRequest) -> tuple[Any]:
        """Return the call's result in a tuple, to tell it from an exception that was raised."""
        received = Receiver({}) if self._checker.is_due(request.name) else None
        self.status.stage = Stage.LOADING
        try:
            function, args, kwargs = request.message.open(self._notebook, received)
            if request.shared:
                args = self._unpack_shared(request.shared, received), *args
        except Exception as error:
            raise rebuild_error("The call could not be rebuilt in the worker", error) from error
        self.status.stage = Stage.RUNNING
        if received and received.watched:
            call, many = (lambda: function(*args, **kwargs)), function is call_each
            return (self._checker.call(request.name, received, call, many=many),)
        return (function(*args, **kwargs),)

    def _unpack_shared(self, shared: SharedFunction, received: Receiver | None) -> Any:
        if shared.number not in self._shared:
            record = Receiver({})
            self._shared = {shared.number: (shared.message.open(self._notebook, record), record)}
        function, record = self._shared[shared.number]
        if received:
            received.watched += record.watched
            received.mapped += record.mapped
        return function
