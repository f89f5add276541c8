"""These tests check the dashboard's figures and warnings, and what it leaves in a notebook."""

import json
from pathlib import Path

import pytest
from support import marks
from support.browser import WIDGET
from support.dashboard import WAIT, views

pytestmark = pytest.mark.local("It measures the kernel's own children.")


@pytest.fixture
def watch(nb, tmp_path):
    """Return a function that runs a cell until a view meets a condition, and returns that view."""

    def run(cell, condition):
        nb.start(cell)
        try:
            nb.listen(lambda reply: any(map(condition, views(reply)[-1:])))
            return views(nb.reply)[-1]
        finally:
            (tmp_path / "go").touch()
            assert nb.listen().error is None, nb.reply.traceback

    return run


@marks.linux
@pytest.mark.alone
@pytest.mark.full
def test_figures_agree_with_proc(nb):
    nb.run("import subprocess\nother = subprocess.Popen(['sleep', '20'])")
    cell = "%%nbpar -n 1\nsys.held = b'x' * (200 << 20), [open(os.devnull) for _ in range(100)]\nos.getpid()"
    [pid] = nb.eval(cell)
    found = nb.eval(
        "{p.pid: (p.rank, p.private_bytes, p.shared_bytes, p.fds) for p in nbpar.stats().processes}"
    )
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    kib = {line.split()[0]: int(line.split()[1]) << 10 for line in rollup}
    private = kib["Private_Clean:"] + kib["Private_Dirty:"]
    assert found[pid][:3] == pytest.approx((0, private, kib["Rss:"] - private), rel=0.1)
    assert found[pid][1] > 200 << 20
    assert found[pid][3] == len(list(Path(f"/proc/{pid}/fd").iterdir())) > 100
    assert found[nb.eval("other.pid")][0] is None
    nb.run("other.kill(); other.wait(); nbpar.spawn(lambda _: delattr(sys, 'held'), workers=1)")


@marks.linux
@pytest.mark.once
@pytest.mark.alone
@pytest.mark.full
def test_a_shard_that_one_worker_reads_is_shared_and_counted_once(new_kernel):
    nb = new_kernel()
    nb.run(
        "import numpy as np\ndata = np.ones(400 << 17); nbpar.spawn(abs, workers=2)\nbefore = nbpar.stats().total_bytes"
    )
    nb.run(
        "reading = nbpar.imap(lambda i: data[: len(data) // 2].sum(), range(9), workers=1)\nnext(reading)"
    )
    private, shared = nb.eval(
        "stats = nbpar.stats()\n[(p.private_bytes >> 20, p.shared_bytes >> 20) for p in stats.processes if p.rank == 0][0]"
    )
    assert private < 30 < 200 < shared
    assert nb.eval("(stats.total_bytes - before) >> 20") == pytest.approx(400, rel=0.1)


@marks.posix
def test_the_view_has_workers_children_and_what_was_sent(nb, watch):
    nb.run(
        "import numpy as np, subprocess\nbig = np.ones(1 << 21); rows = [str(i) * 9 for i in range(200_000)]; k = 'small'"
    )
    nb.run(
        f"def work(item):\n  big, rows, k\n  with subprocess.Popen(['sleep', '20']) as p:\n    {WAIT}\n    p.kill()"
    )
    view = watch(
        "nbpar.map(work, ['<b>a</b>', 'b'])",
        lambda v: [r["state"] for r in v["rows"]] == ["running", "sleeping"] * 2,
    )
    assert [(row["name"], row["depth"]) for row in view["rows"]] == [
        ("worker 0", 0),
        ("sleep", 1),
        ("worker 1", 0),
        ("sleep", 1),
    ]
    assert {row["item"] for row in view["rows"][::2]} == {"item 0 ('<b>a</b>')", "item 1 ('b')"}
    sent = {row["variable"]: (row["once"], row["each"].split()[1]) for row in view["sent"]}
    assert sent == {"big": ("16 MiB", "B"), "rows": ("", "MiB"), "k": ("", "B")}
    gauges = {gauge["label"]: gauge["text"] for gauge in view["gauges"]}
    assert gauges["Done"] == "0 of 2 items"
    assert gauges["Processes"].startswith("4 of ")
    assert any("&lt;b&gt;a" in display.get("text/html", "") for display in nb.reply.displays)


@pytest.mark.once
@pytest.mark.alone
@pytest.mark.full
def test_leaks_are_warned_of_before_the_limit(nb, watch):
    cell = """
        %%nbpar -n 1
        kept = []
        while len(kept) < 300 and not os.path.exists("go"):
            kept.append((b"x" * (2 << 20), open(os.devnull))); time.sleep(0.05)
        """
    count = 1 if marks.WINE else 2  # Wine reports no handles.
    warnings = watch(cell, lambda view: len(view["warnings"]) == count)["warnings"]
    *descriptors, memory = sorted(warnings)  # Either may come first.
    assert len(warnings) == count
    assert "Memory keeps climbing in rank 0" in memory
    assert "reaches the limit in" in memory
    assert all("keep climbing in rank 0" in warning for warning in descriptors)


@pytest.mark.once
@pytest.mark.full
def test_200_runs_leave_one_line_and_no_widget(new_kernel):
    nb = new_kernel()
    nb.run("import gc, ipywidgets, time\nnbpar.runtime.run.reporter.SHOW_AFTER = 0")
    reply = nb.run("for _ in range(200): nbpar.map(abs, [1], workers=1)")
    kinds = [message["msg_type"] for message in reply.messages]
    assert kinds.count("comm_open") == kinds.count("comm_close") >= 200
    assert (
        nb.eval("gc.collect(); sum(isinstance(o, ipywidgets.Widget) for o in gc.get_objects())")
        == 0
    )
    saved = {
        m["content"]["transient"]["display_id"]: m["content"]["data"]
        for m in reply.messages
        if "display_data" in m["msg_type"]
    }
    [line] = filter(None, (data["text/plain"] for data in saved.values()))
    assert line.startswith("nbpar: 200 runs, 200 items in")
    assert WIDGET not in (text := json.dumps(saved))
    assert len(text) < 1000


@pytest.mark.once
def test_a_failed_run_folds_too(nb):
    reply = nb.fail("%%nbpar\ntime.sleep(1.3); 1 / 0", "ZeroDivisionError")
    assert "stopped after" in reply.displays[-1]["text/plain"]
    assert "peak memory" in reply.displays[-1]["text/plain"]


@marks.posix
@pytest.mark.once
@pytest.mark.full
def test_top_shows_strangers_and_updates_while_other_cells_run(new_kernel):
    nb = new_kernel()
    assert views(nb.run("%nbpar top"))[0]["rows"][0]["name"] == "notebook"
    nb.start("import subprocess\nsubprocess.run(['sleep', '2'])")
    while "sleep" not in str(
        (message := nb.client.get_iopub_msg(timeout=10))["content"].get("data")
    ):
        assert message["content"].get("execution_state") != "idle"
    assert message["msg_type"] == "comm_msg"
    nb.listen()
    assert nb.run("%nbpar stop").displays[-1]["text/plain"] == "nbpar top: closed"
