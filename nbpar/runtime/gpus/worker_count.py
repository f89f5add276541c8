"""This module chooses how many workers get GPU data, if the user has not said.

Each of them opens a CUDA context and holds a copy of the data. Processes take turns on a GPU, so
a second worker only fills the time that the first spends on the CPU, and more add little.
"""

import sys
from collections import Counter
from collections.abc import Iterable

from nbpar.transfer.payload import Payload
from . import spreading

#: This is a rough size for a CUDA context, with the libraries that it loads.
_CONTEXT_BYTES = 512 << 20


def most_workers(sent: Iterable[Payload], *, are_ranks: bool) -> int | None:
    """Return the most local workers that should open these payloads, or None for any number.

    Ranks get a GPU each, which NCCL needs. A map gets two workers for each GPU if both fit.
    """
    sizes: Counter[str] = Counter()
    for payload in sent:
        sizes.update(payload.gpu_bytes)
    if not sizes:
        return None
    if not (on_cuda := {device: n for device, n in sizes.items() if device.startswith("cuda")}):
        return 1 if are_ranks else 2
    cuda = sys.modules["torch"].cuda  # This process has data on these GPUs, so CUDA has started.
    if are_ranks:
        return int(cuda.device_count())
    two_fit = all(cuda.mem_get_info(d)[0] >= 2 * (n + _CONTEXT_BYTES) for d, n in on_cuda.items())
    return spreading.gpu_count() * (2 if two_fit else 1)


class GpuItemLimit:
    """This keeps a map's items to a few of its workers, once an item has brought GPU data.

    By then all the workers have begun the run, but only those that get such an item open a context.
    """

    def __init__(self, *, applies: bool) -> None:
        self._applies = applies
        self._most: int | None = None
        #: These are the ranks that have been sent GPU data in an item.
        self._ranks: set[int] = set()

    def note(self, rank: int, items: list[Payload], definitions: list[Payload]) -> None:
        if self._applies and any(payload.gpu_bytes for payload in items):
            self._most = self._most or most_workers([*definitions, *items], are_ranks=False)
            self._ranks.add(rank)

    def admits(self, rank: int) -> bool:
        return self._most is None or rank in self._ranks or len(self._ranks) < self._most
