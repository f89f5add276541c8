"""This module is the entry point of `--loop`. It runs the cell, and splits each loop that has work.

`analysis.sites` puts calls of a `LoopCell`'s methods in the place of the cell's loops.
"""

import ast
import functools
import time
import types
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError

from nbpar.errors import LoopError
from nbpar.notebook.loop.analysis import comprehensions, sites, syntax
from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.loop.analysis.sites import Site
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.compile.programs import DeclarationRemover
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.undo import Undo
from . import frames, refusals, resume, serial, summary
from .attempts import Attempts, NotSplit
from .request import LoopRequest

#: An inner loop is no longer split once this many of its runs have each taken under this long.
_QUICK_RUNS, _QUICK_SECONDS = 20, 0.02


class LoopCell:
    """This is one run of a cell."""

    def __init__(self, request: LoopRequest) -> None:
        self._request, self._source, self._namespace = request, request.source, request.namespace
        tree = request.source.tree
        finder = sites.SiteFinder(_Defined(self._namespace, tree))
        self._body, self._sites = [finder.visit(node) for node in tree.body], finder.sites
        if not self._sites:
            raise UsageError(self._why_nothing_was_found())
        #: If the cell has one loop that matters, it is split or refused, whatever work it has.
        chosen, self._only = sites.choose(self._sites, tree)
        #: These run as they are from now on, and these loops were left by a `break`.
        self._as_is = {*self._sites} - chosen
        self._broken: set[Site] = set()
        self._compiled: dict[Site, types.CodeType] = {}
        #: This has the cell's own loop if it has one, and then each other run that has begun.
        top = [site for site in self._sites if site.node in tree.body]
        self._runs: list[Site] = top if len(top) == 1 else []
        self._quick_runs = dict.fromkeys(self._sites, 0)
        self._summaries = summary.Summaries(request, numbered=not self._only)
        self._records = resume.CellRecords(request, self._sites)
        self._refusal: LoopError | None = None
        self._has_found_work = request.options.worker_count == 0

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
        namespace = self._namespace
        body, last = self._source.compile_with_value(self._body)
        outer, namespace[sites.HOOK] = namespace.get(sites.HOOK), self
        try:
            with self._records:
                exec(body, namespace)
                value = eval(last, namespace) if last else None
                if self._refusal:  # The cell's own `except` has swallowed it.
                    raise self._refusal
            self._summaries.finish()
            if not self._only and not self._has_found_work:
                self._summaries.hint_once("no loop in this cell had work for the workers.")
            return value
        finally:
            namespace[sites.HOOK], self._refusal = outer, None
            if outer is None:
                del namespace[sites.HOOK]

    # The cell's code calls the next four methods.

    def loop(self, number: int, items: Any) -> Iterable[Any]:
        site = self._sites[number]
        self._broken.discard(site)
        if site in self._as_is or not _is_iterable(items):
            return items  # type: ignore[no-any-return]
        DeclarationRemover().generic_visit(site.node)
        try:
            if not self._split(site, site.node, items, frozenset()):
                self._broken.add(site)
        except NotSplit as left:
            return left.items  # type: ignore[no-any-return]
        return ()

    def reached_end(self, number: int) -> bool:
        return self._sites[number] not in self._broken

    def comprehension(self, number: int, items: Any, *function: Any) -> Any:
        site, namespace = self._sites[number], self._namespace
        if site.consumer in sites.NEED_A_LIST:
            self._summaries.hint_once(f"`{site.consumer}` needs a list, so it was given one.")
        if site not in self._as_is and _is_iterable(items):
            loop, result, own = comprehensions.as_loop(site.node, namespace)
            hidden = frozenset({*own, comprehensions.RESULT, comprehensions.FUNCTION})
            # A lambda may go on reading its variable, under the name that it was given.
            local = hidden - syntax.reads(*(n for n in ast.walk(loop) if isinstance(n, ast.Lambda)))
            undo = Undo(namespace, local)
            for name in local:
                namespace.pop(name, None)
            namespace[comprehensions.RESULT] = result
            if function:
                namespace[comprehensions.FUNCTION] = function[0]
            try:
                self._split(site, loop, items, hidden)
                return namespace[comprehensions.RESULT]
            except NotSplit as left:
                items = left.items
            finally:
                undo.restore()
        if site not in self._compiled:
            self._compiled[site] = comprehensions.compiled(self._source, site.node)
        found = comprehensions.evaluate(self._compiled[site], namespace, items, *function)
        return list(found) if site.consumer in sites.NEED_A_LIST else found

    def method(self, number: int, owner: Any) -> Any:
        site = self._sites[number]
        plain = getattr(owner, site.node.func.attr)
        if site in self._as_is or not frames.can_apply(owner, site.node.func.attr):
            if site is self._only:
                self._summaries.hint_once(f"line {site.node.lineno} has nothing that can be split.")
            return plain
        return functools.partial(self._apply, site, owner, plain)

    def _apply(self, site: Site, owner: Any, plain: Any, /, *args: Any, **keywords: Any) -> Any:
        began = time.monotonic()
        is_split, result = frames.apply(self._request_for(site), site, owner, plain, args, keywords)
        if not is_split:
            self._as_is.add(site)
        self._note_time(site, began)
        return result

    def _request_for(self, site: Site) -> LoopRequest:
        """Return the request for one run. With `--seed`, no two runs may draw the same numbers."""
        request, options = self._request, self._request.options
        if options.seed is None:
            return request
        if site.is_repeated or site not in self._runs:
            self._runs.append(site)
        number = len(self._runs) - 1 if site.is_repeated else self._runs.index(site)
        return replace(request, options=options.with_(seed=options.seed + (number << 64)))

    def _split(self, site: Site, loop: ast.For, items: Any, hidden: frozenset[str]) -> bool:
        """Run a loop, and return whether it reached its end. Raise `NotSplit` if the cell must."""
        request, began = self._request_for(site), time.monotonic()
        if site is self._only:
            self._source.refuse_magics(loop)
        if unknown := request.private - self._namespace.keys() if site is self._only else ():
            raise UsageError(f"--private {min(unknown)}: the notebook has no `{min(unknown)}`.")
        if request.options.worker_count == 0:
            return serial.run(request, loop, items)
        try:
            record = self._records.begin(site, loop, items)
            outcome = Attempts(request, loop, items, hidden, record, site is self._only).run()
        except NotSplit as left:
            self._records.discard(site)
            return self._without_splitting(request, site, loop, left)
        except LoopError as error:
            self._refusal = error
            raise
        self._summaries.add(site, outcome)
        self._note_time(site, began)
        return outcome.completed

    def _without_splitting(
        self, request: LoopRequest, site: Site, loop: ast.For, left: NotSplit
    ) -> bool:
        self._as_is.add(site)
        if not (reason := left.reason):
            raise left
        self._has_found_work = True
        line, inner = reason.line or loop.lineno, self._splittable_inside(site)
        if reason.refuse and site is self._only and not inner:
            self._refusal = refusals.refusal(self._source, line, reason.problem, reason.remedy)
            raise self._refusal from None
        name = "The loop" if site is self._only and not inner else f"The loop on line {loop.lineno}"
        instead = inner and f"The one on line {inner.node.lineno} is split instead."
        summary.warn_of_serial(name, line, reason, instead or reason.remedy, left.has_begun)
        if inner:
            raise left
        return serial.run(request, loop, left.items)

    def _splittable_inside(self, site: Site) -> Site | None:
        """Return a place inside a loop whose work, as far as can be told yet, is independent."""
        for inner in site.inner:
            if isinstance(loop := inner.node, ast.Call):
                continue
            if not isinstance(loop, ast.For):
                loop = comprehensions.as_loop(loop, self._namespace)[0]
            DeclarationRemover().generic_visit(loop := syntax.copied(loop))
            plan = Plan(self._source, Outline(loop), self._namespace)
            if plan.split.has_calls and not refusals.dependent_calls(plan):
                return inner
        return next(filter(None, map(self._splittable_inside, site.inner)), None)

    def _note_time(self, site: Site, began: float) -> None:
        self._has_found_work = True
        is_quick = time.monotonic() - began < _QUICK_SECONDS
        self._quick_runs[site] = self._quick_runs[site] + 1 if is_quick else 0
        if self._quick_runs[site] == _QUICK_RUNS:
            self._as_is.add(site)
            text = "is too quick to gain from workers, so it runs in the notebook from here on."
            self._summaries.hint_once(f"line {site.node.lineno} {text}")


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
