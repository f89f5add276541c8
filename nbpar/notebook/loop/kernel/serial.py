"""This module runs a loop in the kernel, for `--workers 0` and for what cannot be split."""

import ast
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.compile.programs import function_code
from nbpar.notebook.source import Source
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.runtime.run.feed import Feed
from nbpar.runtime.run.inline import InlineDriver
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.transfer.code.code_names import names_in


def run(
    source: Source,
    loop: ast.For,
    items: Iterable[Any],
    namespace: dict[str, Any],
    options: Options,
    start: int = 0,
    bar: Any = None,
) -> bool:
    """Run the loop, and return whether it reached its end. Seeds count the items from ``start``."""
    form = "for TARGET in __items:\n BODY\nelse:\n return True"
    body = syntax.template(form, loop, TARGET=loop.target, BODY=loop.body)
    code = function_code(source, loop, "__items", syntax.binds(loop.target, *loop.body), body)
    cell = Cell(code, None, list(names_in(code).reads), set(), {})
    driver = InlineDriver(Task(cell, namespace), ItemScheduler(Feed([()])), options)

    def seeded() -> Iterator[Any]:
        for index, item in enumerate(items, start):
            driver.seed(index)
            yield item
            if bar is not None:
                bar.update()

    return bool(driver.execute(lambda: types.FunctionType(code, namespace)(seeded())))
