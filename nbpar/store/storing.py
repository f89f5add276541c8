"""`nbpar.map(..., to=)` is an ordinary map over the missing items, whose function also writes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from nbpar import units
from nbpar.errors import NbparError, TransferError, add_note
from nbpar.runtime.report.timeline import LAST_RUN
from nbpar.runtime.run import reporter
from nbpar.runtime.run.chunk import Chunk
from nbpar.runtime.run.driver import Driver
from nbpar.runtime.run.feed import Feed
from nbpar.runtime.run.work import COLLECT_REMEDY, MapCall, Work
from nbpar.transfer.sender import Sender
from .fingerprint import CallFingerprint, named_in_strings
from .folder import Folder
from .results import Finished, Results, open_results
from .resume import ResumeState
from .writer import ResultWriter

#: An index of up to this many items is quick to read.
_SMALL_INDEX = 200_000
_USAGE = 'nbpar.map(process, items, to="features")'


class _Remaining(Feed):
    """This is a feed that passes over the stored items. The others keep their indices."""

    def __init__(self, feed: Feed, state: ResumeState) -> None:
        vars(self).update(vars(feed))
        self._state = state
        if not self.sliceable:
            self.items = state.follow(self.items)
        if self.length is not None:
            self.length -= state.stored.count(1, 0, self.length)
            self.exhausted = self.sliceable and not self.length

    def take(self, most: int, sender: Sender) -> Chunk | None:
        if not self.exhausted:
            self.skip()
        if (next_stored := self._state.stored.find(1, self.taken, self.taken + most)) >= 0:
            most = next_stored - self.taken
        chunk = super().take(most, sender)
        if chunk and not self.sliceable:
            self._state.save()
        return chunk

    def skip(self) -> None:
        """Go on to the next item that is missing."""
        start, stored = self.taken, self._state.stored
        if self.sliceable:
            end = stored.find(0, start)
            self.taken = max(start, len(stored)) if end < 0 else end
        try:
            # Reading one item past the last shows that a finished store needs no worker.
            while self._is_stored(self.taken) or self._state.expects_end_at(self.taken):
                item = next(self.items)
                if not self._is_stored(self.taken):  # It has just turned out to be another item.
                    self.items = itertools.chain([item], self.items)
                    break
                self.taken += 1
        except Exception as error:
            self.exhausted = True
            self.error = None if isinstance(error, StopIteration) else error
        if self.taken > start:
            self.skipped[start] = self.taken

    def _is_stored(self, index: int) -> bool:
        return index < len(self._state.stored) and self._state.stored[index] == 1

    def enumerated(self) -> Iterator[tuple[int, Any]]:
        for index, item in enumerate(self.items, 0 if self.sliceable else self.taken):
            if not self._is_stored(index):
                if not self.sliceable:
                    self._state.save()
                yield index, item


class _StoringMap:
    """This is a map over the missing items. The process that computes a result also writes it."""

    def __init__(self, state: ResumeState, call: MapCall) -> None:
        manifest = state.manifest
        self._writer = ResultWriter(call.task.function, state.folder, manifest.id, manifest.run)
        self._feed, self._state = _Remaining(call.feed, state), state
        task = dataclasses.replace(call.task, function=self._writer)
        self._call = call._replace(task=task, feed=self._feed)
        self._failures: dict[int, BaseException] = {}
        self._item_failed = False

    def prepare(self) -> Work[Sequence[Any]]:
        try:
            driver = self._driver()
        except BaseException as error:
            _explain(error, self._state, item_failed=False)
            raise
        state = self._state
        return Work(
            lambda: self._run(driver),
            driver,
            lambda: Finished(open_results(state.folder, state.manifest)),
        )

    def _driver(self) -> Driver | None:
        """Return the driver for the missing items, or None if there are none."""
        if not self._feed.exhausted:
            self._feed.skip()
        if self._feed.error:
            raise self._feed.error
        if self._feed.exhausted:
            LAST_RUN.note_no_work()
            return None
        backend = self._call.lease.backend
        self._state.begin_writing(backend.hosts_lacking if backend.remote else None)
        return self._call.driver()

    def _run(self, driver: Driver | None) -> Results:
        try:
            if driver:
                with contextlib.closing(self._writer):
                    driver.execute(lambda: self._consume(driver))
            results = _finish(self._state, self._failures)
        except BaseException as error:
            _explain(error, self._state, self._item_failed)
            raise
        if self._failures:
            reporter.choose(quiet=self._call.options.quiet).hint(
                f"{units.count(len(self._failures), 'item')} failed. The errors are in their places "
                "but not in the folder, so the same call tries them again. To list those items, use "
                f"nbpar.load({self._state.folder}).missing."
            )
        return results

    def _consume(self, driver: Driver) -> None:
        for start, block in driver.blocks():
            for index, error in enumerate(block if self._call.collect else (), start):
                if _is_write_error(error):
                    raise error  # It is no fault of the item's, and the rest would fail too.
                if error is not None:
                    self._failures[index] = error
        self._item_failed = bool(driver.scheduler.errors)
        driver.raise_failure()


def _is_write_error(error: BaseException) -> bool:
    return isinstance(error, NbparError) and hasattr(error, "errno")


def map_to(
    to: Any, if_changed: str, call: MapCall, cleanup: contextlib.ExitStack
) -> Work[Sequence[Any]]:
    """Return the work of computing what the folder ``to`` lacks. Its result is all of the folder."""
    feed, options = call.feed, call.options
    if if_changed not in ("raise", "resume", "restart"):
        raise ValueError(f'if_changed must be "raise", "resume" or "restart"; got {if_changed!r}')
    if to is None:
        raise TypeError(f"if_changed is for results in a folder, as in {_USAGE}.")
    folder, console = Folder.at(to, _USAGE), reporter.choose(quiet=options.quiet)
    if any(isinstance(d, Results) and d._is_in(folder) for d in feed.datasets.values()):
        raise NbparError(
            f"The items are the results in {folder.name!r}, which cannot also take the new ones.\n"
            "  Write to another folder."
        )
    state = cleanup.enter_context(contextlib.closing(ResumeState(folder, if_changed, console)))
    try:
        fingerprint = CallFingerprint(call.task.function, options.seed, named_in_strings(call))
        state.open(fingerprint, feed.sliced_items() if feed.sliceable else None)
    except OSError as error:
        raise folder.unwritable(error) from None
    except RecursionError:
        raise TransferError(
            "The function's data or the items are nested too deeply to be compared with the "
            "folder's.\n  Flatten them, or raise the limit with sys.setrecursionlimit."
        ) from None
    if stored := state.stored.count(1):
        count = state.manifest.count if feed.sliceable else None
        console.hint(_resume_hint(folder, stored, count))
    return _StoringMap(state, call).prepare()


def _resume_hint(folder: Folder, stored: int, count: int | None) -> str:
    if stored == count:
        return f"{folder} already has every result."
    rest = "any others" if count is None else f"the other {count - stored:,}"
    return f"{folder} already has {units.count(stored, 'result')}; computing {rest}."


def _finish(state: ResumeState, failures: dict[int, BaseException]) -> Results:
    folder = state.folder
    state.finish()
    try:
        results = open_results(folder, state.manifest)
    except OSError as error:
        raise folder.unwritable(error) from None
    if lost := [index for index in results.missing if index not in failures]:
        raise NbparError(
            f"{units.count(len(lost), 'result')} went missing from {folder} during the call, from "
            f"item {lost[0]} on.\n  Check that nothing else changes the folder."
        )
    results._failures = failures
    return results


def _explain(error: BaseException, state: ResumeState, item_failed: bool) -> None:
    """Add to an error the results that are safe in the folder, and how to go on."""
    if error is state.refused:
        return
    with contextlib.suppress(NbparError):
        state.seal_if_writing()
    finished = None
    # Reading a large index would keep an interrupt waiting.
    if not isinstance(error, KeyboardInterrupt) or state.seen <= _SMALL_INDEX:
        with contextlib.suppress(OSError):
            finished = Finished(open_results(state.folder, state.manifest))
            if isinstance(error, NbparError) or not hasattr(error, "partial"):
                vars(error)["partial"] = finished
    item_failed &= not _is_write_error(error)
    if finished is None or finished:
        what = "What has finished" if finished is None else units.count(len(finished), "result")
        verb = "are" if finished and len(finished) > 1 else "is"
        note = f"{what} {verb} safe in {state.folder}; the same call computes only the rest."
        add_note(error, note + ' If you change the code, add if_changed="resume".' * item_failed)
    if item_failed:
        add_note(error, COLLECT_REMEDY)
