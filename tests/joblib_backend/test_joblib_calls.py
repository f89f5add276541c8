"""These tests run joblib's `Parallel` on nbpar's backend, in a real kernel."""

import pytest
from support import dashboard, marks
from support.kernel import wait_until

pytestmark = [marks.needs("joblib"), pytest.mark.once]
MODES = ["list", "generator"]


@pytest.fixture
def nb(nb):
    nb.run("""
        import joblib, multiprocessing, threading, numpy as np
        from joblib import Parallel, delayed, parallel_config
        nbpar.install()
        K = 3
        def times(x): return K * x
        def after(name, result=None):
            while not os.path.exists(name): time.sleep(0.01)
            return result
        def each(function, items, **options):
            return Parallel(2, **options)(delayed(function)(item) for item in items)
    """)
    return nb


@pytest.mark.cluster_sample
def test_results_come_in_order_and_follow_the_notebook(nb):
    assert nb.eval("each(times, range(2000)) == [3 * x for x in range(2000)]")
    assert nb.eval("K = 5\neach(times, [1, 2]), each(times, [])") == ([5, 10], [])
    options = [{"batch_size": 7}, {"pre_dispatch": 1}, {"pre_dispatch": "all"}]
    options += [{"max_nbytes": None, "mmap_mode": "c", "temp_folder": "missing"}]
    found = nb.eval(f"[each(times, range(40), **options) for options in {options}]")
    assert found == [list(range(0, 200, 5))] * 4


@pytest.mark.local("it compares process ids")
def test_where_the_tasks_run(nb):
    nb.run("""
        def pids(*args, **options):
            return set(Parallel(*args, **options)(delayed(os.getpid)() for _ in range(4)))
        here, workers = {os.getpid()}, set(nbpar.spawn(lambda _: os.getpid()))
    """)
    assert nb.eval("pids(2) <= workers and pids(-1) <= workers")
    assert nb.eval("pids() == pids(1) == pids(-2) == here")
    assert nb.eval("pids(2, prefer='threads') == pids(2, require='sharedmem') == here")
    assert nb.eval("each(lambda _: len(pids(2) - {os.getpid()}), range(2))") == [0, 0]
    assert nb.eval("nbpar.configure(workers=0)\npids(-1) == here")


def test_a_time_out_that_cannot_apply_gets_joblibs_warning(nb):
    assert "does not support timeout" in nb.run("Parallel(1, timeout=1)([delayed(abs)(1)])").stderr


def test_one_object_serves_several_calls_and_outlives_an_error(nb):
    assert nb.eval("""
        with Parallel(2) as parallel:
            first = parallel(delayed(times)(x) for x in range(3))
            try: parallel(delayed(times)(x) for x in [None])
            except TypeError: second = parallel(delayed(times)(x) for x in first)
        second
    """) == [0, 9, 18]


def test_a_generator_works_while_nobody_reads_it(nb, tmp_path):
    nb.run(
        "results = each(lambda x: open(str(x), 'w').close() or x, range(20), return_as='generator')"
    )
    wait_until((tmp_path / "19").exists)
    assert nb.eval("list(results)") == list(range(20))


def test_unordered_results_come_as_they_finish(nb):
    if nb.eval("joblib.__version__").startswith("1.3."):
        pytest.skip("needs joblib 1.4")
    assert nb.eval("""
        results = each(lambda name: after(name, name), ["go", "."], return_as="generator_unordered")
        first = next(results)
        open("go", "w").close()
        [first, *results]
    """) == [".", "go"]


def test_calls_in_one_block_may_overlap(nb):
    assert nb.eval("""
        with parallel_config(backend="nbpar"):
            sums = [sum(each(times, [x, x])) for x in each(times, range(6), return_as="generator")]
        sums
    """) == [18 * x for x in range(6)]


@pytest.mark.parametrize("reading", ["next(results)", marks.full("")])
def test_dropping_a_generator_stops_its_tasks(nb, reading):
    reply = nb.run(f"""
        results = each(after, [".", "never", "never"], return_as="generator")
        {reading}
        del results
        [thread.name for thread in threading.enumerate()].count("nbpar-joblib")
    """)
    assert reply.result == 0
    assert "cancelled" in reply.stderr


