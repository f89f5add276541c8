"""Makes a worker's values fit for the notebook, or finds why they are not."""

from __future__ import annotations

import types
from typing import Any

from nbpar.notebook.loop.iteration_log import CannotSplit, IterationLog, LogEvent, bodies
from nbpar.notebook.loop.messages import LastValuesQuery, WorkerProgram
from nbpar.notebook.loop.tracking import object_refs, objects
from nbpar.notebook.loop.tracking.object_refs import ObjectPaths
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.pickler import Discard, Pickler
from nbpar.transfer.receiver import Receiver

from .guard import WriteGuard
from .last_values import LastValue, NoValue


class ValuePacker:
    def __init__(self, program: WorkerProgram, receiver: Receiver, guard: WriteGuard) -> None:
        self._program, self._receiver, self._guard = program, receiver, guard

    def detach(self, logs: list[Any], items: dict[int, ObjectPaths], lines: dict[int, int]) -> None:
        """Replaces the tapes by those to send. ``lines`` has the line of each operand, by id."""
        tables = [self._guard.shared, ObjectPaths.of_all(items.values())]
        loaded = [t for t in logs if type(t) is IterationLog or not objects.is_simple(bodies(t))]
        parts = [
            (bodies(t.entries), t.patches) if type(t) is IterationLog else (bodies(t), [])
            for t in loaded
        ]
        try:
            # In one piece, so that what is one object here is one object there.
            detached = self._detached(parts, tables)
        except CannotSplit as found:
            values = [value for entries, _ in parts for value in entries]
            found.line = found.line or self._blame(values, tables, lines)
            raise
        if detached is parts:
            return
        new = dict(zip(map(id, loaded), detached, strict=True))
        for at, log in enumerate(logs):
            if id(log) in new:
                record = log if type(log) is IterationLog else IterationLog(log)
                values, record.patches = new[id(log)]
                record.entries = [
                    LogEvent(entry.kind, value) if type(entry) is LogEvent else value
                    for entry, value in zip(record.entries, values, strict=True)
                ]
                logs[at] = record if record is log else record.entries

    def _detached(self, value: Any, tables: list[ObjectPaths]) -> Any:
        scratch = self._guard.scratch
        for obj in objects.walk([value], stop=objects.is_sealed) if scratch else ():
            for part in (obj, object_refs.base_of(obj)):
                if id(part) in scratch and objects.is_data(part):
                    name = scratch.route(part)[0]
                    problem = f"it keeps `{name}`, or a part of it, which is private to each worker"
                    raise CannotSplit(name, problem, "Keep a copy of it instead.", True)
        return object_refs.detach(value, tables, self._inspect, self._receiver.namespace)

    def _blame(self, values: list[Any], tables: list[ObjectPaths], lines: dict[int, int]) -> int:
        """The line of the first value that cannot be sent."""
        for value in values:
            try:
                self._detached(value, tables)
            except CannotSplit:
                parts = [value, *(value.values() if type(value) is dict else ())]
                return next(filter(None, map(lines.get, map(id, parts))), self._program.last_line)
        return 0

    def _inspect(self, obj: Any) -> Any:
        if _has_graph(obj):
            problem = (
                "{carried} would get a tensor with a grad_fn, and gradients cannot cross processes"
            )
            remedy = (
                "Use .item() or .detach() on the tensor, or put the loop under torch.no_grad()."
            )
            raise CannotSplit("", problem, remedy, True)
        made_here = type(obj) is types.FunctionType and obj.__globals__ is self._receiver.namespace
        if made_here and (names := self._program.absent & {*names_in(obj.__code__).reads}):
            problem = f"it keeps a function that reads `{min(names)}` whenever it is called"
            remedy = f"Bind the value as a default: {min(names)}={min(names)}."
            raise CannotSplit(min(names), problem, remedy, line=obj.__code__.co_firstlineno)
        return obj

    def temporaries(self, lasts: dict[str, LastValue], question: LastValuesQuery) -> dict[str, Any]:
        shared = self._guard.shared
        tables = [shared]
        for index, chunk in {last.at: last.chunk for last in lasts.values()}.items():
            if chunk and index >= question.items_from:
                tables += filter(None, [chunk.items.get(index - chunk.start)])
            if chunk and chunk.logs and index in question.logs:
                log = bodies(chunk.logs[index - chunk.start])
                tables.append(ObjectPaths().add(("tape", index), log, depth=3, skip=shared))
        values = {name: self._sendable(last.value, tables) for name, last in lasts.items()}
        return dict(object_refs.detach(values, tables, _without_graph, self._receiver.namespace))

    def _sendable(self, value: Any, tables: list[ObjectPaths]) -> Any:
        try:
            trial = object_refs.detach([value], tables, _without_graph, self._receiver.namespace)
        except Exception:
            return NoValue.LOST
        return (
            value if Pickler(Discard(), self._receiver.tokens).can_pickle(trial) else NoValue.LOST
        )


def _has_graph(obj: Any) -> bool:
    return objects.is_a(obj, "torch", "Tensor") and obj.grad_fn is not None


def _without_graph(obj: Any) -> Any:
    return obj.detach() if _has_graph(obj) else obj
