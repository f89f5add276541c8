"""This module runs one of a cell's loops, and decides what happens if it cannot be split."""

import ast
import time
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError

from nbpar.errors import LoopError
from nbpar.notebook.loop.analysis import comprehensions, syntax
from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.loop.analysis.sites import Site
from nbpar.notebook.loop.compile.plan import Observations, Plan
from nbpar.notebook.loop.tracking.undo import Undo
from . import frame_apply, refusals, serial, summary
from .attempts import Attempts, NotSplit
from .request import LoopRequest
from .resume import CellRecords

#: An inner loop is no longer split once this many of its runs have each taken under this long.
_QUICK_RUNS, _QUICK_SECONDS = 20, 0.02


class SiteRunner:
    """This runs a cell's places. The ``only`` one that matters is either split or refused."""

    def __init__(self, request: LoopRequest, sites: list[Site], only: Site | None) -> None:
        self._request, self._source, self._namespace = request, request.source, request.namespace
        self._only = only
        self.summaries = summary.Summaries(request, numbered=not only)
        self.records = CellRecords(request, sites)
        #: These run as they are from now on.
        self.as_is: set[Site] = set()
        self.refusal: LoopError | None = None
        self.has_found_work = request.options.worker_count == 0
        self._quick_runs = dict.fromkeys(sites, 0)
        #: A loop that runs many times need not find out each time how it can be split.
        self._observed = dict.fromkeys(sites, Observations())
        #: This has the cell's own loop if it has one, and then each other run that has begun.
        top = [site for site in sites if site.node in request.source.tree.body]
        self._runs = top if len(top) == 1 else []

    def comprehension(self, site: Site, node: Any, items: Any, own: dict[str, Any]) -> Any:
        """Return a comprehension's value. ``own`` has the values of nbpar's variables in it."""
        namespace = self._namespace
        loop, result, targets = comprehensions.as_loop(node, namespace)
        hidden = frozenset({*targets, *own, comprehensions.RESULT})
        # A lambda may go on reading its variable, under the name that it was given.
        local = hidden - syntax.reads(*(n for n in ast.walk(loop) if isinstance(n, ast.Lambda)))
        undo = Undo(namespace, local)
        for name in local:
            namespace.pop(name, None)
        namespace.update(own | {comprehensions.RESULT: result})
        try:
            self.loop(site, loop, items, hidden)
            return namespace[comprehensions.RESULT]
        finally:
            undo.restore()

    def loop(self, site: Site, loop: ast.For, items: Any, hidden: frozenset[str]) -> bool:
        """Run a loop, and return whether it reached its end. Raise `NotSplit` if the cell must."""
        request, began, is_only = self._request_for(site), time.monotonic(), site is self._only
        if is_only:
            self._source.refuse_magics(loop)
            if unknown := request.private - self._namespace.keys():
                raise UsageError(f"--private {min(unknown)}: the notebook has no `{min(unknown)}`.")
        if request.options.worker_count == 0:
            return serial.run(request, loop, items)
        outcome: summary.Outcome | NotSplit
        try:
            record = self.records.begin(site)
            attempts = Attempts(request, loop, items, hidden, record, is_only, self._observed[site])
            outcome, self._observed[site] = attempts.run(), attempts.observed
        except NotSplit as left:
            outcome = left.with_traceback(None)  # Here, the user's errors would be chained to it.
        except LoopError as error:
            self.refusal = error
            raise
        if isinstance(outcome, NotSplit):
            self.records.discard(site)
            return self._without_splitting(request, site, loop, outcome)
        self.has_found_work = True
        self.summaries.add(site, outcome)
        self._note_time(site, time.monotonic() - began)
        return outcome.completed

    def _request_for(self, site: Site) -> LoopRequest:
        """Return the request for one run. With `--seed`, no two runs may draw the same numbers."""
        request, options = self._request, self._request.options
        if site.is_apply:  # pandas needs a result for each item.
            request = replace(request, collects=False)
        if options.seed is None:
            return request
        if site.is_repeated or site not in self._runs:
            self._runs.append(site)
        number = len(self._runs) - 1 if site.is_repeated else self._runs.index(site)
        return replace(request, options=options.with_(seed=options.seed + (number << 64)))

    def _without_splitting(
        self, request: LoopRequest, site: Site, loop: ast.For, left: NotSplit
    ) -> bool:
        self.as_is.add(site)
        if not (reason := left.reason):
            if site.is_apply:
                return serial.run(request, loop, left.items)
            raise left
        self.has_found_work = True
        line, inner = reason.line or loop.lineno, self._splittable_inside(site)
        is_alone = site is self._only and not inner
        if reason.refuse and is_alone and not site.is_apply:
            self.refusal = refusals.refusal(self._source, line, reason.problem, reason.remedy)
            raise self.refusal from None
        name = "The loop" if is_alone else f"The loop on line {loop.lineno}"
        remedy = (
            f"The one on line {inner.node.lineno} is split instead." if inner else reason.remedy
        )
        if site.is_apply:
            name, remedy = f"`{syntax.callee(site.node)}`", ""
        summary.warn_of_serial(name, line, reason, remedy, left.has_begun)
        if inner:
            raise left
        return serial.run(request, loop, left.items)

    def _splittable_inside(self, site: Site) -> Site | None:
        """Return a place inside a loop whose work, as far as can be told yet, is independent."""
        for inner in site.inner:
            if inner.is_apply:
                root, _ = syntax.root_of(inner.node.func) or ("", 0)
                if frame_apply.can_apply(self._namespace.get(root), "apply"):
                    return inner
                continue
            if not isinstance(loop := inner.node, ast.For):
                loop = comprehensions.as_loop(loop, self._namespace)[0]
            syntax.DeclarationRemover().generic_visit(loop := syntax.copied(loop))
            plan = Plan(self._source, Outline(loop), self._namespace)
            if plan.split.has_calls and not refusals.dependent_calls(plan):
                return inner
        return next(filter(None, map(self._splittable_inside, site.inner)), None)

    def _note_time(self, site: Site, seconds: float) -> None:
        self._quick_runs[site] = self._quick_runs[site] + 1 if seconds < _QUICK_SECONDS else 0
        if self._quick_runs[site] == _QUICK_RUNS:
            self.as_is.add(site)
            text = "is too quick to gain from workers, so it runs in the notebook from here on."
            self.summaries.hint_once(f"line {site.node.lineno} {text}")
