"""These tests check `nbpar.map`, `nbpar.imap` and `nbpar.spawn`."""

import pytest


@pytest.mark.cluster_sample
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.smoke
def test_map_matches_the_builtin(nb, workers):
    nb.run(f"nbpar.configure(workers={workers})")
    for inputs in (
        "[]",
        "'abc'",
        "{1: 2, 3: 4}",
        "(i for i in range(5000))",
        "range(9), iter('abcd')",
        "[1, 2], (3, 4, 5)",
    ):
        assert nb.eval(
            f"f = lambda *a: a\nnbpar.map(f, {inputs}) == list(map(f, {inputs})) == list(nbpar.imap(f, {inputs}))"
        )


@pytest.mark.once
def test_many_tiny_items_travel_in_few_chunks(nb):
    nb.run(
        """
        opened = []
        def count_opening(n): opened.append(n); return n
        class Once:  # unpickled once for each message that holds it
            def __reduce__(self): return count_opening, (1,)
        results = nbpar.map(lambda i: (i, globals().setdefault('_o', Once())), range(100_000))
        """
    )
    assert nb.eval("[i for i, _ in results] == list(range(100_000))")
    assert 2 <= nb.eval("len(opened)") < 500


@pytest.mark.cluster_sample
@pytest.mark.once
def test_slow_items_among_quick_ones_do_not_wait_for_each_other(nb):
    nb.run(
        """
        def work(i):
            if i in (5000, 5001):  # each can only finish while the other is running
                open(f"at{i}", "w").close()
                while not os.path.exists(f"at{10001 - i}"): time.sleep(0.01)
            return i
        """
    )
    assert nb.eval("nbpar.map(work, range(20_000), timeout=20) == list(range(20_000))")


@pytest.mark.cluster_sample
@pytest.mark.once
def test_every_item_runs_exactly_once_when_chunks_are_cut(nb):
    nb.run(
        """
        def work(i):
            if i % 700 == 699: time.sleep(0.09 + i / 20000)
            with open(f"{os.getpid()}.log", "a") as log: print(i, file=log)
        nbpar.map(work, range(5000), workers=3)
        """
    )
    assert nb.eval("sorted(int(n) for f in os.listdir() for n in open(f)) == list(range(5000))")


@pytest.mark.once
def test_a_dataset_is_indexed_in_the_workers(nb):
    nb.run(
        """
        class Pids:
            def __len__(self): return 6
            def __getitem__(self, i): return i, os.getpid()
        """
    )
    results = nb.eval("nbpar.map(lambda item, c: (*item, c), Pids(), 'abcdefgh')")
    assert [(i, c) for i, _, c in results] == list(enumerate("abcdef"))
    assert nb.process.pid not in {pid for _, pid, _ in results}


@pytest.mark.once
def test_a_generator_that_refills_one_buffer(nb):
    nb.run(
        """
        import numpy as np
        def refill(buffer):
            for i in range(300):
                buffer[0] = i
                yield buffer
        """
    )
    for buffer in ("[0]", "np.zeros(4)", "np.zeros(200_000)"):
        assert nb.eval(f"nbpar.map(lambda b: int(b[0]), refill({buffer}))") == list(range(300))


@pytest.mark.once
def test_an_input_that_raises_keeps_what_came_before(nb):
    nb.run("def items():\n  yield from (1, 2)\n  raise KeyError('input')")
    nb.fail("nbpar.map(str, items(), errors='collect')", "KeyError")
    assert nb.eval("sys.last_value.partial") == {0: "1", 1: "2"}


@pytest.mark.once
def test_imap_reads_only_a_little_ahead_of_an_endless_input(nb):
    nb.run(
        "import itertools\nsource = itertools.count()\nresults = nbpar.imap(lambda i: i * 2, source)"
    )
    assert nb.eval("[next(results) for _ in range(3)]") == [0, 2, 4]
    assert nb.eval("nbpar.map(abs, [-1, -2])") == [1, 2]  # The imap still holds its workers.
    nb.run("results.close()")
    assert nb.eval("next(source)") < 20
    assert "0 busy" in nb.run("%nbpar status").stdout


