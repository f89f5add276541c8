"""This module is a worker's `__main__`, which asks the kernel for a variable that it lacks.

Only the variables that the code names are sent ahead. A pickle that the code loads, for one, may
name a class that the code does not.
"""

from types import ModuleType
from typing import Any

from nbpar.errors import TransferError
from nbpar.runtime.common.protocol import Need
from nbpar.runtime.sync import requests
from nbpar.transfer.code.late_names import KERNEL


def _fetch_variable(name: str) -> Any:
    """Get one of the notebook's variables into this worker. Raise `LookupError` if there is none."""
    if name.startswith("__"):
        raise LookupError(name)
    return requests.fetch(Need.NAME, name)[0]


def _variable_names() -> list[str]:
    answer = requests.ask(Need.NAMES)
    return list(answer.body) if answer else []


class MainModule(ModuleType):
    """This is the module whose namespace holds the notebook's variables."""

    def __init__(self) -> None:
        super().__init__("__main__")
        KERNEL.namespace, KERNEL.fetch, KERNEL.names = vars(self), _fetch_variable, _variable_names

    def __getattr__(self, name: str) -> Any:
        try:
            return KERNEL.fetch(name)
        except LookupError:
            raise AttributeError(f"module '__main__' has no attribute {name!r}") from None
        except TransferError as error:  # Code that only probes for a name must not fail.
            raise AttributeError(
                f"module '__main__' has no attribute {name!r} here. {error}"
            ) from None
