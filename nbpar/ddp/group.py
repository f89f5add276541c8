"""A `torch.distributed` group for the ranks of a run, on loopback unless they span hosts."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import itertools
import os
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common import current_rank
from nbpar.runtime.common.hooks import Setup
from nbpar.runtime.common.options import Options
from nbpar.runtime.pool.backend import Backend, Rendezvous
from nbpar.runtime.pool.local import Worker

from .stalls import StallDetector

_HOST = "127.0.0.1"


@dataclass
class Group(Setup):
    """Torch's own store would listen on every interface, so rank 0 hosts it on our socket."""

    #: Whether the group outlasts the run, as it must for a kept model.
    lasting: bool
    #: On this machine the notebook makes the socket. On a cluster, rank 0 does.
    listener: socket.socket | None = None
    site: Backend | None = None
    meeting: Rendezvous | None = None

    @classmethod
    def create(
        cls, cleanup: contextlib.ExitStack, options: Options, *, lasting: bool = False
    ) -> Group:
        if options.site:
            return cls(lasting, site=options.site)
        _require_torch()
        importlib.import_module("multiprocessing.reduction")  # which knows how to send a socket
        return cls(lasting, cleanup.enter_context(socket.create_server((_HOST, 0), backlog=1024)))

    def among(self, workers: Sequence[Worker]) -> Group:
        return Group(self.lasting, meeting=self.site.meeting(workers)) if self.site else self

    def call(self, function: Callable[[int], Any], cleanup: contextlib.ExitStack, rank: int) -> Any:
        with self.listener or contextlib.nullcontext():
            if not _joined:
                _joined.append(self._join(rank, current_rank.current().world_size))
        if not self.lasting:
            cleanup.callback(lambda: _joined.pop().leave())
        _joined[0].enter(cleanup)
        with _joined[0].watch():
            return function(rank)

    def _join(self, rank: int, size: int) -> _Membership:
        if self.listener:
            meeting = Rendezvous(self.listener.getsockname()[1], [_HOST] * size, [0] * size)
            return _Membership(meeting, self.listener, rank)
        assert self.meeting
        _require_torch()
        if rank:
            return _Membership(self.meeting, None, rank)
        address = self.meeting.addresses[0]
        with socket.create_server(
            (address, self.meeting.port),
            family=socket.AF_INET6 if ":" in address else socket.AF_INET,
            backlog=1024,
            reuse_port=hasattr(socket, "SO_REUSEPORT"),  # The host's agent has reserved it.
        ) as listener:
            return _Membership(self.meeting, listener, rank)


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise NbparError("DDP needs PyTorch. Install it with: pip install torch")


def _interface(address: str) -> str:
    """The name of the network interface that has this address, where that can be told."""
    if address == _HOST or not system.LOOPBACK:
        return system.LOOPBACK
    interfaces = psutil.net_if_addrs().items()
    return next(
        (name for name, found in interfaces if any(a.address == address for a in found)), ""
    )


_joined: list[_Membership] = []


class _Membership:
    def __init__(self, meeting: Rendezvous, listener: socket.socket | None, rank: int) -> None:
        import torch
        import torch.distributed as dist

        self.dist, self.meeting, self.rank, self.size = dist, meeting, rank, len(meeting.hosts)
        self.neighbours = [r for r, host in enumerate(meeting.hosts) if host == meeting.hosts[rank]]
        hosting = {"master_listen_fd": listener.detach()} if listener and rank == 0 else {}
        self.store = dist.TCPStore(
            meeting.addresses[0],
            meeting.port,
            self.size,
            rank == 0,
            wait_for_workers=False,
            **hosting,
        )
        self.gpus = dist.is_nccl_available() and torch.cuda.device_count() >= len(self.neighbours)
        if len(self.neighbours) < self.size:  # Hosts may differ, and all must use one backend.
            self.store.set(f"gpus{rank}", str(int(self.gpus)))
            self.gpus = all(int(self.store.get(f"gpus{other}")) for other in range(self.size))
        if self.gpus:
            torch.cuda.set_device(self.neighbours.index(rank))
        self.stock = dist.init_process_group
        self.attempts, self.runs = itertools.count(), itertools.count()

    def enter(self, cleanup: contextlib.ExitStack) -> None:
        meeting, hosts = self.meeting, list(dict.fromkeys(self.meeting.hosts))
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), self.rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.size),
            "LOCAL_RANK": self.neighbours.index(self.rank),
            "LOCAL_WORLD_SIZE": len(self.neighbours),
            "GROUP_RANK": hosts.index(meeting.hosts[self.rank]),
            "GROUP_WORLD_SIZE": len(hosts),
            "MASTER_ADDR": meeting.addresses[0],
            "MASTER_PORT": meeting.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_RUN_ID": f"nbpar-{meeting.port}",
        }
        if interface := _interface(address := meeting.addresses[self.rank]):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                # Between hosts, the user may know of a faster network than Dask's.
                variables[name] = interface if address == _HOST else os.environ.get(name, interface)
        cleanup.callback(_restore, {name: os.environ.get(name) for name in variables})
        os.environ.update({name: str(value) for name, value in variables.items()})
        self.join()

        @functools.wraps(self.stock)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self.check(inspect.signature(self.stock).bind(*args, **kwargs).arguments)
            self.join()

        _swap(self.stock, init_process_group)
        cleanup.callback(_swap, init_process_group, self.stock)

    def watch(self) -> StallDetector:
        store = self.dist.PrefixStore(f"run{next(self.runs)}", self.store)
        return StallDetector(self.dist, store, self.rank, self.size)

    def join(self) -> None:
        """Also after the user's code has destroyed the group."""
        if not self.dist.is_initialized():
            store = self.dist.PrefixStore(f"group{next(self.attempts)}", self.store)
            backend = "cpu:gloo,cuda:nccl" if self.gpus else "gloo"
            self.stock(backend, store=store, rank=self.rank, world_size=self.size)

    def check(self, given: dict[str, Any]) -> None:
        for name, ours in (("rank", self.rank), ("world_size", self.size)):
            if given.get(name, -1) not in (-1, ours):
                raise NbparError(
                    f"init_process_group was given {name}={given[name]}, but here it is {ours}.\n"
                    "  nbpar has set the group up already: remove the call, or use `rank` and `world_size`."
                )
        if "nccl" in str(given.get("backend")).lower() and not self.gpus:
            raise NbparError(
                f"init_process_group asked for NCCL, which needs a GPU for each of the {self.size} ranks.\n"
                '  nbpar has set up a gloo group: remove the call, or pass "gloo".'
            )

    def leave(self) -> None:
        if self.dist.is_initialized():
            self.dist.destroy_process_group()
        del self.store


def _swap(old: object, new: object) -> None:
    for name in ("torch.distributed", "torch.distributed.distributed_c10d", "__main__"):
        names = vars(sys.modules[name])
        if names.get("init_process_group") is old:
            names["init_process_group"] = new


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
