"""Keeps a worker's current line in its slot, so that a kill or a time-out can name it."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn

from nbpar.runtime.common import status_page as slots
from nbpar.runtime.common.status_page import Line, StatusPage
from nbpar.transfer.code.code_names import PACKAGE_FOLDER, is_users_file

_INTERVAL = 0.1
_ALARM_WAIT = 1.5


def best_line(stack: Iterable[Line]) -> Line | None:
    """The innermost line of the user's, or failing that of a library's. Innermost first."""
    lines = [
        line for line in stack if not line[0].startswith((PACKAGE_FOLDER, "<frozen", "<string>"))
    ]
    return next((line for line in lines if is_users_file(line[0])), lines[0] if lines else None)


def stack_of(frame: FrameType | None) -> list[Line]:
    stack = []
    while frame:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


class LineTracker:
    def __init__(self, status: StatusPage) -> None:
        self._status = status
        self._pid = os.getpid()
        self._thread = threading.get_ident()
        self._exiting = False
        self.active = threading.Event()
        threading.Thread(target=self._sample, name="nbpar-whereabouts", daemon=True).start()
        # Neither leaves a traceback, and both are quicker than the sampler.
        exit_now, kill = os._exit, os.kill

        def noting_exit(status: int) -> NoReturn:
            self._exiting = True
            self.note_here()
            exit_now(status)

        def noting_kill(pid: int, signal: Any, /) -> None:
            self.note_here()
            kill(pid, signal)

        os._exit, os.kill = noting_exit, noting_kill

    def _note(self, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            return  # a forked child of the worker
        item, stack = self._status.fields[slots.ITEM], stack_of(frame)
        self._status.fields[slots.IMPORTING] = any(
            f[0].startswith("<frozen importlib") for f in stack
        )
        self._status.seen.write(item, best_line(stack))

    def note_here(self) -> None:
        self._note(sys._getframe())

    def raise_alarm(self, too_deep: bool) -> None:
        """Have the notebook stop the tree. Waiting for that keeps the tree whole for its report."""
        fields = self._status.fields
        if not fields[slots.ALARM]:
            self._status.refused.write(fields[slots.ITEM], best_line(stack_of(sys._getframe())))
            fields[slots.ALARM] = slots.TOO_DEEP if too_deep else slots.TOO_MANY
        time.sleep(_ALARM_WAIT)

    def _sample(self) -> None:
        while self.active.wait():
            time.sleep(_INTERVAL)
            if self.active.is_set() and not self._exiting:
                self._note(sys._current_frames().get(self._thread))
