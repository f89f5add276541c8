"""These tests look at a failed item's variables, and run it again under the debugger."""

import re

import pytest
from support import marks

#: `frames()` gives the variables of the last error's frames, by function.
SETUP = """
    import traceback
    def frames(error=None):
        steps = traceback.walk_tb((error or sys.last_value).__traceback__)
        return {frame.f_code.co_name: frame.f_locals for frame, _ in steps}
    def ratio(a, b):
        gap = a - b
        return a / gap
    def work(x):
        half = x // 2
        return ratio(x, 3)
"""


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


@pytest.mark.cluster_sample
@pytest.mark.parametrize(
    "cell",
    [
        "nbpar.map(work, range(5))",
        "%%nbpar\nwork(3 + rank)",
        "%%nbpar --loop\nout = []\nfor x in range(5):\n    out.append(work(x))",
        "%%nbpar --loop\nout, shared = [], [1]\nfor x in [[2], [3]]:\n    out.append((shared, x, work(x[0])))",
        marks.full("with nbpar.Executor(1) as pool: pool.submit(work, 3).result()"),
    ],
)
def test_debug_shows_the_failed_frames_variables(nb, cell):
    nb.run("LIMIT = 77")
    nb.fail(cell, "ZeroDivisionError")
    reply = nb.type_into("%debug", "p a, gap, LIMIT", "up", "p half + 1000", "q")
    assert "(3, 0, 77)" in reply.stdout
    assert "1001" in reply.stdout


@pytest.mark.once
def test_globals_are_the_workers_unless_they_are_large_and_as_sent(nb):
    nb.run("""
        model, large_model, cache, table = None, None, {}, list(range(100_000))
        def lazy(i):
            global model, large_model
            model, large_model, cache[i] = {"w": 0}, table * 2, 5
            return 1 / model["w"]
        """)
    nb.fail("nbpar.map(lazy, [3])", "ZeroDivisionError")
    text = nb.type_into("%debug", "p model, cache, table[-1]", "p large_model", "q").stdout
    assert "({'w': 0}, {3: 5}, 99999)" in text
    assert "<list of 200,000 items, left in the worker>" in text


@pytest.mark.once
def test_each_rerun_gets_the_item_as_it_was(nb):
    nb.fail("nbpar.map(lambda d: 1 / d.pop('k'), [{'k': 0}])", "ZeroDivisionError")
    for _ in range(2):
        assert "ZeroDivisionError" in nb.type_into("%nbpar debug", "c", "q").stdout


@pytest.mark.once
@pytest.mark.parametrize("flags", ["", "--errors collect"])
def test_an_iteration_starts_from_the_state_that_it_found(nb, flags):
    loop = (
        "total, out = 0, []\nfor x in range(6):\n    total += x\n    out.append(x)\n    y = work(x)"
    )
    nb.attempt(f"%%nbpar --loop {flags}\n{loop}")
    left = nb.eval("total, out")
    text = nb.type_into("%nbpar debug", "c", "p total, out", "q").stdout
    assert "(6, [0, 1, 2, 3])" in text
    assert "as the loop left it" not in text
    assert nb.eval("total, out") == left
    nb.fail(
        "%%nbpar --loop\nfor x in range(6):\n    total += 1\n    out[abs(x) * 9] = 0", "IndexError"
    )
    assert "`out`, `total` is as the loop left it" in nb.type_into("%nbpar debug", "q").stdout


@pytest.mark.once
def test_a_cells_own_variables_are_the_workers(nb):
    nb.run("zero = 'the notebook has this'")
    nb.fail("%%nbpar -n 1\nzero = rank * 5\n5 / zero", "ZeroDivisionError")
    assert "[0, 0]" in nb.type_into("%debug", "p [zero, rank]", "q").stdout
    assert nb.eval("zero") == "the notebook has this"


@pytest.mark.once
def test_verbose_tracebacks_show_them(nb):
    nb.run("%xmode Verbose")
    try:
        text = nb.fail("nbpar.map(work, range(5))", "ZeroDivisionError").traceback
        plain = nb.fail("work(3)", "ZeroDivisionError").traceback
    finally:
        nb.run("%xmode Context")
    assert "ratio(a=3, b=3)" in text
    values = re.compile(r"^ +\w+ = \d+$", re.MULTILINE)  # Some versions of IPython list none.
    assert values.findall(text) == values.findall(plain)


