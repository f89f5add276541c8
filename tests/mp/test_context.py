"""nbpar.get_context(), nbpar.Executor and nbpar.install(), in a notebook."""

import glob
import os
import sys
import tempfile

import pytest
from support import marks
from support.kernel import running, wait_until

DEFINITIONS = """
    import concurrent.futures as cf, dataclasses, threading, numpy as np
    ctx = nbpar.get_context()
    K = 10
    @dataclasses.dataclass
    class Point:
        x: object
        def scaled(self): return self.x * K
    def scale(p): return Point(p.scaled())
    def crash_on(i): return os._exit(3) if i == 2 else i
"""


@pytest.fixture
def nb(nb):
    nb.run(DEFINITIONS)
    yield nb
    if not nb.busy:
        nb.run("nbpar.uninstall()")


def test_a_process_with_every_kind_of_shared_object(nb):
    reply = nb.run(
        """
        def work(inbox, outbox, end, go, lock, count, table):
            go.wait()
            with lock: count.value += 1
            table["seen"] = item = inbox.get()
            outbox.put(scale(item)); end.send(Point(np.ones(100_000)))
            print("done", flush=True); sys.exit(4)
        with ctx.Manager() as manager:
            ours, theirs = ctx.Pipe()
            args = ctx.JoinableQueue(), ctx.SimpleQueue(), theirs, ctx.Event(), ctx.Lock(), ctx.Value("i"), manager.dict()
            args[0].put(Point(2))
            process = ctx.Process(target=work, args=args, name="helper"); process.start()
            theirs.close(); alive = process.is_alive(); args[3].set()
            got = args[1].get() == Point(20), int(ours.recv().x.sum())
            process.join()
            try: ours.recv()
            except EOFError: facts = alive, *got, args[5].value, args[6]["seen"] == Point(2), process.exitcode
        facts
        """
    )
    assert reply.result == (True, True, 100_000, 1, True, 4)
    assert (reply.stdout, reply.stderr) == ("[helper] done\n", "")


@pytest.mark.once
def test_a_class_reaches_a_sibling_that_never_had_it(nb):
    nb.run("a, b = ctx.Queue(), ctx.Queue()")
    nb.run(
        "ps = [ctx.Process(target=f) for f in (lambda: a.put(Point(3)), lambda: b.put(a.get().scaled()))]"
    )
    assert (
        nb.eval("[p.start() for p in ps]; got = b.get(timeout=30); [p.join() for p in ps]; got")
        == 30
    )


@pytest.mark.parametrize(
    ("target", "code", "shown"),
    [
        ("lambda: 1 / 0", 1, "ZeroDivisionError"),
        pytest.param(
            "lambda: __import__('ctypes').string_at(8)", -11, "SIGSEGV", marks=marks.posix
        ),
        (
            "lambda bad=type('Bad', (), {'__reduce__': lambda _: (int, ('x',))})(): 0",
            1,
            "could not be rebuilt",
        ),
    ],
)
@pytest.mark.once
def test_a_childs_failure_appears_in_the_cell(nb, target, code, shown):
    reply = nb.run(f"p = ctx.Process(target={target}); p.start(); p.join(); p.exitcode")
    assert reply.result == code
    assert shown in reply.stderr


@pytest.mark.once
def test_start_and_put_raise_in_the_caller(nb):
    nb.run("lock = threading.Lock()")
    assert (
        "`lock`"
        in nb.fail("ctx.Process(target=print, args=(lock,)).start()", "TransferError").message
    )
    nb.run("q = ctx.Queue(1)")
    nb.fail("q.put(Point(lock))", "TransferError")
    assert nb.eval("q.put(1, timeout=5); q.get()") == 1


@pytest.mark.once
def test_processes_that_never_start_are_not_started_for_ever(nb):
    nb.run("class Bad:\n  def __reduce__(self): return int, ('x',)")
    cell = "for n in range(50): p = ctx.Process(target=id, args=(Bad(),)); p.start(); p.join()"
    assert "invalid literal" in nb.fail(cell, "ForkBombError").message
    assert nb.eval("n") <= 10


def test_terminate(nb):
    reply = nb.run(
        "p = ctx.Process(target=time.sleep, args=(60,)); p.start(); p.terminate(); p.join(); p.exitcode"
    )
    assert (reply.result, reply.stderr) == (-15, "")


