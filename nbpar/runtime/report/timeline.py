"""This module records what a run's workers spend their time on, in a bounded amount of memory.

The kernel does this between two messages, so it keeps plain tuples of `perf_counter`'s times.
"""

import heapq
import operator
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from nbpar.runtime.common.protocol import ChunkOutcome, Profile
from nbpar.transfer.costs import VariableCost

#: When a worker has this many spans, neighbours are joined until at most half as many are left.
_MOST_SPANS = 400
_SLOWEST_KEPT = 5


class Span(NamedTuple):
    """This is a stretch of one worker's time, in seconds since the run began.

    The other fields say how much of it went into each activity. For the rest, the worker waited.
    """

    start: float
    end: float
    starting: float = 0.0
    sending: float = 0.0
    computing: float = 0.0
    returning: float = 0.0


#: This has the fields of a `Span`, with its start and end as `perf_counter` gave them.
RawSpan = tuple[float, ...]


class SlowItem(NamedTuple):
    """This is one of the items that took longest. A batch counts as its first item."""

    seconds: float
    position: int
    name: str
    worker: int
    #: Whether this try was cut off, by a time-out, a crash or the run's end.
    was_cut_off: bool = False


def _joined(spans: list[RawSpan]) -> list[RawSpan]:
    """Join the neighbours that are short, and keep their totals."""
    shortest, joined = 4 * (spans[-1][1] - spans[0][0]) / _MOST_SPANS, spans[:1]
    for span in spans[1:]:
        if span[1] - (last := joined[-1])[0] < shortest:
            joined[-1] = last[0], span[1], *map(operator.add, last[2:], span[2:])
        else:
            joined.append(span)
    return joined


