"""This benchmark times spawned workers, as Windows and macOS have them, once spares are ready."""

from __future__ import annotations

import statistics

from kernels import fresh_kernel
from rounds import ratio
from targets import verdict

from tools import TOOLS

_FIRST = """
def work(i): return torch.full((8,), i).sum().item()
time.sleep(8)
began = time.perf_counter()
assert pmap(work, range(WORKERS)) == [8 * i for i in range(WORKERS)]
time.perf_counter() - began
"""
_LOADER = """
from torch.utils.data import DataLoader, TensorDataset
dataset = TensorDataset(torch.rand(1024, 3, 64, 64))
def epoch(context, pause):
    began = time.perf_counter()
    loader = DataLoader(dataset, 64, num_workers=2, multiprocessing_context=context)
    assert sum(len(batch) for batch, in loader) == len(dataset)
    seconds = time.perf_counter() - began
    time.sleep(pause)
    return seconds
"""


def main(_start: str, rounds: int) -> None:
    print("\nportable: spawned workers")
    firsts: dict[str, list[float]] = {"nbpar": [], "loky": []}
    ours, forks = list[float](), list[float]()
    for _ in range(rounds):
        for tool, seconds in firsts.items():
            with fresh_kernel("spawn", "import time, torch\nWORKERS = 4", TOOLS[tool]) as kernel:
                seconds.append(kernel.eval(_FIRST))
                if tool == "nbpar":
                    kernel.run(_LOADER)
                    ours += kernel.eval("[epoch(nbpar.get_context(), 5) for _ in range(3)]")[1:]
                    forks += kernel.eval("[epoch('fork', 0.2) for _ in range(3)]")[1:]
    found, text = ratio(*firsts.values())
    first, outcome = statistics.median(firsts["nbpar"]), verdict("0.1x", found <= 0.1)
    print(f"  first call with torch, 8 s after loading: {first:.3f} s, {text} loky's; {outcome}")
    found, text = ratio(ours, forks)
    epoch, outcome = statistics.median(ours), verdict("2x", found <= 2)
    print(f"  an epoch over 48 MiB, 5 s after the last: {epoch:.3f} s, {text} fork's; {outcome}")
