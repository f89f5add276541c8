"""These tests check that the widget and an interrupt say where the workers are."""

import re

import pytest
from support import marks
from support.dashboard import views

STUCK = """
    def stuck(name):
        if name == "odd":
            time.sleep(61)
        time.sleep(60)
"""


def lines_in(reply):
    return sorted(row["line"] for view in views(reply)[-1:] for row in view["rows"] if row["line"])


@marks.posix
@pytest.mark.cluster_sample
@pytest.mark.parametrize(
    "cell",
    [
        "nbpar.map(stuck, names, workers=3)",
        marks.full("%%nbpar --loop -n 3\nfor name in names: stuck(name)"),
    ],
)
def test_a_long_item_shows_its_line_and_an_interrupt_groups_equal_ones(nb, cell):
    nb.run(STUCK + "    names = ['a', 'odd', 'b']")
    nb.start(cell)
    reply = nb.listen(lambda reply: len(lines_in(reply)) == 3)
    assert [line.partition(", ")[2] for line in lines_in(reply)] == [
        "line 3, in stuck: time.sleep(61)",
        *["line 4, in stuck: time.sleep(60)"] * 2,
    ]
    nb.manager.interrupt_kernel()
    text = nb.listen().traceback
    assert re.search(
        r"worker \d was on item 1 \('odd'\)\n +at Cell In\[\d+\], line 3, in stuck", text
    )
    assert re.search(
        r"workers \d(-|, )\d were on item \d \('.'\), item \d \('.'\)\n +at .*line 4", text
    )
    assert text.count("time.sleep(60)") == 1


@marks.posix
@pytest.mark.once
@pytest.mark.full
def test_a_line_that_may_be_out_of_date_says_so(nb):
    nb.start("%%nbpar -n 2\nimport ctypes\ntime.sleep(0.5)\nctypes.PyDLL(None).sleep(60)")
    nb.listen(lambda reply: sum("last seen at" in line for line in lines_in(reply)) == 2)
    nb.manager.interrupt_kernel()
    assert "ranks 0-1 were last seen at Cell" in nb.listen().traceback
