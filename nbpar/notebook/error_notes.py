"""This module makes an old IPython, such as Colab's, show the notes of an exception.

Notes say which item or rank failed, and often what to do. IPython shows them from version 8.14.
"""

from typing import Any

import IPython


def show_in_tracebacks() -> None:
    """Have the running shell, if it is that old, end each traceback with the error's notes."""
    shell = IPython.get_ipython()
    if shell is None or IPython.version_info >= (8, 14):
        return
    without_notes = shell.InteractiveTB.structured_traceback

    def with_notes(etype: Any = None, value: Any = None, *args: Any, **kwargs: Any) -> list[str]:
        parts = without_notes(etype, value, *args, **kwargs)
        # `getattr` would call the `__getattr__` of the user's exception, which may fail.
        notes = vars(value).get("__notes__") if isinstance(value, BaseException) else None
        return [*parts, "\n".join(map(str, notes))] if isinstance(notes, list) else parts

    shell.InteractiveTB.structured_traceback = with_notes
