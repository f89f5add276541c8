"""This module keeps a loop's finished chunks, in case the loop stops and is resumed.

They are kept as pickles, since the kernel's program may change the values in a log. An object that
the notebook had before the loop is kept as its path, because the cell may make it again.
"""

import contextlib
import io
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbpar.notebook.loop.iteration_log import ChunkResult, IterationLog, LogEvent
from nbpar.notebook.loop.tracking.object_refs import ObjectPath, as_view, base_of
from nbpar.transfer.objects.type_checks import ATOMS
from .worker_files import WorkerFiles

#: This many bytes are kept of the chunks that have already taken effect.
_BUDGET = 128 << 20


class _Kept(NamedTuple):
    #: This is the chunk without its logs, which are in `pickled`, with these functions and classes.
    result: ChunkResult
    pickled: bytes = b""
    code: tuple[Any, ...] = ()
    #: These are the indices of the items that the logs refer to.
    items: frozenset[int] = frozenset()


class _TooLarge(Exception):
    pass


class _Sink(io.BytesIO):
    room = 0.0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.room:
            raise _TooLarge
        return super().write(data)


class _Pickler(pickle.Pickler):
    def __init__(self, sink: _Sink, found: dict[int, tuple[Any, ObjectPath]]) -> None:
        super().__init__(sink, 5)
        self._found, self.code, self.items = found, list[Any](), set[int]()

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in ATOMS:
            return None
        if known := self._found.get(id(obj)):
            self.code.append(path := known[1])
            if path[0][0] == "item":
                self.items.add(path[0][1])
        elif isinstance(obj, (type, types.FunctionType)):
            self.code.append(obj)
        else:
            return None
        return len(self.code) - 1

    def reducer_override(self, obj: Any) -> Any:
        base = base_of(obj)
        return as_view(obj, base, base).__reduce__() if id(base) in self._found else NotImplemented


def _is_failed(log: Any) -> bool:
    entries = log.entries if type(log) is IterationLog else log
    return bool(entries) and type(entries[0]) is LogEvent and entries[0].kind == "failed"


def _finished_parts(start: int, result: ChunkResult) -> Iterator[tuple[int, ChunkResult]]:
    """Yield the runs of iterations that neither failed nor ended the loop."""
    if result.logs is None or not (result.ends or any(map(_is_failed, result.logs))):
        yield start, result
    elif not result.copy_states:  # Nobody knows what state the copies were in partway.
        logs, begin = result.logs[: result.done - result.ends], 0
        for end in [*(at for at, log in enumerate(logs) if _is_failed(log)), len(logs)]:
            opened = [each for each in result.opened if begin <= each[2] - start < end]
            part = result._replace(done=end - begin, logs=logs[begin:end], opened=opened)
            yield start + begin, part._replace(ends=False, small_values=None)
            begin = end + 1


class FinishedChunks:
    """This has the chunks by their first index."""

    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}
        self._room = _BUDGET
        self.files = WorkerFiles()

    def ranges(self) -> dict[int, int]:
        """Return the chunks' ends by their starts."""
        return {start: start + kept.result.done for start, kept in sorted(self._kept.items())}

    def items_used(self) -> set[int]:
        return {index for kept in self._kept.values() for index in kept.items}

    def keep(
        self,
        start: int,
        result: ChunkResult,
        found: dict[int, tuple[Any, ObjectPath]],
        *,
        always: bool = False,
    ) -> None:
        """Keep a chunk if there is room. ``found`` has the notebook's objects and their paths."""
        for at, part in _finished_parts(start, result):
            if at not in self._kept:
                self.files.note_chunk(at, part)
            if not part.done or at in self._kept or (self._room <= 0 and not always):
                continue
            sink = _Sink()
            sink.room = float("inf") if always else self._room
            with contextlib.suppress(Exception):  # Then it is computed again.
                if part.logs is None:
                    pickle.dump(part.values, sink, 5)
                    self._kept[at] = _Kept(part._replace(values=()), sink.getvalue())
                else:
                    (pickler := _Pickler(sink, found)).dump(part.logs)
                    held = sink.getvalue(), tuple(pickler.code), frozenset(pickler.items)
                    self._kept[at] = _Kept(part._replace(logs=[]), *held)
            self._room -= sink.tell()

    def drop(self, start: int, end: float) -> None:
        """Drop the chunks that have any of the iterations from ``start`` up to ``end``."""
        for at, kept in list(self._kept.items()):
            if at < end and at + kept.result.done > start:
                del self._kept[at]

    def load(self, start: int, find: Callable[[ObjectPath], Any]) -> ChunkResult:
        kept = self._kept[start]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return find(obj) if type(obj := kept.code[number]) is tuple else obj

        loaded = Unpickler(io.BytesIO(kept.pickled)).load()
        return kept.result._replace(**{"values" if kept.result.logs is None else "logs": loaded})
