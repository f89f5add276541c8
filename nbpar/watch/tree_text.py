"""This module draws a tree of processes as a few lines of text."""

import contextlib
from collections import Counter

import psutil

from nbpar.system import usage
from nbpar.system.tree import Tree

_LEVELS = 5
_ROOTS = 4


def _name(pid: int) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        return usage.program(psutil.Process(pid))
    return "(ended)"


def _level(pids: list[int]) -> str:
    names = Counter(map(_name, pids[:300])).most_common(3)
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in names)


def draw(tree: Tree, groups: dict[str, list[int]]) -> str:
    """Draw each labelled group and its descendants, a line to a generation, largest first."""
    sizes = {label: len(tree.below(pids)) for label, pids in groups.items()}
    largest = sorted(filter(sizes.get, sizes), key=lambda label: -sizes[label])
    lines = []
    for label in largest[:_ROOTS]:
        lines.append(f"  {label}")
        level, left = groups[label], sizes[label]
        for depth in range(_LEVELS):
            if not level:
                break
            lines.append(f"  {'  ' * depth}└ {_level(level)}")
            left -= len(level)
            level = [child for pid in level for child in tree.children.get(pid, ())]
        if left:
            lines.append(f"  {'  ' * _LEVELS}└ {left} more below")
    if rest := largest[_ROOTS:]:
        count = sum(sizes[label] for label in rest)
        lines.append(f"  and {count} processes under {len(rest)} more workers")
    return "\n".join(lines)
