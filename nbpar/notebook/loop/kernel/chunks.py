"""This module lets a loop's chunks take effect in order, each once it has been checked.

They come from the workers, and with `--resume` also from the run that had stopped.
"""

import re
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from nbpar.errors import TransferError
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit, describe_failure
from nbpar.notebook.loop.iteration_log import ChunkResult, LogEvent
from nbpar.notebook.loop.tracking.files import FileRegister
from nbpar.runtime.debugging.failed_items import FATAL_ERRORS
from nbpar.runtime.run.worker_driver import WorkerDriver
from .items import LoopItems
from .loop_record import LoopRecord
from .replay import Replay
from .seeding import SeedingCheck

#: Nothing takes effect before this many seconds of work, so that most refusals leave no trace.
_HOLD = 1.0
#: The kernel's own checks may take this share of the time.
_CHECK_SHARE = 0.05
#: This stands for a worker's key in a chunk that no worker of this run has.
_NO_WORKER = -2


class Arrival(NamedTuple):
    """This is a chunk's result, with the index of its first iteration."""

    start: int
    result: ChunkResult
    is_reused: bool = False


def _cannot_travel(error: TransferError) -> CannotSplit:
    what = str(error).partition("\n")[0].rstrip(".")
    detail = "".join(str(error).splitlines()[1:2]).strip()
    detail = re.sub(r"^result\S* is", "It holds", detail)  # It is a path into the log.
    return CannotSplit(f"{what[0].lower()}{what[1:]}", detail)


def _as_result(first: Any) -> ChunkResult:
    """Read the first of a block's results. With `--errors collect`, it may be a crash's error."""
    if isinstance(first, TransferError):
        return ChunkResult(_NO_WORKER, set(), _cannot_travel(first))
    if isinstance(first, BaseException):
        log = [LogEvent("failed", (describe_failure(first, 0), isinstance(first, FATAL_ERRORS)))]
        return ChunkResult(_NO_WORKER, set(), None, 1, logs=[log], has_events=True)
    return ChunkResult(*first)


class ChunkQueue:
    """This holds the chunks that have arrived, until they are due."""

    def __init__(
        self,
        driver: WorkerDriver,
        items: LoopItems,
        replay: Replay,
        files: FileRegister,
        record: LoopRecord | None,
        plan: Plan,
    ) -> None:
        self.seeding = SeedingCheck(plan)
        #: If both sides run lines of a module's function, the workers must leave modules unchanged.
        self._shares_modules = bool(plan.observed.from_modules)
        self._driver, self._items, self._replay = driver, items, replay
        self._files, self._record, self._own = files, record, replay.own
        self._pending: deque[Arrival] = deque()
        self._check_due = 0.0
        #: These workers have sent results, and these caches have been filled in them.
        self.workers, self.caches = set[int](), set[str]()

    def due(self) -> Generator[Arrival, None, None]:
        """Yield each chunk when it is to take effect."""
        program, cannot_split = self._items.program, None
        hold = 0 if program.break_lines else _HOLD
        for arrival in self._in_order():
            if (cannot_split := self._accept(arrival)) or arrival.result.ends:
                break
            # Only from the third iteration on does a wrong prediction of the copies always show.
            is_unproven = program.copied and arrival.start < 2
            is_held = is_unproven or self._driver.run.workers.busy_seconds < hold
            if not is_held and time.monotonic() >= self._check_due:
                yield from self._release()
        may_try_again = cannot_split and (cannot_split.teaches or program.copies)
        if cannot_split and not self._replay.begun and (cannot_split.refuse or may_try_again):
            raise cannot_split
        yield from self._release()
        if cannot_split:
            raise cannot_split
        try:
            self._driver.raise_failure()
        except TransferError as error:
            raise _cannot_travel(error) from None

    def _in_order(self) -> Iterator[Arrival]:
        record = self._record
        reused, position = (record.chunks.ranges(), record.continues_at) if record else ({}, 0)

        def from_record() -> Iterator[Arrival]:
            nonlocal position
            while record and position in reused:
                start, position = position, reused[position]
                yield Arrival(start, record.chunks.load(start, self._own.find), is_reused=True)

        yield from from_record()
        for start, block in self._driver.blocks():
            yield from from_record()
            position = start + len(block)
            yield Arrival(start, _as_result(block[0]))
        yield from from_record()

    def _accept(self, arrival: Arrival) -> CannotSplit | None:
        """Queue a chunk, or return why the loop cannot be split from there on."""
        _, result, is_reused = arrival
        if not is_reused and result.worker != _NO_WORKER:
            self.workers.add(result.worker)
        self.caches |= result.caches
        if result.caches and self._shares_modules:
            return CannotSplit(f"a function changes `{min(result.caches)}`, and then draws")
        if not (cannot_split := result.cannot_split or self._own.copies.confirm(result)):
            for opening in () if is_reused else result.opened:
                self._files.note(*opening, result.worker)
            self._pending.append(arrival)
        return cannot_split

    def _release(self) -> Iterator[Arrival]:
        """Run the kernel's checks, and yield the pending chunks."""
        began = time.monotonic()
        self._items.lookahead.check_side_effects()
        self._own.check_shared()
        now = time.monotonic()
        self._check_due = now + (now - began) / _CHECK_SHARE if now - began > 1e-3 else 0
        while self._pending:
            if self._record:
                self._record.chunks.keep(*self._pending[0][:2], self._own.found)
            self.seeding.begin()
            yield self._pending.popleft()
            self.seeding.check()
            self._own.forget_items_before(self._replay.begun)

    def keep_the_rest(self) -> None:
        """Keep for `--resume` the chunks that have finished, but have not taken effect."""
        ahead = self._driver.scheduler.finished().items()  # Only a chunk's first item has a result.
        waiting = [(start, _as_result(first)) for start, first in ahead if first is not None]
        for start, result in [each[:2] for each in self._pending] + waiting:
            if self._record and not result.cannot_split:
                self._record.chunks.keep(start, result, self._own.found, always=True)
