"""This module finds what limited a run, and says so in one sentence with the remedy.

Each possible cause needs evidence of its own, and estimates the seconds that it has cost. The
costliest is named if it took a good part of the run. If none did, the run was limited by its CPUs,
by having too little to do, or by the work itself.
"""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from nbpar import units
from nbpar.units import precise_duration as duration
from .figures import Figures
from .timeline import FinishedRun

#: A cause is named only if it has cost this share of the run, and this many seconds.
_LEAST_SHARE, _LEAST_SECONDS = 0.2, 0.02
_LARGE_VARIABLE = 1 << 20
#: Items are small if there are this many, and each has less work and data than this.
_MANY_ITEMS, _SMALL_SECONDS, _SMALL_BYTES = 1000, 100e-6, 4 << 10
#: Merely calling a function and handing on its result takes up to this many seconds.
_CALL_SECONDS = 1e-6
#: The CPUs count as full if the user's code kept them busy for this share of its time.
_FULL_CPUS = 0.6


class Limit(NamedTuple):
    """This is a cause by its short name, the two halves of its sentence, and what it has cost."""

    name: str
    cause: str
    remedy: str
    seconds: float = 0.0


class _Causes:
    def __init__(self, run: FinishedRun, figures: Figures) -> None:
        self._run, self._figures, self._time = run, figures, figures.time
        self._calls = math.ceil(figures.done / run.batch_size)
        self._split = (
            "use a smaller batch_size"
            if run.batch_size > 1
            else "split the work into more and smaller items"
        )
        self._of_all = f"of the {duration(figures.seconds)}"
        self._work = figures.time["computing"] * figures.workers
        self._variables = run.timeline.variable_seconds / figures.workers
        #: In these seconds, the kernel ran code that may be the user's, such as a generator.
        self._in_kernel = max(
            0.0, figures.seconds - run.timeline.serving_seconds - run.timeline.moving_seconds
        )
        working = [[span for span in lane if span.computing] for lane in figures.lanes]
        first = min((lane[0].start for lane in working if lane), default=0.0)
        ends = [lane[-1].end if lane else first for lane in working]
        self._working_seconds = max(ends) - first
        self._idle_at_end = max(ends) - sum(ends) / len(ends)

    def main(self) -> Limit:
        figures = self._figures
        least = max(_LEAST_SECONDS, _LEAST_SHARE * figures.seconds)
        found = [*self._starting(), *self._variable(), *self._items(), *self._notebook()]
        found += [] if (full := self._too_many_workers()) else self._uneven_work()
        costly = [limit for limit in found if limit.seconds >= least]
        if costly:
            return max(costly, key=lambda limit: limit.seconds)
        return (
            full
            or self._too_little_work()
            or self._busiest_rank()
            or self._other_run()
            or self._the_work_itself()
        )

    def is_slower_than_serial(self) -> bool:
        return self._work + self._in_kernel < self._figures.seconds and self._work < self._warm / 2

    @property
    def _warm(self) -> float:
        """The seconds that the run would have taken with workers that were already up."""
        return self._figures.seconds - self._time["starting"]

    @property
    def _few(self) -> str:
        return units.count(self._calls, "call" if self._run.batch_size > 1 else "item")

    def _starting(self) -> Iterator[Limit]:
        if not self.is_slower_than_serial():
            seconds = self._time["starting"]
            cause = (
                f"Starting the workers and their imports took {duration(seconds)} {self._of_all}"
            )
            yield Limit("starting", cause, "a run on warm workers is spared that", seconds)

    def _variable(self) -> Iterator[Limit]:
        # A byte that is pickled costs many times as much as one in shared memory.
        sent = self._figures.sent
        largest = max(sent, key=lambda v: 10 * v.copied + v.shared - v.already_shared, default=None)
        if (
            largest
            and (size := largest.copied + largest.shared - largest.already_shared)
            >= _LARGE_VARIABLE
        ):
            name, seconds = largest.label, self._variables
            cause = (
                f"Sending and checking the variables took {duration(seconds)} {self._of_all}, and the large "
                f"`{name}` ({units.size(size)}) costs time in every run"
            )
            has_name = name.partition(".")[0] in vars(sys.modules["__main__"])
            remedy = "send it once with " + (
                f"`{name} = {largest.remedy}({name})`" if has_name else largest.remedy
            )
            yield Limit("large variable", cause, remedy, seconds)

    def _items(self) -> Iterator[Limit]:
        figures, count = self._figures, max(1, self._calls)
        moving = self._time["sending"] + self._time["returning"] - self._variables
        moving = max(moving, self._run.timeline.moving_seconds)  # The other workers wait meanwhile.
        nbytes, each = figures.item_bytes + figures.result_bytes, self._work / count
        if count >= _MANY_ITEMS and each < _SMALL_SECONDS and nbytes < _SMALL_BYTES * count:
            seconds = moving + self._time["waiting"] - self._waiting_for_notebook()
            seconds += self._time["computing"] if each < _CALL_SECONDS else 0.0
            cause = (
                f"The items were too small, at {duration(each)} each, to be worth passing around"
            )
            remedy = (
                "give each item more work, such as a whole slice of the data, or use a plain loop"
            )
            yield Limit("small items", cause, remedy, seconds)
        elif nbytes >= _LARGE_VARIABLE:
            took = f"took {duration(moving)} {self._of_all}"
            if figures.item_bytes > figures.result_bytes:
                cause = f"Moving the data {took}, with {units.size(figures.item_bytes)} of items"
                remedy = "pass paths or indices, and let the function load its own data"
                yield Limit("large items", cause, remedy, moving)
            else:
                size = units.size(figures.result_bytes)
                cause = f"Moving the data {took}, with {size} of results"
                yield Limit("large results", cause, "return only what you need", moving)

    def _waiting_for_notebook(self) -> float:
        """Return the waiting that the kernel's part explains, unless that may be nbpar's own."""
        seconds = min(self._in_kernel, self._time["waiting"] - self._idle_at_end)
        least = max(5 * _LEAST_SECONDS, _CALL_SECONDS * self._figures.done)
        return seconds if self._figures.noun == "item" and seconds >= least else 0.0

    def _notebook(self) -> Iterator[Limit]:
        if (seconds := self._waiting_for_notebook()) and self._run.is_apply:
            cause = f"Splitting the data and combining the results in the notebook took {duration(seconds)} {self._of_all}"
            yield Limit("notebook", cause, "pass only the columns that the function needs", seconds)
        elif seconds:
            cause = (
                f"The workers waited for {duration(seconds)} {self._of_all} while the notebook "
                "made the items or used the results"
            )
            yield Limit("notebook", cause, "move that work into the workers' part", seconds)

    def _uneven_work(self) -> Iterator[Limit]:
        figures = self._figures
        if not figures.slowest or figures.workers == 1:
            return
        slowest, is_rank = figures.slowest[0], figures.noun == "rank"
        others = (self._work - slowest.seconds) / max(1, self._calls - (not figures.was_stopped))
        seconds = min(self._idle_at_end, slowest.seconds)
        is_slow = slowest.seconds > (1.5 if is_rank else 3) * others
        if is_slow and slowest.was_cut_off:
            cause = (
                f"The other workers had to wait for {slowest.name}, which was cut off "
                f"after {duration(slowest.seconds)}"
            )
            yield Limit("straggler", cause, "find out why it did not finish", seconds)
        elif is_slow:
            cause = (
                f"The other workers had to wait for {slowest.name}, which took "
                f"{duration(slowest.seconds)} where the rest averaged {duration(max(0, others))}"
            )
            remedy = "share the work out more evenly" if is_rank else "split it into smaller items"
            if not is_rank and slowest.seconds < 0.8 * self._working_seconds:
                remedy = f"put it first, or {remedy}"
            yield Limit("straggler", cause, remedy, seconds)
        elif not is_rank:
            cause = f"Some workers had nothing to do at the end, with only {self._few}"
            yield Limit("few items", cause, self._split, seconds)

    def _too_many_workers(self) -> Limit | None:
        workers, cpus = self._figures.workers, self._figures.cpus
        if cpus is None or workers <= cpus or self._working_seconds < _LEAST_SECONDS:
            return None
        used = self._figures.cpu_seconds
        if used < _FULL_CPUS * cpus * self._working_seconds or used > 0.9 * self._work:
            return None
        cause = f"There were more workers than CPUs, so {workers} of them took turns on {cpus}"
        return Limit("too many workers", cause, f"workers={cpus} needs less memory and start-up")

    def _too_little_work(self) -> Limit | None:
        if not self.is_slower_than_serial():
            return None
        cause = f"The work itself took only {duration(self._work)} {self._of_all}"
        return Limit("too little work", cause, "keep workers for work that takes longer")

    def _busiest_rank(self) -> Limit | None:
        """Find the rank that the others may wait for inside their own code, as at a barrier."""
        used = self._run.timeline.cpu_seconds
        if self._figures.noun != "rank" or len(used) < 2:
            return None
        rank = max(used, key=used.__getitem__)
        others = (sum(used.values()) - used[rank]) / (len(used) - 1)
        if used[rank] < 2 * others or used[rank] < self._time["computing"] / 2:
            return None
        cause = f"Rank {rank} used a CPU for {duration(used[rank])}, where the rest averaged {duration(others)}"
        return Limit("straggler", cause, "if they wait for it, share the work out more evenly")

    @property
    def _cpu_share(self) -> float:
        """The share of their working time in which the workers had a CPU, or 1 if that is unknown."""
        return 1.0 if self._run.timeline.has_cut_chunk else self._figures.cpu_seconds / self._work

    def _other_run(self) -> Limit | None:
        if not (
            self._run.timeline.had_company and self._figures.cpus and 0.25 <= self._cpu_share < 0.75
        ):
            return None
        cause = f"Another run was going on too, and these workers had a CPU for only {self._cpu_share:.0%} of their working time"
        return Limit(
            "other run", cause, "if that run is busy, wait for it or give it fewer workers"
        )

    def _the_work_itself(self) -> Limit:
        figures = self._figures
        cause = f"The workers spent {self._time['computing'] / figures.seconds:.0%} of the time in your code"
        tool = "--profile (profile=True)" if self._run.can_profile else "%prun, with n_jobs=1,"
        tool = tool if figures.profile is None else "the profile"
        remedy = f"make the code faster: {tool} shows where its time goes"
        has_spare_items = figures.noun == "item" and self._calls > figures.workers
        has_spare_cpus = figures.noun == "item" and figures.workers < (figures.cpus or 0)
        if has_spare_cpus and not has_spare_items and not figures.was_stopped:
            cause = f"With only {self._few}, the run could not use all {figures.cpus} CPUs"
            return Limit("few items", cause, self._split)
        if has_spare_items and self._cpu_share < 0.25:
            cause += ", where they seldom used a CPU"
            remedy = "if it waits for a network or a disk, use more workers"
        elif has_spare_items and has_spare_cpus:
            remedy = f"use more workers, since there are {figures.cpus} CPUs"
        return Limit("computing", cause, remedy)


def limit_of(run: FinishedRun, figures: Figures) -> tuple[str, str]:
    """Return the short name of what limited a run, and the sentence for it."""
    if run.has_failed or not figures.time["computing"]:
        return "stopped", "Too little of the work succeeded to tell what limits it."
    causes = _Causes(run, figures)
    limit = causes.main()
    is_slower = causes.is_slower_than_serial() and not run.was_stopped
    serial = ", so serial code would have been faster" * is_slower
    return limit.name, f"{limit.cause}{serial}; {limit.remedy}."
