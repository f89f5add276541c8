"""This module times the user's own functions in a worker.

cProfile does not serve here. From Python 3.12 it mixes in the calls of other threads, such as the
line tracker's. It also cannot tell which of the user's functions a library's time belongs to.
"""

import sys
import time
from collections import Counter
from types import CodeType, FrameType
from typing import Any

from nbpar.runtime.common.protocol import Profile
from nbpar.transfer.code.code_names import is_users_file

#: The time of these counts for the function that they are written in.
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


def _is_users_function(code: CodeType) -> bool:
    return is_users_file(code.co_filename) and code.co_name not in _COMPREHENSIONS


class Profiler:
    """This adds up the calls that the current thread makes inside a `with` block."""

    def __init__(self) -> None:
        self.profile: Profile = {}
        #: For each open call, this has when it began, and the seconds of the calls that it has made.
        self._stack: list[list[float]] = []
        #: This counts a function's open calls, since only the outermost adds to its total.
        self._open: Counter[int] = Counter()

    def __enter__(self) -> None:
        self._previous = sys.gettrace()
        sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._previous)

    def _on_call(self, frame: FrameType, _event: str, _arg: Any) -> Any:
        if not _is_users_function(frame.f_code):
            return None
        frame.f_trace_lines = False
        self._open[id(frame.f_code)] += 1
        self._stack.append([time.perf_counter(), 0.0])
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _arg: Any) -> Any:
        if event == "return" and self._stack:
            (began, in_calls), code = self._stack.pop(), frame.f_code
            seconds = time.perf_counter() - began
            if self._stack:
                self._stack[-1][1] += seconds
            self._open[id(code)] -= 1
            key = code.co_filename, code.co_firstlineno, getattr(code, "co_qualname", code.co_name)
            calls, total, own = self.profile.get(key, (0, 0.0, 0.0))
            total += 0.0 if self._open[id(code)] else seconds
            self.profile[key] = calls + 1, total, own + seconds - in_calls
        return self._on_event
