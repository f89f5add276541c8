"""This module prepares a worker's values for the kernel, or finds why they cannot be sent."""

import types
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.iteration_log import IterationLog, LogEvent, bodies
from nbpar.notebook.loop.messages import LastValuesQuery, NoValue, WorkerProgram
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.object_refs import LOG, ObjectPaths, base_of, with_refs
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.receiver import Receiver
from nbpar.transfer.reducers.base import Discard
from .guard import WriteGuard
from .last_values import LastValue


@dataclass
class ValuePacker:
    """This replaces the objects that the kernel has too by references, in logs and last values."""

    _program: WorkerProgram
    _receiver: Receiver
    _guard: WriteGuard

    def pack_logs(
        self, logs: list[Any], items: list[ObjectPaths], lines: dict[int, int], old: Collection[int]
    ) -> None:
        """Replace the logs by those to send.

        ``lines`` has the line of each operand, by id. The kernel already has the ``old`` objects
        from an earlier chunk, so sending them again would make two of each.
        """
        tables, chosen = [self._guard.shared, self._guard.copied, ObjectPaths.of_all(items)], {}
        for at, log in enumerate(logs):
            if type(log) is IterationLog or not objects.is_simple(bodies(log)):
                chosen[at] = log if type(log) is IterationLog else IterationLog(log)
        parts = [(bodies(log.entries), log.patches) for log in chosen.values()]
        if old:
            known = ObjectPaths.of_all(tables)
            inside = objects.walk([parts], stop=lambda obj: id(obj) in known)
            if any(id(obj) in old or id(base_of(obj)) in old for obj in inside):
                problem = "it passes on an object that an earlier iteration made"
                raise CannotSplit(problem, name=self._program.copied[0])
        try:
            # They go in one piece, so that what is one object here is one object there.
            packed = self._packed(parts, tables)
        except CannotSplit as found:
            values = [value for entries, _ in parts for value in entries]
            found.line = found.line or self._first_failing_line(values, tables, lines)
            raise
        if packed is parts:
            return
        for (at, log), (values, patches) in zip(chosen.items(), packed, strict=True):
            log.patches, pairs = patches, zip(log.entries, values, strict=True)
            log.entries = [LogEvent(e.kind, v) if type(e) is LogEvent else v for e, v in pairs]
            logs[at] = log if log is logs[at] else log.entries

    def _packed(self, value: Any, tables: list[ObjectPaths]) -> Any:
        private = self._guard.private
        for obj in objects.walk([value], stop=objects.is_sealed) if private else ():
            for part in (obj, base_of(obj)):
                if id(part) in private and objects.is_data(part):
                    name = private.path_to(part)[0]
                    problem = f"it keeps `{name}`, or a part of it, which is private to each worker"
                    raise CannotSplit(problem, "Keep a copy of it instead.", name=name, refuse=True)
        return with_refs(value, tables, self._check, self._receiver.namespace)

    def _first_failing_line(
        self, values: list[Any], tables: list[ObjectPaths], lines: dict[int, int]
    ) -> int:
        for value in values:
            try:
                self._packed(value, tables)
            except CannotSplit:
                parts = [value, *(value.values() if type(value) is dict else ())]
                return next(filter(None, map(lines.get, map(id, parts))), self._program.last_line)
        return 0

    def _check(self, obj: Any) -> Any:
        if _has_graph(obj):
            raise CannotSplit(
                "{carried} would get a tensor with a grad_fn, and gradients cannot cross processes",
                "Use .item() or .detach() on the tensor, or put the loop under torch.no_grad().",
                refuse=True,
            )
        made_here = type(obj) is types.FunctionType and obj.__globals__ is self._receiver.namespace
        if made_here and (names := self._program.absent & {*names_in(obj.__code__).reads}):
            problem = f"it keeps a function that reads `{min(names)}` whenever it is called"
            remedy = f"Bind the value as a default: {min(names)}={min(names)}."
            raise CannotSplit(problem, remedy, obj.__code__.co_firstlineno, min(names))
        return obj

    def pack_last_values(self, lasts: dict[str, LastValue], query: LastValuesQuery) -> Any:
        """Return the values by name, with references into the kernel's items and logs."""
        tables = [shared := self._guard.shared, self._guard.copied]
        for index, chunk in {last.at: last.chunk for last in lasts.values()}.items():
            if chunk and index >= query.items_from:
                tables += filter(None, [chunk.items.get(index - chunk.start)])
            if chunk and chunk.logs and index in query.logs:
                log = bodies(chunk.logs[index - chunk.start])
                tables.append(ObjectPaths().add((LOG, index), log, depth=3, skip=shared))
        values = {name: self._sendable(last.value, tables) for name, last in lasts.items()}
        return with_refs(values, tables, _without_graph, self._receiver.namespace)

    def _sendable(self, value: Any, tables: list[ObjectPaths]) -> Any:
        try:
            trial = with_refs([value], tables, _without_graph, self._receiver.namespace)
        except Exception:
            return NoValue.LOST
        can_pickle = Pickler(Discard(), self._receiver.tokens).can_pickle(trial)
        return value if can_pickle else NoValue.LOST


def _has_graph(obj: Any) -> bool:
    return objects.is_one_of(obj, "torch", "Tensor") and obj.grad_fn is not None


def _without_graph(obj: Any) -> Any:
    return obj.detach() if _has_graph(obj) else obj
