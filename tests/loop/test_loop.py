"""These tests check `--loop` with the rest of nbpar: flags, failures, output and messages."""

import re

import pytest
from support import marks

pytestmark = pytest.mark.once

WORK = "def work(x):\n    return 12 // (x - 7)"


@pytest.mark.cluster_sample
def test_the_work_is_in_the_workers_and_the_effects_are_in_the_notebook(nb):
    reply = nb.run("""
        %%nbpar --loop
        workers, here = set(), set()
        def pid_if(_): return os.getpid()
        for x in range(8):
            workers.add(os.getpid())
            here.add(pid_if(here))
        os.getpid() in workers, here == {os.getpid()}
    """)
    assert reply.result == (False, True)
    assert re.fullmatch(
        r"nbpar: 8 iterations ran in [12] workers?; the notebook finished lines 5-6 .*\n",
        reply.stderr,
    )


def test_iterations_overlap(nb):
    reply = nb.run("""
        %%nbpar --loop --quiet --timeout 20
        def meet(me):
            open(str(me), "w").close()
            while not os.path.exists(str(1 - me)):
                time.sleep(0.005)
            return me
        [meet(me) for me in range(2)]
    """)
    assert (reply.result, reply.stderr) == ([0, 1], "")


@pytest.mark.cluster_sample
def test_only_the_last_temporary_travels(nb):
    nb.run("""
        class Big:
            def __reduce__(self):
                with open("trips", "a") as file:
                    file.write("x")
                return Big, ()
    """)
    nb.run("%%nbpar --loop\nout = []\nfor x in range(200):\n    big = Big()\n    out.append(x)")
    assert nb.eval("type(big) is Big, len(open('trips').read()) <= 2") == (True, True)


def test_an_error_shows_the_users_lines(nb):
    nb.run(WORK)
    cell = "%%nbpar --loop\nout = []\nfor x in range(5, 20):\n    y = work(x)\n    out.append(y)"
    reply = nb.fail(cell, "ZeroDivisionError")
    assert re.search(r"-> 4 +y = work\(x\)", reply.traceback)
    assert "Raised on item 2 (7)." in reply.traceback
    assert nb.eval("out, x, y") == ([-6, -12], 7, -12)
    cell = "%%nbpar --loop\nout = [0]\nfor x in range(5):\n    out[x] = work(x)"
    reply = nb.fail(cell, "IndexError")
    assert re.search(r"-> 4 +out\[x\] = work\(x\)", reply.traceback)
    assert "__" not in reply.traceback


def test_a_crash_and_a_timeout_leave_the_iterations_before(nb):
    cell = "%%nbpar --loop {}\nout = []\nfor p in 'abcd':\n    p == 'c' and {}\n    out.append(p)"
    for flags, fault, error in [
        ("", "os._exit(3)", "WorkerDied"),
        ("--timeout 0.4", "time.sleep(60)", "TaskTimeout"),
    ]:
        reply = nb.fail(cell.format(flags, fault), error)
        assert "item 2 ('c')" in reply.message
        assert "first 2 iterations took effect" in reply.traceback
        assert nb.eval("out, p") == (["a", "b"], "b")


@pytest.mark.full
def test_a_guard_stops_a_loop_before_any_iteration_has_taken_effect(nb):
    cell = """
        %%nbpar --loop -n 1 --max-memory 300MB
        for item in ([] for _ in range(2)):
            for _ in range(60):
                held = (b"x" * (10 << 20), time.sleep(0.05))
                item.append(held)
    """
    reply = nb.fail(cell, "MemoryLimitError")
    assert "None of the loop's iterations took effect" in reply.traceback


@marks.posix
def test_output_is_live_and_an_interrupt_keeps_what_took_effect(nb):
    nb.start("""
        %%nbpar --loop
        out = []
        for x in range(10**6):
            time.sleep(0.02)
            out.append(x)
            print(x)
    """)
    nb.listen(lambda reply: "3\n" in reply.stdout)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert nb.eval("len(out) > 3 and out == list(range(len(out)))")


def test_a_break_does_not_wait_for_ever_for_what_ran_ahead(nb):
    reply = nb.run("""
        %%nbpar --loop
        out = []
        for x in range(4):
            time.sleep(600 * (x > 0))
            out.append(x)
            if out:
                break
        out, x
    """)
    assert reply.result == ([0], 0)


