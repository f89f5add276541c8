"""This module starts a real Jupyter kernel, and drives it as a front end does."""

import ast
import contextlib
import os
import random
import re
import socket
import subprocess
import sys
import textwrap
import time
from collections import deque
from dataclasses import dataclass, field

import psutil
from jupyter_client.connect import port_names
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

#: This is how many seconds a cell or a script may take.
PATIENCE = float(os.environ.get("NBPAR_TEST_PATIENCE", "90"))


def without_colour(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def wait_until(condition, seconds=20):
    """Poll the condition, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


def running(processes):
    """Return those of the processes that have not ended."""
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


@dataclass
class Reply:
    """This is what one cell has shown so far."""

    stdout: str = ""
    stderr: str = ""
    value: str | None = None
    error: str | None = None
    message: str = ""
    traceback: str = ""
    displays: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    request: str = ""

    def add(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages.append(message)
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind == "execute_result":
            self.value = content["data"]["text/plain"]
        elif kind == "display_data" and "nbpar" in content["metadata"]:
            self.stderr += content["data"]["text/plain"] + "\n"  # A terminal shows it there.
        elif kind in ("display_data", "update_display_data"):
            self.displays.append(content["data"])
        elif kind == "error":
            self.traceback = without_colour("\n".join(content["traceback"]))

    @property
    def result(self):
        return ast.literal_eval(self.value)


def ports():
    """Return the kernel manager's options for choosing ports.

    Under Wine a client's own socket can take a port before the kernel does, and then hangs.
    So there the ports come from below the range that the system hands out.
    """
    if sys.platform != "win32":
        return {}
    free = []
    for port in random.SystemRandom().sample(range(20_000, 30_000), 50):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            free.append(port)
    return {"cache_ports": False, **dict(zip(port_names, free, strict=False))}


class Kernel:
    """This is a kernel that runs in ``folder``. With ``load``, it has loaded the extension."""

    def __init__(self, folder, env=None, load=True, python=sys.executable):
        self.manager = KernelManager(connection_file=str(folder / "connection.json"), **ports())
        argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        env = {**os.environ, "IPYTHONDIR": str(folder / "ipython"), **(env or {})}
        env.pop("PYTEST_CURRENT_TEST", None)  # It makes ipykernel behave differently.
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.manager.start_kernel(cwd=str(folder), env=env, **quiet)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self.busy = False
        #: These messages belong to cells that had already ended.
        self._late = deque(maxlen=5000)
        self.process = psutil.Process(self.eval("__import__('os').getpid()"))
        if load:
            self.run("%load_ext nbpar\nimport nbpar")

    def start(self, code):
        self.busy = True
        self.reply = Reply()
        self._id = self.client.execute(textwrap.dedent(code).lstrip("\n"), stop_on_error=False)
        self.reply.request = self._id

    def listen(self, until=lambda reply: False):
        """Collect output until the cell ends, or until the condition holds."""
        reply, deadline = self.reply, time.monotonic() + PATIENCE
        while self.busy and not until(reply):
            message = self.client.get_iopub_msg(timeout=max(0.01, deadline - time.monotonic()))
            if message["parent_header"].get("msg_id") != self._id:
                self._late.append(message)
                continue
            reply.add(message)
            if message["msg_type"] == "status" and message["content"]["execution_state"] == "idle":
                while (last := self.client.get_shell_msg(timeout=PATIENCE))["parent_header"][
                    "msg_id"
                ] != self._id:
                    pass
                reply.error = last["content"].get("ename")
                reply.message = last["content"].get("evalue", "")
                reply.payload = last["content"].get("payload")
                self.busy = False
        return reply

    def hear(self, reply, until):
        """Add to an ended cell's reply what comes for it later, until the condition holds."""
        deadline = time.monotonic() + PATIENCE
        while not until(reply):
            left = max(0.01, deadline - time.monotonic())
            message = (
                self._late.popleft() if self._late else self.client.get_iopub_msg(timeout=left)
            )
            if message["parent_header"].get("msg_id") == reply.request:
                reply.add(message)
            assert time.monotonic() < deadline, reply
        return reply

    def type_into(self, code, *answers):
        """Run a cell that asks for input exactly once for each answer."""
        self.start(code)
        for answer in answers:
            self.client.get_stdin_msg(timeout=PATIENCE)
            self.client.input(answer)
        reply = self.listen()
        reply.stdout = without_colour(reply.stdout)
        return reply

    def attempt(self, code):
        self.start(code)
        return self.listen()

    def run(self, code):
        reply = self.attempt(code)
        assert reply.error is None, f"{reply.traceback or reply.message}\n{reply.stderr}"
        return reply

    def fail(self, code, error):
        reply = self.attempt(code)
        assert reply.error == error, f"{reply.traceback or reply.value}\n{reply.stderr}"
        return reply

    def eval(self, code):
        """Return the value of the code's last line, which must print as a literal."""
        return self.run(code).result

    def descendants(self):
        return running(self.process.children(recursive=True))

    def close(self, gently=False):
        family = self.descendants() if running([self.process]) else []
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not gently)
        try:
            wait_until(lambda: not running(family), 10)
        finally:
            for process in running(family):
                process.kill()
