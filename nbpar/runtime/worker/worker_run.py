"""This module is one worker's part in one run. It loads the task, and calls it on each item."""

import contextlib
import errno
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from types import CoroutineType
from typing import Any, TypeVar

from nbpar.errors import add_note
from nbpar.runtime.common import batches, protocol
from nbpar.runtime.common.coroutines import completed
from nbpar.runtime.common.hooks import RankWrapper, TaskHooks, hooks_of
from nbpar.runtime.common.protocol import Begin, ChunkHeader, Failure, Kind, Message
from nbpar.runtime.common.state import STATE, RunState
from nbpar.runtime.common.status_page import Stage, StatusPage
from nbpar.runtime.gpus import context as gpu_context
from nbpar.runtime.held.worker_store import HeldValues
from nbpar.runtime.sync.item_streams import ItemStreams
from nbpar.runtime.sync.seeds import Seeder
from nbpar.system import descriptors
from nbpar.transfer.baseline import Baseline
from nbpar.transfer.mutations import Record, written_labels
from nbpar.transfer.objects.type_checks import ATOMS
from nbpar.transfer.payload import Payload
from nbpar.transfer.receiver import Receiver
from nbpar.transfer.reducers.tracebacks import frames_of
from nbpar.transfer.worker_globals import WorkerGlobals
from . import forwarding
from .item_timer import STEP_SECONDS, ItemTimer
from .profiler import Profiler

#: Each entry is an item's index, the stage at which it failed, and its exception.
_Errors = list[tuple[int, Stage, BaseException]]
_CALL = compile("__function(*__args)", __file__, "eval")
#: A chunk that took less than this many seconds is taken to have had a CPU all the time.
_CPU_SECONDS = 0.002
#: A worker ends its part early only within this many seconds, so that beginning anew costs little.
_SHORT_RUN_SECONDS = 0.02

T = TypeVar("T")


