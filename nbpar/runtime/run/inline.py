"""``workers=0``: the same task in the notebook's own process, where debuggers work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from nbpar.errors import add_note
from nbpar.runtime.common import current_rank
from nbpar.runtime.common.import_hook import ImportHook
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.runtime.sync import seeds
from nbpar.runtime.sync.process_state import limited_threads
from nbpar.transfer.reducers import rng
from nbpar.transfer.sender import Sender

from . import reporter
from .chunking import Feed


class _Scope(dict[str, Any]):
    """A cell's top-level names. Writes go to the notebook too, where its functions look.

    The notebook's names are put back afterwards; these stay for `%debug`.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace

    def __getitem__(self, name: str) -> Any:
        return (self._namespace if self._namespace else dict(self))[name]

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._namespace[name] = value

    def __delitem__(self, name: str) -> None:
        self.pop(name, None)
        del self._namespace[name]

    def detach(self) -> None:
        self._namespace = {}


def _run_cell(cell: Cell, namespace: dict[str, Any]) -> Any:
    before, scope = dict(namespace), _Scope(namespace)
    try:
        return cell.execute(0, namespace, scope)
    finally:
        scope.detach()
        for name in namespace.keys() - before.keys():
            del namespace[name]
        namespace.update(before)


class Inline:
    def __init__(self, task: Task, options: Options, *, ranked: bool) -> None:
        self._task, self._options = task, options
        self._sender = Sender(task.namespace, None)
        self._seeder = None
        if options.seed is not None:
            if not ranked:
                task.define(self._sender)  # finds the generators that workers would reseed
            self._seeder = seeds.Seeder(options.seed, self._sender.generators, split=not ranked)
        if options.timeout:
            reporter.choose(quiet=options.quiet).hint("with 0 workers, the timeout does not apply.")

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """What a worker would have. The notebook gets its own back afterwards."""
        options = self._options
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                current_rank.acting_as(current_rank.current()._replace(rank=0, world_size=1))
            )
            if options.threads or self._seeder:
                stack.enter_context(limited_threads(options.thread_count))
            if self._seeder:
                stack.enter_context(seeds.preserved(self._sender.generators))
                stack.callback(ImportHook(rng.LIBRARIES, self._seeder.seed_library).remove)
                self._seeder.adopt_new()
            yield

    def seed(self, index: int) -> None:
        """Begin the random streams that a worker would have for this item."""
        if self._seeder:
            self._seeder.start(index)

    def call(self, index: int, item: Any) -> Any:
        self.seed(index)
        function = self._task.function
        return (
            _run_cell(function, self._task.namespace)
            if isinstance(function, Cell)
            else function(item)
        )

    def attempt(self, feed: Feed, index: int, item: Any, collect: bool, retries: int) -> Any:
        while True:
            try:
                return self.call(index, item)
            except Exception as error:
                retries -= 1
                if retries >= 0:
                    continue
                add_note(error, f"Raised on {feed.name(index, item)}.")
                if collect:
                    return error
                raise
