"""This module is the entry point of `--loop`. It runs the cell, with a hook for each of its loops.

`analysis.sites` puts calls of a `LoopCell`'s methods into the cell's code.
"""

import ast
import functools
import types
from typing import Any

from IPython.core.error import UsageError

from nbpar.notebook.loop.analysis import comprehensions, sites, syntax
from nbpar.notebook.loop.analysis.sites import Site
from nbpar.notebook.loop.tracking import objects
from . import frame_apply
from .attempts import NotSplit
from .request import LoopRequest
from .site_runner import SiteRunner


class LoopCell:
    """This is one run of a cell."""

    def __init__(self, request: LoopRequest) -> None:
        self._source, self._namespace, tree = request.source, request.namespace, request.source.tree
        finder = sites.SiteFinder(_Defined(self._namespace, tree), announces=request.resumes)
        self._body, self._sites = [finder.visit(node) for node in tree.body], finder.sites
        if not self._sites:
            raise UsageError(self._why_nothing_was_found())
        chosen, self._only = sites.choose(self._sites, tree)
        self._runner = SiteRunner(request, self._sites, self._only)
        self._runner.as_is |= {*self._sites} - chosen
        #: These loops were left by a `break`.
        self._broken: set[Site] = set()
        self._compiled: dict[Site, types.CodeType] = {}

    def _why_nothing_was_found(self) -> str:
        for node in syntax.own_nodes(*self._source.tree.body):
            if isinstance(node, ast.While):
                cited = self._source.cite(node)
                return f"--loop cannot split {cited}: a `while` loop has no items to share out."
        return (
            "--loop needs a `for` loop, a comprehension, `list(map(...))` or a frame's `apply`, "
            "outside any function. Inside a function, call nbpar.map."
        )

    def run(self) -> Any:
        """Run the cell, and return the value of its last expression."""
        namespace, runner = self._namespace, self._runner
        body, last = self._source.compile_with_value(self._body)
        outer, namespace[sites.HOOK] = namespace.get(sites.HOOK), self
        try:
            with runner.records:
                exec(body, namespace)
                value = eval(last, namespace) if last else None
                if runner.refusal:  # The cell's own `except` has swallowed it.
                    raise runner.refusal
            runner.summaries.finish()
            if not runner.has_found_work and (not self._only or self._only.is_apply):
                runner.summaries.hint_once("nothing in this cell was split, so it ran as it is.")
            return value
        finally:
            namespace[sites.HOOK], runner.refusal = outer, None
            if outer is None:
                del namespace[sites.HOOK]

    # The cell's code calls the remaining methods.

    def before(self, number: int) -> None:
        """Get a loop ready to be resumed, before its iterable is evaluated."""
        self._runner.records.prepare(self._sites[number])

    def loop(self, number: int, items: Any) -> Any:
        site = self._sites[number]
        self._broken.discard(site)
        if site in self._runner.as_is or not _is_iterable(items):
            return items
        syntax.DeclarationRemover().generic_visit(site.node)
        try:
            if not self._runner.loop(site, site.node, items, frozenset()):
                self._broken.add(site)
        except NotSplit as left:
            return left.items
        return ()

    def reached_end(self, number: int) -> bool:
        return self._sites[number] not in self._broken

    def comprehension(self, number: int, items: Any, *function: Any) -> Any:
        site, runner = self._sites[number], self._runner
        if site.consumer in sites.NEED_A_LIST:
            runner.summaries.hint_once(f"`{site.consumer}` needs a list, so it was given one.")
        if site not in runner.as_is and _is_iterable(items):
            try:
                own = {comprehensions.FUNCTION: function[0]} if function else {}
                return runner.comprehension(site, site.node, items, own)
            except NotSplit as left:
                items = left.items
        if site not in self._compiled:
            self._compiled[site] = comprehensions.compiled(self._source, site.node)
        found = comprehensions.evaluate(self._compiled[site], self._namespace, items, *function)
        return list(found) if site.consumer in sites.NEED_A_LIST else found

    def method(self, number: int, owner: Any) -> Any:
        site = self._sites[number]
        plain = getattr(owner, name := syntax.callee(site.node))
        if site in self._runner.as_is or not frame_apply.can_apply(owner, name):
            return plain
        run = functools.partial(self._runner.comprehension, site)
        return functools.partial(frame_apply.apply, run, site.node, owner)


class _Defined:
    """This holds the names that the cell sets, and those of the user's own functions."""

    def __init__(self, namespace: dict[str, Any], cell: ast.Module) -> None:
        self._namespace = namespace
        self._in_cell = syntax.binds(*(n for n in cell.body if not isinstance(n, ast.For)))

    def __contains__(self, name: object) -> bool:
        value = self._namespace.get(str(name))
        is_users = callable(value) and (objects.is_users(value) or name in ("map", "filter"))
        return is_users or name in self._in_cell


def _is_iterable(value: Any) -> bool:
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__")
