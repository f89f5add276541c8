"""This module puts on a run's timeline its slow items, and the work that was cut off."""

import functools
import time

from nbpar.runtime.common.protocol import ChunkOutcome
from nbpar.runtime.common.status_page import Stage
from nbpar.runtime.report.timeline import Timeline
from .chunk import Chunk
from .feed import Feed
from .worker_handle import Phase, WorkerHandle

#: An item that took this many seconds is named by its value, even if that has a slow `repr`.
_WORTH_NAMING = 0.02


def _note_item(
    timeline: Timeline,
    rank: int,
    feed: Feed,
    chunk: Chunk,
    index: int,
    seconds: float,
    *,
    cut_off: bool,
) -> None:
    if chunk.start <= index < chunk.end:
        name = feed.name_call if seconds >= _WORTH_NAMING else feed.name_quickly
        start = feed.call_range(chunk, index).start
        timeline.note_item(
            rank, start, seconds, functools.partial(name, chunk, start), cut_off=cut_off
        )


def note_slowest(
    timeline: Timeline, handle: WorkerHandle, feed: Feed, chunk: Chunk, outcome: ChunkOutcome
) -> None:
    for seconds, index in outcome.slowest:
        _note_item(timeline, handle.rank, feed, chunk, index, seconds, cut_off=False)


def note_unfinished(timeline: Timeline, handle: WorkerHandle, feed: Feed) -> None:
    """Record what a worker was doing when it died, or when its run was stopped."""
    since, now = handle.asked_at, time.perf_counter()
    if handle.phase is Phase.STARTING and not handle.worker.greeted:
        timeline.add(handle.rank, (since, now, now - since, 0.0, 0.0, 0.0))
    elif (chunk := handle.chunk) and handle.status.stage == Stage.RUNNING:
        packing, timeline.has_cut_chunk = handle.packing_seconds, True
        timeline.add(handle.rank, (since, now, 0.0, packing, now - since - packing, 0.0))
        if handle.clock >= _WORTH_NAMING:
            index = handle.current_index(chunk)
            _note_item(timeline, handle.rank, feed, chunk, index, handle.clock, cut_off=True)
