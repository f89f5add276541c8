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
from collections.abc import Sequence

import psutil

from nbpar.adapters.pydevd_internals import without_debugger
from nbpar.system.ending import GRACE_SECONDS
from nbpar.system.handle import Handle
from nbpar.system.launch import LAUNCHER_VARIABLE, PAGE_SIZE, command, search_path
from nbpar.system.named_resources import NamedResource
from . import supervisor
from .channel import Channel, Output, wait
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
        self._said = b""
        self._id = secrets.token_hex(8)
        self._children: weakref.WeakSet[Child] = weakref.WeakSet()
        self._lock = threading.RLock()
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
        self._watcher = threading.Thread(target=self._watch, name="nbpar-supervisor", daemon=True)
        self._watcher.start()

    def _watch(self) -> None:
        """Wait for the supervisor to end. If it could not clean up, do that in its place."""
        while self._errors.fileno() >= 0 and self.alive():
            wait([self._errors], 5)
            self._said += self._errors.read()
        code = self._process.wait()
        self._said += self._errors.read()
        self._errors.close()
        if code:
            with self._lock:
                sessions = {child.pid for child in self._children if child.pid and child.running()}
            with contextlib.suppress(OSError):  # No descriptor may be left.
                kill_survivors(sessions, self._id)

    def alive(self) -> bool:
        return self._process.poll() is None

    def helpers(self) -> tuple[int, int]:
        """Return the pids of the supervisor and of the template, or 0 for one that is absent."""
        return self._process.pid, STATUS.unpack_from(self._page)[0]

    def failure_text(self) -> str:
        """Explain why children ended with no exit code: say how the supervisor itself ended."""
        self._watcher.join(1)
        if (code := self._process.poll()) is None:
            return ""
        said = self._said.decode(errors="replace").strip()
        return f"nbpar's supervisor process {describe_exit(code)}. {said}".strip()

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
        self._control.close()
        self._watcher.join(1 if is_stuck else GRACE_SECONDS + 6)
        self._process.kill()  # This does nothing if it has exited.
        self._process.wait()
        self._watcher.join(GRACE_SECONDS)

    def disown(self) -> None:
        """Close the links without ending anything, as a forked copy of the kernel must."""
        self._control.close()
        self._errors.close()

    def _send(self, message: object, handles: Sequence[Handle] = ()) -> None:
        # If the supervisor is gone, each child's channel closes, and that reports it.
        with self._lock, contextlib.suppress(EOFError):
            if self._control.fileno() >= 0:
                self._control.send(pickle.dumps(message), handles)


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
