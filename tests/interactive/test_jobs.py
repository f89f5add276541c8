"""These tests start background jobs, and go on working in the notebook."""

import re

import pytest
from support import marks
from support.dashboard import WAIT, views
from support.kernel import running, wait_until

#: `held(x)` returns at once below 2, and otherwise waits until the test calls `go`.
SETUP = f"""
    import concurrent.futures, pathlib
    def held(x):
        if x >= 2:
            {WAIT}
        return x * 10
    def go():
        pathlib.Path("go").touch()
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)
"""


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    yield nb
    if not nb.busy:
        nb.run("from nbpar.runtime.jobs.job import cancel_all; cancel_all()")


def last_line(reply):
    texts = [data.get("text/plain", "") for data in reply.displays]
    return next((text for text in texts if " busy" in text and "snapshot" not in text), None)


@pytest.mark.cluster_sample
def test_a_job_returns_at_once_and_gives_its_results_later(nb):
    started = nb.run("job = nbpar.map(held, range(4), background=True)")
    assert nb.eval("until(lambda: len(job.partial) == 2); job.done(), job.partial") == (
        False,
        {0: 0, 1: 10},
    )
    assert nb.eval("nbpar.map(abs, [-1, -2])") == [1, 2]
    assert "2 of 4 items done" in nb.fail("job.result(timeout=0.05)", "TimeoutError").message
    assert "job = <Job for `held`: running, 2 of 4 items" in nb.run("%nbpar status").stdout
    for mistake in ("list(job)", "job[0]", "len(job)"):
        assert "job.result()" in nb.fail(mistake, "TypeError").message
    assert nb.eval("go(); await job") == [0, 10, 20, 30]
    assert nb.eval("job.done(), job.result(), len(job.partial), job.cancel()") == (
        True,
        [0, 10, 20, 30],
        4,
        False,
    )
    assert last_line(nb.hear(started, last_line)).startswith("nbpar: 4 items in")
    assert {view["button"] for view in views(started)} == {"Cancel"}


@pytest.mark.once
@pytest.mark.parametrize(
    "items",
    [
        "rows",
        "iter(rows)",
        "(row for row in rows if scale)",
        "refilled()",
        "Rows()",
        marks.full("np.array(rows)"),
        marks.full("list(arrays)"),
    ],
)
def test_a_job_uses_the_variables_and_items_as_they_were_at_its_start(nb, items):
    nb.run("""
        import numpy as np
        rows, scale, table = [[n] for n in range(30)], 2, {"add": 1}
        arrays = [np.full(200_000, n) for n in range(30)]
        def refilled():
            one = [0]
            for row in rows:
                one[0] = row[0]
                yield one
        class Rows:
            def __len__(self): return len(rows)
            def __getitem__(self, i): return rows[i]
        def work(row):
            held(2)
            return int(row[0]) * scale + table["add"]
        """)
    nb.run(f"job = nbpar.map(work, {items}, background=True)")
    nb.run("""
        for row in [*rows, *arrays]: row[0] = -1
        rows.clear(); scale = 0; table["add"] = 100
        def work(row): pass
        go()
        """)
    assert nb.eval("job.result()") == [2 * n + 1 for n in range(30)]


@pytest.mark.once
def test_items_keep_their_identity_and_their_own_errors(nb):
    nb.run("""
        import threading
        class Town:
            pass
        towns = [Town() for _ in range(4)]
        closed = {towns[1]}
        items = [*towns, threading.Lock()]
        found = nbpar.map(lambda t: (t, t in closed), items, errors="collect", background=True).result()
        """)
    assert nb.eval("[town is towns[n] for n, (town, _) in enumerate(found[:4])]") == [True] * 4
    assert nb.eval("[is_closed for _, is_closed in found[:4]]") == [False, True, False, False]
    assert nb.eval("type(found[4]).__name__") == "TransferError"


@pytest.mark.once
def test_a_name_that_is_computed_has_its_first_value_or_gets_a_warning(nb):
    nb.run("n_1, n_2 = 5, [6]")
    started = nb.run(
        "job = nbpar.map(lambda k: held(2) and globals()[f'n_{k}'], [1, 2], background=True)"
    )
    reply = nb.run("n_1 = 0; go(); job.result()")
    assert reply.result == [5, [6]]
    if (
        "`n_2`" not in reply.stderr
    ):  # An old ipykernel shows a thread's warning in the running cell.
        nb.hear(started, lambda reply: "looked up `n_2`" in reply.stderr)


