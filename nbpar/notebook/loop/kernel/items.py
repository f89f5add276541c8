"""This module feeds a loop's items to the workers, and keeps them so the kernel can use its own."""

import ast
import contextlib
import functools
import io
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.iterables import is_repeatable
from nbpar.notebook.loop.analysis.values import is_progress_bar
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit, Conflict
from nbpar.notebook.loop.iteration_log import Drained
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.early_reads import value_digest
from nbpar.notebook.loop.tracking.object_refs import MEMBERS, ObjectPaths, with_refs
from nbpar.notebook.loop.tracking.snapshot import MISSING, Snapshot
from nbpar.runtime.run.feed import Feed
from nbpar.transfer.objects.type_checks import is_dataset
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers.base import Discard
from .lookahead import Lookahead

#: If these types read only from memory, this many of their items can safely be listed at once.
_LISTABLE = syntax.words("enumerate zip dict dict_keys dict_values dict_items set str")
_MOST_LISTED = 1 << 18


class _LoopFeed(Feed):
    def __init__(self, items: Iterable[Any], drawn: dict[int, Any], *, in_memory: bool) -> None:
        super().__init__([items])
        self._drawn_items = drawn
        self.packs_together = in_memory  # Drawing one such item does not refill another.

    def name(self, index: int, item: Any) -> str:
        """Describe an item by its own value, and not by what travels in its place."""
        return super().name(index, self._drawn_items.get(index, item))


def _sendable(members: list[Any]) -> list[Any]:
    """Leave out the members of sets that a library drops when it pickles the object around them."""
    samples = {type(member): member for member in members}
    librarys = [kind for kind in samples if not objects.is_users(kind)]
    dropped = {kind for kind in librarys if not Pickler(Discard()).can_pickle(samples[kind])}
    return [member for member in members if type(member) not in dropped]


