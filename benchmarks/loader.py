"""This benchmark times a DataLoader epoch over a 192 MiB cell-defined dataset, with 4 workers."""

from __future__ import annotations

import statistics

from kernels import fresh_kernel
from targets import verdict

SETUP = """
    import time, warnings, torch
    from torch.utils.data import DataLoader, Dataset
    warnings.simplefilter("ignore")
    class Images(Dataset):
        def __init__(self): self.data = torch.rand(4096, 3, 64, 64)
        def __len__(self): return len(self.data)
        def __getitem__(self, i): return self.data[i].flip(-1), i
    dataset = Images()
    def epoch():
        began = time.perf_counter()
        loader = DataLoader(dataset, 64, shuffle=True, num_workers=4, multiprocessing_context=context)
        assert sum(len(labels) for _, labels in loader) == len(dataset)
        return time.perf_counter() - began
"""
#: Each entry says how to get a context, and how many epochs to run.
CONTEXTS = {
    "nbpar": ("import nbpar; context = nbpar.get_context()", 8),
    "fork": ("context = 'fork'", 8),
    "loky": ("import loky.backend; context = loky.backend.get_context('loky')", 2),
}


def main(start: str, rounds: int) -> None:
    print("\nloader: an epoch, from the second on")
    times: dict[str, list[float]] = {name: [] for name in CONTEXTS}
    for _ in range(rounds):
        for name, (context, epochs) in CONTEXTS.items():
            with fresh_kernel(start, SETUP) as kernel:
                times[name] += kernel.eval(f"{context}\n[epoch() for _ in range({epochs})]")[1:]
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in times.items():
        print(f"  {name:<8}{medians[name]:9.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")
    for peer, most in (("fork", 1.5), ("loky", 0.1)):
        ratio = medians["nbpar"] / medians[peer]
        print(f"  time {ratio:.3f}x {peer}; {verdict(f'{most}x', ratio <= most)}")
