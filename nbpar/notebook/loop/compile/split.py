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
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.facts import SymbolTable
from nbpar.notebook.loop.analysis.syntax import Block, template

from . import with_blocks
from .operands import Operands
from .ownership import Ownership
from .split_result import Checkpoint, SplitResult

Node = TypeVar("Node", bound=ast.AST)

#: A handler for one of these is likely to be meant for the notebook's statement.
_LOOKUPS = syntax.words("KeyError IndexError LookupError StopIteration NameError AttributeError")


@dataclass
class BlockPair:
    workers: Block = field(default_factory=list)
    notebook: Block = field(default_factory=list)

    def add(self, other: BlockPair) -> None:
        self.workers += other.workers
        self.notebook += other.notebook


class Splitter:
    def __init__(self, loop: ast.For, symbols: SymbolTable) -> None:
        self._loop, self._symbols = loop, symbols
        ownership = self.ownership = Ownership(loop, symbols)
        before = None
        # A statement can show that the notebook needed a name earlier on.
        while before != (now := (dict(ownership.handovers), set(ownership.captured))):
            before = now
            self.pair, self.split_result = BlockPair(), SplitResult(loop, symbols, ownership)
            for ownership.at, statement in enumerate(loop.body):
                self._hand_over(statement)
                self.pair.add(self._statement(statement))

    def _hand_over(self, statement: ast.stmt) -> None:
        ownership, body, at = self.ownership, self._loop.body, self.ownership.at
        earlier = syntax.binds(self._loop.target, *body[:at])
        names = sorted(n for n in earlier if ownership.handovers.get(n, (-1,))[0] == at)
        if isinstance(statement, ast.With):  # A second `with open(...) as f` needs no first file.
            anew = syntax.binds(*statement.items) - syntax.reads(
                ast.Tuple([i.context_expr for i in statement.items])
            )
            for name in anew.intersection(names):
                names.remove(name)
                self.pair.workers += template(f"__io.namespace.pop({name!r}, None)", statement)
        if names:
            depths = dict.fromkeys(names, -1.0)
            for write in (w for s in body[at:] for w in syntax.writes(s) if w.name in depths):
                depths[write.name] = max(depths[write.name], min(write.depth, 1e9))
            others = ownership.temporaries(name for s in body[at:] for name in syntax.reads(s))
            call = f"__io.hand_over({depths!r}, {others!r}, {statement.lineno})"
            self.pair.workers += template(f"__record({call})", statement)
            self.pair.notebook += template("__put(__take())", statement)

    def _for_workers(self, node: Node) -> Node:
        self.split_result.send(node)
        node = copy.deepcopy(node)
        self.split_result.read_early |= self.ownership.elements.divert(node, self.ownership.at)
        return node

    def _block(self, statements: Sequence[ast.stmt]) -> BlockPair:
        pair = BlockPair()
        for statement in statements:
            pair.add(self._statement(statement))
        return pair

    def _statement(self, node: ast.stmt) -> BlockPair:
        split_result, needs = self.split_result, self.ownership.needs
        if isinstance(node, (ast.Pass, ast.Global)):
            return BlockPair()
        if split_result.skipping:
            return self._keep(node, split_result.skipping, operands=False)
        if isinstance(node, (ast.Break, ast.Continue)):
            pair = _in_step(node)
            if isinstance(node, ast.Break) and not split_result.inner:
                pair.workers += template("__io.ends()", node)
                pair.notebook += template(f"__run.breaking({node.lineno}, True)", node)
            pair.add(BlockPair([node], [node]))
            return pair
        name = needs(node) or split_result.changes_escaped(node) or ""
        if not name and not syntax.jumps([node]):
            return BlockPair([self._for_workers(node)], [])
        mark, divided = split_result.mark(), None
        match node:
            case ast.If() | ast.While() if not needs(node.test):
                divided = self._branch(node, mark)
            case ast.For() if not (needs(node.iter) or needs(node.target)):
                divided = self._branch(node, mark)
            case ast.Try() if not self._handles_lookups(node):
                divided = self._try(node, mark)
            case ast.With() if not any(needs(i) or with_blocks.encloses(i) for i in node.items):
                divided = self._with(node, mark)
            case ast.With([item]) if with_blocks.name_of(item) == "open":
                divided = self._with_file(node, name)
        if divided is None:
            split_result.rewind(mark)
        return divided or self._keep(node, name)

    # Compound statements. None means that the notebook must run the whole of one.

    def _branch(self, node: ast.If | ast.While | ast.For, mark: Checkpoint) -> BlockPair | None:
        split_result = self.split_result
        head = self._for_workers(node.iter if isinstance(node, ast.For) else node.test)
        if looping := isinstance(node, syntax.LOOPS):
            split_result.inner.append((node, mark.sent))
        body = self._block(node.body)
        if looping:
            split_result.inner.pop()
            if syntax.jumps(split_result.kept[mark.kept :]):
                return None  # The notebook decides how long this loop goes on.
        skipping, split_result.skipping = split_result.skipping, ""
        other = self._block(node.orelse)
        split_result.skipping = split_result.skipping or skipping
        worker = copy.copy(node)
        setattr(worker, "iter" if isinstance(node, ast.For) else "test", head)
        worker.body = template("__record(True)", node) + body.workers
        worker.orelse = template("__record(False)", node) + other.workers
        form = f"{'while' if looping else 'if'} __take():\n BODY\nelse:\n OTHER"
        return BlockPair([worker], template(form, node, BODY=body.notebook, OTHER=other.notebook))

    def _handles_lookups(self, node: ast.Try) -> bool:
        needs, reason = self.ownership.needs, self.ownership.reason
        kinds = [handler.type for handler in node.handlers if handler.type]
        if any(map(needs, kinds)) or any(reason(h.name or "") for h in node.handlers):
            return True
        probes = any(
            isinstance(part, (ast.Subscript, ast.Attribute, ast.Call, ast.AugAssign, ast.BinOp))
            and not _is_storing(part)
            and any(map(reason, syntax.reads(part)))
            for statement in node.body
            for part in ast.walk(statement)
        )
        return probes and any(syntax.reads(kind) & _LOOKUPS for kind in kinds)

    def _guarded(self, statements: Sequence[ast.stmt], at: ast.stmt) -> BlockPair:
        """A block whose exception the notebook raises again at the same point."""
        inner = self._block(statements)
        inner.add(_in_step(at))
        form = "try:\n BODY\nexcept BaseException:\n __io.raised()\n raise"
        return BlockPair(template(form, at, BODY=inner.workers), inner.notebook)

    def _try(self, node: ast.Try, mark: Checkpoint) -> BlockPair | None:
        split_result, body = self.split_result, self._guarded(node.body, node)
        # A worker cannot follow the notebook into a handler.
        kept = (
            part for statement in split_result.kept[mark.kept :] for part in ast.walk(statement)
        )
        raises = any(isinstance(part, (ast.Raise, ast.Assert)) for part in kept)
        if split_result.skipping or (
            node.handlers and (raises or split_result.serial_calls[mark.serial_calls :])
        ):
            return None
        worker, notebook = copy.copy(node), copy.copy(node)
        worker.body, notebook.body = body.workers, body.notebook
        worker.handlers, notebook.handlers = [], []
        for handler in node.handlers:
            pair = self._guarded(handler.body, node)
            there, here = copy.copy(handler), copy.copy(handler)
            there.body = template("__io.handling()", handler) + pair.workers
            here.name = None
            here.body = template(f"__run.handling({handler.lineno})", handler) + pair.notebook
            worker.handlers.append(there)
            notebook.handlers.append(here)
        if node.orelse:
            pair = self._guarded(node.orelse, node)
            worker.orelse, notebook.orelse = pair.workers, pair.notebook
        if node.finalbody:
            if split_result.skipping:
                return None
            pair, label = self._guarded(node.finalbody, node), f"finally {node.lineno}"
            worker.finalbody = template(f"__io.mark({label!r})", node) + pair.workers
            notebook.finalbody = template(f"__run.seek({label!r})", node) + pair.notebook
        pair = _in_step(node)  # keeps an exception from before the `try` away from its handlers
        pair.add(BlockPair([worker], [notebook]))
        return pair

    def _with(self, node: ast.With, mark: Checkpoint) -> BlockPair | None:
        """A worker holds the context, and the notebook's statements run outside it."""
        bound, worker = self._symbols.bound, copy.copy(node)
        worker.items = [
            ast.withitem(self._for_workers(item.context_expr), item.optional_vars)
            for item in node.items
        ]
        body = self._guarded(node.body, node)
        worker.body = body.workers
        unknown = [item for item in node.items if not with_blocks.is_known(item, bound)]
        if unknown and self.split_result.serial_calls[mark.serial_calls :]:
            return None
        for item in unknown:  # Leaving it is work too, which may change what it was given or gave.
            names = sorted(syntax.reads(item) | syntax.binds(item))
            self.split_result.send(syntax.expression(f"leave({', '.join(names)})", node))
        workers = [worker, *template("__io.left_context()", node)]
        if unknown and not with_blocks.only_stores(body.notebook):
            workers[:0] = template("__io.entering()", node)
            worker.body[:0] = template(f"__io.entered({node.lineno})", node)
        form = f"with __run.context({node.lineno if unknown else 0}):\n BODY"
        (notebook,) = template(form, node, BODY=body.notebook)
        assert isinstance(notebook, ast.With)
        notebook.items += [item for item in node.items if with_blocks.is_mirrored(item, bound)]
        return BlockPair(workers, [notebook])

    def _with_file(self, node: ast.With, name: str) -> BlockPair:
        """The notebook holds the file, and the block is split as any other."""
        head = copy.copy(node)
        head.body, head.end_lineno = template("pass", node), node.lineno
        pair = self._keep(head, name)
        body = self._guarded(node.body, node)
        here = pair.notebook[-1]
        assert isinstance(here, ast.With)
        here.body = body.notebook
        pair.workers += body.workers
        return pair

    def _keep(self, node: ast.stmt, name: str, *, operands: bool = True) -> BlockPair:
        """A statement of the notebook's. Without ``operands``, nothing of it runs in a worker."""
        split_result, ownership, line = self.split_result, self.ownership, node.lineno
        before = len(split_result.sent)
        lifter = Operands(self._symbols, line, ownership.needs, self._for_workers)
        here = lifter.rewrite(copy.deepcopy(node)) if operands else copy.deepcopy(node)
        walruses = syntax.binds(*lifter.records)
        lent = ownership.temporaries(syntax.reads(here) | ownership.captured)
        first = [n for n in lent if n not in walruses or n in self._bound_before(node)]
        pair = BlockPair()
        if first:
            pair.workers = template(f"__record(__io.lend({first!r}, {line}))", node)
            pair.notebook = template("__put(__take())", node)
        elif not lifter.records or not _starts_with_take(here):
            pair = _in_step(node)
        if syntax.breaks([node]) and not split_result.inner:
            pair.notebook += template(f"__run.breaking({node.end_lineno}, False)", node)
        pair.add(BlockPair(lifter.records + template(f"__io.reached({line})", node), [here]))
        # One operand may also change another, as in rows.append((row, finish(row))).
        several = len(lifter.records) + bool(first) > 1
        split_result.keep(node, here, name, before if several else len(split_result.sent))
        return pair

    def _bound_before(self, node: ast.stmt) -> set[str]:
        parts = (part for statement in self._loop.body for part in ast.walk(statement))
        earlier = [p for p in parts if isinstance(p, ast.Name) and p.lineno < node.lineno]
        return syntax.binds(self._loop.target, *earlier)


def _in_step(at: ast.AST) -> BlockPair:
    """A mark: the worker got this far, and what it printed on the way is shown."""
    return BlockPair(template("__record(None)", at), template("__take()", at))


def _is_storing(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        node = node.func
    if isinstance(node, ast.Attribute):
        return node.attr in ("append", "add", "extend", "update", "setdefault")
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)


def _starts_with_take(node: ast.stmt) -> bool:
    """Whether the statement has no effect before it first reads the tape."""
    match node:
        case (
            ast.Expr(ast.Call(ast.Attribute(ast.Name()), [first, *_]))
            | ast.AugAssign(ast.Name(), _, first)
            | ast.Assign(_, first)
        ):
            return isinstance(first, ast.Call) and syntax.callee(first) == "__take"
    return False
