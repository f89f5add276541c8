"""These tests compare `--loop` with plain execution of the same cell."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from support import loop_cases as cases
from support import loop_state_cases as state_cases
from support import marks
from support.loop_strategies import cells, cells_with_state

COMPARISON = Path(__file__).parents[1] / "support/loop_comparison.py"
LOAD = f"import runpy; compare = runpy.run_path({str(COMPARISON)!r})['compare']"


@pytest.fixture
def nb(nb):
    nb.run(LOAD)
    return nb


def compare(nb, setup, cell, flags="", after=""):
    found = json.loads(nb.run(f"compare({setup!r}, {cell!r}, {flags!r}, {after!r})").stdout)
    assert not found["differences"], f"{cell}\n{json.dumps(found, indent=1)}"
    return found


def check(nb, case, verdict, setup=""):
    found = compare(nb, setup + case.setup, case.cell, case.flags, case.after)
    assert found["verdict"] == verdict, found["said"]
    assert case.says in found["said"]
    assert not case.never or case.never not in found["said"]


def each(table):
    """Return a decorator that runs a test on each case, and on one in three in the quick tier."""
    params = []
    for index, case in enumerate(table):
        case_marks = [pytest.mark.once]
        if index % 3:
            case_marks.append(pytest.mark.full)
        if "nbpar.share(np" in case.setup:
            case_marks.append(pytest.mark.local("Shared memory belongs to one machine."))
        params.append(pytest.param(case, id=case.name, marks=case_marks))
    return pytest.mark.parametrize("case", params)


@each(cases.PARALLEL + state_cases.PARALLEL)
def test_splits(nb, case):
    check(nb, case, "parallel")


@each(cases.NOTED + state_cases.NOTED)
def test_runs_in_the_notebook_with_a_note(nb, case):
    check(nb, case, "noted")


@each(cases.REFUSED + state_cases.REFUSED)
def test_refuses_and_applies_nothing(nb, case):
    check(nb, case, "refused")


@each(cases.UNDONE)
def test_undoes_a_loop_whose_conflict_shows_late(nb, case):
    check(nb, case, "undone")


@each(state_cases.RARE_CHANGES)
def test_a_rare_hidden_change_gives_the_plain_result_or_a_refusal(nb, case):
    assert compare(nb, case.setup, case.cell, after=case.after)["verdict"] != "undone"


@marks.needs("sklearn")
@each(state_cases.SKLEARN)
@pytest.mark.full
def test_splits_loops_that_fit_an_estimator_again(nb, case):
    check(nb, case, "parallel", state_cases.MODELS)


@marks.needs("sklearn")
@each(state_cases.SKLEARN_REFUSED)
def test_refuses_fits_that_build_on_one_another(nb, case):
    check(nb, case, "refused", state_cases.MODELS)


@marks.needs("matplotlib")
@each(state_cases.DRAWING)
def test_drawing_leaves_the_work_in_the_workers(nb, case):
    found = compare(nb, state_cases.FIGURE + case.setup, case.cell, after="drawn = drawn()")
    assert "iterations ran in" in found["said"]
    assert case.says in found["said"]
    assert not case.never or case.never not in found["said"]


@marks.needs("matplotlib")
@pytest.mark.local("Its module is in a folder that only the kernel has.")
@each(state_cases.DRAWING_AS_A_WHOLE)
def test_a_function_whose_lines_cannot_be_split_draws_as_a_whole(nb, case):
    after = f"drawn = drawn(); plt.rcdefaults(); {case.after}"
    found = compare(nb, state_cases.FIGURE + case.setup, case.cell, after=after)
    assert "; `charts.study(" in found["said"]


@marks.needs("matplotlib")
@marks.needs("sklearn")
@pytest.mark.once
@pytest.mark.full
def test_a_librarys_call_that_computes_and_draws_computes_in_the_workers(nb):
    setup = """
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.neighbors import KNeighborsClassifier
class Model(KNeighborsClassifier):
    def predict_proba(self, X):
        there(0)
        return super().predict_proba(X)
X = np.arange(40.0).reshape(20, 2) % 7
models = [Model(k).fit(X, X[:, 0] > 2) for k in (1, 3, 5, 7)]
"""
    cell = """
for model, ax in zip(models, axes.flat):
    shown = DecisionBoundaryDisplay.from_estimator(model, X, ax=ax, grid_resolution=5)
    out.append((shown.response, shown.ax_ is ax))
