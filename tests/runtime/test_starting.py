"""These tests check that a stuck start is an error, and that a slow one is not."""

import os
import sys

import pytest
from support import marks

pytestmark = [
    pytest.mark.full,
    pytest.mark.once,
    pytest.mark.skipif(marks.WINE, reason="Wine gives the caller's CPU time for every process."),
]

SCRIPT = """
    import os, nbpar
    from nbpar.runtime.pool import start_progress
    start_progress.STUCK_SECONDS, start_progress._LOOK_SECONDS = 1.5, 0.1
    try:
        print(nbpar.map(abs, [-1], workers=1))
    except nbpar.TaskTimeout as error:
        print(error)
        open("mended", "w").close()
        start_progress.STUCK_SECONDS = 60
        print(nbpar.map(abs, [-2], workers=1))
"""


@pytest.fixture
def start_with(script, tmp_path):
    """Return a function that runs a map, and some code first in the processes with this entry."""

    def run(entry, code):
        (tmp_path / "site").mkdir()
        (tmp_path / "site/sitecustomize.py").write_text(
            "import os, re, sys, time\n"
            f"if re.search({entry!r}, ' '.join(sys.orig_argv)):\n"
            f"  if not os.path.exists({str(tmp_path / 'mended')!r}):\n    {code}"
        )
        done = script(SCRIPT, PYTHONPATH=os.pathsep.join([str(tmp_path / "site"), *sys.path]))
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


#: This is the template, or else the worker itself.
LAST = r"\.(template|child|launcher) as m"


@pytest.mark.parametrize("entry", [" as m", LAST], ids=["first", "last"])
def test_a_stuck_start_is_an_error_and_the_next_one_starts_afresh(start_with, entry):
    said = start_with(entry, "while True: time.sleep(0.05)")
    assert "worker 0 made no progress" in said
    assert said.endswith("[2]\n")


def test_a_slow_start_that_keeps_loading_is_waited_for(start_with):
    slow = "held = [time.sleep(0.1) or b'x' * 2_000_000 for _ in range(30)]"
    assert start_with(LAST, slow) == "[1]\n"
