"""Writes a loop's body as two programs that keep in step through a tape.

The workers' program is the body without the statements that touch carried state. In their place
it records the operands that they need, and which way each branch went. The notebook's program
is those statements, with each such operand read from the tape. Whatever depends on a decision
of the notebook's stays in the notebook, so that a worker does nothing that a serial loop would
not do, except to run ahead of a `break`.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..flow import SETTINGS
from . import syntax
from .elements import Elements
from .operands import Operands
from .roles import Roles, draws
from .syntax import expression, template

Block = list[ast.stmt]
#: A handler for one of these is likely to be meant for the notebook's statement.
_LOOKUPS = syntax.words("KeyError IndexError LookupError StopIteration NameError AttributeError")
#: Context managers that would bear on the notebook's statements too.
_ENCLOSING = syntax.words("suppress redirect_stdout redirect_stderr chdir patch")


class Stranded(NamedTuple):
    """A call that could be slow and has to run in the notebook, because of ``name``."""

    call: ast.Call
    name: str
    reason: str


@dataclass
class Halves:
    workers: Block = field(default_factory=list)
    notebook: Block = field(default_factory=list)

    def add(self, other: Halves) -> None:
        self.workers += other.workers
        self.notebook += other.notebook


class Split:
    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.body = roles.loop.body
        #: Temporaries that pass to the notebook: before which top-level statement, and why.
        self.passes: dict[str, tuple[int, str]] = {}
        #: Temporaries that a function kept by the notebook may read at any time.
        self._captured: set[str] = set()
        self._elements = Elements(roles)
        while True:
            before = dict(self.passes), set(self._captured)
            self._write()
            if before == (self.passes, self._captured):
                break

    def _write(self) -> None:
        self.halves = Halves()
        self.stranded: list[Stranded] = []
        #: The notebook's statements, and the parts of the body that the workers run.
        self.kept: list[ast.stmt] = []
        self.sent: list[ast.AST] = []
        self.peeked: set[str] = set()
        #: For each line of the notebook's, where in `sent` the work that may follow it starts.
        self._follows: dict[int, int] = {}
        #: Whether the notebook's part may change an object that it got from the tape.
        self.deep = False
        self.notebook_breaks = False
        #: The names written so far, and those after whose write the workers still have work.
        self._written: set[str] = set()
        self.late: set[str] = set()
        #: After a `continue` that the notebook decides on: the name behind it, and where it is.
        self._skipping = ""
        self._skips_at = 0
        self._escaped: set[str] = set()
        #: How many inner loops enclose the current statement, and where in `sent` they start.
        self._inner = self._loop_start = 0
        for at, statement in enumerate(self.body):
            self._at = at
            self._hand_over(statement)
            self.halves.add(self._statement(statement))

    def used_after(self) -> dict[int, tuple[str, ...]]:
        """For each line of the notebook's that workers go on from, the temporaries that they read."""
        reads = [self.roles.through(syntax.reads(node)) & self.roles.bound for node in self.sent]
        return {
            line: tuple(sorted(set[str]().union(*reads[start:])))
            for line, start in self._follows.items()
            if reads[start:]
        }

    # Who has which name.

    def _reason(self, name: str) -> str | None:
        since, reason = self.passes.get(name, (len(self.body), ""))
        return self.roles.carried.get(name) or (reason if since <= self._at else None)

    def _needs(self, node: ast.AST) -> str | None:
        """A name that keeps the node in the notebook."""
        direct = syntax.reads(node) | syntax.binds(node)
        names = [*sorted(direct), *sorted(self.roles.through(syntax.reads(node)) - direct)]
        kept = [name for name in names if self._reason(name)]
        if (
            len(kept) == 1
            and kept[0] in self._elements.names
            and self._elements.suffice(node, kept[0], self._at)
        ):
            return None
        if not kept and any(map(self._opens_common_file, syntax.own_nodes(node))):
            return "open"
        return min(kept, key=lambda name: name not in self.roles.carried, default=None)

    def _opens_common_file(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or syntax.callee(node) != "open":
            return False
        given = [*node.args[:2], *(k.value for k in node.keywords if k.arg == "mode")]
        modes = [n.value for n in given if isinstance(n, ast.Constant) and isinstance(n.value, str)]
        letters = "".join(mode for mode in modes if set(mode) <= set("rwaxbt+"))
        varies = syntax.reads(node) & self.roles.bound
        return "a" in letters or "+" in letters or ("w" in letters and not varies)

    def _temporaries(self, names: Iterable[str]) -> list[str]:
        ours = self.roles.through(names) & self.roles.bound - self.roles.private
        return sorted(name for name in ours if not self._reason(name))

    def _pass(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            if name in self.roles.bound and not self._reason(name):
                self.passes[name] = self._skips_at if self._skipping else self._at, reason

    def _hand_over(self, statement: ast.stmt) -> None:
        earlier = syntax.binds(self.roles.loop.target, *self.body[: self._at])
        names = sorted(n for n in earlier if self.passes.get(n, (-1,))[0] == self._at)
        if isinstance(statement, ast.With):  # A second `with open(...) as f` needs no first file.
            anew = syntax.binds(*statement.items) - syntax.reads(
                ast.Tuple([i.context_expr for i in statement.items])
            )
            for name in anew.intersection(names):
                names.remove(name)
                self.halves.workers += template(f"__io.namespace.pop({name!r}, None)", statement)
        if names:
            rest = self.body[self._at :]
            depths = dict.fromkeys(names, -1.0)
            for write in (w for later in rest for w in syntax.writes(later) if w.name in depths):
                depths[write.name] = max(depths[write.name], min(write.depth, 1e9))
            others = self._temporaries(name for later in rest for name in syntax.reads(later))
            call = f"__io.hand_over({depths!r}, {others!r}, {statement.lineno})"
            self.halves.workers += template(f"__record({call})", statement)
            self.halves.notebook += template("__put(__take())", statement)

    def _for_workers(self, node: ast.AST) -> ast.AST:
        self.sent.append(node)
        if syntax.reads(node) & self.roles.bound:
            self.late |= self._written
        node = copy.deepcopy(node)
        for name in sorted(syntax.reads(node) & self._elements.names.keys()):
            for part in self._elements.reads(node, name, self._at):
                element = Elements.of(part)
                assert element
                self.peeked.add(name)
                part.value = expression(f"__io.peek({name!r}, {element[1]!r})", part)
        return node

    def _operand(self, node: ast.expr) -> ast.expr:
        ready = self._for_workers(node)
        assert isinstance(ready, ast.expr)
        return ready

    # Statements.

    def _block(self, statements: Sequence[ast.stmt]) -> Halves:
        halves = Halves()
        for statement in statements:
            halves.add(self._statement(statement))
        return halves

    def _statement(self, node: ast.stmt) -> Halves:
        if isinstance(node, (ast.Pass, ast.Global)):
            return Halves()
        if self._skipping:
            return self._whole(node, self._skipping)
        if isinstance(node, (ast.Break, ast.Continue)):
            halves = Halves(template("__record(None)", node), _wait(node))
            if isinstance(node, ast.Break) and not self._inner:
                halves.workers += template("__io.ends()", node)
                halves.notebook += template(f"__run.breaking({node.lineno}, True)", node)
            halves.add(Halves([node], [node]))
            return halves
        name = self._needs(node) or self._changes_escaped(node)
        if not name and not syntax.jumps([node]):
            ready = self._for_workers(node)
            assert isinstance(ready, ast.stmt)
            return Halves([ready], [])
        if isinstance(node, (ast.If, ast.While)) and not self._needs(node.test):
            return self._branch(node, name)
        if isinstance(node, ast.For) and not (self._needs(node.iter) or self._needs(node.target)):
            return self._branch(node, name)
        if isinstance(node, ast.Try) and not self._handles_lookups(node):
            return self._try(node)
        if isinstance(node, ast.With) and self._can_leave_context(node):
            return self._with(node)
        if (
            isinstance(node, ast.With)
            and all(map(_opens_file, node.items))
            and len(node.items) == 1
        ):
            return self._with_file(node, name or "")
        return self._keep(node, name or "")

    def _changes_escaped(self, node: ast.stmt) -> str | None:
        """A temporary that the notebook already holds must be changed where it is held."""
        changed = {
            write.name
            for write in syntax.writes(node)
            if not isinstance(write.node, ast.Name) or isinstance(write.node.ctx, ast.Load)
            if write.depth != syntax.ANY_DEPTH
        }
        name = min(changed & self._escaped, default=None)
        if name:
            self._pass([name], f"line {node.lineno} changes after it was stored")
        return name

    def _branch(self, node: ast.If | ast.While | ast.For, name: str | None) -> Halves:
        state = self._save()
        head = self._operand(node.iter if isinstance(node, ast.For) else node.test)
        looping = isinstance(node, syntax.LOOPS)
        if looping and not self._inner:
            self._loop_start = state[2]
        self._inner += looping
        kept = len(self.kept)
        body = self._block(node.body)
        self._inner -= looping
        if looping and any(syntax.jumps([k]) for k in self.kept[kept:]):
            self._restore(state)  # The notebook decides how long this loop goes on.
            return self._keep(node, name or "")
        skipping, self._skipping = self._skipping, ""
        other = self._block(node.orelse)
        self._skipping = self._skipping or skipping
        worker = copy.copy(node)
        setattr(worker, "iter" if isinstance(node, ast.For) else "test", head)
        worker.body = template("__record(True)", node) + body.workers
        worker.orelse = template("__record(False)", node) + other.workers
        form = f"{'while' if looping else 'if'} __take():\n BODY\nelse:\n OTHER"
        return Halves([worker], template(form, node, BODY=body.notebook, OTHER=other.notebook))

    def _save(self) -> tuple[int, int, int, str]:
        return len(self.stranded), len(self.kept), len(self.sent), self._skipping

    def _restore(self, state: tuple[int, int, int, str]) -> None:
        for node in self.kept[state[1] :]:
            self._follows.pop(node.lineno, None)
        del self.stranded[state[0] :], self.kept[state[1] :], self.sent[state[2] :]
        self._skipping = state[3]

    def _handles_lookups(self, node: ast.Try) -> bool:
        kinds = [handler.type for handler in node.handlers if handler.type]
        if any(map(self._needs, kinds)) or any(self._reason(h.name or "") for h in node.handlers):
            return True
        probes = any(
            isinstance(part, (ast.Subscript, ast.Attribute, ast.Call, ast.AugAssign, ast.BinOp))
            and not self._is_storing(part)
            and any(self._reason(name) for name in syntax.reads(part))
            for statement in node.body
            for part in ast.walk(statement)
        )
        return probes and any(syntax.reads(kind) & _LOOKUPS for kind in kinds)

    @staticmethod
    def _is_storing(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            node = node.func
        if isinstance(node, ast.Attribute):
            return node.attr in ("append", "add", "extend", "update", "setdefault")
        return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)

    def _guarded(self, statements: Sequence[ast.stmt], at: ast.stmt) -> Halves:
        """A block whose exception the notebook raises again at the same point."""
        inner = self._block(statements)
        form = "try:\n BODY\n __record(None)\nexcept BaseException:\n __io.raised()\n raise"
        return Halves(template(form, at, BODY=inner.workers), inner.notebook + _wait(at))

    def _try(self, node: ast.Try) -> Halves:
        state = self._save()
        body = self._guarded(node.body, node)
        # A worker cannot follow the notebook into a handler.
        kept = (part for statement in self.kept[state[1] :] for part in ast.walk(statement))
        raises = any(isinstance(part, (ast.Raise, ast.Assert)) for part in kept)
        if self._skipping or (node.handlers and (raises or len(self.stranded) > state[0])):
            self._restore(state)
            return self._keep(node, self._needs(node) or "")
        worker, notebook = copy.copy(node), copy.copy(node)
        worker.body, notebook.body = body.workers, body.notebook
        worker.handlers, notebook.handlers = [], []
        for handler in node.handlers:
            halves = self._guarded(handler.body, node)
            there, here = copy.copy(handler), copy.copy(handler)
            there.body = template("__io.handling()", handler) + halves.workers
            here.name = None
            here.body = template(f"__run.handling({handler.lineno})", handler) + halves.notebook
            worker.handlers.append(there)
            notebook.handlers.append(here)
        if node.orelse:
            halves = self._guarded(node.orelse, node)
            worker.orelse, notebook.orelse = halves.workers, halves.notebook
        if node.finalbody:
            if self._skipping:
                self._restore(state)
                return self._keep(node, self._needs(node) or "")
            halves, mark = self._guarded(node.finalbody, node), f"finally {node.lineno}"
            worker.finalbody = template(f"__io.mark({mark!r})", node) + halves.workers
            notebook.finalbody = template(f"__run.seek({mark!r})", node) + halves.notebook
        # The mark keeps an exception from before the `try` away from its handlers.
        return Halves([*template("__record(None)", node), worker], [*_wait(node), notebook])

    def _can_leave_context(self, node: ast.With) -> bool:
        """Whether the notebook's statements can run outside a context that a worker holds."""
        if any(self._needs(item) for item in node.items):
            return False
        for item in node.items:
            name = syntax.callee(call) if isinstance(call := item.context_expr, ast.Call) else ""
            if name in _ENCLOSING or (name in SETTINGS and item.optional_vars):
                return False
        return True

    def _with(self, node: ast.With) -> Halves:
        worker = copy.copy(node)
        worker.items = [
            ast.withitem(self._operand(item.context_expr), item.optional_vars)
            for item in node.items
        ]
        body = self._guarded(node.body, node)
        worker.body = body.workers
        (notebook,) = template("with __run.context():\n BODY", node, BODY=body.notebook)
        assert isinstance(notebook, ast.With)
        notebook.items += [
            ast.withitem(manager, None)
            for item in node.items
            if isinstance(manager := item.context_expr, ast.Call)
            and syntax.callee(manager) in SETTINGS
            and not syntax.reads(manager) & self.roles.bound
        ]
        return Halves([worker, *template("__io.left_context()", node)], [notebook])

    def _with_file(self, node: ast.With, name: str) -> Halves:
        """The notebook holds the file, and the block is split as any other."""
        head = copy.copy(node)
        head.body, head.end_lineno = template("pass", node), node.lineno
        halves = self._keep(head, name)
        body = self._guarded(node.body, node)
        here = halves.notebook[-1]
        assert isinstance(here, ast.With)
        here.body = body.notebook
        halves.workers += body.workers
        return halves

    # The notebook's statements.

    def _whole(self, node: ast.stmt, name: str) -> Halves:
        """Nothing of it runs in a worker."""
        return self._keep(node, name, operands=False)

    def _keep(self, node: ast.stmt, name: str, *, operands: bool = True) -> Halves:
        self.kept.append(node)
        before, lifter = (
            len(self.sent),
            Operands(self.roles, node.lineno, self._needs, self._operand),
        )
        here = lifter.rewrite(copy.deepcopy(node)) if operands else copy.deepcopy(node)
        walruses = syntax.binds(*lifter.records)
        lent = self._temporaries(syntax.reads(here) | self._captured)
        first = [n for n in lent if n not in walruses or n in self._bound_before(node)]
        halves = Halves()
        if first:
            halves.workers = template(f"__record(__io.lend({first!r}, {node.lineno}))", node)
            halves.notebook = template("__put(__take())", node)
        elif not lifter.records or not _starts_with_take(here):
            halves = Halves(template("__record(None)", node), _wait(node))
        if syntax.breaks([node]) and not self._inner:
            halves.notebook += template(f"__run.breaking({node.end_lineno}, False)", node)
        halves.add(Halves(lifter.records, [here]))
        # One operand may also change another, as in rows.append((row, finish(row))).
        several = len(lifter.records) + bool(first) > 1
        start = self._loop_start if self._inner else before if several else len(self.sent)
        self._follows.setdefault(node.lineno, start)
        self._account_for(node, here, name)
        return halves

    def _bound_before(self, node: ast.stmt) -> set[str]:
        parts = (part for statement in self.body for part in ast.walk(statement))
        earlier = [p for p in parts if isinstance(p, ast.Name) and p.lineno < node.lineno]
        return syntax.binds(self.roles.loop.target, *earlier)

    def _account_for(self, node: ast.stmt, here: ast.stmt, name: str) -> None:
        root = self._reason(name)
        why = f"line {node.lineno} computes from `{name}`" + (f", which {root}" if root else "")
        self._pass(syntax.binds(here), why)
        if isinstance(getattr(node, "value", None), ast.Call) and draws(
            self.roles.namespace.get(name)
        ):
            self.roles.fixtures |= syntax.binds(here)
        changed = syntax.writes(node)
        self._pass([w.name for w in changed if w.depth != syntax.ANY_DEPTH], why)
        self._written.update(
            self.roles.through(syntax.reads(node)) & self.roles.territories.keys()
            if changed or self.stranded
            else ()
        )
        if self._inner:
            self.late |= self._written
        self._escaped.update(self._temporaries(_stored(node)))
        for part in ast.walk(here):
            if isinstance(part, (*syntax.DEFERRED, ast.GeneratorExp)):
                self._captured |= syntax.reads(part) & self.roles.bound
            if isinstance(part, ast.Call) and self.roles.is_work(part):
                self.deep = True
                needs = self._needs(part) or name
                reason = self._reason(needs) or "writes to a file that the iterations share"
                self.stranded.append(Stranded(part, needs, reason))
        replaced = {
            name
            for statement in self.body
            for part in ast.walk(statement)
            if isinstance(part, (ast.Assign, ast.For, ast.NamedExpr))
            for name in syntax.binds(part)
        }
        self.deep |= any(w.depth or w.name in replaced or w.name in self.passes for w in changed)
        jumps = syntax.jumps([node])
        if not self._skipping and any(isinstance(jump, ast.Continue) for jump in jumps):
            self._skipping, self._skips_at = name or "continue", self._at
        if syntax.breaks(jumps) and not self._inner:
            self.notebook_breaks = True
            # The worker goes on past this point, so it cannot say what these were at it.
            before, end = self.body[: self._at + 1], node.end_lineno or node.lineno
            parts = (part for statement in self.body for part in syntax.own_nodes(statement))
            after = [part for part in parts if getattr(part, "lineno", 0) > end]
            touched = syntax.binds(*after) | {w.name for s in after for w in syntax.writes(s)}
            both = touched & syntax.binds(self.roles.loop.target, *before)
            self._pass(both, f"the `break` on line {jumps[0].lineno} may leave unfinished")

    @property
    def has_work(self) -> bool:
        """Whether the workers have anything to do that could be slow."""
        heavy = (*syntax.LOOPS, *syntax.COMPREHENSIONS, ast.MatMult, ast.Pow)
        parts = (part for node in self.sent for part in ast.walk(node))
        return any(self.roles.is_work(part) or isinstance(part, heavy) for part in parts)


def _wait(at: ast.AST) -> Block:
    """Reads a mark: the worker got this far, and what it printed on the way is shown."""
    return template("__take()", at)


def _opens_file(item: ast.withitem) -> bool:
    return isinstance(item.context_expr, ast.Call) and syntax.callee(item.context_expr) == "open"


def _starts_with_take(node: ast.stmt) -> bool:
    """Whether the statement has no effect before it first reads the tape."""
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        direct = isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name)
        first = call.args[0] if direct and call.args else None
    elif isinstance(node, ast.AugAssign):
        first = node.value if isinstance(node.target, ast.Name) else None
    else:
        first = node.value if isinstance(node, ast.Assign) else None
    return isinstance(first, ast.Call) and syntax.callee(first) == "__take"


def _stored(node: ast.AST) -> set[str]:
    """The names whose own objects a statement may keep: ``row`` in ``rows.append((i, row))``."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Call):
        keeps = syntax.callee(node) in ("append", "appendleft", "add", "setdefault", "insert")
        return {name for argument in node.args if keeps for name in _stored(argument)}
    if isinstance(node, (ast.Assign, ast.Expr)):
        return _stored(node.value)
    if isinstance(node, (ast.Tuple, ast.List, ast.Dict, ast.stmt)):
        return {name for child in ast.iter_child_nodes(node) for name in _stored(child)}
    return set()
