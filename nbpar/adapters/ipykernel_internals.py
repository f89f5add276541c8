"""This adapter lets nbpar act when a Jupyter kernel is asked to shut down or restart."""

from collections.abc import Callable
from typing import Any


def before_shutdown(kernel: Any, action: Callable[[], object]) -> None:
    """Have the kernel call ``action`` first, from the thread that takes the request."""
    shut_down = kernel.do_shutdown

    def act_and_shut_down(restart: bool) -> Any:
        action()
        return shut_down(restart)

    kernel.do_shutdown = act_and_shut_down
