"""These tests run stock multiprocessing code after `nbpar.install()`."""

import sys

import pytest
from support import first_cells, marks

pytestmark = pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")


@pytest.fixture
def nb(nb):
    nb.run(first_cells.MULTIPROCESSING)
    return nb


STOCK = {
    "Pool": "with mp.Pool(2) as p: got = p.map(probe, [1])",
    "imported earlier": "with Pool(2) as p: got = p.map(probe, [1])",
    "Process": "q = mp.Queue(); p = mp.Process(target=lambda: q.put([probe(1)])); p.start(); got = q.get(); p.join()",
    "executor": "with cf.ProcessPoolExecutor(2) as ex: got = list(ex.map(probe, [1]))",
    "spawn": "with mp.get_context('spawn').Pool(2) as p: got = p.map(probe, [1])",
    "set twice": "for _ in 'ab': mp.set_start_method('spawn')\nwith mp.Pool(2) as p: got = p.map(probe, [1])",
    "multiprocess": "import multiprocess\nwith multiprocess.Pool(2) as p: got = p.map(probe, [1])",
    "multiprocess's own classes": "import multiprocess.pool\nwith multiprocess.pool.Pool(2) as p: got = p.map(probe, [1])",
}
if sys.platform != "win32":
    STOCK["forkserver"] = "with mp.get_context('forkserver').Pool(2) as p: got = p.map(probe, [1])"
PROBE = "import multiprocessing as mp\nfrom multiprocessing import Pool\ndef probe(x): return x * K, 'nbpar.runtime.worker.main' in sys.modules"


@pytest.mark.parametrize(
    "way",
    [
        pytest.param(
            w, marks=marks.needs("multiprocess") if "import multiprocess" in STOCK[w] else ()
        )
        for w in STOCK
    ],
)
def test_stock_code_after_install(nb, way):
    nb.run(f"{PROBE}\n%nbpar install")
    assert nb.eval(f"{STOCK[way]}\ngot") == [(10, True)]


@marks.linux
@pytest.mark.once
def test_an_explicit_fork_is_honoured_and_watched(nb):
    nb.run(f"{PROBE}\n%nbpar install\nmp.set_start_method('fork')")
    cell = "with mp.Pool(1) as p: got = p.map(probe, [1]), p.apply(os.getpid) in [q.pid for q in nbpar.stats().processes]\ngot"
    assert nb.eval(cell) == ([(10, False)], True)
    cell = "nbpar.configure(max_procs=6)\nps = [mp.Process(target=time.sleep, args=(20,)) for _ in range(20)]\nfor p in ps: p.start()"
    nb.fail(cell, "ForkBombError")
    assert (
        nb.eval(
            "started = [p for p in ps if p.pid]; [p.kill() or p.join() for p in started]; len(started)"
        )
        == 6
    )


@pytest.mark.once
def test_loading_patches_nothing_and_uninstall_restores_everything(new_kernel):
    nb = new_kernel(load=False)
    nb.run(
        """
        import multiprocessing as mp, multiprocessing.pool, multiprocessing.managers, os, subprocess, sys
        from multiprocessing import Pool
        def state():
            holders = mp, mp.context, mp.context._default_context, mp.process.BaseProcess, mp.pool, mp.pool.Pool, os, subprocess.Popen
            named = [{k: v for k, v in vars(h).items() if not isinstance(v, type(os))} for h in holders]
            return named, dict(mp.context._concrete_contexts), list(sys.meta_path), Pool
        before = state()
        """
    )
    # Loading adds only the finder that registers the backend's name when joblib is imported.
    nb.run("%load_ext nbpar\nbefore[2].insert(0, sys.meta_path[0])")
    assert nb.eval("type(sys.meta_path[0]).__name__, state() == before") == ("ImportHook", True)
    assert nb.eval(
        "%nbpar install\n%nbpar install\nmp.set_start_method('spawn')\nstate() != before"
    )
    assert nb.eval("%nbpar uninstall\nstate() == before")


@pytest.mark.full
def test_it_is_always_on_inside_workers(nb):
    assert nb.eval(
        "%%nbpar -n 1\nimport multiprocessing as mp\nwith mp.Pool(1) as p: got = p.map(scale, [Point(1)])\ngot == [Point(10)]"
    ) == [True]
