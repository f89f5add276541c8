"""This script runs joblib's own tests, from the installed package, against nbpar's backend.

    python tools/joblib_suite.py [arguments for pytest]

The tests are written for loky, so nbpar's backend is given that name here. A test counts if it uses
the backend in this process. A failure that is not in DELIBERATE, with its reason, makes the exit
status 1.
"""

import fnmatch
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import joblib
import pytest

import nbpar

FILES = ("test_parallel.py", "test_config.py", "test_memmapping.py", "test_memory.py")
OTHER_BACKENDS = {"threading", "multiprocessing", "sequential", "spawn", "dask"}

#: This gives the reason for each expected failure, by a pattern for the test's name.
DELIBERATE = {}


class Plugin:
    def __init__(self):
        self.backend = joblib.parallel.BACKENDS.pop("nbpar")
        joblib.register_parallel_backend("loky", self.backend)
        self.counts, self.is_used = Counter(), False
        configure = self.backend.configure

        def note_use(*args, **kwargs):
            self.is_used = True
            return configure(*args, **kwargs)

        self.backend.configure = note_use

    def pytest_collection_modifyitems(self, items):
        def is_for_others(item):
            values = item.callspec.params.values() if hasattr(item, "callspec") else ()
            names = {value for value in values if isinstance(value, str)}
            return names & OTHER_BACKENDS and "loky" not in names

        items[:] = [item for item in items if not is_for_others(item)]
        for module in {item.module for item in items}:
            module.LokyBackend = self.backend

    def pytest_runtest_setup(self):
        self.is_used = False

    def pytest_runtest_logreport(self, report):
        if report.when != "call" or not self.is_used:
            return
        name = report.nodeid.partition("::")[2]
        reason = next((why for key, why in DELIBERATE.items() if fnmatch.fnmatch(name, key)), None)
        outcome = "deliberate" if report.failed and reason else report.outcome
        self.counts[outcome] += 1
        if report.failed:
            print(
                f"\ndiffers: {name}: {reason}" if reason else f"\nFAILED: {name}\n{report.longrepr}"
            )


def main(*arguments):
    nbpar.configure(quiet=True)
    plugin, tests = Plugin(), Path(joblib.__file__).parent / "test"
    with tempfile.TemporaryDirectory() as folder:
        options = ["-c", os.devnull, "--rootdir", folder, "--basetemp", f"{folder}/tests"]
        options += ["-qq", "--tb=short", "--no-summary", "--timeout=60"]
        pytest.main([*options, *(str(tests / name) for name in FILES), *arguments], [plugin])
    counts = plugin.counts
    print(
        f"joblib {joblib.__version__}: {counts['passed']} passed, {counts['deliberate']} "
        f"deliberately different, {counts['failed']} failed, {counts['skipped']} skipped"
    )
    return bool(counts["failed"]) or not counts["passed"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
