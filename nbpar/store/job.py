"""`nbpar.map(..., to=)`: an ordinary map over the missing items, whose function also writes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from nbpar import units
from nbpar.errors import NbparError, TransferError, add_note
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.status_page import ITEM
from nbpar.runtime.common.tasks import Apply, Task
from nbpar.runtime.run import reporter
from nbpar.runtime.run.chunking import Chunk, Feed
from nbpar.runtime.run.inline import Inline
from nbpar.runtime.run.run import Run
from nbpar.runtime.run.scheduler import Scheduler
from nbpar.transfer.sender import Sender

from .fingerprint import job_fingerprint
from .folder import Folder
from .results import Finished, Results, open_results
from .resume import ResumeState
from .writer import Writer

#: The index of this many items is read in a moment.
_QUICK = 200_000
_USAGE = 'nbpar.map(process, items, to="features")'


class _Remaining(Feed):
    """A feed that passes over the stored items. The others keep their indices."""

    def __init__(self, feed: Feed, ledger: ResumeState) -> None:
        vars(self).update(vars(feed))
        self._ledger = ledger
        if not self.sliceable:
            self.items = ledger.follow(self.items)
        if self.length is not None:
            self.length -= ledger.stored.count(1, 0, self.length)
            self.exhausted = self.sliceable and not self.length

    def take(self, most: int, sender: Sender) -> Chunk | None:
        if not self.exhausted:
            self.skip()
        if (next_stored := self._ledger.stored.find(1, self.drawn, self.drawn + most)) >= 0:
            most = next_stored - self.drawn
        chunk = super().take(most, sender)
        if chunk and not self.sliceable:
            self._ledger.save()
        return chunk

    def skip(self) -> None:
        """Go on to the next item that is missing."""
        start, stored = self.drawn, self._ledger.stored
        if self.sliceable:
            end = stored.find(0, start)
            self.drawn = max(start, len(stored)) if end < 0 else end
        try:
            while self._is_stored(self.drawn):
                item = next(self.items)
                if not self._is_stored(self.drawn):  # It has just turned out to be another item.
                    self.items = itertools.chain([item], self.items)
                    break
                self.drawn += 1
        except Exception as error:
            self.exhausted = True
            self.error = None if isinstance(error, StopIteration) else error
        if self.drawn > start:
            self.skipped[start] = self.drawn

    def _is_stored(self, index: int) -> bool:
        return index < len(self._ledger.stored) and self._ledger.stored[index] == 1

    def one_by_one(self) -> Iterator[tuple[int, Any]]:
        for index, item in enumerate(self.items):
            if not self._is_stored(index):
                if not self.sliceable:
                    self._ledger.save()
                yield index, item


class _Job:
    def __init__(
        self,
        ledger: ResumeState,
        task: Task,
        feed: Feed,
        options: Options,
        collect: bool,
        retries: int,
    ) -> None:
        manifest = ledger.manifest
        self._writer = Writer(task.function, ledger.folder, manifest.id, manifest.run)
        self._task = dataclasses.replace(task, function=self._writer)
        self._feed, self._stored = _Remaining(feed, ledger), ledger.stored
        self._options, self._collect, self._retries = options, collect, retries
        self.failures: dict[int, BaseException] = {}
        self.item_failed = False

    def run(self) -> None:
        if self._feed.exhausted:
            return
        if self._options.worker_count:
            self._in_workers()
        else:
            self._here()

    def _here(self) -> None:
        inline, feed = Inline(self._task, self._options, ranked=False), self._feed
        with inline.surroundings(), contextlib.closing(self._writer):
            for index, item in feed.one_by_one():
                self._writer.fields = {ITEM: index}
                if (
                    error := inline.attempt(feed, index, item, self._collect, self._retries)
                ) is not None:
                    self._note(index, error)

    def _in_workers(self) -> None:
        feed, options = self._feed, self._options
        feed.skip()
        if feed.error:
            raise feed.error
        if feed.exhausted:
            return
        size = min(options.worker_count, feed.length or options.worker_count)
        run = Run(self._task, size, options, ranked=False, name=feed.name)
        scheduler = Scheduler(run, feed, collect=self._collect, retries=self._retries)
        index = 0
        try:
            with run:
                for block in scheduler.blocks():
                    while index < len(self._stored) and self._stored[index]:
                        index += 1
                    for at, error in enumerate(block if self._collect else (), index):
                        if error is not None:
                            self._note(at, error)
                    index += len(block)
                self.item_failed = scheduler.item_failed
                scheduler.raise_failure()
        finally:
            run.abandon()

    def _note(self, index: int, error: BaseException) -> None:
        if _is_write_error(error):
            raise error  # It is no fault of the item's, and the rest would fail too.
        self.failures[index] = error


def _is_write_error(error: BaseException) -> bool:
    return isinstance(error, NbparError) and hasattr(error, "errno")


def map_to(
    to: Any, if_changed: str, task: Task, feed: Feed, options: Options, collect: bool, retries: int
) -> Results:
    if if_changed not in ("raise", "resume", "restart"):
        raise ValueError(f'if_changed must be "raise", "resume" or "restart"; got {if_changed!r}')
    if to is None:
        raise TypeError(f"if_changed is for results in a folder, as in {_USAGE}.")
    folder, voice = Folder.at(to, _USAGE), reporter.choose(quiet=options.quiet)
    if any(isinstance(d, Results) and d._is_in(folder) for d in feed.datasets.values()):
        raise NbparError(
            f"The items are the results in {folder.name!r}, which cannot also take the new ones.\n"
            "  Write to another folder."
        )
    ledger = ResumeState(folder, if_changed, voice)
    function = task.function.function if isinstance(task.function, Apply) else task.function
    with contextlib.ExitStack() as stack:
        try:
            parts = job_fingerprint(function, feed.datasets.values(), options.seed)
            stack.callback(folder.claim().release)
            if options.site:
                folder.require_shared(options.site.hosts_lacking)
            ledger.open(parts, feed.sliced_items() if feed.sliceable else None)
        except OSError as error:
            raise folder.unwritable(error) from None
        except RecursionError:
            raise TransferError(
                "The function's data or the items are nested too deeply to be compared with the "
                "folder's.\n  Flatten them, or raise the limit with sys.setrecursionlimit."
            ) from None
        if stored := ledger.stored.count(1):
            voice.hint(_resuming(folder, stored, ledger.manifest.count if feed.sliceable else None))
        job = _Job(ledger, task, feed, options, collect, retries)
        try:
            job.run()
            results = _finish(ledger, job.failures)
        except BaseException as error:
            _explain(error, ledger, job.item_failed)
            raise
    if job.failures:
        voice.hint(
            f"{units.count(len(job.failures), 'item')} failed: see this result's `.missing`. The "
            "errors are in their places but not in the folder, so the same call tries them again."
        )
    return results


def _resuming(folder: Folder, stored: int, count: int | None) -> str:
    if stored == count:
        return f"{folder} already has every result."
    rest = "the rest" if count is None else f"the other {count - stored:,}"
    return f"{folder} already has {units.count(stored, 'result')}; computing {rest}."


def _finish(ledger: ResumeState, failures: dict[int, BaseException]) -> Results:
    folder = ledger.folder
    try:
        folder.flush(ledger.manifest.id)
        results = open_results(folder, ledger.manifest)
    except OSError as error:
        raise folder.unwritable(error) from None
    if lost := [index for index in results.missing if index not in failures]:
        raise NbparError(
            f"{units.count(len(lost), 'result')} went missing from {folder} during the call, from "
            f"item {lost[0]} on.\n  Check that nothing else changes the folder."
        )
    results._failures = failures
    return results


def _explain(error: BaseException, ledger: ResumeState, item_failed: bool) -> None:
    if error is ledger.refused:
        return
    finished = None
    # Reading a large index would keep an interrupt waiting.
    if not isinstance(error, KeyboardInterrupt) or ledger.seen <= _QUICK:
        with contextlib.suppress(OSError):
            finished = Finished(open_results(ledger.folder, ledger.manifest))
            if isinstance(error, NbparError) or not hasattr(error, "partial"):
                vars(error)["partial"] = finished
    item_failed &= not _is_write_error(error)
    if finished is None or finished:
        what = "What has finished" if finished is None else units.count(len(finished), "result")
        verb = "are" if finished and len(finished) > 1 else "is"
        note = f"{what} {verb} safe in {ledger.folder}; the same call computes only the rest."
        add_note(error, note + ' If you change the code, add if_changed="resume".' * item_failed)
    if item_failed:
        add_note(error, 'Use errors="collect" to go on past failures.')
