"""This module lets `--resume` go on with a loop that has stopped.

The cell is run again, and may or may not set its variables anew before the loop. So what is still
as the stopped loop left it is first put back as it was before that loop. The finished iterations
are then replayed from their logs, and the workers compute the others.

A file, a figure or very large data cannot be put back, and very large logs are not kept. Then the
loop *continues* instead: its variables get the values that they had when it stopped.
"""

import ast
import itertools
import math
import os
import time
from collections.abc import Iterator
from typing import Any

from nbpar import units
from nbpar.errors import LoopError, add_note, warn
from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.carried_state import NameAnalysis
from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.loop.analysis.sites import Site
from nbpar.notebook.loop.compile.plan import Findings, Plan
from nbpar.notebook.loop.messages import is_own_name
from nbpar.notebook.loop.tracking import object_state, objects
from nbpar.notebook.loop.tracking.digests import value_digest
from nbpar.notebook.loop.tracking.snapshot import MISSING, same
from nbpar.notebook.loop.tracking.undo import States, Undo
from nbpar.notebook.loop.tracking.values import is_kernel_only
from nbpar.runtime.run import reporter
from nbpar.transfer.objects.type_checks import is_code
from .finished_chunks import FinishedChunks
from .item_digests import ItemDigests
from .items import LoopItems
from .replay import Replay
from .request import LoopRequest
from .summary import listed

#: Noting what data the workers read may delay an error or an interrupt by about this many seconds.
_DIGEST_SECONDS = 0.5


def cannot_resume(problem: str, remedy: str = "") -> LoopError:
    afresh = "To compute every iteration again, run the cell without --resume."
    return LoopError(f"The loop cannot be resumed: {problem}.\n  {f'{remedy} {afresh}'.strip()}")


