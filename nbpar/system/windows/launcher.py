"""This module starts children in Job Objects, so Windows needs no supervisor to end them."""

import _winapi
import contextlib
import msvcrt
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from multiprocessing import connection

import psutil

from nbpar.adapters.pydevd_internals import without_debugger
from nbpar.system.ending import GRACE_SECONDS, WAITING_AT
from nbpar.system.handle import Handle
from nbpar.system.launch import IDLE_FOLDER, PAGE_SIZE, command, resolve, search_path
from . import interrupts, processes
from .channel import Channel, Output
from .jobs import JobObject
from .memory import create_segment, map_segment

assert sys.platform == "win32"

_SUSPENDED = 4
_CREATION_FLAGS = _SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
_CRASHES = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "an abort",
}


class Child:
    """This is a started process. Its channel closes when it has ended."""

    def __init__(self, entry: str, env: dict[str, str]) -> None:
        segment = create_segment(PAGE_SIZE)
        self.page = map_segment(segment, PAGE_SIZE, "shared")
        self.stdout, stdout = Output.pair()
        self.stderr, stderr = Output.pair()
        self._job = JobObject()
        self._interrupt = interrupts.new_event()
        #: Once it has been asked to exit, this is when it will be killed.
        self._deadline: float | None = None
        ours, theirs = connection.Pipe()
        with theirs, without_debugger():
            handles = [theirs.fileno(), segment.value, self._interrupt.value]
            self._process = _spawn(entry, env, handles, stdout, stderr)
        self.pid = self._process.pid
        try:
            peer = Handle(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, self.pid))
            # It started suspended, so that it is in the job before it can have children.
            self._job.begin_with(self.pid, peer)
            psutil.Process(self.pid).resume()
        except BaseException:
            self._process.kill()  # Outside the job, it would stay suspended for ever.
            raise
        processes.jobs[self.pid], interrupts.events[self.pid] = self._job, self._interrupt
        self.channel = Channel(ours, peer)

    def running(self) -> bool:
        return self._process.poll() is None

    def exit_code(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(2)
        return None

    def kill(self) -> None:
        self._job.kill()

    def end(self) -> None:
        if not self.page[WAITING_AT]:
            self.kill()
        elif self._deadline is None:
            self._deadline = time.monotonic() + GRACE_SECONDS
            self.channel.send_end()

    def finish(self) -> None:
        """Wait for a child that was asked to exit, and then kill what is left of its job."""
        while self._is_exiting():
            time.sleep(0.005)
        self._job.close()
        self.exit_code()

    def _is_exiting(self) -> bool:
        has_time = self._deadline is not None and time.monotonic() < self._deadline
        return has_time and bool(self.page[WAITING_AT]) and self.running()

    def close(self) -> None:
        for end in (self.channel, self.stdout, self.stderr):
            end.close()
        self._interrupt = Handle(-1)  # The event closes once no other thread is using it.
        if self._is_exiting():
            with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                return threading.Thread(target=self.finish, name="nbpar-exit", daemon=True).start()
        self.finish()


def _spawn(
    entry: str, env: dict[str, str], handles: list[int], stdout: Handle, stderr: Handle
) -> subprocess.Popen[bytes]:
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    # It starts outside the notebook's folder, which it and its console host would hold open.
    path = list(map(os.path.abspath, search_path()))
    if added := env.get("PYTHONPATH"):
        env = {**env, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, added.split(os.pathsep)))}
    executable, *args = command(f"{__name__}:main", path, entry, *handles)
    # A virtual environment's python.exe only starts the real one, which is the peer we need.
    real = getattr(sys, "_base_executable", executable)
    if real != executable:
        env = {**env, "__PYVENV_LAUNCHER__": executable}
    out, err = (msvcrt.open_osfhandle(stream.detach(), 0) for stream in (stdout, stderr))
    try:
        return subprocess.Popen(
            [real, *args],
            env=env,
            cwd=IDLE_FOLDER,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)}),
            creationflags=_CREATION_FLAGS,
        )
    finally:
        os.close(out)
        os.close(err)


def main(entry: str, pipe: int, page: int, interrupt: int) -> None:
    for handle in (pipe, interrupt):
        os.set_handle_inheritable(handle, False)
    interrupts.listen(interrupt)
    channel = Channel(connection.PipeConnection(pipe))
    resolve(entry)(channel, map_segment(Handle(page), PAGE_SIZE, "shared"))
    os._exit(0)


class Launcher:
    """This starts children that run ``entry(channel, page)``, and makes sure that they end."""

    def __init__(self, entry: str) -> None:
        self._entry = entry
        self._env = dict(os.environ)
        self._ending: weakref.WeakSet[Child] = weakref.WeakSet()

    def alive(self) -> bool:
        return True

    def helpers(self) -> tuple[int, int]:
        return 0, 0

    def failure_text(self) -> str:
        return ""

    def clean_up_if_dead(self) -> None:
        """Do nothing: there is no supervisor that could die."""

    def renew(self, env: dict[str, str], *, fork: bool) -> None:
        self._env = env

    def preload(self, modules: list[str]) -> None:
        """Do nothing: Windows cannot fork, so there is no template."""

    def track_resource(self, resource: tuple[str, str], *, exists: bool) -> None:
        """Do nothing: Windows frees semaphores and pipes with their last handle."""

    def start(self, count: int) -> list[Child]:
        return [Child(self._entry, self._env) for _ in range(count)]

    def kill(self, children: Sequence[Child], *, orphans: bool = False) -> None:
        for child in children:
            child.kill()

    def end(self, children: Sequence[Child], *, orphans: bool = False) -> None:
        self._ending.update(children)
        for child in children:
            child.end()

    def close(self, *, is_stuck: bool = False) -> None:
        for child in list(self._ending):
            child.finish()

    def disown(self) -> None:
        """Do nothing: Windows cannot fork."""


def describe_exit(code: int) -> str:
    return f"was killed by {_CRASHES[code]}" if code in _CRASHES else f"exited with code {code}"
