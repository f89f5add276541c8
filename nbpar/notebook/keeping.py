"""`--keep` and `--ddp`: which workers a cell runs on, and what they hold for the next one."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from nbpar.ddp import Group
from nbpar.errors import NbparError
from nbpar.runtime.common.hooks import RankWrapper
from nbpar.runtime.common.options import Options
from nbpar.runtime.pool.backend import Backend
from nbpar.runtime.run import reporter
from nbpar.runtime.run.lease import KeptLease, Lease
from nbpar.runtime.worker.keep import Keep
from nbpar.transfer.sender import Sender

from . import name_usage
from .source import Source

_ABSENT = object()


class CellFlags(NamedTuple):
    """The flags of a cell that bear on which workers it runs on."""

    keep: list[str]
    outs: list[str]
    ddp: bool
    #: Whether the cell gave `--workers` itself.
    sized: bool


class RankSetup(NamedTuple):
    """How to run a cell on every rank."""

    options: Options
    lease: Lease
    wrappers: Sequence[RankWrapper]
    kept: frozenset[str] = frozenset()


class Keeper:
    def __init__(self) -> None:
        self.lease = KeptLease()
        self._ddp = False
        #: What each kept name meant in the notebook, so that rebinding it can be noticed.
        self._bindings: dict[str, Any] = {}
        #: Why each name that is no longer in the workers is not.
        self._lost: dict[str, str] = {}

    def review(self, namespace: dict[str, Any]) -> None:
        """Let go of the names that the notebook has rebound, and of workers that hold nothing."""
        for name, value in list(self._bindings.items()):
            if namespace.get(name, _ABSENT) is not value:
                del self._bindings[name]
                self._lost.pop(name, None)
                self.lease.names.discard(name)
        if self.lease.names and not self.lease.is_whole():
            lost = [
                worker.host.name for worker in self.lease.workers if worker.host and worker.lost
            ]
            self._lose(f"the host {lost[0]} was lost" if lost else "its workers were stopped")
        elif self.lease.workers and not self.lease.names:
            self._lose("")

    def _lose(self, why: str) -> None:
        self._lost |= dict.fromkeys(self.lease.names, why)
        self.lease.end()
        self.lease, self._ddp = KeptLease(), False

    def _wanted(self, namespace: dict[str, Any], source: Source, outs: list[str]) -> set[str]:
        """The names that a cell reads before setting them, itself or through its functions."""
        reads = name_usage.analyse(source.tree.body, outs).reads
        sender = Sender(namespace, None)
        sender.provided |= self._bindings.keys()
        sender.define(sender.variables(reads))
        return self._bindings.keys() & (reads.keys() | sender.read_by_functions)

    @contextlib.contextmanager
    def arranged(
        self,
        namespace: dict[str, Any],
        source: Source,
        options: Options,
        backend: Backend,
        asked: CellFlags,
    ) -> Iterator[RankSetup]:
        """Choose the workers for a cell, and afterwards note what they keep."""
        keep, outs, ddp, sized = asked
        self.review(namespace)
        wanted = self._wanted(namespace, source, outs + keep) if self._bindings else set()
        usage = name_usage.analyse(source.tree.body)
        # `--keep model` with `model = DDP(model)` is run again to start over, not to wrap it twice.
        anew = set(keep) & (usage.bound - usage.updated) & namespace.keys()
        wanted -= anew
        if gone := sorted((wanted - (set(keep) & namespace.keys())) & self._lost.keys()):
            raise NbparError(
                f"`{gone[0]}` was kept in the workers, but is lost: {self._lost[gone[0]]}.\n"
                f"  Run the cell that made it, with --keep {gone[0]}, again."
            )
        resumed = bool(wanted & self.lease.names)
        if not (resumed or keep):
            yield RankSetup(options, Lease(backend), [Group()] if ddp else [])
            return
        if resumed and options.on is None:
            backend = self.lease.backend
        if backend is not self.lease.backend and options.workers != 0:
            if resumed:
                where = "on a cluster" if self.lease.backend.remote else "on this machine"
                flag = "the same --on" if self.lease.backend.remote else "--on local"
                raise UsageError(
                    f"`{min(wanted & self.lease.names)}` is kept {where}, so this cell needs {flag}."
                )
            self._lose("a cell that ran somewhere else used --keep")
        size = len(self.lease.workers)
        if resumed and sized and options.worker_count != size:
            name = min(wanted & self.lease.names)
            raise UsageError(
                f"`{name}` is kept in {size} workers, so this cell needs --workers {size}."
            )
        if not resumed and options.worker_count == 0:
            raise UsageError("--keep needs workers. With --workers 0, use --out name@0.")
        if not resumed and sized and options.worker_count != size:
            self._lose("a cell with another number of workers used --keep")
        lease = self.lease
        if restarted := sorted(anew & lease.names & usage.reads.keys()):
            reporter.choose(quiet=options.quiet).hint(
                f"this cell assigns `{restarted[0]}`, so it starts from the notebook's and not from the kept one."
            )
        lease.backend = backend
        lease.held = lease.names - anew
        lease.names |= set(keep)
        self._ddp |= ddp
        wrappers: list[RankWrapper] = [Keep(sorted(lease.names), sorted(lease.held))]
        wrappers += [Group(lasting=True)] if self._ddp else []
        options = dataclasses.replace(options, workers=len(lease.workers) or options.worker_count)
        before = lease.names - (set(keep) - self._bindings.keys())
        try:
            yield RankSetup(options, lease, wrappers, frozenset(lease.names))
        except BaseException as error:
            lease.names = before
            if not lease.is_whole():
                self._lose(f"a run failed with {type(error).__name__}")
            raise
        self._bindings |= {name: namespace.get(name, _ABSENT) for name in lease.names}
        self._lost = {name: why for name, why in self._lost.items() if name not in lease.names}


KEEPER = Keeper()