def test_a_late_change_finishes_in_the_notebook(nb):
    nb.run("""
        log = []
        def step(x):
            time.sleep(0.3 * (x < 4))
            if x == 9:
                log.append(x)
            return x
    """)
    reply = nb.run("%%nbpar --loop -q\nout = []\nfor x in range(12):\n    out.append(step(x))")
    assert re.search(r"From iteration \d on, the loop is not parallel.*`log`", reply.stderr)
    assert nb.eval("out, log") == (list(range(12)), [9])


@pytest.mark.cluster_sample
def test_a_seed_gives_the_same_draws_for_any_number_of_workers(nb):
    nb.run("import random\nrng = random.Random(0)")
    cell = "%%nbpar --loop --seed 3 -n {}\n[(rng.random(), random.random()) for _ in range(6)]"
    draws = [nb.eval(cell.format(workers)) for workers in (0, 1, 2)]
    assert draws[0] == draws[1] == draws[2]
    assert len({number for pair in draws[0] for number in pair}) == 12


def test_prints_displays_and_logs_keep_their_order(nb):
    nb.run("""
        import logging
        from IPython.display import HTML, display
        logging.getLogger("order").handlers[:] = [logging.StreamHandler(sys.stdout)]
    """)
    reply = nb.run("""
        %%nbpar --loop --quiet
        for x in range(3):
            time.sleep(0.1 * (x == 0))
            print("a", x)
            logging.getLogger("order").warning("b %d", x)
            display(HTML(f"<b>{x}</b>"))
    """)
    nb.run("logging.getLogger('order').handlers.clear()")
    assert reply.stdout == "".join(f"a {x}\nb {x}\n" for x in range(3))
    shown = [data["text/html"] for data in reply.displays if "text/html" in data]
    assert shown == [f"<b>{x}</b>" for x in range(3)]


def test_state_in_the_users_modules(nb, tmp_path, start):
    name = f"settings_{start}"
    (tmp_path / f"{name}.py").write_text(
        "LR, PARAMS, CALLS = 0, {}, []\n"
        "def rate():\n    return LR + PARAMS.get('lr', 0)\n"
        "def counted(x):\n    CALLS.append(x)\n    return x\n"
    )
    nb.run(f"import {name} as config\nfrom {name} import PARAMS, rate, counted\nout = []")
    for change in ("config.LR = x", "PARAMS['lr'] = x"):
        cell = f"%%nbpar --loop\nfor x in range(3):\n    {change}\n    out.append(rate())"
        assert "`rate()` depends on `rate`" in nb.fail(cell, "LoopError").message
    reply = nb.run("%%nbpar --loop\nfor x in range(3):\n    out.append(counted(x))")
    assert f"`{name}.CALLS` changed in the workers only" in reply.stderr
    assert nb.eval("out") == [0, 1, 2]


def test_misuse_says_what_to_write(nb):
    for cell, advice in [
        ("--loop\nx = 1", "needs a `for` loop"),
        ("--resume\nfor a in 'x': pass", "--resume goes with --loop"),
        ("--loop --retries two\nfor a in 'x': pass", "as in --retries 2"),
        ("--loop --errors skip\nfor a in 'x': pass", "must be raise or collect"),
        ("--loop\nwhile False: pass", "`while` loop has no items"),
        ("--loop\ndef f():\n    for a in 'x': pass", "Inside a function, call nbpar.map"),
        ("--loop --out a\nfor a in 'x': pass", "takes no --out"),
        ("--private a\nfor a in 'x': pass", "--private goes with --loop"),
        ("--loop --private modle\nfor a in 'x': pass", "has no `modle`"),
        ("--loop --private a.b\nfor a in 'x': pass", "--private takes names"),
    ]:
        assert advice in nb.fail(f"%%nbpar {cell}", "UsageError").stderr
    assert "not iterable" in nb.fail("%%nbpar --loop\nfor a in 5: pass", "TypeError").message


