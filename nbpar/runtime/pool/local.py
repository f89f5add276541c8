"""The warm workers. A run has those that it leases to itself until it gives them back."""

from __future__ import annotations

import atexit
import os
import secrets
import sys
import threading
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common import current_rank, interrupts, protocol
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.status_page import StatusPage
from nbpar.runtime.sync import environment, staleness
from nbpar.system import descriptors, named_resources
from nbpar.transfer.memory.segment_cache import SegmentCache
from nbpar.watch import budget

from .backend import Host

_ENTRY = "nbpar.runtime.worker.main:main"


def start_method() -> str:
    asked = os.environ.get("NBPAR_START", "") or "template"
    if asked not in ("template", "spawn"):
        raise NbparError(f"NBPAR_START must be 'spawn' or 'template', not {asked!r}.")
    return asked if system.CAN_FORK else "spawn"


@dataclass(eq=False)
class Worker:
    child: system.Child
    launcher: system.Launcher
    generation: int
    status: StatusPage
    greeted: bool = False
    rank: int | None = None  # in its latest run
    stamps: dict[str, staleness.Stamp] = field(default_factory=dict)
    #: None on this machine.
    host: Host | None = None

    @property
    def key(self) -> int:
        return current_rank.key(self.host.number if self.host else 0, self.child.pid)

    @property
    def lost(self) -> bool:
        """Whether it went down with its host, through no fault of its item."""
        return bool(self.host and self.host.lost)

    def send(self, message: protocol.Message) -> None:
        protocol.send(self.child.channel, message)

    def receive(self) -> protocol.Message:
        return protocol.receive(self.child.channel)


