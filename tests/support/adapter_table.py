"""This module reads the table of adapters, and looks for its names in the installed libraries.

Run with a library's name, it exits with a message if that library lacks one. It runs as a script
because it imports heavy libraries and starts `multiprocessing`'s helper processes.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import pkgutil
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).parents[2] / "nbpar"
TABLE = "nbpar/adapters/README.md"


class Entry(NamedTuple):
    """This is one `owner: names` of the table."""

    module: str
    owner: str
    names: list[str]
    is_patch: bool

    @property
    def library(self):
        return self.owner.partition(".")[0]

    @property
    def files(self):
        return sorted(PACKAGE.glob(f"{self.module}.py"))


def read_table():
    text = (PACKAGE.parent / TABLE).read_text("utf-8")
    for module, *cells in re.findall(r"^\| (\S+/\S+) \|(.*)\|(.*)\|$", text, re.MULTILINE):
        for cell, is_patch in zip(cells, (False, True), strict=True):
            for span in re.findall("`(.*?)`", cell):
                owner, _, names = span.partition(":")
                yield Entry(module, owner, names.split(), is_patch)


ENTRIES = list(read_table())
#: These modules treat `multiprocess` as they treat `multiprocessing`.
BOTH = {"mp/patching", "mp/pool", "transfer/reducers/process_objects", "watch/budget"}
FOR_MULTIPROCESS = [
    entry._replace(owner=entry.owner.replace("multiprocessing", "multiprocess"))
    for entry in ENTRIES
    if entry.module in BOTH and entry.library == "multiprocessing"
]


def has_version(library, *least):
    if not importlib.util.find_spec(library):
        return False
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(library)))) >= least


#: These names, or the last parts of owners, exist only where the condition holds.
ONLY_IF = {
    "_after_fork": sys.version_info >= (3, 10, 6),
    "_atomic_types": sys.version_info >= (3, 14),
    "_grouper": has_version("pandas", 2, 2),
    "apply_groupwise": has_version("pandas", 2, 1),
    "_ipython_cache": False,  # IPython 7 adds it when a shell starts.
    "_is_fork_ctx": sys.version_info >= (3, 11, 6),
    "_normal_accessor": sys.version_info < (3, 11),
    "_set_num_threads": False,  # numba adds it when it starts its threads.
    "_stride_tricks_impl": has_version("numpy", 2),
    "_torchdynamo_orig_backend": has_version("torch", 2, 9),
    "ArrowExtensionArray": has_version("pyarrow", 0),
    "DEFAULT_PROCESS_BACKEND": has_version("joblib", 1, 5),
    "display_functions": has_version("IPython", 8),
    "find_library": not has_version("threadpoolctl", 3, 7),
    "return_ordered": has_version("joblib", 1, 4),
    **dict.fromkeys(["ForkProcess", "fork", "forkpty"], os.name == "posix"),
    **dict.fromkeys(["posix_spawn", "posix_spawnp", "_recv", "_send"], os.name == "posix"),
}


def used_groupby():
    grouped = sys.modules["pandas"].Series([1]).groupby([1])
    grouped.apply(len)
    return grouped


def spawn_context():
    return importlib.import_module("multiprocessing").get_context("spawn")


def in_pool(kind, use):
    """Return what ``use`` makes of a pool from the module of ``kind``. Threads start no process."""
    with sys.modules[kind.__module__].ThreadPool(1) as pool:
        return use(pool)


def finished(result):
    result.wait()
    return result


def started_manager(kind):
    with kind(ctx=spawn_context()) as manager:
        return manager


def process_with_a_sentinel(kind):
    """Return a process that has not started, with the name that `sentinel` reads once it has."""
    process = kind()
    if "_sentinel" in kind.sentinel.fget.__code__.co_names:
        process._sentinel = None
    return process


def call_queue(_):
    with pkgutil.resolve_name("concurrent.futures:ProcessPoolExecutor")(1) as executor:
        return executor._call_queue


def arrow_column(kind):
    column = kind(importlib.import_module("pyarrow").array([1]))
    # The cache is made when a cached property is first read.
    cached = [name for name in dir(kind) if "Cached" in type(getattr(kind, name, None)).__name__]
    for name in cached:
        with contextlib.suppress(Exception):
            getattr(column, name)
    return column


def compiled_module(_):
    torch = sys.modules["torch"]
    return torch.compile(torch.nn.Identity(), backend="eager")


def jitclass(_):
    make = pkgutil.resolve_name("numba.experimental:jitclass")
    return make(type("Empty", (), {"__init__": lambda self: None}))


def called_parallel(kind):
    (parallel := kind(n_jobs=2, backend="threading"))([])
    return parallel


#: These make an instance of the classes that cannot simply be called.
MAKERS = {
    "ArrowExtensionArray": arrow_column,
    "BatchedCalls": lambda kind: kind([], None),
    "Block": lambda _: sys.modules["pandas"].DataFrame({"a": [1]})._mgr.blocks[0],
    "Connection": lambda _: spawn_context().Pipe()[0],
    "DefaultContext": lambda kind: kind(None),
    "GroupBy": lambda _: used_groupby(),
    "IMapIterator": lambda kind: in_pool(kind, lambda pool: pool.imap(abs, [])),
    "Finalize": lambda kind: kind(kind, int),
    "Index": lambda kind: kind([1]),
    "MapResult": lambda kind: in_pool(kind, lambda pool: finished(pool.map_async(abs, [1]))),
    "MaskedArray": lambda kind: kind([1]),
    "Parallel": called_parallel,
    "Pool": lambda kind: in_pool(kind, lambda pool: pool),
    "Process": process_with_a_sentinel,
    "RawArray": lambda make: make("i", 1),
    "Server": lambda kind: kind({}),
    "SyncManager": started_manager,
    "_SafeQueue": call_queue,
    "Array": lambda _: (sys.modules["ctypes"].c_int * 1)(),
    "CPUDispatcher": lambda kind: kind(lambda: None),
    "CatchErrorsWrapper": lambda kind: compiled_module(kind).dynamo_ctx.callback,
    "ClassType": lambda kind: jitclass(kind).class_type,
    "OptimizeContext": lambda kind: compiled_module(kind).dynamo_ctx,
    "OptimizedModule": compiled_module,
    "export": lambda mark: mark(lambda: None),
    "jitclass": lambda kind: jitclass(kind)(),
    "vectorize": lambda make: make(lambda x: x),
}


def version_of(library):
    if library in sys.stdlib_module_names:
        return f"of Python {platform.python_version()}"
    return importlib.metadata.version(library)


def missing_names(entry):
    """Return the full names that the installed library lacks."""
    path = entry.owner.removesuffix("()")
    last = path.rpartition(".")[2]
    if not ONLY_IF.get(last, True):
        return []
    try:
        owner = pkgutil.resolve_name(path)
        if path != entry.owner:
            owner = MAKERS.get(last, lambda kind: kind())(owner)
    except (ImportError, AttributeError) as error:
        return [f"{entry.owner} ({error})"]
    expected = [name for name in entry.names if ONLY_IF.get(name, True)]
    return [f"{entry.owner}.{name}" for name in expected if not hasattr(owner, name)]


def problems_with(entries):
    return "\n".join(
        f"{entry.library} {version_of(entry.library)} has no {name}. Mend nbpar/{entry.module}.py."
        for entry in entries
        for name in missing_names(entry)
    )


if __name__ == "__main__":
    entries = [entry for entry in ENTRIES + FOR_MULTIPROCESS if entry.library == sys.argv[1]]
    sys.exit(problems_with(entries) or None)
