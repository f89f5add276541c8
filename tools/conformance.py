"""This script runs CPython's own suites, from the interpreter's `test` package, against nbpar.

    python tools/conformance.py processes|manager|context|executor [pattern]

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

#: This gives the reason for each expected failure, by a "Class.test" pattern.
DELIBERATE = {
    "*Pool.test_map_unplicklable": "an error while pickling is a TransferError, with the route",
    "*.test_unpickleable_result": "TransferError in place of MaybeEncodingError",
    "*.test_queue_feeder_donot_stop_onexc": "put raises in the caller, and drops nothing",
    "*Pool.test_traceback": "the exception has its real traceback, not a RemoteTraceback as its cause",
    "*Pool.test_resource_warning": "a dropped pool gives its workers back, so there is no leak to warn of",
    "*.test_pool_worker_lifetime": "it reads the stock pool's private attributes",
    "*Process.test_parent_process": "a process's children end with it",
    "Executor*.test_max_workers_negative": "the same ValueError, in other words",
    "Executor*interpreter_shutdown": "its script imports the class from concurrent.futures",
    "Executor*.test_hang_gh83386": "its script imports the class from concurrent.futures",
}


def multiprocessing_classes(kind):
    nbpar.install()
    from test import test_multiprocessing_spawn as source

    prefix = f"With{kind.capitalize()}Test"
    names = [
        n
        for n in vars(source)
        if n.startswith(prefix) and not n.removeprefix(prefix).startswith(NOT_APPLICABLE)
    ]
    return [getattr(source, name) for name in names]


def futures_classes(own_executor):
    from test import test_concurrent_futures as source

    class Ours(source.ExecutorMixin):
        executor_type = nbpar.Executor

    if own_executor:
        parts = "InitializerMixin ExecutorShutdownTest WaitTests AsCompletedTests ExecutorTest"
        bases = Ours, source.BaseTestCase
        return [type(f"Executor{n}", (getattr(source, n), *bases), {}) for n in parts.split()]
    nbpar.install()  # This makes the suite's "spawn" nbpar's context.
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
    nbpar.spawn(abs, workers=1)  # This starts the threads that the suites would take for leaks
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
