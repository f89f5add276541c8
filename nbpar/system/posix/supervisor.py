"""The supervisor is the process that starts, reaps and kills every worker.

A kernel can be killed or interrupted at any line, so it cannot be trusted to clean up. The
supervisor runs no user code and never blocks on a worker, so it acts even when workers are stuck.
On Linux it is a subreaper, which means that it adopts the workers' orphans and can kill them too.
When the kernel is gone, it ends every descendant, removes the named resources, and exits.

The kernel only sends requests, and the `on_*` methods handle them. The supervisor reports a child's
end by writing to the child's page and shutting its channel down. If the supervisor is killed, its
workers die too (`child.die_with`), and the kernel kills what they had started (`survivors`).
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from typing import Any

import psutil

from nbpar.system.descriptors import raise_limit
from nbpar.system.handle import Handle
from nbpar.system.launch import command
from nbpar.system.named_resources import NamedResource, list_existing, remove
from nbpar.system.tree import Tree, children_of, is_live, kill_trees
from . import child, template
from .channel import Channel, Output, wait
from .child_record import STATUS, ChildRecord

assert sys.platform != "win32"

_CHILD = f"{child.__name__}:main"
_TEMPLATE = f"{template.__name__}:main"


class _Supervisor:
    def __init__(self, entry: str, control: Channel, page: Handle) -> None:
        self.page = page
        self.entry = entry
        self.control = control
        self.children: dict[int, ChildRecord] = {}
        self.env: dict[str, str] = {}
        self.path: list[str] = []
        self.forking = False
        #: The kernel made these, and will remove them itself if it was alive to say "exit".
        self.resources: set[NamedResource] = set()
        self.orderly_exit = False
        self.modules: list[str] = []
        self.template: Channel | None = None
        self.template_pid = 0
        # A Popen that is dropped gets reaped by the next one, which would steal the exit code.
        self.spawned: dict[int, subprocess.Popen[bytes]] = {}
        # This stays open: Python can deadlock in a signal's handler if it cannot write to it.
        self.wakeup = Output.pair()

    def serve(self, kernel: int) -> None:
        signals, wakeup = self.wakeup
        os.set_blocking(wakeup.value, False)
        signal.set_wakeup_fd(wakeup.value, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # The control socket does not show the kernel's death if a fork of it keeps the socket open.
        while os.getppid() == kernel:
            sources: list[Channel | Output] = [signals, self.control]
            if self.control in wait([*sources, *filter(None, [self.template])], 0.25):
                try:
                    data, handles = self.control.receive()
                except EOFError:
                    return
                kind, *args = pickle.loads(data)
                if kind == "exit":
                    self.orderly_exit = True
                    return
                getattr(self, f"on_{kind}")(handles, *args)
                del handles
            signals.read()
            self.reap()
            self.kill_overdue()

    def on_renew(self, _: list[Handle], env: dict[str, str], path: list[str], fork: bool) -> None:
        self.drop_template()
        self.env, self.path, self.forking, self.modules = env, path, fork, []

    def on_preload(self, _: list[Handle], modules: list[str], path: list[str]) -> None:
        self.modules, self.path = modules, path
        self.tell_template(("preload", modules, path))

    def on_resource(self, _: list[Handle], resource: NamedResource, exists: bool) -> None:
        (self.resources.add if exists else self.resources.discard)(resource)

    def on_start(self, handles: list[Handle], tokens: list[int], path: list[str]) -> None:
        self.path = path
        for at, token in enumerate(tokens):
            first = at * child.FDS_PER_CHILD
            self.children[token] = ChildRecord(handles[first : first + child.FDS_PER_CHILD])
        if self.forking:
            self.tell_template(("fork", tokens), handles)
        else:
            self.spawn_pending()

    def on_kill(self, _: list[Handle], tokens: list[int], orphans: bool) -> None:
        records = [self.children[token] for token in tokens if token in self.children]
        for record in records:
            record.kill_requested = True
            record.signal_group(signal.SIGSTOP)  # This stops them all at once, unlike a walk.
        kill_trees([record.pid for record in records if record.pid])
        # A process that forks and exits slips away from each walk, and is adopted.
        for _round in range(20 if orphans else 0):
            if not (left := list(filter(is_live, self.orphans()))):
                break
            kill_trees(left)

    def on_end(self, handles: list[Handle], tokens: list[int], orphans: bool) -> None:
        records = {token: self.children[token] for token in tokens if token in self.children}
        healthy = {token: record for token, record in records.items() if record.is_waiting()}
        if healthy:
            tree = Tree(os.getpid())
            for record in healthy.values():
                record.ask_to_exit(tree)
        self.on_kill(handles, list(records.keys() - healthy.keys()), orphans)

    def kill_overdue(self) -> None:
        if overdue := [token for token, record in self.children.items() if record.is_overdue()]:
            self.on_kill([], overdue, False)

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

    def spawn_pending(self) -> None:
        for token, record in list(self.children.items()):
            if record.pid is not None:
                continue
            channel, page, stdout, stderr = (handle.value for handle in record.handles)
            if record.kill_requested:
                self.children.pop(token).ended(-signal.SIGKILL)
                continue
            try:
                record.started(self.popen(_CHILD, [channel, page], stdout=stdout, stderr=stderr))
            except OSError as error:
                with contextlib.suppress(OSError):
                    os.write(stderr, f"{error}\n".encode())
                self.children.pop(token).ended(1)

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

    def read_template(self) -> None:
        while self.template and wait([self.template], 0):
            try:
                pids = pickle.loads(self.template.receive()[0])
            except EOFError:
                self.drop_template()
                return
            for token, pid in pids.items():
                _await_adoption(pid)
                self.children[token].started(pid)
            kill_trees([pid for token, pid in pids.items() if self.children[token].kill_requested])

    def drop_template(self) -> None:
        """Kill the template and the workers that it has not reported, and spawn those anew."""
        if self.template:
            self.template.close()
            self.template = None
            kill_trees(self.orphans() + ([self.template_pid] if self.template_pid else []))
            self.template_pid = 0
        self.spawn_pending()

    def orphans(self) -> list[int]:
        """Return the adopted processes, which are orphans of workers or of their children."""
        adopted = children_of(os.getpid())
        self.read_template()  # This comes second, as a worker is reported before it is adopted.
        known = {self.template_pid, *(record.pid for record in self.children.values())}
        return [pid for pid in adopted if pid not in known]

    def wait_for_exits(self) -> dict[int, int]:
        codes = {}
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
                if process := self.spawned.pop(ended[0], None):
                    process.returncode = codes[ended[0]]
        return codes

    def reap(self) -> None:
        codes = self.wait_for_exits()
        if self.template_pid in codes:
            self.template_pid = 0
        self.read_template()
        for token, record in list(self.children.items()):
            if record.pid in codes:
                del self.children[token]
                record.signal_group(signal.SIGKILL)
                pid = record.pid
                left = [p for p in self.orphans() if not self.children or _session(p) == pid]
                kill_trees([*left, *record.descendants_left()])
                record.ended(codes[record.pid])

    def let_children_exit(self) -> None:
        self.on_end([], list(self.children), True)
        while any(r.deadline and not r.kill_requested for r in self.children.values()):
            wait([self.wakeup[0]], 0.05)
            self.wakeup[0].read()
            self.reap()
            self.kill_overdue()

    def end_everything(self) -> None:
        deadline = time.monotonic() + 5
        while (left := children_of(os.getpid())) and time.monotonic() < deadline:
            kill_trees(left)
            for record in self.children.values():
                if record.pid in left:
                    # Without a subreaper (macOS), the group is the only way to a worker's orphans.
                    record.signal_group(signal.SIGKILL)
            time.sleep(0.002)
            self.wait_for_exits()
        found = list_existing(os.getpid())
        for resource in found - self.resources if self.orderly_exit else found | self.resources:
            remove(resource)


def _await_adoption(pid: int) -> None:
    """Wait until a forked worker has left the template's tree, with which it could be killed."""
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
    raise_limit()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    supervisor = _Supervisor(entry, Channel(Handle(control_fd)), Handle(page_fd))
    try:
        supervisor.serve(kernel)
        supervisor.let_children_exit()
    finally:
        supervisor.end_everything()
    os._exit(0)
