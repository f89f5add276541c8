"""This module chooses the workers for a cell, and tracks the variables that `--keep` left in them.

A cell that reads a kept name, or keeps one, runs on the workers that hold them. Any other cell
gets ordinary workers. A name is kept until the notebook rebinds it, or its workers are lost.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from nbpar.ddp.group import TorchGroup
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


class CellRequest(NamedTuple):
    """These variables and flags decide which workers a cell runs on."""

    namespace: dict[str, Any]
    keep: list[str]
    outs: list[str]
    ddp: bool
    gave_workers: bool


class RankSetup(NamedTuple):
    """This says how to run a cell on every rank."""

    options: Options
    lease: Lease
    wrappers: Sequence[RankWrapper]
    kept: frozenset[str] = frozenset()


class KeptVariables:
    """This is the kernel's record of the kept names, and of the workers that hold their values."""

    def __init__(self) -> None:
        self.lease = KeptLease()
        self._ddp = False
        #: This is each kept name's value in the notebook, so that a rebinding can be noticed.
        self._bindings: dict[str, Any] = {}
        #: This has the reason why each lost name was lost.
        self._lost: dict[str, str] = {}

    def drop_stale(self, namespace: dict[str, Any]) -> None:
        """Let go of the names that the notebook has rebound, and of workers that hold nothing."""
        for name, value in list(self._bindings.items()):
            if namespace.get(name, _ABSENT) is not value:
                del self._bindings[name]
                self._lost.pop(name, None)
                self.lease.names.discard(name)
        if self.lease.names and not self.lease.is_whole():
            lost = [w.host.name for w in self.lease.workers if w.host and w.lost]
            self._lose(f"the host {lost[0]} was lost" if lost else "its workers were stopped")
        elif self.lease.workers and not self.lease.names:
            self._lose("")

    def _lose(self, why: str) -> None:
        self._lost |= dict.fromkeys(self.lease.names, why)
        self.lease.end()
        self.lease, self._ddp = KeptLease(), False

    def _names_read(self, cell: CellRequest, source: Source) -> set[str]:
        """Return the kept or lost names that a cell reads before it sets them, even in a call."""
        reads = name_usage.analyse(source.tree.body, cell.outs + cell.keep).reads
        sender = Sender(cell.namespace, None)
        sender.provided |= self._bindings.keys()
        sender.define(sender.variables(reads))
        return self._bindings.keys() & (reads.keys() | sender.read_by_functions)

    @contextlib.contextmanager
    def setup_for(
        self, cell: CellRequest, source: Source, options: Options, backend: Backend
    ) -> Iterator[RankSetup]:
        """Choose the workers for a cell, and afterwards record what they keep."""
        self.drop_stale(namespace := cell.namespace)
        keep, usage = set(cell.keep), name_usage.analyse(source.tree.body)
        wanted = self._names_read(cell, source) if self._bindings else set()
        # `--keep model` with `model = DDP(model)` is run again to start over, not to wrap it twice.
        anew = keep & (usage.bound - usage.updated) & namespace.keys()
        wanted -= anew
        if gone := sorted((wanted - (keep & namespace.keys())) & self._lost.keys()):
            raise NbparError(
                f"`{gone[0]}` was kept in the workers, but is lost: {self._lost[gone[0]]}.\n"
                f"  Run the cell that made it, with --keep {gone[0]}, again."
            )
        if options.as_job and (kept := keep | (wanted & self.lease.names)):
            raise UsageError(
                f"--background cannot use the kept `{min(kept)}`, because other cells need its "
                f"workers too. Bring the value back with --out {min(kept)}@0 instead."
            )
        resized = cell.gave_workers and options.worker_count != len(self.lease.workers)
        if resumed := wanted & self.lease.names:
            backend = self.lease.backend if options.on is None else backend
            self._require_same_workers(min(resumed), options, backend, resized)
        elif keep:
            self._replace_unfit_workers(options, backend, resized)
        else:
            yield RankSetup(options, Lease(backend), [TorchGroup()] if cell.ddp else [])
            return
        lease = self.lease
        if restarted := sorted(anew & lease.names & usage.reads.keys()):
            reporter.choose(quiet=options.quiet).hint(
                f"this cell assigns `{restarted[0]}`, so it starts from the notebook's and not from the kept one."
            )
        lease.backend, lease.held = backend, lease.names - anew
        lease.names |= keep
        self._ddp |= cell.ddp
        yield from self._run_on_kept(cell, options)

    def _require_same_workers(
        self, name: str, options: Options, backend: Backend, resized: bool
    ) -> None:
        """Refuse a cell that reads the kept ``name`` but asks for other workers."""
        if backend is not self.lease.backend and options.workers != 0:
            where = "on a cluster" if self.lease.backend.remote else "on this machine"
            flag = "the same --on" if self.lease.backend.remote else "--on local"
            raise UsageError(f"`{name}` is kept {where}, so this cell needs {flag}.")
        if resized:
            n = len(self.lease.workers)
            raise UsageError(f"`{name}` is kept in {n} workers, so this cell needs --workers {n}.")

    def _replace_unfit_workers(self, options: Options, backend: Backend, resized: bool) -> None:
        """Give up the kept workers if a cell that reads nothing from them asks for others."""
        if options.worker_count == 0:
            raise UsageError("--keep needs workers. With --workers 0, use --out name@0.")
        if backend is not self.lease.backend:
            self._lose("a cell that ran somewhere else used --keep")
        elif resized:
            self._lose("a cell with another number of workers used --keep")

    def _run_on_kept(self, cell: CellRequest, options: Options) -> Iterator[RankSetup]:
        """Yield the setup. Then record the kept names, or forget the new ones if the run failed."""
        lease = self.lease
        wrappers: list[RankWrapper] = [Keep(sorted(lease.names), sorted(lease.held))]
        wrappers += [TorchGroup(lasting=True)] if self._ddp else []
        options = dataclasses.replace(options, workers=len(lease.workers) or options.worker_count)
        before = lease.names - (set(cell.keep) - self._bindings.keys())
        try:
            yield RankSetup(options, lease, wrappers, frozenset(lease.names))
        except BaseException as error:
            lease.names = before
            if not lease.is_whole():
                self._lose(f"a run failed with {type(error).__name__}")
            raise
        self._bindings |= {name: cell.namespace.get(name, _ABSENT) for name in lease.names}
        self._lost = {name: why for name, why in self._lost.items() if name not in lease.names}


KEPT = KeptVariables()
