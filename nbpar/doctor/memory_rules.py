"""This module reports the ways in which a system's rules for memory change what the guard does."""

from collections.abc import Iterator

from nbpar import system, units
from nbpar.system import capacity, cgroups, usage
from .findings import Finding, Verdict, ok, warning

#: Less than this is too little for the data of a typical run, in each place where it counts.
_ROOM_WANTED = 2 << 30
_NOTABLE_SLAB = 64 << 20


def _container(memory: system.Memory) -> Iterator[Finding]:
    if memory.kills_all:
        yield warning(
            "If memory runs out here, the system kills the kernel and all else in the container "
            f"(memory.oom.group), so the guard keeps {units.size(memory.margin)} free.",
            "One large allocation can get ahead of it: save your work before a large run.",
        )
    if high := cgroups.throttles_at():
        yield ok(
            f"The container is slowed down above {units.size(high)} (memory.high), "
            "which the guard treats as a limit."
        )
    if (slab := cgroups.reclaimable_slab()) > _NOTABLE_SLAB:
        yield ok(f"{units.size(slab)} of cached file names (slab) is not counted as used.")
    if usage.IS_GVISOR:
        yield warning(
            "This is gVisor, which does not say which pages are shared. Segments count once, "
            "but the libraries that the workers inherit count for each of them.",
            "Allow for that when you set --max-memory.",
        )


def _windows(memory: system.Memory) -> Iterator[Finding]:
    if (spare := memory.commit_spare) is not None:
        text = (
            "Windows reserves memory or page file for shared data once in each worker, "
            f"and can commit {units.size(max(0, spare))} more."
        )
        remedy = "Let Windows manage the size of the page file, and free some disk space."
        yield ok(text) if spare >= _ROOM_WANTED else warning(text, remedy)
    if usage.counts_shared_data_as_private():
        yield warning(
            "This Windows does not tell private memory from shared data that a worker has read.",
            "Update Windows, or allow for that data when you set --max-memory.",
        )


def _mac() -> Iterator[Finding]:
    if (disk := capacity.disk_for_segments()) is None:
        return
    text = "The guard goes by the processes' footprints and by memory pressure, which is"
    if capacity.is_under_pressure():
        yield warning(f"{text} high.", "Close other programs.")
    else:
        yield ok(f"{text} normal.")
    text = f"Shared data goes on the disk, which has room for {units.size(disk)} of it."
    yield ok(text) if disk >= _ROOM_WANTED else warning(text, "Free some disk space.")


def check_memory_rules() -> Finding:
    memory = system.memory()
    if not (found := [*_container(memory), *_windows(memory), *_mac()]):
        return ok(f"the guard keeps {units.size(memory.margin)} free")
    remedies = [finding.remedy for finding in found if finding.verdict is Verdict.WARNING]
    text = "\n".join(finding.text for finding in found)
    return warning(text, " ".join(remedies)) if remedies else ok(text)
