"""The worker's loop."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import gc
import os
import pickle
import sys
import threading
import time
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from .. import system
from ..errors import add_note, warn
from ..system import descriptors
from ..transfer import Baseline, Parcel, Replica, generators, letters
from ..transfer.changes import fingerprint
from ..transfer.parcel import live_mappings
from ..transfer.tracebacks import frames_of
from ..transfer.variables import ATOMS
from ..watch import budget
from . import agreement, capture, freshness, handles, identity, protocol, settings, team
from .context import Adopter, Context
from .feed import Numbered
from .hooks import ON_IMPORT, Resident, Setup
from .imports import ImportHook
from .pool import POOL
from .protocol import Begin, Failure, Kind, Message, Order, Outcome, Report, Stage
from .seeds import Seeder
from .slot import CANCEL, ITEM, SHOWN, STAGE, Slot
from .tasks import Chunked
from .whereabouts import Whereabouts

#: By module: what a worker does to it, as soon as it is imported.
PATCHES = capture.PATCHES | budget.PATCHES | ON_IMPORT

_Errors = list[tuple[int, Stage, BaseException]]


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


class _Job:
    """One run, as a worker sees it."""

    def __init__(self, begin: Begin, namespace: dict[str, Any], slot: Slot) -> None:
        self.begin = begin
        self.fields = slot.fields
        self.replica = Replica(namespace, far=bool(begin.host), isolated=begin.isolated)
        self.seeder = Seeder(begin.seed, self.replica.generators, split=not begin.ranked)
        self.seed_items = begin.seed is not None and not begin.ranked
        self.function: Any = None
        self.baseline: Baseline | None = None
        self.items_changed: bool | None = False if begin.ranked else None
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self.replica.close)
        letters.households.append(letters.Household(self.replica, begin.starter))
        self.cleanup.callback(letters.households.clear)
        world = (begin.rank, begin.size) if begin.ranked else (0, 1)
        self.cleanup.enter_context(
            identity.acting_as(identity.Identity(*world, begin.size, begin.host))
        )

    def load(self, parcel: Parcel) -> None:
        _, self.function = self.replica.define(parcel)
        if isinstance(self.function, Numbered):
            self.function.fields = self.fields
        elif isinstance(self.function, Chunked):
            self.function.arrive(self.replica, self.cleanup)
        resident = isinstance(self.function, Resident)
        if not (resident or isinstance(self.function, Chunked)):
            self.baseline = Baseline(self.replica)
        self.seeder.start(self.begin.rank)
        self.seeder.adopt_new()
        if isinstance(self.function, (Resident, Numbered, Chunked)):
            self.items_changed = False
        if resident:
            self.function.settle()

    def run(self, order: Order, parcels: Sequence[Parcel]) -> Message:
        began = time.perf_counter()
        self.fields[ITEM] = order.start
        self.fields[STAGE] = Stage.LOADING
        try:
            items = self._open(order, parcels)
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
        if isinstance(self.function, (Chunked, Numbered)):
            self.function.seal(results)
        parcel = self._pack_results(results, order.start, errors)
        return self._reply(len(results), time.perf_counter() - began, parcel, errors)

    def _open(self, order: Order, parcels: Sequence[Parcel]) -> Any:
        for parcel in parcels[: order.definitions]:
            if isinstance(setup := self.replica.define(parcel), Setup):
                self.function = functools.partial(setup.call, self.function, self.cleanup)
            self.seeder.adopt_new()
        items, *snapshots = map(self.replica.unpack, parcels[order.definitions :])
        for at, item in zip(order.snapshots, snapshots, strict=True):
            items[at] = item
        return items

    def _call_each(self, items: Any, order: Order) -> tuple[list[Any], _Errors]:
        results: list[Any] = []
        errors: _Errors = []
        fields, function, chores, clock = (
            self.fields,
            self.function,
            capture.after_item,
            time.perf_counter,
        )
        if isinstance(function, Chunked):
            function = function.begin(order.start)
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

    def _pack_results(self, results: list[Any], start: int, errors: _Errors) -> Parcel | None:
        try:
            return self.replica.pack(results, "the result")
        except BaseException as error:
            together = error
        found = len(errors)
        for at, result in enumerate(results):
            try:
                self.replica.pack([result], "the result")
            except BaseException as error:
                errors.append((start + at, Stage.RETURNING, error))
                results[at] = None
        if len(errors) > found:
            return self._pack_results(results, start, errors)
        errors[:] = [(start + at, Stage.RETURNING, together) for at in range(len(results))]
        return None

    def _reply(self, done: int, seconds: float, results: Parcel | None, errors: _Errors) -> Message:
        parcels = [results or self.replica.pack([None] * done, "")]
        failures = [self.describe(*error, parcels) for error in errors]
        errors.clear()  # Their frames hold this list, and the data.
        toll = self.function.toll if isinstance(self.function, Chunked) else 0.0
        return Message(Kind.RESULTS, Outcome(done, seconds, failures, toll), parcels)

    def describe(
        self, item: int, stage: Stage, error: BaseException, parcels: list[Parcel]
    ) -> Failure:
        text = _text_of(error)
        if getattr(error, "errno", None) == errno.EMFILE or "Too many open files" in text:
            add_note(error, descriptors.census())  # now, while the frames still hold the leak
        before = len(parcels)
        with contextlib.suppress(BaseException):
            parcels.append(self.replica.pack(error, "the exception"))
        name, sent = type(error).__name__, len(parcels) > before
        return Failure(item, int(stage), name, text, frames_of(error), sent)

    def findings(self) -> tuple[set[str], set[str], set[str]]:
        changed = self.baseline.changed() if self.baseline else (set[str](), set[str]())
        return *changed, set() if self.seed_items else self.seeder.drawn()


_is_forked_copy: list[bool] = []


def _leave_if_forked(error: BaseException | None = None) -> None:
    """A child that the user's code forked must not carry on as the worker."""
    if _is_forked_copy:
        code = error.code if isinstance(error, SystemExit) else error
        if error is not None and not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        capture.flush()
        os._exit(code if isinstance(code, int) else code is not None)