class WorkerRun:
    """This lives from a run's BEGIN message to its END, and builds the replies in between."""

    def __init__(
        self, begin: Begin, namespace: dict[str, Any], status: StatusPage, held: HeldValues
    ) -> None:
        self._held = held
        self._number, self._status = begin.number, status
        self._receiver = Receiver(namespace, remote=bool(begin.rank.host), isolated=begin.isolated)
        self._globals = WorkerGlobals(self._receiver, begin.kernel_pid)
        STATE.run = RunState([begin.rank], self._globals, seeded_generators=begin.notebook_seeds)
        self._streams = ItemStreams(begin.notebook_seeds) if begin.notebook_seeds else None
        captured, split = self._receiver.generators, begin.split_generators
        self.seeder = Seeder(begin.seed, captured, split=split, streams=self._streams)
        self._seeds_each_item = begin.seed is not None and begin.split_generators
        self._is_profiled, self._children_before = begin.profile, sum(os.times()[2:4])
        self._began = time.perf_counter()
        self._function: Any = None
        self._hooks = TaskHooks()
        self._baseline: Baseline | None = None
        #: Whether the function changes its items in place. It is None until one has been checked.
        self._items_changed: bool | None = None
        #: The names of the arrays whose rows came with a chunk, and were written to.
        self._written: set[str] = set()

    def load(self, definitions: Payload) -> None:
        """Rebuild the task's function, with the notebook's variables that it uses."""
        _, self._function = self._receiver.define(definitions)
        self._held.after_loading()
        self._hooks = hooks_of(self._function)
        self._hooks.status = self._status
        if self._hooks is self._function:
            self._items_changed = False  # nbpar's own tasks need no check of their items.
        if self._hooks.warns_of_lost_writes:
            self._baseline = Baseline(self._receiver)
        self.seeder.start(self._number)
        self.seeder.adopt_new()
        self._hooks.start_run(self._globals)

    def run_chunk(self, header: ChunkHeader, payloads: Sequence[Payload]) -> Message:
        began, imported, status = time.perf_counter(), STATE.import_seconds, self._status
        status.item, status.stage = header.start, Stage.LOADING
        try:
            items = self._unpack_items(header, payloads)
        except BaseException as error:
            return self._reply(0, None, [(header.start, Stage.LOADING, error)])
        transfer = time.perf_counter() - began
        unpacking = transfer - (STATE.import_seconds - imported)
        # A function that returns None may be changing its item in place. Check the first item only.
        checking = self._items_changed is None and type(items[0]) not in ATOMS
        before = Record(items[0]) if checking else None
        timer, profiler = ItemTimer(), Profiler() if self._is_profiled else None
        cpu, computing = time.process_time(), time.perf_counter() - STATE.import_seconds
        with profiler or contextlib.nullcontext():
            namespace = self._receiver.namespace
            results, errors = _call_below(namespace, self._call_each, items, header, timer)
        computing = (
            timer.finished(header.start + len(results) - 1) - STATE.import_seconds - computing
        )
        cpu = self._cpu_since(cpu) if computing > _CPU_SECONDS else computing
        draws = self._streams.end_chunk(len(results)) if self._streams else ()
        if self._items_changed is None:
            suspect = results[0] is None and not errors
            self._items_changed = bool(suspect and before and before.differs(items[0]))
        del items
        if STATE.run.rows:
            STATE.run.rows = {}
            self._written |= written_labels(self._receiver.lent)
        status.item, status.stage = header.start + max(0, len(results) - 1), Stage.RETURNING
        self._hooks.finish_chunk(results)
        finished = time.perf_counter()
        payload = self._pack_results(results, header.start, errors)
        now = time.perf_counter()
        return self._reply(
            len(results),
            payload,
            errors,
            now - began,
            transfer_seconds=transfer + now - finished,
            draws=draws,
            import_seconds=STATE.import_seconds - imported,
            unpacking_seconds=unpacking,
            call_seconds=computing,
            cpu_seconds=cpu,
            slowest=timer.slowest(),
            profile=profiler and profiler.profile,
        )

    def _cpu_since(self, process_time: float) -> float:
        """Return the CPU time of a chunk, with that of the processes which its code has run."""
        before, self._children_before = self._children_before, sum(os.times()[2:4])
        return time.process_time() - process_time + self._children_before - before

    def answer(self, payloads: Sequence[Payload]) -> Message:
        """Reply to a question. The reply is empty if the answer cannot be found or sent."""
        try:
            self._define(payloads[:-1])
            answer = self._hooks.answer(self._receiver.unpack(payloads[-1]))
            return Message(Kind.ANSWER, None, [self._receiver.pack(answer, "the result")])
        except BaseException:
            return Message(Kind.ANSWER)

    def _define(self, definitions: Sequence[Payload]) -> None:
        for payload in definitions:
            if isinstance(wrapper := self._receiver.define(payload), RankWrapper):
                self._function = functools.partial(wrapper.call, self._function, STATE.run.cleanup)
            self.seeder.adopt_new()

    def _unpack_items(self, header: ChunkHeader, payloads: Sequence[Payload]) -> Any:
        self._define(payloads[: header.definitions])
        items, *snapshots = map(self._receiver.unpack, payloads[header.definitions :])
        for at, item in zip(header.snapshots, snapshots, strict=True):
            items[at] = item
        return items

    def _call_each(
        self, items: Any, header: ChunkHeader, timer: ItemTimer
    ) -> tuple[list[Any], _Errors]:
        results: list[Any] = []
        errors: _Errors = []
        status, after_item, clock = self._status, STATE.run.after_item, time.perf_counter
        function = self._hooks.start_chunk(header.start) or self._function
        seed: Callable[[int], None] | None = self.seeder.start if self._seeds_each_item else None
        if self._streams:
            seed = self._streams.start_chunk(header.start, header.tries)
        deadline, look_at = clock() + header.time_limit, clock() + STEP_SECONDS
        STATE.run.chunk_end = header.start + len(items)
        calls: Iterator[tuple[int, Any]] = enumerate(items, header.start)
        add: Callable[[Any], None] = results.append
        if header.batch_size:
            calls, add = batches.group(calls, header.batch_size), results.extend
        status.stage = Stage.RUNNING
        for index, item in calls:
            # Note the item before looking at the clock. A kernel that still sees this item after
            # the time limit then knows that no later one will start, and can give those to others.
            status.item = index
            if (clock() > look_at or status.cancelled) and results:
                if (now := timer.finished(index - 1)) > deadline or status.cancelled:
                    break
                look_at = min(deadline, now + STEP_SECONDS)
            try:
                if seed:
                    seed(index)
                if type(result := function(item)) is CoroutineType:
                    result = completed(result)
                while after_item:
                    after_item.pop()()
            except BaseException as error:
                _exit_if_forked(error)
                self._receiver.failed_frames.add(error)
                errors.append((index, Stage.RUNNING, error))
                add([None] * len(item) if header.batch_size else None)
                if not header.keep_going or gpu_context.has_failed():
                    break
            else:
                add(result)
        return results, errors

    def _pack_results(self, results: list[Any], start: int, errors: _Errors) -> Payload | None:
        """Pickle the results. Each one that cannot be pickled becomes None, and adds an error."""
        try:
            return self._receiver.pack(results, "the result")
        except BaseException as error:
            together = error
        found = len(errors)
        for at, result in enumerate(results):
            try:
                self._receiver.pack([result], "the result")
            except BaseException as error:
                errors.append((start + at, Stage.RETURNING, error))
                results[at] = None
        if len(errors) > found:
            return self._pack_results(results, start, errors)
        errors[:] = [(start + at, Stage.RETURNING, together) for at in range(len(results))]
        return None

    def _reply(
        self, done: int, results: Payload | None, errors: _Errors, took: float = 0.0, **more: Any
    ) -> Message:
        """Return a chunk's reply. ``more`` has further fields of its `ChunkOutcome`."""
        payloads = [results or self._receiver.pack([None] * done, "")]
        failures = [self.describe(*error, payloads) for error in errors]
        errors.clear()  # The errors' frames hold this list, and that cycle would hold the data.
        self._receiver.end_chunk()
        overhead, gpu_failed = self._hooks.chunk_overhead, gpu_context.has_failed()
        outcome = protocol.ChunkOutcome(
            done, took, failures, overhead, gpu_failed=gpu_failed, **more
        )
        return Message(Kind.RESULTS, outcome, payloads)

    def describe(self, item: int, stage: Stage, error: BaseException, to: list[Payload]) -> Failure:
        """Return the error as plain data, and append the error itself ``to`` the payloads."""
        try:
            text = str(error)
        except Exception:
            text = "<the exception's __str__ failed>"
        if getattr(error, "errno", None) == errno.EMFILE or "Too many open files" in text:
            # This is counted here, while the error's frames still hold what leaked.
            add_note(error, descriptors.describe_open())
        before = len(to)
        with contextlib.suppress(BaseException):
            to.append(self._receiver.pack(error, "the exception"))
        name, sent = type(error).__name__, len(to) > before
        return Failure(item, int(stage), name, text, frames_of(error), sent)

    def can_end_early(self) -> bool:
        """Return whether the worker may end its part before the kernel tells it to."""
        is_short = time.perf_counter() - self._began < _SHORT_RUN_SECONDS
        return is_short and self._hooks is not self._function

    def report(self) -> protocol.FinalReport:
        mutated, rebound = self._baseline.changed() if self._baseline else (set(), set())
        if (written := self._held.end_run()) and self._baseline:
            mutated |= {each.label for each in self._receiver.watched if id(each.value) in written}
        used = set() if self._seeds_each_item else self.seeder.used_generators()
        checksums = STATE.run.shard_checksums
        return protocol.FinalReport(
            mutated | self._written, rebound, used, checksums, bool(self._items_changed)
        )

    def close(self) -> None:
        self._function, self._baseline, self._hooks = None, None, TaskHooks()
        STATE.end_run(self._held.classes())


def _call_below(namespace: dict[str, Any], function: Callable[..., T], *args: Any) -> T:
    """Call a function from a frame whose locals are the notebook's variables, as a cell's are.

    Some libraries find a name that is in a string by searching the locals of every calling frame.
    """
    scope = {"__name__": __name__, "__function": function, "__args": args}
    result: T = eval(_CALL, scope, namespace)
    scope.clear()  # The frame of an error may keep this scope, which must not keep the items.
    return result


def _exit_if_forked(error: BaseException | None = None) -> None:
    """End a child that the user's code forked, which must not carry on as the worker."""
    if STATE.is_forked_child:
        code = error.code if isinstance(error, SystemExit) else error
        if error is not None and not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        forwarding.flush()
        os._exit(code if isinstance(code, int) else code is not None)


def mark_forked() -> None:
    STATE.is_forked_child = True
    STATE.run.after_item.append(_exit_if_forked)
