"""How much memory there is, and how much of it is left."""

from __future__ import annotations

from typing import NamedTuple

import psutil

from . import cgroups


class Memory(NamedTuple):
    limit: int
    used: int  # by everything that counts against the limit, not by nbpar alone
    source: str  # "container" or "machine"

    @property
    def margin(self) -> int:
        """Kept free, so that there is time to act before the system does."""
        return min(max(self.limit // 20, 64 << 20), 1 << 30)

    @property
    def spare(self) -> int:
        return self.limit - self.used - self.margin


def memory() -> Memory:
    """The container's or the machine's, whichever runs out first."""
    whole = psutil.virtual_memory()
    options = [Memory(whole.total, whole.total - whole.available, "machine")]
    if group := cgroups.memory(whole.total):
        options.append(Memory(*group, "container"))
    return min(options, key=lambda option: option.spare)
