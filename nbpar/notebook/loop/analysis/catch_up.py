"""This module picks the quick statements that change the workers' copies, such as ``n //= 2``.

A worker runs them for the iterations that other workers have, in order to predict the state in
which its own chunk begins. The kernel checks every prediction, so a wrong one does no harm.
"""

import ast
import copy
from typing import Any

from . import membership, syntax
from .symbols import SymbolTable
from .syntax import Block

#: These calls are quick, but have effects outside the copies.
_OUTSIDE = syntax.words(
    "print display open dump tqdm trange write writelines writerow writerows flush put next shuffle"
)
#: These calls are quick too, though they would count as work for the workers.
_ALSO_QUICK = syntax.words(
    "set_params load_state_dict sqrt exp log log2 log10 floor ceil cos sin clip array zeros ones full tolist "
    "lower upper strip split replace startswith endswith basename pow"
)


def _as_statement(call: Any) -> ast.stmt:
    return ast.copy_location(ast.Expr(call), call)


class CatchUp:
    """This has the chosen statements in ``body``, within the branches and loops around them."""

    def __init__(self, loop: ast.For, symbols: SymbolTable) -> None:
        self._symbols, self._choices = symbols, symbols.choices
        #: The catching up must set these names, and cannot know these.
        self._needed, self._unknown = set(self._choices.copied), set(symbols.carried)
        #: These are the ids of the nodes that are kept, and the names that others set.
        self.kept, self.missed = set[int](), set[str]()
        before = None
        while before != (now := (len(self._needed), len(self._unknown))):
            before = now
            self.kept.clear()
            self.body = self._pruned(loop.body, sure=True)
            self._needed |= syntax.reads(*self.body) & symbols.bound
        if not self.kept:
            self.body = []
        self.reads_item = bool(syntax.reads(*self.body) & syntax.binds(loop.target))

    def _is_known(self, node: ast.AST) -> bool:
        """Return whether the node is quick, and reads only what the catching up knows."""
        if membership.container_of(node) in self._choices.asked:
            return isinstance(node, ast.Compare) and self._is_known(node.left)
        if any(isinstance(part, (ast.MatMult, *syntax.DEFINITIONS)) for part in ast.walk(node)):
            return False
        for call in syntax.calls(node):
            name = syntax.callee(call)
            is_users = isinstance(call.func, ast.Name) and name in self._symbols.user_callables
            is_quick = not self._symbols.is_work(call) or (name in _ALSO_QUICK and not is_users)
            if name in _OUTSIDE or not is_quick:
                return False
        return not self._symbols.used_by(node) & self._unknown

    def _pruned(self, block: Block, *, sure: bool) -> Block:
        """Return what is kept of a block. It is ``sure`` if it is known whether the block runs."""
        found: Block = []
        for node in block:
            if isinstance(node, (ast.If, ast.For)):
                is_known = self._is_known(node.test if isinstance(node, ast.If) else node.iter)
                found += self._branches(node, sure=sure and is_known)
            elif isinstance(node, ast.With):
                self._miss(*node.items)
                found += self._pruned(node.body, sure=sure)
            elif isinstance(node, ast.Try):  # The prediction is that nothing is raised.
                found += self._pruned(node.body + node.orelse + node.finalbody, sure=sure)
                self._miss(*node.handlers)
            elif isinstance(node, (ast.Continue, ast.Break)):
                found += [node] * sure
            elif sure and isinstance(node, (ast.Assign, ast.AugAssign, ast.Expr)):
                found += self._simple(node)
            else:
                self._miss(node)
            if isinstance(node, ast.If) and not is_known:
                sure &= not any(isinstance(jump, ast.Continue) for jump in syntax.jumps(node))
        return found

    def _simple(self, node: ast.stmt) -> Block:
        """Return the statement, or the quick part of ``model.set_params(...).fit(X)``."""
        parts: list[ast.AST] = [node] if self._sets(node) & self._needed else []
        if not (parts and self._is_known(node)):
            if parts:
                self._miss(node)
            calls = (call for call in syntax.calls(node) if syntax.callee(call) == "set_params")
            parts = [c for c in calls if syntax.reads(c.func) & self._needed and self._is_known(c)]
        self.kept.update(map(id, syntax.walk(*parts)))
        block = [p if isinstance(p, ast.stmt) else _as_statement(p) for p in syntax.copied(parts)]
        form = "try:\n BODY\nexcept Exception:\n pass"
        return syntax.template(form, node, BODY=block) if block else []

    def _branches(self, node: ast.If | ast.For, *, sure: bool) -> Block:
        kept = copy.copy(node)
        kept.body, kept.orelse = (
            self._pruned(part, sure=sure) for part in (node.body, node.orelse)
        )
        if not sure:
            self._miss(node.target if isinstance(node, ast.For) else node.test)
            return []
        if isinstance(kept, ast.For):
            matters = bool(syntax.binds(kept.target) & self._needed)
        elif matters := (name := membership.container_of(kept.test)) in self._choices.asked:
            self.kept.add(id(kept.test))
            kept.test = syntax.copied(kept.test)
            membership.send_to_recorder(kept.test, name)
        if not (matters or kept.body or kept.orelse):
            return []
        kept.body = kept.body or syntax.template("pass", node)
        return [kept]

    def _sets(self, *nodes: ast.AST) -> set[str]:
        return syntax.binds(*nodes) | {write.name for write in syntax.writes(*nodes)}

    def _miss(self, *nodes: ast.AST) -> None:
        self.missed |= syntax.binds(*nodes)
        self._unknown |= self._sets(*nodes) & self._symbols.bound
