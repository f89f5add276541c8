"""This module draws a tree of processes as a few lines of text."""

import contextlib
from collections import Counter
from collections.abc import Iterable

import psutil

from nbpar import units
from nbpar.system import usage
from nbpar.system.tree import Tree

_LEVELS = 5
_ROOTS = 4
_LOOKED_AT = 300


def _name(pid: int) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        return usage.program(psutil.Process(pid))
    return "(ended)"


def _level(pids: list[int]) -> str:
    names = Counter(map(_name, pids[:_LOOKED_AT])).most_common(3)
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in names)


def _runs(pid: int, module: str) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        return f".{module} as m;" in " ".join(psutil.Process(pid).cmdline())
    return False


def _helpers(tree: Tree, pids: list[int]) -> set[int]:
    """Return the supervisors and templates among the processes. A worker that starts others has some."""
    supervisors = {pid for pid in pids if pid in tree.children and _runs(pid, "supervisor")}
    # The workers that were forked from a template have its command too, but it is the oldest.
    oldest = (min(tree.children[pid], default=0) for pid in supervisors)
    return supervisors | {pid for pid in oldest if pid and _runs(pid, "template")}


def _skipping(tree: Tree, pids: Iterable[int], helpers: set[int]) -> list[int]:
    """Return the processes, with each helper replaced by its children."""
    return [
        found
        for pid in pids
        for found in (
            _skipping(tree, tree.children.get(pid, ()), helpers) if pid in helpers else [pid]
        )
    ]


def draw(tree: Tree, groups: dict[str, list[int]]) -> str:
    """Draw each labelled group and its descendants, a line to a generation, largest first."""
    sizes = {label: len(tree.below(pids)) for label, pids in groups.items()}
    largest = sorted(filter(sizes.get, sizes), key=lambda label: -sizes[label])
    lines = []
    for label in largest[:_ROOTS]:
        lines.append(f"  {label}")
        helpers = _helpers(tree, tree.below(groups[label])[:_LOOKED_AT])
        level, left = _skipping(tree, groups[label], helpers), sizes[label] - len(helpers)
        for depth in range(_LEVELS):
            if not level:
                break
            lines.append(f"  {'  ' * depth}└ {_level(level)}")
            left -= len(level)
            below = (child for pid in level for child in tree.children.get(pid, ()))
            level = _skipping(tree, below, helpers)
        if left:
            lines.append(f"  {'  ' * _LEVELS}└ {left} more below")
        if helpers:
            lines.append(f"  and {units.count(len(helpers), 'helper')} of nbpar's own")
    if rest := largest[_ROOTS:]:
        count = sum(sizes[label] for label in rest)
        lines.append(f"  and {count} processes under {len(rest)} more workers")
    return "\n".join(lines)
