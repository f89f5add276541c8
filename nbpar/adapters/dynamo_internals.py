"""This adapter lets a worker clear the globals that `torch.compile` has added to a namespace."""

from typing import Any


def allow_cleared_globals(utils: Any) -> None:
    """Keep torch from printing a KeyError when it deletes a global that the run's end has removed.

    Torch deletes them when it frees the compiled code, which may happen during a later run.
    """
    delete = utils.CleanupHook.__call__

    def delete_if_present(hook: Any, *args: Any) -> None:
        hook.scope.setdefault(hook.name)
        delete(hook, *args)

    utils.CleanupHook.__call__ = delete_if_present