class LoopRecord:
    """This is what is known of one loop's run. The `LoopRunner` fills it in."""

    def __init__(self, namespace: dict[str, Any], workers: int) -> None:
        self._namespace, self.workers = namespace, workers
        self.findings, self.chunks = Findings(), FinishedChunks()
        self.items: ItemDigests | None = None
        self.before = Undo(namespace, ())
        #: This many iterations took full effect. If `is_clean`, the next has had none.
        self.count, self.is_clean, self.has_ended = 0, True, False
        #: This is set if the temporaries were brought back when the loop stopped.
        self.has_temporaries = False
        #: The kernel appended to these files, and may have changed items such as these.
        self.appended, self.changed_items = set[str](), list[Any]()
        #: The run that resumes this one passes over so many iterations, which have taken effect.
        self.continues_at = 0
        self._signature: tuple[Any, ...] = ()
        self._sent: tuple[str, ...] = ()
        self._bindings: dict[str, Any] = {}
        self._states: States = {}
        self._sizes: dict[str, int] = {}
        self._data: dict[str, bytes] = {}
        self._can_continue = False

    def start(self, plan: Plan) -> None:
        """Note the plan of a try. Raise `LoopError` if the logs that are kept do not fit it."""
        copied = value_digest([plan.namespace[name] for name in plan.program.copied], strict=False)
        signature = plan.split.in_kernel, plan.program.copied, copied
        if self.items:
            (old, *rest), new = self._signature, plan.split.in_kernel
            if [*map(ast.dump, old)] != [*map(ast.dump, new)] or rest[0] != plan.program.copied:
                raise cannot_resume("its variables now divide it in another way")
            if rest[1] != copied:
                raise cannot_resume(f"{listed(plan.program.copied)} did not start as before")
        else:
            self.chunks.drop(0, math.inf)  # They come from a try that had no effect.
        self._signature, self.findings = signature, plan.findings
        self._sent = tuple(name for name in plan.program.sent if name not in plan.program.copied)
        self._can_continue = not plan.program.copied and not plan.draws_on_current_figure
        self._bindings = dict.fromkeys(plan.analysis.carried.keys() | {*plan.program.copied})
        if changed := [n for n, digest in self._data.items() if self._digest(n) != digest]:
            verb = "has" if len(changed) == 1 else "have"
            warn(f"{listed(changed)} {verb} changed, which the reused iterations do not reflect.")
        self._data = {}

    def reused_ranges(self) -> dict[int, int]:
        """Return the ranges of iterations that need no worker, as their ends by their starts."""
        return ({0: self.continues_at} if self.continues_at else {}) | self.chunks.ranges()

    @property
    def finished(self) -> int:
        return sum(end - start for start, end in self.reused_ranges().items())

    def without_temporaries(self) -> list[range]:
        """Return the reused iterations whose temporaries never reached the notebook."""
        spans = (range(*pair) for pair in self.reused_ranges().items())
        return [span for span in spans if span.stop > self.count or not self.has_temporaries]

    def note_progress(self, replay: Replay, items: ItemDigests, appended: set[str]) -> None:
        self.items, self.appended = items, self.appended | appended
        self.changed_items = replay.changed_items or self.changed_items
        if not self.continues_at:
            self.before = replay.before
        self.note_bindings(own=True)

    def check_items(self, items: LoopItems) -> None:
        """Raise `LoopError` unless the finished iterations had the items that they would get now."""
        if not (old := self.items):
            return
        ranges, new = self.reused_ranges(), items.digests
        count = items.draw_until(max(ranges.values(), default=0), self.chunks.items_used(), ranges)
        lengths = old.length, items.feed.length
        problem = ""
        if None not in lengths and len({*lengths}) > 1:
            problem = "it had {} items, and now has {}".format(*lengths)
        elif not old.has_dataset(items.dataset):
            problem = "its dataset has changed"
        for index in () if problem else (at for pair in ranges.items() for at in range(*pair)):
            if index >= count or old.of(index, as_left=index < self.continues_at) != new.of(index):
                problem = f"its items have changed, from item {index} on"
                break
        if problem and not self.has_ended:
            raise cannot_resume(problem)
        if problem:  # An earlier loop of the cell is just run again.
            self.chunks.drop(0, math.inf)

    def _digest(self, name: str) -> bytes:
        return value_digest(self._namespace.get(name), strict=False)

    def note_bindings(self, *, own: bool) -> None:
        """Note the carried variables. nbpar's ``own`` are gone by the time that the cell stops."""
        for name in self._bindings:
            if is_own_name(name) == own:
                self._bindings[name] = self._namespace.get(name, MISSING)

    def note_stop(self) -> None:
        """Note the state in which the cell has left the loop's variables, data and files."""
        self.note_bindings(own=False)
        if self.items:
            ranges = {0: self.count} | self.chunks.ranges()
            self.items.note_stop(
                {*range(self.count), *(i for r in ranges.items() for i in range(*r))}
            )
        self._states = self.before.present_states()
        self._sizes = {path: _size_of(path) for path in self.appended}
        deadline = time.monotonic() + _DIGEST_SECONDS
        for name in () if self.has_ended else self._sent:
            value = self._namespace.get(name)
            is_data = not is_code(value) and name not in self._bindings and not is_own_name(name)
            if is_data and time.monotonic() < deadline and objects.rough_size([value]) < 1 << 28:
                self._data[name] = self._digest(name)

    def prepare(self, loop: ast.For, items: Any, handled: set[Any]) -> Undo:
        """Put the notebook in the state from which the loop goes on, and return how to undo that.

        ``handled`` has the names and ids that an earlier loop of the cell has already put back.
        """
        namespace = self._namespace
        analysis = NameAnalysis(Outline(loop), namespace)
        names = analysis.used | analysis.expand(syntax.reads(loop.iter))
        used = (name for name in names if not analysis.is_temporary(name))
        reached = {*map(id, analysis.objects_of(used)), *map(id, objects.walk([items]))}
        states = {key: self._states[key] for key in self._states.keys() & reached - handled}
        for key, (name, patch) in list(states.items()):
            if not object_state.is_current(patch):
                if type(patch[0]) not in (list, dict, set) or patch[0]:
                    problem = f"`{name}` has been changed since it stopped"
                    raise cannot_resume(problem, "Give it its first value above the loop.")
                del states[key]  # It has been emptied, which is as good as setting it anew.
        redo = Undo(namespace, self._bindings, states)
        lasting = {name for name, obj in self.before.lasting_objects if id(obj) in reached}
        lasting |= {os.path.basename(p) for p, size in self._sizes.items() if _size_of(p) == size}
        kept = sum(
            min(end, self.count) - min(at, self.count) for at, end in self.chunks.ranges().items()
        )
        if (lasting or kept < self.count) and self._may_continue(reached):
            self.continues_at = self.count
            self.chunks.drop(0, self.count)
            namespace.update({n: v for n, v in self._bindings.items() if v is not MISSING})
        elif lasting:
            problem = f"its effects on {listed(lasting)} cannot be taken back, and would be doubled"
            raise cannot_resume(problem, "Start that afresh in the cell, above the loop.")
        else:
            now = {name: namespace.get(name, MISSING) for name in self._bindings}
            untouched = {name for name, old in self._bindings.items() if same(old, now[name])}
            self.continues_at = 0
            self.before.restore((untouched | states.keys()) - handled)
        handled.update(self._bindings, self._states)
        return redo

    def _may_continue(self, reached: set[int]) -> bool:
        """Return whether all that the finished iterations did is still there to be built on."""
        if self.has_ended or not (self.is_clean and self._can_continue):
            return False
        files_are_same = all(_size_of(path) == size for path, size in self._sizes.items())
        needed = [obj for _, obj in self.before.lasting_objects if is_kernel_only(obj)]
        are_there = reached.issuperset(map(id, needed + self.changed_items))
        is_unchanged = all(object_state.is_current(patch) for _, patch in self._states.values())
        return files_are_same and are_there and is_unchanged


def _size_of(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else -1


#: These are the records of the last cell that stopped, by the text of each loop.
_stopped: dict[tuple[str, int], LoopRecord] = {}


def forget() -> None:
    _stopped.clear()


class CellRecords:
    """This has the records of a cell's loops, and keeps them if the cell stops."""

    def __init__(self, request: LoopRequest, sites: list[Site]) -> None:
        self._request, self._records = request, dict[tuple[str, int], LoopRecord]()
        self._keys = dict(_keys_of([site for site in sites if not site.is_repeated]))
        self._handled: set[Any] = set()
        self._redos: list[Undo] = []
        unfinished = {key for key, record in _stopped.items() if not record.has_ended}
        if request.resumes and not unfinished <= {*self._keys.values()}:
            raise cannot_resume("it is not the loop that stopped, or its text has changed")
        if request.resumes and _stopped.keys().isdisjoint(self._keys.values()):
            hint = "there is nothing to resume, so every iteration is computed."
            reporter.choose(quiet=request.options.quiet).hint(hint)

    def begin(self, site: Site, loop: ast.For, items: Any) -> LoopRecord | None:
        """Return the record for a loop that is about to run. One inside another loop has none."""
        request, key = self._request, self._keys.get(site)
        if key is None:
            return None
        if request.resumes and (record := _stopped.get(key)):
            self._redos.append(record.prepare(loop, items, self._handled))
        else:
            record = LoopRecord(request.namespace, request.options.worker_count)
        self._records[key] = record
        return record

    def discard(self, site: Site) -> None:
        """Forget a loop that is to run in the kernel from its start."""
        record = self._records.pop(self._keys.get(site, ("", 0)), None)
        if record and record.continues_at:
            raise cannot_resume("it can no longer be split")

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        records = {key: record for key, record in self._records.items() if record.items}
        if isinstance(error, LoopError):
            for redo in reversed(self._redos):
                redo.restore()
        elif records and (error or not all(record.has_ended for record in records.values())):
            self._keep(records, error)
        else:
            for key in self._keys.values():
                _stopped.pop(key, None)

    def _keep(
        self, records: dict[tuple[str, int], LoopRecord], error: BaseException | None
    ) -> None:
        _stopped.clear()
        for record in records.values():
            record.note_stop()
        _stopped.update(records)
        if error and (
            count := sum(max(r.finished, r.count * r.is_clean) for r in records.values())
        ):
            finished = units.count(count, "finished iteration")
            add_note(error, f"To reuse the {finished}, run the cell again with --resume.")


def _keys_of(sites: list[Site]) -> Iterator[tuple[Site, tuple[str, int]]]:
    """Yield each place with its text, and a number that tells apart two with the same text."""
    numbers: dict[str, Iterator[int]] = {}
    for site in sites:
        text = ast.dump(site.node)
        yield site, (text, next(numbers.setdefault(text, itertools.count())))
