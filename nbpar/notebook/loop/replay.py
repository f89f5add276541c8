"""Feeds tapes to the notebook's program, one iteration after another."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from . import output, patches, twins
from .items import Items, Unrecoverable
from .plan import Plan
from .tape import Event, Obstacle, Record
from .watch import Watch, same

_SHAPES = 8


class Replay:
    """The generated code knows it as ``__run``."""

    def __init__(self, plan: Plan, items: Items, namespace: dict[str, Any]) -> None:
        self._plan, self._items, self._namespace = plan, items, namespace
        #: How many iterations have begun to take effect, and the last one's tape.
        self.begun = 0
        self.tape: list[Any] = []
        #: The last tape of each length, and so of each path through the body, with its index.
        #: A temporary that was stored there is the same object when it comes back.
        self.recent: dict[int, tuple[int, list[Any]]] = {}
        #: The last line that could have left the loop.
        self.break_line = 0
        #: The last exception that came from a tape.
        self.raised: BaseException | None = None
        self._at = 0
        self._exposed: list[tuple[Watch, int]] = []
        self._last_value = 0
        self._patched = self._worker_broke = False
        self._used: set[int] = set()
        self._roots = {**namespace, twins.DATASET: items.dataset, twins.MEMBERS: items.members}
        self._members: dict[int, Any] = {}
        #: The objects that the workers read, and that the notebook's part could get at.
        self._shared = Watch()
        self._fixed: dict[str, Any] = {}
        for name in plan.read_on_both_sides if plan.program.deep else ():
            self._shared.add(name, namespace[name], code=True)
            self._fixed[name] = namespace[name]

    def find(self, route: twins.Route) -> Any:
        key, plan = route[0], self._plan
        if key[0] == "tape":
            tape = dict(self.recent.values())[key[1]]
            root = [entry.body if type(entry) is Event else entry for entry in tape]
        elif isinstance(key, tuple):
            root = self._items[key[1]]
            self._used.add(key[1])
        else:
            root = self._roots[key]
        steady = isinstance(key, str) and key not in plan.split.peeked
        found = twins.follow(root, route[1:], self._members if steady else {})
        if steady and plan.program.deep:
            self._shared.add(key, found)
        return found

    def check_shared(self) -> None:
        names = [change.label for change in self._shared.changes(caches=True)]
        names += [n for n, v in self._fixed.items() if not same(v, self._namespace.get(n))]
        if names:
            raise Unrecoverable(
                f"its part in the notebook changed `{names[0]}`, which the workers read",
                "Store a copy, so that the carried state and what the workers read are apart.",
            )

    def takes(self, results: list[Any], eventful: bool) -> Iterator[Callable[[], Any]]:
        """For each iteration, the function that gives its next value."""
        if not eventful and self._items.are_simple:
            for tape in results:
                self.begun += 1
                if type(tape) is list:  # A tuple holds only atoms.
                    self.recent[len(tape) % _SHAPES] = self.begun - 1, tape
                yield iter(tape).__next__
            return
        for result in results:
            record = result if type(result) is Record else Record(result)
            self._begin(record)
            yield self._take
            self._finish()

    def _begin(self, record: Record) -> None:
        index, deep = self.begun, self._plan.program.deep
        for peek in record.peeks:
            if not peek.holds(self._namespace):
                problem = f"it reads an element of `{peek.name}` that an earlier iteration sets"
                raise Obstacle(peek.name, problem, "", False)
        if not all(map(patches.fits, record.patches)):
            raise Obstacle("", "it changes the shape or type of its item", "", False)
        self._items.confirm(index, used=index in self._used, writing=deep or self._patched)
        self._used.discard(index)
        self.begun, self.tape, self._at = index + 1, record.entries, 0
        self.recent[len(self.tape) % _SHAPES] = index, self.tape
        for patch in record.patches:
            patches.apply(patch)
            self._patched = True
        self._exposed = []
        if deep and record.exposed:
            values = [at for at, entry in enumerate(self.tape) if type(entry) is not Event]
            self._last_value = values[-1]
            self._exposed = [
                (Watch().add("", self.tape[at]), line) for at, line in record.exposed.items()
            ]

    def _take(self) -> Any:
        while True:
            entry = self.tape[self._at]
            self._at += 1
            if type(entry) is not Event:
                if self._exposed and self._at > self._last_value:
                    self._check_exposed()
                return entry
            self._play(entry)

    def _check_exposed(self) -> None:
        for watch, line in self._exposed:
            if watch.changes():
                raise Unrecoverable(
                    f"a value that line {line} passed to the notebook was changed there, "
                    "while the worker went on with its own copy",
                    "Finish changing the value before storing it.",
                )

    def _finish(self) -> None:
        while self._at < len(self.tape):
            self._at += 1
            # Values are left over after a `continue` that the notebook decided on.
            if type(entry := self.tape[self._at - 1]) is Event:
                self._play(entry)

    def _play(self, event: Event) -> None:
        if event.kind == "raise":
            self.raised = event.body
            raise event.body
        if event.kind == "lend":
            self._namespace.update(event.body)
        elif event.kind != "mark":
            output.play(event)

    # What the generated code calls.

    def breaking(self, line: int, by_worker: bool) -> None:
        """Called before each statement that may leave the loop."""
        self.break_line, self._worker_broke = line, by_worker

    def handling(self, line: int) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, (Unrecoverable, KeyboardInterrupt)) and error is not self.raised:
            raise error
        if error is not self.raised:
            raise Unrecoverable(
                f"the `except` on line {line} is for a {type(error).__name__} that was raised in "
                "the notebook, after the worker had gone on",
                "Move the statement that raised it out of the `try`.",
            ) from error

    def seek(self, mark: str) -> None:
        """A `finally` block runs even if the notebook left the `try` before the worker did."""
        for at in range(self._at, len(self.tape)):
            if self._is_mark(at, mark):
                self._at = at + 1
                return

    def _is_mark(self, at: int, mark: str) -> bool:
        entry = self.tape[at] if at < len(self.tape) else None
        return type(entry) is Event and entry.kind == "mark" and entry.body == mark

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Swallows the exception that the worker's context manager swallowed."""
        try:
            yield
        except BaseException as error:
            if error is not self.raised:
                raise
            at = self._at
            while at < len(self.tape) and getattr(self.tape[at], "kind", "") in output.KINDS:
                at += 1
            if not self._is_mark(at, "swallowed"):
                raise

    def after_break(self) -> None:
        """What a worker did on its way out of the loop, such as leaving a `with` block."""
        if self._worker_broke:
            self._finish()
