"""The workers' side: runs a chunk of iterations, and seals what they recorded.

A chunk's iterations follow one another as in a serial loop. If the notebook's objects are as they
arrived both before and after the chunk, it has therefore done what the serial loop would have.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbpar.notebook.loop import output
from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.iteration_log import ChunkResult, IterationLog
from nbpar.notebook.loop.messages import LastValuesQuery, LastValuesReply, NoValue, WorkerProgram
from nbpar.notebook.loop.tracking import files, object_refs, objects
from nbpar.notebook.loop.tracking.object_refs import MEMBERS, ObjectPaths
from nbpar.notebook.loop.tracking.objects import is_simple
from nbpar.runtime.common.hooks import TaskHooks
from nbpar.runtime.common.state import STATE
from nbpar.transfer import gc_pause
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.code.variables import Variable
from nbpar.transfer.objects.type_checks import ATOMS
from nbpar.transfer.receiver import Receiver
from nbpar.transfer.sender import Sender
from nbpar.transfer.worker_globals import WorkerGlobals

from .guard import WriteGuard
from .last_values import ChunkValues, RecentValues
from .recorder import Recorder
from .sending import ValuePacker

#: Bytes of temporaries that a worker holds for the iterations that ran ahead.
_HISTORY, _HISTORY_WITH_BREAK = 64 << 20, 512 << 20
#: Temporaries up to this size go with each chunk, which saves asking for them at the end.
_SMALL_BYTES = 1024


@dataclass
class Iterations(TaskHooks):
    warns_of_lost_writes, isolated = False, True

    program: WorkerProgram
    #: Objects in the notebook's sets. A set gives them no address, so this list does.
    members: list[Any]
    #: Set if the items are indices into this.
    dataset: Any = None

    @property
    def chunk_overhead(self) -> float:
        runner = getattr(self, "_runner", None)
        return runner.guard.seconds if runner else 0.0

    def variables(self, sender: Sender) -> list[Variable]:
        code = self.program.code
        sender.provided.update(self.program.absent)
        sender.files.add(code.co_filename)
        sender.modules.add_names(names_in(code).mentioned, direct=True)
        private = self.program.private
        return sender.variables(sorted(self.program.sent, key=lambda name: name not in private))

    @gc_pause.paused
    def start_run(self, notebook: WorkerGlobals) -> None:
        receiver, cleanup = notebook.receiver, STATE.run.cleanup
        runner = self._runner = _Runner(self.program, self.members, self.dataset, receiver)
        for holder in (runner, runner.io):
            cleanup.callback(vars(holder).clear)  # Its cycles would hold the data.
        cleanup.enter_context(output.taped(runner.io.emit))
        cleanup.enter_context(files.reporting_opens(receiver.namespace, self._opening))
        opened: dict[int, Any] = {}
        roots = {**receiver.namespace, MEMBERS: self.members}
        object_refs.finders[receiver] = lambda route: object_refs.follow(
            roots[route[0]], route[1:], opened
        )
        cleanup.callback(object_refs.finders.pop, receiver, None)
        cleanup.callback(objects.forget_types)

    def _opening(self, path: str, use: int) -> None:
        if self._runner.io.running:
            self._runner.opened[path, use] = self.status.item

    def __call__(self, item: Any) -> Any:
        return self.start_chunk(0)(item)

    def start_chunk(self, start: int) -> Callable[[Any], Any]:
        return self._runner.begin(start)

    def answer(self, question: LastValuesQuery) -> LastValuesReply:
        return self._runner.answer(question)

    def finish_chunk(self, results: list[Any]) -> None:
        if results and self._runner.io.running:
            # As a plain tuple, it takes the pickler's quick way.
            results[:] = [tuple(self._runner.seal(results))] + [None] * (len(results) - 1)


class _Runner:
    def __init__(
        self, program: WorkerProgram, members: list[Any], dataset: Any, receiver: Receiver
    ) -> None:
        self._program, self._dataset, self._namespace = program, dataset, receiver.namespace
        self._body = types.FunctionType(program.code, receiver.namespace)
        self.guard = WriteGuard(receiver, program, dataset)
        self.guard.shared.add(MEMBERS, members)
        self.io = Recorder(program, receiver.namespace, self.guard)
        self._packer = ValuePacker(program, receiver, self.guard)
        budget = _HISTORY_WITH_BREAK if program.break_lines else _HISTORY
        self._history = RecentValues(program.temporaries, budget)
        self._chunk = ChunkValues(0)
        #: The iteration that ended the loop, if this worker has seen one.
        self._end = sys.maxsize
        #: By path and use, the last of the chunk's iterations to open a file.
        self.opened: dict[tuple[str, int], int] = {}

    def begin(self, start: int) -> Callable[[Any], Any]:
        """What it returns gives for each item a `IterationLog`, or only where on the tape it ended."""
        self.guard.add_arrivals()
        self._chunk, io, body = ChunkValues(start), self.io, self._body
        log, self.opened = io.begin(), {}
        record, keep, pop = log.append, self._chunk.values.extend, self._namespace.pop
        names, after_item = self._program.temporaries, STATE.run.after_item
        unset, finish = [NoValue.UNSET] * len(names), self._finish
        opened = None if self._program.simple_items else self._open
        handed_over = bool(self._program.handed_over)
        over = start > self._end or io.cannot_split is not None

        def iterate(item: Any) -> IterationLog | int | None:
            nonlocal over
            if over:
                return None
            try:
                body(opened(item) if opened else item, record, io)
            except BaseException:
                io.raised()
                io.ends()
            if names:
                keep(map(pop, names, unset))
            if (
                io.current is None and not after_item and not handed_over
            ):  # A new figure makes a chore.
                return len(log)
            result = finish()
            over = result.last or io.cannot_split is not None
            return result

        return iterate

    def _open(self, item: Any) -> Any:
        chunk = self._chunk
        at, chunk.count = chunk.count, chunk.count + 1
        if self._dataset is not None:
            return self._dataset[item]
        if type(item) not in ATOMS and not is_simple((item,)):
            paths = ObjectPaths().add(("item", chunk.start + at), item, skip=self.guard.shared)
            chunk.items[at] = paths
            self.io.watch_item(item, paths)
        return item

    def _finish(self) -> IterationLog:
        names, values, deleted = (
            self._program.temporaries,
            self._chunk.values,
            self.io.deleted_names,
        )
        for at, name in enumerate(names if deleted else (), -len(names)):
            if name in deleted and values[at] is NoValue.UNSET:
                values[at] = NoValue.DELETED
        return self.io.finish()

    def seal(self, results: list[Any]) -> ChunkResult:
        io, chunk = self.io, self._chunk
        io.running = False
        count = chunk.count = len(results) if results[-1] is not None else results.index(None)
        last = results[count - 1]
        if ends := type(last) is IterationLog and last.last:
            self._end = min(self._end, chunk.start + count - 1)
        values: list[Any] = []
        logs: list[Any] | None = None
        try:
            if count:
                self.guard.check()
            plain = self._program.simple_items and not self._program.may_skip and not io.has_events
            if plain and is_simple(io.log):
                values = io.log
            elif not io.cannot_split:
                logs = _cut(io.log, results[:count])
                chunk.logs = [t.entries if type(t) is IterationLog else t for t in logs]
                self._packer.pack_logs(logs, [*chunk.items.values()], io.lines)
        except CannotSplit as cannot_split:
            io.stop(cannot_split)
        except Exception as error:
            io.stop(CannotSplit(f"a value that it needs cannot leave the worker ({error})"))
        self._history.add(chunk)
        if io.cannot_split:
            return ChunkResult(STATE.own_key(), self.guard.caches, io.cannot_split)
        opened = [(*how, at) for how, at in self.opened.items()]
        said = count, values, logs, io.has_events, ends, self._small_temporaries(), opened
        return ChunkResult(STATE.own_key(), self.guard.caches, None, *said)

    def _small_temporaries(self) -> dict[str, Any]:
        names = self._program.temporaries
        last = zip(names, self._chunk.values[-len(names) :], strict=False)
        return {n: v for n, v in last if type(v) in ATOMS and sys.getsizeof(v) < _SMALL_BYTES}

    def answer(self, question: LastValuesQuery) -> LastValuesReply:
        lasts = {name: self._history.last(name, limit) for name, limit in question.limits.items()}
        due = {name: last for name, last in lasts.items() if last.at == question.limits[name]}
        indices = {name: last.at for name, last in lasts.items()}
        return LastValuesReply(indices, self._packer.pack_last_values(due, question))


def _cut(log: list[Any], results: list[IterationLog | int]) -> list[Any]:
    """Each iteration's part of the chunk's tape."""
    parts: list[Any] = []
    start = 0
    for result in results:
        if isinstance(result, int):
            parts.append(log[start:result])
            start = result
        else:
            parts.append(result.cut(log, start))
            start = result.end
    return parts
