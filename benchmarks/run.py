"""Measures nbpar beside its peers, each in a fresh real kernel, in interleaved rounds.

python benchmarks/run.py [--rounds N] [--start spawn] [case ...]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import threading
import time
from pathlib import Path

import loader
import psutil
import watching
from cases import CASES, PEERS, Case
from kernels import fresh_kernel

MIB = 1 << 20


def used_memory() -> int:
    """The machine's private and shared memory, so that data which is shared counts once."""
    if sys.platform != "linux":
        return psutil.virtual_memory().used
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(fields[f"{name}:"]) for name in ("AnonPages", "Shmem", "PageTables")) << 10


class PeakMemory:
    def __enter__(self) -> PeakMemory:
        self.before = self.peak = used_memory()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.02):
            self.peak = max(self.peak, used_memory())

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self.growth = max(self.peak, used_memory()) - self.before


def measure(case: Case, peer: str, start: str) -> tuple[float, float]:
    """Seconds for one call, and the peak growth of memory in MiB."""
    with fresh_kernel(start) as kernel:
        kernel.run(f"import time\n{case.imports}")
        if case.warm_up:
            kernel.run(PEERS[peer])
            kernel.run(case.warm_up)
        kernel.run(case.setup)
        time.sleep(0.3)
        with PeakMemory() as memory:
            if not case.warm_up:
                kernel.run(PEERS[peer])
            kernel.run(
                f"times = []\nfor _ in range({case.repeats}):\n  began = time.perf_counter()\n"
                f"  result = {case.call}\n  times.append(time.perf_counter() - began)"
            )
        kernel.run(f"assert {case.check}")
        return statistics.median(kernel.eval("times")), memory.growth / MIB


def report(name: str, case: Case, results: dict[str, list[tuple[float, float]]]) -> None:
    medians = {
        peer: [statistics.median(c) for c in zip(*rows, strict=True)]
        for peer, rows in results.items()
    }
    print(f"\n{name}: {case.title}")
    for peer, (seconds, memory) in medians.items():
        spread = sorted(seconds for seconds, _ in results[peer])
        print(
            f"  {peer:<8}{seconds:9.4f} s ({spread[0]:.4f} to {spread[-1]:.4f}) {memory:7.0f} MiB"
        )
    for column, against, most in case.targets:
        base = against if isinstance(against, int) else medians[against][column == "memory"]
        ratio = medians["nbpar"][column == "memory"] / base
        label = "the data" if isinstance(against, int) else against
        print(
            f"  {column} {ratio:.3f}x {label}; target {most}x: {'met' if ratio <= most else 'MISSED'}"
        )


def descriptors(start: str, _rounds: int) -> None:
    print("\ndescriptors: open in the kernel and in a worker, with 4 KiB tensors sent to all")
    with fresh_kernel(start) as kernel:
        kernel.run(
            "import nbpar, psutil, torch\ncount = lambda _: len(data) and psutil.Process().num_fds()"
        )
        counts = []
        for n in (10, 10, 20_000):
            kernel.run(f"data = [torch.ones(1024) for _ in range({n})]")
            counts.append(kernel.eval("max(nbpar.spawn(count, workers=4)), count(0)")[::-1])
    verdict = "met" if counts[1] == counts[2] else "MISSED"
    print(f"  10 tensors {counts[1]}, 20,000 tensors {counts[2]}; target equal: {verdict}")


def main() -> None:
    extras = {"descriptors": descriptors, "loader": loader.main, "watching": watching.main}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join([*CASES, *extras]))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--start", choices=["template", "spawn"], default="template")
    parser.add_argument("--only-nbpar", action="store_true", help="skip the peers, while tuning")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {*CASES, *extras}:
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in arguments.cases or [*CASES, *extras]:
        if name in extras:
            extras[name](arguments.start, arguments.rounds)
            continue
        case = CASES[name]._replace(targets=()) if arguments.only_nbpar else CASES[name]
        results = {peer: [] for peer in (["nbpar"] if arguments.only_nbpar else PEERS)}
        for _ in range(arguments.rounds):
            for peer, rows in results.items():
                rows.append(measure(case, peer, arguments.start))
        report(name, case, results)


if __name__ == "__main__":
    main()