@pytest.mark.cluster_sample
def test_output_and_a_failure_show_under_the_jobs_own_cell(nb):
    started = nb.run("""
        from IPython.display import HTML, display
        def work(x):
            held(x)
            if x == 2:
                print("printed"); display(HTML("<b>shown</b>")); __import__("warnings").warn("warned")
            return 6 // (x - 2)
        job = nbpar.map(work, range(3), background=True)
        """)
    other = nb.run("%%capture captured\ngo(); until(job.done)")
    assert (
        other.stdout,
        other.traceback,
        nb.eval("captured.stdout + captured.stderr, captured.outputs"),
    ) == ("", "", ("", []))
    assert "· ZeroDivisionError: " in other.displays[-1]["text/plain"]  # This is for nbconvert.
    nb.hear(started, lambda reply: reply.traceback)
    assert "] printed" in started.stdout
    assert "] warned" in started.stderr
    assert any(data.get("text/html") == "<b>shown</b>" for data in started.displays)
    assert "return 6 // (x - 2)" in started.traceback
    assert "Raised on item 2" in started.traceback
    first, second = (nb.fail("job.result()", "ZeroDivisionError").traceback for _ in range(2))
    assert first.count("in work(") == second.count("in work(") == 1
    assert "last_value" not in started.traceback
    assert "job.py" not in first + started.traceback
    assert nb.eval("sys.last_value.partial, job.partial") == ({0: -3, 1: -6},) * 2
    assert "failed with ZeroDivisionError" in nb.run("job").value


@pytest.mark.once
def test_a_failure_that_its_own_cell_waits_for_shows_once(nb):
    cell = "import threading; threading.Timer(0.5, go).start()\n"
    reply = nb.fail(
        cell + "nbpar.map(lambda x: held(2) / 0, [1], background=True).result()",
        "ZeroDivisionError",
    )
    assert [m["msg_type"] for m in reply.messages].count("error") == 1


@marks.posix
@pytest.mark.parametrize(
    "waiting", ["job.result()", "time.sleep(60)", "nbpar.map(held, [2])", marks.full("await job")]
)
def test_an_interrupt_does_not_stop_a_job(nb, waiting):
    nb.run("job = nbpar.map(held, range(4), background=True); until(lambda: len(job.partial) == 2)")
    nb.start(f"print('waiting', flush=True)\n{waiting}")
    nb.listen(lambda reply: "waiting" in reply.stdout)
    nb.manager.interrupt_kernel()
    assert nb.listen().error in ("KeyboardInterrupt", "CancelledError")
    assert nb.eval("go(); job.result()") == [0, 10, 20, 30]


@pytest.mark.local
@pytest.mark.parametrize("stop", ["assert job.cancel()", "%nbpar stop"])
def test_cancelling_ends_the_workers_and_keeps_what_had_finished(nb, stop):
    started = nb.run(
        "job = nbpar.map(lambda x: held(x) * 0 or os.getpid(), range(4), background=True)"
    )
    pids = nb.eval("until(lambda: len(job.partial) == 2); list(job.partial.values())")
    workers = [process for process in nb.descendants() if process.pid in pids]
    assert ("Stopped 1 job and" in nb.run(stop).stdout) == stop.startswith("%")
    assert nb.eval("job.done(), list(job.partial)") == (True, [0, 1])
    nb.run("try: job.result()\nexcept concurrent.futures.CancelledError as e: kept = e.partial")
    assert nb.eval("list(kept)") == [0, 1]
    wait_until(lambda: not running(workers))
    assert last_line(nb.hear(started, last_line)).startswith("nbpar: stopped after")
    assert not started.traceback


@pytest.mark.once
def test_the_cancel_request_is_heard_while_a_cell_runs(nb):
    started = nb.run("job = nbpar.map(held, range(4), background=True)")
    [marker] = [
        m["content"]["data"]["state"]["marker"]
        for m in started.messages
        if "marker" in m["content"].get("data", {}).get("state", {})
    ]
    nb.start("print('waiting', flush=True); job.result()")
    nb.listen(lambda reply: "waiting" in reply.stdout)
    nb.client.control_channel.send(
        nb.client.session.msg("nbpar_cancel_request", {"marker": marker})
    )
    assert nb.listen().error == "JobCancelled"


