"""`--loop` against plain execution of the same cell."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from support import loop_cases as cases
from support import marks
from support.kernel import Kernel
from support.loop_strategies import cells

COMPARISON = Path(__file__).parents[1] / "support/loop_comparison.py"
LOAD = f"import runpy; judge = runpy.run_path({str(COMPARISON)!r})['judge']"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("loops"))
    kernel.run(f"{LOAD}\nnbpar.configure(workers=2);")
    yield kernel
    kernel.close()


def judge(kernel, setup, cell, flags="", after=""):
    found = json.loads(kernel.run(f"judge({setup!r}, {cell!r}, {flags!r}, {after!r})").stdout)
    assert not found["differences"], f"{cell}\n{json.dumps(found, indent=1)}"
    return found


def check(kernel, case, verdict, setup=""):
    found = judge(kernel, setup + case.setup, case.cell, case.flags, case.after)
    assert found["verdict"] == verdict, found["said"]
    assert case.says in found["said"]


def each(table):
    return pytest.mark.parametrize("case", table, ids=[case.name for case in table])


@each(cases.PARALLEL)
def test_splits(kernel, case):
    check(kernel, case, "parallel")


@each(cases.NOTED)
def test_runs_in_the_notebook_with_a_note(kernel, case):
    check(kernel, case, "noted")


@each(cases.REFUSED)
def test_refuses_and_applies_nothing(kernel, case):
    check(kernel, case, "refused")


@each(cases.UNDONE)
def test_undoes_a_loop_whose_conflict_shows_late(kernel, case):
    check(kernel, case, "undone")


def test_generated_loops_never_differ_silently(kernel):
    verdicts = []

    @settings(max_examples=200)
    @given(cells())
    def compare(cell):
        verdicts.append(judge(kernel, *cell)["verdict"])

    compare()
    # Refusing everything would pass too.
    assert verdicts.count("parallel") > len(verdicts) / 2
    assert verdicts.count("undone") < len(verdicts) / 20


@marks.pandas
@each(cases.PANDAS)
def test_splits_loops_over_frames(kernel, case):
    check(kernel, case, "parallel", cases.FRAME)


@marks.pandas
@each(cases.PANDAS_NOTED)
def test_notes_what_frames_keep_in_the_notebook(kernel, case):
    check(kernel, case, "noted", cases.FRAME)


@marks.torch
@each(cases.TORCH)
def test_splits_loops_with_models(kernel, case):
    check(kernel, case, "parallel", cases.MODEL)


@marks.torch
@each(cases.TORCH_REFUSED)
def test_refuses_to_split_training(kernel, case):
    check(kernel, case, "refused", cases.MODEL)


def test_a_sample_on_each_way_of_starting(nb):
    nb.run(LOAD)
    for verdict, table in ("parallel", cases.PARALLEL), ("refused", cases.REFUSED):
        for case in table[1::12]:
            check(nb, case, verdict)


@marks.needs("matplotlib")
@marks.pandas
def test_loops_over_axes_and_columns_draw_in_the_notebook(kernel):
    for verdict, table in ("parallel", cases.PLOTS), ("noted", cases.PLOTS_NOTED):
        for case in table:
            check(kernel, case, verdict)


@marks.needs("matplotlib")
def test_plots_go_onto_one_figure(kernel):
    kernel.run("import matplotlib.pyplot as plt\ndef draw(k): plt.plot([k, k * k])")
    heights = "[float(line.get_ydata()[1]) for line in plt.gca().lines]"
    for body, parallel in ("plt.plot([k, pow(k, 2)])", True), ("draw(k)", False):
        reply = kernel.run(f"%%nbpar --loop\nfor k in range(4):\n    {body}\n{heights}")
        assert reply.result == [0, 1, 4, 9]
        assert sum("image/png" in data for data in reply.displays) == 1
        assert ("not parallel" not in reply.stderr) == parallel
    kernel.run("del plt, draw, k")