@pytest.mark.cluster_sample
@pytest.mark.once
def test_imap_yields_everything_before_a_failure(nb):
    nb.run("def f(i):\n  time.sleep(1.3 if i == 0 else 0)\n  return 1 / (3 - i)\ngot = []")
    nb.fail("for r in nbpar.imap(f, range(9)): got.append(r)", "ZeroDivisionError")
    assert nb.eval("got") == [1 / 3, 1 / 2, 1]


@pytest.mark.once
def test_stop_iteration_cannot_end_the_results_early(nb):
    nb.run("f = lambda i: next(iter(range(i)))")
    nb.fail("list(nbpar.imap(f, [1, 0, 1]))", "RuntimeError")
    nb.fail("nbpar.map(f, [1, 0, 1])", "StopIteration")


@pytest.mark.once
def test_a_slow_reader_does_not_time_items_out(nb):
    nb.run("results = nbpar.imap(lambda i: print('x' * 200_000) or i, range(3), timeout=1)")
    assert nb.eval("first = next(results); time.sleep(1.2); [first, *results]") == [0, 1, 2]


@pytest.mark.alone
def test_collect_puts_each_failure_in_its_place(nb):
    nb.run(
        """
        import threading
        def f(i):
            if i == 1: raise ValueError(i)
            if i == 2: os._exit(3)
            if i == 3: time.sleep(60)
            return threading.Lock() if i == 4 else i
        results = nbpar.map(f, [0, 1, 2, 3, 4, threading.Lock(), 6], errors="collect", timeout=1)
        """
    )
    names = [
        "int",
        "ValueError",
        "WorkerDied",
        "TaskTimeout",
        "TransferError",
        "TransferError",
        "int",
    ]
    assert nb.eval("[type(r).__name__ for r in results]") == names


@pytest.mark.cluster_sample
@pytest.mark.parametrize("fault", ["1 / 0", "os._exit(1)", "Bad()", "Dies()"])
@pytest.mark.once
def test_one_bad_item_inside_a_large_chunk_is_singled_out(nb, fault):
    nb.run(
        f"""
        class Bad:
            def __reduce__(self): return int, ("not a number",)
        class Dies:
            def __reduce__(self): os._exit(1)
        results = nbpar.map(lambda i: {fault} if i == 1500 else i, range(3000), errors="collect")
        """
    )
    assert nb.eval("[i for i, r in enumerate(results) if r != i], len(results)") == ([1500], 3000)


@pytest.mark.parametrize(("workers", "fault"), [(0, "1 / 0"), (2, "1 / 0"), (2, "os._exit(1)")])
@pytest.mark.once
def test_retries(nb, workers, fault):
    nb.run(
        f"""
        def flaky(name):
            with open(name, "a") as f: f.write(".")
            return name if os.path.getsize(name) == 3 else {fault}
        """
    )
    assert nb.eval(f"nbpar.map(flaky, 'ab', retries=2, workers={workers})") == ["a", "b"]
    assert nb.attempt(f"nbpar.map(flaky, 'c', retries=1, workers={workers})").error
    assert nb.eval("os.path.getsize('c')") == 2


@pytest.mark.alone
@pytest.mark.once
def test_timeout_is_for_each_item(nb):
    assert nb.eval("nbpar.map(time.sleep, [0.3] * 5, workers=1, timeout=1)") == [None] * 5
    reply = nb.fail(
        "def nap(s):\n  time.sleep(s)\nnbpar.map(nap, [0, 60], timeout=0.5)", "TaskTimeout"
    )
    assert "more than 0.5 s on item 1 (60)" in reply.message
    assert "line 2, in nap" in reply.message


