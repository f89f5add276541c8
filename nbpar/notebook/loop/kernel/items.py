"""This module feeds a loop's items to the workers, and keeps them so the kernel can use its own."""

import ast
import contextlib
import functools
import io
import itertools
from collections import deque
from collections.abc import Container, Generator, Iterator, Sequence, Sized
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.iterables import is_repeatable
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit, Conflict
from nbpar.notebook.loop.iteration_log import Drained
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.loop.tracking import objects, stand_ins
from nbpar.notebook.loop.tracking.digests import alike
from nbpar.notebook.loop.tracking.object_refs import MEMBERS, ObjectPaths, with_refs
from nbpar.notebook.loop.tracking.snapshot import MISSING, Snapshot
from nbpar.notebook.loop.tracking.values import is_progress_bar
from nbpar.transfer.objects.type_checks import is_dataset
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers.base import Discard
from .feed import LoopFeed
from .item_digests import ItemDigests
from .lookahead import Lookahead

#: If these types read only from memory, this many of their items can safely be listed at once.
_LISTABLE = syntax.words("enumerate zip dict dict_keys dict_values dict_items set str")
_MOST_LISTED = 1 << 18
#: If every worker needs all the items, they may have this many bytes.
_MOST_BYTES = 256 << 20


def _sendable(members: list[Any]) -> list[Any]:
    """Leave out the members of sets that a library drops when it pickles the object around them."""
    samples = {type(member): member for member in members}
    librarys = [kind for kind in samples if not objects.is_users(kind)]
    dropped = {kind for kind in librarys if not Pickler(Discard()).can_pickle(samples[kind])}
    return [member for member in members if type(member) not in dropped]


class LoopItems:
    """This is the items of one run of a loop, and the workers' program as fitted to them."""

    def __init__(self, plan: Plan, value: Any, program: WorkerProgram) -> None:
        self._plan = plan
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
        #: These have been drawn and made ready to send, but the feed has not yet taken them.
        self._ready: deque[Any] = deque()
        drawing = ahead if simple else self._feeding()
        self.feed = LoopFeed(drawing, self._drawn, in_memory=self.in_memory)
        self.digests = ItemDigests(ahead[:] if simple else self._drawn, self.dataset)
        if self.feed.length is None and isinstance(ahead, Sized):
            # A DataLoader has a length only if its dataset does.
            with contextlib.suppress(TypeError, OverflowError):
                self.feed.length = len(ahead)
        self.digests.length = self.feed.length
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
    def shared(self) -> ObjectPaths:
        """Return the paths to the objects that the workers have too."""
        shared = ObjectPaths()
        for name in self.program.sent:
            if name not in self.program.private and name not in self.program.copied:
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
            if not (is_simple := objects.is_simple((item,))):
                self.digests.shared = self.shared
            if not self.in_memory:
                self.digests.add_streamed(item)
            if not is_simple:
                snapshot = Snapshot(self.shared, figures=False).add("the item", item)
                self._snapshots[index] = snapshot
                if not snapshot.is_whole:
                    item = with_refs([item], [self.shared], stand_ins.for_figure_parts)[0]
            yield item

    def _feeding(self) -> Generator[Any, None, None]:
        while self._ready:
            yield self._ready.popleft()
        if self._failure:
            raise self._failure
        yield from self._drawing

    def draw_until(self, end: int, needed: Container[int], reused: dict[int, int]) -> int:
        """Draw the items before ``end`` now, and return how many there are.

        Of a stream's items in the ``reused`` ranges, only the ``needed`` and the last stay in memory.
        """
        if self._sequence is not None:
            return len(self._sequence[:end])
        spare = {at for start, stop in reused.items() for at in range(start, min(stop, end - 2))}
        with contextlib.suppress(Exception):  # The feed raises it again, in its turn.
            for item in itertools.islice(self._drawing, max(0, end - self._count)):
                index = self._count - 1
                self._ready.append(None if index in spare else item)
                if index in spare and index not in needed and not self.in_memory:
                    self._drawn[index] = None
                    self._snapshots.pop(index, None)
        return self._count

    def all_items(self) -> Sequence[Any] | None:
        """Return the items, if each worker needs them all in order to predict its copies."""
        copies = self.program.copies
        if not copies or not (copies.reads_item or copies.repeats):
            return None
        if self._sequence is not None and not (copies.reads_item and self.dataset is not None):
            return self._sequence
        room = (
            0
            if self._sequence or (self._plan.outline.breaks and not self.in_memory)
            else _MOST_BYTES
        )
        while room > 0 and self._count < _MOST_LISTED:
            count = self._count
            if self.draw_until(count + 1, (), {}) == count:
                items = list(self._drawn.values())
                if self.in_memory or not any(each.changes() for each in self._snapshots.values()):
                    return list(with_refs(items, [], stand_ins.for_figure_parts))
                break
            room -= objects.rough_size([self._drawn[count]])
        raise CannotSplit("each worker would need all of its items")

    def __getitem__(self, index: int) -> Any:
        return self._drawn[index] if self._sequence is None else self._sequence[index]

    def name(self, index: int) -> str:
        """Return what messages call an item."""
        item, target, hidden = self[index], self._plan.loop.target, self._plan.hidden
        names = [getattr(part, "id", "") for part in getattr(target, "elts", ())]
        if type(item) is tuple and len(names) == len(item):
            own = [part for name, part in zip(names, item, strict=True) if name not in hidden]
            if 0 < len(own) < len(item):  # The other parts were added when the loop was rewritten.
                item = own[0] if len(own) == 1 else tuple(own)
        return self.feed.name(index, item)

    def confirm(self, index: int, *, matters: bool, may_change: bool) -> None:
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
            if not alike(self[index], item):
                unused, name = [] if item is MISSING else [item], self.lookahead.written[0]
                self.serial_items = itertools.chain(unused, self.serial_items)
                raise CannotSplit(f"an earlier iteration changes an item of `{name}`", name=name)
        if self._snapshots.pop(index, None) and may_change:
            self.digests.note_change(index)

    def again(self) -> Any:
        """Return the iterable for another try, when no iteration has taken effect."""
        if not isinstance(self.value, Iterator):
            again = self.value
        elif self._sequence is not None and self.serial_items is None:
            again = self._sequence
        else:
            again = self.rest(0)
        if self.bar is None:
            return again
        self.bar.iterable = again
        return self.bar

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
        return itertools.chain(
            Drained(drawn, self._failure) if self._failure else drawn, self._source
        )

    def close(self, *, keep_bar: bool) -> None:
        self._drawing.close()  # Their frames would keep the items alive until a collection.
        if isinstance(self.feed.items, Generator):
            self.feed.items.close()
        if self.bar is not None and not keep_bar:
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
