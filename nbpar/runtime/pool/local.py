"""The local pool holds the warm workers on the kernel's machine."""

import atexit
import contextlib
import functools
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common import interrupts
from nbpar.runtime.common.at_import import PRELOADED
from nbpar.runtime.common.hooks import Rendezvous
from nbpar.runtime.common.options import DEFAULTS, Options
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.status_page import StatusPage
from nbpar.runtime.sync import environment, staleness
from nbpar.runtime.sync.libraries.tracker import TRACKER
from nbpar.runtime.sync.upgrades import UpgradeWatch
from nbpar.system import descriptors, named_resources, ports
from nbpar.watch import budget
from . import idle_workers, spares
from .backend import Backend
from .worker import Host, Worker, close_when_ended

_ENTRY = "nbpar.runtime.worker.main:main"
#: Between runs, a killed supervisor is noticed within this many seconds.
_LOOK_SECONDS = 0.5


def start_method() -> str:
    """Return "template" if workers are forked from the template, or else "spawn"."""
    asked = os.environ.get("NBPAR_START", "") or "template"
    if asked not in ("template", "spawn"):
        raise NbparError(f"NBPAR_START must be 'spawn' or 'template', not {asked!r}.")
    return asked if system.CAN_FORK else "spawn"


class LocalPool(Backend):
    """This starts workers, keeps them warm between runs, and replaces those that are outdated."""

    remote = False

    def __init__(self) -> None:
        self.modules = staleness.ModuleWatch()
        self.upgrades = UpgradeWatch()
        self.idle: list[Worker] = []
        self.leased = set()
        #: The libraries that the template has imported, which are those that the notebook has.
        self.preloaded: list[str] = []
        self.notebook_modules: Container[str] = sys.modules
        # Workers must agree on the order of a set of strings, or their shards would overlap.
        self.hash_seed = str(secrets.randbelow(2**32 - 1) + 1)
        # The lock is reentrant, because the collector may close an abandoned imap at any point.
        self._lock = interrupts.SafeCondition(threading.RLock())
        self._launcher: system.Launcher | None = None
        #: The import-time variables that new workers get. It is None until workers are prepared.
        self._environment: dict[str, str] | None = None
        self._is_outdated = self._is_stuck = False
        self._generation, self._spares = 0, spares.Spares()
        self._is_forking = True
        self._named_resources: set[named_resources.NamedResource] = set()
        self._last_used = time.monotonic()

    def size_for(self, wanted: int, fewest: int, options: Options) -> int:
        options.require_room(options.worker_count)
        return wanted

    def lease(
        self,
        count: int,
        options: Options,
        into: list[Worker],
        fresh: bool = False,
        threads: int = 0,
    ) -> None:
        """With ``fresh``, no worker has been used before. ``threads`` overrides the options' count."""
        budget.admit(count if fresh else max(0, count - len(self.idle)))
        with interrupts.deferred(), self._lock:
            options.require_room(len(self.leased) + count)
            launcher = self._refresh()
            self._retire(idle_workers.unfit(self.idle, self._generation))
            taken = self._choose_idle(count, threads or options.thread_count, fresh=fresh)
            try:
                if len(taken) < count:
                    descriptors.raise_limit()
                started = launcher.start(count - len(taken))
            except OSError as error:
                raise NbparError(
                    f"{count} workers could not be started: {error.strerror}.\n"
                    f"  Use fewer workers. {descriptors.describe_open()}"
                ) from None
            self.idle = [worker for worker in self.idle if worker not in taken]
            taken += map(self._new_worker, started)
            self.leased.update(taken)
            for worker in taken:
                worker.is_unused, worker.is_for_process = False, fresh
            if fresh:
                self._spares.note_processes(sum(worker.is_for_process for worker in self.leased))
            into += taken

    def _new_worker(self, child: system.Child) -> Worker:
        assert self._launcher
        return Worker(child, self._launcher, self._generation, StatusPage.over(child.page))

    def give_back(self, workers: Sequence[Worker]) -> None:
        with self._lock:
            kept = [worker for worker in workers if worker in self.leased]
            self.leased.difference_update(kept)
            self.idle[:0] = kept
            self._last_used = time.monotonic()
        for worker in set(workers) - set(kept):
            worker.child.close()

    def kill(self, workers: Sequence[Worker], *, orphans: bool = False) -> None:
        with self._lock:
            self.leased.difference_update(workers)
            self._last_used = time.monotonic()
            for launcher in {worker.launcher for worker in workers}:
                children = [worker.child for worker in workers if worker.launcher is launcher]
                launcher.end(children, orphans=orphans and not self.leased)
        close_when_ended(workers)

    def kill_from_outside(self, workers: Iterable[Worker]) -> None:
        """Kill workers and every orphaned process, from any thread. Their run finds them dead."""
        if launcher := self._launcher:
            launcher.kill([w.child for w in workers if w.launcher is launcher], orphans=True)

    def waiter(self, sources: Sequence[Any]) -> Callable[[float], list[Any]]:
        return system.waiter(sources)

    def memory(self, host: Host | None) -> system.Memory:
        return system.memory()

    def rendezvous(self, workers: Sequence[Worker], cleanup: contextlib.ExitStack) -> Rendezvous:
        size = max(1, len(workers))  # With no workers, the kernel is the only rank.
        return Rendezvous(ports.reserve("127.0.0.1", cleanup), ["127.0.0.1"] * size, [0] * size)

    def warm(self, *, only_if_running: bool = False) -> None:
        """Let the template or the spares catch up with the notebook's imports, in the background."""
        with interrupts.deferred(), self._lock:
            if self._environment is not None or self._spares.expects_runs or not only_if_running:
                self._spares.expects_runs = True
                if start_method() == "template" or spares.are_worthwhile(self._libraries()):
                    self._refresh()

    def outdate(self) -> None:
        """Have the next lease start a new template and new workers, as after a reload."""
        with self._lock:
            self._is_outdated = True

    def note_stuck_start(self) -> None:
        """Have the next lease start afresh. The supervisor or the template may be what is stuck."""
        self._is_stuck = self._is_outdated = True

    def replace_workers(self) -> None:
        """Have later runs get new workers, here and on every cluster."""
        self.modules.reloads += 1
        self.outdate()

    def shutdown(self, *, final: bool = False) -> None:
        """End every process and free every segment. Runs in progress fail.

        With ``final``, the named resources go too, because their finalizers may never get to run.
        """
        with interrupts.deferred(), self._lock:
            launcher, self._launcher, STATE.end_own_workers = self._launcher, None, None
            idle, leased = self.idle, self.leased
            self.idle, self.leased, self.preloaded = [], set(), []
            if launcher:
                launcher.end([worker.child for worker in (*idle, *leased)])
                launcher.close(is_stuck=self._is_stuck)
            for worker in idle:
                worker.child.close()
            self._environment, self._spares = None, spares.Spares()
            self._lock.notify_all()
            while final and self._named_resources:
                named_resources.remove(self._named_resources.pop())
            if self._named_resources and not budget.in_force():
                self._ensure_launcher()  # The locks that are still in use need a supervisor.
        SEGMENT_CACHE.clear()

    def is_running(self) -> bool:
        return self._launcher is not None

    def helper_pids(self) -> tuple[int, int]:
        """Return the pids of the supervisor and the template, or 0 where there is none."""
        launcher = self._launcher
        return launcher.helpers() if launcher else (0, 0)

    def workers(self) -> list[Worker]:
        with self._lock:
            return [*self.idle, *self.leased]

    def budget_for(self, options: Options) -> budget.Budget:
        """Return the budget that a run's workers check before they start a process."""
        if inherited := budget.in_force():
            return inherited._replace(depth=inherited.depth + 1)
        supervisor, template = self.helper_pids()
        exempt = len(self.idle) + bool(template or start_method() == "template")
        return budget.Budget(supervisor or os.getpid(), options.process_budget, exempt, 1)

    def seconds_to_release(self) -> float | None:
        """Return how long the idle workers will stay, or None if they are not about to go."""
        if self._environment is None or self.leased:
            return None
        return max(0.0, self._last_used + DEFAULTS.options.idle_timeout - time.monotonic())

    def idle_timeout_changed(self) -> None:
        with self._lock:
            self._lock.notify_all()

    def supervisor_pid(self) -> int:
        """Return the pid of the supervisor that cleans up after this process. It may start one."""
        if inherited := budget.in_force():
            return inherited.root
        with self._lock:
            return self._ensure_launcher().helpers()[0]

    def track(self, resource: named_resources.NamedResource, *, exists: bool) -> None:
        """Tell the supervisor whether to remove this resource if the kernel is killed."""
        with self._lock:
            (self._named_resources.add if exists else self._named_resources.discard)(resource)
            if self._launcher:
                self._launcher.track_resource(resource, exists=exists)

    def _ensure_launcher(self) -> system.Launcher:
        is_stuck = self._is_stuck and not self.leased
        if self._launcher and (is_stuck or not self._launcher.alive()):
            self._retire(self.idle)
            self._launcher.close(is_stuck=is_stuck)
            self._launcher = None
        if self._launcher is None:
            self._launcher, self._environment = system.Launcher(_ENTRY), None
            self._last_used, self._is_stuck = time.monotonic(), False
            STATE.end_own_workers = functools.partial(self.shutdown, final=True)
            for resource in list(self._named_resources):
                self._launcher.track_resource(resource, exists=True)
            release = functools.partial(self._release_when_idle, self._launcher)
            threading.Thread(target=release, name="nbpar-idle", daemon=True).start()
        return self._launcher

    def _refresh(self) -> system.Launcher:
        """Bring the template up to date with the notebook, and retire the workers that are not."""
        forking, launcher = start_method() == "template", self._ensure_launcher()
        users_reloaded, library_reloaded = self.modules.reloaded()
        self._is_outdated |= self.upgrades.has_changed(TRACKER.imports.modules)
        now = environment.current()
        renew = self._is_outdated or library_reloaded or now.import_time != self._environment
        if renew:
            self._environment, self._is_outdated = now.import_time, False
            inherited = {"PYTHONHASHSEED": self.hash_seed, **now.variables}
            launcher.renew(environment.for_worker(inherited, 1), fork=forking)
        wanted, self._is_forking = self._libraries() if forking else [], forking
        if template_changed := renew or wanted != self.preloaded:
            launcher.preload(wanted)
            self.preloaded = wanted
        # Forking anew is quicker and lighter than each old worker importing the library.
        if template_changed or users_reloaded:
            self._generation += 1
            self._retire(self.idle)
        return launcher

    def _libraries(self) -> list[str]:
        return [name for name in PRELOADED if name in self.notebook_modules]

    def _choose_idle(self, count: int, threads: int, *, fresh: bool) -> list[Worker]:
        """Return idle workers that can use this many threads. Retire others to make way for new."""
        idle = [worker for worker in self.idle if worker.is_unused] if fresh else self.idle
        others = [worker for worker in idle if worker.status.fixed_threads not in (0, threads)]
        chosen = [worker for worker in idle if worker not in others][:count]
        self._retire(others[: count - len(chosen)])
        return chosen

    def _retire(self, workers: Sequence[Worker]) -> None:
        if workers:
            self.idle = [worker for worker in self.idle if worker not in workers]
            self.kill(workers)

    def _release_when_idle(self, launcher: system.Launcher) -> None:
        with self._lock:
            while self._launcher is launcher:
                launcher.clean_up_if_dead()
                with contextlib.suppress(OSError):  # No descriptor may be left.
                    idle_workers.free_held_values(self.idle)
                    self._prepare_spares(launcher)
                left = self.seconds_to_release()
                if left == 0:
                    self.shutdown()
                else:
                    self._lock.wait(min(left or DEFAULTS.options.idle_timeout, _LOOK_SECONDS))

    def _prepare_spares(self, launcher: system.Launcher) -> None:
        if self._is_forking or self._environment is None or self._is_outdated:
            return
        plan = self._spares.plan(self.idle, len(self.leased), libraries := self._libraries())
        self._retire(plan.to_end)
        self.idle += (started := list(map(self._new_worker, launcher.start(plan.to_start))))
        for worker in (*plan.to_prepare, *started):
            worker.libraries.update(libraries)
            worker.notify(libraries)

    def reset_after_fork(self) -> None:
        """Start empty in a forked copy of the kernel. The processes belong to the original."""
        for worker in (*self.idle, *self.leased):
            worker.child.close()
        if self._launcher:
            self._launcher.disown()
            _disowned.append(self._launcher)
        vars(self).update(vars(LocalPool()))
        STATE.end_own_workers = None


#: A forked copy keeps the original's launchers alive, so that their finalizers do not run in it.
_disowned: list[system.Launcher] = []
POOL = LocalPool()
atexit.register(POOL.modules.release_modules)
atexit.register(POOL.shutdown, final=True)
system.after_fork(POOL.reset_after_fork)
