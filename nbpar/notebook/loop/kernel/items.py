"""The loop's items: drawn ahead for the workers, and kept so that the notebook uses its own."""

from __future__ import annotations

import ast
import copy
import io
import itertools
import types
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.carried_state import Reachable
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.iteration_log import CannotSplit, Conflict
from nbpar.notebook.loop.tracking import early_reads, object_refs, objects
from nbpar.notebook.loop.tracking.object_refs import ObjectPaths
from nbpar.notebook.loop.tracking.snapshot import Snapshot, same
from nbpar.notebook.source import Source
from nbpar.runtime.run.chunking import Chunk, Feed
from nbpar.transfer.objects.type_checks import is_dataset
from nbpar.transfer.sender import Sender

from .refusals import refusal

_BARS = syntax.words("tqdm tqdm_notebook")
#: Calls that give the same items again, and do nothing else.
_REPEATABLE = _BARS | syntax.words(
    "enumerate zip range len reversed sorted list tuple iter items keys values iterrows "
    "itertuples product combinations permutations pairwise islice ndindex ndenumerate "
    "flatten ravel"
)
_ARRAYS = ("numpy", "ndarray flatiter"), ("torch", "Tensor"), ("pandas", "Series Index DataFrame")
#: These give their items in bulk at no risk, if what they are made of is inert.
_QUICK = syntax.words("enumerate zip dict dict_keys dict_values dict_items set str")
_END = object()
#: How many items of an `enumerate` or the like are listed at once.
_LISTED = 1 << 18


def is_repeatable(node: ast.expr, namespace: dict[str, Any]) -> bool:
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call))
    values = [namespace.get(name) for name in syntax.reads(node)]
    return all(syntax.callee(call) in _REPEATABLE for call in calls) and not any(
        isinstance(v, Iterator) or (callable(v) and objects.is_users(v)) for v in values
    )


def again(source: Source, node: ast.expr, namespace: dict[str, Any]) -> Any:
    """The value of a repeatable expression, without its progress bars."""
    bare = ast.Expression(_WithoutBars().visit(copy.deepcopy(node)))
    return eval(source.compile(bare), namespace)


