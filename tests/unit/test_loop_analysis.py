"""These tests drive the analysis of a loop's names, and its rewriting, with no kernel."""

import ast

import pytest
from support.loop_plans import notebook, parse, plan_for, text_of

from nbpar.notebook import name_usage
from nbpar.notebook.loop.analysis import comprehensions, iterables, syntax
from nbpar.notebook.loop.analysis.carried_state import NameAnalysis
from nbpar.notebook.loop.analysis.outline import Outline, outline_of
from nbpar.notebook.loop.analysis.rewriter import LoopRewriter
from nbpar.notebook.loop.analysis.sites import SiteFinder
from nbpar.notebook.loop.analysis.symbols import Choices


def sites_in(cell):
    (finder := SiteFinder(())).visit(parse(cell).tree)
    return [site.node for site in finder.sites]


def analyse(body, setup="", private=(), **options):
    loop = parse("for x in xs:\n " + body.replace("\n", "\n ")).tree.body[0]
    return NameAnalysis(Outline(loop), notebook(setup), Choices(frozenset(private)), **options)


def rewriter_for(cell, setup=""):
    source, namespace = parse(cell), notebook(setup)
    loop = source.tree.body[0]
    return LoopRewriter(source, loop, eval(source.compile(loop.iter), namespace), namespace)


@pytest.mark.parametrize(
    ("cell", "reads"),
    [
        ("a = b\nc = a", {"b": True}),
        ("total += 1", {"total": True}),
        ("if p:\n a = 1\nb = a", {"p": True, "a": False}),
        ("if p:\n a = 1\nelse:\n a = 2\nb = a", {"p": True}),
        ("if p:\n a = 1\nelse:\n raise\nb = a", {"p": True}),
        ("for i in xs:\n a = i\nb = a", {"xs": True, "a": False}),
        ("with open(p) as f:\n a = f\nb = a", {"open": True, "p": True}),
        ("with quiet():\n a = 1\nb = a", {"quiet": True, "a": False}),
        ("def f():\n return later\nlater = 1", {"later": False}),
        ("ys = [x * k for x in xs]", {"xs": True, "k": True}),
    ],
)
def test_names_that_a_cell_may_read_before_it_sets_them(cell, reads):
    assert name_usage.analyse(parse(cell).tree.body).reads == reads


@pytest.mark.parametrize(
    ("statement", "writes"),
    [
        ("a[i] = 1", [("a", 0)]),
        ("a.b[i].c = 1", [("a", 2)]),
        ("a.setdefault(k, []).append(v)", [("a", 1), ("a", 0)]),
        ("heappush(heap, v)", [("heap", 0)]),
        ("y = np.sin(x, out=buffer)", [("buffer", 0)]),
        ("model.fit(x)", [("model", syntax.ANY_DEPTH)]),
        ("y = model.predict(x)", []),
        ("y = [row.pop() for row in rows]", []),
        ("def f():\n a.append(1)", []),
    ],
)
def test_changes_that_the_syntax_shows(statement, writes):
    assert [write[:2] for write in syntax.writes(*parse(statement).tree.body)] == writes


COUNTER = "class C:\n n = 0\n def bump(self): self.n += 1\n def show(self): print(self.n)\nc = C()"


@pytest.mark.parametrize(
    ("body", "setup", "carried"),
    [
        ("y = slow(x)", "y = 0", {}),
        ("total = total + x", "total = 0", {"total": "line 2 sets for later iterations"}),
        ("y = slow(x)\nout.append(y)", "out = []", {"out": "line 3 changes"}),
        ("row = table[x]\nrow.append(x)", "table = {1: []}", {"table": "line 3 changes"}),
        ("row = table[1:]\nrow.append(x)", "table = [1, 2]", {}),
        ("row = []\nrow.append(x)", "", {}),
        ("f(x)\ny = n", "n = 0\ndef f(x):\n global n\n n = x", {"n": "`f` sets"}),
        ("y = next_ids", "next_ids = iter(xs)", {"next_ids": "exists only in the notebook"}),
        ("c.bump()", COUNTER, {"c": "line 2 changes"}),
        ("c.show()", COUNTER, {}),
        (
            "out.append(x)\ny = len(both)",
            "out = []\nboth = {'out': out}",
            {"out": "line 2 changes", "both": "shares data with `out`, which line 2 changes"},
        ),
    ],
)
def test_carried_names_and_their_reasons(body, setup, carried):
    assert analyse(body, setup).carried == carried


def test_a_private_name_is_not_carried():
    assert analyse("buffer[0] = x", "buffer = [0]", private=["buffer"]).carried == {}


def test_a_name_set_on_one_branch_is_carried_unless_the_analysis_is_optimistic():
    body = "if x:\n y = x\nz = slow(y)"
    assert analyse(body).carried == {"y": "line 3 sets for later iterations"}
    optimistic = analyse(body, optimistic=True)
    assert (optimistic.carried, optimistic.maybe_carried) == ({}, {"y"})


