"""These tests check batches, keywords, coroutines and unordered results in a map."""

import pytest
from support import marks
from support.kernel import wait_until

pytestmark = pytest.mark.once
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.mark.cluster_sample
@with_and_without_workers
def test_batches_are_full_and_in_order(nb, workers):
    nb.run(
        f"""
        def note(batch, *others): return [(type(batch).__name__, len(batch), *row) for row in zip(batch, *others)]
        options = dict(batch_size=7, workers={workers})
        expected = [("list", 7 if i < 2996 else 4, i) for i in range(3000)]
        for items in (range(3000), tuple(range(3000)), (i for i in range(3000))):
            assert nbpar.map(note, items, **options) == expected
        assert list(nbpar.imap(note, iter(range(3000)), **options)) == expected
        assert nbpar.map(note, range(3), "abcd", **options) == [("list", 3, i, "abc"[i]) for i in range(3)]
        assert nbpar.map(note, [], **options) == []
        """
    )


@marks.pandas
def test_a_batch_of_an_array_or_a_frame_is_a_slice(nb):
    nb.run(
        """
        import numpy as np, pandas as pd
        x = np.arange(20.).reshape(10, 2)
        df = pd.DataFrame(x, columns=["a", "b"], index=range(10, 0, -1))
        assert nbpar.map(lambda rows: rows.sum(axis=1), x, batch_size=4) == x.sum(axis=1).tolist()
        assert nbpar.map(lambda rows, a: rows.b - a, df, df.a, batch_size=4) == [1] * 10
        assert pd.DataFrame(nbpar.map(lambda rows: rows * 2, df, batch_size=4)).equals(df * 2)
        """
    )


@with_and_without_workers
def test_a_batch_fails_as_one(nb, workers):
    nb.run(
        f"nbpar.configure(workers={workers})\ndef f(batch): return [1 // (x != 700) for x in batch]"
    )
    reply = nb.fail("nbpar.map(f, range(1000), batch_size=8)", "ZeroDivisionError")
    assert "the batch from item 696 to item 703" in reply.traceback
    assert nb.eval("[i in sys.last_value.partial for i in (0, 695, 696, 703)]") == [1, 1, 0, 0]
    nb.run("results = nbpar.map(f, range(1000), batch_size=8, errors='collect', retries=1)")
    assert nb.eval("[i for i, r in enumerate(results) if r != 1]") == list(range(696, 704))


@pytest.mark.parametrize("fault", ["os._exit(1)", "__import__('threading').Lock()"])
def test_a_crash_or_an_unsendable_result_costs_only_its_batch(nb, fault):
    nb.run(f"def f(batch): return [{fault} if x in (701, 702) else 1 for x in batch]")
    nb.run("results = nbpar.map(f, range(1000), batch_size=8, errors='collect')")
    assert nb.eval("[i for i, r in enumerate(results) if r != 1]") == list(range(696, 704))
    assert nb.eval("len(results)") == 1000


@pytest.mark.parametrize(
    ("result", "error", "text"),
    [
        ("sum(b)", "TypeError", "got 2 items, and returned one int"),
        ("'ab'", "TypeError", "returned one str"),
        ("{'x': b, 'y': b}", "TypeError", "returned one dict"),
        ("b[:1]", "ValueError", "got 2 items, and returned 1"),
    ],
)
def test_a_batch_needs_one_result_for_each_item(nb, result, error, text):
    assert text in nb.fail(f"nbpar.map(lambda b: {result}, [1, 2], batch_size=2)", error).message


@with_and_without_workers
def test_a_folder_holds_items_and_resumes_with_another_batch_size(nb, workers):
    nb.run(
        f"""
        def f(batch): return [(x, len(batch)) if x != 5 or os.path.exists("mended") else 1 / 0 for x in batch]
        nbpar.map(f, range(12), batch_size=4, to="out", errors="collect", workers={workers})
        assert list(nbpar.load("out").missing) == [4, 5, 6, 7]
        open("mended", "w").close()
        results = nbpar.map(f, range(12), batch_size=3, to="out", workers={workers})
        """
    )
    assert nb.eval("list(results)") == list(enumerate([4, 4, 4, 4, 3, 3, 3, 1, 4, 4, 4, 4]))


@pytest.mark.local("An input that waits gets a thread only on this machine.")
def test_a_batch_waits_for_a_slow_input(nb):
    nb.run(
        """
        import queue, threading
        inbox = queue.Queue()
        def fill():
            for i in [*range(7), None]: time.sleep(0.01); inbox.put(i)
        threading.Thread(target=fill).start()
        sizes = list(nbpar.imap(lambda b: [(x, len(b)) for x in b], iter(inbox.get, None), batch_size=3))
        """
    )
    assert nb.eval("sizes") == list(enumerate([3, 3, 3, 3, 3, 3, 1]))


