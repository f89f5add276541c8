"""This module notices ranks that wait in a collective for a rank that has already finished.

That happens when ranks get different numbers of batches, and torch would wait for half an hour.
"""

import contextlib
import threading
import time
from types import FrameType
from typing import Any

from nbpar.errors import NbparError
from nbpar.runtime.common.thread_frames import describe_frames

_INTERVAL = 0.5
#: A rank counts as stuck when this many samples in a row find it idle in the same collective.
_SAMPLES = 4
_FINISHED = -1
_COLLECTIVE_CODE = ("torch.distributed", "torch.autograd", "torch.nn.parallel")


def _collectives(dist: Any) -> int:
    """Return how many collectives this rank has begun, or 0 if torch cannot say."""
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        return int(dist.group.WORLD._get_sequence_number_for_group())
    return 0


def _is_collective(frame: FrameType) -> bool:
    is_torchs = str(frame.f_globals.get("__name__")).startswith(_COLLECTIVE_CODE)
    return is_torchs and frame.f_code.co_name not in ("send", "recv")


class StallDetector:
    """This thread posts which collective its rank is stuck in, for finished ranks to read."""

    def __init__(self, dist: Any, store: Any, rank: int, size: int) -> None:
        self._dist, self._store, self._rank, self._size = dist, store, rank, size
        self._main = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._post, name="nbpar-collectives", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, failed: object, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._store.set(str(self._rank), str(_FINISHED))
        if not failed and (mine := _collectives(self._dist)):
            self._await_others(mine)

    def _post(self) -> None:
        before, samples = (0, 0.0), 0
        while not self._done.wait(_INTERVAL):
            now = _collectives(self._dist), time.process_time()
            waiting = describe_frames(self._main, _is_collective)[0]
            idle = now[0] == before[0] and now[1] - before[1] < _INTERVAL / 10
            before, samples = now, samples + 1 if waiting and idle else 0
            self._store.set(str(self._rank), str(now[0] if samples >= _SAMPLES else 0))

    def _await_others(self, mine: int) -> None:
        waiting, pause = set(range(self._size)), 0.001
        while waiting:
            time.sleep(pause := min(2 * pause, 0.1))
            for rank in sorted(waiting):
                state = int(self._store.get(str(rank))) if self._store.check([str(rank)]) else 0
                if state == _FINISHED:
                    waiting.remove(rank)
                elif state > mine:
                    raise NbparError(
                        f"Rank {self._rank} has finished, but rank {rank} is waiting for it in a collective, "
                        "such as DDP's backward().\n"
                        "  Every rank needs the same number of batches: use nbpar.shard(..., even=True)."
                    )
