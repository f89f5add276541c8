"""These are the notebook's variables that each worker makes for itself, so they are not sent.

`runtime.sync.setups` fills the table.
"""

from collections.abc import Callable

#: By name, a test of whether the variable's value is still the one that a worker has made too.
CHECKS: dict[str, Callable[[object], bool]] = {}


def is_own(name: str, value: object) -> bool:
    return name in CHECKS and CHECKS[name](value)
