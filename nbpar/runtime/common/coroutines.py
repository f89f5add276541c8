"""This module runs the coroutine that a call of an ``async def`` function returns.

Each thread keeps one event loop, so a client that one item has opened works for the next. A thread
can run only one loop at a time, and a notebook's is already running. So there, the kept loop runs
in a second thread while the caller waits.
"""

import threading
import weakref
from types import CoroutineType
from typing import Any

_thread = threading.local()


def completed(result: Any) -> Any:
    """Return a call's result. If that is a coroutine, run it, and return what it returns."""
    if type(result) is not CoroutineType:
        return result
    # The runner is taken out while it works, so a run inside the coroutine gets another one.
    runner = vars(_thread).pop("runner", None) or _Runner()
    errors: list[Exception] = []
    try:
        value = runner.run(_catching(result, errors))
    finally:
        _thread.runner = runner
    if errors:
        raise errors.pop()
    return value


async def _catching(coroutine: Any, errors: list[Exception]) -> Any:
    """Keep an error from passing through the loop, whose frames would fill its traceback."""
    try:
        return await coroutine
    except Exception as error:
        errors.append(error)


class _Runner:
    """This is an event loop. asyncio is imported late, since it is slow and seldom needed."""

    def __init__(self) -> None:
        import asyncio

        self._loop = asyncio.new_event_loop()
        weakref.finalize(self, self._loop.close)

    def run(self, coroutine: Any) -> Any:
        task = self._loop.create_task(coroutine)
        try:
            if not _is_loop_running():
                return self._loop.run_until_complete(task)
            return self._run_in_thread(task)
        finally:
            task.cancel()  # After an interrupt, it must not go on beside the next coroutine.

    def _run_in_thread(self, task: Any) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1, "nbpar-async") as thread:
            try:
                return thread.submit(self._loop.run_until_complete, task).result()
            finally:
                self._loop.call_soon_threadsafe(task.cancel)  # This lets the thread end.


def _is_loop_running() -> bool:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