@pytest.mark.parametrize("mode", MODES)
def test_an_error_names_its_task_and_shows_the_users_frames(nb, mode):
    nb.run("def invert(x):\n    return 1 / (x - 70)")
    reply = nb.fail(
        f"list(each(invert, range(0, 99, 10), return_as={mode!r}))", "ZeroDivisionError"
    )
    assert "return 1 / (x - 70)" in reply.traceback
    assert "Raised on item 7 (70) of invert" in reply.traceback
    assert "joblib_backend" not in reply.traceback
    nb.fail(f"list(each(times, map(invert, range(99)), return_as={mode!r}))", "ZeroDivisionError")


def test_an_argument_that_cannot_be_sent_is_named(nb):
    code = "Parallel(2)(delayed(dict)(guard=[threading.Lock()]) for _ in range(2))"
    assert "item.kwargs['guard'][0] is a thread.lock" in nb.fail(code, "TransferError").message


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
def test_a_crash_or_a_time_out_is_both_nbpars_error_and_lokys(nb, mode):
    reply = nb.fail(f"list(each(os._exit, [3], return_as={mode!r}))", "JoblibWorkerDied")
    assert "exited with code 3 on item 0 (3) of _exit" in reply.message
    assert nb.eval("""
        from joblib.externals.loky.process_executor import TerminatedWorkerError
        [isinstance(sys.last_value, kind) for kind in (nbpar.WorkerDied, TerminatedWorkerError)]
    """) == [True, True]
    nb.fail(f"list(each(after, ['never'], timeout=0.5, return_as={mode!r}))", "JoblibTaskTimeout")
    kinds = "nbpar.TaskTimeout, multiprocessing.TimeoutError"
    assert nb.eval(f"all(isinstance(sys.last_value, kind) for kind in ({kinds}))")


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
def test_one_widget_counts_the_tasks_and_an_interrupt_stops_them(nb, mode):
    nb.start(f"""
        names = ["."] * 30 + ["never"] * 20
        list(each(after, names, batch_size=1, return_as={mode!r}))
    """)
    nb.listen(lambda reply: "30 of 50 items" in str(dashboard.views(reply)))
    nb.listen(lambda reply: "nbpar-anchor" in str(reply.displays))  # It follows the first view.
    nb.manager.interrupt_kernel()
    reply = nb.listen()
    assert reply.error == "KeyboardInterrupt"
    assert sum("nbpar-anchor" in shown.get("text/html", "") for shown in reply.displays) == 1
    assert nb.eval("from nbpar.runtime.run.run import active_runs\nlen(active_runs())") == 0
    assert nb.eval("each(times, [1, 2])") == [3, 6]


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
def test_an_interrupt_while_the_widget_is_drawn_is_not_lost(nb, mode):
    nb.fail(
        f"""
        import signal
        def interrupt_once(message):
            get_ipython().display_pub.unregister_hook(interrupt_once)
            open("drawn", "w").close()
            try: signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt: pass  # A finalizer drops it in the same way.
            return message
        get_ipython().display_pub.register_hook(interrupt_once)
        list(each(after, ["drawn"] * 2, return_as={mode!r}))
        """,
        "KeyboardInterrupt",
    )


def test_numpys_nan_stays_itself_as_an_argument(nb):
    assert nb.eval("each(lambda x: x is np.nan, [np.nan, float('nan')] * 3)") == [True, False] * 3


def test_options_come_from_the_defaults_and_from_the_block(nb):
    nb.run("draw = lambda _: np.random.random()\nnbpar.configure(seed=1)")
    assert nb.eval("each(draw, range(4)) == nbpar.map(draw, range(4))")
    assert nb.eval("""
        with parallel_config(backend="nbpar", inner_max_num_threads=3):
            found = each(lambda _: os.environ["OMP_NUM_THREADS"], range(2))
        found
    """) == ["3", "3"]
    assert "max_memory" in nb.fail("parallel_config('nbpar', memory='1GB')", "TypeError").message
    nb.fail("parallel_config('nbpar', max_memory=2)", "OptionError")
    nb.fail(
        "with parallel_config('nbpar', max_memory='1MB'): each(len, [np.ones(1 << 20)])",
        "MemoryLimitError",
    )


def test_an_initializer_may_set_globals(nb):
    reply = nb.run("""
        def prepare(value):
            global K
            K = value
        with parallel_config(backend="nbpar", initializer=prepare, initargs=(7,)):
            first = each(times, [1, 2])
        first, each(times, [1, 2])
    """)
    assert (reply.result, reply.stderr) == (([7, 14], [3, 6]), "")


