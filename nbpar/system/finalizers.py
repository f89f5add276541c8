"""Python drops an interrupt that lands in a finalizer, and freeing a large segment takes a while."""

from __future__ import annotations

import _thread
from collections.abc import Callable


def run_finalizer(release: Callable[[], object]) -> None:
    """Call ``release``. An interrupt during it is raised again a moment later, outside it."""
    try:
        release()
    except KeyboardInterrupt:
        _thread.start_new_thread(_thread.interrupt_main, ())
