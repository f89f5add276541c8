"""A driver owns a run's life: it opens the run, moves it forward, and always ends it.

Every entry point builds a `Task` and a `Scheduler`, and gives them to a driver. It then calls one
of `execute`, `collect`, `iterate` and `WorkerDriver.start_thread`. However these are left, no
worker keeps running: `_close` ends the run in order, and `_abandon` follows in case an interrupt
cut that short.
"""

import abc
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from nbpar.transfer.sender import Sender
from . import failures
from .scheduler import Scheduler

T = TypeVar("T")


class Driver(abc.ABC):
    """This is the base of the two drivers, one for workers and one for ``workers=0``."""

    scheduler: Scheduler
    sender: Sender
    #: These are the results that `collect` has taken so far.
    _collected: Sequence[Any] = ()

    @abc.abstractmethod
    def blocks(self) -> Iterator[tuple[int, list[Any]]]:
        """Yield the results in order, as lists with the first one's index, until one fails."""

    def raise_failure(self) -> None:
        """After `blocks` has ended, raise the error that ended it, if there is one.

        This is a separate call because a generator cannot raise the user's StopIteration.
        """
        self.scheduler.raise_failure()

    @abc.abstractmethod
    def _open(self) -> None: ...

    def _close(self, error: BaseException | None) -> None:
        self._abandon()

    @abc.abstractmethod
    def _abandon(self) -> None:
        """End at once whatever is left of the run. This does nothing if it was closed."""

    def __enter__(self) -> None:
        try:
            self._open()
        except BaseException as error:
            self._close(error)
            raise

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(error)

    def execute(self, consume: Callable[[], T]) -> T:
        """Open the run, return ``consume()``, and end the run."""
        try:
            with self:
                return consume()
        finally:
            self._abandon()  # An interrupt can cut `__exit__` off before its first line.

    def collect(self, remedy: str = "", *, partial: bool = True) -> list[Any]:
        """Return all the results.

        With ``partial``, an error that ends the run carries the finished results in its `.partial`.
        If an item failed, the error's note also has the advice in ``remedy``.
        """
        results: list[Any] = []
        self._collected = results

        def consume() -> None:
            for _, block in self.blocks():
                results.extend(block)
            self.raise_failure()

        try:
            self.execute(consume)
        except BaseException as error:
            self._abandon()  # A second interrupt can cut the first try off.
            if partial:
                remedy = remedy if self.scheduler.errors else ""
                failures.attach_partial(error, self.scheduler.finished(results), remedy)
            raise
        return results

    def finished(self) -> dict[int, Any]:
        """Return by index the results that `collect` has so far. Any thread may call this."""
        done, deadline = self.scheduler.done, time.monotonic() + 1
        # For a moment, a block that is being handed over is in neither place.
        while len(found := self.scheduler.finished(list(self._collected))) < done:
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)
        return found

    def _hand_over(self, start: int, block: list[Any]) -> Iterable[Any]:
        """Return a block's results, for a reader who takes them one by one."""
        return block

    def iterate(self) -> Generator[Any, None, None]:
        """Yield the results one by one. Closing the generator ends the run."""
        try:
            with self:
                for start, block in self.blocks():
                    yield from self._hand_over(start, block)
                self.raise_failure()
        finally:
            self._abandon()
