"""These tests check that a store tells different jobs apart, and knows one job in any process."""

import json

import pytest
from support import marks, store_jobs

pytestmark = [
    pytest.mark.once,
    pytest.mark.local("The kernel compares the calls before any worker starts."),
]


def check_pairs(script, preamble, pairs):
    def digests(start, seed):
        code = f"{start}{preamble}\nPAIRS = {pairs!r}\n{store_jobs.DIGESTS}"
        done = script(code, PYTHONHASHSEED=seed)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    first, second = digests("", "1"), digests("import fractions, statistics\n\n", "2")
    same = [p for p, (a, b) in zip(pairs, first, strict=True) if a[0] == b[0] or a[1] == b[1]]
    unsteady = [p for p, a, b in zip(pairs, first, second, strict=True) if a != b]
    assert (same, unsteady) == ([], [])


def test_different_values_differ_and_each_is_the_same_in_another_process(script):
    check_pairs(script, store_jobs.PREAMBLE, store_jobs.PLAIN)


@marks.torch
@marks.pandas
@marks.needs("scipy")
@marks.needs("sklearn")
@marks.needs("sympy")
@pytest.mark.full
def test_the_values_of_libraries(script):
    check_pairs(script, store_jobs.PREAMBLE + store_jobs.LIBRARIES_PREAMBLE, store_jobs.LIBRARIES)


def call(arguments, **options):
    return f"list(nbpar.map({arguments}, **{ {'to': 'out', 'workers': 0} | options }))"


def changes(nb, code):
    return nb.fail(code, "NbparError").message.partition("What changed: ")[2].partition(".\n")[0]


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ("math.sqrt, [4]", "cmath.sqrt, [4]", "the function"),
        ("pack, [(1, 2)]", "pack, [1], [2]", "the arguments"),
        ("pack, data, range(2)", "pack, range(2), data", "the arguments"),
        ("pack, data", "pack, range(2)", "the dataset and the arguments"),
        ("lambda f: f(4), [math.sqrt]", "lambda f: f(4), iter([cmath.sqrt])", "item 0"),
    ],
)
def test_another_call_is_refused(nb, first, second, named):
    nb.run("import cmath, math, numpy as np\ndata = np.array([5, 6])\npack = lambda *a: repr(a)")
    expected = nb.eval(call(first))
    assert changes(nb, call(second)) == named
    assert nb.eval(call(first)) == expected


def test_a_variable_that_only_an_item_names_counts(nb):
    nb.run(
        "def run(text): return eval(text)\nlimit, other = 1, 1\nnbpar.map(run, ['limit + 1'], to='s');"
    )
    assert nb.eval("other = 2; list(nbpar.map(run, ['limit + 1'], to='s'))") == [2]
    assert (
        "`limit`"
        in nb.fail("limit = 2; nbpar.map(run, ['limit + 1'], to='s')", "NbparError").message
    )


def test_a_module_counts_however_the_function_gets_it(script, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "steps.py").write_text("import gains\ndef step(x): return x * gains.K\n")
    (tmp_path / "gains.py").write_text("K = 2\n")
    code = """
import functools, nbpar, sys
sys.dont_write_bytecode = True
def importing(x):
    from parts import steps
    return steps.step(x)
def attempt(function, folder):
    try:
        print(nbpar.map(function, [1], to=folder, workers=0, quiet=True)[0])
    except nbpar.NbparError as error:
        print(str(error).partition("changed: ")[2].splitlines()[0])
attempt(importing, "a")
attempt(importing, "a")
import gains
attempt(functools.partial(lambda config, x: config.K, gains), "b")
"""
    assert script(code).stdout.split() == ["2", "2", "2"]
    (tmp_path / "gains.py").write_text('"""It has a docstring now."""\nK = 2\n')
    assert script(code).stdout.split() == ["2", "2", "2"]
    (tmp_path / "gains.py").write_text("K = 30\n")
    assert script(code).stdout.splitlines() == [*["the module `gains`."] * 2, "`gains.K`."]


@pytest.mark.full
def test_settings_and_set_ups_count_where_they_can_matter(new_kernel):
    kernel = new_kernel()
    define = """
import calendar, decimal, html, numpy as np, string
def work(n):
    return str(decimal.Decimal(n) / 3), calendar.weekheader(2), string.digits, html.escape(str(np.pi))
"""
    first = kernel.eval(define + call("work, [1]"))
    kernel.run("np.set_printoptions(precision=2)\nimport colorsys\ncolorsys.ONE_THIRD = 0")
    assert kernel.eval(call("work, [1]")) == first
    for statement, name in {
        "string.digits = '01'": "string.digits",
        "decimal.getcontext().prec = 5": "decimal.prec",
        "calendar.setfirstweekday(6)": "calendar.setfirstweekday",
        "calendar.setfirstweekday(5)": "calendar.setfirstweekday",
        "html.escape = lambda value: 'a'": "html.escape",
        "html.escape = lambda value: 'b'": "html.escape",
    }.items():
        kernel.run(statement)
        assert changes(kernel, call("work, [1]")) == f"the setting `{name}`"
        kernel.run(call("work, [1]", if_changed="resume"))
        kernel.run(call("work, [1]"))


@pytest.mark.full
def test_an_edited_set_up_is_a_change(new_kernel):
    kernel = new_kernel()
    set_up = "%%nbpar --setup db\nimport sqlite3\ndb = sqlite3.connect(path)\n"
    job = call("lambda sql: db.execute(sql).fetchall(), ['select 1']")
    kernel.run("path = 'a.db'")
    kernel.run(set_up)
    kernel.run(job)
    kernel.run(f"{set_up}# This is only a comment.")
    kernel.run(job)
    kernel.run(f"{set_up}db.row_factory = sqlite3.Row")
    assert changes(kernel, job) == "the set-ups"
    kernel.run("path = 'b.db'")
    kernel.run(set_up)
    assert changes(kernel, job) == "the set-ups"