@marks.posix
def test_an_interrupt_reaches_the_cells_processes(nb):
    nb.start("p = ctx.Process(target=lambda: print('up') or time.sleep(60)); p.start(); p.join()")
    nb.listen(lambda reply: reply.stdout)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert nb.eval("p.join(10); p.exitcode") == 1


def test_the_contexts_objects_work_in_a_rank_cell(nb):
    nb.run("count, q, manager = ctx.Value('i'), ctx.Queue(), ctx.Manager(); seen = manager.list()")
    reply = nb.run(
        "%%nbpar\nwith count.get_lock(): count.value += 1\nq.put(rank); seen.append(rank)"
    )
    assert reply.stderr == ""
    assert nb.eval(
        "count.value, sorted([q.get(timeout=9), q.get(timeout=9)]), sorted(seen), manager.shutdown()"
    ) == (2, [0, 1], [0, 1], None)


@marks.posix
@pytest.mark.once
def test_a_full_queue_holds_few_descriptors(nb):
    nb.run(
        "import psutil\nq = ctx.Queue(); before = psutil.Process().num_fds()\nfor i in range(400): q.put(np.full(30_000, i))"
    )
    assert nb.eval("psutil.Process().num_fds() - before") < 50
    assert nb.eval("[int(q.get()[-1]) for _ in range(400)]") == list(range(400))


def test_pool(nb):
    assert nb.eval(
        """
        with ctx.Pool(2) as pool:
            got = (
                pool.map(scale, map(Point, range(50))) == [Point(i * 10) for i in range(50)],
                pool.starmap(pow, [(2, 3)]), pool.apply(lambda: K), list(pool.imap(abs, [-1, -2])),
                sorted(pool.imap_unordered(abs, iter([-1, -2]), 2)), pool.apply_async(divmod, (7, 2)).get(30),
            )
        got
        """
    ) == (True, [8], 10, [1, 2], [1, 2], (3, 1))


@pytest.mark.once
def test_maxtasksperchild(nb):
    assert (
        nb.eval(
            "with ctx.Pool(1, maxtasksperchild=2) as pool: pids = pool.map(lambda _: os.getpid(), range(6), 1)\nlen(set(pids))"
        )
        == 3
    )


def test_a_pool_whose_worker_dies_raises_and_goes_on(nb):
    nb.run("pool = ctx.Pool(2)")
    for size, items in ((1, "2"), (3, "one of 3 items, from 0 to 2")):
        message = nb.fail(f"pool.map(crash_on, range(6), {size})", "WorkerDied").message
        assert "exited with code 3 on call" in message
        assert f"(crash_on on {items})" in message
    reply = nb.run("pool.map(print, ['later']); pool.close(); pool.join()")
    assert reply.stdout.endswith("] later\n")


@pytest.mark.once
@pytest.mark.parametrize(
    "make",
    [
        "import multiprocessing.pool\npool = multiprocessing.pool.Pool(2)",
        "from multiprocessing.pool import Pool\nclass Mine(Pool):\n  def __init__(self): super().__init__(2)\npool = Mine()",
        pytest.param(  # as pathos does
            "import multiprocess.pool\npool = multiprocess.pool.Pool(2)",
            marks=marks.needs("multiprocess"),
        ),
    ],
)
def test_the_stock_pool_classes_do_not_hang_when_a_worker_dies(nb, make):
    nb.run(f"%nbpar install\n{make}")
    assert "exited with code 3" in nb.fail("pool.map(crash_on, range(6))", "WorkerDied").message
    assert nb.eval("with pool: got = list(pool.imap(crash_on, [0, 1]))\ngot") == [0, 1]


@pytest.mark.once
def test_pools_that_start_workers_their_own_way_are_left_alone(nb):
    nb.run(
        """
        %nbpar install
        from multiprocessing.pool import Pool, ThreadPool
        class Named(Pool):
            Process = staticmethod(lambda ctx, **more: ctx.Process(**more, name="Process-own"))
        def who(): return __import__("multiprocessing").current_process().name
        """
    )
    assert nb.eval("with ThreadPool(1) as pool: got = pool.apply(os.getpid)\ngot == os.getpid()")
    assert nb.eval("with Named(1) as pool: got = pool.apply(who)\ngot") == "PoolWorker-own"


