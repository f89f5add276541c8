"""This adapter reaches private parts of the standard library."""

import atexit
import copy
import logging
import subprocess
import types
from operator import attrgetter

#: This returns the options, such as -O and -W, with which this Python was started.
interpreter_flags = vars(subprocess)["_args_from_interpreter_flags"]
#: This calls the `atexit` handlers, and forgets them.
run_exit_handlers = vars(atexit)["_run_exitfuncs"]
#: This returns the flags that an `ArgumentParser` knows.
flags_of = attrgetter("_option_string_actions")


def let_deepcopy_swap_functions() -> None:
    """Make `deepcopy` look up functions in its memo, which from Python 3.14 on it does not."""
    scope, kinds = vars(copy), {types.FunctionType, types.BuiltinFunctionType}
    if kinds <= scope.get("_atomic_types", set()):
        scope["_deepcopy_dispatch"].update(dict.fromkeys(kinds, lambda function, _: function))
        scope["_atomic_types"] -= kinds


def log_level_names() -> dict[int, str]:
    """Return the names of logging's levels. Python 3.10 has no public way to list them."""
    return dict(logging._levelToName)
