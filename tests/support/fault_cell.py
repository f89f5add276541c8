"""This is the first cell of the fault tests and the soak, after `meters.SOURCE`.

Its text is sent to the kernel, and it is never imported.
"""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil

import nbpar
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.pool.local import POOL

ctx = nbpar.get_context()


class Boom(Exception):
    pass


def cause_fault(fault):
    if fault == "raise":
        raise Boom("bang")
    if fault == "sys.exit":
        sys.exit(3)
    if fault == "os._exit":
        os._exit(3)
    if fault == "segfault":
        ctypes.cast(8, ctypes.py_object).value  # noqa: B018
    if fault == "SIGKILL":
        os.kill(os.getpid(), getattr(signal, "SIGKILL", 9))
    if fault == "hang":
        print("hanging", flush=True)
        for _ in range(1200):  # On Windows an interrupt cannot cut a sleep short.
            time.sleep(0.05)
        raise Boom("nothing ended the hang")


class Faulty:
    """This object goes to a worker and back, and causes a fault at one stage of the way."""

    STAGES = ("pickle", "unpickle", "run", "pickle result", "unpickle result")

    def __init__(self, stage=None, fault=None, back=False):
        self.stage, self.fault, self.back = stage, fault, back

    def at(self, stage):
        if self.stage == stage + " result" * self.back:
            cause_fault(self.fault)
        return self

    def __reduce__(self):
        return arrive, (self.at("pickle").stage, self.fault, self.back)


def arrive(*state):
    return Faulty(*state).at("unpickle")


def work(item):
    if not isinstance(item, Faulty):
        return item * 2
    item.at("run")
    if item.stage.endswith("exception"):
        raise Boom(Faulty(item.stage.replace("exception", "result"), item.fault, back=True))
    return Faulty(item.stage, item.fault, back=True)


def by_magic(function, items):
    globals().update(job=(function, items))
    try:
        shell = sys.modules["IPython"].get_ipython()
        return shell.run_cell_magic("nbpar", f"-n {len(items)}", "job[0](job[1][rank])")
    finally:
        globals().pop("job", None)


def by_map(function, items):
    return nbpar.map(function, items)


def by_imap(function, items):
    return list(nbpar.imap(function, items))


def by_executor(function, items):
    with nbpar.Executor() as executor:
        futures = [executor.submit(function, item) for item in items]
        return [future.result() for future in futures]


def by_pool(function, items):
    with ctx.Pool() as pool:
        return pool.map(function, items, 1)


def by_pool_imap(function, items):
    with ctx.Pool() as pool:
        return list(pool.imap(function, items))


def big(n, value=1):
    """Return an array that travels in a segment."""
    return np.full(n << 17, value, dtype=np.int64)


def identify(pid):
    """Return what `kill` takes. A pid alone may be another process's by then."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return pid and (pid, psutil.Process(pid).create_time())


def kill(process_id):
    with contextlib.suppress(psutil.NoSuchProcess):
        if process_id and identify(process_id[0]) == process_id:
            psutil.Process(process_id[0]).kill()
            return True
    return False


def print_lines(lines):
    for line in range(lines):
        print(line)
    return lines


def items_then_error():
    yield from (1, 2)
    raise Boom("input")


def in_threads(*calls):
    """Start the calls together, and return each one's result or the name of its exception."""
    outcomes, barrier = [None] * len(calls), threading.Barrier(len(calls))

    def run_call(at):
        barrier.wait()
        try:
            outcomes[at] = calls[at]()
        except Exception as error:
            outcomes[at] = type(error).__name__

    threads = [threading.Thread(target=run_call, args=(at,)) for at in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes


def until_interrupted(call):
    """Repeat the call until an interrupt. Later ones are ignored, since IPython would get them."""
    deadline = time.monotonic() + 60
    try:
        print("go", flush=True)
        while time.monotonic() < deadline:
            call()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print("stopped", flush=True)
        while not os.path.exists("sent") and time.monotonic() < deadline:
            time.sleep(0.005)
        os.remove("sent")


def _descriptors():
    """Count pipes, sockets and segments, less those that warm workers and cached data hold."""
    if sys.platform != "linux":
        return 0
    kinds = ("pipe", "socket", "/memfd")
    count = sum(target.startswith(kinds) for target in descriptor_targets().values())  # noqa: F821
    return count - 3 * len(POOL.idle) - len(SEGMENT_CACHE.sizes()) - 2 * POOL.is_running()


def _leftovers(tolerance):
    me, expected = psutil.Process(), {*POOL.helper_pids(), *(w.child.pid for w in POOL.idle)}
    strays = []
    for child in me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            # On Windows, a virtual environment's python.exe starts the real one.
            if child.pid not in expected and (sys.platform != "win32" or child.ppid() == me.pid):
                strays.append(child.pid)
    # `enumerate` keeps a dummy for good if a finalizer asks a thread that is ending for its name.
    alive = set(sys._current_frames())
    threads = [t.name for t in set(threading.enumerate()) - _threads if t.ident in alive]
    found = {
        "busy workers": len(POOL.leased),
        "processes": strays,
        "threads": [
            name
            for name in threads
            if name not in ("nbpar-idle", "nbpar-monitor", "nbpar-watchdog")
        ],
        "descriptors": max(0, _descriptors() - _held - tolerance),
        "interrupts ignored": signal.getsignal(signal.SIGINT) is not signal.default_int_handler,
    }
    return {kind: left for kind, left in found.items() if left}


def _forget_the_last_error():
    """Drop the last error, whose frames hold the variables of the code that it passed through."""
    vars(sys).update(last_value=None, last_exc=None, last_traceback=None)
    sys.modules["IPython"].get_ipython().InteractiveTB.tb = None


def leftovers(seconds=10, tolerance=0):
    """Return what is left besides the warm workers, once it has had time to go.

    Up to ``tolerance`` descriptors may stay open for good.
    """
    global _held
    deadline, pause = time.monotonic() + seconds, 0.002
    while (left := _leftovers(tolerance)) and time.monotonic() < deadline:
        time.sleep(pause := min(0.5, pause * 2))
        if pause > 0.03:
            _forget_the_last_error()
            gc.collect()
    if tolerance:
        _held = max(_held, _descriptors())
    return left


def resource_usage():
    """Return the kernel's memory in MiB, and its descriptors, segments, threads and children.

    They are read after the same small run each time, so that as many workers are warm.
    """
    nbpar.map(abs, [1, 2])
    _forget_the_last_error()
    # IPython keeps what each cell showed, and glibc keeps what was freed.
    history = sys.modules["IPython"].get_ipython().history_manager
    for kept in ("outputs", "exceptions", "output_hist", "output_hist_reprs"):
        getattr(history, kept, {}).clear()
    gc.collect()
    with contextlib.suppress(AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    me, spare = psutil.Process(), len(POOL.idle) - 2
    segments = 0
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        segments = maps.read().count("memfd:nbpar") - spare
    return {
        "MiB": round(me.memory_info().rss / 2**20, 1),
        "descriptors": me.num_fds() - 3 * spare if hasattr(me, "num_fds") else 0,
        "mappings": segments,
        "threads": me.num_threads(),
        "children": len(me.children(recursive=True)) - spare,
    }


_threads, _held = set(threading.enumerate()), _descriptors()
