"""These tests check the workers that are started ahead of need, where there is no template."""

from types import SimpleNamespace

import pytest
from support import marks
from support.kernel import Kernel, running, wait_until

from nbpar import system
from nbpar.runtime.common.options import DEFAULTS, Options
from nbpar.runtime.pool import spares


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path, {"NBPAR_START": "spawn"})
    yield kernel
    kernel.close()


def spare_pids(kernel, count):
    code = (
        "[w.child.pid for w in nbpar.runtime.pool.local.POOL.idle if w.is_unused and w.child.pid]"
    )
    return wait_until(lambda: len(pids := kernel.eval(code)) == count and pids)


@marks.pandas
@pytest.mark.full
def test_spares_import_the_notebooks_library_serve_runs_and_processes_and_end_when_idle(kernel):
    kernel.run("import os, sys, time; nbpar.configure(workers=2);")
    assert kernel.descendants() == []
    kernel.run("import pandas")
    pids = spare_pids(kernel, 2)
    # A worker imports ahead only while it is left alone.
    probe = "time.sleep(0.5); sorted(nbpar.spawn(lambda _: (os.getpid(), 'pandas' in sys.modules)))"
    wait_until(lambda: kernel.eval(probe) == [(pid, True) for pid in sorted(pids)], 60)

    start = "p = nbpar.get_context().Process(target=int); p.start(); pid = p.pid; p.join(); pid"
    assert kernel.eval(start) not in pids
    assert spare_pids(kernel, 1) == [kernel.eval(start)]

    family = kernel.descendants()
    kernel.run("nbpar.configure(idle_timeout=0.5);")
    wait_until(lambda: not running(family))
    kernel.run("pass")
    assert kernel.descendants() == []


@pytest.mark.parametrize(("free_mib", "have", "started", "ended"), [(20_000, 0, 8, 0), (3100, 0, 3, 0), (500, 0, 0, 0), (500, 3, 0, 2)])  # fmt: skip
def test_spares_take_at_most_a_quarter_of_the_free_memory(
    monkeypatch, free_mib, have, started, ended
):
    monkeypatch.setattr(system, "memory", lambda: SimpleNamespace(spare=free_mib << 20))
    monkeypatch.setattr(DEFAULTS, "options", Options(workers=8))
    idle = [SimpleNamespace(is_unused=True, libraries={"torch"}) for _ in range(have)]
    policy = spares.Spares()
    policy.expects_runs = True
    plan = policy.plan(idle, 0, ["torch"])
    assert (plan.to_start, len(plan.to_end)) == (started, ended)
    assert policy.plan([], 0, ["numpy"]).to_start == 0
