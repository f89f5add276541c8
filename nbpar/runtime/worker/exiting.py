"""This module lets a healthy worker exit as any Python program does.

Python itself waits for threads, runs the exit handlers and closes files. A worker differs from a
script in three ways that would defeat that: nobody reads its output any more, the notebook's
variables left with the last run, and it is killed if it takes long (`nbpar.system.ending`).
"""

import atexit
import contextlib
import functools
import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from nbpar.adapters.stdlib_internals import run_exit_handlers
from nbpar.runtime.common.state import STATE
from nbpar.system.ending import GRACE_SECONDS

#: Threads that are not daemons get this long. The rest of the time is for the exit handlers.
_THREAD_SECONDS = 0.4 * GRACE_SECONDS
_BUFFERED = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom


def _flush_files() -> None:
    """Flush every open file. Python may close one that is in a cycle without doing so."""
    for file in [obj for obj in gc.get_objects() if issubclass(type(obj), _BUFFERED)]:
        with contextlib.suppress(Exception):  # It is closed, or what it writes to is gone.
            if file.writable():
                file.flush()


def _exit_despite_threads(threads_ended: threading.Event) -> None:
    if not threads_ended.wait(_THREAD_SECONDS):
        run_exit_handlers()
        os._exit(0)


class ExitHandlers:
    """This keeps what the exit handlers of a worker will need, and ends the worker."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._variables: dict[str, Any] = {}
        atexit.register(_flush_files)  # Handlers run in reverse, so this follows the user's.
        register: Any = atexit.register

        @functools.wraps(register)
        def noting_register(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # The notebook's handlers would pile up in a warm worker, each with a run's data.
            is_from_cell = sys._getframe(1).f_globals is namespace
            if is_from_cell or getattr(function, "__module__", None) == "__main__":
                STATE.run.has_changed_worker = True
            return register(function, *args, **kwargs)

        atexit.register = noting_register

    def end_run(self) -> None:
        """If this run is the worker's last, keep its variables for the exit handlers."""
        if STATE.run.has_changed_worker:
            self._variables |= self._namespace

    def exit(self, set_up_variables: dict[str, Any]) -> NoReturn:
        with contextlib.suppress(OSError):  # No descriptor may be left.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            for stream in (1, 2):  # A print to a closed pipe would cut its handler short.
                os.dup2(nowhere, stream)
        self._namespace |= set_up_variables | STATE.kept.globals | self._variables | self._namespace
        _flush_files()  # A thread or a handler may never finish.
        if sum(not thread.daemon for thread in threading.enumerate()) > 1:
            atexit.register((threads_ended := threading.Event()).set)
            threading.Thread(
                target=_exit_despite_threads, args=[threads_ended], daemon=True
            ).start()
        sys.exit(0)
