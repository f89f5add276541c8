"""This module records what the splitter gives to each side, and what follows from that."""

import ast
from typing import NamedTuple

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.symbols import HEAVY
from nbpar.notebook.loop.messages import MODULE_PREFIX, is_own_name
from .ownership import IMPLICIT, Ownership


class SerialCall(NamedTuple):
    """This is a call that could be slow, and that has to run in the kernel because of ``name``."""

    call: ast.Call
    name: str
    reason: str


class Checkpoint(NamedTuple):
    """This is the lengths of a `SplitResult`'s lists at some moment, for going back to it."""

    serial_calls: int
    in_kernel: int
    in_workers: int
    skipping: str


class SplitResult:
    """This is the parts of the user's body that each side runs, and the checks that they need."""

    def __init__(self, loop: ast.For, ownership: Ownership) -> None:
        self._loop, self._symbols, self._ownership = loop, ownership.symbols, ownership
        self._is_work = ownership.is_work
        self.in_kernel: list[ast.stmt] = []
        self.in_workers: list[ast.AST] = []
        self.serial_calls: list[SerialCall] = []
        #: The workers read elements of these carried names from their own copies.
        self.read_early: set[str] = set()
        #: `WorkerProgram` describes these three.
        self.may_mutate, self.break_lines, self.written_early = False, set[int](), set[str]()
        #: After a `continue` that the kernel decides on, this is the name that decides.
        self.skipping, self._skips_at = "", 0
        #: These loops surround the current statement. Each has its start in `in_workers`.
        self.inner_loops: list[tuple[ast.stmt, int]] = []
        #: This gives, for each kernel line in an inner loop, the names which that loop sets.
        self.inner_lines: dict[int, set[str]] = {}
        #: So far, the kernel has written to these names, and has stored these temporaries.
        self._written, self._stored = set[str](), set[str]()
        #: This gives, for each kernel line, where the work that may follow it is in `in_workers`.
        self._follows: dict[int, int] = {}
        #: This was the length of `in_workers` after the kernel's last statement.
        self._last_end = 0
        kinds = ast.Assign, ast.For, ast.NamedExpr
        self._assigned = syntax.binds(*(n for n in syntax.walk(*loop.body) if isinstance(n, kinds)))

    def checkpoint(self) -> Checkpoint:
        lengths = len(self.serial_calls), len(self.in_kernel), len(self.in_workers)
        return Checkpoint(*lengths, self.skipping)

    def rewind(self, to: Checkpoint) -> None:
        for node in self.in_kernel[to.in_kernel :]:
            self._follows.pop(node.lineno, None)
            self.inner_lines.pop(node.lineno, None)
        del self.in_kernel[to.in_kernel :], self.in_workers[to.in_workers :]
        del self.serial_calls[to.serial_calls :]
        self.skipping, self._last_end = to.skipping, -1

    def used_later(self, *, changed: bool = False) -> dict[int, tuple[str, ...]]:
        """Return, by kernel line, the temporaries that the workers then read, or may change."""
        used = [
            self._symbols.used_by(node) & self._symbols.bound
            if not changed or syntax.writes(node) or any(map(self._is_work, ast.walk(node)))
            else set()
            for node in self.in_workers
        ]
        later = {line: used[start:] for line, start in self._follows.items() if used[start:]}
        return {line: tuple(sorted(set.union(*names))) for line, names in later.items()}

    @property
    def ends_in_worker(self) -> bool:
        """Return whether a worker may run more after the kernel's last statement."""
        return len(self.in_workers) != self._last_end

    @property
    def has_work(self) -> bool:
        """Return whether the workers have anything to do that could be slow."""
        return self.has_calls or any(isinstance(n, HEAVY) for n in syntax.walk(*self.in_workers))

    @property
    def has_calls(self) -> bool:
        return any(map(self._is_work, syntax.walk(*self.in_workers)))

    def add_to_workers(self, node: ast.AST) -> None:
        self.in_workers.append(node)
        if syntax.reads(node) & self._symbols.local:
            self.written_early |= self._written

    def _hand_over(self, names: set[str], reason: str) -> None:
        ownership = self._ownership
        at = self._skips_at if self.skipping else ownership.at
        for name in names & self._symbols.bound - self._symbols.choices.copied:
            if not ownership.reason(name):
                ownership.handovers[name] = at, reason

    def changes_stored(self, node: ast.stmt) -> str | None:
        """Hand over and return a temporary that the node changes after the kernel has stored it."""
        changed = {
            write.name
            for write in syntax.writes(node)
            if not isinstance(write.node, ast.Name) or isinstance(write.node.ctx, ast.Load)
            if write.depth != syntax.ANY_DEPTH
        }
        if name := min(changed & self._stored, default=None):
            self._hand_over({name}, f"line {node.lineno} changes after it was stored")
        return name

    def add_to_kernel(self, node: ast.stmt, rewritten: ast.stmt, name: str, follows: int) -> None:
        """Note that the kernel runs the node, before the work at ``follows`` in `in_workers`."""
        ownership, symbols, writes = self._ownership, self._symbols, syntax.writes(node)
        self.in_kernel.append(node)
        root = ownership.reason(name)
        why = f"line {node.lineno} computes from `{name}`" + (f", which {root}" if root else "")
        if is_own_name(name) and root:
            why = root
        changed = {w.name for w in writes if w.depth != syntax.ANY_DEPTH or w.method == "fit"}
        self._hand_over(syntax.binds(rewritten) | changed, why)
        is_lookup = isinstance(getattr(node, "value", None), ast.Subscript)
        if ownership.is_drawing(name) or (is_lookup and ownership.is_kernel_only(name)):
            ownership.figures |= _made_by_drawing(rewritten, ownership)
        if ownership.is_drawing(name) and any(map(self._is_work, ast.walk(rewritten))):
            self._finish_function_here(node, why)
        if writes or self.serial_calls:
            self._written |= symbols.used_by(node) & symbols.mutated
        if self.inner_loops:  # The next pass repeats all the work of the outermost inner loop.
            outermost, follows = self.inner_loops[0]
            self.inner_lines[node.lineno] = syntax.binds(outermost)
            self.written_early |= self._written
        self._follows.setdefault(node.lineno, follows)
        self._last_end = -1 if self.inner_loops else len(self.in_workers)
        self._stored.update(ownership.in_worker(_stored(node)))
        for part in ast.walk(rewritten):
            if isinstance(part, (*syntax.DEFINITIONS, ast.GeneratorExp)):
                ownership.captured |= syntax.reads(part) & symbols.bound
            if isinstance(part, ast.Call) and ownership.is_work(part):
                self.may_mutate = True
                needs = ownership.needs(part) or name
                reason = ownership.reason(needs) or IMPLICIT.get(needs, "is in the notebook")
                self.serial_calls.append(SerialCall(part, needs, reason))
        from_log = self._assigned | ownership.handovers.keys()
        self.may_mutate |= any(write.depth or write.name in from_log for write in writes)
        self._note_jumps(node, name)

    def _finish_function_here(self, node: ast.stmt, why: str) -> None:
        """Keep the rest of a module's function in the kernel, once one of its lines has drawn.

        The drawing may change any of its variables, and the user could not mend that conflict.
        """
        if any(name.startswith(MODULE_PREFIX) for name in syntax.reads(node)):
            later = syntax.walk(*self._loop.body[self._ownership.at :])
            same_call = (part for part in later if getattr(part, "lineno", 0) == node.lineno)
            names = {n for n in syntax.reads(*same_call) if n.startswith(MODULE_PREFIX)}
            self._hand_over(names, why)
            self._ownership.drawn_with |= names & self._symbols.bound

    def _note_jumps(self, node: ast.stmt, name: str) -> None:
        jumps, at, body = syntax.jumps(node), self._ownership.at, self._loop.body
        if not self.skipping and any(isinstance(jump, ast.Continue) for jump in jumps):
            self.skipping, self._skips_at = name or "continue", at
        if syntax.can_break(node) and not self.inner_loops:
            self.break_lines.add(node.lineno)
            # The worker goes on past this point, so it cannot say what these names held here.
            end = node.end_lineno or node.lineno
            after = [part for part in syntax.own_nodes(*body) if getattr(part, "lineno", 0) > end]
            touched = syntax.binds(*after) | {write.name for write in syntax.writes(*after)}
            both = touched & syntax.binds(self._loop.target, *body[: at + 1])
            self._hand_over(both, f"the `break` on line {jumps[0].lineno} may leave unfinished")


def _made_by_drawing(statement: ast.stmt, ownership: Ownership) -> set[str]:
    """Return the names that a statement sets to what comes from a figure, such as axes."""
    found = set()
    for node in syntax.own_nodes(statement):
        if isinstance(node, (ast.Assign, ast.For)):
            value = node.value if isinstance(node, ast.Assign) else node.iter
            names = syntax.reads(value)
            if node is statement or any(n in found or ownership.is_drawing(n) for n in names):
                found |= syntax.binds(
                    *node.targets if isinstance(node, ast.Assign) else [node.target]
                )
    return found


def _stored(node: ast.AST) -> set[str]:
    """Return the names whose own objects a statement may keep: ``row`` in ``rows.append(row)``."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Call) and syntax.callee(node) in syntax.STORING_METHODS:
        return {name for argument in node.args for name in _stored(argument)}
    if isinstance(node, (ast.Assign, ast.Expr)):
        return _stored(node.value)
    if isinstance(node, (ast.Tuple, ast.List, ast.Dict, ast.stmt)):
        return {name for child in ast.iter_child_nodes(node) for name in _stored(child)}
    return set()
