"""This module is the kernel's side of the supervisor, which it starts and sends requests to."""

import contextlib
import itertools
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import psutil

from nbpar.adapters.pydevd_internals import without_debugger
from nbpar.system.ending import GRACE_SECONDS
from nbpar.system.handle import Handle
from nbpar.system.launch import LAUNCHER_VARIABLE, PAGE_SIZE, command, search_path
from nbpar.system.named_resources import NamedResource
from . import supervisor
from .channel import Channel, Output
from .child_record import STATUS
from .memory import create_segment, map_segment
from .survivors import kill_survivors

assert sys.platform != "win32"

_AT_ONCE = 8  # A request starts at most this many children, to bound the descriptors in flight.


class Child:
    """This is a process that the supervisor was asked to start. Its channel closes at its end."""

    def __init__(self, token: int, theirs: list[Handle]) -> None:
        self.token = token
        segment = create_segment(PAGE_SIZE)
        self.page = map_segment(segment, PAGE_SIZE, "shared")
        self.stdout, stdout = Output.pair()
        self.stderr, stderr = Output.pair()
        self.channel, channel = Channel.pair()
        theirs += [channel, segment, stdout, stderr]

    @property
    def pid(self) -> int:
        """The process's pid, which is 0 until it has started."""
        return int(STATUS.unpack_from(self.page)[0])

    def running(self) -> bool:
        return self.exit_code() is None

    def exit_code(self) -> int | None:
        _, ended, code = STATUS.unpack_from(self.page)
        return code if ended else None

    def close(self) -> None:
        for end in (self.channel, self.stdout, self.stderr):
            end.close()


class Launcher:
    """This starts children that run ``entry(channel, page)``, and makes sure that they end.

    Requests wait for no reply, so each is safe to interrupt and to make from a finalizer.
    """

    def __init__(self, entry: str) -> None:
        self._control, theirs = Channel.pair()
        self._errors, stderr = Output.pair()
        self._has_cleaned_up = False
        self._id = secrets.token_hex(8)
        self._children: weakref.WeakSet[Child] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._outbox: deque[tuple[bytes, Sequence[Handle]]] = deque()
        self._is_sending = False
        self._tokens = itertools.count()
        segment = create_segment(PAGE_SIZE)
        self._page = map_segment(segment, PAGE_SIZE, "shared")
        main = f"{supervisor.__name__}:main"
        with without_debugger():
            self._process = subprocess.Popen(
                command(main, search_path(), entry, os.getpid(), theirs.value, segment.value),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr.value,
                pass_fds=[theirs.value, segment.value],
                start_new_session=True,  # Jupyter's interrupt signals the kernel's whole group.
            )

    def alive(self) -> bool:
        return self._process.poll() is None

    def helpers(self) -> tuple[int, int]:
        """Return the pids of the supervisor and of the template, or 0 for one that is absent."""
        return self._process.pid, STATUS.unpack_from(self._page)[0]

    def failure_text(self) -> str:
        """Explain why children ended with no exit code: say how the supervisor itself ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(1)
            self.clean_up_if_dead()
            said = self._errors.read().decode(errors="replace").strip()
            return f"nbpar's supervisor process {describe_exit(code)}. {said}".strip()
        return ""

    def clean_up_if_dead(self) -> None:
        """If the supervisor was killed, kill what its children had started, as it would have."""
        with self._lock, contextlib.suppress(OSError):  # No descriptor may be left.
            if self._process.poll() and not self._has_cleaned_up:
                kill_survivors({c.pid for c in self._children if c.pid and c.running()}, self._id)
                self._has_cleaned_up = True

    def renew(self, env: dict[str, str], *, fork: bool) -> None:
        """Start later children afresh with ``env``; with ``fork``, from a new template."""
        self._send(("renew", {**env, LAUNCHER_VARIABLE: self._id}, search_path(), fork))

    def preload(self, modules: list[str]) -> None:
        """Have the template import ``modules`` in the background."""
        self._send(("preload", modules, search_path()))

    def track_resource(self, resource: NamedResource, *, exists: bool) -> None:
        """Tell the supervisor whether to remove a named resource if this process is killed."""
        self._send(("resource", resource, exists))

    def start(self, count: int) -> list[Child]:
        children: list[Child] = []
        try:
            while left := min(count - len(children), _AT_ONCE):
                theirs: list[Handle] = []
                for _ in range(left):
                    children.append(Child(next(self._tokens), theirs))
                self._send(("start", [c.token for c in children[-left:]], search_path()), theirs)
        except BaseException:
            self.kill(children)
            for child in children:
                child.close()
            raise
        with self._lock:
            self._children.update(children)
        return children

    def kill(self, children: Sequence[Child], *, orphans: bool = False) -> None:
        """Kill children and their descendants; with ``orphans``, every orphan as well."""
        self._send(("kill", [child.token for child in children], orphans))

    def end(self, children: Sequence[Child], *, orphans: bool = False) -> None:
        """Do as `kill` does, but let healthy children exit by themselves first (see `ending`)."""
        self._send(("end", [child.token for child in children], orphans))

    def close(self, *, is_stuck: bool = False) -> None:
        """End every child and then the supervisor, and wait for that."""
        self._send(("exit",))
        self.disown()
        try:
            self._process.wait(1 if is_stuck else GRACE_SECONDS + 6)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self.clean_up_if_dead()

    def disown(self) -> None:
        """Close the links without ending anything, as a forked copy of the kernel must."""
        self._control.close()
        self._errors.close()

    def _send(self, message: object, handles: Sequence[Handle] = ()) -> None:
        with self._lock:
            self._outbox.append((pickle.dumps(message), handles))
            if self._is_sending:
                return  # This is a finalizer, whose request must not land inside another.
            try:
                self._is_sending = True
                # If the supervisor is gone, each child's channel closes, and that reports it.
                while self._outbox:
                    request = self._outbox.popleft()
                    with contextlib.suppress(EOFError):
                        if self._control.fileno() >= 0:
                            self._control.send(*request)
            finally:
                self._is_sending = False


def interrupt(pid: int) -> None:
    """Raise KeyboardInterrupt in a child. This may raise `psutil.Error`."""
    psutil.Process(pid).send_signal(signal.SIGINT)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