@pytest.mark.cluster_sample
@pytest.mark.smoke
def test_spawn(nb):
    assert nb.eval("nbpar.spawn(lambda r, a: (r, a, nbpar.shard([1, 2])), ('x',))") == [
        (0, "x", [1]),
        (1, "x", [2]),
    ]


def test_several_threads_at_once(nb):
    nb.run("from concurrent.futures import ThreadPoolExecutor")
    cell = "with ThreadPoolExecutor(3) as t: got = list(t.map(lambda k: nbpar.map(lambda i: i * k, range(3)), range(6)))\ngot"
    assert nb.eval(cell) == [[0, k, 2 * k] for k in range(6)]


@pytest.mark.full
def test_a_map_inside_a_worker(nb):
    assert nb.eval("k = 10\nnbpar.map(lambda n: nbpar.map(lambda i: i * k, range(n)), [2, 3])") == [
        [0, 10],
        [0, 10, 20],
    ]


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        ("nbpar.map([1], abs)", "TypeError", "must be a function"),
        ("nbpar.map(abs)", "TypeError", "Give the items"),
        ("nbpar.map(abs, [1], 4)", "TypeError", "workers=4"),
        ("nbpar.imap(abs, [1], workers=-2)", "OptionError", "workers=4"),
        ("nbpar.map(abs, [1], errors='ignore')", "ValueError", '"collect"'),
        ("nbpar.map(abs, [1], retries=-1)", "OptionError", "retries=2"),
        ("nbpar.spawn(abs, 4)", "TypeError", "args=(data,)"),
        ("nbpar.configure(jobs=4)", "TypeError", "workers"),
        ("nbpar.per_worker(3)", "TypeError", "lambda"),
    ],
)
@pytest.mark.once
def test_misuse_shows_the_right_form(nb, call, error, advice):
    assert advice in nb.fail(call, error).message


@pytest.mark.smoke
def test_an_unguarded_script_runs_once(script):
    done = script(
        """
        import dataclasses, nbpar
        print("top")
        @dataclasses.dataclass
        class Point: x: int
        def make(i): return Point(i * K)
        K = 2
        assert nbpar.map(make, range(3), workers=2) == [Point(0), Point(2), Point(4)]
        nbpar.spawn(lambda rank: print("hello"), workers=1)
        unfinished = nbpar.imap(make, range(100), workers=2)
        next(unfinished)
        """,
        "-Werror",
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "top\n[rank 0] hello\n", "")


@pytest.mark.full
def test_terminal_ipython(script, tmp_path):
    done = script(
        """
        get_ipython().run_line_magic("load_ext", "nbpar")
        k = 3
        print(get_ipython().run_cell_magic("nbpar", "-n 2", "rank * k"))
        """,
        *("-m", "IPython", "--quick"),
        IPYTHONDIR=str(tmp_path),
    )
    assert "[0, 3]" in done.stdout, done.stdout + done.stderr


@pytest.mark.once
def test_a_stop_iteration_does_not_end_a_pools_imap_early(nb):
    nb.run("def first(n): return next(iter(range(n)))")
    cell = "with nbpar.get_context().Pool(1) as pool: list(pool.imap(first, [1, 0, 1]))"
    assert "raised StopIteration" in nb.fail(cell, "RuntimeError").message


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("nbpar.map(abs, [1], n_jobs=2)", "'n_jobs'. Use workers="),
        ("nbpar.spawn(abs, nprocs=2)", "'nprocs'. Use workers="),
        ("nbpar.imap(abs, [1], chunksize=2)", "'chunksize'. Leave it out"),
        ("nbpar.map(abs, [1], worker=2)", "Did you mean workers?"),
        ("nbpar.map(round, [1], ndigits=2)", 'kwargs={"ndigits": ...}'),
        ("nbpar.spawn(round, ndigits=2)", "functools.partial(function, ndigits=...)"),
        ("nbpar.map(abs, [1], ordered=False)", "Only nbpar.imap"),
    ],
)
def test_a_keyword_that_is_not_an_option(nb, call, advice):
    assert advice in nb.fail(call, "TypeError").message