@pytest.mark.local("a memmap's file is on the kernel's machine")
def test_writes_reach_a_memmap_and_are_reported_lost_elsewhere(nb):
    nb.run("""
        def fill(array, at): array[at] = 1
        def filled(array):
            Parallel(2)(delayed(fill)(array, at) for at in range(4))
            return int(array.sum())
    """)
    for kept in ("np.memmap('out', float, 'w+', shape=1 << 18)", "nbpar.share(np.zeros(1 << 18))"):
        reply = nb.run(f"filled({kept})")
        assert (reply.result, reply.stderr) == (4, "")
    for size in (4, 1 << 18):
        reply = nb.run(f"filled(np.zeros({size}))")
        assert reply.result == 0
        assert "changed its items, which were copies" in reply.stderr


def test_a_repeated_argument_is_pickled_once_and_each_task_has_its_own_copy(nb, start):
    lengths, pickles = nb.eval("""
        from unittest import mock
        from nbpar.transfer import sender
        texts = list(map(str, range(20_000)))
        def shorten(texts): return texts.pop() and len(texts)
        with mock.patch.object(sender, "pack_plain", wraps=sender.pack_plain) as pack:
            lengths = each(shorten, [texts] * 9, batch_size=1)
        lengths, sum(call.args[0] is texts for call in pack.call_args_list)
    """)
    assert lengths == [19_999] * 9
    assert pickles == (0 if start == "dask" else 1)  # On a cluster, it goes inside each chunk.


def test_a_generator_function_may_add_to_an_argument(nb):
    assert nb.eval("""
        def tasks(array, texts):
            for at in range(20):
                array[at] = texts[at] = at
                yield delayed(lambda a, t, at: int(a[at]) + t[at])(array, texts, at)
        Parallel(2, batch_size=1)(tasks(np.zeros(1 << 18), [0] * 20_000))
    """) == list(range(0, 40, 2))


@pytest.mark.full
@pytest.mark.local("the cached results are on the kernel's machine")
def test_a_cached_function_shares_its_cache_with_the_notebook(nb):
    nb.run(
        "@joblib.Memory('cache', verbose=0).cache\ndef slow(x):\n    print('ran')\n    return K * x"
    )
    assert nb.run("each(slow, range(3))").stdout.count("ran") == 3
    reply = nb.run("each(slow, range(3)), slow(2)")
    assert (reply.result, reply.stdout) == (([0, 3, 6], 6), "")


@pytest.mark.full
def test_a_worker_of_a_map_has_the_backend_and_not_the_notebooks_block(nb):
    assert nb.eval("""
        def backend(_): return type(joblib.parallel.get_active_backend()[0]).__name__
        with parallel_config(backend="threading"):
            found = nbpar.map(lambda _: (backend(0), each(times, [1, 2])), [0])
        found
    """) == [("NbparBackend", [3, 6])]


@pytest.mark.full
@marks.needs("sklearn")
def test_scikit_learn_needs_no_change(new_kernel):
    nb = new_kernel()  # Importing scikit-learn would slow down the tests that share a kernel.
    reply = nb.run("""
        import os, numpy as np, sklearn
        from sklearn.base import BaseEstimator
        from sklearn.model_selection import GridSearchCV, cross_validate
        nbpar.install()
        class Shifted(BaseEstimator):
            def __init__(self, by=0, random_state=None): self.by, self.random_state = by, random_state
            def fit(self, X, y):
                self.seen_ = sklearn.get_config()["assume_finite"]
                self.pid_, self.mean_ = os.getpid(), y.mean() + self.by
                return self
            def score(self, X, y): return -abs(y.mean() - self.mean_)
        X, y, model = np.ones((30, 2)), np.arange(30.0), Shifted(random_state=np.random.RandomState(0))
        def nested(n_jobs):
            search = GridSearchCV(model, {"by": [-1, 0, 1]}, n_jobs=n_jobs)
            with sklearn.config_context(assume_finite=True):
                return cross_validate(search, X, y, n_jobs=n_jobs, return_estimator=True)
        serial, parallel = nested(1), nested(2)
        best = parallel["estimator"][0].best_estimator_
        (list(serial["test_score"]) == list(parallel["test_score"]), type(best) is Shifted, best.pid_ != os.getpid(), best.seen_)
    """)
    assert (reply.result, reply.stderr) == ((True, True, True, True), "")
