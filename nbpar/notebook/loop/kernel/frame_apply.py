"""This module turns a frame's `apply` into a comprehension over its rows, groups or values.

As with `nbpar.apply`, pandas itself still combines the results.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

from nbpar import frames
from nbpar.frames.items import ApplyCall, Items, WithArguments
from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.comprehensions import FUNCTION
from nbpar.notebook.loop.messages import OWN_PREFIX
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.worker.apply_call import call_on

#: These keywords are pandas' own, and a call with one of them runs as it is.
_NOT_SUPPORTED = {"by_row", "engine", "engine_kwargs", "convert_dtype", "na_action"}
#: This runs a comprehension, given the value of its iterable and of nbpar's own variables in it.
Runner = Callable[[Any, Any, dict[str, Any]], Any]


def can_apply(owner: Any, method: str) -> bool:
    if method == "map":
        return objects.is_one_of(owner, "pandas", "Series") and owner.dtype != "category"
    is_grouped = objects.is_one_of(owner, "pandas.core.groupby", "DataFrameGroupBy SeriesGroupBy")
    return is_grouped or objects.is_one_of(owner, "pandas", "DataFrame Series")


def apply(run: Runner, node: ast.Call, owner: Any, /, *args: Any, **keywords: Any) -> Any:
    """Return the value of the call at ``node``, which is ``owner.apply(*args, **keywords)``."""
    assert isinstance(node.func, ast.Attribute)
    function, *rest = args
    is_frame = objects.is_one_of(owner, "pandas", "DataFrame")
    is_grouped = not is_frame and not objects.is_one_of(owner, "pandas", "Series")
    is_function = callable(function) and type(function).__name__ != "ufunc"
    if not is_function or len(rest) > is_frame or not _NOT_SUPPORTED.isdisjoint(keywords):
        return getattr(owner, node.func.attr)(*args, **keywords)
    kind = frames.kind_of(owner)
    axis = rest[0] if rest else keywords.pop("axis", None) if is_frame else None
    more = () if is_grouped else keywords.pop("args", ())
    own = {name: keywords.pop(name) for name in kind.keywords if name in keywords}
    held = function, more, keywords
    data = OWN_PREFIX + min(syntax.reads(node.func.value), default="data")
    form = f"[{FUNCTION}({OWN_PREFIX}item, {data}) for {OWN_PREFIX}item in ()]"

    def map_items(wrapped: Callable[[Any], Any], items: Items) -> list[Any]:
        names = {FUNCTION: functools.partial(call_on, wrapped, held), data: items.shared}
        return list(run(syntax.expression(form, node), items.values, names))

    called = functools.partial(function, **keywords) if keywords else function
    called = WithArguments(called, tuple(more)) if more else called
    return kind.apply(owner, ApplyCall(called, axis, own, map_items))