@pytest.mark.once
def test_what_is_large_or_unsafe_is_described_and_causes_no_second_error(nb):
    nb.run("""
        import tempfile, threading, numpy as np
        class Slow:
            def __init__(self): self.path = "a.tif"
            def __reduce__(self): time.sleep(600)
            def __repr__(self): time.sleep(600)
        class Fragile:
            def __setstate__(self, state): os._exit(1)
        class Final:
            def __del__(self): open(f"deleted in {os.getpid()}", "w").close()
        class Plain:
            def __init__(self): self.n = 4
        def awkward(x):
            import wave
            small, big, long, text = np.arange(3), np.zeros((1000, 1000)), [0] * 10**6, "ab" * 10**6
            row, lock, lazy, slow, fragile = big[0, :2], threading.Lock(), (n for n in [1]), Slow(), [Fragile()]
            final, plain, foreign, nested = Final(), Plain(), wave.Error("x"), {"deep": [big]}
            raise KeyError(x)
        """)
    nb.fail("nbpar.map(awkward, [1])", "KeyError")
    shown = nb.eval(
        "v = frames()['awkward']; {name: repr(value)[:90] for name, value in v.items()}"
    )
    left = ", left in the worker>"
    assert shown["small"] == "array([0, 1, 2])"
    assert shown["row"] == "array([0., 0.])"
    assert shown["big"] == f"<ndarray of shape (1000, 1000) and type float64{left}"
    assert shown["long"] == f"<list of 1,000,000 items{left}"
    assert shown["text"].startswith("<str of length 2,000,000 that starts with 'abab")
    for name in ("lock", "lazy", "slow", "fragile", "final", "foreign", "nested", "wave"):
        assert shown[name].endswith(left), name
    assert nb.eval("v['big'].shape, len(v['big']), len(v['long'])") == ((1000, 1000), 1000, 10**6)
    assert "%nbpar debug" in nb.fail("v['big'].sum()", "AttributeError").message
    assert nb.eval("type(v['plain']) is Plain, v['plain'].n, v['slow'].path") == (True, 4, "a.tif")
    assert nb.eval("'wave' in sys.modules, os.path.exists(f'deleted in {os.getpid()}')") == (
        False,
        False,
    )


@pytest.mark.once
@pytest.mark.full
def test_variables_are_those_of_the_moment_and_reach_into_causes(nb):
    nb.run("""
        seen = []
        def fails(x):
            mine = seen
            mine[:] = [x]
            try:
                ratio(x, x)
            except ZeroDivisionError as error:
                raise ValueError(x) from error
        errors = nbpar.map(fails, range(3000), errors="collect", workers=1)
        """)
    assert nb.eval("[frames(e)['fails']['mine'] for e in errors[:100]]") == [
        [n] for n in range(100)
    ]
    assert nb.eval("frames(errors[7].__cause__)['ratio']") == {"a": 7, "b": 7, "gap": 0}
    assert nb.eval("frames(errors[-1])['fails'], errors[-1].args") == ({}, (2999,))


@pytest.mark.cluster_sample
def test_nbpar_debug_steps_through_the_failed_item_and_stops_at_its_error(nb):
    nb.fail("nbpar.map(work, range(5))", "ZeroDivisionError")
    text = nb.type_into(
        "%nbpar debug", "p x + 100", "n", "p half + 200", "c", "p gap + 300", "q"
    ).stdout
    assert "Running item 3 again" in text
    assert all(f"{value}\n" in text for value in (103, 201, 300))
    assert "ZeroDivisionError: division by zero" in text
    assert nb.eval("sys.last_value.partial[1]") == -0.5
    nb.run("def work(x):\n    return x * 1000")
    assert "ran without an error, and returned 3000" in nb.type_into("%nbpar debug", "c").stdout
    assert "without an error" not in nb.type_into("%nbpar debug", "q").stdout
    nb.run("del work")
    assert "`work`, which has been deleted" in nb.fail("%nbpar debug", "UsageError").message


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "returned"),
    [
        ("nbpar.map(f, [1, 3], [5, 6], kwargs={'c': 7})", "(3, 6, 7)"),
        ("nbpar.map(f, refilled())", "([3], 0, 0)"),
        ("nbpar.map(f, Rows())", "(3, 0, 0)"),
        ("nbpar.map(f, np.arange(5))", "int64(3)"),
        ("nbpar.map(f, range(5), workers=0)", "(3, 0, 0)"),
        ("list(nbpar.imap(f, range(5)))", "(3, 0, 0)"),
        ("nbpar.map(f, range(5), to='out')", "(3, 0, 0)"),
        ("nbpar.map(f, range(5), background=True).result()", "(3, 0, 0)"),
        ("nbpar.map(f, range(5), batch_size=3)", None),
    ],
)
def test_every_form_of_map_can_be_debugged_with_the_function_as_it_is_now(nb, call, returned):
    nb.run("""
        import numpy as np
        def f(a, b=0, c=0):
            assert np.min(a) != 3
            return a
        def refilled():
            one = [0]
            for one[0] in range(9): yield one
        class Rows:
            def __len__(self): return 5
            def __getitem__(self, i): return i
        """)
    nb.fail(call, "AssertionError")
    nb.run("def f(a, b=0, c=0): return a, b, c")
    if returned is None:
        text = nb.type_into("%nbpar debug 4", "p a", "c").stdout
        assert "[3, 4]" in text
        assert "It got 2 items, and returned 3" in text
    elif "int64" in returned:
        assert "returned (" in nb.type_into("%nbpar debug", "c").stdout
    else:
        assert f"returned {returned}" in nb.type_into("%nbpar debug", "c").stdout


