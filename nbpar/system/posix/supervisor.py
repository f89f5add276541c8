"""The process that owns every worker: it starts them, reaps them, and outlives the kernel
just long enough to kill them.

It runs no user code and never waits on a child, so it answers even when workers are stuck.
The kernel only ever sends to it. A child's end is reported on that child's page and channel.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

import psutil

from nbpar.system import descriptors, named_resources
from nbpar.system.launch import command
from nbpar.system.tree import children_of, is_live, kill_trees

from . import child, template
from .channel import Channel, Output, wait
from .memory import Handle

assert sys.platform != "win32"

#: At the start of a child's page, and of the template's: its pid, whether it has ended, and how.
STATUS = struct.Struct("iii")

_CHILD = f"{child.__name__}:run"
_TEMPLATE = f"{template.__name__}:main"


@dataclass
class _Ward:
    handles: list[Handle]
    pid: int | None = None
    doomed: bool = False

    def started(self, pid: int) -> None:
        self.pid = pid
        del self.handles[2:]
        os.pwrite(self.handles[1].value, STATUS.pack(pid, 0, 0), 0)

    def ended(self, code: int) -> None:
        os.pwrite(self.handles[1].value, STATUS.pack(self.pid or 0, 1, code), 0)
        # A shutdown reaches the kernel even if a stray grandchild holds a copy of the socket.
        with socket.socket(fileno=self.handles[0].detach()) as end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class _Supervisor:
    def __init__(self, entry: str, control: Channel, page: Handle) -> None:
        self.page = page
        self.entry = entry
        self.control = control
        self.wards: dict[int, _Ward] = {}
        self.env: dict[str, str] = {}
        self.path: list[str] = []
        self.forking = False
        #: What the kernel made and has not yet removed, and whether it is still there to do so.
        self.leftovers: set[named_resources.NamedResource] = set()
        self.dismissed = False
        self.modules: list[str] = []
        self.template: Channel | None = None
        self.template_pid = 0
        # A Popen that is dropped gets reaped by the next one, which would steal the exit code.
        self.spawned: dict[int, subprocess.Popen[bytes]] = {}
        # Open to the end: Python can deadlock in a signal's handler if it cannot write to this.
        self.wakeup = Output.pair()

    def serve(self, kernel: int) -> None:
        alarm, wakeup = self.wakeup
        os.set_blocking(wakeup.value, False)
        signal.set_wakeup_fd(wakeup.value, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # The control socket alone cannot tell: a forked child of the kernel keeps it open.
        while os.getppid() == kernel:
            sources: list[Channel | Output] = [alarm, self.control]
            if self.control in wait([*sources, *filter(None, [self.template])], 0.25):
                try:
                    data, handles = self.control.receive()
                except EOFError:
                    return
                kind, *args = pickle.loads(data)
                if kind == "exit":
                    self.dismissed = True
                    return
                getattr(self, f"on_{kind}")(handles, *args)
                del handles
            alarm.read()
            self.reap()

    def on_renew(self, _: list[Handle], env: dict[str, str], path: list[str], fork: bool) -> None:
        self.drop_template()
        self.env, self.path, self.forking, self.modules = env, path, fork, []

    def on_preload(self, _: list[Handle], modules: list[str], path: list[str]) -> None:
        self.modules, self.path = modules, path
        self.tell_template(("preload", modules, path))

    def on_leftover(self, _: list[Handle], leftover: tuple[str, str], exists: bool) -> None:
        (self.leftovers.add if exists else self.leftovers.discard)(leftover)

    def on_start(self, handles: list[Handle], tokens: list[int], path: list[str]) -> None:
        self.path = path
        for at, token in enumerate(tokens):
            first = at * child.FDS_PER_CHILD
            self.wards[token] = _Ward(handles[first : first + child.FDS_PER_CHILD])
        if self.forking:
            self.tell_template(("fork", tokens), handles)
        else:
            self.spawn_owed()

    def on_kill(self, _: list[Handle], tokens: list[int], strays: bool) -> None:
        wards = [self.wards[token] for token in tokens if token in self.wards]
        for ward in wards:
            ward.doomed = True
            if ward.pid:
                with contextlib.suppress(OSError):
                    os.killpg(ward.pid, signal.SIGSTOP)  # at one stroke, unlike a walk of the tree
        kill_trees([ward.pid for ward in wards if ward.pid])
        # A process that forks and exits slips away from each walk, and is adopted.
        for _round in range(20 if strays else 0):
            if not (left := list(filter(is_live, self.strays()))):
                break
            kill_trees(left)

    def popen(self, entry: str, fds: list[int], **streams: Any) -> int:
        process = subprocess.Popen(
            command(entry, self.path, self.entry, os.getpid(), *fds),
            env=self.env,
            pass_fds=fds,
            start_new_session=True,
            **streams,
        )
        self.spawned[process.pid] = process
        return process.pid

    def spawn_owed(self) -> None:
        for token, ward in list(self.wards.items()):
            if ward.pid is not None:
                continue
            channel, page, stdout, stderr = (handle.value for handle in ward.handles)
            if ward.doomed:
                self.wards.pop(token).ended(-signal.SIGKILL)
                continue
            try:
                ward.started(self.popen(_CHILD, [channel, page], stdout=stdout, stderr=stderr))
            except OSError as error:
                with contextlib.suppress(OSError):
                    os.write(stderr, f"{error}\n".encode())
                self.wards.pop(token).ended(1)

    def tell_template(self, message: object, handles: list[Handle] | None = None) -> None:
        if not self.forking:
            return
        try:
            if self.template is None:
                self.template, theirs = Channel.pair()
                self.template_pid = self.popen(_TEMPLATE, [theirs.value], stderr=subprocess.DEVNULL)
                os.pwrite(self.page.value, STATUS.pack(self.template_pid, 0, 0), 0)
                self.template.send(pickle.dumps(("preload", self.modules, self.path)))
            self.template.send(pickle.dumps(message), handles or ())
        except (OSError, EOFError):
            self.drop_template()

    def hear_template(self) -> None:
        while self.template and wait([self.template], 0):
            try:
                pids = pickle.loads(self.template.receive()[0])
            except EOFError:
                self.drop_template()
                return
            for token, pid in pids.items():
                _await_adoption(pid)
                self.wards[token].started(pid)
            kill_trees([pid for token, pid in pids.items() if self.wards[token].doomed])

    def drop_template(self) -> None:
        """End the template and any worker that it has not reported; spawn those plainly."""
        if self.template:
            self.template.close()
            self.template = None
            kill_trees(self.strays() + ([self.template_pid] if self.template_pid else []))
            self.template_pid = 0
        self.spawn_owed()

    def strays(self) -> list[int]:
        """Adopted processes: the orphans of workers, and of their children."""
        adopted = children_of(os.getpid())
        self.hear_template()  # after listing: a worker is reported before it is adopted
        known = {self.template_pid, *(ward.pid for ward in self.wards.values())}
        return [pid for pid in adopted if pid not in known]

    def collect(self) -> dict[int, int]:
        codes = {}
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
                if process := self.spawned.pop(ended[0], None):
                    process.returncode = codes[ended[0]]
        return codes

    def reap(self) -> None:
        codes = self.collect()
        if self.template_pid in codes:
            self.template_pid = 0
        self.hear_template()
        for token, ward in list(self.wards.items()):
            if ward.pid in codes:
                del self.wards[token]
                with contextlib.suppress(OSError):
                    os.killpg(ward.pid, signal.SIGKILL)
                kill_trees([p for p in self.strays() if not self.wards or _session(p) == ward.pid])
                ward.ended(codes[ward.pid])

    def end_everything(self) -> None:
        deadline = time.monotonic() + 5
        while (left := children_of(os.getpid())) and time.monotonic() < deadline:
            kill_trees(left)
            for ward in self.wards.values():
                if ward.pid in left:
                    # Without a subreaper (macOS), the group is the only way to a worker's orphans.
                    with contextlib.suppress(OSError):
                        os.killpg(ward.pid, signal.SIGKILL)
            time.sleep(0.002)
            self.collect()
        found = named_resources.find(os.getpid())
        for leftover in found - self.leftovers if self.dismissed else found | self.leftovers:
            named_resources.remove(leftover)


def _await_adoption(pid: int) -> None:
    """Until the go-between has exited, killing the template's tree would kill this worker too."""
    deadline = time.monotonic() + 1
    with contextlib.suppress(psutil.Error):
        while psutil.Process(pid).ppid() != os.getpid() and time.monotonic() < deadline:
            time.sleep(0.001)


def _session(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(pid)
    return None


def main(entry: str, kernel: int, control_fd: int, page_fd: int) -> None:
    child.prctl(child.PR_SET_CHILD_SUBREAPER, 1)
    descriptors.raise_limit()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    supervisor = _Supervisor(entry, Channel(Handle(control_fd)), Handle(page_fd))
    try:
        supervisor.serve(kernel)
    finally:
        supervisor.end_everything()
    os._exit(0)
