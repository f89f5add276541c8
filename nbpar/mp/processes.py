"""A `multiprocessing.Process` as a run of one new worker, driven by a thread of its own."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import Any

import psutil

from nbpar import system
from nbpar.errors import ForkBombError, MemoryLimitError, NbparError, warn
from nbpar.runtime.common import background, current_rank
from nbpar.runtime.common.hooks import TaskHooks
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.run import failures
from nbpar.runtime.run.chunking import Chunk
from nbpar.runtime.run.failures import hidden_frames
from nbpar.runtime.run.run import TICK, OwnProcess, Run
from nbpar.runtime.run.worker_handle import State
from nbpar.runtime.worker import forwarding
from nbpar.transfer.sender import Sender

from . import loader, queues


@dataclass
class _Main(TaskHooks):
    """The task's function. A DataLoader's process comes as the item, with `common` left out."""

    process: Any
    common: dict[str, Any]
    identity: current_rank.RankInfo

    loses_writes = False

    def arrive(self, *_: object) -> None:
        if not self.common:  # A DataLoader's worker is only ever sent indices.
            STATE.run.globals.remember()

    def __call__(self, item: Any) -> None:
        process = self.process or item
        if self.common:
            process._args, process._kwargs = (), {**process._kwargs, **self.common}
            loader.collate_in_ordinary_memory()
        parent = system.Sentinel()  # never set: this process does not outlive its parent
        given = _given_tensors([*process._args, *process._kwargs.values()])
        versions = [tensor._version for tensor in given]
        with current_rank.acting_as(self.identity):
            process._after_fork = Process._after_fork  # A stock Process would act as if forked.
            code = process._bootstrap(parent.value)
        # As a spawned process would. From Python 3.13 this is also what flushes its queues.
        vars(atexit)["_run_exitfuncs"]()
        if versions != [tensor._version for tensor in given]:
            warn(
                "This process changed its copy of a tensor or model that it was given; the notebook's "
                "did not change. Call .share_memory_() or model.share_memory() first if it should."
            )
        while forwarding.after_item:
            forwarding.after_item.pop()()
        forwarding.flush()
        os._exit(code)


def _given_tensors(arguments: list[Any]) -> list[Any]:
    """Stock torch would have shared these, so code from tutorials may count on writing to them."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    arguments += [part for arg in arguments if isinstance(arg, tuple) for part in arg]
    arguments += [
        p for arg in arguments if isinstance(arg, torch.nn.Module) for p in arg.parameters()
    ]
    tensors = [arg for arg in arguments if isinstance(arg, torch.Tensor) and not arg.is_inference()]
    return [t for t in tensors if t.layout is torch.strided and t.is_cpu and not t.is_shared()]


