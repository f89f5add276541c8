"""These tests hold the table in nbpar/adapters/README.md to the libraries and to the source."""

import re
import subprocess
import sys

import pytest
from support import adapter_table, marks
from support.adapter_table import ENTRIES, FOR_MULTIPROCESS, PACKAGE, TABLE, Entry
from support.foreign_uses import Source, private_parts

LIBRARIES = sorted({entry.library for entry in ENTRIES + FOR_MULTIPROCESS})
#: A missing one of these is a failure, where any other missing library is skipped.
STANDARD = sys.stdlib_module_names - ({"_winapi"} if sys.platform != "win32" else set())


def unlisted_uses(sources):
    """Yield a sentence for each use that the table lacks. ``sources`` maps paths to `Source`s."""
    inheritable = set().union(*(source.defined() for source in sources.values()))
    for path, source in sources.items():
        entries = [entry for entry in ENTRIES if path in entry.files]
        listed = {part for e in entries for part in private_parts(".".join([e.owner, *e.names]))}
        where = path.relative_to(PACKAGE.parent).as_posix()
        for name in sorted(source.private_names(inheritable) - listed):
            yield f"{where} uses the private name {name}."
        if not any(entry.is_patch for entry in entries):
            yield from (f"{where} patches a library on line {n}." for n in source.patches())


@pytest.mark.parametrize(
    "library",
    [pytest.param(name, marks=() if name in STANDARD else marks.needs(name)) for name in LIBRARIES],
)
def test_the_installed_library_has_the_names_that_we_rely_on(library):
    command = [sys.executable, "-m", adapter_table.__name__, library]
    check = subprocess.run(command, cwd=PACKAGE.parent / "tests", capture_output=True, text=True)
    if check.returncode:
        pytest.fail(check.stderr, pytrace=False)


@pytest.mark.full
def test_the_table_lists_every_private_name_and_patch():
    sources = {path: Source(path.read_text("utf-8")) for path in sorted(PACKAGE.rglob("*.py"))}
    if problems := list(unlisted_uses(sources)):
        advice = f"Move each use into an adapter, and list it in {TABLE}."
        pytest.fail("\n".join([*problems, advice]), pytrace=False)


def test_the_table_lists_nothing_that_is_gone():
    assert len(ENTRIES) > 50, f"The table in {TABLE} could not be read."
    gone = []
    for entry in ENTRIES:
        text = "".join(path.read_text("utf-8") for path in entry.files)
        names = entry.names or [entry.owner]
        gone += [f"{entry.module}: {name}" for name in names if not re.search(rf"\b{name}\b", text)]
    assert not gone, f"Remove these from {TABLE}."


@pytest.mark.parametrize("owner", ["threading", "threading.Event()", "threading._gone"])
def test_a_dropped_name_is_reported(owner):
    message = rf"threading of Python 3\.\S+ has no {re.escape(owner)}.* Mend nbpar/mp/pool\.py"
    entry = Entry("mp/pool", owner, ["_gone"], is_patch=False)
    assert re.match(message, adapter_table.problems_with([entry]))


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("tensor._base", "name _base"),
        ("vars(frame)['_mgr']", "name _mgr"),
        ("getattr(frame, '_mgr', None)", "name _mgr"),
        ("sys.modules.get('torch._C')", "name _C"),
        ("from numpy._core import multiarray", "name _core"),
        ("import threading\nclass E(threading.Event):\n def f(self): self._flag = 1", "name _flag"),
        ("import os\nos.getcwd = None", "line 2"),
        ("import os\nsetattr(os, name, None)", "line 2"),
        ("import os\nvars(os).update(getcwd=None)", "line 2"),
        ("import sys\nplt = sys.modules['matplotlib.pyplot']\nplt.show = None", "line 3"),
        ("def patch(module): module.show = None", "line 1"),
    ],
)
def test_an_unlisted_use_is_reported(code, problem):
    [found] = unlisted_uses({PACKAGE / "new.py": Source(code)})
    assert found.startswith("nbpar/new.py")
    assert found.endswith(f"{problem}.")
