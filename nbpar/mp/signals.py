"""This module has the methods with which `multiprocessing` signals a process."""

import abc
import contextlib
import signal

import psutil

from nbpar import system


class Signals(abc.ABC):
    """This is the part of a ``Popen`` that sends signals."""

    #: This is the last signal that was sent, or 0.
    signalled = 0
    #: Whether the process was told to end. An interrupt does not count, since it may be caught.
    was_terminated = False

    @abc.abstractmethod
    def running_pid(self) -> int:
        """Wait for the process to start, and return its id. Return 0 if it has ended."""

    def _send(self, number: int) -> None:
        if pid := self.running_pid():
            self.signalled = number
            with contextlib.suppress(psutil.Error):
                if number == signal.SIGINT:
                    system.interrupt(pid)
                else:
                    self.was_terminated = True
                    psutil.Process(pid).send_signal(number)

    def interrupt(self) -> None:
        self._send(signal.SIGINT)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(getattr(signal, "SIGKILL", signal.SIGTERM))
