"""This module has the methods with which `multiprocessing` signals a process."""

import abc
import contextlib
import signal

import psutil


class Signals(abc.ABC):
    """This is the part of a ``Popen`` that sends signals."""

    #: This is the last signal that was sent, or 0.
    signalled = 0

    @abc.abstractmethod
    def running_pid(self) -> int:
        """Wait for the process to start, and return its id. Return 0 if it has ended."""

    def _send(self, number: int) -> None:
        if pid := self.running_pid():
            self.signalled = number
            with contextlib.suppress(psutil.Error, ValueError):
                psutil.Process(pid).send_signal(number)

    def interrupt(self) -> None:
        self._send(signal.SIGINT)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(getattr(signal, "SIGKILL", signal.SIGTERM))
