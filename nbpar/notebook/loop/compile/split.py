"""This module rewrites a loop's body as two blocks that keep in step through the iteration log.

The workers' block is the body without the statements that touch carried state. In their place it
records the operands that they need, and which way each branch went. The kernel's block is those
statements, with each such operand read from the log. Whatever depends on a decision of the
kernel's stays in the kernel, so a worker does nothing that a serial loop would not do, except to
run ahead of a `break`. `programs` explains the names that the generated code uses.
"""

from __future__ import annotations

import ast
import copy
from dataclasses import dataclass, field
from typing import TypeVar, cast

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.symbols import SymbolTable
from nbpar.notebook.loop.analysis.syntax import Block, template
from .operands import OperandLifter
from .ownership import Ownership
from .split_result import Checkpoint, SplitResult
from .with_blocks import is_indivisible, is_known, is_mirrored, only_stores

Node = TypeVar("Node", bound=ast.AST)

#: A handler for one of these is likely to be meant for a kernel statement.
_LOOKUPS = syntax.words("KeyError IndexError LookupError StopIteration NameError AttributeError")


@dataclass
class BlockPair:
    """This is the statements that each side runs for one part of the body."""

    worker: Block = field(default_factory=list)
    kernel: Block = field(default_factory=list)

    def __add__(self, other: BlockPair) -> BlockPair:
        return BlockPair(self.worker + other.worker, self.kernel + other.kernel)


def _pair(worker: str, kernel: str, at: ast.AST) -> BlockPair:
    return BlockPair(template(worker, at), template(kernel, at))


def _sync_point(at: ast.AST) -> BlockPair:
    """Return code that has the kernel catch up with the worker's output and exceptions so far."""
    return _pair("__record(None)", "__read()", at)


