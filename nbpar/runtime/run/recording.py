"""This module puts on a run's timeline what its workers have done with their chunks."""

import functools

from nbpar.runtime.common.protocol import ChunkOutcome
from nbpar.runtime.common.status_page import Stage
from nbpar.runtime.report.timeline import Span, Timeline
from .feed import Chunk, Feed
from .worker_handle import Phase, WorkerHandle

#: An item that took this many seconds is named by its value, even if that has a slow `repr`.
_WORTH_NAMING = 0.02


def _note_item(
    timeline: Timeline, rank: int, feed: Feed, chunk: Chunk, index: int, seconds: float
) -> None:
    if chunk.start <= index < chunk.end:
        name = feed.name_call if seconds >= _WORTH_NAMING else feed.name_quickly
        start = feed.call_range(chunk, index).start
        timeline.note_item(rank, start, seconds, functools.partial(name, chunk, start))


def note_results(
    timeline: Timeline, handle: WorkerHandle, feed: Feed, chunk: Chunk, outcome: ChunkOutcome
) -> None:
    timeline.note_chunk(handle.rank, handle.asked_at, handle.packing_seconds, outcome)
    for seconds, index in outcome.slowest:
        _note_item(timeline, handle.rank, feed, chunk, index, seconds)


def note_unfinished(timeline: Timeline, handle: WorkerHandle, feed: Feed) -> None:
    """Record what a worker was doing when it died, or when its run was stopped."""
    since, now = handle.asked_at, timeline.now()
    if handle.phase is Phase.STARTING and not handle.worker.greeted:
        timeline.add(handle.rank, Span(since, now, starting=now - since))
    elif (chunk := handle.chunk) and handle.status.stage == Stage.RUNNING:
        packing = handle.packing_seconds
        timeline.add(handle.rank, Span(since, now, 0.0, packing, now - since - packing))
        if handle.clock >= _WORTH_NAMING:
            _note_item(
                timeline, handle.rank, feed, chunk, handle.current_index(chunk), handle.clock
            )
