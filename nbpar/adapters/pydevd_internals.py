"""This adapter keeps pydevd, the debugger of Jupyter and VS Code, out of nbpar's processes."""

import contextlib
import sys


def without_debugger() -> contextlib.AbstractContextManager[object]:
    """Return a context in which this thread starts processes with their own command lines.

    Once pydevd has been attached, it makes each new Python process wait for a debugger to connect
    to it. Jupyter never connects one.
    """
    skip = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)
    context: contextlib.AbstractContextManager[object] = skip()
    return context