class Splitter:
    """This splits a loop when it is made, and leaves the two blocks in ``body``."""

    def __init__(self, loop: ast.For, symbols: SymbolTable) -> None:
        self._loop, self._bound = loop, symbols.bound
        ownership = self.ownership = Ownership(loop, symbols)
        before = None
        # A statement can show that the kernel needed a name earlier on, so repeat until none does.
        while before != (now := (dict(ownership.handovers), set(ownership.captured))):
            before = now
            self.body, self.result = BlockPair(), SplitResult(loop, ownership)
            for ownership.at, statement in enumerate(loop.body):
                self.body += self._handover(statement) + self._statement(statement)

    def _handover(self, statement: ast.stmt) -> BlockPair:
        """Return code that moves the temporaries which the kernel has from this statement on."""
        ownership, body, at, pair = self.ownership, self._loop.body, self.ownership.at, BlockPair()
        due = {name for name, (since, _) in ownership.handovers.items() if since == at}
        names = due & syntax.binds(self._loop.target, *body[:at])
        if isinstance(statement, ast.With):  # A second `with open(...) as f` needs no first file.
            managers = [item.context_expr for item in statement.items]
            for name in names & syntax.binds(*statement.items) - syntax.reads(*managers):
                names.remove(name)
                pair.worker += template(f"__recorder.namespace.pop({name!r}, None)", statement)
        if not names:
            return pair
        depths = dict.fromkeys(sorted(names), -1.0)
        for write in (write for write in syntax.writes(*body[at:]) if write.name in names):
            depths[write.name] = max(depths[write.name], min(write.depth, 1e9))
        others = ownership.in_worker(syntax.reads(*body[at:]))
        call = f"__recorder.hand_over({depths!r}, {others!r}, {statement.lineno})"
        return pair + _pair(f"__record({call})", "__bind(__read())", statement)

    def _to_workers(self, node: Node) -> Node:
        self.result.add_to_workers(node)
        node = syntax.copied(node)
        self.result.read_early |= self.ownership.element_reads.rewrite(node, self.ownership.at)
        return node

    def _block(self, statements: Block) -> BlockPair:
        return sum(map(self._statement, statements), BlockPair())

    def _statement(self, node: ast.stmt) -> BlockPair:
        result, needs = self.result, self.ownership.needs
        if isinstance(node, (ast.Pass, ast.Global)):
            return BlockPair()
        if result.skipping:
            return self._to_kernel(node, result.skipping, lift=False)
        if isinstance(node, (ast.Break, ast.Continue)):
            pair = _sync_point(node)
            if isinstance(node, ast.Break) and not result.inner_loops:
                pair += _pair("__recorder.ends()", f"__replay.may_break({node.lineno}, True)", node)
            return pair + BlockPair([node], [node])
        name = needs(node) or result.changes_stored(node) or ""
        if not name and not syntax.jumps(node):
            return BlockPair([self._to_workers(node)], [])
        start, divided = result.checkpoint(), None
        match node:
            case ast.If() | ast.While() if not needs(node.test):
                divided = self._branch(node, start)
            case ast.For() if not (needs(node.iter) or needs(node.target)):
                divided = self._branch(node, start)
            case ast.Try() if not self._handles_lookups(node):
                divided = self._try(node, start)
            case ast.With() if not any(needs(i) or is_indivisible(i) for i in node.items):
                divided = self._with(node, start)
            case ast.With([item]) if syntax.callee(item.context_expr) == "open":
                divided = self._with_file(node, name)
        if divided is None:
            result.rewind(start)
        return divided or self._to_kernel(node, name)

    # The next methods split a compound statement, or return None if the kernel must run all of it.

    def _branch(self, node: ast.If | ast.While | ast.For, start: Checkpoint) -> BlockPair | None:
        result, worker = self.result, copy.copy(node)
        head = "iter" if isinstance(node, ast.For) else "test"
        setattr(worker, head, self._to_workers(getattr(node, head)))
        if looping := isinstance(node, syntax.LOOPS):
            result.inner_loops.append((node, start.in_workers))
        body = self._block(node.body)
        if looping:
            result.inner_loops.pop()
            if syntax.jumps(*result.in_kernel[start.in_kernel :]):
                return None  # The kernel decides how long this loop goes on.
        skipping, result.skipping = result.skipping, ""
        other = self._block(node.orelse)
        result.skipping = result.skipping or skipping
        worker.body = template("__record(True)", node) + body.worker
        worker.orelse = template("__record(False)", node) + other.worker
        form = f"{'while' if looping else 'if'} __read():\n BODY\nelse:\n OTHER"
        return BlockPair([worker], template(form, node, BODY=body.kernel, OTHER=other.kernel))

    def _handles_lookups(self, node: ast.Try) -> bool:
        """Return whether the handlers need the kernel, or seem meant for a lookup in its state."""
        needs, reason = self.ownership.needs, self.ownership.reason
        kinds = [handler.type for handler in node.handlers if handler.type]
        if any(map(needs, kinds)) or any(reason(h.name or "") for h in node.handlers):
            return True
        can_fail = ast.Subscript, ast.Attribute, ast.Call, ast.AugAssign, ast.BinOp
        lookups = [n for n in syntax.walk(*node.body) if isinstance(n, can_fail) and not _stores(n)]
        return bool(syntax.reads(*kinds) & _LOOKUPS) and any(map(reason, syntax.reads(*lookups)))

    def _guarded(self, statements: Block, at: ast.stmt) -> BlockPair:
        """Split a block so that the kernel raises a worker's exception again at the same point."""
        inner = self._block(statements) + _sync_point(at)
        form = "try:\n BODY\nexcept BaseException:\n __recorder.raised()\n raise"
        return BlockPair(template(form, at, BODY=inner.worker), inner.kernel)

    def _try(self, node: ast.Try, start: Checkpoint) -> BlockPair | None:
        result, body = self.result, self._guarded(node.body, node)
        in_kernel = syntax.walk(*result.in_kernel[start.in_kernel :])
        raises = any(isinstance(part, (ast.Raise, ast.Assert)) for part in in_kernel)
        may_fail = raises or result.serial_calls[start.serial_calls :]
        if result.skipping or (node.handlers and may_fail):
            return None  # A worker cannot follow the kernel into a handler.
        worker, kernel = copy.copy(node), copy.copy(node)
        worker.body, kernel.body = body.worker, body.kernel
        worker.handlers = [copy.copy(handler) for handler in node.handlers]
        kernel.handlers = [copy.copy(handler) for handler in node.handlers]
        for there, here in zip(worker.handlers, kernel.handlers, strict=True):
            pair = _pair("__recorder.handling()", f"__replay.handling({here.lineno})", here)
            pair += self._guarded(here.body, node)
            there.body, here.body, here.name = pair.worker, pair.kernel, None
        if node.orelse:
            pair = self._guarded(node.orelse, node)
            worker.orelse, kernel.orelse = pair.worker, pair.kernel
        if node.finalbody:
            if result.skipping:
                return None
            label = f"finally {node.lineno}"
            pair = _pair(f"__recorder.mark({label!r})", f"__replay.seek({label!r})", node)
            pair += self._guarded(node.finalbody, node)
            worker.finalbody, kernel.finalbody = pair.worker, pair.kernel
        # The sync point keeps an exception from before the `try` away from its handlers.
        return _sync_point(node) + BlockPair([worker], [kernel])

    def _with(self, node: ast.With, start: Checkpoint) -> BlockPair | None:
        """Split a `with` whose manager a worker holds, so kernel statements run outside it."""
        worker, send = copy.copy(node), self._to_workers
        worker.items = [ast.withitem(send(i.context_expr), i.optional_vars) for i in node.items]
        body = self._guarded(node.body, node)
        worker.body = body.worker
        unknown = [item for item in node.items if not is_known(item, self._bound)]
        if unknown and self.result.serial_calls[start.serial_calls :]:
            return None
        for item in unknown:  # Leaving it is work too, which may change what it was given or gave.
            names = sorted(syntax.reads(item) | syntax.binds(item))
            self.result.add_to_workers(syntax.expression(f"leave({', '.join(names)})", node))
        around = [worker, *template("__recorder.after_with()", node)]
        if unknown and not only_stores(body.kernel):
            around[:0] = template("__recorder.before_with()", node)
            worker.body[:0] = template(f"__recorder.inside_with({node.lineno})", node)
        form = f"with __replay.with_block({node.lineno if unknown else 0}):\n BODY"
        kernel = cast(ast.With, template(form, node, BODY=body.kernel)[0])
        kernel.items += [item for item in node.items if is_mirrored(item, self._bound)]
        return BlockPair(around, [kernel])

    def _with_file(self, node: ast.With, name: str) -> BlockPair:
        """Split a `with` whose file the kernel holds. Its block is split like any other."""
        head = copy.copy(node)
        head.body, head.end_lineno = template("pass", node), node.lineno
        pair, body = self._to_kernel(head, name), self._guarded(node.body, node)
        cast(ast.With, pair.kernel[-1]).body = body.kernel
        return pair + BlockPair(body.worker, [])

    def _to_kernel(self, node: ast.stmt, name: str, *, lift: bool = True) -> BlockPair:
        """Give the kernel a statement because of ``name``, and ``lift`` out its operands."""
        result, ownership, line = self.result, self.ownership, node.lineno
        before, kernel = len(result.in_workers), syntax.copied(node)
        lifter = OperandLifter(ownership, line, self._to_workers)
        if lift:
            lifter.rewrite(kernel)
        walruses = syntax.binds(*lifter.records)
        needed = ownership.in_worker(syntax.reads(kernel) | ownership.captured)
        needed = [n for n in needed if n not in walruses or n in self._bound_before(line)]
        pair = BlockPair()
        if needed:
            call = f"__recorder.variables({needed!r}, {line})"
            pair = _pair(f"__record({call})", "__bind(__read())", node)
        elif not lifter.records or not _starts_with_read(kernel):
            pair = _sync_point(node)
        if syntax.can_break(node) and not result.inner_loops:
            pair.kernel += template(f"__replay.may_break({node.end_lineno}, False)", node)
        # One operand may also change another, as in rows.append((row, finish(row))).
        several = len(lifter.records) + bool(needed) > 1
        result.add_to_kernel(node, kernel, name, before if several else len(result.in_workers))
        reached = template(f"__recorder.reached({line})", node)
        return pair + BlockPair(lifter.records + reached, [kernel])

    def _bound_before(self, line: int) -> set[str]:
        names = (node for node in syntax.walk(*self._loop.body) if isinstance(node, ast.Name))
        return syntax.binds(self._loop.target, *(node for node in names if node.lineno < line))


def _stores(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        node = node.func
    if isinstance(node, ast.Attribute):
        return node.attr in ("append", "add", "extend", "update", "setdefault")
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)


def _starts_with_read(node: ast.stmt) -> bool:
    """Return whether the statement has no effect before it first reads the log."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name()), [first, *_])):
            return syntax.callee(first) == "__read"
        case ast.AugAssign(ast.Name(), _, first) | ast.Assign(_, first):
            return syntax.callee(first) == "__read"
    return False
