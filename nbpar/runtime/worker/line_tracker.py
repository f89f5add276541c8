"""This module keeps a worker's current line in its status page, for errors to name."""

import os
import threading
import time
from collections.abc import Iterable
from typing import Any, NoReturn

from nbpar.runtime.common.status_page import Alarm, Line, StatusPage
from nbpar.runtime.common.thread_frames import describe_frames
from nbpar.runtime.gpus.context import GpuMemory
from nbpar.transfer.code.code_names import PACKAGE_FOLDER, is_users_file

_SAMPLE_SECONDS = 0.1
_ALARM_WAIT = 1.5


def best_line(stack: Iterable[Line]) -> Line | None:
    """Return the user's innermost line, or else a library's. The stack starts at the innermost."""
    hidden = PACKAGE_FOLDER, "<frozen", "<string>"
    lines = [line for line in stack if not line[0].startswith(hidden)]
    return next((line for line in lines if is_users_file(line[0])), lines[0] if lines else None)


def _stack_of(thread: int) -> list[Line]:
    return describe_frames(
        thread, lambda f: (f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name)
    )


class LineTracker:
    """This is a thread that samples the main thread's stack while `active` is set."""

    def __init__(self, status: StatusPage) -> None:
        self._status = status
        self._pid = os.getpid()
        self._thread = threading.get_ident()
        self._exiting = False
        self.active = threading.Event()
        self.gpu_memory = GpuMemory(status)
        threading.Thread(target=self._sample, name="nbpar-line-tracker", daemon=True).start()

        # These two can end the process with no traceback before the next sample is taken.
        exit_now, kill = os._exit, os.kill

        def noting_exit(status: int) -> NoReturn:
            self._exiting = True
            self._note(threading.get_ident())
            exit_now(status)

        def noting_kill(pid: int, signal: Any, /) -> None:
            self._note(threading.get_ident())
            kill(pid, signal)

        os._exit, os.kill = noting_exit, noting_kill

    def _note(self, thread: int) -> None:
        if os.getpid() != self._pid:
            return  # This is a forked child of the worker.
        item, stack = self._status.item, _stack_of(thread)
        self._status.importing = any(line[0].startswith("<frozen importlib") for line in stack)
        self._status.seen.write(item, best_line(stack))
        self._status.samples += 1

    def note_start_line(self) -> None:
        if os.getpid() == self._pid:
            self._note(threading.get_ident())
            self._write_start_line()

    def _write_start_line(self) -> None:
        status = self._status
        if not status.alarm:  # The line of the first refusal stays.
            status.started.write(status.item, best_line(_stack_of(threading.get_ident())))

    def report_refusal(self, too_deep: bool) -> None:
        """Have the kernel stop the run. Wait for that, so that its report shows the whole tree."""
        self._write_start_line()
        if not self._status.alarm:
            self._status.alarm = Alarm.TOO_DEEP if too_deep else Alarm.TOO_MANY
        time.sleep(_ALARM_WAIT)

    def _sample(self) -> None:
        while self.active.wait():
            time.sleep(_SAMPLE_SECONDS)
            if self.active.is_set() and not self._exiting:
                self._note(self._thread)
                self.gpu_memory.sample()
