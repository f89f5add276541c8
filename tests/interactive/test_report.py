"""These tests run work that has one known limit, and read the report."""

import re
import time

import pytest
from support import marks

from nbpar.runtime.common.protocol import ChunkOutcome
from nbpar.runtime.report import tables
from nbpar.runtime.report.timeline import Span, Timeline

SETUP = """
    def spin(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end: pass
    def slowly(items):
        for item in items:
            time.sleep(0.1)
            yield item
"""


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


#: Each case has a call, the limit's name, and what its sentence must say.
CAUSES = [
    ("nbpar.map(time.sleep, [0.01] * 8 + [1.0])", "straggler", "item 8 (1.0), which took 1.", "split it"),
    ("nbpar.map(time.sleep, [0.1] * 8 + [0.8])", "straggler", "item 8 (0.8)", "put it first"),
    ("nbpar.spawn(lambda rank: time.sleep(0.1 + rank))", "straggler", "rank 1", "more evenly"),
    ("nbpar.map(time.sleep, [0.01] * 8 + [30], timeout=1, errors='collect')", "straggler", "item 8 (30), which was cut off after 1.", "did not finish"),
    ("nbpar.map(lambda n: time.sleep(0.01 if n < 8 else 1.5 if os.path.exists('tried') else 0.3) or (n == 8 and not os.path.exists('tried') and (open('tried', 'w'), os._exit(1))), range(9), retries=1)", "straggler", "item 8, which took 1.", "split it"),
    ("import joblib; [joblib.Parallel(cpus, 'nbpar')(joblib.delayed(spin)(0.1) for _ in range(8 * cpus)) for warm in (False, True)]", "computing", "in your code", "%prun"),
    ("nbpar.map(time.sleep, [0.4] * 3)", "few items", "only 3 items", "smaller items"),
    ("table = {n: [n] for n in range(300_000)}; nbpar.map(lambda n: table[n], range(4))", "large variable", "`table` (", "table = nbpar.share(table)"),
    ("nbpar.map(abs, range(1_000_000))", "small items", "too small", "more work"),
    ("nbpar.map(len, [[str(n) for n in range(200_000)] for _ in range(8)])", "large items", "MiB of items", "pass paths"),
    ("nbpar.map(lambda n: [[0.5] * 10**6] , range(8)); None", "large results", "MiB of results", "return only"),
    ("nbpar.map(time.sleep, slowly([0.01] * 8))", "notebook", "made the items", "move that work"),
    ("nbpar.map(spin, [0.04] * (40 * cpus), workers=3 * cpus)", "too many workers", "took turns", "workers="),
    ("nbpar.map(abs, range(4))", "too little work", "serial code would have been faster", "takes longer"),
    ("nbpar.map(spin, [0.05] * 30)", "computing", "of the time in your code", ""),
    ("nbpar.map(time.sleep, [0.05] * 30)", "computing", "seldom used a CPU", "more workers"),
    ("nbpar.map(lambda b: [spin(0.01) for _ in b], range(50), batch_size=50)", "few items", "only 1 call", "smaller batch_size"),
    ("import subprocess; nbpar.map(lambda _: subprocess.call([sys.executable, '-Sc', 'sum(range(10**7))']), range(12))", "computing", "in your code", ""),
    ("job = nbpar.map(spin, [30] * cpus, workers=cpus, background=True); nbpar.map(spin, [0.03] * 20 * cpus, workers=cpus); r = nbpar.report(); job.cancel()", "other run", "Another run", "wait for it"),
    ("nbpar.spawn(lambda rank: spin(0.7) if rank else time.sleep(0.7))", "straggler", "Rank 1 used a CPU", "if they wait"),
    ("nbpar.map(lambda _: spin(0.1) or os._exit(1), range(4), errors='collect')", "stopped", "Too little of the work succeeded", ""),
    ("nbpar.shutdown(); nbpar.map(time.sleep, [0.1] * 2)", "starting", "Starting the workers", "warm"),
]  # fmt: skip


@pytest.mark.once
@pytest.mark.local
@pytest.mark.alone
@pytest.mark.full
@pytest.mark.parametrize(("call", "limit", "cause", "remedy"), CAUSES, ids=[c[1] for c in CAUSES])
def test_the_sentence_names_the_cause_and_its_remedy(nb, call, limit, cause, remedy):
    nb.run("cpus, r = nbpar.system.granted_cpus(), None")
    if (cpus := nb.eval("cpus")) < 2 or (cpus > 8 and "cpus" in call):
        pytest.skip("needs two CPUs, and few enough for some workers to fill")
    nb.run(f"nbpar.map(time.sleep, [0.1] * 24, workers={'3 * cpus' if 'cpus' in call else 2});")
    nb.run(f"{call};")
    found, sentence, text = nb.eval("r = r or nbpar.report(); r.limit, r.advice, str(r)")
    assert ("seldom" in sentence) == ("seldom" in cause)
    assert found == limit, text
    assert cause in sentence.partition(";")[0]
    assert remedy in sentence.partition(";")[2]


@pytest.mark.once
@pytest.mark.local
def test_data_that_is_already_shared_is_not_blamed(nb):
    nb.run(
        "import numpy as np; x = nbpar.share(np.ones(1 << 23)); nbpar.map(lambda i: x[i::512].sum(), range(4));"
    )
    assert nb.eval("r = nbpar.report(); r.sent[0].already_shared, 'share' in r.advice") == (
        64 << 20,
        False,
    )


