"""This module lists the objects of the workers' copies, in the same way on both sides."""

from collections.abc import Container, Iterable
from typing import Any

from . import estimators, objects
from .object_refs import COPY, ObjectPaths


def paths_in_copies(
    namespace: dict[str, Any],
    names: Iterable[str],
    *,
    without_fits: bool,
    skip: Container[int] = (),
) -> ObjectPaths:
    """Return the paths to the data that the names hold, which leaves out functions and classes."""

    def follows(whole: Any, step: Any, part: Any) -> bool:
        if objects.nature(type(part)) == objects.CODE:
            return False
        return not (without_fits and type(step) is str and estimators.fitted_names(whole, [step]))

    paths = ObjectPaths()
    for name in names:
        if follows(None, None, value := namespace.get(name)):
            paths.add((COPY, name), value, skip=skip, follows=follows)
    return paths
