"""This module notices when `clear_output` has erased the running cell's output.

IPython has no event for that, so the messages that the kernel sends are watched. They also show
what a hook on `clear_output` could not. With ``wait=True``, nothing is erased until the next output
comes. And inside ``with ipywidgets.Output():``, only that widget's content is erased.
"""

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

_OUTPUTS = ("stream", "display_data", "execute_result", "error")
#: This is an output area, which is a cell's or an `Output` widget's, and how often it was erased.
Mark = tuple[str, int]


class ClearWatcher:
    """This counts how often each output area was erased, as the front end will have done it."""

    def __init__(self, session: Any) -> None:
        #: These are called just before ``clear_output(wait=True)``, the last time to add output.
        self.before_waiting: list[Callable[[], None]] = []
        #: The running cell's area, and then the widgets that are capturing its output.
        self._areas = ["cell"]
        self._cells = itertools.count()
        self._erased: Counter[str] = Counter()
        self._waiting: set[str] = set()
        #: This is for output that belongs to an earlier cell.
        self.send_unwatched = send = session.send

        def watched(stream: Any, msg_or_type: Any, *args: Any, **more: Any) -> Any:
            if isinstance(msg_or_type, str):
                self._note(msg_or_type, args[0] if args else more.get("content"))
            else:
                self._note(msg_or_type["header"]["msg_type"], msg_or_type["content"])
            return send(stream, msg_or_type, *args, **more)

        session.send = watched

    def mark(self) -> Mark:
        """Return the mark of an output that has just been sent."""
        return self._areas[-1], self._erased[self._areas[-1]]

    def has_erased(self, mark: Mark) -> bool:
        self._settle(mark[0])
        return self._erased[mark[0]] != mark[1]

    def can_add_to(self, mark: Mark | None) -> bool:
        """Return whether a new output would go to the mark's area, and erase nothing there."""
        self._settle(area := self._areas[-1])
        return area not in self._waiting and (mark is None or mark[0] == area)

    def _settle(self, area: str) -> None:
        if (
            area in self._waiting
        ):  # ipykernel sends prints late, and one of them may do the erasing.
            sys.stdout.flush()
            sys.stderr.flush()

    def _note(self, kind: str, content: Any) -> None:
        area = self._areas[-1]
        if kind == "clear_output" and content.get("wait"):
            for callback in list(self.before_waiting):
                callback()
            self._waiting.add(area)
        elif kind == "clear_output" or (kind in _OUTPUTS and area in self._waiting):
            self._waiting.discard(area)
            self._erased[area] += 1
        elif kind == "execute_input":
            self._areas[0] = f"cell {next(self._cells)}"
        elif kind == "comm_msg":
            match content:
                case {"comm_id": widget, "data": {"state": {"msg_id": captures}}}:
                    others = [other for other in self._areas if other != widget]
                    self._areas = [*others, widget] if captures else others


watcher_of = functools.cache(ClearWatcher)
