"""This module turns the bytes that a worker writes into whole, labelled lines."""

import codecs
import re

from nbpar.runtime.common.status_page import Line
from .screen import Screen

_LONGEST = 1 << 16
_CRASH = re.compile(r"^(Fatal Python error|Windows fatal exception): ", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class LineBuffer:
    """This collects the bytes of one of a worker's streams, and gives them back line by line."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._screen = Screen()
        self._crash = ""

    @property
    def unfinished(self) -> list[str]:
        """The lines still being written, such as progress bars."""
        return self._screen.live

    def feed(self, data: bytes) -> str:
        """Take more bytes, and return the lines that they complete."""
        whole = self._screen.feed(self._decode(data))
        # The stack that faulthandler prints is held back, because the error quotes from it.
        if self._crash:
            self._crash, whole = self._crash + whole, ""
            if len(self._crash) > _LONGEST:
                self._crash, whole = "", self._crash
        elif ("Fatal" in whole or "fatal" in whole) and (match := _CRASH.search(whole)):
            whole, self._crash = whole[: match.start()], whole[match.start() :]
        return self._labelled(whole)

    def finish(self) -> str:
        rest, self._crash = self._crash + self._screen.finish(), ""
        return self._labelled(rest)

    def take_crash_stack(self) -> list[Line]:
        """Return the crashed thread's frames, innermost first, and drop them from the output."""
        dump, self._crash = self._crash, ""
        dump = dump.partition("Current thread")[2] or dump
        found = _FRAME.findall(dump.replace("\r", "").partition("\nThread ")[0])
        # faulthandler escapes what is not ASCII.
        escape = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}")
        return [
            (escape.sub(lambda m: chr(int(m[0][2:], 16)), file), int(line), function)
            for file, line, function in found
        ]

    def _labelled(self, text: str) -> str:
        return self._label + text[:-1].replace("\n", f"\n{self._label}") + "\n" if text else ""
