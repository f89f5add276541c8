"""What release f333b78 offered: its stored results, its functions, and its magics and flags.

Programs and results from that release must work in every later one. Add to this file for a new
release, but never change what is here.
"""

import inspect
import re
import shutil
from pathlib import Path

import pytest
from support import marks
from support.adapter_table import has_version

import nbpar

pytestmark = pytest.mark.local("It pins the calls as they work with no cluster.")

HERE = Path(__file__).parent
RUN_OPTIONS = "workers timeout seed threads max_memory max_procs quiet"

KEYWORDS = {
    "map": f"fn {RUN_OPTIONS} on to if_changed errors retries",
    "imap": f"fn {RUN_OPTIONS} on errors retries",
    "spawn": f"fn {RUN_OPTIONS} on args ddp",
    "Executor": f"{RUN_OPTIONS} max_workers initializer initargs",
    "shard": "seq shuffle seed epoch even",
    "per_worker": "factory",
    "share": "obj",
    "load": "path",
}

OPTION_FLAGS = (
    "--workers -n --seed --timeout --threads --max-memory --max-procs --on --quiet -q --no-quiet"
)


@marks.torch
@marks.pandas
@pytest.mark.once
@pytest.mark.full
def test_stored_results_open_and_resume(script, tmp_path):
    stores = shutil.copytree(HERE / "stores", tmp_path / "stores")
    assert len(list(stores.iterdir())) == 7
    if not has_version("pandas", 3):  # An older pandas cannot read a frame that pandas 3 pickled.
        shutil.rmtree(stores / "own_classes")
    done = script((HERE / "stored_jobs.py").read_text("utf-8"), PYTHONUTF8="1")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == sorted(folder.name for folder in stores.iterdir())


@pytest.mark.parametrize("name", KEYWORDS)
def test_the_keywords_are_still_there(name):
    assert set(KEYWORDS[name].split()) <= set(inspect.signature(getattr(nbpar, name)).parameters)


def test_the_names_are_still_there():
    errors = [
        "ForkBombError",
        "LoopError",
        "MemoryLimitError",
        "TaskTimeout",
        "TransferError",
        "WorkerDied",
    ]
    others = ["NbparError", "configure", "get_context", "install", "shutdown", "stats", "uninstall"]
    imported = {}
    exec("from nbpar import *", imported)
    assert {*KEYWORDS, *errors, *others} <= imported.keys() & set(dir(nbpar))
    assert all(issubclass(imported[name], nbpar.NbparError) for name in errors)
    assert issubclass(nbpar.errors.NbparWarning, UserWarning)


@marks.pandas
@pytest.mark.once
def test_the_functions(nb):
    nb.run("import numpy as np, pandas as pd")
    calls = {
        "nbpar.map(divmod, [7, 9], [2, 4])": [(3, 1), (2, 1)],
        "list(nbpar.imap(divmod, [7, 9], [2, 4]))": [(3, 1), (2, 1)],
        "nbpar.map(lambda row: int(row.sum()), np.eye(2))": [1, 1],
        "nbpar.map(len, pd.Series(['a', 'bc']))": [1, 2],
        "nbpar.map(lambda pair: int(pair[0]), pd.DataFrame({'k': [5, 6]}).groupby('k'))": [5, 6],
        "type(nbpar.map(int, ['x'], errors='collect', retries=1)[0]).__name__": "ValueError",
        "nbpar.spawn(lambda rank, n: list(nbpar.shard(range(n))), args=(3,))": [[0, 1], [2]],
        "nbpar.map(lambda key, d=nbpar.share({'a': 1}): d[key], 'aa')": [1, 1],
        "nbpar.map(lambda n, held=nbpar.per_worker(list): len(held), [0])": [0],
        "nbpar.configure(idle_timeout=60)['idle_timeout']": 60,
    }
    assert {code: nb.eval(code) for code in calls} == calls
    assert set(f"{RUN_OPTIONS} on idle_timeout".split()) <= set(nb.eval("list(nbpar.configure())"))
    nb.fail("nbpar.map(int, ['1', 'x'], workers=1)", "ValueError")
    assert nb.eval("sys.last_value.partial") == {0: 1}

    nb.run("""
        with nbpar.Executor(max_workers=2) as executor, nbpar.get_context().Pool(2) as pool:
            answers = executor.submit(lambda: 4).result(), pool.apply(lambda n: n + 1, (4,))
            stats = nbpar.stats()
    """)
    assert nb.eval("answers") == (4, 5)
    fields = "kernel processes total_bytes limit_bytes free_bytes limited_by segments segment_bytes"
    fields += " dev_shm_bytes dev_shm_limit procs max_procs warnings"
    assert set(fields.split()) <= set(nb.eval("list(vars(stats))"))
    fields = "pid parent name state cpu_percent private_bytes shared_bytes fds fd_limit rank"
    assert set(fields.split()) <= set(nb.eval("list(vars(stats.processes[0]))"))


