"""These tests use the pools of `nbpar.get_context()`, and `nbpar.Executor`, in a notebook."""

import pytest
from support import first_cells, marks
from support.kernel import wait_until

pytestmark = pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")


@pytest.fixture
def nb(nb):
    nb.run(first_cells.MULTIPROCESSING)
    return nb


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
        pytest.param(  # pathos does this.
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
def test_thread_pools_stay_threads_and_a_subclass_names_its_workers(nb):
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


@pytest.mark.once
def test_results_asked_for_after_the_pool_has_ended(nb):
    nb.run("with nbpar.get_context().Pool(1) as pool: late = pool.map_async(time.sleep, [20] * 3)")
    nb.fail("late.get(10)", "NbparError")
