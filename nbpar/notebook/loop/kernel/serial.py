"""This module runs a loop in the kernel, for `--workers 0` and for what cannot be split."""

import ast
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.comprehensions import RESULT
from nbpar.notebook.loop.compile.programs import function_code
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.runtime.run.feed import Feed
from nbpar.runtime.run.inline import InlineDriver
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.transfer.code.code_names import names_in
from .failures import Failures
from .request import LoopRequest


def run(
    request: LoopRequest, loop: ast.For, items: Iterable[Any], start: int = 0, bar: Any = None
) -> bool:
    """Run the loop, and return whether it reached its end. Seeds count the items from ``start``."""
    body, namespace = loop.body, request.namespace
    if request.collects:
        body = syntax.template("try:\n BODY\nexcept Exception:\n __failed()", loop, BODY=body)
    form = "for TARGET in __items:\n BODY\nelse:\n return True"
    body = syntax.template(form, loop, TARGET=loop.target, BODY=body)
    bound = syntax.binds(loop.target, *loop.body)
    code = function_code(request.source, loop, "__items, __failed", bound, body)
    cell = Cell(code, None, list(names_in(code).reads), set(), {})
    driver = InlineDriver(Task(cell, namespace), ItemScheduler(feed := Feed([()])), request.options)
    failures, index, item = Failures(is_comprehension=RESULT in syntax.reads(loop)), start, None

    def seeded() -> Iterator[Any]:
        nonlocal index, item
        for index, item in enumerate(items, start):
            driver.seed(index)
            yield item
            if bar is not None:
                bar.update()

    def failed() -> None:
        if error := sys.exc_info()[1]:
            failures.add_partial(index, feed.name(index, item), error, code)

    function = types.FunctionType(code, namespace)
    completed = bool(driver.execute(lambda: function(seeded(), failed)))
    failures.warn()
    return completed