@pytest.mark.local
@pytest.mark.full
def test_the_kernels_end_stops_a_job(new_kernel):
    kernel = new_kernel()
    kernel.run("import time; job = nbpar.map(time.sleep, [60, 60], workers=2, background=True)")
    wait_until(lambda: len(kernel.descendants()) >= 2)
    family = kernel.descendants()
    kernel.manager.shutdown_kernel()
    wait_until(lambda: not running(family))


@pytest.mark.once
@pytest.mark.full
def test_a_script_waits_for_a_job_or_stops_it_at_exit(script):
    done = script("""
        import asyncio, time, nbpar
        async def main():
            return await asyncio.gather(*(nbpar.map(abs, [-n], background=True) for n in (1, 2)))
        print(asyncio.run(main()))
        failed = nbpar.map(lambda x: 1 / x, [0], background=True)
        while not failed.done():
            time.sleep(0.01)
        nbpar.map(time.sleep, [600], background=True)
        """)
    assert (done.returncode, done.stdout) == (0, "[[1], [2]]\n")
    assert "stopped 1 unfinished job at exit" in done.stderr
    assert done.stderr.count("Traceback") == done.stderr.count("ZeroDivisionError") == 1


@pytest.mark.cluster_sample
def test_a_cell_binds_its_names_when_it_ends(nb):
    cell = "%%nbpar --background job --out a,b@1\na = b = held(2 * rank) + base\nrank"
    nb.run("base = 1")
    started = nb.run(cell)
    assert started.value is None
    assert nb.eval("base = 5; until(lambda: job.partial); job.partial, 'a' in dir()") == (
        {0: {"a": 1}},
        False,
    )
    assert "still running" in nb.fail(cell, "UsageError").message
    assert nb.eval("go(); until(job.done); a, b, job.result()") == ([1, 21], 21, [0, 1])
    nb.hear(started, lambda reply: "the job has set `a`, `b`" in reply.stderr)


@pytest.mark.once
def test_spawn_and_an_empty_map(nb):
    assert nb.eval("nbpar.spawn(lambda r, n: r + n, (5,), background=True).result()") == [5, 6]
    assert nb.eval("job = nbpar.map(abs, [], background=True); job.done(), job.result()") == (
        True,
        [],
    )


@pytest.mark.once
@pytest.mark.parametrize(
    ("cell", "error", "says"),
    [
        (
            "%%nbpar --loop --background j\nfor x in [1]: abs(x)",
            "UsageError",
            "changes the notebook's variables",
        ),
        ("%%nbpar --background\n1", "UsageError", "takes a name"),
        ("%%nbpar --background a --out a\na = 1", "UsageError", "both the job"),
        ("%%nbpar --background j -n 0\n1", "UsageError", "needs workers"),
        ("%%nbpar --background j --keep m\nm = 1", "UsageError", "kept `m`"),
        ("%%nbpar --background j --setup\nm = 1", "UsageError", "cannot take --background"),
        ("nbpar.map(abs, [1], background=True, workers=0)", "ValueError", "needs workers"),
        ("nbpar.map(abs, [1], background='job')", "OptionError", "True or False"),
        ("nbpar.imap(abs, [1], background=True)", "TypeError", "Only nbpar.map, apply and spawn"),
        (
            "f = open(os.devnull, 'w'); nbpar.map(lambda x: f, [1], background=True)",
            "TransferError",
            "`f`",
        ),
    ],
)
def test_what_cannot_be_a_job_is_refused_with_the_reason(nb, cell, error, says):
    assert says in nb.fail(cell, error).message
    assert "job  " not in nb.run("%nbpar status").stdout


@pytest.mark.local
@pytest.mark.once
def test_jobs_share_the_budget_of_processes(nb):
    nb.run("job = nbpar.map(held, [2, 3], background=True)")
    assert "budget of 3" in nb.fail("nbpar.map(abs, [1, 2], max_procs=3)", "ForkBombError").message
    assert nb.eval("go(); job.result()") == [20, 30]


