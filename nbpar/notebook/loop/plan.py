"""A loop's two programs, compiled, with what each side must know about them."""

from __future__ import annotations

import ast
import copy
import types
from collections.abc import Iterable
from typing import Any

from ...errors import LoopError
from ..flow import names_bound
from ..source import Source
from . import objects, syntax
from .orders import Program
from .roles import Roles
from .split import Block, Split
from .syntax import template

_UNREADABLE = syntax.words("exec globals locals")


def refusal(source: Source, line: int, problem: str, remedy: str) -> LoopError:
    return LoopError(
        f"line {line} cannot be split: {problem}.\n    {source.line(line)}\n"
        f"  The loop's effects were not applied. {remedy}"
    )


class _InFunction(ast.NodeTransformer):
    """Makes top-level statements fit for a function in which their names are global."""

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, syntax.DEFERRED) else super().visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)


class _Reporting(ast.NodeTransformer):
    """Tells the worker of deleted names, and of exceptions before the user's code hides them."""

    def __init__(self, final_line: int) -> None:
        self._final_line = final_line

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*syntax.DEFERRED, ast.expr)) else super().visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.Expr:
        """An operand that no work follows needs no watch, which saves a call."""
        match node.value:
            case ast.Call(
                ast.Name("__record"),
                [ast.Call(ast.Attribute(_, "operand"), [value, ast.Constant(line)])] as arguments,
            ) if line == self._final_line:
                arguments[0] = value
        return node

    def visit_Delete(self, node: ast.Delete) -> Block:
        return [node, *template(f"__io.deleted({sorted(syntax.binds(node))!r})", node)]

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        self.generic_visit(node)
        node.body[:0] = template(f"__io.caught({node.name!r})", node)
        return node

    def visit_With(self, node: ast.With) -> ast.With:
        self.generic_visit(node)
        form = "try:\n BODY\nexcept NameError:\n __io.caught(None)\n raise"
        node.body = template(form, node, BODY=node.body)
        return node


def function_code(
    source: Source, loop: ast.For, parameters: str, names: Iterable[str], body: Block
) -> types.CodeType:
    """Code that runs as the cell's top level does, but with some names of its own."""
    declared = "".join(f" global {name}\n" for name in sorted(names))
    tree = ast.Module(template(f"def f({parameters}):\n{declared} BODY", loop, BODY=body), [])
    tree.body[0].lineno = 1  # IPython numbers a traceback's lines from here.
    module = source.compile(ast.fix_missing_locations(tree))
    code = next(c for c in module.co_consts if isinstance(c, types.CodeType))
    titles: Any = {name: "<module>" for name in ("co_name", "co_qualname") if hasattr(code, name)}
    return code.replace(**titles)


def prepared(loop: ast.For) -> ast.For:
    loop = copy.deepcopy(loop)
    _InFunction().generic_visit(loop)
    return loop


