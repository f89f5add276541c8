"""This benchmark times `on=client` against plain `scatter` and `client.map`, on one warm cluster.

It is the tests' `LocalCluster`, whose two Dask workers count as two hosts, so that both sides
send the data twice. A round is the mean of both orders, each with new data: Dask is three times
as fast straight after its own last call.
"""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from kernels import fresh_kernel
from targets import verdict

# isort: split
from support.dask_cluster import DaskCluster

TARGET = 1.2
SETUP = """
    import time, numpy as np, nbpar
    from distributed import Client
    client = Client({address!r})

    def coarse(i):
        return sum(n * i % 7 for n in range(1_500_000))
    def energy(i, data):
        return float(np.square(data[i]).sum())

    def ours(data):
        if data is None:
            return nbpar.map(coarse, range(32), on=client, quiet=True)
        return nbpar.map(lambda i: energy(i, data), range(32), on=client, quiet=True)
    def theirs(data):
        if data is None:
            return client.gather(client.map(coarse, range(32), pure=False))
        there = client.scatter(data, broadcast=True, hash=False)
        return client.gather(client.map(energy, range(32), data=there, pure=False))

    def race(rows, turn):
        seconds = {{ours: 0, theirs: 0}}
        for half, sides in enumerate([(ours, theirs), (theirs, ours)]):
            data = np.random.default_rng([turn, half]).random((32, rows)) if rows else None
            answers = []
            for side in sides:
                time.sleep(0.5)  # for the other side to free what it sent
                began = time.perf_counter()
                answers.append(side(data))
                seconds[side] += (time.perf_counter() - began) / 2
            assert np.allclose(*answers)
        return seconds[ours], seconds[theirs]
"""
CASES = {"32 coarse items": 0, "32 items of a new 256 MiB array": 1 << 20}


def main(start: str, rounds: int) -> None:
    print("\ncluster: nbpar's time as a multiple of Dask's own scatter and map")
    with tempfile.TemporaryDirectory() as folder:
        cluster = DaskCluster(Path(folder))
        try:
            with fresh_kernel(start) as kernel:
                kernel.run(SETUP.format(address=cluster.address))
                kernel.run("race(8, 0);")
                for name, rows in CASES.items():
                    report(name, [kernel.eval(f"race({rows}, {turn})") for turn in range(rounds)])
        finally:
            cluster.close()


def report(name: str, times: list[tuple[float, float]]) -> None:
    ratios = [ours / theirs for ours, theirs in times]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    ratio = statistics.median(ratios)
    print(
        f"  {name}: {ours:.2f} s against {theirs:.2f} s, {ratio:.2f}x ({min(ratios):.2f} to "
        f"{max(ratios):.2f}); {verdict(f'{TARGET}x', ratio <= TARGET)}"
    )
