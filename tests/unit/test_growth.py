"""These tests give the memory guard made-up samples, and check what it blames."""

from types import SimpleNamespace

import pytest

from nbpar import system
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.status_page import Stage
from nbpar.runtime.monitor import growth, guards
from nbpar.runtime.pool.guarded import Culprit
from nbpar.watch.sampler import Sample

MIB = 1 << 20
KERNEL, WORKERS = 1, (2, 3)


class Machine:
    """This is a machine of 4,000 MiB, with a kernel and a run of two busy workers."""

    def __init__(self, monkeypatch):
        self.now, self.results = 0.0, 0
        status = SimpleNamespace(stage=Stage.RUNNING)
        self.workers = [
            SimpleNamespace(child=SimpleNamespace(pid=pid), status=status, private_before=0)
            for pid in WORKERS
        ]
        pool = SimpleNamespace(helper_pids=tuple, workers=self.workers.copy, leased=self.workers)
        for module in (growth, guards):
            monkeypatch.setattr(module, "POOL", pool)
        monkeypatch.setattr(growth, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(growth, "SEGMENT_CACHE", SimpleNamespace(sizes=list))
        self.growth = growth.RunGrowth()
        self.run = SimpleNamespace(
            options=Options(),
            done=0,
            local_workers=lambda: dict(enumerate(self.workers)),
            shared_bytes=int,
            result_bytes=lambda: self.results,
        )

    def look(self, *, kernel=100, workers=(15, 15), others=500, results=0, after=2.0):
        """Show the guard these MiB, so many seconds on, and return the breach if there is one."""
        self.now, self.results = self.now + after, results * MIB
        sizes = dict(zip((KERNEL, *WORKERS), (kernel, *workers), strict=True))
        sample = Sample(
            SimpleNamespace(root=KERNEL, below=list),
            {pid: SimpleNamespace(private_bytes=size * MIB) for pid, size in sizes.items()},
            {pid: (size * MIB, 0) for pid, size in sizes.items()},
        )
        memory = system.Memory(4000 * MIB, (sum(sizes.values()) + others) * MIB, "machine")
        self.growth.update(self.run, sample, memory)
        return self.growth.breach(self.run, sample, memory) if memory.spare < 0 else None


@pytest.mark.parametrize(
    ("before", "after", "culprit", "rank"),
    [
        ({}, {"workers": (15, 3300)}, Culprit.WORKER, 1),
        ({}, {"workers": (1200, 1100), "kernel": 1100}, Culprit.WORKER, 0),
        ({}, {"kernel": 3300}, Culprit.KERNEL, None),
        ({}, {"kernel": 3300, "results": 900}, Culprit.RESULTS, None),
        ({}, {"kernel": 3300, "results": 1}, Culprit.KERNEL, None),
        ({}, {"workers": (200, 200), "others": 3400}, Culprit.OTHER_PROGRAMS, None),
        ({"others": 3650}, {"workers": (40, 40), "others": 3650}, Culprit.OTHER_PROGRAMS, None),
        ({"kernel": 3250}, {"workers": (40, 40), "kernel": 3250}, Culprit.KERNEL, None),
        ({"others": 3000}, {"workers": (800, 15), "others": 3000}, Culprit.WORKER, 0),
    ],
)
def test_what_took_the_memory_is_blamed(monkeypatch, before, after, culprit, rank):
    machine = Machine(monkeypatch)
    assert machine.look(**before) is None
    breach = machine.look(**after)
    assert (breach.culprit, breach.rank) == (culprit, rank)


def test_the_memory_of_a_worker_that_was_just_killed_is_not_another_programs(monkeypatch):
    machine = Machine(monkeypatch)
    machine.look()
    assert machine.look(workers=(3000, 300)).rank == 0
    assert machine.look(workers=(0, 300), others=3500, after=0.1) is None


def test_the_kernels_growth_is_not_put_on_a_paused_run(monkeypatch):
    machine = Machine(monkeypatch)
    machine.look()
    machine.workers[0].status.stage = Stage.IDLE
    machine.look(kernel=3300, after=60)
    assert machine.growth.total == 30 * MIB