class Plan:
    def __init__(
        self,
        source: Source,
        loop: ast.For,
        namespace: dict[str, Any],
        private: frozenset[str],
        hidden: frozenset[str],
    ) -> None:
        """``hidden`` are a comprehension's own names, which the user is not told of."""
        self.source, self.loop, self.hidden = source, loop, hidden
        self._check_readable()
        roles = Roles(loop, namespace, private)
        split = Split(roles)
        if split.stranded and roles.doubtful:
            # `loss`, set in an inner loop and read after it, is seldom an earlier iteration's.
            hopeful = Split(Roles(loop, namespace, private, hopeful=True, like=roles))
            split = hopeful if len(hopeful.stranded) < len(split.stranded) else split
        self.roles, self.split = split.roles, split
        self._check_work()
        self._check_private()
        self._check_seeding(loop)
        self.program = self._program()
        form = "for __take in __iterations:\n BODY\nelse:\n return True"
        body = template(form, loop, BODY=split.halves.notebook)
        self.replay = function_code(
            source, loop, "__iterations, __put, __run", self.roles.bound, body
        )

    def _check_readable(self) -> None:
        for node in ast.walk(self.loop.target):
            if isinstance(node, (ast.Attribute, ast.Subscript)):
                problem = f"the loop assigns each item to `{ast.unparse(node)}`"
                raise refusal(self.source, node.lineno, problem, "Loop over a plain name.")
        for node in (n for statement in self.loop.body for n in syntax.own_nodes(statement)):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                name = node.func.id
                if name in _UNREADABLE or (name == "vars" and not node.args):
                    problem = f"`{name}()` hides which variables the loop uses"
                    raise refusal(self.source, node.lineno, problem, "Keep the values in a dict.")
            elif isinstance(node, ast.alias) and node.name == "*":
                problem = "`import *` hides which variables the loop sets"
                raise refusal(self.source, node.lineno, problem, "Import before the loop.")

    def _check_work(self) -> None:
        if not self.split.stranded or self.split.has_work:
            return
        call, name, reason = self.split.stranded[0]
        problem = f"`{self.source.brief(call)}` depends on `{name}`, which {reason}"
        remedy = (
            "Nothing is left for the workers: move the slow part to a line that does not "
            "depend on earlier iterations, or drop --loop."
        )
        scratch = [n for n in self.roles.territories if n not in self.roles.bound]
        used = self.roles.through(syntax.reads(call))
        reached = (obj for other in scratch for obj in self.roles.reach(other).objects)
        # With private copies, a training loop would run without error and train nothing.
        trains = any(objects.is_a(obj, "torch.optim", "Optimizer") for obj in reached)
        if name in scratch and name in used and not self.roles.is_container(name) and not trains:
            remedy += f" If `{name}` is scratch that each iteration resets, add --private {name}."
        raise refusal(self.source, call.lineno, problem, remedy)

    def _check_seeding(self, loop: ast.For) -> None:
        """A global generator that is seeded in a worker is not the one that the notebook draws on."""

        def calls(nodes: Iterable[ast.AST]) -> list[ast.Call]:
            return [part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Call)]

        seeds = [
            call for call in calls(loop.body) if syntax.callee(call) in ("seed", "manual_seed")
        ]
        for call in calls(self.split.halves.notebook) if seeds else ():
            if "rand" in ast.unparse(call.func) or syntax.callee(call) in (
                "shuffle",
                "choice",
                "sample",
            ):
                problem = (
                    f"`{ast.unparse(call.func)}` must run in the notebook, where the seed from line "
                    f"{seeds[0].lineno} does not reach"
                )
                remedy = "Draw on a generator of the iteration's own, and into a new variable."
                raise refusal(self.source, call.lineno, problem, remedy)

    def _check_private(self) -> None:
        for node in self.split.halves.notebook:
            for part in ast.walk(node):
                if isinstance(part, ast.Name) and (
                    names := self.roles.through([part.id]) & self.roles.private
                ):
                    name = min(names)
                    problem = f"it runs in the notebook, and `{name}` is private to each worker"
                    remedy = f"Take what you need from `{name}` on a line of its own before it."
                    raise refusal(self.source, part.lineno, problem, remedy)

    def _program(self) -> Program:
        roles, split, loop = self.roles, self.split, self.loop
        later = split.used_after()
        last_line = split.kept[-1].lineno if split.kept else loop.lineno
        form = "for __once in (0,):\n TARGET = __item\n BODY"
        body = template(form, loop, TARGET=loop.target, BODY=copy.deepcopy(split.halves.workers))
        body = [
            _Reporting(last_line if last_line not in later else 0).visit(statement)
            for statement in body
        ]
        code = function_code(self.source, loop, "__item, __record, __io", roles.bound, body)
        read = roles.through(name for node in split.sent for name in syntax.reads(node))
        absent = (roles.bound | roles.carried.keys()) - roles.private - split.peeked
        temporaries = roles.bound - roles.carried.keys() - roles.private
        sent = sorted((read | roles.private) - absent)
        return Program(
            code,
            sent=[name for name in sent if name in roles.namespace],
            absent=frozenset(absent),
            private=roles.private,
            temporaries=tuple(sorted(temporaries - split.passes.keys())),
            passing=tuple(sorted(split.passes)),
            doubtful=frozenset(roles.doubtful - roles.carried.keys()),
            later=later,
            late=frozenset(split.late),
            last_line=last_line,
            deep=split.deep,
            breaks=split.notebook_breaks,
        )

    @property
    def read_on_both_sides(self) -> set[str]:
        here = {name for node in self.split.halves.notebook for name in syntax.reads(node)}
        return self.roles.through(here).intersection(self.program.sent) - self.split.peeked

    def carried_in(self, nodes: Iterable[ast.stmt]) -> set[str]:
        names = {name for node in nodes for name in syntax.reads(node) | syntax.binds(node)}
        return self.roles.through(names) & self.roles.carried.keys() - self.hidden

    def carried_on(self, line: int) -> str:
        """What to call the state that a line updates."""
        names = self.carried_in(node for node in self.split.kept if node.lineno == line)
        return f"`{min(names)}`" if names else "the notebook"

    def line_of(self, name: str) -> int:
        """The first line of the body through which ``name`` can be reached."""
        nodes = [n for s in self.loop.body for n in ast.walk(s) if isinstance(n, ast.Name)]
        lines = [n.lineno for n in nodes if name in self.roles.through([n.id])]
        return min(lines, default=self.loop.lineno)

    def unpack(self, item: Any) -> dict[str, Any]:
        """The loop variables that the body never sets, as ``item`` would bind them."""
        loop = self.loop
        values: dict[str, Any] = {}
        assign = template("TARGET = __item", loop, TARGET=loop.target)
        exec(self.source.compile(ast.Module(assign, [])), {"__item": item}, values)
        return {name: values[name] for name in values.keys() - syntax.binds(*loop.body)}

    def binding_lines(self, name: str) -> list[int]:
        """The lines that set a name, or visibly change its value."""
        parts = [self.loop.target, *self.loop.body]
        nodes = (node for part in parts for node in syntax.own_nodes(part))
        lines = [n.lineno for n in nodes if hasattr(n, "lineno") and name in names_bound(n)]
        changes = (write for part in self.loop.body for write in syntax.writes(part))
        return lines + [write.node.lineno for write in changes if write.name == name]
