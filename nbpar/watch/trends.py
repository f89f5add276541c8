"""This module tells a measurement that keeps climbing from one that rises and falls."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_KEPT = 240
_PARTS = 4
#: Less than this many seconds of growth is a process starting up.
_SHORTEST = 3.0


class Climb(NamedTuple):
    """A figure has risen by ``rate`` a second for the last ``seconds``."""

    rate: float
    seconds: float
    #: This is how far it has risen in all. A passing peak does not count.
    grown: int


class Series:
    """This holds a figure's recent readings in full, and the lowest of each earlier interval."""

    def __init__(self) -> None:
        self.recent: deque[tuple[float, int]] = deque(maxlen=_KEPT)
        self._past: list[tuple[float, int]] = []
        self._interval = 1.0

    def add(self, when: float, value: int) -> None:
        self.recent.append((when, value))
        if self._past and when - self._past[-1][0] < self._interval:
            self._past[-1] = self._past[-1][0], min(value, self._past[-1][1])
        else:
            self._past.append((when, value))
        if len(self._past) > _KEPT:
            pairs = zip(self._past[::2], [*self._past[1::2], self._past[-1]], strict=False)
            self._past = [(a[0], min(a[1], b[1])) for a, b in pairs]
            self._interval *= 2

    def climb(self, least: int, counts: Callable[[Climb], bool] = bool) -> float | None:
        """Return the growth per second if the figure has kept rising, by ``least`` in all.

        Spans of several lengths are tried, and the shortest whose climb ``counts`` gives the rate.
        """
        recent = list(self.recent)
        windows = recent[-12:], recent[-20:], recent[-45:], recent[-100:], recent, self._past
        climbs = (_climb(window, least) for window in windows)
        return next((climb.rate for climb in climbs if climb and counts(climb)), None)


def _climb(points: list[tuple[float, int]], least: int) -> Climb | None:
    """Compare the low points of four quarters, which an epoch's rise and fall does not move."""
    if len(points) < 2 * _PARTS or (span := points[-1][0] - points[0][0]) < _SHORTEST:
        return None
    if points[-1][1] - min(points[len(points) // _PARTS][1], points[0][1]) < least / 4:
        return None  # This is the usual case, and cheap to tell.
    cuts = [len(points) * part // _PARTS for part in range(_PARTS + 1)]
    lows = [min(value for _, value in points[a:b]) for a, b in itertools.pairwise(cuts)]
    # The rise from the first quarter's low may be the start-up, so it only has to be a rise.
    steps = [b - a for a, b in itertools.pairwise(lows)]
    rest = sum(steps[1:])
    stalled = max(value for _, value in points[cuts[-2] :]) == lows[-1] and steps[-1] < rest / 3
    if rest < least / 2 or min(steps) < rest / 8 or stalled:
        return None
    grown = min(value for _, value in points[-3:]) - lows[0]
    return Climb(rest / (span * (_PARTS - 2) / _PARTS), span, grown)