class _WithoutBars(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return node.args[0] if syntax.callee(node) in _BARS and node.args else node


def _is_in_memory(value: Any) -> bool:
    """Whether drawing items only reads what is already in memory."""
    kind = type(value)
    if kind.__module__ not in ("builtins", "itertools", "collections"):
        return any(objects.is_a(value, *kinds) for kinds in _ARRAYS)
    if kind in (types.GeneratorType, map, filter) or kind.__name__ == "callable_iterator":
        return False
    if not isinstance(value, Iterator):
        return True
    inside = objects.walk(objects.held(value), 2, lambda obj: not isinstance(obj, tuple))
    return all(
        _is_in_memory(p) and not callable(p)
        for p in inside
        if isinstance(p, Iterator) or callable(p)
    )


def _is_simple_sequence(value: Any) -> bool:
    return type(value) is range or (type(value) in (list, tuple) and objects.is_simple(value))


def _reads_on(part: Any) -> bool:
    """Whether this may take its values from the loop's own source, as a `groupby` group does."""
    return isinstance(part, Iterator) and not isinstance(part, io.IOBase)


class _LoopFeed(Feed):
    def __init__(self, items: Iterable[Any], drawn: dict[int, Any], *, in_memory: bool) -> None:
        super().__init__([items])
        self._drawn_items, self._in_memory = drawn, in_memory

    def take(self, most: int, sender: Sender) -> Chunk | None:
        if self.sliceable or self.exhausted or not self._in_memory:
            return super().take(most, sender)
        items: list[Any] = []  # Drawing one does not refill another, so they are pickled together.
        try:
            items.extend(itertools.islice(self.items, most))
        except Exception as error:
            self.error = error
        chunk = Chunk(self.drawn, items)
        self.drawn, self.exhausted = chunk.end, len(items) < most
        return chunk if items else None

    def name(self, index: int, item: Any) -> str:
        """By its own value, and not by what travels in its place."""
        return super().name(index, self._drawn_items.get(index, item))


class LoopItems:
    def __init__(self, plan: Plan, value: Any, namespace: dict[str, Any]) -> None:
        self._plan, self._namespace = plan, namespace
        #: A progress bar around the whole source counts finished iterations, not drawn items.
        self.bar = value if objects.is_a(value, "tqdm.std", "tqdm") else None
        value = self.value = value.iterable if self.bar is not None else value
        self.in_memory = _is_in_memory(value)
        #: When the loop writes to what it iterates over: the items as a serial loop meets them.
        self.serial_items: Iterator[Any] | None = None
        self.dataset: Any = None
        self._sequence: Sequence[Any] | None = None
        self._drawn: dict[int, Any] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._shared: ObjectPaths | None = None
        self._count = 0
        self._failure: Exception | None = None
        simple = _is_simple_sequence(value)
        self._reachable = (
            Reachable([value] if type(value) is list else [])
            if simple
            else Reachable.of(value, namespace)
        )
        self._names = plan.analysis.through(self._reachable.reads | self._reachable.sets)
        self._source: Iterator[Any] = iter(())
        program = plan.programs.workers
        sent = {*program.sent, *(self._names - program.absent if self.in_memory else ())}
        self.program = program._replace(sent=tuple(sorted(sent & namespace.keys())))
        reached = (
            obj for name in self.program.sent for obj in plan.analysis.reachable(name).objects
        )
        sets = [obj for obj in reached if isinstance(obj, (set, frozenset))]
        self.members = [m for s in sets for m in s if objects.nature(type(m)) == objects.PLAIN]
        ahead = self._look_ahead()
        if not self.in_memory and ahead is value and is_dataset(value):
            self.dataset, ahead = value, range(len(value))
        elif (
            self.in_memory
            and self.serial_items is None
            and type(ahead).__name__ in _QUICK
            and self._is_own()
        ):
            rest = iter(ahead)
            ahead = list(itertools.islice(rest, _LISTED))
            ahead = itertools.chain(ahead, rest) if len(ahead) == _LISTED else ahead
        if simple or (ahead is not value and _is_simple_sequence(ahead)):
            self._sequence = ahead
        else:
            self._source = iter(ahead)
        self._drawing = self._draw()
        drawing = self._drawing if self._sequence is None else ahead
        self.feed = _LoopFeed(drawing, self._drawn, in_memory=self.in_memory)
        if self.feed.length is None and isinstance(ahead, Sized):
            self.feed.length = _length(ahead)
        self._side_effects = self._watch_source()
        if self.are_simple and self.dataset is None:
            # The notebook can bind the loop variables by itself.
            rest_of = tuple(n for n in program.temporaries if n not in plan.programs.item_names)
            self.program = self.program._replace(simple_items=True, temporaries=rest_of)

    def _is_own(self) -> bool:
        """Whether listing the items ahead of time cannot fail, and takes them from nobody."""
        loop = self._plan.loop
        strict = any(isinstance(node, ast.keyword) for node in ast.walk(loop.iter))
        return (
            not strict
            and not self._plan.outline.breaks
            and is_repeatable(loop.iter, self._namespace)
        )

    @property
    def are_simple(self) -> bool:
        return self._sequence is not None and self.serial_items is None

    def _refuse(self, problem: str, remedy: str) -> Exception:
        return refusal(self._plan.source, self._plan.loop.lineno, problem, remedy)

    def _look_ahead(self) -> Any:
        """What to draw from, before the iterations have run."""
        plan, value = self._plan, self.value
        analysis, expression = plan.analysis, plan.loop.iter
        listed = "If the items do not depend on the loop, put them in a list before it."
        if not self.in_memory:
            for name in sorted(self._names & (analysis.carried.keys() | analysis.bound)):
                if name in analysis.bound or name in analysis.mutated:
                    raise self._refuse(
                        f"its items depend on `{name}`, which the loop changes", listed
                    )
            setters = (analysis.reachable(name).sets for name in self._names)
            if names := self._reachable.sets.union(*setters) & analysis.used:
                raise self._refuse(
                    f"drawing an item sets `{min(names)}`, which the loop reads", listed
                )
        if plan.outline.breaks:
            for name in sorted(syntax.reads(expression)):
                held = self._namespace.get(name)
                if isinstance(held, Iterator) and any(o is held for o in self._reachable.objects):
                    problem = (
                        f"items would be taken from `{name}` beyond the `break`, and be lost to it"
                    )
                    raise self._refuse(
                        problem, "Make the iterator in the `for` line itself, or use a list."
                    )
        written = [n for n, land in analysis.mutated.items() if land.meets(self._reachable.objects)]
        if not written and self.in_memory:
            # A function that runs in the notebook may write to whatever it can reach.
            reached = analysis.through(
                n for s in plan.split.serial_calls for n in syntax.reads(s.call)
            )
            held = {id(obj) for obj in self._reachable.objects if objects.is_data(obj)}
            written = [n for n in sorted(reached) if id(self._namespace.get(n)) in held]
            written = [n for n in written if n not in analysis.bound]
        if not written:
            return value
        if isinstance(value, Iterator) and is_repeatable(expression, self._namespace):
            ahead = list(again(plan.source, expression, self._namespace))
        elif self.in_memory and not isinstance(value, Iterator):
            ahead = list(value)
        else:
            raise self._refuse(
                f"its items come from `{written[0]}`, which the loop changes", listed
            )
        for name in plan.split.late.intersection(written):
            parts = objects.walk(ahead, stop=objects.is_sealed)
            if analysis.mutated[name].meets([p for p in parts if early_reads.can_go_stale(p)]):
                problem = f"the item is part of `{name}`, and is used again after the loop writes to `{name}`"
                raise self._refuse(problem, f"Write to `{name}` at the end of the body.")
        self.serial_items, self._written, self.in_memory = iter(value), written[0], True
        return ahead

    def _watch_source(self) -> Snapshot:
        """What a generator could change that the workers read, or that a `break` should spare."""
        snapshot, analysis = Snapshot(), self._plan.analysis
        self._set_by_source: dict[str, Any] = {}
        if self.in_memory or self.dataset is not None:
            return snapshot
        named = {name: analysis.reachable(name).objects for name in self._names}
        within = {id(obj) for found in (self._reachable.objects, *named.values()) for obj in found}
        for name in self.program.sent:
            for obj in analysis.reachable(name).objects:
                if id(obj) in within and objects.is_data(obj) and name not in analysis.private:
                    snapshot.add(name, obj)
        if self._plan.outline.breaks:
            for name in self._names & self._namespace.keys():
                snapshot.add(name, self._namespace[name])
            sets = self._reachable.sets.union(
                *(analysis.reachable(name).sets for name in self._names)
            )
            self._set_by_source = {name: self._namespace.get(name) for name in sets}
        return snapshot

    def check_source(self) -> None:
        names = [change.label for change in self._side_effects.changes(caches=True)]
        names += [n for n, v in self._set_by_source.items() if not same(v, self._namespace.get(n))]
        if names:
            problem = f"drawing an item changes `{names[0]}`, and items are drawn ahead of the loop"
            raise Conflict(problem, "Put the items in a list before the loop, or drop --loop.")

    @property
    def shared(self) -> ObjectPaths:
        if self._shared is None:
            self._shared = ObjectPaths()
            for name in self.program.sent:
                if name not in self.program.private:
                    self._shared.add(name, self._namespace[name])
            self._shared.add(object_refs.MEMBERS, self.members)
        return self._shared

    def _draw(self) -> Generator[Any, None, None]:
        while True:
            try:
                item = next(self._source)
            except StopIteration:
                return
            except Exception as error:
                self._failure = error
                raise
            parts = item if type(item) is tuple else (item,)
            if isinstance(self.value, Iterator) and any(map(_reads_on, parts)):
                raise Conflict(
                    "an item is itself an iterator, which drawing the next item may empty",
                    "List each one first, as in [(k, list(g)) for k, g in groupby(...)].",
                )
            index, self._count = self._count, self._count + 1
            self._drawn[index] = item
            if not objects.is_simple((item,)):
                if any(objects.is_a(part, "matplotlib.artist", "Artist") for part in parts):
                    raise CannotSplit("", "its items are parts of a figure")
                snapshot = self._snapshots[index] = Snapshot(self.shared).add("the item", item)
                if not snapshot.is_whole:
                    item = object_refs.detach([item], [self.shared])[0]
            yield item

    def __getitem__(self, index: int) -> Any:
        return self._drawn[index] if self._sequence is None else self._sequence[index]

    def first_kept(self, last: int) -> int:
        return 0 if self.in_memory else last

    def confirm(self, index: int, *, used: bool, writing: bool) -> None:
        """Raises unless the item is what a serial loop would get at this point.

        ``used`` says whether the notebook's part refers to it, and ``writing`` whether that
        part may have changed an item.
        """
        if not self.in_memory:
            self._drawn.pop(index - 1, None)
        snapshot = self._snapshots.get(index)
        if snapshot and snapshot.changes():
            if self.in_memory:
                raise CannotSplit("", "an earlier iteration changes this iteration's item")
            if used or writing:
                raise _refilled()
        if self.serial_items is not None:
            try:
                item = next(self.serial_items, _END)
            except Exception as error:
                self.serial_items = _failing(error)
                raise CannotSplit("", "it changes what it iterates over") from None
            if not _alike(self[index], item):
                self.serial_items = itertools.chain(
                    [] if item is _END else [item], self.serial_items
                )
                problem = f"an earlier iteration changes an item of `{self._written}`"
                raise CannotSplit(self._written, problem)
        self._snapshots.pop(index, None)

    def rest(self, start: int) -> Iterator[Any]:
        """The items from ``start`` on, for running the loop in the notebook."""
        if self.serial_items is not None:
            return self.serial_items
        if self._sequence is not None:
            rest = iter(self._sequence[start:])
            return rest if self.dataset is None else map(self.dataset.__getitem__, rest)
        if not self.in_memory and any(
            w.changes() for at, w in self._snapshots.items() if at >= start
        ):
            raise _refilled()
        drawn = [self._drawn[index] for index in range(start, self._count)]
        return itertools.chain(drawn, _failing(self._failure) if self._failure else self._source)

    def close(self) -> None:
        self._drawing.close()  # Its frame would keep the items alive until a collection.
        if self.bar is not None:
            self.bar.close()

    def taken_beyond(self, count: int) -> int:
        """How many more items than ``count`` an iterator has given up."""
        return max(0, self._count - count) if isinstance(self.value, Iterator) else 0


def _refilled() -> Conflict:
    return Conflict(
        "an item was changed after it was drawn, as by an iterator that refills one object",
        "Yield a copy of each item.",
    )


def _failing(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _length(sized: Sized) -> int | None:
    try:
        return len(sized)
    except (TypeError, OverflowError):  # A DataLoader has one only if its dataset does.
        return None


def _alike(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, tuple):
        return len(old) == len(new) and all(map(_alike, old, new))
    if type(old).__name__ != type(new).__name__:  # itertuples makes its class anew
        return False
    return old is new or early_reads.value_digest(old) == early_reads.value_digest(new)
