"""This module offers the `concurrent.futures` interface on the warm workers."""

import concurrent.futures
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .runtime.common.options import DEFAULTS, whole_number
from .runtime.common.user_frames import hidden_frames
from .runtime.futures.calls import Future
from .runtime.futures.dispatcher import Dispatcher
from .runtime.worker.call_runner import call_each

T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """This is a notebook-safe `ProcessPoolExecutor`. A crash or time-out fails only one future.

    ``initializer(*initargs)`` runs once in each worker. The other keywords are those of
    `nbpar.map`, with ``timeout`` for each call.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        timeout: float | None = None,
        seed: int | None = None,
        threads: int | None = None,
        max_memory: int | str | None = None,
        max_procs: int | None = None,
        quiet: bool | None = None,
    ) -> None:
        with hidden_frames():
            if None not in (max_workers, workers):
                raise TypeError("Give max_workers or workers, which mean the same, but not both.")
            count = max_workers if workers is None else workers
            if count in (None, -1):
                count = DEFAULTS.options.with_(workers=count).worker_count or 1
            count = whole_number("max_workers", count, 1, "4")
            options = DEFAULTS.options.with_(workers=count, timeout=timeout)
            options = options.with_(seed=seed, threads=threads, max_memory=max_memory)
            options = options.with_(max_procs=max_procs, quiet=quiet)
            self._dispatcher = Dispatcher(self, options, initializer, tuple(initargs))
        self._max_workers = count  # Other libraries read this from the standard executors.

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        """Schedule a call. The function, its arguments and its globals are sent as they are now."""
        with hidden_frames():
            return self._dispatcher.submit(fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        with hidden_frames():
            size = whole_number("chunksize", chunksize, 1, "100")
            deadline = None if timeout is None else time.monotonic() + timeout
            rows, shared = zip(*iterables, strict=False), self._dispatcher.share(fn)
            chunks = iter(lambda: list(itertools.islice(rows, size)), [])
            futures: deque[Future] = deque()
            try:
                for chunk in chunks:
                    futures.append(self._dispatcher.submit(call_each, (chunk, True), {}, shared))
            except BaseException:
                _cancel(futures)  # Nobody can ask for their results.
                raise
            return _in_order(futures, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with hidden_frames():
            self._dispatcher.close(cancel=cancel_futures)
            if wait:
                self._dispatcher.join()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._dispatcher.close(abort=isinstance(error, KeyboardInterrupt))
        self.shutdown()


def _in_order(futures: deque[Future], deadline: float | None) -> Iterator[Any]:
    with hidden_frames():
        try:
            while futures:
                left = None if deadline is None else deadline - time.monotonic()
                results = futures[0].result(left)
                futures.popleft()
                results.reverse()
                while results:
                    yield results.pop()
        finally:
            _cancel(futures)


def _cancel(futures: Iterable[Future]) -> None:
    for future in futures:
        future.cancel()
