"""This code runs in a kernel. It executes a cell plainly and with --loop, and compares the effects."""

import collections
import contextlib
import io
import json
import os
import re
import sys
import tempfile
import textwrap
import types
import warnings

from IPython import get_ipython

HELPERS = """
import collections, heapq, itertools, json, math, os
from collections import Counter, defaultdict
import numpy as np
def f(x):
    return x * x + 1
def g(x):
    return x / 7 + 0.1
def picky(x):
    if x % 4 == 3:
        raise ValueError(f"no {x}")
    return x * 2
def loud(x):
    print("at", x)
    return x + 1
class Box:
    def __init__(self, n):
        self.n = n
xs = list(range(12))
out = []
total = 0
"""
PYTHONS_OWN = (
    "__warningregistry__ __annotations__ __annotate__ __conditional_annotations__ splitting"
)


def describe(value, seen):
    """Return nested plain data that is equal only for equal values with the same sharing."""
    kind = type(value)
    if value is None or isinstance(value, (bool, int, float, complex, str, bytes, range)):
        return repr(value)
    if isinstance(value, tuple):
        return ["tuple", [describe(part, seen) for part in value]]
    if isinstance(value, (types.ModuleType, types.FunctionType, type)):
        return value.__name__
    if kind.__module__ == "numpy" and kind.__name__ != "ndarray":
        return repr(value)
    if id(value) in seen:
        return f"the same as #{seen[id(value)][0]}"
    seen[id(value)] = len(seen), value
    if isinstance(value, dict):
        return [kind.__name__, [describe(pair, seen) for pair in value.items()]]
    if isinstance(value, (list, collections.deque)):
        return [kind.__name__, [describe(part, seen) for part in value]]
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if kind.__module__.startswith("pandas") and hasattr(value, "to_json"):
        return [value.to_json(orient="split", double_precision=15), str(value.dtypes)]
    if hasattr(value, "tolist") and value.dtype == object:
        return [describe(part, seen) for part in value.flat]
    if hasattr(value, "tolist"):
        return [str(value.dtype), repr(value.tolist()), repr(getattr(value, "grad", None))]
    if isinstance(value, BaseException):
        return repr(value)
    if kind.__module__.startswith(("__main__", "sklearn")) or hasattr(value, "state_dict"):
        return [kind.__name__, describe(dict(sorted(vars(value).items())), seen)]
    return kind.__name__


def excused(said):
    """Return the names that nbpar has said are not as a plain cell leaves them."""
    lists = re.findall(r"((?:`\w+`(?:, )?)+) (?:could not be brought|changed in the workers)", said)
    return set(re.findall(r"\w+", " ".join(lists)))


def stop_once(shell, cell):
    """Run the cell with an `f` that fails for some values. Return whether it offers to resume."""
    space, good = shell.user_ns, shell.user_ns["f"]
    exec("def f(x):\n    assert x not in (5, 6)\n    return x * x + 1", space)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            shell.run_cell_magic("nbpar", "--loop", cell)
    except AssertionError as error:
        return "--resume" in str(getattr(error, "__notes__", ""))
    except Exception:
        return False
    finally:
        space["f"] = good
    return False


class NotStopped(Exception):
    pass


def observe(setup, cell, flags, after, skipped=()):
    shell = get_ipython()
    space = shell.user_ns
    before, folder = dict(space), os.getcwd()
    stdout, stderr, error = io.StringIO(), io.StringIO(), None
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        os.chdir(scratch)
        try:
            # IPython keeps a cell's text, from which nbpar reads the lines of a function.
            code = HELPERS + textwrap.dedent(setup)
            exec(compile(code, shell.compile.cache(code, 0), "exec"), space)
            space["splitting"] = flags is not None
            if flags == "--resume" and not stop_once(shell, cell):
                raise NotStopped
            with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
                try:
                    if flags is None:
                        exec(cell, space)
                    else:
                        shell.run_cell_magic("nbpar", f"--loop {flags}", cell)
                except Exception as raised:
                    error = f"{type(raised).__name__}: {raised}"
                    print(*getattr(raised, "__notes__", ()), file=stderr)
            exec(after, space)
            said = stderr.getvalue() + "".join(f"{w.message}\n" for w in warned)
            skipped = {*PYTHONS_OWN.split(), *skipped, *excused(said)}
            seen, names = {}, sorted(space.keys() - before.keys() - skipped)
            state = {name: describe(space[name], seen) for name in names}
            for name in sorted({*os.listdir()} - {"__pycache__"}):
                with open(name) as file:
                    state[f"file {name}"] = file.read()
        finally:
            os.chdir(folder)
            for name in space.keys() - before.keys():
                del space[name]
            space.update(before)
    return {**state, "stdout": stdout.getvalue(), "error": error}, said


def compare(setup, cell, flags="", after=""):
    """Print as JSON the verdict (parallel, noted, refused or undone) and what differs.

    With the flag `--resume`, the cell is first run so that it fails.
    """
    cell = textwrap.dedent(cell).strip("\n") + "\n"
    try:
        found, said = observe(setup, cell, flags, after)
    except NotStopped:
        json.dump({"verdict": "not stopped", "said": "", "differences": {}}, sys.stdout)
        return
    expected, _ = observe(setup, cell, None, after, excused(said))
    verdict = "noted" if "not parallel" in said else "parallel"
    if (found["error"] or "").startswith("LoopError"):
        said = found["error"]
        verdict = "undone" if "were undone" in said else "refused"
        preamble = re.split(r"^for ", cell, flags=re.MULTILINE)[0] if "\nfor " in cell else ""
        expected, _ = observe(setup, preamble, None, after)
        found["error"] = expected["error"]
        if verdict == "undone":  # What was shown stays.
            found["stdout"] = expected["stdout"]
    differences = {
        name: {"plain": expected.get(name, "unset"), "loop": found.get(name, "unset")}
        for name in sorted(expected.keys() | found.keys())
        if expected.get(name) != found.get(name)
    }
    json.dump({"verdict": verdict, "said": said, "differences": differences}, sys.stdout)