@marks.pandas
@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("nbpar.apply(df, f, axis=1, args=(5,))", "row 'c'"),
        ("nbpar.apply(df.groupby('k')[['a']], f, kwargs={'n': 5})", "group 9"),
        ("%%nbpar --loop\nr = df.apply(f, axis=1, n=5)", "item 2"),
    ],
)
@pytest.mark.full
def test_apply_can_be_debugged_without_keeping_the_frame(nb, call, name):
    nb.run("""
        import gc, weakref, numpy as np, pandas as pd
        df = pd.DataFrame({"k": [1, 2, 9, 4], "a": [1, 2, 3, 4]}, index=list("abcd"))
        def f(part, n):
            assert np.sum(part.a) != 3
        """)
    nb.fail(call, "AssertionError")
    assert nb.eval("int(np.sum(frames()['f']['part'].a))") == 3
    nb.run("def f(part, n): print('got', np.sum(part.a), n, part.name)")
    text = nb.type_into("%nbpar debug", "c").stdout
    assert f"Running {name}" in text
    assert f"got 3 5 {9 if 'group' in call else 'c'}" in text
    if "--loop" in call:
        nb.run("%nbpar stop")  # A loop that can be resumed keeps its data.
    nb.fail("1 / 0", "ZeroDivisionError")
    assert nb.eval("ref = weakref.ref(df); del df; gc.collect(); ref() is None")


@pytest.mark.once
def test_one_of_the_collected_failures_is_chosen_by_position_or_by_its_error(nb):
    nb.run("results = nbpar.map(lambda x: ratio(x % 10, 3), range(30), errors='collect')")
    for words, item in [("", 3), ("13", 13), ("results[23]", 23), ("$n  # a comment", 13)]:
        nb.run("n = 13")
        assert f"Running item {item} " in nb.type_into(f"%nbpar debug {words}", "q").stdout
    assert "They are at: 3, 13, 23" in nb.fail("%nbpar debug 4", "UsageError").message
    assert "position or its error" in nb.fail("%nbpar debug results", "UsageError").message
    assert "NameError" in nb.fail("%nbpar debug item", "UsageError").message


@pytest.mark.once
@pytest.mark.parametrize(
    "cell",
    [
        "nbpar.map(noisy, range(9), seed=1)",
        "seed_all()\nnbpar.map(noisy, range(9))",
        "seed_all()\nnbpar.map(noisy, range(9), retries=1)",
        "%%nbpar --loop --seed 1\nout = [noisy(x) for x in range(9)]",
        "%%nbpar --loop\nseed_all()\nfor x in range(9):\n    noisy(x)",
    ],
)
def test_the_item_draws_the_numbers_that_it_drew_in_the_worker(nb, cell):
    nb.run("""
        import random, numpy as np
        rng = np.random.default_rng(5)
        def seed_all():
            random.seed(0); np.random.seed(0)
        def noisy(x):
            drawn = random.random(), np.random.rand(), rng.random()
            assert x != 5, drawn
        """)
    message = nb.fail(cell, "AssertionError").message
    before = nb.eval(
        "state = lambda: hash(str([random.getstate(), np.random.get_state(), rng.bit_generator.state])); state()"
    )
    assert message in nb.type_into("%nbpar debug", "c", "q").stdout
    assert nb.eval("state()") == before
    nb.run("random.seed(); np.random.set_bit_generator(np.random.MT19937())")


@pytest.mark.once
@pytest.mark.parametrize(
    ("flags", "loop"),
    [
        ("", "for x in range(5):\n    y = work(x)\n    out.append(y)"),
        ("--errors collect", "for x in range(5):\n    y = work(x)\n    out.append(y)"),
        (
            "",
            "for a in (0, 2):\n    for b in (0, 1):\n        y = work(a + b)\n        out.append(y)",
        ),
    ],
)
def test_an_iteration_is_debugged_and_then_undone(nb, flags, loop):
    nb.attempt(f"%%nbpar --loop {flags}\nout = []\n{loop}")
    before = nb.eval("out, y")
    assert "ZeroDivisionError" in nb.type_into("%nbpar debug", "c", "q").stdout
    nb.run("def work(x): return x * 1000")
    assert "3000" in nb.type_into("%nbpar debug", "n", "n", "p y", "c").stdout
    assert nb.eval("out, y") == before
    if not flags:
        assert "; reused " in nb.run(f"%%nbpar --loop --resume\nout = []\n{loop}").stderr


@pytest.mark.once
def test_what_cannot_safely_be_debugged_says_so(nb):
    nb.run("%nbpar stop")
    assert "No item has failed" in nb.fail("%nbpar debug", "UsageError").message
    nb.fail("nbpar.map(os._exit, [3])", "WorkerDied")
    assert "did not survive item 0 (3)" in nb.type_into("%nbpar debug", "").stdout
    nb.fail("nbpar.spawn(lambda rank: 1 / 0)", "ZeroDivisionError")
    assert "a rank's" in nb.fail("%nbpar debug", "UsageError").message
