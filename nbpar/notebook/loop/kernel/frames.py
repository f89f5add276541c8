"""This module runs a frame's `apply` in a `--loop` cell, through `nbpar.apply`."""

import warnings
from typing import Any

from nbpar import api
from nbpar.errors import NbparWarning, TransferError, warn
from nbpar.notebook.loop.analysis.sites import Site
from nbpar.notebook.loop.tracking import objects
from .request import LoopRequest

#: These keywords are pandas' own. It passes all others on to the function.
_PASSED_ON = {"axis", "args", "result_type", "raw", "include_groups"}
_NOT_SUPPORTED = {"by_row", "engine", "engine_kwargs", "convert_dtype", "na_action"}


def can_apply(owner: Any, method: str) -> bool:
    if method == "map":
        return objects.is_one_of(owner, "pandas", "Series") and owner.dtype != "category"
    is_grouped = objects.is_one_of(owner, "pandas.core.groupby", "DataFrameGroupBy SeriesGroupBy")
    return is_grouped or objects.is_one_of(owner, "pandas", "DataFrame Series")


def apply(
    request: LoopRequest, site: Site, owner: Any, plain: Any, args: Any, keywords: dict[str, Any]
) -> tuple[bool, Any]:
    """Return whether the call was split, and its result."""
    function, *rest = args
    is_frame = objects.is_one_of(owner, "pandas", "DataFrame")
    is_grouped = not is_frame and not objects.is_one_of(owner, "pandas", "Series")
    is_function = callable(function) and type(function).__name__ != "ufunc"
    if not is_function or len(rest) > is_frame or not _NOT_SUPPORTED.isdisjoint(keywords):
        return False, plain(*args, **keywords)
    own = _PASSED_ON if is_frame else {"include_groups" if is_grouped else "args"}
    given = {name: value for name, value in keywords.items() if name in own}
    given["kwargs"] = {name: value for name, value in keywords.items() if name not in own}
    given |= request.options.as_dict() | {"retries": request.retries}
    del given["idle_timeout"]
    try:
        with warnings.catch_warnings():
            # Such a warning says that the function changed something, which a loop must not lose.
            warnings.simplefilter("error", NbparWarning)
            return True, api.apply(owner, function, *rest, **given)
    except (NbparWarning, TransferError) as error:
        problem = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    warn(
        f"The call on line {site.node.lineno} is not parallel. {problem}. "
        "It runs in the notebook, which repeats what the workers had done."
    )
    return False, plain(*args, **keywords)