def test_a_function_leads_to_the_globals_that_it_uses():
    symbols = analyse(
        "y = f(x)", "k = [2]\ndef g(x): return k[0] * x\ndef f(x): return g(x)"
    ).symbols()
    assert symbols.expand(["f"]) == {"f", "g", "k"}
    assert symbols.user_callables == {"f", "g"}


@pytest.mark.parametrize(
    ("call", "is_work"),
    [("slow(x)", True), ("len(x)", False), ("math.sqrt(x)", False), ("count(x)", True)],
)
def test_calls_that_could_be_slow(call, is_work):
    symbols = plan_for(f"for x in xs: {call}", "import math\ndef count(x): ...").programs.symbols
    assert symbols.is_work(ast.parse(call, mode="eval").body) is is_work


@pytest.mark.parametrize(
    ("iterable", "repeatable", "in_memory"),
    [
        ("enumerate(zip(xs, range(3)))", True, True),
        ("enumerate(stream)", False, False),
        ("iter(cursor)", False, True),
        ("map(slow, xs)", False, False),
        ("[slow(x) for x in xs]", False, True),
    ],
)
def test_iterables_that_can_be_drawn_from_twice_or_early(iterable, repeatable, in_memory):
    namespace = notebook("stream = (x for x in xs)\ncursor = iter(xs)")
    assert iterables.is_repeatable(ast.parse(iterable, mode="eval").body, namespace) is repeatable
    assert iterables.is_in_memory(eval(iterable, namespace)) is in_memory


def test_a_comprehension_becomes_a_loop():
    (node,) = sites_in("d = {x: slow(x) for x in xs if x}")
    loop, empty, targets = comprehensions.as_loop(node, notebook())
    body = ["    if x:", "        __nbpar_result.update({x: slow(x)})"]
    assert (text_of(loop), empty, targets) == (["for x in xs:", *body], {}, {"x"})


def test_a_comprehensions_variable_does_not_hide_a_global_from_a_function():
    (node,) = sites_in("[f(k) for k in xs]")
    loop, _, targets = comprehensions.as_loop(node, notebook("k = 5\ndef f(x): return k * x"))
    assert text_of(loop) == ["for __nbpar_k in xs:", "    __nbpar_result.append(f(__nbpar_k))"]
    assert targets == {"__nbpar_k"}


@pytest.mark.parametrize(("cell", "count"), [("sum(x for x in xs)", 1), ("any(x for x in xs)", 0)])
def test_a_generator_counts_only_if_all_its_items_are_taken(cell, count):
    assert len(sites_in(cell)) == count


def test_a_short_outer_loop_is_flattened():
    rewriter = rewriter_for("for a in xs:\n for b in range(a):\n  slow(b)")
    rewriter.flatten(workers=1)
    assert rewriter.items == [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]
    assert [name.id for name in rewriter.loop.target.elts] == ["a", "b"]
    assert text_of(*rewriter.loop.body) == ["slow(b)"]


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("for a in range(4):\n for b in xs:\n  slow(b)", id="enough items"),
        pytest.param("for a in xs:\n y = a\n for b in xs:\n  slow(b)", id="more in the body"),
        pytest.param("for a in xs:\n for b in xs:\n  break", id="a break"),
        pytest.param("for a in xs:\n for b in range(slow(a)):\n  pass", id="the user's function"),
        pytest.param("for a in xs:\n for b in range(a - 1):\n  pass", id="an empty inner loop"),
        pytest.param("for a in xs:\n for b in range(2):\n  a += 1", id="a changed variable"),
        pytest.param("for a in range(2):\n for b in xs:\n  xs.pop()", id="a changed iterable"),
    ],
)
def test_a_nest_that_is_not_flattened(cell):
    rewriter = rewriter_for(cell)
    loop, items = rewriter.loop, rewriter.items
    rewriter.flatten(workers=1)
    assert rewriter.loop is loop
    assert rewriter.items is items


def test_parts_of_items_that_cannot_travel_are_looked_up_by_index():
    setup = "import io\nfiles = [io.StringIO('a'), io.StringIO('b')]"
    rewriter = rewriter_for("for x, f in zip(xs, files):\n f.write(x)", setup)
    rewriter.index_parts(())
    assert [file.getvalue() for file in rewriter.lookups["_nbpar_each_f"]] == ["a", "b"]
    assert rewriter.items == [(1, 0), (2, 1)]
    assert text_of(*rewriter.loop.body) == ["f = _nbpar_each_f[_nbpar_index]", "f.write(x)"]


def test_an_outline_is_reused_only_for_the_same_text():
    sources = [parse(f"for x in xs: {body}") for body in ("f(x)", "f(x)", "g(x)")]
    first, same, other = (outline_of(s, s.tree.body[0], rewritten=False) for s in sources)
    assert same is first
    assert other.reads == {"g", "x"}