@pytest.mark.once
def test_a_pool_never_leaves_its_reader_waiting(nb):
    nb.run("class Quiet(Exception):\n  def __bool__(self): return False\ndef hush(): raise Quiet")
    nb.run("pool = ctx.Pool(1)")
    nb.fail("pool.apply_async(abs, [1], callback=lambda _: 1 / 0).get(30)", "ZeroDivisionError")
    nb.run("try: pool.apply(hush)\nexcept Quiet: pass\nelse: 1 / 0")
    nb.run("try: next(pool.imap(abs, iter(sys.exit, 0)))\nexcept SystemExit: pass\nelse: 1 / 0")
    nb.run("with pool: lazy = pool.imap(abs, iter(lambda: time.sleep(0.1) or 1, 0))")
    assert "terminated" in nb.fail("while True: lazy.next(30)", "NbparError").message


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "lost"),
    [
        ("pool.map(lambda i: seen.append(i), range(9))", "`seen`"),
        ("list(pool.imap(lambda i: i == 1 and seen.append(i), range(3)))", "`seen`"),
        ("pool.map(lambda i: table.put(i, 1), range(9))", "`table`"),
        ("pool.map(count, range(9))", "`total`"),
        ("ex.submit(list.append, seen, 1).result()", "`seen`"),
        ("list(ex.map(list.clear, [[1], [2]]))", "changed its items"),
        ("ex.submit(lambda xs: xs.append(1) or xs, seen).result()", None),
        ("pool.map(lambda i: cache.update({i: len(seen) + table[i]}), range(9))", None),
        ("pool.map(load, range(9), 1)", None),
    ],
)
def test_pools_and_executors_warn_of_lost_writes(nb, call, lost):
    nb.run(
        """
        seen, table, total, cache, model = [], np.zeros(100_000), 0, {}, None
        def count(_):
            global total
            total += 1
        def load(i):
            global model
            model = model or [0]
            model.append(i)
        """
    )
    made = (
        "ctx.Pool(2, lambda: cache.clear()) as pool" if "pool" in call else "nbpar.Executor() as ex"
    )
    stderr = nb.run(f"with {made}: {call}").stderr
    assert (stderr.count("NbparWarning"), stderr.count(lost)) == (1, 1) if lost else not stderr, (
        stderr
    )


MAKERS = [
    "nbpar.Executor(2, **options)",
    "cf.ProcessPoolExecutor(2, mp_context=ctx, **options)",
]


@pytest.mark.parametrize("make", MAKERS)
def test_executors_see_the_notebook_as_it_is_and_keep_what_the_initializer_set(nb, make):
    nb.run(
        f"""
        table, cache = None, {{}}
        def setup(n):
            global table
            table = cache["n"] = n
        def read(): return table, cache, K
        options = dict(initializer=setup, initargs=(7,))
        executor = {make}
        """
    )
    assert nb.eval("executor.submit(read).result()") == (7, {"n": 7}, 10)
    assert (
        nb.eval("K = 11\n[executor.submit(read).result() for _ in range(4)]")
        == [(7, {"n": 7}, 11)] * 4
    )
    assert nb.eval("list(executor.map(scale, [Point(1)])) == [Point(11)]")
    nb.fail("executor.submit(print, threading.Lock()).result()", "TransferError")
    nb.fail("executor.submit(scale, None).result()", "AttributeError")
    nb.run("executor.shutdown()")


def test_one_crash_fails_one_future(nb):
    nb.run(
        "with nbpar.Executor(2) as ex: futures = list(cf.as_completed([ex.submit(crash_on, i) for i in range(20)]))"
    )
    assert nb.eval("sorted(f.result() for f in futures if not f.exception())") == [
        i for i in range(20) if i != 2
    ]
    assert (
        "on call 2 (crash_on)"
        in nb.eval("[str(f.exception()) for f in futures if f.exception()]")[0]
    )


