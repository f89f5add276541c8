"""One worker's part in one run: it loads the task, and calls it on each chunk's items."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from nbpar.errors import add_note
from nbpar.runtime.common import current_rank
from nbpar.runtime.common.hooks import Setup, TaskHooks, hooks_of
from nbpar.runtime.common.protocol import Begin, Failure, Kind, Message, Order, Outcome, Stage
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.status_page import CANCEL, ITEM, STAGE, StatusPage
from nbpar.runtime.sync.seeds import Seeder
from nbpar.system import descriptors
from nbpar.transfer.code.variables import ATOMS
from nbpar.transfer.mutations import Baseline, fingerprint
from nbpar.transfer.payload import Payload
from nbpar.transfer.receiver import Receiver
from nbpar.transfer.reducers.tracebacks import frames_of
from nbpar.transfer.worker_globals import WorkerGlobals

from . import forwarding

_Errors = list[tuple[int, Stage, BaseException]]


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


class WorkerRun:
    def __init__(self, begin: Begin, namespace: dict[str, Any], status: StatusPage) -> None:
        self.begin = begin
        self.fields = status.fields
        self.receiver = Receiver(namespace, remote=bool(begin.host), isolated=begin.isolated)
        self.seeder = Seeder(begin.seed, self.receiver.generators, split=not begin.ranked)
        self.seed_items = begin.seed is not None and not begin.ranked
        self.function: Any = None
        self.hooks = TaskHooks()
        self.baseline: Baseline | None = None
        self.items_changed: bool | None = False if begin.ranked else None
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(lambda: self.receiver.close(STATE.kept.classes))
        STATE.run.globals = WorkerGlobals(self.receiver, begin.starter)
        self.cleanup.callback(setattr, STATE.run, "globals", None)
        world = (begin.rank, begin.size) if begin.ranked else (0, 1)
        self.cleanup.enter_context(
            current_rank.acting_as(current_rank.RankInfo(*world, begin.size, begin.host))
        )

    def load(self, payload: Payload) -> None:
        _, self.function = self.receiver.define(payload)
        self.hooks = hooks_of(self.function)
        self.hooks.fields = self.fields
        if self.hooks is self.function:
            self.items_changed = False
        if self.hooks.loses_writes:
            self.baseline = Baseline(self.receiver)
        self.seeder.start(self.begin.rank)
        self.seeder.adopt_new()
        self.hooks.arrive(self.receiver, self.cleanup)

    def run(self, order: Order, payloads: Sequence[Payload]) -> Message:
        began = time.perf_counter()
        self.fields[ITEM] = order.start
        self.fields[STAGE] = Stage.LOADING
        try:
            items = self._open(order, payloads)
        except BaseException as error:
            return self._reply(0, 0.0, None, [(order.start, Stage.LOADING, error)])
        # A function that returns nothing may be meant to change its items. One tells.
        telling = self.items_changed is None and type(items[0]) not in ATOMS
        before = fingerprint(items[0]) if telling else None
        results, errors = self._call_each(items, order)
        if self.items_changed is None:
            silent = before is not None and results[0] is None and not errors
            self.items_changed = silent and fingerprint(items[0]) not in (before, None)
        del items
        self.fields[ITEM] = order.start + max(0, len(results) - 1)
        self.fields[STAGE] = Stage.RETURNING
        self.hooks.seal(results)
        payload = self._pack_results(results, order.start, errors)
        return self._reply(len(results), time.perf_counter() - began, payload, errors)

    def _open(self, order: Order, payloads: Sequence[Payload]) -> Any:
        for payload in payloads[: order.definitions]:
            if isinstance(setup := self.receiver.define(payload), Setup):
                self.function = functools.partial(setup.call, self.function, self.cleanup)
            self.seeder.adopt_new()
        items, *snapshots = map(self.receiver.unpack, payloads[order.definitions :])
        for at, item in zip(order.snapshots, snapshots, strict=True):
            items[at] = item
        return items

    def _call_each(self, items: Any, order: Order) -> tuple[list[Any], _Errors]:
        results: list[Any] = []
        errors: _Errors = []
        fields, chores, clock = self.fields, forwarding.after_item, time.perf_counter
        function = self.hooks.begin(order.start) or self.function
        seed = self.seeder.start if self.seed_items and order.start >= 0 else None
        deadline = clock() + order.budget
        fields[STAGE] = Stage.RUNNING
        for index, item in enumerate(items, order.start):
            # Note the item before looking at the clock. A notebook that sees the same item once
            # the budget is spent then knows that no later one will start, and can hand them out.
            fields[ITEM] = index
            if (clock() > deadline or fields[CANCEL]) and results:
                break
            try:
                if seed:
                    seed(index)
                result = function(item)
                while chores:
                    chores.pop()()
            except BaseException as error:
                _leave_if_forked(error)
                errors.append((index, Stage.RUNNING, error))
                results.append(None)
                if not order.keep_going:
                    break
            else:
                results.append(result)
        return results, errors

    def _pack_results(self, results: list[Any], start: int, errors: _Errors) -> Payload | None:
        try:
            return self.receiver.pack(results, "the result")
        except BaseException as error:
            together = error
        found = len(errors)
        for at, result in enumerate(results):
            try:
                self.receiver.pack([result], "the result")
            except BaseException as error:
                errors.append((start + at, Stage.RETURNING, error))
                results[at] = None
        if len(errors) > found:
            return self._pack_results(results, start, errors)
        errors[:] = [(start + at, Stage.RETURNING, together) for at in range(len(results))]
        return None

    def _reply(
        self, done: int, seconds: float, results: Payload | None, errors: _Errors
    ) -> Message:
        payloads = [results or self.receiver.pack([None] * done, "")]
        failures = [self.describe(*error, payloads) for error in errors]
        errors.clear()  # Their frames hold this list, and the data.
        return Message(
            Kind.RESULTS, Outcome(done, seconds, failures, self.hooks.chunk_overhead), payloads
        )

    def describe(
        self, item: int, stage: Stage, error: BaseException, payloads: list[Payload]
    ) -> Failure:
        text = _text_of(error)
        if getattr(error, "errno", None) == errno.EMFILE or "Too many open files" in text:
            add_note(error, descriptors.census())  # now, while the frames still hold the leak
        before = len(payloads)
        with contextlib.suppress(BaseException):
            payloads.append(self.receiver.pack(error, "the exception"))
        name, sent = type(error).__name__, len(payloads) > before
        return Failure(item, int(stage), name, text, frames_of(error), sent)

    def close(self) -> None:
        self.function, self.baseline, self.hooks = None, None, TaskHooks()
        self.cleanup.close()

    def findings(self) -> tuple[set[str], set[str], set[str]]:
        changed = self.baseline.changed() if self.baseline else (set[str](), set[str]())
        return *changed, set() if self.seed_items else self.seeder.drawn()


is_forked_copy: list[bool] = []


def _leave_if_forked(error: BaseException | None = None) -> None:
    """A child that the user's code forked must not carry on as the worker."""
    if is_forked_copy:
        code = error.code if isinstance(error, SystemExit) else error
        if error is not None and not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        forwarding.flush()
        os._exit(code if isinstance(code, int) else code is not None)


def mark_forked() -> None:
    is_forked_copy.append(True)
    forwarding.after_item.append(_leave_if_forked)