class Timeline:
    """This is the record of one run. It holds none of the user's objects."""

    def __init__(self) -> None:
        self.began = perf_counter()
        self.lanes: defaultdict[int, list[RawSpan]] = defaultdict(list)
        #: This is a heap, with the quickest of the slow items first.
        self.slowest: list[SlowItem] = []
        self.profile: Profile = {}
        self.variables: list[VariableCost] = []
        self.item_bytes = self.result_bytes = 0
        #: By worker, the CPU time of the user's code. It lacks that of a chunk that was cut off.
        self.cpu_seconds: defaultdict[int, float] = defaultdict(float)
        self.has_cut_chunk = False
        #: Whether another run was going on when this one began or ended.
        self.had_company = False
        #: The seconds in which the kernel pickled the variables.
        self.pickling_seconds = 0.0
        #: The seconds, added up over the workers, that went into getting and checking the variables.
        self.variable_seconds = 0.0
        #: The seconds in which the kernel pickled items and rebuilt results, one chunk at a time.
        self.moving_seconds = 0.0
        #: The seconds in which the kernel pickled the variables or waited for the workers.
        self.serving_seconds = 0.0

    def add(self, rank: int, span: RawSpan) -> None:
        """Add a span for work that was cut off, which may happen any number of times."""
        (lane := self.lanes[rank]).append(span)
        if len(lane) >= _MOST_SPANS:
            self.lanes[rank] = _joined(lane)

    def note_variables(self, variables: list[VariableCost], since: float) -> None:
        """Note that the kernel has pickled the variables, which every worker has waited for."""
        self.variables, self.pickling_seconds = variables, perf_counter() - since
        self.serving_seconds += self.pickling_seconds

    def note_up(self, rank: int, since: float, *, was_warm: bool) -> None:
        """Note that a worker, which was asked for at ``since``, can now be sent the variables."""
        sending = (now := perf_counter()) - since
        if not was_warm:  # Only the first workers were starting while the kernel pickled.
            sending = 0.0 if self.lanes[rank] else min(self.pickling_seconds, sending)
        self.variable_seconds += sending
        self.lanes[rank].append((since, now, now - since - sending, sending, 0.0, 0.0))

    def note_loaded(self, rank: int, since: float, preparing: float, loading: float) -> None:
        self.variable_seconds += loading
        self.lanes[rank].append((since, perf_counter(), preparing, loading, 0.0, 0.0))

    def note_chunk(self, rank: int, since: float, packing: float, outcome: ChunkOutcome) -> None:
        """Note a finished chunk, which the kernel began to pack at ``since``."""
        importing, unpacking = outcome.import_seconds, outcome.unpacking_seconds
        computing = outcome.call_seconds
        returning = outcome.seconds - importing - unpacking - computing
        self.cpu_seconds[rank] += outcome.cpu_seconds
        self.moving_seconds += packing
        preparing, loading = outcome.begin_seconds or (0.0, 0.0)
        self.variable_seconds += loading + outcome.end_seconds
        starting, sending = preparing + importing, loading + packing + unpacking
        lane = self.lanes[rank]
        lane.append(
            (since, perf_counter(), starting, sending, computing, returning + outcome.end_seconds)
        )
        if len(lane) >= _MOST_SPANS:
            self.lanes[rank] = _joined(lane)
        if outcome.profile:
            self._add_profile(outcome.profile)

    def _add_profile(self, profile: Profile) -> None:
        for function, figures in profile.items():
            calls, total, own = self.profile.get(function, (0, 0.0, 0.0))
            self.profile[function] = calls + figures[0], total + figures[1], own + figures[2]

    def note_unpacked(self, rank: int, since: float) -> None:
        """Note that the kernel has rebuilt a worker's results."""
        now = perf_counter()
        self.moving_seconds += now - since
        self.lanes[rank].append((since, now, 0.0, 0.0, 0.0, now - since))

    def note_ended(self, rank: int, since: float) -> None:
        """Note that a worker has checked its variables for lost writes."""
        now = perf_counter()
        self.variable_seconds += now - since
        self.lanes[rank].append((since, now, 0.0, 0.0, 0.0, now - since))

    def note_item(
        self, rank: int, index: int, seconds: float, name: Callable[[], str], *, cut_off: bool
    ) -> None:
        """Keep an item if it is among the slowest so far. Only then is its ``name`` needed."""
        if len(self.slowest) < _SLOWEST_KEPT:
            heapq.heappush(self.slowest, SlowItem(seconds, index, name(), rank, cut_off))
        elif seconds > self.slowest[0].seconds:
            heapq.heapreplace(self.slowest, SlowItem(seconds, index, name(), rank, cut_off))


class FinishedRun(NamedTuple):
    """This is a timeline, with the other facts that a report needs."""

    timeline: Timeline
    title: str
    #: This is "item" or "rank", and `done` counts those.
    noun: str
    done: int
    #: How many items one call took.
    batch_size: int
    seconds: float
    #: Whether the run ended early, and whether it did so at a failure or had mostly those.
    was_stopped: bool
    has_failed: bool
    is_remote: bool
    can_profile: bool
    was_profiled: bool
    #: This returns what the user calls a file of code.
    file_label: Callable[[str], str]
    #: Whether the timeline includes a library's splitting of a frame, and its combining.
    is_apply: bool = False


class LastRun:
    """This holds the run that ended last, or the reason why there is none to report on."""

    def __init__(self) -> None:
        self.run: FinishedRun | str = "Nothing has run in the workers yet, so there is no report."

    def note_no_workers(self) -> None:
        self.run = "The last run had no workers, so it has no report. To profile it, use %%prun."

    def note_no_work(self) -> None:
        self.run = "The last call had nothing to compute, so it has no report."

    def note_apply(self, since: float) -> None:
        """Have the last run last from ``since`` until now, if it was part of that `apply`."""
        if not isinstance(run := self.run, str) and run.timeline.began >= since:
            run.timeline.began = since
            self.run = run._replace(seconds=perf_counter() - since, is_apply=True)


LAST_RUN = LastRun()
