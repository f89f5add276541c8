"""This module joins the ranks in a `torch.distributed` group, on loopback unless they span hosts.

Torch's own store would listen on every interface, so rank 0 hosts it on a socket of ours.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common.hooks import RankWrapper, Rendezvous
from nbpar.runtime.common.state import STATE
from nbpar.system import ports
from .stalls import StallDetector

_LOOPBACK = "127.0.0.1"


@dataclass
class TorchGroup(RankWrapper):
    """This is the wrapper for `--ddp`, which runs each rank's call inside the process group."""

    #: Whether the group outlasts the run, as it must for a kept model.
    lasting: bool = False
    rendezvous: Rendezvous | None = None

    def prepared(self, rendezvous: Callable[[], Rendezvous]) -> TorchGroup:
        return TorchGroup(self.lasting, rendezvous())

    def call(self, function: Callable[[int], Any], cleanup: contextlib.ExitStack, rank: int) -> Any:
        assert self.rendezvous
        member = STATE.process_group = STATE.process_group or _Membership(self.rendezvous, rank)
        STATE.run.has_changed_worker = True  # Libraries remember the group that they first saw.
        if not self.lasting:
            cleanup.callback(member.leave)
        member.enter(cleanup)
        with member.watch():
            return function(rank)


def _open_store(dist: Any, place: Rendezvous, rank: int) -> Any:
    """Start the group's store in rank 0, or connect to it from another rank."""
    where = place.addresses[0], place.port
    # The libuv server cannot take our socket before torch 2.8, and Windows builds do not have it.
    options: dict[str, Any] = {"wait_for_workers": False, "use_libuv": False}
    if rank == 0:
        try:
            options["master_listen_fd"] = ports.listen(*where).detach()
        except OSError as error:
            raise NbparError(
                f"Rank 0 cannot listen on port {place.port} of {where[0]}: {error.strerror}.\n"
                "  Run this again, and nbpar will choose another port."
            ) from None
    else:  # Torch would wait for rank 0 too, but it pauses for up to a second between attempts.
        ports.wait_for_listener(*where, seconds=10)
    return dist.TCPStore(*where, len(place.hosts), rank == 0, **options)


def _interface(address: str) -> str:
    """Return the name of the network interface that has this address, where that can be told."""
    if address == _LOOPBACK and system.LOOPBACK:
        return system.LOOPBACK
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, nets in interfaces for net in nets if net.address == address), "")


class _Membership:
    """This is one rank's part in the group. With `--keep` it lasts from one run to the next."""

    def __init__(self, place: Rendezvous, rank: int) -> None:
        if importlib.util.find_spec("torch") is None:
            raise NbparError("DDP needs PyTorch. Install it with: pip install torch")
        import torch
        import torch.distributed as dist

        self.dist, self.place, self.rank, self.size = dist, place, rank, len(place.hosts)
        self.local_ranks = [r for r, host in enumerate(place.hosts) if host == place.hosts[rank]]
        self.store = _open_store(dist, place, rank)
        self.gpus = dist.is_nccl_available() and torch.cuda.device_count() >= len(self.local_ranks)
        if len(self.local_ranks) < self.size:  # Hosts may differ, and all must use one backend.
            self.store.set(f"gpus{rank}", str(int(self.gpus)))
            self.gpus = all(int(self.store.get(f"gpus{other}")) for other in range(self.size))
        if self.gpus:
            torch.cuda.set_device(self.local_ranks.index(rank))
        self.torch_init = dist.init_process_group
        self.attempts, self.runs = itertools.count(), itertools.count()

    def enter(self, cleanup: contextlib.ExitStack) -> None:
        """For one run, set torchrun's variables and make `init_process_group` safe to call."""
        place, hosts = self.place, list(dict.fromkeys(self.place.hosts))
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), self.rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.size),
            "LOCAL_RANK": self.local_ranks.index(self.rank),
            "LOCAL_WORLD_SIZE": len(self.local_ranks),
            "GROUP_RANK": hosts.index(place.hosts[self.rank]),
            "GROUP_WORLD_SIZE": len(hosts),
            "MASTER_ADDR": place.addresses[0],
            "MASTER_PORT": place.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_RUN_ID": f"nbpar-{place.port}",
        }
        if interface := _interface(address := place.addresses[self.rank]):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                # Between hosts, the user may know of a faster network than Dask's.
                variables[name] = (
                    interface if address == _LOOPBACK else os.environ.get(name, interface)
                )
        cleanup.callback(_restore, {name: os.environ.get(name) for name in variables})
        os.environ.update({name: str(value) for name, value in variables.items()})
        self.join()

        @functools.wraps(self.torch_init)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self.check(inspect.signature(self.torch_init).bind(*args, **kwargs).arguments)
            self.join()

        _replace_init(self.torch_init, init_process_group)
        cleanup.callback(_replace_init, init_process_group, self.torch_init)

    def watch(self) -> StallDetector:
        store = self.dist.PrefixStore(f"run{next(self.runs)}", self.store)
        return StallDetector(self.dist, store, self.rank, self.size)

    def join(self) -> None:
        """Initialise the process group if there is none, as when the user's code destroyed it."""
        if not self.dist.is_initialized():
            store = self.dist.PrefixStore(f"group{next(self.attempts)}", self.store)
            backend = "cpu:gloo,cuda:nccl" if self.gpus else "gloo"
            self.torch_init(backend, store=store, rank=self.rank, world_size=self.size)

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
        STATE.process_group = None
        if self.dist.is_initialized():
            self.dist.destroy_process_group()
        del self.store


def _replace_init(old: object, new: object) -> None:
    for name in ("torch.distributed", "torch.distributed.distributed_c10d", "__main__"):
        names = vars(sys.modules[name])
        if names.get("init_process_group") is old:
            names["init_process_group"] = new


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