class LoopItems:
    """This is the items of one run of a loop, and the workers' program as fitted to them."""

    def __init__(self, plan: Plan, value: Any) -> None:
        self._plan, program = plan, plan.programs.worker
        #: A progress bar around the whole iterable counts finished iterations, not drawn items.
        self.bar = value if is_progress_bar(value) else None
        value = self.value = value.iterable if self.bar is not None else value
        simple = _is_simple_sequence(value)
        lookahead = self.lookahead = Lookahead(plan, value, simple=simple)
        sent = {*program.sent, *(lookahead.names - program.absent if lookahead.in_memory else ())}
        self.program = program._replace(sent=tuple(sorted(sent & plan.namespace.keys())))
        #: No path leads into a set, so the members of the sets that are sent are also sent here.
        reached = plan.analysis.objects_of(self.program.sent)
        members = (m for obj in reached if isinstance(obj, (set, frozenset)) for m in obj)
        self.members = _sendable([m for m in members if objects.nature(type(m)) == objects.PLAIN])
        #: If the loop writes to its iterable, this gives the items as a serial loop meets them.
        self.serial_items: Iterator[Any] | None = iter(value) if lookahead.written else None
        self.in_memory = lookahead.in_memory or bool(lookahead.written)
        #: If this is set, the items are indices into it.
        self.dataset: Any = value if not self.in_memory and is_dataset(value) else None
        ahead = self._listed(lookahead.items) if self.dataset is None else range(len(value))
        simple = simple or (ahead is not value and _is_simple_sequence(ahead))
        #: Simple items stay in their sequence. All others are drawn from `_source` into `_drawn`.
        self._sequence: Sequence[Any] | None = ahead if simple else None
        self._source: Iterator[Any] = iter(() if simple else ahead)
        self._drawn: dict[int, Any] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._failure: Exception | None = None
        self._count, self._drawing = 0, self._draw()
        drawing = ahead if simple else self._drawing
        self.feed = _LoopFeed(drawing, self._drawn, in_memory=self.in_memory)
        if self.feed.length is None and isinstance(ahead, Sized):
            # A DataLoader has a length only if its dataset does.
            with contextlib.suppress(TypeError, OverflowError):
                self.feed.length = len(ahead)
        if not self.in_memory and self.dataset is None:
            lookahead.watch_side_effects(self.program.sent)
        self.are_simple = simple and self.serial_items is None
        if self.are_simple and self.dataset is None:  # The kernel can bind the loop variables.
            others = tuple(n for n in program.temporaries if n not in plan.programs.item_names)
            self.program = self.program._replace(simple_items=True, temporaries=others)

    def _listed(self, items: Any) -> Any:
        """List the items for speed, if that cannot fail and takes them from nobody."""
        plan, node = self._plan, self._plan.loop.iter
        if not self.in_memory or type(items).__name__ not in _LISTABLE or plan.outline.breaks:
            return items
        may_be_strict = any(isinstance(part, ast.keyword) for part in ast.walk(node))
        if may_be_strict or not is_repeatable(node, plan.namespace):
            return items
        first = list(itertools.islice(rest := iter(items), _MOST_LISTED))
        return itertools.chain(first, rest) if len(first) == _MOST_LISTED else first

    @functools.cached_property
    def _shared(self) -> ObjectPaths:
        """Return the paths to the objects that the workers have too."""
        shared = ObjectPaths()
        for name in self.program.sent:
            if name not in self.program.private:
                shared.add(name, self._plan.namespace[name])
        return shared.add(MEMBERS, self.members)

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
            if isinstance(self.value, Iterator) and any(map(_is_lazy, parts)):
                raise Conflict(
                    "an item is itself an iterator, which drawing the next item may empty",
                    "List each one first, as in [(k, list(g)) for k, g in groupby(...)].",
                )
            index, self._count = self._count, self._count + 1
            self._drawn[index] = item
            if not objects.is_simple((item,)):
                if any(objects.is_one_of(part, "matplotlib.artist", "Artist") for part in parts):
                    raise CannotSplit("its items are parts of a figure")
                snapshot = self._snapshots[index] = Snapshot(self._shared).add("the item", item)
                if not snapshot.is_whole:
                    item = with_refs([item], [self._shared])[0]
            yield item

    def __getitem__(self, index: int) -> Any:
        return self._drawn[index] if self._sequence is None else self._sequence[index]

    def confirm(self, index: int, *, matters: bool) -> None:
        """Raise unless the item is what a serial loop would get at this point.

        An iterator may refill one object, unless that ``matters`` because the kernel uses the item.
        """
        if not self.in_memory:
            self._drawn.pop(index - 1, None)
        if (snapshot := self._snapshots.get(index)) and snapshot.changes():
            if self.in_memory:
                raise CannotSplit("an earlier iteration changes this iteration's item")
            if matters:
                raise _refilled()
        if self.serial_items is not None:
            try:
                item = next(self.serial_items, MISSING)
            except Exception as error:
                self.serial_items = iter(Drained([], error))
                raise CannotSplit("it changes what it iterates over") from None
            if not _alike(self[index], item):
                unused, name = [] if item is MISSING else [item], self.lookahead.written[0]
                self.serial_items = itertools.chain(unused, self.serial_items)
                raise CannotSplit(f"an earlier iteration changes an item of `{name}`", name=name)
        self._snapshots.pop(index, None)

    def rest(self, start: int) -> Iterator[Any]:
        """Return the items from ``start`` on, for running the loop in the kernel."""
        if self.serial_items is not None:
            return self.serial_items
        if self._sequence is not None:
            rest = iter(self._sequence[start:])
            return rest if self.dataset is None else map(self.dataset.__getitem__, rest)
        waiting = (snapshot for at, snapshot in self._snapshots.items() if at >= start)
        if not self.in_memory and any(snapshot.changes() for snapshot in waiting):
            raise _refilled()
        drawn = [self._drawn[index] for index in range(start, self._count)]
        return itertools.chain(Drained(drawn, self._failure), self._source)

    def close(self) -> None:
        self._drawing.close()  # Its frame would keep the items alive until a collection.
        if self.bar is not None:
            self.bar.close()

    def taken_beyond(self, count: int) -> int:
        """Return how many more items than ``count`` an iterator has given up."""
        return max(0, self._count - count) if isinstance(self.value, Iterator) else 0


def _is_simple_sequence(value: Any) -> bool:
    return type(value) is range or (type(value) in (list, tuple) and objects.is_simple(value))


def _is_lazy(part: Any) -> bool:
    """Return whether this may read from the loop's own iterable, as a `groupby` group does."""
    return isinstance(part, Iterator) and not isinstance(part, io.IOBase)


def _refilled() -> Conflict:
    problem = "an item was changed after it was drawn, as by an iterator that refills one object"
    return Conflict(problem, "Yield a copy of each item.")


def _alike(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, tuple):
        return len(old) == len(new) and all(map(_alike, old, new))
    if type(old).__name__ != type(new).__name__:  # `itertuples` makes its class anew each time.
        return False
    return old is new or value_digest(old) == value_digest(new)