"""
    found = compare(
        nb, state_cases.FIGURE + setup, cell, after="drawn = drawn(); del models, model"
    )
    assert "4 iterations ran in" in found["said"]


@marks.needs("matplotlib")
@pytest.mark.once
@pytest.mark.parametrize(
    ("body", "call", "error", "says"),
    [
        ("if x < 2: y = pow(x, 2)\n ax.plot([y])", "x", "UnboundLocalError", "'y'"),
        ("if x < 2: y = pow(x, 2)\n y += 1\n ax.plot([0])", "x", "UnboundLocalError", "'y'"),
        ("y = pow(x, 2)\n if x < 2: t = ax.title\n t.set_text(y)", "x", "UnboundLocalError", "'t'"),
        ("ax.plot([pow(x, 2)])", "*[x] * (1 + x // 2)", "TypeError", "study() needs 1"),
        ("ax.plot([1 / (x - 2)])\n if x: return", "x", "ZeroDivisionError", "division"),
    ],
)  # fmt: skip
def test_a_helper_that_draws_fails_as_in_a_plain_cell(nb, body, call, error, says):
    nb.run(f"import matplotlib.pyplot as plt\ndef study(x, ax):\n {body}")
    loop = f"for x, ax in enumerate(plt.subplots(4)[1]):\n    study({call}, ax=ax)\n    done = x"
    reply = nb.fail(f"%%nbpar --loop\n{loop}", error)
    assert says in reply.message
    assert "During handling" not in reply.traceback
    assert "((2, 2))" not in reply.traceback
    assert nb.eval("x") == 2


@marks.needs("matplotlib")
@pytest.mark.once
def test_planning_a_loop_does_not_pickle_its_figure(nb):
    nb.run("""
        import matplotlib.pyplot as plt, numpy as np
        class Spy:
            def __reduce__(self):
                pickled.append(1)
                return int, ()
        pickled, a, b = [], np.zeros(4), np.ones(4)
        """)
    nb.run("""
        %%nbpar --loop
        fig, axes = plt.subplots(2)
        fig.spy = Spy()
        for i in range(2):
            a[0] = i
            axes[i].plot(np.cumsum(a + b))
        """)
    assert nb.eval("pickled") == []


@marks.needs("matplotlib")
@pytest.mark.once
def test_settings_of_matplotlib_that_change_in_the_workers_are_named(nb):
    nb.run("""
        import matplotlib.pyplot as plt
        def widen(x):
            plt.rcParams["lines.linewidth"] = x + 2
            plt.close(plt.figure())
        """)
    said = nb.run("%%nbpar --loop\nfor x in range(4): widen(x)").stderr
    assert "`matplotlib.rcParams` changed in the workers only" in said


@pytest.mark.once
@pytest.mark.parametrize("strategy", [cells, cells_with_state])
@pytest.mark.parametrize("count", [25, marks.full(150)])
def test_generated_loops_never_differ_silently(nb, count, strategy):
    verdicts = []

    @settings(max_examples=count)
    @given(strategy())
    def compare_each(cell):
        verdicts.append(compare(nb, *cell)["verdict"])

    compare_each()
    # Refusing everything would pass too.
    assert verdicts.count("parallel") > len(verdicts) / 2
    assert verdicts.count("undone") < len(verdicts) / 20


@pytest.mark.once
@pytest.mark.parametrize("strategy", [cells, cells_with_state])
@pytest.mark.full
def test_generated_loops_resume_to_the_plain_result(nb, strategy):
    said = []

    @settings(max_examples=80)
    @given(strategy())
    def compare_each(cell):
        said.append(compare(nb, *cell, "--resume")["said"])

    compare_each()
    assert sum("reused" in text for text in said) > len(said) / 8


@marks.pandas
@each(cases.PANDAS + state_cases.FRAMES)
def test_splits_loops_over_frames(nb, case):
    check(nb, case, "parallel", cases.FRAME)


@marks.pandas
@each(cases.PANDAS_NOTED + state_cases.FRAMES_NOTED)
def test_notes_what_frames_keep_in_the_notebook(nb, case):
    check(nb, case, "noted", cases.FRAME)


@marks.torch
@each(cases.TORCH)
def test_splits_loops_with_models(nb, case):
    check(nb, case, "parallel", cases.MODEL)


@marks.torch
@each(cases.TORCH_REFUSED)
def test_refuses_to_split_training(nb, case):
    check(nb, case, "refused", cases.MODEL)


@pytest.mark.local("The cases that it samples run there one by one.")
def test_a_sample_on_each_way_of_starting(nb):
    for verdict, table in ("parallel", cases.PARALLEL), ("refused", cases.REFUSED):
        for case in table[1::12]:
            check(nb, case, verdict)


@marks.needs("matplotlib")
@marks.pandas
@pytest.mark.once
@pytest.mark.full
def test_loops_over_axes_and_columns_draw_in_the_notebook(nb):
    for verdict, table in ("parallel", cases.PLOTS), ("noted", cases.PLOTS_NOTED):
        for case in table:
            check(nb, case, verdict)


@marks.needs("matplotlib")
@pytest.mark.once
def test_plots_go_onto_one_figure(nb):
    nb.run("import matplotlib.pyplot as plt\ndef draw(k): plt.plot([k, pow(k, 2)])")
    heights = "[float(line.get_ydata()[1]) for line in plt.gca().lines]"
    for body in "plt.plot([k, pow(k, 2)])", "draw(k)":
        reply = nb.run(f"%%nbpar --loop\nfor k in range(4):\n    {body}\n{heights}")
        assert reply.result == [0, 1, 4, 9]
        assert sum("image/png" in data for data in reply.displays) == 1
        assert "4 iterations ran in" in reply.stderr