@pytest.mark.once
@pytest.mark.parametrize("items", ["range(5)", "iter(range(5))"])
def test_a_job_writes_to_a_folder_and_resumes(nb, items):
    call = f"job = nbpar.map(held, {items}, to='out', background=True)"
    nb.run(call)
    assert nb.eval("until(lambda: len(job.partial) == 2); dict(job.partial)") == {0: 0, 1: 10}
    assert "another" in nb.fail(call, "NbparError").message.lower()
    assert nb.eval("job.cancel(), dict(job.partial)") == (True, {0: 0, 1: 10})
    assert "already has 2 results" in nb.run(f"go(); {call}").stderr
    assert nb.eval("list(job.result())") == [0, 10, 20, 30, 40]
    assert nb.eval(f"{call}; job.done(), list(job.result())") == (True, [0, 10, 20, 30, 40])


@marks.pandas
@pytest.mark.once
@pytest.mark.parametrize(
    ("data", "function", "options"),
    [
        ("df", "lambda row: held(2) + row.a", "axis=1"),
        ("df", "lambda column: held(2) + column.sum()", "axis=0"),
        ("df['a']", "lambda a: held(2) + a", ""),
        ("df.groupby('k')[['a']]", "lambda group: group + held(2)", ""),
        ("df.groupby('k')['a']", "lambda group: group.sum() + held(2)", ""),
    ],
)
def test_apply_combines_the_results_with_the_data_as_it_was(nb, data, function, options):
    nb.run(
        "import pandas as pd; df = pd.DataFrame({'k': [1, 2, 1, 2, 3, 3], 'a': range(6)}, index=list('uvwxyz'))"
    )
    nb.run(f"kept = df.copy(); job = nbpar.apply({data}, {function}, background=True, {options})")
    nb.run("df.iloc[:] = 9; df.drop('u', inplace=True); df.columns = ['x', 'y']; go(); df = kept")
    assert nb.eval(f"job.result().equals({data}.apply({function}, {options}))")


@marks.needs("polars")
@pytest.mark.once
@pytest.mark.full
def test_apply_on_polars(nb):
    nb.run("import polars as pl; df = pl.DataFrame({'k': [1, 2, 1], 'a': [1, 2, 3]})")
    nb.run("""
        jobs = [
            nbpar.apply(df, lambda row: row[1] + held(2), background=True),
            nbpar.apply(df.group_by("k"), lambda g: g.head(held(2) // 20), background=True),
        ]
        df.extend(df.clone()); go()
        """)
    assert nb.eval("[job.result().rows() for job in jobs]") == [
        [(21,), (22,), (23,)],
        [(1, 1), (2, 2)],
    ]


@pytest.mark.local
@pytest.mark.once
@pytest.mark.full
def test_a_guard_stops_only_the_job_that_passed_its_limit(nb):
    nb.run("""
        def hog(_):
            kept = b"x" * (400 << 20)
            time.sleep(30)
        innocent = nbpar.map(held, [2], background=True)
        greedy = nbpar.map(hog, [0], max_memory="200MB", background=True)
        """)
    nb.fail("greedy.result()", "MemoryLimitError")
    assert nb.eval("go(); innocent.result()") == [20]


@marks.posix
@pytest.mark.local
@pytest.mark.once
def test_an_interrupt_while_a_job_starts_leaves_nothing(nb):
    nb.run("def items():\n    yield 1\n    print('reading', flush=True)\n    held(2)")
    nb.start("nbpar.map(abs, items(), to='out', background=True)")
    nb.listen(lambda reply: "reading" in reply.stdout)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert re.search("0 busy|none running", nb.run("%nbpar status").stdout)
    assert nb.eval("list(nbpar.map(abs, [1], to='out', background=True).result())") == [1]


@pytest.mark.once
def test_a_seeded_notebooks_job_draws_what_the_plain_call_would(nb):
    nb.run("import random\ndef draw(_): return random.random()")
    cell = "random.seed(0); a = nbpar.map(draw, range(3){0}); b = nbpar.map(draw, range(3){0}); c = random.random()\n"
    plain = nb.eval(cell.format("") + "a, b, c")
    assert nb.eval(cell.format(", background=True") + "a.result(), b.result(), c") == plain
    assert plain[0] != plain[1]
    nb.run("random.seed()")


@pytest.mark.once
def test_an_ended_job_holds_none_of_the_data_that_it_was_sent(nb):
    nb.run("""
        import gc, weakref
        class Data: pass
        data, item = Data(), Data(); refs = weakref.ref(data), weakref.ref(item)
        job = nbpar.map(lambda x: bool(data), [item], background=True); job.result()
        """)
    nb.run("del data, item; until(lambda: gc.collect() >= 0 and not any(ref() for ref in refs))")
