"""These tests check, without a browser, which outputs the dashboard and a worker leave in a cell."""

import re

import pytest
from support import marks
from support.browser import WIDGET
from support.dashboard import views

pytestmark = pytest.mark.once


@pytest.fixture
def eager(nb):
    """Return the kernel, in which every run gets a dashboard at once."""
    nb.run(
        "from nbpar.runtime.run import reporter\nbefore, reporter.SHOW_AFTER = reporter.SHOW_AFTER, 0"
    )
    yield nb
    nb.run("reporter.SHOW_AFTER = before")


def left_in_cell(reply):
    """Return the texts of the displays that are in the cell at its end."""
    outputs = {}
    for at, message in enumerate(reply.messages):
        kind, content = message["msg_type"], message["content"]
        key = content.get("transient", {}).get("display_id", at)
        if kind == "clear_output":
            outputs.clear()
        elif kind == "display_data" or (kind == "update_display_data" and key in outputs):
            outputs[key] = content["data"]["text/plain"]
    return [text for text in outputs.values() if text]


def test_a_loop_ends_in_one_line(eager):
    reply = eager.run("%%nbpar --loop\ngot = [abs(i) for i in range(4)]")
    [line] = left_in_cell(reply)
    assert re.fullmatch(r"nbpar: 4 iterations ran in .*\. \(.* s, \d+% busy.*\)", line)


def test_a_run_that_stops_counts_its_failure(eager):
    [line] = left_in_cell(
        eager.fail("nbpar.map(lambda i: 1 / i, [1, 0], workers=1)", "ZeroDivisionError")
    )
    assert re.match(r"nbpar: stopped after .*, with 1 item done, 1 failed", line)


def test_a_hint_is_given_once_in_a_cell(nb):
    nb.run("import random\ndice = random.Random()")
    reply = nb.run("for _ in range(3): nbpar.map(lambda i: dice.random(), range(4))")
    assert reply.stderr.count("separate random stream") == 1


def test_a_finished_runs_line_can_be_cleared(eager):
    cell = "from IPython.display import clear_output\nnbpar.map(abs, [1]); clear_output()"
    assert left_in_cell(eager.run(cell)) == []


def test_clearing_an_output_widget_does_not_repeat_the_dashboard(eager):
    reply = eager.run("""
        import ipywidgets
        from IPython.display import clear_output
        box = ipywidgets.Output()
        for i in nbpar.imap(abs, range(5)):
            with box: clear_output()
        box.layout.close(); box.close()
        """)
    assert [message["msg_type"] for message in reply.messages].count("display_data") == 2


@pytest.mark.full
@pytest.mark.parametrize(
    "cell",
    [
        "%%nbpar -n 1 -q\nhandle = display(1, display_id=True)\nfor i in range(201): handle.update(i)",
        "handle = display(1, display_id=True)\nnbpar.map(lambda i: handle.update(i), [200], quiet=True);",
        "[handle] = nbpar.map(lambda i: display(i, display_id=True), [1], quiet=True)\nhandle.update(200)",
        "%%nbpar --loop -q\nfor i in [200]:\n  display(1, display_id='a'); update_display(i, display_id='a')",
    ],
)
def test_a_display_is_updated_in_place(nb, cell):
    nb.run("from IPython.display import update_display")
    assert left_in_cell(nb.run(cell)) == ["200"]


@marks.needs("tqdm")
def test_nested_bars_leave_the_prints_and_the_outer_bar(nb):
    reply = nb.run("""
        %%nbpar -n 1 -q
        from tqdm.auto import trange
        for epoch in trange(3, desc="epoch", file=sys.stdout):
            for _ in trange(2000, leave=False, mininterval=0, miniters=1, file=sys.stdout): pass
            print("loss", epoch)
        """)
    lines = [line.partition("|")[0] for line in reply.stdout.splitlines()]
    assert lines == [f"[rank 0] {text}" for text in ("loss 0", "loss 1", "loss 2", "epoch: 100%")]


@marks.needs("tqdm")
def test_the_bars_of_a_loops_body_are_not_played_again(nb):
    nb.run("from tqdm import trange")
    reply = nb.run("""
        %%nbpar --loop -q
        for i in range(2):
            for _ in trange(3, desc="outer"):
                for _ in trange(50, leave=False, mininterval=0): pass
            print(i)
        """)
    assert reply.stdout == "0\n1\n"
    assert re.fullmatch(r"(\[worker \d\] outer: 100%.*\n){2}", reply.stderr)


def test_a_crash_names_a_rank_once(nb):
    message = nb.fail("%%nbpar -n 1\nos._exit(3)", "WorkerDied").message
    assert message.startswith("rank 0 exited with code 3 while running your code.")


def test_colab_gets_its_custom_widgets_switched_on_and_a_widget_output(eager):
    reply = eager.run("""
        from unittest import mock
        colab = sys.modules["google.colab.output"] = mock.Mock(_widgets=mock.Mock(_installed_url=None))
        try: nbpar.map(abs, [1])
        finally: del sys.modules["google.colab.output"]
        assert colab.enable_custom_widget_manager.called
        """)
    assert [sorted(data) for data in reply.displays[:2]] == [
        [WIDGET, "text/html", "text/plain"],
        ["text/html", "text/plain"],
    ]


def test_without_widgets_the_text_serves_alone(eager):
    eager.run("name = 'nbpar.notebook.display.widget'; real = sys.modules.pop(name, None)")
    reply = eager.attempt("sys.modules[name] = None\nnbpar.map(abs, [1])")
    eager.run("del sys.modules[name]\nif real: sys.modules[name] = real")
    assert (reply.error, views(reply)) == (None, [])
    assert "snapshot taken" in reply.displays[0]["text/html"]
    assert left_in_cell(reply)[0].startswith("nbpar: 1 item in")
