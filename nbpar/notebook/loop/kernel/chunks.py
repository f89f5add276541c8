"""This module gives a loop's chunks in order, from the workers and from a run that had stopped."""

import contextlib
import re
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from nbpar.errors import TransferError
from nbpar.notebook.loop.errors import CannotSplit, describe_failure
from nbpar.notebook.loop.iteration_log import ChunkResult, LogEvent
from nbpar.runtime.run.worker_driver import WorkerDriver
from .replay import Replay
from .resume import LoopRecord

#: This stands for a worker's key in a chunk that no worker of this run has.
NO_WORKER = -2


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


def result_in(block: list[Any]) -> ChunkResult:
    """Return a block's result. With `--errors collect`, it may be a crash or a time-out."""
    if isinstance(error := block[0], TransferError):
        return ChunkResult(NO_WORKER, set(), _cannot_travel(error))
    if isinstance(error, BaseException):
        log = [LogEvent("failed", describe_failure(error, 0))]
        return ChunkResult(NO_WORKER, set(), None, 1, logs=[log], has_events=True)
    return ChunkResult(*block[0])


def in_order(
    driver: WorkerDriver, replay: Replay, record: LoopRecord | None
) -> Generator[Arrival, None, None]:
    """Yield the chunks. The last has a `cannot_split` if a value could not travel."""
    reused = record.chunks.ranges() if record else {}
    position = record.continues_at if record else 0

    def due() -> Iterator[Arrival]:
        nonlocal position
        while record and position in reused:
            start, position = position, reused[position]
            result = record.chunks.load(start, replay.find)
            yield Arrival(start, result._replace(worker=NO_WORKER), is_reused=True)

    yield from due()
    for start, block in driver.blocks():
        yield from due()
        position = start + len(block)
        yield Arrival(start, result_in(block))
    yield from due()


def raise_failure(driver: WorkerDriver) -> None:
    try:
        driver.raise_failure()
    except TransferError as error:
        raise _cannot_travel(error) from None


def unclaimed(driver: WorkerDriver) -> Iterator[Arrival]:
    """Yield the chunks that finished ahead of their turn."""
    for start, first in driver.scheduler.finished().items():
        with contextlib.suppress(TypeError):  # A chunk's other items have None as their result.
            yield Arrival(start, result_in([first]))
