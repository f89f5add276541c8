"""What the split gave to each side, and what follows from that."""

from __future__ import annotations

import ast
from typing import NamedTuple

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.facts import SymbolTable

from .ownership import IMPLICIT, Ownership

_HEAVY = (*syntax.LOOPS, *syntax.COMPREHENSIONS, ast.MatMult, ast.Pow)


class SerialCall(NamedTuple):
    """A call that could be slow and has to run in the notebook, because of ``name``."""

    call: ast.Call
    name: str
    reason: str


class Checkpoint(NamedTuple):
    serial_calls: int
    kept: int
    sent: int
    skipping: str


class SplitResult:
    def __init__(self, loop: ast.For, symbols: SymbolTable, ownership: Ownership) -> None:
        self._loop, self._symbols, self._ownership = loop, symbols, ownership
        #: The notebook's statements, and the parts of the body that the workers run.
        self.kept: list[ast.stmt] = []
        self.sent: list[ast.AST] = []
        self.serial_calls: list[SerialCall] = []
        self.read_early: set[str] = set()
        #: Whether the notebook's part may change an object that it got from the tape.
        self.may_mutate = False
        #: The lines at which the notebook decides whether to leave the loop.
        self.breaks: set[int] = set()
        #: The names after whose write the workers still have work.
        self.late: set[str] = set()
        #: After a `continue` that the notebook decides on, the name behind it.
        self.skipping = ""
        #: The inner loops around the current statement, each with where in `sent` it starts.
        self.inner: list[tuple[ast.stmt, int]] = []
        #: For each line of the notebook's in an inner loop, the names that the loop sets.
        self.repeated: dict[int, set[str]] = {}
        self._skips_at = 0
        self._written: set[str] = set()
        self._escaped: set[str] = set()
        #: For each line of the notebook's, where in `sent` the work that may follow it starts.
        self._follows: dict[int, int] = {}
        parts = (part for statement in loop.body for part in ast.walk(statement))
        kinds = ast.Assign, ast.For, ast.NamedExpr
        self._replaced = syntax.binds(*(part for part in parts if isinstance(part, kinds)))

    def mark(self) -> Checkpoint:
        return Checkpoint(len(self.serial_calls), len(self.kept), len(self.sent), self.skipping)

    def rewind(self, mark: Checkpoint) -> None:
        for node in self.kept[mark.kept :]:
            self._follows.pop(node.lineno, None)
            self.repeated.pop(node.lineno, None)
        del self.serial_calls[mark.serial_calls :], self.kept[mark.kept :], self.sent[mark.sent :]
        self.skipping = mark.skipping

    def used_after(self, *, changed: bool = False) -> dict[int, tuple[str, ...]]:
        """For each line of the notebook's that workers go on from, the temporaries that they read.

        With ``changed``, only those that they may change.
        """
        reads = [
            self._symbols.through(syntax.reads(node)) & self._symbols.bound
            if not changed
            or syntax.writes(node)
            or any(map(self._ownership.is_work, ast.walk(node)))
            else set()
            for node in self.sent
        ]
        return {
            line: tuple(sorted(set[str]().union(*reads[start:])))
            for line, start in self._follows.items()
            if reads[start:]
        }

    @property
    def has_work(self) -> bool:
        """Whether the workers have anything to do that could be slow."""
        parts = (part for node in self.sent for part in ast.walk(node))
        return any(self._ownership.is_work(part) or isinstance(part, _HEAVY) for part in parts)

    def send(self, node: ast.AST) -> None:
        self.sent.append(node)
        if syntax.reads(node) & self._symbols.bound:
            self.late |= self._written

    def _give(self, names: set[str], reason: str) -> None:
        self._ownership.give(names, reason, self._skips_at if self.skipping else self._ownership.at)

    def changes_escaped(self, node: ast.stmt) -> str | None:
        """A temporary that the notebook already holds must be changed where it is held."""
        changed = {
            write.name
            for write in syntax.writes(node)
            if not isinstance(write.node, ast.Name) or isinstance(write.node.ctx, ast.Load)
            if write.depth != syntax.ANY_DEPTH
        }
        name = min(changed & self._escaped, default=None)
        if name:
            self._give({name}, f"line {node.lineno} changes after it was stored")
        return name

    def keep(self, node: ast.stmt, here: ast.stmt, name: str, follows: int) -> None:
        """``here`` is the statement as the notebook runs it. Later work starts at ``follows``."""
        ownership, symbols = self._ownership, self._symbols
        self.kept.append(node)
        self._follows.setdefault(node.lineno, self.inner[0][1] if self.inner else follows)
        if self.inner:
            self.repeated[node.lineno] = syntax.binds(self.inner[0][0])
        root = ownership.reason(name)
        why = f"line {node.lineno} computes from `{name}`" + (f", which {root}" if root else "")
        changed = syntax.writes(node)
        self._give(syntax.binds(here), why)
        self._give({w.name for w in changed if w.depth != syntax.ANY_DEPTH}, why)
        value = getattr(node, "value", None)
        if (isinstance(value, ast.Call) and name in {"plt", *symbols.plotters}) or (
            isinstance(value, ast.Subscript) and ownership.is_fixture(name)
        ):
            ownership.kernel_only |= syntax.binds(here)
        if changed or self.serial_calls:
            self._written |= symbols.through(syntax.reads(node)) & symbols.changed
        if self.inner:
            self.late |= self._written
        self._escaped.update(ownership.temporaries(_stored(node)))
        for part in ast.walk(here):
            if isinstance(part, (*syntax.DEFERRED, ast.GeneratorExp)):
                ownership.captured |= syntax.reads(part) & symbols.bound
            if isinstance(part, ast.Call) and ownership.is_work(part):
                self.may_mutate = True
                needs = ownership.needs(part) or name
                reason = ownership.reason(needs) or IMPLICIT.get(needs, "is in the notebook")
                self.serial_calls.append(SerialCall(part, needs, reason))
        self.may_mutate |= any(
            w.depth or w.name in self._replaced or w.name in ownership.handovers for w in changed
        )
        self._note_jumps(node, name)

    def _note_jumps(self, node: ast.stmt, name: str) -> None:
        jumps, at, body = syntax.jumps([node]), self._ownership.at, self._loop.body
        if not self.skipping and any(isinstance(jump, ast.Continue) for jump in jumps):
            self.skipping, self._skips_at = name or "continue", at
        if syntax.breaks(jumps) and not self.inner:
            self.breaks.add(node.lineno)
            # The worker goes on past this point, so it cannot say what these were at it.
            end = node.end_lineno or node.lineno
            parts = (part for statement in body for part in syntax.own_nodes(statement))
            after = [part for part in parts if getattr(part, "lineno", 0) > end]
            touched = syntax.binds(*after) | {w.name for s in after for w in syntax.writes(s)}
            both = touched & syntax.binds(self._loop.target, *body[: at + 1])
            self._give(both, f"the `break` on line {jumps[0].lineno} may leave unfinished")


def _stored(node: ast.AST) -> set[str]:
    """The names whose own objects a statement may keep: ``row`` in ``rows.append((i, row))``."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Call):
        keeps = syntax.callee(node) in syntax.KEEPERS
        return {name for argument in node.args if keeps for name in _stored(argument)}
    if isinstance(node, (ast.Assign, ast.Expr)):
        return _stored(node.value)
    if isinstance(node, (ast.Tuple, ast.List, ast.Dict, ast.stmt)):
        return {name for child in ast.iter_child_nodes(node) for name in _stored(child)}
    return set()
