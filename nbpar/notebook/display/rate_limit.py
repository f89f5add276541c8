"""Keeps a flood of output from freezing the browser."""

from __future__ import annotations

import time
from collections import deque

_TAIL = 10
_WIDEST = 10_000
#: A line counts once more for each of this many characters.
_LINE = 200


class Allowance:
    """A burst, and after it a steady rate, so that a long run's log keeps coming."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._rate = burst, per_second
        self._left = float(burst)
        self._when = time.monotonic()
        self._dry = False

    def available(self) -> int:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._when) * self._rate)
        self._when = now
        # Once dry, wait for a few seconds' worth: single lines between notices would be noise.
        self._dry = self._left < (3 * self._rate if self._dry else 1)
        return 0 if self._dry else int(self._left)

    def spend(self, amount: int) -> None:
        self._left -= amount


class OutputLimiter:
    def __init__(self) -> None:
        self._allowance = Allowance(2000, 20)
        self._dropped = 0
        self._tail: deque[tuple[str, str]] = deque(maxlen=_TAIL)

    def admits(self) -> bool:
        if self._allowance.available():
            self._allowance.spend(1)
            return True
        self._dropped += 1
        return False

    def filter(self, stream: str, text: str) -> list[tuple[str, str]]:
        """What to write now, as streams and texts."""
        room = self._allowance.available()
        shown = self.flush() if room else []
        lines, kept = text.split("\n")[:-1], []
        for line in lines:
            if room <= 0:
                break
            kept.append(_cut(line))
            cost = 1 + len(kept[-1]) // _LINE
            room -= cost
            self._allowance.spend(cost)
        self._dropped += len(lines) - len(kept)
        self._tail.extend((stream, _cut(line)) for line in lines[len(kept) :][-_TAIL:])
        return [*shown, (stream, "".join(kept))] if kept else shown

    def flush(self) -> list[tuple[str, str]]:
        """The notice of what was left out, and the last few lines of it."""
        tail, missing = list(self._tail), self._dropped - len(self._tail)
        self._tail.clear()
        self._dropped = 0
        notice = f"nbpar: {missing:,} lines were left out here. Write long output to a file.\n"
        return [("stderr", notice), *tail] if missing else tail


def _cut(line: str) -> str:
    extra = len(line) - _WIDEST
    return f"{line}\n" if extra <= 0 else f"{line[:_WIDEST]} [{extra:,} characters left out]\n"
