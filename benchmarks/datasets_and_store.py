"""This benchmark measures `nbpar.share` and `nbpar.map(..., to=)` against their targets.

Private memory is read from /proc, so this needs Linux. `write` needs 4 GiB in the temporary folder.
"""

from __future__ import annotations

import contextlib
import statistics
import threading

import psutil
from kernels import Kernel, fresh_kernel
from targets import verdict

MIB = 1 << 20
PRELUDE = """
%load_ext nbpar
import nbpar, numpy as np, os, psutil, shutil, statistics, time
def record(i): return {"path": f"images/{i:07d}.jpg", "label": i % 1000, "box": (i, i + 1, i + 2, i + 3)}
def private(): return psutil.Process().memory_full_info().uss / 2**20
def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
nbpar.configure(workers=4, quiet=True)
nbpar.map(time.sleep, [0.3] * 4);
"""


class PeakPrivate:
    """The peak growth, in MiB, of the anonymous memory of a kernel and its workers together."""

    def __init__(self, kernel: Kernel) -> None:
        self._processes = [kernel.process, *kernel.descendants()]

    def _now(self) -> float:
        total = 0
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                info = process.memory_info()
                total += info.rss - info.shared
        return total / MIB

    def __enter__(self) -> PeakPrivate:
        self._before, self.growth, self._done = self._now(), 0.0, threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.02):
            self.growth = max(self.growth, self._now() - self._before)

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()


def report(what: str, target: str, met: bool) -> None:
    print(f"  {what}; {verdict(target, met)}")


def records(start: str) -> None:
    print("records: 4 workers each scan a million small dicts")
    with fresh_kernel(start, PRELUDE) as kernel:
        kernel.run(
            """
            began = time.perf_counter()
            rows = nbpar.share(record(i) for i in range(10**6))
            building = time.perf_counter() - began
            def scan(_):
                assert sum(row["label"] for row in rows) == 499_500_000
                return private()
            before = nbpar.spawn(lambda _: private())
            shared = max(b - a for a, b in zip(before, nbpar.spawn(scan)))
            reading = timed(lambda: scan(0))

            import multiprocessing
            rows = list(rows)
            def forked(_): return -private() + scan(0)
            with multiprocessing.get_context("fork").Pool(4) as pool:
                copied = max(pool.map(forked, range(4), 1))
            """
        )
        building, reading, shared, copied = kernel.eval("building, reading, shared, copied")
    print(f"  sharing takes {building:.1f} us a record, and reading {reading:.1f} us")
    print(f"  a plain list under fork adds {copied:.0f} MiB of private memory a worker")
    report(f"the shared list adds {shared:.1f} MiB", "15 MiB", shared <= 15)


def warm(start: str) -> None:
    print("warm: 4 items that each read one element of a shared 2 GiB array, against an empty call")
    with fresh_kernel(start, PRELUDE) as kernel:
        kernel.run(
            """
            data = nbpar.share(np.ones(2 << 30, np.uint8))
            def empty(i): return i
            def using(i): return int(data[i << 29])
            times = [[timed(lambda: nbpar.map(f, range(4))) for f in (empty, using)] for _ in range(200)]
            """
        )
        empty, using = kernel.eval("[statistics.median(column) for column in zip(*times)]")
    ratio = using / empty
    report(f"{using * 1e3:.2f} ms against {empty * 1e3:.2f} ms, {ratio:.2f}x", "2x", ratio <= 2)


def write(start: str) -> None:
    print("write: 4 GiB of arrays of 0.5 to 3.5 MiB, against one process writing one file")
    with fresh_kernel(start, PRELUDE) as kernel:
        kernel.run(
            """
            def ragged(i): return np.full((128 + i * 389 % 769, 1024), i, np.float32)
            def plain():
                with open("plain", "wb") as file:
                    for i in range(2048):
                        file.write(ragged(i))
                    file.flush()
                    os.fsync(file.fileno())
            def stored(): nbpar.map(ragged, range(2048), to="out")
            """
        )
        rounds, growth = [], 0.0
        for _ in range(3):
            plain = kernel.eval("seconds = timed(plain); os.remove('plain'); os.sync(); seconds")
            with PeakPrivate(kernel) as memory:
                ours = kernel.eval("timed(stored)")
            again = kernel.eval("seconds = timed(stored); shutil.rmtree('out'); os.sync(); seconds")
            rounds.append((plain, ours, again))
            growth = max(growth, memory.growth)
    print(
        "  rounds: " + ", ".join(f"{ours:.2f} s against {plain:.2f} s" for plain, ours, _ in rounds)
    )
    plain, ours, again = map(statistics.median, zip(*rounds, strict=True))
    print(f"  the same call again, which checks every record, takes {again:.1f} s")
    report(f"{plain / ours:.0%} of the plain speed, both with fsync", "70%", plain / ours >= 0.7)
    report(f"private memory grows by {growth:.0f} MiB", "300 MiB", growth < 300)


def growth(start: str) -> None:
    print("growth: small dicts, from 100,000 to 1,000,000")
    steps = {
        "share": "nbpar.share(record(i) for i in range({}))",
        "write": "nbpar.map(record, range({}), to='out')",
        "again": "nbpar.map(record, range({}), to='out')",
        "load": "nbpar.load('out')",
        "read": "sum(1 for _ in nbpar.load('out'))",
    }
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    for count in (100_000, 1_000_000):
        with fresh_kernel(start, PRELUDE) as kernel:
            for name, code in steps.items():
                with PeakPrivate(kernel) as memory:
                    seconds = kernel.eval(f"timed(lambda: {code.format(count)})")
                found[name].append((seconds, memory.growth))
    for name, ((short, little), (long, much)) in found.items():
        # Below a few MiB, growth is the allocator's noise.
        linear = long / short <= 12 and much <= 12 * max(little, 4)
        figures = (
            f"{short:.2f} to {long:.2f} s ({long / short:.1f}x), {little:.0f} to {much:.0f} MiB"
        )
        report(f"{name:<6}{figures}", "linear (12x at most)", linear)


def main(start: str, _rounds: int) -> None:
    for case in (records, warm, write, growth):
        case(start)
