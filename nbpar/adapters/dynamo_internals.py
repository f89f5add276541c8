"""This adapter deals with the globals that `torch.compile` adds to a namespace."""

import sys
from typing import Any


def added_globals(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the globals that compiled code needs. Their names start with two underscores."""
    if "torch._dynamo" not in sys.modules:
        return {}
    names = (name for name in namespace if str(name)[:2] == "__" != name[-2:])
    return {name: namespace[name] for name in names if "nbpar" not in name}


def allow_cleared_globals(utils: Any) -> None:
    """Keep torch from printing a KeyError when it deletes a global that the run's end has removed.

    Torch deletes them when it frees the compiled code, which may happen during a later run.
    """
    delete = utils.CleanupHook.__call__

    def delete_if_present(hook: Any, *args: Any) -> None:
        hook.scope.setdefault(hook.name)
        delete(hook, *args)

    utils.CleanupHook.__call__ = delete_if_present
