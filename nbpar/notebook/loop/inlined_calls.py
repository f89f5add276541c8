"""The lines that stand in for a function's call use these, to fail as the call would have."""

from collections.abc import Iterable
from typing import Any, NoReturn


def unset(name: str) -> NoReturn:
    """Fail on reading a variable that is not set. Until it is, it holds this very function."""
    raise UnboundLocalError(
        f"cannot access local variable {name!r} where it is not associated with a value"
    )


def spread(values: Iterable[Any], count: int, function: str) -> tuple[Any, ...]:
    """Return the values of a ``*`` argument, which must fill ``count`` parameters."""
    if len(found := tuple(values)) != count:
        raise TypeError(f"{function}() needs {count} values from its * argument, not {len(found)}")
    return found
