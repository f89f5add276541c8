"""A `torch.distributed` group for the ranks of a run, which stays on loopback."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import itertools
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import system
from ..errors import NbparError
from ..runtime import identity
from ..runtime.hooks import Setup
from .stalls import Watch

_HOST = "127.0.0.1"


@dataclass
class Group(Setup):
    """Torch's own store would listen on every interface, so rank 0 hosts it on our socket."""

    listener: socket.socket
    #: Whether the group outlasts the run, as it must for a kept model.
    lasting: bool

    @classmethod
    def create(cls, cleanup: contextlib.ExitStack, *, lasting: bool = False) -> Group:
        if importlib.util.find_spec("torch") is None:
            raise NbparError("DDP needs PyTorch. Install it with: pip install torch")
        importlib.import_module("multiprocessing.reduction")  # which knows how to send a socket
        return cls(cleanup.enter_context(socket.create_server((_HOST, 0), backlog=1024)), lasting)

    def call(self, function: Callable[[int], Any], cleanup: contextlib.ExitStack, rank: int) -> Any:
        with self.listener:
            if not _joined:
                _joined.append(_Membership(self.listener, rank, identity.current().world_size))
        if not self.lasting:
            cleanup.callback(lambda: _joined.pop().leave())
        _joined[0].enter(cleanup)
        with _joined[0].watch():
            return function(rank)


_joined: list[_Membership] = []


class _Membership:
    def __init__(self, listener: socket.socket, rank: int, size: int) -> None:
        import torch
        import torch.distributed as dist

        self.dist, self.rank, self.size = dist, rank, size
        self.port = listener.getsockname()[1]
        self.gpus = dist.is_nccl_available() and torch.cuda.device_count() >= size
        if self.gpus:
            torch.cuda.set_device(rank)
        hosting = {"master_listen_fd": listener.detach()} if rank == 0 else {}
        self.store = dist.TCPStore(
            _HOST, self.port, size, rank == 0, wait_for_workers=False, **hosting
        )
        self.stock = dist.init_process_group
        self.attempts, self.runs = itertools.count(), itertools.count()

    def enter(self, cleanup: contextlib.ExitStack) -> None:
        variables = {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), self.rank),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), self.size),
            "GROUP_RANK": 0,
            "GROUP_WORLD_SIZE": 1,
            "MASTER_ADDR": _HOST,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_RUN_ID": f"nbpar-{self.port}",
        }
        if system.LOOPBACK:
            variables |= dict.fromkeys(
                ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), system.LOOPBACK
            )
        cleanup.callback(_restore, {name: os.environ.get(name) for name in variables})
        os.environ.update({name: str(value) for name, value in variables.items()})
        self.join()

        @functools.wraps(self.stock)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self.check(inspect.signature(self.stock).bind(*args, **kwargs).arguments)
            self.join()

        _swap(self.stock, init_process_group)
        cleanup.callback(_swap, init_process_group, self.stock)

    def watch(self) -> Watch:
        store = self.dist.PrefixStore(f"run{next(self.runs)}", self.store)
        return Watch(self.dist, store, self.rank, self.size)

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