def test_executor_on_the_warm_workers_from_asyncio_and_threads(nb):
    warm = set(nb.eval("nbpar.spawn(lambda _: os.getpid())"))
    nb.run("import asyncio\nex = nbpar.Executor(2)")
    assert (
        set(
            nb.eval(
                "await asyncio.gather(*[asyncio.get_running_loop().run_in_executor(ex, os.getpid) for _ in range(9)])"
            )
        )
        <= warm
    )
    cell = "with cf.ThreadPoolExecutor(4) as t: got = list(t.map(lambda i: ex.submit(lambda: i * K).result(), range(40)))\ngot"
    assert nb.eval(cell) == [i * 10 for i in range(40)]
    nb.run("del ex")
    wait_until(lambda: "0 busy" in nb.run("%nbpar status").stdout)


@pytest.mark.once
def test_a_failing_initializer_fails_the_calls(nb):
    reply = nb.fail("with ctx.Pool(2, lambda: 1 / 0) as pool: pool.map(abs, [1])", "NbparError")
    assert "The initializer raised ZeroDivisionError" in reply.message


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
    assert nb.eval("%load_ext nbpar\nstate() == before")
    assert nb.eval(
        "%nbpar install\n%nbpar install\nmp.set_start_method('spawn')\nstate() != before"
    )
    assert nb.eval("%nbpar uninstall\nstate() == before")


def test_it_is_always_on_inside_workers(nb):
    assert nb.eval(
        "%%nbpar -n 1\nimport multiprocessing as mp\nwith mp.Pool(1) as p: got = p.map(scale, [Point(1)])\ngot == [Point(10)]"
    ) == [True]


def test_the_guards_cover_processes(nb):
    nb.run(
        "nbpar.configure(max_procs=4)\nps = [ctx.Process(target=time.sleep, args=(20,)) for _ in range(9)]"
    )
    nb.fail("for p in ps: p.start()", "ForkBombError")
    nb.run("for p in ps[:4]: p.kill(); p.join()\nnbpar.configure(max_memory='300MB')")
    nb.fail(
        "p = ctx.Process(target=lambda: [b'x' * (600 << 20), time.sleep(20)]); p.start(); p.join()",
        "MemoryLimitError",
    )


@pytest.mark.once
def test_background_work_gets_one_dashboard_a_cell(nb):
    reply = nb.run(
        "for _ in range(2): p = ctx.Process(target=time.sleep, args=(0.9,)); p.start(); p.join()"
    )
    assert reply.displays[-1]["text/plain"].startswith("nbpar: 2 processes in")
    assert sum(message["msg_type"] == "display_data" for message in reply.messages) == 2


@marks.linux
@pytest.mark.alone
def test_a_killed_kernel_leaves_no_semaphore_or_socket(new_kernel):
    nb = new_kernel()
    nb.run("ctx = nbpar.get_context(); lock, manager = ctx.Lock(), ctx.Manager()")
    nb.run("%%nbpar -n 1\nimport sys; sys.held = nbpar.get_context().Queue()")
    family = nb.descendants()

    def named():
        return glob.glob(f"/dev/shm/sem.nbpar-{family[0].pid}-*") + glob.glob(
            os.path.join(tempfile.gettempdir(), f"nbpar-{family[0].pid}-*")
        )

    assert len(named()) == 5
    os.killpg(nb.process.pid, 9)
    wait_until(lambda: not running(family) and not named(), 2)


def test_a_script_waits_for_its_children(script):
    done = script(
        """
        import time, nbpar
        nbpar.get_context().Process(target=lambda: time.sleep(0.3) or print("child"), name="p").start()
        nbpar.Executor(1).submit(lambda: time.sleep(0.6) or print("call"))
        """,
        "-Werror",
    )
    assert (sorted(done.stdout.splitlines()), done.stderr) == (["[p] child", "[rank 0] call"], "")


@pytest.mark.once
def test_sending_while_another_thread_imports_multiprocess(script, tmp_path):
    (tmp_path / "multiprocess").mkdir()
    (tmp_path / "multiprocess/__init__.py").write_text("from . import context")
    (tmp_path / "multiprocess/context.py").write_text(
        "import __main__\n__main__.halfway.set()\n__main__.sent.wait(60)"
    )
    done = script(
        """
        import threading, nbpar
        halfway, sent = threading.Event(), threading.Event()
        queue = nbpar.get_context().SimpleQueue()
        threading.Thread(target=__import__, args=("multiprocess",), daemon=True).start()
        halfway.wait(60)
        queue.put(lambda: 7)
        sent.set()
        print(queue.get()())
        """
    )
    assert done.stdout == "7\n", done.stderr
