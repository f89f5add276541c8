"""This pytest plugin chooses which tests a command runs, and in what order.

A test that uses workers is collected once for each start method, and once for a Dask cluster.
Markers, which pyproject.toml describes, say which of these variants exist. The variants that exist
form two tiers:

- The quick tier has each test that is not marked `full`, on the system's default start method.
- The rest has the `full` tests, and the variants for the second start method and the cluster.

The tests marked `libraries` are in neither tier, because what they need is slow to install.
With no option, pytest runs both tiers, those tests and the manual's examples.
"""

import importlib.util
import sys

import pytest

#: The system's default comes first.
START_METHODS = ["template", "spawn"] if sys.platform == "linux" else ["spawn"]
#: This value of the `start` fixture sends the workers to a Dask cluster.
DASK = "dask"
#: Once a kernel has imported one of these, each new template process or nested pool imports it too.
HEAVY_LIBRARIES = {"torch", "pandas"}


def pytest_addoption(parser):
    for flag, meaning in {
        "--quick": "run the quick tier",
        "--rest": "run what the quick tier leaves out",
        "--full": "run both tiers",
        "--libraries": "run the tests that need the libraries in requirements-libraries.txt",
        "--on-cluster": "run every test that is not marked local on a Dask cluster",
    }.items():
        # The last one counts, so that it can override the --quick that dev.py passes.
        parser.addoption(flag, dest="tier", action="store_const", const=flag[2:], help=meaning)


def start_of(item):
    """Return the test's value of the `start` fixture, or None if it does not use that."""
    return item.callspec.params.get("start") if hasattr(item, "callspec") else None


def needed_libraries(item):
    return {mark.args[0] for mark in item.iter_markers("needs")}


def is_heavy(item):
    return bool(needed_libraries(item) & HEAVY_LIBRARIES)


def _has(item, marker):
    return item.get_closest_marker(marker) is not None


def _can_use_cluster(item):
    """Return whether this is the cluster's variant of a test whose cells can run there."""
    in_kernel = "kernel_factory" in item.fixturenames and "script" not in item.fixturenames
    return start_of(item) == DASK and in_kernel and not _has(item, "local")


def _is_in_a_tier(item):
    start = start_of(item)
    if _has(item, "cluster_only"):
        return start in (None, DASK)
    if start == DASK:
        return _has(item, "cluster_sample") and _can_use_cluster(item)
    return start in (None, START_METHODS[0]) or not _has(item, "once")


def _is_quick(item):
    is_default = start_of(item) in (None, START_METHODS[0]) or _has(item, "cluster_only")
    return (is_default or _has(item, "smoke")) and not _has(item, "full")


def _is_selected(item, tier):
    if tier and _has(item, "libraries") != (tier == "libraries"):
        return False
    if tier == "on-cluster":
        return _can_use_cluster(item) and not _has(item, "cluster_only")
    if not _is_in_a_tier(item) or (tier and _has(item, "docs")):
        return False
    return tier in (None, "full", "libraries") or _is_quick(item) == (tier == "quick")


def _order(item):
    """Return a sort key that puts the tests that can share a kernel next to each other.

    The heavy tests take longest, so they come first. The `alone` tests come last, where each waits
    only for another of its kind and not for a long test in the other process.
    """
    start = start_of(item) or (DASK if _has(item, "cluster_only") else START_METHODS[0])
    return _has(item, "alone"), [*START_METHODS, DASK].index(start), not is_heavy(item)


def pytest_collection_modifyitems(config, items):
    tier = config.getoption("tier")
    items[:] = sorted((item for item in items if _is_selected(item, tier)), key=_order)
    for item in items:
        for library in sorted(needed_libraries(item)):
            if not importlib.util.find_spec(library):
                item.add_marker(pytest.mark.skip(reason=f"needs {library}"))
