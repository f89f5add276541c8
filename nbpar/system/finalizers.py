"""This module keeps finalizers and interrupts from spoiling each other.

Python drops an interrupt that lands in a finalizer, along with the rest of that finalizer. Every weak
reference's callback is one, and freeing large data takes a while, so interrupts do land there.
"""

import _thread
import operator
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

#: A dropped interrupt is sent again after this many seconds, so that the finalizer is over by then.
_DELAY_SECONDS = 0.01


class Releaser:
    """This calls ``release`` when it is freed. If that is C code, no interrupt can land in it."""

    __slots__ = ("_release",)

    def __init__(self, release: Callable[[], object]) -> None:
        self._release = release

    __del__ = property(operator.attrgetter("_release"))


def repeat_dropped_interrupts() -> None:
    """From now on, interrupt the main thread again whenever a finalizer has dropped an interrupt."""
    usual = sys.unraisablehook

    def on_dropped(event: Any) -> None:
        main = threading.main_thread()
        # The main thread counts as ended while Python exits, when no thread can be started.
        is_in_main = main.ident == threading.get_ident() and main.is_alive()
        if event.exc_type is KeyboardInterrupt and is_in_main:
            _thread.start_new_thread(_interrupt_soon, (threading.get_ident(),))
        else:
            usual(event)

    sys.unraisablehook = on_dropped


def _interrupt_soon(main_thread: int) -> None:
    time.sleep(_DELAY_SECONDS)
    # A real signal is needed, because `_thread.interrupt_main` would not end a sleep.
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(main_thread, signal.SIGINT)
