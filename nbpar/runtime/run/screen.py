"""This module separates a stream's finished lines from its progress bars, as a terminal does.

A bar redraws itself after a carriage return, and nested bars also move the cursor between rows.
The rows that can still change are *live*. A row is finished when a newline leaves it.

The difficulty is that tqdm also moves down with a newline, which looks like the end of a line
until the cursor comes back up. In a worker, tqdm is therefore patched to move down with an escape
code. Another program's stream gives itself away the first time that it goes back above a newline.
That costs one stale line, and from then on its newlines finish a bar only once it has stayed below.
"""

import re
from dataclasses import dataclass

_CONTROL = re.compile(r"\r|\x1b\[\d*[A-HJK]")
_TOKENS = re.compile(r"([\r\n]|\x1b\[\d*[A-HJK])")
#: A longer row is finished without a newline, and so are the rows beyond this many.
_LONGEST, _MOST_ROWS = 1 << 16, 50


@dataclass
class _Row:
    text: str = ""
    #: How often it was drawn after a carriage return since the cursor came to it.
    draws: int = 0


class Screen:
    """This holds the live rows of one stream."""

    def __init__(self) -> None:
        self._rows = [_Row()]
        self._at = 0
        #: Whether the next text replaces the row's, and whether a carriage return is the reason.
        self._replaces = self._returned = False
        self._moves_with_newlines = False
        self._finished: list[str] = []

    @property
    def live(self) -> list[str]:
        return [row.text for row in self._rows if row.text.strip()]

    def feed(self, text: str) -> str:
        """Take more text, and return the lines that it finishes."""
        text = text.replace("\r\n", "\n")
        is_plain = len(self._rows) == 1 and not (self._replaces or self._moves_with_newlines)
        if is_plain and not _CONTROL.search(text):  # This is a short cut for ordinary output.
            whole, newline, self._rows[0].text = (self._rows[0].text + text).rpartition("\n")
            self._finished += [whole] if newline else []
        else:
            for token in filter(None, _TOKENS.split(text)):
                self._take(token)
        if len(self._rows[self._at].text) > _LONGEST:
            self._finish_rows(self._at + 1)
        finished, self._finished = self._finished, []
        return "".join(f"{line}\n" for line in finished)

    def finish(self) -> str:
        """Return the live rows as lines, since no more text will come."""
        live, self._rows, self._at = self.live, [_Row()], 0
        return "".join(f"{line}\n" for line in live)

    def _take(self, token: str) -> None:
        row = self._rows[self._at]
        if token == "\r":
            self._replaces = self._returned = True
        elif token == "\n":
            is_text = row.text.strip() and not (row.draws or self._replaces)
            if self._moves_with_newlines and not is_text:
                self._move(1)
            else:
                self._finish_rows(self._at + 1)
        elif _CONTROL.fullmatch(token):
            self._escape(token[-1], int(token[2:-1][:3] or 0))
        else:
            row.text = token if self._replaces else row.text + token
            row.draws += self._returned
            self._replaces = self._returned = False
            if self._moves_with_newlines and self._at and row.draws > 1:
                self._finish_rows(self._at)

    def _escape(self, letter: str, number: int) -> None:
        if letter in "AF":
            self._move(-max(1, number))
        elif letter in "BE":
            self._move(max(1, number))
        elif letter == "G":
            self._replaces = self._returned = True
        elif letter == "K" and (number == 2 or self._returned):
            self._rows[self._at].text = ""

    def _move(self, down: int) -> None:
        at = self._at + down
        self._moves_with_newlines |= at < 0
        above, below = range(-at), range(at + 1 - len(self._rows))
        self._rows = [*(_Row() for _ in above), *self._rows, *(_Row() for _ in below)]
        self._at, self._replaces, self._returned = max(0, at), True, False
        self._rows[self._at].draws = 0
        if self._at >= _MOST_ROWS:
            self._finish_rows(self._at)
        del self._rows[_MOST_ROWS:]

    def _finish_rows(self, count: int) -> None:
        """Finish the first rows. Those below the cursor go too, as their bars draw them again."""
        lines = [row.text for row in self._rows[:count]]
        # Among several rows, the empty ones are only places that the cursor has passed.
        self._finished += lines if count == 1 else [line for line in lines if line.strip()]
        self._rows = self._rows[count : self._at + 1] or [_Row()]
        self._at, self._replaces, self._returned = 0, False, False
