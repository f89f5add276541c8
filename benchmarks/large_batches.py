"""These benchmarks time a loader with large batches, and one pass over a very large array."""

from __future__ import annotations

import contextlib
import statistics

from kernels import fresh_kernel
from rounds import ratio
from targets import verdict

_IMAGES = """
import time, torch, nbpar
from torch.utils.data import DataLoader, Dataset
class Images(Dataset):
    def __init__(self): self.pixels = torch.randint(0, 255, (200, 3, 224, 224), dtype=torch.uint8)
    def __len__(self): return 2560
    def __getitem__(self, i): return self.pixels[i % 200].float().div_(255), i
dataset = Images()
def epoch(context):
    began = time.perf_counter()
    for images, _ in DataLoader(dataset, 64, num_workers=2, multiprocessing_context=context):
        images[:, :, ::16].sum()
    return time.perf_counter() - began
torch.set_num_threads(1)
"""
_ARRAY = """
import mmap, os, time, numpy as np, nbpar
nbpar.map(lambda _: time.sleep(0.3) or np.ones(1), range(2), workers=2)
def total(row): return time.time(), float(row.sum())
def timed(call):
    global big
    big = None
    big = np.ones((2048, 2**17))
    began = time.time()
    results = call()
    return min(results)[0] - began, time.time() - began
def fill():
    with open(os.memfd_create("bare"), "wb", buffering=0) as file:
        for part in np.split(big, 16):
            file.write(part)
        return [(time.time(), 0)]
"""
_PASSES = {
    "bare fill": "fill()",
    "serial": "[total(row) for row in big]",
    "rows as items": "nbpar.map(total, big, workers=2, quiet=True)",
    "read by index": "nbpar.map(lambda i: total(big[i]), range(2048), workers=2, quiet=True)",
}


def images(start: str, rounds: int) -> None:
    print("\nimages: an epoch of 40 batches of 64 float images of 3x224x224, with 2 workers")
    contexts = {"nbpar.get_context()": list[float](), "'fork'": list[float]()}
    with contextlib.ExitStack() as stack:
        kernels = {name: stack.enter_context(fresh_kernel(start, _IMAGES)) for name in contexts}
        for _ in range(2 * rounds + 1):
            for name, seconds in contexts.items():
                seconds.append(kernels[name].eval(f"epoch({name})"))
    ours, theirs = (seconds[1:] for seconds in contexts.values())
    found, text = ratio(ours, theirs)
    print(f"  {statistics.median(ours):.2f} s, {text} fork's; {verdict('0.8x', found <= 0.8)}")


def one_pass(start: str, rounds: int) -> None:
    print("\npass: one pass over a new 2 GiB array with 2 workers, beside filling shared memory")
    with fresh_kernel(start, _ARRAY) as kernel:
        runs = [
            [kernel.eval(f"timed(lambda: {c})") for c in _PASSES.values()] for _ in range(rounds)
        ]
    by_pass = [[*zip(*each, strict=True)] for each in zip(*runs, strict=True)]
    for name, (firsts, seconds) in zip(_PASSES, by_pass, strict=True):
        found, text = ratio(seconds, by_pass[0][1])
        line = f"  {name:<15}{statistics.median(seconds):.2f} s, {text}"
        if "nbpar" in _PASSES[name]:
            line += f"; {verdict('1.2x', found <= 1.2)}; first result after {statistics.median(firsts):.3f} s"
        print(line)