@marks.pandas
@pytest.mark.once
def test_the_report_of_an_apply_covers_the_librarys_part(nb):
    nb.run("""
        import pandas as pd
        class Slow(pd.Series):
            def apply(self, function):
                time.sleep(0.3)
                return super().apply(function)
        nbpar.map(abs, [1, 2]); nbpar.apply(Slow([1, 2]), abs)
        """)
    assert nb.eval("r = nbpar.report(); r.seconds > 0.6, r.lanes[0][0].start > 0.3, r.title") == (
        True,
        True,
        "`abs`",
    )


@pytest.mark.cluster_sample
def test_the_report_has_the_runs_figures_as_data_text_and_a_picture(nb):
    nb.run("""
        import numpy as np
        data, small = np.ones(1 << 18), 3
        def work(name):
            time.sleep(0.3 if "<" in name else 0.01)
            return data[small]
        nbpar.map(work, ["a", "<img src=x> `y`", "b", "c"])
        r = nbpar.report()
        """)
    assert nb.eval("r.title, r.done, r.workers, len(r.lanes), r.profile") == (
        "`work`",
        4,
        2,
        2,
        None,
    )
    assert nb.eval("list(r.time)") == ["starting", "sending", "computing", "returning", "waiting"]
    assert nb.eval("sum(r.time.values()) / r.seconds") == pytest.approx(1, abs=0.02)
    assert nb.eval("r.time['computing'] * 2 >= 0.33 and r.slowest[0].seconds >= 0.3")
    assert nb.eval("r.slowest[0].name") == "item 1 ('<img src=x> `y`')"
    assert nb.eval("[(v.label, v.shared) for v in r.sent]") == [("data", 2 << 20), ("small", 0)]
    [shown] = nb.run("%nbpar report").displays
    assert shown.keys() == {"text/plain", "text/html"}
    assert len(re.findall(r"^worker \d +\|[s>#<.]{72}\|$", shown["text/plain"], re.MULTILINE)) == 2
    assert "&lt;img src=x&gt; &#96;y&#96;" in shown["text/html"]
    assert not re.search("<(img|script|style|svg)", shown["text/html"])


@pytest.mark.once
@pytest.mark.parametrize(
    "cell",
    [
        "nbpar.map(outer, range(4), profile=True)",
        "%%nbpar --profile\nfor x in range(2): outer(x)",
        "%%nbpar --loop --profile\nfor x in range(4): outer(x)",
        "nbpar.map(outer, range(4), profile=True, background=True).result()",
    ],
)
def test_the_profile_is_merged_by_the_users_own_functions(nb, cell):
    nb.run("""
        def inner(x):
            time.sleep(0.05)
        def outer(x):
            return sorted([1, 2], key=lambda _: inner(x) or 0) and spin(0.001)
        """)
    nb.run(cell)
    rows = nb.eval("{f.name: (f.calls, f.seconds, f.own_seconds) for f in nbpar.report().profile}")
    assert rows.keys() - {"(top level)", "outer.<locals>.<lambda>", "<lambda>"} == {
        "inner",
        "outer",
        "spin",
    }
    assert next(iter(rows)) == "inner"
    assert (rows["inner"][0], rows["outer"][0]) == (8, 4)
    assert rows["outer"][1] > rows["inner"][2] >= 0.39 > rows["outer"][2]
    assert re.search(r"`inner` \(Cell In\[\d+\], line 1\)", nb.run("print(nbpar.report())").stdout)


@pytest.mark.once
def test_a_run_that_failed_or_had_no_workers_claims_no_cause(nb):
    nb.fail("nbpar.map(lambda x: 1 / x, [0, 1])", "ZeroDivisionError")
    assert nb.eval("r = nbpar.report(); r.limit, r.was_stopped") == ("stopped", True)
    nb.run("nbpar.map(abs, [1], workers=0)")
    assert "had no workers" in nb.fail("%nbpar report", "UsageError").message
    nb.run("nbpar.map(abs, [])")
    assert "nothing to compute" in nb.fail("%nbpar report", "UsageError").message


@pytest.mark.full
def test_a_timeline_of_a_million_items_stays_small_and_keeps_its_totals():
    timeline, outcome = Timeline(), ChunkOutcome(1, 1e-7, [], 0.0, call_seconds=1e-7)
    for index in range(1_000_000):
        if index % 10 == 0:
            timeline.note_chunk(0, time.perf_counter(), 0.0, outcome)
        timeline.note_item(0, index, index, str, cut_off=False)
    assert len(timeline.lanes[0]) < 400
    assert sum(Span(*span).computing for span in timeline.lanes[0]) == pytest.approx(0.01)
    assert sorted(item.position for item in timeline.slowest) == list(range(999_995, 1_000_000))


def test_a_lane_shows_long_spans_in_order_and_short_ones_in_proportion():
    assert tables.columns([Span(0, 8, 2, 1, 4, 1)], 10, 10) == [
        *["starting"] * 2, "sending", *["computing"] * 4, "returning", *["waiting"] * 2
    ]  # fmt: skip
    shown = tables.columns([Span(n, n + 1, computing=0.3) for n in range(1000)], 1000, 100)
    assert shown.count("computing") == pytest.approx(30, abs=1)