def _mark_forked() -> None:
    _is_forked_copy.append(True)
    capture.after_item.append(_leave_if_forked)


class _Worker:
    def __init__(self, channel: system.Channel, page: memoryview) -> None:
        self.channel = channel
        self.lock = threading.RLock()
        self.slot = Slot(page)
        self.job: _Job | None = None
        self.main = sys.modules["__main__"] = ModuleType("__main__")
        self.adopter = Adopter()
        self.whereabouts = Whereabouts(self.slot)
        self.modules_seen = len(sys.modules)
        watched = {*settings.LIBRARIES, *generators.LIBRARIES, *PATCHES}
        self.hook = ImportHook(watched, self.imported)
        capture.install(self.forward)
        budget.guard_os()
        for name in PATCHES.keys() & sys.modules.keys():
            PATCHES[name](sys.modules[name])
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_mark_forked)

    def serve(self) -> None:
        reply = Message(Kind.HELLO)
        handlers = {Kind.BEGIN: self.begin, Kind.CHUNK: self.chunk, Kind.END: self.end}
        while True:
            capture.flush()
            self.slot.fields[STAGE] = Stage.IDLE
            with self.lock:
                protocol.send(self.channel, reply)
            # Only what torch shared by name must last until the notebook has attached to it.
            held = [parcel.keep for parcel in reply.parcels]
            ended = reply.kind == Kind.ENDED
            del reply
            if ended and live_mappings():
                gc.collect()  # A cycle is holding a segment that the notebook may want to free.
            message = protocol.receive(self.channel)
            del held
            reply = handlers[Kind(message.kind)](message)
            del message

    def begin(self, message: Message) -> Message:
        self.slot.fields[STAGE] = Stage.LOADING
        self.slot.seen.write(0, None)
        self.whereabouts.active.set()
        namespace = vars(self.main)
        namespace.update(vars(ModuleType("__main__")), __builtins__=builtins)
        job = self.job = _Job(message.body, namespace, self.slot)
        budget.adopt(job.begin.budget, self.whereabouts)
        try:
            context: Context = pickle.loads(job.begin.context)
            capture.begin_run(root_logs=context.root_logs)
            self.hook.follow(context.locations)
            self.adopter.apply(context, job.begin.threads)
            job.load(message.parcels[0])
        except BaseException as error:
            parcels: list[Parcel] = []
            return Message(Kind.REFUSED, job.describe(-1, Stage.LOADING, error, parcels), parcels)
        return Message(Kind.READY)

    def chunk(self, message: Message) -> Message:
        assert self.job
        return self.job.run(message.body, message.parcels)

    def end(self, _: Message) -> Message:
        assert self.job
        self.slot.fields[STAGE] = Stage.RETURNING
        findings, items_changed = self.job.findings(), bool(self.job.items_changed)
        shards, agreement.seen = agreement.seen, {}
        try:
            handles.flush_all()
        except Exception as error:
            warn(f"A per_worker handle could not be flushed: {error!r}")
        self.job.function = self.job.baseline = None
        self.job.cleanup.close()
        self.job = None
        if POOL.is_running() and not team.keeps_anything():
            gc.collect()  # lets a dropped DataLoader end its workers itself
            POOL.shutdown(final=True)  # what the run started in this worker ends with it
        self.whereabouts.active.clear()
        stamps = freshness.users_stamps() if len(sys.modules) != self.modules_seen else None
        self.modules_seen = len(sys.modules)
        system.leave_folder()
        return Message(Kind.ENDED, Report(*findings, shards, items_changed, stamps))

    def imported(self, name: str) -> None:
        if name in PATCHES:
            PATCHES[name](sys.modules[name])
        if name in settings.LIBRARIES:
            self.adopter.set_up(name)
        if name in generators.LIBRARIES and self.job:
            self.job.seeder.seed_library(name)

    def forward(self, kind: Kind, body: Any) -> None:
        """Send a display, log or warning, and hold later output back until it is shown."""
        if _is_forked_copy:
            text = (
                body[0]["text/plain"]
                if kind == Kind.DISPLAY
                else body["msg"]
                if kind == Kind.LOG
                else body[0]
            )
            print(text, file=sys.stderr)
            return
        with self.lock:
            if self.job is None:
                return
            shown, patience = self.slot.fields[SHOWN], time.monotonic() + 0.25
            protocol.send(self.channel, Message(kind, body))
            while (
                kind == Kind.DISPLAY
                and self.slot.fields[SHOWN] == shown
                and time.monotonic() < patience
            ):
                time.sleep(0.001)


def prepare() -> None:
    """In the template, where it is done once. In each worker it would copy megabytes of pages."""
    for name in ON_IMPORT.keys() & sys.modules.keys():
        ON_IMPORT[name](sys.modules[name])


def main(channel: system.Channel, page: memoryview) -> None:
    with contextlib.suppress(EOFError):
        _Worker(channel, page).serve()
