"""This module is `%nbpar debug`, which runs a failed item in the notebook under the debugger."""

import itertools
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from IPython.core.error import StdinNotImplementedError, UsageError

from nbpar.errors import NbparError
from nbpar.runtime.common.user_frames import hidden_frames, text_of
from nbpar.runtime.debugging.failed_items import LAST_FAILURES, FailedItem
from nbpar.runtime.run.feed import brief
from nbpar.transfer.code.code_names import PACKAGE_FOLDER, is_users_file

_KEYS = "Type n for the next line, p NAME to see a variable, c to run on, or q to quit."
_FORM = "Give a failed item's position or its error, as in %nbpar debug 7."


def _debugger(shell: Any) -> Any:
    """Return IPython's debugger, set to stop first at the first line of the user's own code."""

    class ItemDebugger(shell.InteractiveTB.debugger_cls):  # type: ignore[misc]
        has_entered = False

        def stop_here(self, frame: FrameType) -> bool:
            file = frame.f_code.co_filename
            is_due = self.has_entered or is_users_file(file)
            return is_due and not file.startswith(PACKAGE_FOLDER) and super().stop_here(frame)

        def get_stack(self, frame: Any, link: Any) -> tuple[list[Any], int]:
            stack, at = super().get_stack(frame, link)
            is_shown = [not f.f_code.co_filename.startswith(PACKAGE_FOLDER) for f, _ in stack]
            return list(itertools.compress(stack, is_shown)), sum(is_shown[:at])

        def user_call(self, frame: FrameType, arguments: Any) -> None:
            if self.has_entered:
                super().user_call(frame, arguments)
            self.has_entered = True

    return ItemDebugger()


def _find(shell: Any, expression: str) -> FailedItem:
    try:
        wanted = eval(expression, shell.user_global_ns) if expression else None
    except Exception as error:
        raise UsageError(f"`{expression}` gave {type(error).__name__}: {error}. {_FORM}") from None
    if expression and not (isinstance(wanted, BaseException) or hasattr(wanted, "__index__")):
        raise UsageError(f"`{expression}` is of type {type(wanted).__name__}. {_FORM}")
    return LAST_FAILURES.find(wanted)


def _is_confirmed(item: FailedItem) -> bool:
    print(
        f"The worker did not survive {item.name}. If the kernel ends too, its variables are lost."
    )
    return input("Run it here anyway? [y/N] ").strip().lower() in ("y", "yes")


def _run(shell: Any, item: FailedItem, function: Callable[[], Any]) -> None:
    debugger, returned = _debugger(shell), []
    try:
        with hidden_frames():
            debugger.runcall(lambda: returned.append(function()))
    except StdinNotImplementedError:
        raise
    except (Exception, SystemExit) as error:
        print(f"{type(error).__name__}: {text_of(error)}")
        # The first frames are the debugger's own.
        link, frames = error.__traceback__, [f for f, _ in traceback.walk_tb(error.__traceback__)]
        for frame in frames:
            if link and frame.f_globals.get("__name__") in ("bdb", "pdb", __name__):
                link = link.tb_next
        if link:
            print("The item failed here. You can look at its variables, and q ends the debugger.")
            (debugger := shell.InteractiveTB.debugger_cls()).reset()
            debugger.interaction(None, link)
        return
    if returned:
        value = "" if returned[0] is None else f", and returned {brief(returned[0])}"
        print(f"This time {item.name} ran without an error{value}.")
        if not item.is_seeded:
            print("The run had no seed, so any random numbers were not the ones that it drew.")


def run(shell: Any, expression: str) -> None:
    """Debug the item whose position or error the expression gives, or else the first that failed."""
    try:
        item = _find(shell, expression)
        if item.is_fatal and not _is_confirmed(item):
            return
        with item.rerun() as function:
            print(f"Running {item.name} again, in the notebook. {_KEYS}")
            if item.caution:
                print(item.caution)
            _run(shell, item, function)
    except StdinNotImplementedError:
        raise UsageError("The debugger needs a keyboard, and this front end has none.") from None
    except NbparError as error:
        raise UsageError(str(error)) from None