class Pool:
    wait = staticmethod(system.wait)

    def __init__(self) -> None:
        self.options = Options()
        self.segment_cache = SegmentCache()
        self.modules = staleness.ModuleWatch()
        self.idle: list[Worker] = []
        self.leased: set[Worker] = set()
        self.preloaded: list[str] = []
        #: The notebook's modules.
        self.imported: Container[str] = sys.modules
        # Reentrant, because the collector may close an abandoned imap at any point.
        self._lock = interrupts.Condition(threading.RLock())
        self._launcher: system.Launcher | None = None
        self._environment: dict[str, str] | None = None
        self._generation = 0
        self._leftovers: set[named_resources.NamedResource] = set()
        self._last_used = time.monotonic()
        # Workers must agree on the order of a set of strings, or their shards would overlap.
        self.hash_seed = str(secrets.randbelow(2**32 - 1) + 1)

    def configure(self, options: Options) -> None:
        with self._lock:
            self.options = options
            self._lock.notify_all()

    def warm(self, *, only_if_running: bool = False) -> None:
        """Let the template catch up with the notebook's imports, in the background."""
        if start_method() == "template" and (self._environment is not None or not only_if_running):
            with interrupts.deferred(), self._lock:
                self._refresh()

    def outdate(self) -> None:
        """Have the next lease start afresh, as after a reload."""
        with self._lock:
            if self._environment is not None:
                self._environment = {"": ""}

    def lease(
        self, count: int, options: Options, into: list[Worker], *, fresh: bool = False
    ) -> None:
        """Appends to ``into``, so that an interrupt cannot lose workers on the way out."""
        budget.admit(count if fresh else max(0, count - len(self.idle)))
        with interrupts.deferred(), self._lock:
            options.require_room(len(self.leased) + count)
            launcher = self._refresh()
            self._retire([worker for worker in self.idle if not self._is_fit(worker)])
            taken = [] if fresh else self.idle[:count]
            try:
                if len(taken) < count:
                    descriptors.raise_limit()
                started = launcher.start(count - len(taken))
            except OSError as error:
                raise NbparError(
                    f"{count} workers could not be started: {error.strerror}.\n"
                    f"  Use fewer workers. {descriptors.census()}"
                ) from None
            del self.idle[: len(taken)]
            taken += [Worker(c, launcher, self._generation, StatusPage(c.page)) for c in started]
            self.leased.update(taken)
            into += taken

    def give_back(self, workers: Sequence[Worker]) -> None:
        with self._lock:
            kept = [worker for worker in workers if worker in self.leased]
            self.leased.difference_update(kept)
            self.idle[:0] = kept
            self._last_used = time.monotonic()
        for worker in set(workers) - set(kept):
            worker.child.close()

    def kill(self, workers: Sequence[Worker], *, strays: bool = False) -> None:
        """End workers and their descendants. Returns when they are gone, or after a short wait."""
        with self._lock:
            self.leased.difference_update(workers)
            self._last_used = time.monotonic()
            for launcher in {worker.launcher for worker in workers}:
                children = [worker.child for worker in workers if worker.launcher is launcher]
                launcher.kill(children, strays=strays and not self.leased)
        # A worker that the template has yet to fork has run nothing, and is killed at birth.
        living = [worker.child for worker in workers if worker.greeted and worker.launcher.alive()]
        deadline = time.monotonic() + 0.5
        while any(child.running() for child in living) and time.monotonic() < deadline:
            time.sleep(0.001)
        for worker in workers:
            worker.child.close()

    def shutdown(self, *, final: bool = False) -> None:
        """End every process and free every segment. Runs in progress fail."""
        with interrupts.deferred(), self._lock:
            launcher, self._launcher = self._launcher, None
            if launcher:
                launcher.kill([worker.child for worker in (*self.idle, *self.leased)])
                launcher.close()
            for worker in self.idle:
                worker.child.close()
            self.idle, self.leased, self.preloaded = [], set(), []
            self._environment = None
            self._lock.notify_all()
            while final and self._leftovers:  # Their finalizers may never get to run.
                named_resources.remove(self._leftovers.pop())
            if self._leftovers and not budget.current():
                self._ensure_launcher()  # only a supervisor, for the locks that are still in use
        self.segment_cache.clear()

    def is_running(self) -> bool:
        return self._launcher is not None

    def helpers(self) -> tuple[int, int]:
        """The pids of the supervisor and the template; 0 where there is none."""
        launcher = self._launcher
        return launcher.helpers() if launcher else (0, 0)

    def workers(self) -> list[Worker]:
        with self._lock:
            return [*self.idle, *self.leased]

    def budget_for(self, options: Options) -> budget.Budget:
        """What a run's workers check before they start a process."""
        if inherited := budget.current():
            return inherited._replace(depth=inherited.depth + 1)
        supervisor, template = self.helpers()
        exempt = len(self.idle) + bool(template or start_method() == "template")
        return budget.Budget(supervisor or os.getpid(), options.process_budget, exempt, 1)

    def strike(self, workers: Sequence[Worker]) -> None:
        """Kill workers and every stray process, from any thread. Their owner finds them dead."""
        if launcher := self._launcher:
            launcher.kill([w.child for w in workers if w.launcher is launcher], strays=True)

    def seconds_to_release(self) -> float | None:
        if self._environment is None or self.leased:
            return None
        return max(0.0, self._last_used + self.options.idle_timeout - time.monotonic())

    def family(self) -> int:
        """The pid of the supervisor that cleans up after this process."""
        if inherited := budget.current():
            return inherited.root
        with self._lock:
            return self._ensure_launcher().helpers()[0]

    def note_leftover(self, leftover: named_resources.NamedResource, *, exists: bool) -> None:
        with self._lock:
            (self._leftovers.add if exists else self._leftovers.discard)(leftover)
            if self._launcher:
                self._launcher.note_leftover(leftover, exists=exists)

    def _ensure_launcher(self) -> system.Launcher:
        if self._launcher and not self._launcher.alive():
            self._retire(self.idle)
            self._launcher.close()
            self._launcher = None
        if self._launcher is None:
            self._launcher, self._environment = system.Launcher(_ENTRY), None
            self._last_used = time.monotonic()
            for leftover in list(self._leftovers):
                self._launcher.note_leftover(leftover, exists=True)
            threading.Thread(
                target=self._release_when_idle,
                args=(self._launcher,),
                name="nbpar-idle",
                daemon=True,
            ).start()
        return self._launcher

    def _refresh(self) -> system.Launcher:
        forking, launcher = start_method() == "template", self._ensure_launcher()
        users_reloaded, library_reloaded = self.modules.reloaded()
        now = environment.current()
        renew = library_reloaded or now.import_time != self._environment
        if renew:
            self._environment = now.import_time
            inherited = {"PYTHONHASHSEED": self.hash_seed, **now.variables}
            launcher.renew(environment.for_worker(inherited, 1), fork=forking)
        wanted = [name for name in staleness.PRELOADED if forking and name in self.imported]
        if grown := renew or wanted != self.preloaded:
            launcher.preload(wanted)
            self.preloaded = wanted
        # Forking anew is quicker and lighter than each old worker importing the library.
        if grown or users_reloaded:
            self._generation += 1
            self._retire(self.idle)
        return launcher

    def _is_fit(self, worker: Worker) -> bool:
        for stream in (worker.child.stdout, worker.child.stderr):
            stream.read()  # Left by a thread of an earlier run; it belongs to no cell.
        return (
            worker.generation == self._generation
            and not (worker.greeted and system.wait([worker.child.channel], 0))
            and all(staleness.stamp(path) == stamp for path, stamp in worker.stamps.items())
        )

    def _retire(self, workers: Sequence[Worker]) -> None:
        for worker in list(workers):
            self.idle.remove(worker)
            worker.launcher.kill([worker.child])
            worker.child.close()

    def _release_when_idle(self, launcher: system.Launcher) -> None:
        with self._lock:
            while self._launcher is launcher:
                left = self.seconds_to_release()
                if left == 0:
                    self.shutdown()
                else:
                    self._lock.wait(min(left or self.options.idle_timeout, 3600))

    def forget(self) -> None:
        """In a forked copy of the notebook: the processes belong to the original."""
        for worker in (*self.idle, *self.leased):
            worker.child.close()
        if self._launcher:
            self._launcher.disown()
            _disowned.append(self._launcher)
        vars(self).update(vars(Pool()), options=self.options)


_disowned: list[system.Launcher] = []

POOL = Pool()
atexit.register(POOL.shutdown, final=True)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.forget)