@marks.linux
@pytest.mark.full
def test_a_large_batch_of_one_reused_array_takes_few_descriptors(nb):
    nb.run(
        """
        import numpy as np
        counts = []
        def frames():
            frame = np.empty(20_000)
            for i in range(200):
                counts.append(len(os.listdir("/proc/self/fd")))
                frame[:] = i
                yield frame
        results = nbpar.map(lambda batch: [int(x[-1]) for x in batch], frames(), batch_size=200)
        """
    )
    assert nb.eval("results") == list(range(200))
    assert nb.eval("max(counts) - counts[0]") < 50


def test_keywords_reach_the_function(nb):
    assert nb.eval("nbpar.map(round, [1.26], kwargs={'ndigits': 1})") == [1.3]
    assert nb.eval("list(nbpar.imap(lambda x, seed: seed, [0], kwargs={'seed': 3}))") == [3]
    assert (
        "kwargs must be a dict" in nb.fail("nbpar.map(abs, [1], kwargs=[1])", "TypeError").message
    )
    cell = "import threading; nbpar.map(abs, [1], kwargs={'lock': threading.Lock()})"
    assert "`lock`" in nb.fail(cell, "TransferError").message


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("map(f, [1], seed=1)", 'pass kwargs={"seed": ...}'),
        ("map(f, [1], retries=1)", 'pass kwargs={"retries": ...}'),
        ("spawn(f, seed=1)", "functools.partial(function, seed=...)"),
        ("map(f, [1], timeout=60)", None),
        ("map(f, [1], [2], seed=1)", None),
        ("map(f, [1], seed=1, kwargs={'seed': 2})", None),
        ("map(f, [1], seed=1, quiet=True)", None),
    ],
)
def test_an_option_that_the_function_has_too_gets_a_hint(nb, call, advice):
    hints = nb.run(f"def f(x, seed=0, *, retries=0, **more): pass\nnbpar.{call}").stderr
    assert advice in hints if advice else "option of nbpar" not in hints


@pytest.mark.local("A cluster has its own number of workers.")
def test_minus_one_means_every_cpu(nb):
    nb.run("nbpar.configure(workers=0); from nbpar.system import granted_cpus")
    assert nb.eval("len(nbpar.spawn(abs, workers=-1)) == granted_cpus()")
    assert nb.eval("%%nbpar --workers -1\nworld_size")[0] == nb.eval("granted_cpus()")
    assert nb.eval("with nbpar.Executor(-1) as e: size = e._max_workers\nsize == granted_cpus()")


def test_unordered_results_do_not_wait_for_a_slow_item(nb):
    nb.run(
        """
        def work(i):
            while i == 0 and not os.path.exists("go"): time.sleep(0.01)
            return i
        results = nbpar.imap(work, iter(range(100)), ordered=False, timeout=30)
        early = [next(results) for _ in range(99)]
        open("go", "w").close()
        assert (sorted(early), list(results)) == (list(range(1, 100)), [0])
        """
    )


def test_an_unordered_error_does_not_wait_for_a_slow_item(nb):
    cell = "list(nbpar.imap(lambda i: 1 / 0 if i else time.sleep(300), [0, 1], ordered=False))"
    assert "Raised on item 1" in nb.fail(cell, "ZeroDivisionError").traceback


@pytest.mark.cluster_sample
@with_and_without_workers
def test_async_functions(nb, workers):
    nb.run(
        f"""
        import asyncio
        nbpar.configure(workers={workers})
        async def twice(x):
            await asyncio.sleep(0)
            return x * 2 if x != "bad" else 1 / 0
        async def loop_of(_): return os.getpid(), id(asyncio.get_running_loop())
        async def nested(x): return nbpar.map(twice, [x], workers=0)
        assert nbpar.map(twice, [1, 2]) == list(nbpar.imap(lambda x: twice(x), [1, 2])) == [2, 4]
        assert list(nbpar.map(twice, [1, 2], to="out")) == [2, 4]
        assert nbpar.map(lambda batch: twice(batch[:1]), [1, 2], batch_size=2) == [1, 1]
        assert nbpar.spawn(twice)[0] == 0 and nbpar.map(nested, [1]) == [[2]]
        loops = set(nbpar.map(loop_of, range(20)))
        assert len(loops) == len(dict(loops))
        """
    )
    traceback = nb.fail("nbpar.map(twice, ['bad'])", "ZeroDivisionError").traceback
    assert "in twice" in traceback
    assert "asyncio/" not in traceback.replace("\\", "/")  # No frame is in that package's files.


@marks.posix
def test_an_interrupt_stops_a_coroutine_in_the_notebook(nb, tmp_path):
    nb.start(
        """
        import asyncio
        async def wait(seconds): open("began", "w").close(); await asyncio.sleep(seconds)
        nbpar.map(wait, [300], workers=0)
        """
    )
    wait_until((tmp_path / "began").exists)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert nb.eval("nbpar.map(wait, [0], workers=0)") == [None]