@pytest.mark.once
@pytest.mark.parametrize(
    ("magic", "flags"),
    [
        ("%%nbpar", f"{OPTION_FLAGS} --out -o --loop --private --ddp --keep"),
        ("%nbpar", f"{OPTION_FLAGS} --idle-timeout"),
    ],
)
def test_the_flags_are_in_the_help(nb, magic, flags):
    [page] = nb.run(f"{magic}?").payload
    assert set(flags.split()) <= set(re.findall(r"-[-\w]+", page["data"]["text/plain"]))


@pytest.mark.once
def test_the_cell_magic(nb):
    limits = "--seed 1 --timeout 60 --threads 1 --max-memory 4GB --max-procs 50 --on local"
    nb.run("count = 2")
    cell = f"%%nbpar --workers $count {limits} --no-quiet --out a,b@1\na = b = rank\nworld_size"
    assert nb.eval(cell) == [2, 2]
    assert nb.eval("a, b") == ([0, 1], 1)
    nb.run("%%nbpar -n {count - 2} -q -o c\nc = os.getpid()")
    assert nb.eval("c == [os.getpid()]")

    nb.run("%%nbpar --keep kept --quiet\nkept = rank + 10")
    assert nb.eval("%%nbpar\nkept") == [10, 11]
    nb.run("kept = None")

    nb.run("scratch = []\ndef use(n): scratch[:] = [n]; return scratch[0] * 2")
    nb.run("%%nbpar --loop --private scratch\nfound = []\nfor n in range(3): found.append(use(n))")
    assert nb.eval("found, n") == ([0, 2, 4], 2)


@marks.torch
@pytest.mark.once
def test_the_process_group(nb):
    nb.run("import torch.distributed as dist")
    assert nb.eval("%%nbpar --ddp\ndist.get_rank()") == [0, 1]
    assert nb.eval("nbpar.spawn(lambda rank: dist.get_world_size(), ddp=True)") == [2, 2]


@pytest.mark.once
def test_the_line_magic(new_kernel):
    kernel = new_kernel()
    assert re.search(r"--workers +2\n", kernel.run("%nbpar config -n 2 --idle-timeout 60").stdout)
    assert re.search(r"--workers +default", kernel.run("%nbpar config --workers default").stdout)
    assert "start method" in kernel.run("%nbpar").stdout
    assert "start method" in kernel.run("%nbpar status").stdout
    assert "nbpar top" in str(kernel.run("%nbpar top").displays)
    assert "round trip" in str(kernel.run("%nbpar doctor").displays)
    is_default = "import multiprocessing\nmultiprocessing.get_context() is nbpar.get_context()"
    assert kernel.eval(f"%nbpar install\n{is_default}")
    assert not kernel.eval(f"%nbpar uninstall\n{is_default}")
    kernel.run("nbpar.map(abs, [1, 2], workers=2)")
    assert "Stopped 2 workers" in kernel.run("%nbpar stop").stdout
    kernel.run("%unload_ext nbpar")
    kernel.fail("%nbpar status", "UsageError")
