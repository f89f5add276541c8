"""This module reads the frames of a thread that goes on running."""

import sys
from types import FrameType

from nbpar.transfer import gc_pause


@gc_pause.paused
def frames_of(thread: int) -> list[FrameType]:
    """Return the frames of the thread with this `threading.get_ident`, from the innermost out.

    Python 3.11 makes a frame's object when it is asked for, which can start a collection. If the
    thread leaves that frame during the collection, Python writes over the thread's stack.
    """
    frames, frame = [], sys._current_frames().get(thread)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames
