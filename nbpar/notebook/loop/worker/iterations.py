"""This module runs a chunk of iterations in a worker, and packs what they recorded.

A chunk's iterations follow one another as in a serial loop. If the notebook's objects are as they
arrived both before and after the chunk, it has therefore done what the serial loop would have.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbpar.notebook.loop import output
from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.iteration_log import ChunkResult, IterationLog
from nbpar.notebook.loop.messages import LastValuesQuery, LastValuesReply, NoValue, WorkerProgram
from nbpar.notebook.loop.tracking import files, objects
from nbpar.notebook.loop.tracking.object_refs import MEMBERS, ObjectPaths, finders, follow
from nbpar.notebook.loop.tracking.objects import is_simple
from nbpar.runtime.common.hooks import TaskHooks
from nbpar.runtime.common.state import STATE
from nbpar.transfer import gc_pause
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.code.late_names import KERNEL
from nbpar.transfer.code.variables import Variable
from nbpar.transfer.objects.type_checks import ATOMS, is_code
from nbpar.transfer.receiver import Receiver
from nbpar.transfer.sender import Sender
from nbpar.transfer.worker_globals import WorkerGlobals
from .copies import WorkerCopies
from .guard import WriteGuard
from .last_values import ChunkValues, RecentValues
from .recorder import Recorder
from .sending import ValuePacker
from .tries import Tries

#: A worker holds this many bytes of temporaries, for the iterations that ran ahead.
_HISTORY, _HISTORY_WITH_BREAK = 64 << 20, 512 << 20
#: Temporaries up to this size go with each chunk, which saves asking for them at the end.
_SMALL_BYTES = 1024


@dataclass
class LoopTask(TaskHooks):
    """This is the function that a loop sends to its workers. `LoopItems` explains its fields."""

    warns_of_lost_writes, isolated = False, True

    program: WorkerProgram
    members: list[Any]
    dataset: Any = None
    all_items: Sequence[Any] | None = None

    @property
    def chunk_overhead(self) -> float:
        runner = getattr(self, "_runner", None)
        if not runner:
            return 0.0
        return float(runner.guard.seconds + (runner.copies.chunk_seconds if runner.copies else 0))

    def variables(self, sender: Sender) -> list[Variable]:
        code = self.program.code
        sender.provided.update(self.program.absent)
        sender.files.add(code.co_filename)
        sender.modules.add_names(names_in(code).mentioned, direct=True)
        private = self.program.private  # Data is labelled by the first variable that holds it.
        return sender.variables(sorted(self.program.sent, key=lambda name: name not in private))

    @gc_pause.paused
    def start_run(self, notebook: WorkerGlobals) -> None:
        receiver, cleanup = notebook.receiver, STATE.run.cleanup
        runner = self._runner = _ChunkRunner(self, receiver)
        for holder in (runner, runner.recorder):
            cleanup.callback(vars(holder).clear)  # Its cycles would hold the data.
        cleanup.enter_context(output.recording(runner.recorder.emit))
        cleanup.enter_context(files.reporting_opens(receiver.namespace, self._note_open))
        roots, cache = {**receiver.namespace, MEMBERS: self.members}, dict[int, Any]()
        finders[receiver] = lambda path: follow(roots[path[0]], path[1:], cache)
        cleanup.callback(finders.pop, receiver, None)
        cleanup.callback(objects.forget_types)
        cleanup.callback(setattr, KERNEL, "fetch", KERNEL.fetch)
        KERNEL.fetch = functools.partial(self._fetch, KERNEL.fetch, receiver.namespace)

    def _fetch(self, fetch: Callable[[str], Any], namespace: dict[str, Any], name: str) -> Any:
        """Get a variable whose name was computed. The split did not know that it would be read."""
        before = set(namespace)
        value = None if name in self.program.absent else fetch(name)
        arrived = [namespace[new] for new in namespace.keys() - before]
        if name in self.program.absent or not all(is_code(v) or is_simple((v,)) for v in arrived):
            problem = (
                f"it looks up `{name}` by a name that it computes, and the loop might change that"
            )
            self._runner.recorder.stop(
                reason := CannotSplit(problem, f"Write `{name}` in the code.", name=name)
            )
            raise reason
        self._runner.guard.add_arrivals()
        return value

    def _note_open(self, path: str, use: int) -> None:
        recorder = self._runner.recorder
        if recorder.is_repeating and use != files.READ:
            recorder.stop(
                reason := CannotSplit("an iteration that writes a file cannot be repeated")
            )
            raise reason
        if recorder.running:
            self._runner.opened[path, use, self.status.item] = None

    def __call__(self, item: Any) -> Any:
        return self.start_chunk(0)(item)

    def start_chunk(self, start: int) -> Callable[[Any], Any]:
        return self._runner.begin(start)

    def answer(self, question: LastValuesQuery) -> LastValuesReply:
        runner, limits = self._runner, question.limits
        lasts = {name: runner.history.last(name, limit) for name, limit in limits.items()}
        due = {name: last for name, last in lasts.items() if last.at == limits[name]}
        indices = {name: last.at for name, last in lasts.items()}
        return LastValuesReply(indices, runner.packer.pack_last_values(due, question))

    def finish_chunk(self, results: list[Any]) -> None:
        if results and self._runner.recorder.running:
            # As a plain tuple, it takes the pickler's quick way.
            results[:] = [tuple(self._runner.end(results))] + [None] * (len(results) - 1)


class _ChunkRunner:
    """This is a worker's state for one run of a loop."""

    def __init__(self, task: LoopTask, receiver: Receiver) -> None:
        program, namespace = task.program, receiver.namespace
        self._program, self._namespace = program, namespace
        self.copies = WorkerCopies(program, namespace, task.all_items) if program.copies else None
        copied = self.copies.paths if self.copies else ObjectPaths()
        self.guard = WriteGuard(receiver, program, task.dataset, copied)
        self.guard.shared.add(MEMBERS, task.members)
        self.recorder = Recorder(program, namespace, self.guard)
        self._tries = Tries(self.recorder, self.copies, task.dataset)
        self.packer = ValuePacker(program, receiver, self.guard)
        budget = _HISTORY_WITH_BREAK if program.break_lines else _HISTORY
        self.history = RecentValues(program.temporaries, budget)
        self._chunk = ChunkValues(0)
        #: This is the iteration that ended the loop, if this worker has seen one.
        self._end = sys.maxsize
        #: This has the path, the use and the iteration for each file that the chunk has opened.
        self.opened: dict[tuple[str, int, int], None] = {}

    def begin(self, start: int) -> Callable[[Any], Any]:
        """Return a function that runs an item, and gives its `IterationLog` or its log's end."""
        self.guard.add_arrivals()
        self._chunk, recorder, body = ChunkValues(start), self.recorder, self._tries.body
        if self.copies and start <= self._end and not recorder.cannot_split:
            self.copies.begin(start, recorder, self._tries.repeat)
        log, self.opened = recorder.begin(), {}
        record, keep, pop = log.append, self._chunk.values.extend, self._namespace.pop
        names, after_item = self._program.temporaries, STATE.run.after_item
        unset, finish = [NoValue.UNSET] * len(names), self._finish
        is_plain, handed_over = self._tries.are_plain, bool(self._program.handed_over)
        binds = handed_over or bool(self._program.copied)
        over = start > self._end or recorder.cannot_split is not None

        def iterate(item: Any) -> IterationLog | int | None:
            nonlocal over, is_plain
            if over:
                return None
            if is_plain:
                try:
                    body(item, record, recorder)
                except BaseException as error:
                    recorder.raised()
                    recorder.ends(error)
            else:
                self._run(item)
                is_plain = self._tries.are_plain
            if names:
                keep(map(pop, names, unset))
            # A new figure leaves something in `after_item`.
            if recorder.current is None and not after_item and not binds:
                return len(log)
            result = finish()
            over = result.last or recorder.cannot_split is not None
            return result

        return iterate

    def _run(self, item: Any) -> None:
        chunk, paths = self._chunk, None
        at, chunk.count = chunk.count, chunk.count + 1
        if type(item) not in ATOMS and not is_simple((item,)):
            key = "item", chunk.start + at
            paths = chunk.items[at] = ObjectPaths().add(key, item, skip=self.guard.shared)
        self._tries.run(item, chunk.start + at, paths)

    def _finish(self) -> IterationLog:
        names, values = self._program.temporaries, self._chunk.values
        deleted = self.recorder.deleted_names
        for at, name in enumerate(names if deleted else (), -len(names)):
            if name in deleted and values[at] is NoValue.UNSET:
                values[at] = NoValue.DELETED
        return self.recorder.finish()

    def end(self, results: list[Any]) -> ChunkResult:
        """Check a finished chunk, and return what to send for it."""
        program, recorder, chunk = self._program, self.recorder, self._chunk
        recorder.running = False
        count = chunk.count = len(results) if results[-1] is not None else results.index(None)
        last = results[count - 1]
        if ends := type(last) is IterationLog and last.last:
            self._end = min(self._end, chunk.start + count - 1)
        values, logs, copies, states = [], None, self.copies, None
        try:
            if count:
                self.guard.check()
            plain = program.simple_items and not program.may_skip and not recorder.has_events
            if plain and is_simple(recorder.log):
                values = recorder.log
            elif not recorder.cannot_split:
                logs = list(_cut(recorder.log, results[:count]))
                chunk.logs = [log.held() if type(log) is IterationLog else log for log in logs]
                old = copies.left_over if copies else ()
                self.packer.pack_logs(logs, [*chunk.items.values()], recorder.lines, old)
            if copies and count:
                states = copies.end(chunk.start + count, self.guard.shared)
        except CannotSplit as cannot_split:
            recorder.stop(cannot_split)
        except Exception as error:
            recorder.stop(CannotSplit(f"a value that it needs cannot leave the worker ({error})"))
        self.history.add(chunk)
        if recorder.cannot_split:
            return ChunkResult(STATE.own_key(), self.guard.caches, recorder.cannot_split)
        opened = list(self.opened)
        latest = zip(program.temporaries, chunk.values[-len(program.temporaries) :], strict=False)
        small = {n: v for n, v in latest if type(v) in ATOMS and sys.getsizeof(v) < _SMALL_BYTES}
        recorded = count, values, logs, recorder.has_events, ends, small, opened, states
        return ChunkResult(STATE.own_key(), self.guard.caches, None, *recorded)


def _cut(log: list[Any], results: list[IterationLog | int]) -> Iterator[Any]:
    """Yield each iteration's part of the chunk's log."""
    start = 0
    for result in results:
        yield log[start:result] if isinstance(result, int) else result.cut(log, start)
        start = result if isinstance(result, int) else result.end
