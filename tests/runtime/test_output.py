"""These tests check that what workers print and display appears in the cell."""

import re

import pytest
from support import marks


@pytest.mark.cluster_sample
def test_output_is_live(nb, tmp_path):
    nb.start("%%nbpar -n 1\nprint('early')\nwhile not os.path.exists('go'): time.sleep(0.01)")
    assert nb.listen(lambda reply: reply.stdout).stdout == "[rank 0] early\n"
    (tmp_path / "go").touch()
    assert nb.listen().error is None


@pytest.mark.cluster_sample
def test_lines_are_whole_labelled_and_in_order(nb):
    reply = nb.run(
        "%%nbpar\nfor i in range(200):\n  print(rank, end=' ', flush=True); print(i)\nprint('end', end='', file=sys.stderr)"
    )
    for rank in (0, 1):
        assert re.findall(rf"^\[rank {rank}\] {rank} (\d+)$", reply.stdout, re.M) == [
            str(i) for i in range(200)
        ]
    assert sorted(reply.stderr.splitlines()) == ["[rank 0] end", "[rank 1] end"]


@marks.posix
def test_c_level_and_subprocess_output(nb):
    reply = nb.run(
        "%%nbpar -n 1\nimport ctypes\nctypes.CDLL(None).puts(b'C'); os.system('echo shell'); os.write(2, b'\\xff\\xfe caf\\xc3\\xa9\\n');"
    )
    assert (reply.stdout, reply.stderr) == (
        "[rank 0] C\n[rank 0] shell\n",
        "[rank 0] \ufffd\ufffd café\n",
    )


@pytest.mark.cluster_sample
def test_output_before_a_crash_is_kept(nb):
    assert (
        nb.fail("%%nbpar -n 1\nprint('last words'); os._exit(1)", "WorkerDied").stdout
        == "[rank 0] last words\n"
    )


@pytest.mark.once
def test_logging_follows_the_notebooks_setup(new_kernel, tmp_path):
    nb = new_kernel()
    nb.run("import logging\nlog = logging.getLogger('app')")
    assert (
        nb.run("%%nbpar -n 1\nlog.info('hidden'); log.warning('plain %d', 1)").stderr
        == "[rank 0] plain 1\n"
    )
    assert (
        "[rank 0] INFO:app:own"
        in nb.run("%%nbpar -n 1\nlogging.basicConfig(level='INFO'); log.info('own')").stderr
    )
    nb.run("logging.basicConfig(level='INFO', filename='log', format='%(levelname)s %(message)s')")
    nb.run(
        "%%nbpar -n 1\nlog.debug('hidden'); log.info('kept')\ntry: 1 / 0\nexcept Exception: log.exception('oops')"
    )
    text = (tmp_path / "log").read_text()
    assert text.startswith("INFO kept\nERROR oops\nTraceback")
    assert "try: 1 / 0" in text


@pytest.mark.once
def test_a_repeated_warning_shows_once_in_each_run(nb):
    for _ in range(2):
        stderr = nb.run(
            "import warnings\nnbpar.map(lambda i: warnings.warn('care' + 'ful'), range(50));"
        ).stderr
        assert len(re.findall(r"UserWarning: \[worker \d\] careful", stderr)) == 1


@pytest.mark.cluster_sample
@marks.pandas
@pytest.mark.once
def test_display_is_rich_and_in_order(nb):
    nb.run("import pandas as pd\nfrom IPython.display import Markdown, display as imported")
    reply = nb.run(
        "%%nbpar -n 1 -q\nprint('a'); display(pd.DataFrame({'col': [1]})); print('b'); imported(Markdown('# t'))"
    )
    assert "<th>col</th>" in reply.displays[0]["text/html"]
    assert reply.displays[1]["text/markdown"] == "# t"
    order = [
        m["content"].get("text", "*")
        for m in reply.messages
        if m["msg_type"] in ("stream", "display_data")
    ]
    assert "".join(order) == "[rank 0] a\n[rank 0]\n*[rank 0] b\n[rank 0]\n*"


@marks.needs("matplotlib")
@pytest.mark.once
def test_figures_are_shown_once_each(nb):
    nb.run("import matplotlib.pyplot as plt")
    for cell, count in (
        ("%%nbpar\nplt.plot([1, rank])", 2),
        ("nbpar.map(lambda i: (plt.plot([i]), plt.show()) and i, range(3))", 3),
    ):
        assert (
            sum(d.get("image/png", "").startswith("iVBOR") for d in nb.run(cell).displays) == count
        )


@marks.needs("tqdm")
@pytest.mark.once
def test_a_progress_bar_is_live_and_leaves_one_line(nb, tmp_path):
    nb.start(
        """
        %%nbpar -n 1
        from tqdm.notebook import tqdm
        for i in tqdm(range(rank, 4), desc="bar", mininterval=0):
            while i == 2 and not os.path.exists("go"): time.sleep(0.01)
        """
    )
    nb.listen(lambda reply: "2/4" in str([m["content"] for m in reply.messages]))
    assert nb.busy
    (tmp_path / "go").touch()
    assert re.fullmatch(r"\[rank 0\] bar: 100%.* 4/4 .*\n", nb.listen().stderr)


@pytest.mark.alone
@pytest.mark.once
@pytest.mark.full
def test_progress_appears_for_long_runs_only(nb):
    nb.run("nbpar.spawn(abs)")
    assert nb.run("nbpar.map(abs, range(9))").displays == []
    assert "6 items in" in nb.run("nbpar.map(time.sleep, [0.5] * 6)").displays[-1]["text/plain"]
    assert nb.run("nbpar.map(time.sleep, [1.3], quiet=True)").displays == []


@pytest.mark.once
@pytest.mark.full
def test_a_flood_is_cut_and_counted(nb):
    reply = nb.run("%%nbpar\nfor i in range(500_000): print(i + rank * 0)")
    left_out = sum(
        int(n.replace(",", "")) for n in re.findall(r"([\d,]+) lines were left out", reply.stderr)
    )
    assert reply.stdout.count("\n") + left_out == 1_000_000
    assert reply.stdout.count("\n") < 5000
    assert reply.stdout.endswith("499999\n")
    reply = nb.run("%%nbpar -n 1\nprint('x' * 20_000_000)")
    assert len(reply.stdout) < 1_000_000
    assert "left out" in reply.stdout


@pytest.mark.once
def test_markup_stays_text(nb):
    reply = nb.fail(
        "nbpar.map(lambda s: print(s) or time.sleep(1.5) or 1 / 0, ['<script>x</script>'])",
        "ZeroDivisionError",
    )
    assert reply.stdout == "[worker 0] <script>x</script>\n"
    assert "item 0 ('<script>x</script>')" in reply.traceback
    assert reply.displays
    assert not any("<script>" in display.get("text/html", "") for display in reply.displays)
