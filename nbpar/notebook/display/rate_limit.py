"""This module keeps a flood of output from freezing the browser."""

import time
from collections import deque

from nbpar.runtime.common.protocol import Display

_TAIL_LINES = 10
_WIDEST = 10_000
#: A line counts once more for each of this many characters.
_CHARS_PER_LINE = 200


class TokenBucket:
    """This rate limit allows a burst and then a steady rate, so that a long log keeps coming."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._rate = burst, per_second
        self._left = float(burst)
        self._when = time.monotonic()
        self._empty = False

    def available(self) -> int:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._when) * self._rate)
        self._when = now
        # Once empty, wait for a few seconds' worth. Single lines between notices would be noise.
        self._empty = self._left < (3 * self._rate if self._empty else 1)
        return 0 if self._empty else int(self._left)

    def spend(self, amount: int) -> None:
        self._left -= amount


class OutputLimiter:
    """This drops the lines beyond the rate limit, but keeps the last few to show later."""

    def __init__(self) -> None:
        self._bucket = TokenBucket(2000, 20)
        self._dropped = 0
        self._tail: deque[tuple[str, str]] = deque(maxlen=_TAIL_LINES)

    def admits(self) -> bool:
        if self._bucket.available():
            self._bucket.spend(1)
            return True
        self._dropped += 1
        return False

    def filter(self, stream: str, text: str) -> list[tuple[str, str]]:
        """Return what to write now, as pairs of a stream's name and a text."""
        room = self._bucket.available()
        shown = self.flush() if room else []
        lines, kept = text.split("\n")[:-1], []
        for line in lines:
            if room <= 0:
                break
            kept.append(_cut(line))
            cost = 1 + len(kept[-1]) // _CHARS_PER_LINE
            room -= cost
            self._bucket.spend(cost)
        self._dropped += len(lines) - len(kept)
        self._tail.extend((stream, _cut(line)) for line in lines[len(kept) :][-_TAIL_LINES:])
        return [*shown, (stream, "".join(kept))] if kept else shown

    def flush(self) -> list[tuple[str, str]]:
        """Return the notice of what was left out, and the last few lines of it."""
        tail, missing = list(self._tail), self._dropped - len(self._tail)
        self._tail.clear()
        self._dropped = 0
        notice = f"nbpar: {missing:,} lines were left out here. Write long output to a file.\n"
        return [("stderr", notice), *tail] if missing else tail


class DisplayLimiter:
    """This drops the displays beyond the rate limit. Of the updates, it holds back the latest."""

    def __init__(self) -> None:
        self._new, self._updates = TokenBucket(200, 2), TokenBucket(20, 5)
        self._held: dict[str | None, Display] = {}
        self.dropped = 0

    def admits(self, shown: Display) -> bool:
        bucket = self._updates if shown.update else self._new
        if bucket.available():
            bucket.spend(1)
            self._held.pop(shown.display_id, None)
            return True
        if shown.update:
            self._held[shown.display_id] = shown
        else:
            self.dropped += 1
        return False

    def take_updates(self) -> list[Display]:
        held, self._held = self._held, {}
        return list(held.values())


def _cut(line: str) -> str:
    extra = len(line) - _WIDEST
    return f"{line}\n" if extra <= 0 else f"{line[:_WIDEST]} [{extra:,} characters left out]\n"
