"""These tests stop a loop and resume it, and check `--retries` and `--errors collect`."""

import pytest
from support import marks

pytestmark = pytest.mark.once

#: `calls` lists the items for which `work` has finished since it was last asked.
WORK = """
    import pathlib, tempfile
    marks = pathlib.Path(tempfile.mkdtemp(dir="."))
    def mark(x):
        os.close(tempfile.mkstemp(prefix=f"{x}-", dir=marks)[0])
    def calls():
        found = [(int(path.name.split("-")[0]), path.unlink())[0] for path in marks.iterdir()]
        return sorted(found)
    def work(x):
        assert x != 5, "five"
        mark(x)
        return [x * x]
"""
MENDED = "def work(x):\n    mark(x)\n    return [x * x]"
SQUARES = [[x * x] for x in range(9)]
LOOP = "for x in range(9):\n    total += 1\n    out.append(work(x))"


@pytest.fixture
def nb(nb):
    nb.run(WORK)
    return nb


def stop_and_resume(nb, cell, flags="-n 1"):
    assert "with --resume" in nb.fail(f"%%nbpar --loop {flags}\n{cell}", "AssertionError").traceback
    nb.run(MENDED)
    return nb.run(f"%%nbpar --loop --resume {flags}\n{cell}")


@pytest.mark.cluster_sample
@pytest.mark.parametrize(
    "in_cell", [True, False], ids=["set in the cell", "set in an earlier cell"]
)
def test_only_the_unfinished_iterations_are_computed(nb, in_cell):
    nb.run("out, total = [], 0")
    reply = stop_and_resume(nb, "out, total = [], 0\n" * in_cell + LOOP)
    assert "4 iterations ran in 1 worker; reused 5 iterations" in reply.stderr
    assert nb.eval("out, total, x, calls()") == (SQUARES, 9, 8, list(range(9)))


def test_iterations_that_finished_ahead_of_the_error_are_reused(nb):
    nb.run("""
        def work(x):
            while x == 0 and len([*marks.iterdir()]) < 8:
                time.sleep(0.01)
            assert x
            mark(x)
            return [x * x]
    """)
    stop_and_resume(nb, "out = [work(x) for x in range(9)]", "-n 2 --timeout 60")
    assert nb.eval("out, calls()") == (SQUARES, list(range(9)))


@marks.posix
def test_an_interrupt_loses_nothing(nb):
    nb.run("def work(x):\n    time.sleep(600 if x == 5 else 0.25)\n    mark(x)\n    return [x * x]")
    cell = "out = []\nfor x in range(9):\n    out.append(work(x))\n    print(len(out))"
    nb.start(f"%%nbpar --loop -n 1\n{cell}")
    nb.listen(lambda reply: "5\n" in reply.stdout)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    nb.run(MENDED)
    assert nb.run(f"%%nbpar --loop --resume\n{cell}").stdout.split() == list("123456789")
    assert nb.eval("out, calls()") == (SQUARES, list(range(9)))


@pytest.mark.parametrize("in_cell", [True, False], ids=["made again", "the same"])
def test_items_that_were_changed_in_place(nb, in_cell):
    make = "rows = [{'x': x, 'n': 0} for x in range(9)]\n"
    nb.run(make)
    loop = "out = []\nfor x, row in enumerate(rows):\n  row['n'] += 1\n  row['y'] = work(x)\n  out.append(row)"
    stop_and_resume(nb, make * in_cell + loop)
    assert nb.eval("rows") == [{"x": x, "n": 1, "y": [x * x]} for x in range(9)]
    assert nb.eval("all(a is b for a, b in zip(out, rows)), calls()") == (True, list(range(9)))


def test_a_generator_and_a_schedule(nb):
    loop = "for x in (k for k in range(9)):\n    n += 1\n    out.append(work(n - 1))"
    stop_and_resume(nb, f"out, n = [], 0\n{loop}")
    assert nb.eval("out, n, calls().count(0)") == (SQUARES, 9, 1)


def test_values_that_the_notebook_changes_are_replayed_as_they_were(nb):
    loop = (
        "for x in range(9):\n  y = work(x)\n  if acc is None:\n    acc = y\n  else:\n    acc += y"
    )
    stop_and_resume(nb, f"acc = None\n{loop}")
    assert nb.eval("acc") == [x * x for x in range(9)]


