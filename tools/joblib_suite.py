"""This script runs joblib's own tests, from the installed package, against nbpar's backend.

    python tools/joblib_suite.py [arguments for pytest]

The tests are written for loky, so nbpar's backend is given that name here. A test counts if it uses
the backend in this process. A failure that is not in DELIBERATE, with its reason, makes the exit
status 1.
"""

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

#: This gives the tests that fail for each reason.
DELIBERATE = {
    "An array arrives as an array, and there is no memmap or temporary folder.": (
        "test_auto_memmap_on_arrays_from_generator",
        "test_managed_backend_reuse_temp_folder",
        "test_memmap_returned_as_regular_array",
        "test_memmapping_leaks",
        "test_memmapping_temp_folder_thread_safety",
        "test_parallel_config_no_backend",
        "test_parallel_isolated_temp_folders",
    ),
    "A variable such as OMP_NUM_THREADS cannot raise a worker's share of the CPUs.": (
        "test_threadpool_limitation_in_child_override",
    ),
    "It works, where loky raises an error or falls back to serial work.": (
        "test_multiple_generator_call_separated_gc",
        "test_nested_parallel_warnings",
    ),
    "A new initializer runs in the warm workers.": ("test_initializer_not_reused",),
    "A library's inner function reads the worker's own copy of that library.": (
        "test_globals_update_at_each_parallel_call",
    ),
    "The error has other words.": ("test_parallel_pickling",),
    "The test reads loky's private attributes, or the name of its class.": (
        "test_backend_batch_statistics_reset",
        "test_error_capture",
        "test_nested_parallelism_limit",
    ),
}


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
        function = name.partition("[")[0]
        reason = next((why for why, tests in DELIBERATE.items() if function in tests), None)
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