def test_a_loop_holds_on_to_nothing(nb):
    nb.run("""
        import gc, weakref
        class Item: pass
        items = [Item() for _ in range(4)]
        alive = weakref.WeakSet(items)
    """)
    nb.run("%%nbpar --loop\nn = 0\nfor item in items:\n    n += len(vars(item)) + len(items)")
    # The monitor's thread holds a run until its current sample is done.
    left = """
        gc.disable(); del items, item; deadline = time.monotonic() + 5
        while len(alive) and time.monotonic() < deadline: time.sleep(0.01)
        left = len(alive); gc.enable(); left
        """
    assert nb.eval(left) == 0


def test_an_undone_loop_names_what_stays(nb):
    nb.run("base, current, log = [1], [], open('log', 'w')")
    cell = """
        %%nbpar --loop
        for x in range(8):
            current.append(pow(len(base), 2))
            log.write("x")
            if x == 3:
                current = base
    """
    assert "were undone, except for those on `log`." in nb.fail(cell, "LoopError").message
    assert nb.eval("base, current, log.close()") == ([1], [], None)


FILES = """
    from pathlib import Path
    def meet(x):
        Path(f"{tag} {os.getpid()}").touch()
        while len([*Path().glob(f"{tag} *")]) < 2:
            time.sleep(0.005)
    def load(name="state"): return int(Path(name).read_text() or 0)
    def save(x, name="state", mode="w"):
        with open(name, mode) as file:
            file.write(str(x))
    tag, out = time.time_ns(), []
    save(0), save(0, "step0"), save(0, "cached"), save(0, "memos")
"""


@pytest.mark.parametrize(
    ("body", "file"),
    [
        ("save(load(f'step{x}') + 1, f'step{x + 1}')", "step"),
        ("save(x); out.append(load())", "state"),
        ("save(x, 'memos'); out.append(load('memos'))", "memos"),
        ("with open('state', 'w') as file: file.write(str(x))\n    out.append(load())", "state"),
        ("print(x, file=held, flush=True); out.append(load('held'))", "held"),
    ],
    ids=["chain", "scratch", "not a cache", "written in the notebook", "held open"],
)
def test_a_file_that_iterations_share_is_refused(nb, body, file):
    nb.run(FILES)
    nb.run("held = open('held', 'w')")
    cell = f"%%nbpar --loop --timeout 60\nfor x in range(6):\n    meet(x)\n    {body}"
    assert f"share the file `{file}" in nb.fail(cell, "LoopError").message
    assert nb.eval("out, held.close(), type(__import__('io').open) is type(len)") == (
        [],
        None,
        True,
    )


def test_logs_caches_and_devices_may_be_shared(nb):
    nb.run(FILES)
    reply = nb.run("""
        %%nbpar --loop --timeout 60
        for x in range(6):
            meet(x), save(x, "log", "a"), save(0, "cached"), save(x, os.devnull)
            out.append(load() + load("cached"))
        out
    """)
    assert reply.result == [0] * 6
    assert "the workers appended to `log` out of order" in reply.stderr
    assert "the workers shared `cached` out of turn" in reply.stderr


def test_magics_run_around_the_loop_and_not_in_it(nb):
    reply = nb.run("""
        %%nbpar --loop
        here = %pwd
        out = [pow(x, 2) for x in range(4)]
        names = %who_ls list
        out, here == os.getcwd(), "out" in names
    """)
    assert reply.result == ([0, 1, 4, 9], True, True)
    assert "4 iterations ran in" in reply.stderr
    cell = "%%nbpar --loop\nfor x in range(4):\n    !echo $x"
    assert "line 3 (!echo $x): magics" in nb.fail(cell, "UsageError").stderr


def test_a_cell_that_is_run_again_sees_the_notebook_as_it_is_then(nb):
    cell = "%%nbpar --loop\nfor x in range(4):\n    out.append(len(other))\nout"
    nb.run("out, other = [], []")
    assert nb.eval(cell) == [0, 0, 0, 0]
    nb.run("out = other = []")
    assert nb.eval(cell) == [0, 1, 2, 3]


@marks.torch
@pytest.mark.full
def test_a_training_loop_is_not_advised_to_make_its_optimizer_private(nb):
    nb.run(
        "import torch\nnet = torch.nn.Linear(1, 1); opt = torch.optim.SGD(net.parameters(), 0.1)"
    )
    cell = "%%nbpar --loop\nfor x in torch.ones(4, 1):\n  opt.zero_grad()\n  net(x).sum().backward()\n  opt.step()"
    assert "--private" not in nb.fail(cell, "LoopError").message