def test_an_earlier_loop_of_the_cell_is_reused_too(nb):
    nb.run("out, total = [], 0")
    stop_and_resume(nb, f"for k in (20, 21):\n    out.append(work(k))\n{LOOP}")
    assert nb.eval("out, calls()") == ([[400], [441], *SQUARES], [*range(9), 20, 21])


def test_a_file_gets_each_line_once(nb):
    loop = "for x in range(9):\n  y = work(x)\n  with open('log', 'a') as file:\n    print(y, file=file)"
    stop_and_resume(nb, f"out = []\n{loop}\n  out.append(y)")
    assert nb.eval("open('log').read().split(), out") == ([*map(str, SQUARES)], SQUARES)


def test_a_file_that_would_get_a_line_twice_is_refused(nb):
    cell = "for x in range(9):\n    print(x, file=log, flush=True)\n    y = work(x)"
    nb.run("log = open('log', 'w')")
    nb.fail(f"%%nbpar --loop\n{cell}", "AssertionError")
    message = nb.fail(f"%%nbpar --loop --resume\n{cell}", "LoopError").message
    assert "its effects on `log` cannot be taken back" in message
    nb.run("log.close()")


@pytest.mark.parametrize(
    ("change", "cell", "problem"),
    [
        ("items[2] = 20", "", "its items have changed, from item 2 on"),
        ("items.pop()", "", "it had 9 items, and now has 8"),
        ("out.pop()", "", "`out` has been changed"),
        ("", "; print(x)", "its text has changed"),
    ],
)
def test_a_change_is_named_and_nothing_is_lost(nb, change, cell, problem):
    loop = "for x in items:\n    out.append(work(x))"
    nb.run("out, items = [], list(range(9))")
    nb.fail(f"%%nbpar --loop\n{loop}", "AssertionError")
    before = nb.eval(f"{change}\nout")
    assert problem in nb.fail(f"%%nbpar --loop --resume\n{loop}{cell}", "LoopError").message
    assert nb.eval("out") == before != []


def test_the_failed_item_may_be_replaced_and_changed_data_is_named(nb):
    loop = "out = [work(x) * times for x in items]"
    nb.run("items, times = list(range(9)), 1")
    nb.fail(f"%%nbpar --loop -n 1\n{loop}", "AssertionError")
    nb.run("items[5], times = 50, 2")
    assert "`times` has changed" in nb.run(f"%%nbpar --loop --resume\n{loop}").stderr
    assert nb.eval("out[4:6]") == [[16], [2500, 2500]]


def test_there_is_nothing_to_resume_after_a_loop_has_finished(nb):
    cell = "out = [work(x) for x in range(9)]"
    stop_and_resume(nb, cell)
    assert "nothing to resume" in nb.run(f"%%nbpar --loop --resume\n{cell}").stderr
    assert nb.eval("calls()") == sorted([*range(9)] * 2)


@pytest.mark.cluster_sample
def test_collect_leaves_out_the_effects_and_resume_fills_the_gaps(nb):
    nb.run("out, total, rows = [], 0, [{'x': x} for x in range(9)]")
    cell = "for row in rows:\n  total += 1\n  row['seen'] = True\n  out.append(work(row['x']))"
    reply = nb.run(f"%%nbpar --loop --errors collect\n{cell}")
    assert "1 iteration failed and was left out:\n  item 5 ({'x': 5}): " in reply.stderr
    assert "AssertionError on line 5: five" in reply.stderr
    assert nb.eval("out, total, rows[5]") == (SQUARES[:5] + SQUARES[6:], 8, {"x": 5})
    nb.run(MENDED)
    nb.run(f"%%nbpar --loop --resume\n{cell}")
    assert nb.eval("out, total, calls()") == (SQUARES, 9, list(range(9)))


def test_collect_goes_on_after_a_crash_and_an_error_in_the_notebook(nb):
    loop = "for x in range(6):\n  x == 2 and os._exit(3)\n  out[x + 10 * (x == 4)] = pow(x, 2)"
    reply = nb.run(f"%%nbpar --loop --errors collect\nout = [None] * 6\n{loop}\nout")
    assert reply.result == [0, 1, None, 9, None, 25]
    assert "item 2: WorkerDied" in reply.stderr
    assert "item 4: IndexError on line 5" in reply.stderr


