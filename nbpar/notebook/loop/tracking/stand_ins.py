"""A worker gets a stand-in for each part of a figure that an item holds.

A stand-in that is only passed on comes back as the notebook's own object. Any use of one shows that
a line of the loop draws, and the loop then starts again with that line in the kernel.
"""

import sys
import types
from collections.abc import Iterator
from typing import Any

from .values import is_figure_part

#: The workers' program has a variable of this name.
_RECORDER = "__recorder"


def _note_use() -> bool:
    """Tell the recorder which line is running. Return False if the caller is nbpar itself."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame and _RECORDER not in frame.f_code.co_varnames:
        if frame.f_globals.get("__name__", "").startswith("nbpar."):
            return False
        frame = frame.f_back
    if frame:
        frame.f_locals[_RECORDER].draws(frame.f_lineno)
    return frame is not None


class StandIn(types.SimpleNamespace):
    """This allows any use, so that one iteration can show all the lines that draw."""

    def __getattr__(self, name: str) -> "StandIn":
        if not _note_use():
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> "StandIn":
        _note_use()
        return self

    __getitem__ = __setitem__ = __call__

    def __setattr__(self, name: str, value: Any) -> None:
        _note_use()

    def __iter__(self) -> Iterator["StandIn"]:
        _note_use()
        return iter([self])

    def __len__(self) -> int:
        _note_use()
        return 1

    def __repr__(self) -> str:
        _note_use()
        return "<a part of a figure>"

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __reduce__(self) -> Any:
        _note_use()
        return StandIn, ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        _note_use()  # `isinstance` asks for this.
        return StandIn


def for_figure_parts(obj: Any) -> Any:
    """Return what to send for an object inside an item."""
    return StandIn() if is_figure_part(obj) else obj
