"""This module reads the frames of a thread that goes on running."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from nbpar.transfer import gc_pause

T = TypeVar("T")


@gc_pause.paused
def describe_frames(thread: int, describe: Callable[[FrameType], T]) -> list[T]:
    """Describe each frame of the thread with this `threading.get_ident`, from the innermost out.

    The frames themselves are not returned, since holding one keeps its variables in memory.

    Python 3.11 makes a frame's object when it is asked for, which can start a collection. If the
    thread leaves that frame during the collection, Python writes over the thread's stack.
    """
    descriptions, frame = [], sys._current_frames().get(thread)
    while frame:
        descriptions.append(describe(frame))
        frame = frame.f_back
    return descriptions
