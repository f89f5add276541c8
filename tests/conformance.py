"""Runs CPython's own test suites, from the interpreter's `test` package, against nbpar.

    python tests/conformance.py processes|manager|context|executor [pattern]

It needs a Python 3.11 that has that package (Debian: libpython3.11-testsuite). A failure that is
not in DELIBERATE, with its reason, makes the exit status 1.
"""

import fnmatch
import signal
import sys
import unittest
from collections import Counter

import nbpar

#: These test parts of `multiprocessing` that nbpar neither replaces nor starts processes for.
NOT_APPLICABLE = ("Heap", "SharedMemory", "Finalize", "Logging", "Listener", "PollEintr")

#: By "Class.test" pattern.
DELIBERATE = {}


def multiprocessing_classes(kind):
    nbpar.install()
    from test import _test_multiprocessing as source

    source.install_tests_in_module_dict(globals(), "spawn")
    del globals()["setUpModule"], globals()["tearDownModule"]
    prefix = f"With{kind.capitalize()}Test"
    names = [
        n
        for n in globals()
        if n.startswith(prefix) and n.removeprefix(prefix) not in NOT_APPLICABLE
    ]
    return [globals()[name] for name in names]


def futures_classes(own_executor):
    from test import test_concurrent_futures as source

    class Ours(source.ExecutorMixin):
        executor_type = nbpar.Executor

    if own_executor:
        parts = "InitializerMixin ExecutorShutdownTest WaitTests AsCompletedTests ExecutorTest"
        bases = Ours, source.BaseTestCase
        return [type(f"Executor{n}", (getattr(source, n), *bases), {}) for n in parts.split()]
    nbpar.install()  # so that the suite's "spawn" is nbpar's context
    return [
        v
        for n, v in vars(source).items()
        if n.startswith("ProcessPoolSpawn") and n.endswith("Test")
    ]


class Result(unittest.TestResult):
    def startTest(self, test):
        super().startTest(test)
        signal.alarm(40)


def too_slow(*_):
    raise TimeoutError("the test took more than 40 s")


def main(suite, pattern="*"):
    classes = (
        futures_classes(suite == "executor")
        if suite in ("context", "executor")
        else multiprocessing_classes(suite)
    )
    signal.signal(signal.SIGALRM, too_slow)
    tests = [
        test for kind in classes for test in unittest.defaultTestLoader.loadTestsFromTestCase(kind)
    ]
    result = Result()
    unittest.TestSuite(t for t in tests if fnmatch.fnmatch(t.id(), pattern)).run(result)
    signal.alarm(0)
    counts, failed = Counter(), {}
    for test, text in result.failures + result.errors:
        failed[getattr(test, "test_case", test).id().partition(".")[2]] = text
    for name, text in failed.items():
        reason = next((why for key, why in DELIBERATE.items() if fnmatch.fnmatch(name, key)), None)
        counts["deliberate" if reason else "failed"] += 1
        print(f"differs: {name}: {reason}" if reason else f"FAILED: {name}\n{text}")
    passed = result.testsRun - len(failed) - len(result.skipped)
    print(
        f"{suite}: {passed} passed, {counts['deliberate']} deliberately different, {counts['failed']} failed, {len(result.skipped)} skipped"
    )
    return bool(counts["failed"])


sys.exit(main(*sys.argv[1:]))