@marks.needs("sklearn")
@pytest.mark.full
def test_a_librarys_bookkeeping_gets_the_advice_that_works(nb):
    nb.run("""
        from sklearn.feature_extraction.text import TfidfVectorizer
        texts = ["red fox", "blue fox", "red hen"]
        words = TfidfVectorizer(stop_words="english").fit(texts)
        """)
    cell = "[words.transform([text]).nnz for text in texts]"
    assert "add --private words" in nb.fail(f"%%nbpar --loop\n{cell}", "LoopError").message
    assert nb.eval(f"%%nbpar --loop --private words\n{cell}") == nb.eval(cell)


@marks.needs("scipy")
@pytest.mark.full
def test_an_object_that_makes_new_arrays_for_each_pickle_has_not_changed(nb):
    nb.run("import numpy as np, scipy.spatial\npoints = np.arange(3000.0).reshape(-1, 3)")
    nb.run("tree = scipy.spatial.KDTree(points)")
    reply = nb.run("%%nbpar --loop\n[int(tree.query(point)[1]) for point in points[:6]]")
    assert reply.result == list(range(6))
    assert re.fullmatch(r"nbpar: 6 iterations ran in [12] workers?\.\n", reply.stderr)


@marks.needs("tqdm")
def test_a_named_progress_bar_that_the_body_updates(nb):
    nb.run("from tqdm import tqdm\nbar, out = tqdm(range(5)), []")
    nb.run("%%nbpar --loop\nfor i in bar:\n  v = abs(i)\n  bar.set_postfix(v=v)\n  out.append(v)")
    assert nb.eval("out, bar.postfix") == ([0, 1, 2, 3, 4], "v=4")


@marks.needs("numpy")
def test_a_generator_in_np_array_is_read_as_a_list(nb):
    reply = nb.run(
        "%%nbpar --loop\nimport numpy as np\nnp.array(pow(x, 2) for x in range(4)).tolist()"
    )
    assert reply.result == [0, 1, 4, 9]
    assert "`array` needs a list" in reply.stderr


def test_a_cell_with_no_work_says_so(nb):
    reply = nb.run("%%nbpar --loop\nfor a in 'xy': print(a)\nfor b in 'z': print(b)")
    assert (reply.stdout, "nothing in this cell was split" in reply.stderr) == ("x\ny\nz\n", True)


def test_a_seeded_notebook_repeats_although_a_loop_starts_again(nb):
    nb.run(
        "import random\nscratch = [0]\ndef draw(x):\n    scratch[0] = x\n    return random.random()"
    )
    cell = "%%nbpar --loop -n {}\nrandom.seed(0)\n[draw(x) for x in range(6)], random.random()"
    first, second = (nb.eval(cell.format(workers)) for workers in (1, 2))
    assert first == second
    assert len(set(first[0])) == 6


def test_with_a_seed_no_two_runs_in_a_cell_draw_the_same_numbers(nb):
    nb.run("import random\ndef draw(): return random.random()")
    cell = """
        %%nbpar --loop --seed 3
        out = [draw() for _ in range(3)]
        while len(out) < 9:
            out += [draw() for _ in range(3)]
        out
    """
    assert len(set(first := nb.eval(cell))) == 9
    assert nb.eval(cell) == first


@pytest.mark.once
def test_an_inner_loop_finds_out_only_once_how_it_can_be_split(nb):
    nb.run("""
        from nbpar.notebook.loop.kernel.loop_runner import LoopRunner
        runs, execute = [], LoopRunner.execute
        LoopRunner.execute = lambda runner: runs.append(1) or execute(runner)
        box = {"x": 0}
        def work(x):
            box["x"] = x
            return box["x"] * 2
        """)
    cell = "%%nbpar --loop\nwhile len(out) < rounds:\n    out.append([work(x) for x in range(4)])"
    counts = []
    try:
        for rounds in (1, 4):
            nb.run(f"out, rounds = [], {rounds}; runs.clear()")
            nb.run(cell)
            counts.append(nb.eval("len(runs)"))
    finally:
        nb.run("LoopRunner.execute = execute")
    assert counts[0] > 1
    assert counts[1] == counts[0] + 3
    assert nb.eval("out, box") == ([[0, 2, 4, 6]] * 4, {"x": 3})
