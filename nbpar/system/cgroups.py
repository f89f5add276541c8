"""This module reads the limits that a Linux container sets, from cgroup v1 or v2."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


def _number(text: str) -> int | None:
    """Parse a positive number. Return None for "max", -1, an empty file or anything else."""
    text = text.strip()
    return int(text) if text.isdecimal() and int(text) > 0 else None


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's group and of those above it, whose limits bind it too."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        groups.update(dict.fromkeys(controllers.split(","), group))
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(filesystem) < 3:
            continue
        if filesystem[0] == "cgroup2":
            group = groups.get("", "/")
        elif filesystem[0] == "cgroup" and controller in filesystem[2].split(","):
            group = groups.get(controller, "/")
        else:
            continue
        # A container often mounts only its own group, while /proc gives the host's path to it.
        inside = Path(group).relative_to(mount[3]) if Path(group).is_relative_to(mount[3]) else ""
        top = root / mount[4].lstrip("/")
        yield from (top / part for part in (Path(inside), *Path(inside).parents))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return how many CPUs' worth of time the container grants."""
    quotas = []
    for folder in _folders("cpu", root):
        v1_files = (folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        fields = _read(folder / "cpu.max").split() or [_read(path) for path in v1_files]
        quota, period = _number(fields[0]), _number(fields[-1])
        if quota and period and len(fields) == 2:
            quotas.append(quota / period)
    return min(quotas, default=None)


@functools.cache
def _memory_groups(root: Path) -> tuple[Path, ...]:
    return tuple(_folders("memory", root))


class _Settings(NamedTuple):
    folder: Path
    #: The system kills at the hard limit, and slows the group almost to a halt at the high one.
    hard: int | None
    high: int | None
    kills_all: bool


@functools.lru_cache(maxsize=1)
def _settings_in_period(root: Path, _period: int) -> list[_Settings]:
    return [
        _Settings(
            folder,
            _number(_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")),
            _number(_read(folder / "memory.high")),
            _number(_read(folder / "memory.oom.group")) == 1,
        )
        for folder in _memory_groups(root)
    ]


def _settings(root: Path) -> list[_Settings]:
    """Return each group's settings, cached for a few seconds only: a container can be resized."""
    return _settings_in_period(root, int(time.monotonic() / 5))


def _counters(path: Path) -> dict[str, int]:
    pairs = (line.split() for line in _read(path).splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdecimal()}


def _slab(folder: Path, stat: dict[str, int]) -> int:
    """Return the bytes of the system's cache of file names and inodes.

    cgroup v1 gives only the whole of the system's own memory. When that is large, it is this cache.
    """
    if "slab_reclaimable" in stat:
        return stat["slab_reclaimable"]
    return _number(_read(folder / "memory.kmem.usage_in_bytes")) or 0


def memory_use(machine: int, root: Path = Path("/")) -> tuple[int, int] | None:
    """Return the limit and use of the group with least to spare, of those below ``machine`` bytes.

    Cached files and file names do not count as use, because the system drops them before it kills.
    """
    found = []
    for folder, hard, high, _ in _settings(root):
        if (limit := min(hard or machine, high or machine)) < machine:
            used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
            stat = _counters(folder / "memory.stat")
            kinds = ("active_file", "inactive_file")
            cached = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds)
            found.append((limit, max(0, (_number(used) or 0) - cached - _slab(folder, stat))))
    return min(found, key=lambda pair: pair[0] - pair[1], default=None)


def reclaimable_slab(root: Path = Path("/")) -> int:
    """Return the bytes of cached file names in the innermost group that has a limit."""
    limited = (group.folder for group in _settings(root) if group.hard or group.high)
    return next((_slab(folder, _counters(folder / "memory.stat")) for folder in limited), 0)


def throttles_at(root: Path = Path("/")) -> int | None:
    """Return the lowest memory.high, above which the system slows this process down."""
    return min(filter(None, (group.high for group in _settings(root))), default=None)


def kills_whole_group(root: Path = Path("/")) -> bool:
    """Return whether running out of memory kills every process here, as Kubernetes arranges."""
    return any(group.kills_all for group in _settings(root))


def oom_kills(root: Path = Path("/")) -> int:
    """Return a count that rises when the system kills a process here for lack of memory."""
    for folder in _memory_groups(root):
        for name in ("memory.events", "memory.oom_control"):
            if "oom_kill" in (counters := _counters(folder / name)):
                return counters["oom_kill"]
    return _counters(root / "proc/vmstat").get("oom_kill", 0)


def process_limit(root: Path = Path("/")) -> int | None:
    limits = (_number(_read(folder / "pids.max")) for folder in _folders("pids", root))
    return min(filter(None, limits), default=None)
