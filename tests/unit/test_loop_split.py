"""These tests drive the split of a loop into two programs, and its refusals, with no kernel."""

import ast
import threading
import types

import pytest
from support.loop_plans import notebook, plan_for, text_of

from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.kernel import refusals
from nbpar.notebook.loop.kernel.lookahead import Lookahead

STATE = "out, seen, total, best, a = [], {}, 0, 0, [0] * 4\n"


def split(body, setup="", private=()):
    """Return the plan of a loop over `xs`, whose body starts on line 2."""
    return plan_for("for x in xs:\n " + body.replace("\n", "\n "), STATE + setup, private)


def test_the_work_goes_to_the_workers_and_the_effect_stays_in_the_kernel():
    programs = split("y = slow(x)\nout.append(y)").programs
    assert text_of(*programs.worker_body) == [
        "y = slow(x)",
        "__record(__recorder.operand(y, 3))",
        "__recorder.reached(3)",
    ]
    assert text_of(*programs.kernel_body) == ["out.append(__read())"]
    assert programs.worker.sent == ("slow",)
    assert programs.worker.absent == {"out", "x", "y"}
    assert programs.worker.temporaries == ("x", "y")


@pytest.mark.parametrize(
    ("body", "kernel"),
    [
        ("y = slow(x)", []),
        ("total += slow(x)", ["total += __read()"]),
        ("seen[x] = slow(x)", ["seen[__read()] = __read()"]),
        ("a[x] = slow(a[x])", ["a[__read()] = __read()"]),
        (
            "if x > 1:\n out.append(slow(x))",
            ["if __read():", "    out.append(__read())", "else:", "    pass"],
        ),
        (
            "for k in range(x):\n total += slow(k)",
            ["while __read():", "    total += __read()", "else:", "    pass"],
        ),
        (
            "y = slow(x)\nif y > best:\n best = y",
            ["__bind(__read())", "if __read() > best:", "    best = y"],
        ),
    ],
)
def test_the_kernels_program(body, kernel):
    plan = split(body)
    assert text_of(*plan.programs.kernel_body) == kernel
    assert plan.split.serial_calls == []


@pytest.mark.parametrize(
    ("body", "lines", "serial"),
    [
        ("y = slow(x)\nout.append(y)\nz = slow(y)\ntotal += z", [3, 5], []),
        ("if x not in seen:\n seen[x] = slow(x)", [3], []),
        ("if x in seen:\n continue\nseen[x] = slow(x)", [4], []),
        ("if x in seen:\n continue\nseen[x + 1] = slow(x)", [2, 4], [("slow(x)", "seen")]),
        ("total += 1\nout.append(slow(total))", [3], []),
        ("n = len(out)\nout.append(slow(n))", [2, 3], [("slow(n)", "n")]),
        ("a[x] = slow(a[x - 1])", [2], [("slow(a[x - 1])", "a")]),
        ("try:\n y = slow(x)\n out.append(y)\nexcept ValueError:\n pass", [4], []),
        ("try:\n seen[x] += 1\nexcept KeyError:\n seen[x] = slow(x)", [2], [("slow(x)", "seen")]),
        ("y = slow(x)\nwith open('log', 'a') as f:\n f.write(y)", [3, 4], []),
        ("with open(f'{x}.txt', 'w') as f:\n f.write(slow(x))", [], []),
        ("y = slow(x)\ny.hist()", [3], [("y.hist()", "plt")]),
    ],
)
def test_the_lines_and_slow_calls_that_stay_in_the_kernel(body, lines, serial):
    plan = split(body)
    assert [node.lineno for node in plan.split.in_kernel] == lines
    assert [(plan.source.brief(c.call), c.name) for c in plan.split.serial_calls] == serial


def test_a_temporary_that_is_changed_after_it_was_stored_moves_to_the_kernel():
    plan = split("row = {'y': slow(x)}\nout.append(row)\nrow['x'] = x")
    assert plan.programs.ownership.handovers == {"row": (2, "line 4 changes after it was stored")}
    assert (plan.programs.worker.handed_over, plan.programs.worker.temporaries) == (
        ("row",),
        ("x",),
    )


def test_workers_are_sent_an_array_whose_elements_they_read_early():
    plan = split("a[x] = slow(a[x])")
    assert "slow(__recorder.early('a', '')[x])" in text_of(*plan.programs.worker_body)[0]
    assert plan.programs.worker.sent == ("a", "slow")


def test_workers_know_the_lines_at_which_the_kernel_may_leave_the_loop():
    worker = split("total += slow(x)\nif total > 4:\n break\ny = slow(x)").programs.worker
    assert (worker.break_lines, worker.last_line) == ({3}, 3)
    assert worker.read_later == {2: ("x",), 3: ("x",)}