def _plan(process: Any) -> tuple[Task, OwnProcess, Any, int]:
    """The task, its run, the item to send, and the threads to allow."""
    namespace, me = vars(sys.modules["__main__"]), current_rank.current()
    sender = Sender(namespace, POOL.segment_cache, POOL.options.max_memory)
    sender.sockets = True
    twin = object.__new__(type(process))  # `start` deletes the original's target and arguments
    vars(twin).update(vars(process))
    if arguments := loader.arguments_of(process):
        common = {name: arguments.pop(name) for name in loader.COMMON}
        twin._args, twin._kwargs = (), arguments
        named = [(value, loader.COMMON[name]) for name, value in common.items()]
        sender = loader.senders.setdefault(arguments["data_queue"], sender)
        own = OwnProcess(f"loader {arguments['worker_id']}", sender)
        return Task(_Main(None, common, me), namespace, named), own, twin, 1
    args = process._args
    if args:
        queues.take_over_calls(args[0])
    named = [(process._target, "target"), *((arg, f"args[{at}]") for at, arg in enumerate(args))]
    task = Task(_Main(twin, {}, me), namespace, [*named, (twin, "process")])
    return (
        task,
        OwnProcess(process.name, sender),
        None,
        max(1, system.granted_cpus() // me.siblings),
    )


#: Why the latest processes failed before their work began, since the last one that did not.
_false_starts: list[str] = []
_FALSE_STARTS = 10


def _stop_endless_restarts() -> None:
    """A stock pool replaces such processes for ever."""
    if len(_false_starts) >= _FALSE_STARTS:
        first, _false_starts[:] = _false_starts[0], []
        raise ForkBombError(
            f"{_FALSE_STARTS} processes in a row failed to start. The first: {first}"
        )


def _attend(run: Run, chunk: Chunk, *, shares_sender: bool) -> NbparError:
    """Start the process's work and relay its output. Returns how its worker ended."""
    [seat] = run.seats
    while seat.state is not State.IDLE:
        run.pump(TICK)
    _false_starts.clear()
    run.send(seat, chunk, keep_going=False)
    # Our copies of the child's descriptors must go, or its pipes would never close.
    chunk.snapshots.clear()
    if not shares_sender:
        run.sender.forget_values()
        run.task = Task(id, {})
    while not (events := run.pump(0.25)):
        pass
    if message := events[0].message:
        raise failures.rebuild(message.body.failures[0], iter(message.payloads[1:]), run.sender)
    assert events[0].error
    return events[0].error


def _report(run: Run, failure: BaseException) -> None:
    """Nobody is waiting to catch it, so it is shown as a stock child's traceback would be."""
    with contextlib.suppress(BaseException), hidden_frames():
        raise failure
    lines = "".join(traceback.format_exception(failure)).splitlines()
    run.reporter.write("stderr", "".join(f"{run.seats[0].label}{line}\n" for line in lines))


class Popen:
    """The object through which `multiprocessing` starts, signals and waits for a process."""

    method = "spawn"

    def __init__(self, process: Any) -> None:
        self.returncode: int | None = None
        self._ended = threading.Event()
        self._sentinel = system.Sentinel()
        self.sentinel = self._sentinel.value
        self._signalled = 0
        with hidden_frames():
            background.tick()
            _stop_endless_restarts()
            task, own, item, threads = _plan(process)
            options = POOL.options
            options = dataclasses.replace(
                options, timeout=None, seed=None, threads=options.threads or threads
            )
            run = Run(
                task, 1, options, ranked=True, name=lambda *_: "its work", background=True, own=own
            )
            run.__enter__()
            try:
                chunk = Chunk(0, [None], {0: run.sender.pack(item, "the process")})
                self._child = run.seats[0].worker.child
                threading.Thread(
                    target=self._drive, args=(run, chunk, item), name="nbpar-process", daemon=True
                ).start()
            except BaseException as error:
                run.__exit__(None, error, None)
                raise
        background.on_interrupt(self.interrupt)

    def _drive(self, run: Run, chunk: Chunk, item: Any) -> None:
        """``item`` is only held, so that its locks keep their names until the child has them."""
        failure: BaseException
        try:
            failure, exited = _attend(run, chunk, shares_sender=item is not None), True
        except BaseException as error:
            failure, exited = error, False
        died = run.seats[0].state is State.GONE or run.verdict
        with contextlib.suppress(Exception):  # Whatever happens, `join` must return.
            run.__exit__(None, failure, None)
        code = self._child.exit_code() if died else None
        if isinstance(failure, (ForkBombError, MemoryLimitError)):
            background.state.alarms.append(failure.with_traceback(None))
        elif not self._signalled and not (exited and code is not None and 0 <= code < 256):
            _false_starts.extend([] if exited else [str(failure)])
            _report(run, failure)
        del run, failure, item
        if code is None:
            code = 1
        elif code and code == self._signalled:
            code = -code  # Windows has no signals, and gives the number as an exit code.
        self.returncode = code
        self._sentinel.set()
        self._ended.set()

    @property
    def pid(self) -> int:
        while not self._child.pid and not self._ended.wait(0.001):
            pass
        return self._child.pid

    def poll(self, flag: int = 0) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        with hidden_frames():
            background.wait(self._ended.wait, timeout)
        return self.returncode

    def _signal(self, number: int) -> None:
        if (pid := self.pid) and not self._ended.is_set() and self._child.running():
            self._signalled = number
            with contextlib.suppress(psutil.Error, ValueError):
                psutil.Process(pid).send_signal(number)

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    def close(self) -> None:
        self._ended.wait()
        del self._sentinel


class Process(multiprocessing.process.BaseProcess):
    _start_method = None

    @staticmethod
    def _Popen(process: Any) -> Popen:
        return Popen(process)

    @staticmethod
    def _after_fork() -> None:
        """Nothing was inherited, and the finalizers of what has just arrived must stay."""


@atexit.register
def _wait_for_children() -> None:
    """`multiprocessing` does this too, but perhaps only after nbpar has ended its workers."""
    vars(multiprocessing.util)["_exit_function"]()