@pytest.mark.parametrize("workers", [0, 2])
def test_a_schedule_goes_on_past_a_failed_iteration(nb, workers):
    loop = "for _ in range(9):\n    n += 1\n    out.append(work(n - 1))"
    reply = nb.run(f"%%nbpar --loop --errors collect -n {workers}\nout, n = [], 0\n{loop}\nout, n")
    assert reply.result == (SQUARES[:5] + SQUARES[6:], 9)
    assert "item 5: AssertionError on line 5: five" in reply.stderr


def test_a_retry_starts_from_the_state_before_the_iteration(nb):
    nb.run("""
        def flaky(x):
            mark(x)
            assert len([*marks.glob(f"{x}-*")]) > x % 3
            return x
        out, total, rows = [], 0, [{"x": x, "n": 0} for x in range(6)]
    """)
    cell = "for row in rows:\n  total += 1\n  row['n'] += 1\n  out.append(flaky(row['x']))"
    nb.run(f"%%nbpar --loop --retries 2\n{cell}")
    assert nb.eval("out, total, {row['n'] for row in rows}") == (list(range(6)), 6, {1})
    assert nb.eval("calls()") == [0, 1, 1, 2, 2, 2, 3, 4, 4, 5, 5, 5]
    reply = nb.fail(f"%%nbpar --loop --retries 1\n{cell}", "AssertionError")
    assert "The iteration was tried 2 times" in reply.traceback


def test_an_error_above_the_loop_does_not_lose_the_finished_iterations(nb):
    cell = "%%nbpar --loop -n 1 {}\nout = [] + start\nfor x in range(9):\n    out.append(work(x))"
    nb.run("start = []")
    nb.fail(cell.format(""), "AssertionError")
    nb.run(f"{MENDED}\ndel start")
    nb.fail(cell.format("--resume"), "NameError")
    nb.run("start = []")
    nb.run(cell.format("--resume"))
    assert nb.eval("out, calls()") == (SQUARES, list(range(9)))


def test_iterations_whose_files_have_changed_are_computed_again(nb):
    nb.run("def save(x):\n    pathlib.Path(f'out{x}').write_text(str(work(x)))")
    cell = (
        "for path in [*pathlib.Path().glob('out*')]: os.remove(path)\nfor x in range(9):\n  save(x)"
    )
    assert "are computed again" in stop_and_resume(nb, cell).stderr
    assert nb.eval("[open(f'out{x}').read() for x in range(9)]") == [*map(str, SQUARES)]


@marks.pandas
@pytest.mark.parametrize(
    "cell",
    [
        "for row in df.itertuples():\n    df.at[row.Index, 'y'] = work(row.x)[0]",
        "df['y'] = df.apply(lambda row: work(row.x)[0], axis=1)",
        "for x in df.x:\n    pd.DataFrame([work(x)]).to_csv('log', mode='a', header=False)\n"
        "df['y'] = pd.read_csv('log', header=None)[1]",
    ],
    ids=["itertuples", "apply", "to_csv"],
)
def test_frames(nb, cell):
    nb.run("import pandas as pd\ndf = pd.DataFrame({'x': range(9), 'y': 0})")
    stop_and_resume(nb, cell)
    assert nb.eval("df.y.tolist(), calls()") == ([x * x for x in range(9)], list(range(9)))


def test_an_object_that_all_the_items_hold_is_still_the_notebooks(nb):
    loop = "for x, held in [(x, config) for x in range(9)]:\n    out.append((work(x), held))"
    stop_and_resume(nb, f"config, out = {{}}, []\n{loop}", "-n 2")
    assert nb.eval("[y for y, held in out if held is config]") == SQUARES


@pytest.mark.parametrize(
    ("test", "expected"),
    [("x == 2", 2), ("x in (2, 7)", 7), ("x == 5 and 5 in work.__code__.co_consts", None)],
    ids=["by a reused iteration", "by a later one too", "only by the iteration that failed"],
)
def test_a_name_that_only_some_iterations_set_ends_as_in_the_plain_cell(nb, test, expected):
    cell = f"hit, out = -1, []\nfor x in range(9):\n    if {test}:\n        hit = abs(x)\n    out.append(work(x))"
    reply = stop_and_resume(nb, cell)
    assert nb.eval("[globals().get('hit')]") == [expected]
    assert ("`hit` could not be brought" in reply.stderr) == (expected is None)