def test_a_value_from_an_inner_loop_is_taken_for_a_temporary():
    plan = split("for k in range(x):\n loss = slow(k)\nout.append(slow(loss))")
    assert plan.analysis.carried.keys() == {"out"}
    assert plan.programs.worker.maybe_carried == {"loss"}


@pytest.mark.parametrize(
    "body",
    [
        "out.append(slow(x))\ntotal += x",
        "y = slow(x)\nif y % 2:\n seen[x] = y\nelse:\n out.append(y)",
        "for k in range(x):\n if k == 1:\n  continue\n out.append((x, slow(k)))",
        "y = slow(x)\nif y > best:\n best = y\nout.append(best)",
    ],
)
def test_replaying_the_workers_logs_gives_what_the_plain_loop_does(body):
    plan, plain, logs = split(body), notebook(STATE), []
    exec(plan.source.code, plain)
    in_worker = {name: plan.namespace[name] for name in plan.programs.worker.sent if name in plain}
    recorder = types.SimpleNamespace(
        operand=lambda value, line: value,
        variables=lambda names, line: {name: in_worker[name] for name in names},
        reached=lambda line: None,
    )
    for item in plain["xs"]:
        logs.append(log := [])
        types.FunctionType(plan.programs.worker.code, in_worker)(item, log.append, recorder)
    replay = types.FunctionType(plan.programs.replay, plan.namespace)
    assert replay((iter(log).__next__ for log in logs), plan.namespace.update, None) is True
    for name in ("out", "seen", "total", "best"):
        assert plan.namespace[name] == plain[name]


def test_a_refusal_names_the_line_the_variable_and_a_remedy():
    with pytest.raises(CannotSplit) as caught:
        refusals.check(plan := split("total = slow(total)"))
    found = caught.value
    assert found.refuse
    refusal = refusals.refusal(plan.source, found.line, found.problem, found.remedy)
    assert str(refusal).splitlines() == [
        "line 2 cannot be split: `slow(total)` depends on `total`, which line 2 sets for later "
        "iterations.",
        "    total = slow(total)",
        "  The loop's effects were not applied. Nothing is left for the workers: move the slow "
        "part to a line that does not depend on earlier iterations, or drop --loop.",
    ]


@pytest.mark.parametrize(
    ("body", "private", "says"),
    [
        (
            "if x not in seen:\n seen[x + 1] = slow(x)",
            [],
            "`seen` decides whether the call is made",
        ),
        ("a[x] = slow(a)", [], "depends on `a`"),
        ("y = slow(x)\nif y > best:\n best = a[0]", ["a"], "`a` is private to each worker"),
        ("random.shuffle(a)\nout.append(slow(a))", [], r"rng.permutation\(a\)"),
        ("exec(x)", [], r"`exec\(\)` hides which variables the loop uses"),
    ],
)
def test_loops_that_are_refused(body, private, says):
    def check(plan):
        refusals.check_readable(plan.outline)
        refusals.check(plan)

    with pytest.raises(CannotSplit, match=says):
        check(split(body, "import random", private))


def test_a_loop_that_only_draws_runs_in_the_kernel():
    with pytest.raises(CannotSplit) as reason:
        refusals.check(split("x.hist()"))
    found = reason.value
    assert (found.problem.split(",")[0], found.line, found.refuse) == ("`x.hist()` draws", 2, False)


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("for x in cursor:\n if slow(x): break", "taken from `cursor` beyond the `break`"),
        ("for x in follow():\n out.append(slow(x))", "its items depend on `out`"),
    ],
)
def test_items_that_cannot_be_drawn_ahead(cell, says):
    plan = plan_for(cell, f"{STATE}cursor = iter(xs)\ndef follow(): yield from out")
    value = eval(plan.source.compile(plan.loop.iter), plan.namespace)
    with pytest.raises(CannotSplit, match=says):
        Lookahead(plan, value, simple=False)


def test_a_list_that_the_loop_extends_is_copied_for_the_workers():
    plan = split("xs.append(slow(x))")
    lookahead = Lookahead(plan, plan.namespace["xs"], simple=True)
    assert (lookahead.written, lookahead.items) == (["xs"], [1, 2, 3])
    assert lookahead.items is not plan.namespace["xs"]


def test_the_split_ignores_what_a_traceback_left_on_shared_syntax_nodes(monkeypatch):
    shared_by_all_trees = ast.parse("x", mode="eval").body.ctx
    monkeypatch.setattr(shared_by_all_trees, "parent", threading.Lock(), raising=False)
    assert text_of(*split("out.append(slow(x))").programs.kernel_body) == ["out.append(__read())"]
