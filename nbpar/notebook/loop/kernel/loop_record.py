"""A record is what is kept of one run of a loop, so that `--resume` can go on with it."""

import ast
import math
import os
import time
from typing import Any, NamedTuple

from nbpar.errors import warn
from nbpar.notebook.loop.compile.plan import Observations, Plan
from nbpar.notebook.loop.messages import is_own_name
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.digests import value_digest
from nbpar.notebook.loop.tracking.undo import Undo
from nbpar.runtime.common.options import Options
from nbpar.runtime.run import reporter
from nbpar.transfer.objects.type_checks import is_code
from .finished_chunks import FinishedChunks
from .item_digests import MOST_BYTES, ItemDigests
from .items import LoopItems
from .own_objects import OwnObjects
from .refusals import cannot_resume
from .stopped_state import StoppedState
from .summary import listed

#: Noting what data the workers read may delay an error by about this many seconds.
_DIGEST_SECONDS = 0.5


class Progress(NamedTuple):
    """This says how far a loop got."""

    #: So many iterations took full effect. If `is_clean`, none was left out or had only part of it.
    done: int = 0
    is_clean: bool = False
    has_ended: bool = False
    #: This is set if the temporaries were brought back.
    has_temporaries: bool = False


class LoopRecord:
    """This is filled in by a `LoopRunner`, and read by the one that resumes the loop."""

    def __init__(self, namespace: dict[str, Any], options: Options) -> None:
        self._namespace, self.workers, self._is_quiet = (
            namespace,
            options.worker_count,
            options.quiet,
        )
        self.observed, self.chunks, self.progress = Observations(), FinishedChunks(), Progress()
        #: This is set once there is something to resume.
        self.items: ItemDigests | None = None
        #: The run that resumes this one passes over so many iterations, which have taken effect.
        self.continues_at = 0
        #: See `LastValueFetcher.last_set`.
        self.last_set: dict[str, tuple[int, Any]] = {}
        self._state = StoppedState(namespace)
        self._in_kernel: list[ast.stmt] = []
        #: These are digests of the copies before the loop, and of other data when it stopped.
        self._copies, self._data = dict[str, bytes](), dict[str, bytes]()
        self._carried, self._read, self._can_continue = set[str](), set[str](), False

    def reused_ranges(self) -> dict[int, int]:
        """Return the ranges of iterations that need no worker, as their ends by their starts."""
        return ({0: self.continues_at} if self.continues_at else {}) | self.chunks.ranges()

    @property
    def finished(self) -> int:
        """Return how many iterations would be reused."""
        kept = sum(end - start for start, end in self.reused_ranges().items())
        return max(kept, self.progress.done if self._can_continue and self.progress.is_clean else 0)

    @property
    def can_resume(self) -> bool:
        """Return whether the cell could be resumed with no change to what is above the loop."""
        return not self._state.has_lasting_effects or (
            self._can_continue and self.progress.is_clean
        )

    def without_temporaries(self) -> list[range]:
        """Return the reused iterations whose temporaries never reached the notebook."""
        done, has_temporaries = self.progress.done, self.progress.has_temporaries
        spans = (range(*pair) for pair in self.reused_ranges().items())
        return [span for span in spans if span.stop > done or not has_temporaries]

    def _digest(self, name: str) -> bytes:
        return value_digest(self._namespace.get(name), strict=False)

    def start(self, plan: Plan, items: LoopItems) -> None:
        """Note how a try is split. Raise `LoopError` if the chunks that are kept do not fit it."""
        program = plan.program
        if self.continues_at:
            self._state.restore_own_variables()
        copies = {name: self._digest(name) for name in program.copied}
        if problem := self.items and self._what_has_changed(self.items, plan, items, copies):
            if not self.progress.has_ended:  # An earlier loop of the cell is just run again.
                raise cannot_resume(problem)
        elif changed := [name for name, old in self._data.items() if self._digest(name) != old]:
            verb = "has" if len(changed) == 1 else "have"
            warn(f"{listed(changed)} {verb} changed, which the reused iterations do not reflect.")
        if problem or not self.items:
            self.chunks.drop(0, math.inf)
            self.last_set.clear()
        self.observed, self._in_kernel = plan.observed, plan.split.in_kernel
        self._copies, self._data = copies, {}
        self._carried = {*plan.analysis.carried, *program.copied}
        self._read = {name for name in program.sent if not is_own_name(name)} - self._carried
        self._can_continue = not program.copied and not plan.draws_on_current_figure

    def _what_has_changed(
        self, old: ItemDigests, plan: Plan, items: LoopItems, copies: dict[str, bytes]
    ) -> str:
        before, now = ([*map(ast.dump, each)] for each in (self._in_kernel, plan.split.in_kernel))
        if before != now or copies.keys() != self._copies.keys():
            return "its variables now divide it in another way"
        if names := [name for name in copies if copies[name] != self._copies[name]]:
            return f"{listed(names)} had another value at its start"
        if None not in (old.length, items.feed.length) and old.length != items.feed.length:
            return f"it had {old.length} items, and now has {items.feed.length}"
        if not old.has_dataset(items.dataset):
            return "its dataset has changed"
        ranges = self.reused_ranges()
        count = items.draw_until(max(ranges.values(), default=0), self.chunks.items_used(), ranges)
        for at in (at for pair in ranges.items() for at in range(*pair)):
            if at >= count or old.of(at, as_left=at < self.continues_at) != items.digests.of(at):
                return f"its items have changed, from item {at} on"
        return ""

    def note_loop(
        self, progress: Progress, own: OwnObjects, items: ItemDigests, appended: set[str]
    ) -> None:
        self.progress, self.items = progress, items
        self._state.note_loop(self._carried, own, appended, has_continued=self.continues_at > 0)

    def note_cell(self) -> None:
        """Note what is needed to tell later whether anything has changed since the cell stopped."""
        self._state.note_cell()
        self.chunks.files.note_stop()
        if self.items:
            kept = (at for pair in self.chunks.ranges().items() for at in range(*pair))
            self.items.note_stop({*range(self.progress.done), *kept})
        deadline = time.monotonic() + _DIGEST_SECONDS
        for name in () if self.progress.has_ended else sorted(self._read):
            value = self._namespace.get(name)
            is_quick = time.monotonic() < deadline and objects.rough_size([value]) < MOST_BYTES
            if is_quick and not is_code(value):
                self._data[name] = self._digest(name)

    def prepare(self, node: ast.For | ast.expr, handled: set[Any]) -> Undo:
        """Put the notebook in the state from which the loop goes on, and return how to undo that."""
        changed = self.chunks.files.take_changed()
        for span in (span for spans in changed.values() for span in spans):
            self.chunks.drop(span.start, span.stop)
        done, ranges = self.progress.done, self.chunks.ranges().items()
        has_logs = sum(min(end, done) - min(start, done) for start, end in ranges) == done
        if any(span.start < done for spans in changed.values() for span in spans):
            self.progress = self.progress._replace(is_clean=False)
        if changed:
            files = listed(sorted(map(os.path.basename, changed))[:3]) + " and more" * (
                len(changed) > 3
            )
            text = f"the iterations that used {files} are computed again, as that has changed."
            reporter.choose(quiet=self._is_quiet).hint(text)
        can_continue = self._can_continue and self.progress.is_clean
        continues, redo = self._state.prepare(
            node, handled, can_continue=can_continue, has_logs=has_logs
        )
        self.continues_at = done if continues else 0
        self.chunks.drop(0, self.continues_at)
        return redo
