"""This module interrupts a worker. Windows cannot send SIGINT to a process with no console.

Each worker has an event and a thread that waits for it, and raises the signal from inside.
"""

import _winapi
import signal
import sys
import threading
import weakref

from nbpar.system.handle import Handle
from . import api

assert sys.platform == "win32"

#: This maps the pid of each worker that this process started to its event.
events: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


def new_event() -> Handle:
    return Handle(api.CreateEvent(None, False, False, None))


def interrupt(pid: int) -> None:
    if event := events.get(pid):
        api.SetEvent(event.value)


def listen(event: int) -> None:
    """In a worker, raise SIGINT whenever the event is set."""

    def relay() -> None:
        while True:
            _winapi.WaitForSingleObject(event, _winapi.INFINITE)
            signal.raise_signal(signal.SIGINT)

    threading.Thread(target=relay, name="nbpar-interrupt", daemon=True).start()
