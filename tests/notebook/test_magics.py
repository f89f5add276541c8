"""These tests check the cell magic, its flags and the line magic."""

import pytest

pytestmark = pytest.mark.once


@pytest.mark.cluster_sample
def test_last_expression_is_a_list_by_rank(nb):
    assert nb.eval("%%nbpar --workers 3\n(rank, world_size)") == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.parametrize("body", ["x = 1", "print(end='')", "rank;", "rank;  # quiet", "# nothing"])
def test_a_cell_without_a_value_shows_none(nb, body):
    assert nb.run(f"%%nbpar\n{body}").value is None


@pytest.mark.cluster_sample
def test_out_binds_only_what_it_names(nb):
    nb.run("other = 'mine'")
    nb.run(
        "%%nbpar --out a,b@1 -o c  # a comment\na, b, c, other, extra = rank, rank * 10, 7, 0, 0"
    )
    assert nb.eval("a, b, c, other") == ([0, 1], 10, [7, 7], "mine")
    assert nb.eval("[n in globals() for n in ('extra', 'rank', 'world_size')]") == [False] * 3


def test_out_warns_when_a_list_replaces_an_input(nb):
    nb.run("x, y = 1, 1")
    assert "--out x replaced `x`" in nb.run("%%nbpar --out x\nx = x + rank").stderr
    assert nb.run("%%nbpar --out y@0\ny = y + rank").stderr == ""
    assert nb.run("%%nbpar --out y\ny = rank\ny += 1").stderr == ""


def test_a_missing_out_binds_nothing(nb):
    reply = nb.fail("%%nbpar --out a,b\na = 1\nif rank == 0: b = 2", "NameError")
    assert "--out b: the cell did not set `b`" in reply.message
    assert "rank 1" in reply.traceback
    assert nb.eval("'a' in globals()") is False


def test_slips_with_out(nb):
    assert "add --out answer" in nb.run("%%nbpar\nanswer = rank * 2").stderr
    assert nb.run("%%nbpar\nanswer = rank * 2\nprint(answer)").stderr == ""
    assert "Did you mean `answer`?" in nb.fail("%%nbpar -o anser\nanswer = 1", "NameError").message
    assert "no space after a comma" in nb.fail("%%nbpar -o a, b\na = b = 1", "UsageError").stderr


def test_the_line_that_an_error_offers_keeps_the_finished_results(nb):
    reply = nb.fail("nbpar.map(lambda i: 6 // (2 - i), range(3), workers=1)", "ZeroDivisionError")
    nb.run(reply.traceback.partition("run next: ")[2].splitlines()[0])
    assert nb.eval("finished") == {0: 3, 1: 6}


def test_an_unsendable_last_value_does_not_lose_the_outs(nb):
    reply = nb.run("%%nbpar --out a\na = rank\n(i for i in range(3) if rank)")
    assert "cannot be sent" in reply.stderr
    assert nb.eval("a") == [0, 1]


def test_flags_take_variables(nb):
    nb.run("n = 3")
    assert nb.eval("%%nbpar -n $n\nrank") == [0, 1, 2]
    assert nb.eval("%%nbpar --workers {n - 1}\nrank") == [0, 1]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--workers -2", "as in --workers 4"),
        ("--workers 2.5", "as in --workers 4"),
        ("--workers four", "--workers $four"),
        ("--workers $missing", "Is that variable defined?"),
        ("--workers", "%%nbpar --workers 4"),
        ("--worker 2", "Did you mean --workers?"),
        ("workers=2", "Did you mean --workers?"),
        ("4", "%%nbpar --workers 4"),
        ("--timeout 0", "as in --timeout 60"),
        ("--timeout nan", "as in --timeout 60"),
        ("--threads 0", "as in --threads 2"),
        ("--seed x1", "as in --seed 42"),
        ("--out a.b", "--out loss,model@0"),
        ("--out a, b", "--out loss"),
        ("--out a@2", "the ranks are 0 to 1"),
        ("--out a,a@0", "twice"),
        ("--out 'a", "%%nbpar --workers 4"),
    ],
)
def test_bad_flags_show_the_right_form(nb, line, advice):
    assert advice in nb.fail(f"%%nbpar {line}\na = 1", "UsageError").message


def test_help_lists_the_flags(nb):
    text = nb.run("%%nbpar?").payload[0]["data"]["text/plain"]
    for word in ("%%nbpar", "--workers", "--out", "--seed", "--timeout", "--threads", "--quiet"):
        assert word in text


@pytest.mark.parametrize(
    "line", ["%time y = 1", "!ls", "y = !ls", "await sleep(0)", "def f():\n  %who"]
)
def test_what_needs_the_kernel_is_refused_with_its_line(nb, tmp_path, line):
    if "!" in nb.eval(f"get_ipython().transform_cell({line!r})"):
        pytest.skip("IPython 7 cannot read this line on Python 3.13, in any cell")
    reply = nb.fail(f"%%nbpar\n\nopen('ran', 'w').close()\n{line}", "UsageError")
    assert f"line {4 + line.count(chr(10))} ({line.splitlines()[-1].strip()})" in reply.message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("line", ["x = = 1", "break", "return 1"])
def test_a_syntax_error_names_its_line_before_anything_runs(nb, tmp_path, line):
    reply = nb.fail(f"%%nbpar\nopen('ran', 'w').close()\n{line}", "SyntaxError")
    assert "line 3" in reply.traceback
    assert not (tmp_path / "ran").exists()


def test_asyncio_run_works(nb):
    cell = "%%nbpar\nimport asyncio\nasync def main():\n  return await asyncio.sleep(0, rank)\nasyncio.run(main())"
    assert nb.eval(cell) == [0, 1]


def test_zero_workers_runs_in_the_kernel_and_changes_only_the_outs(nb):
    nb.run("x = 'mine'\ndef helper(): return rank, x")
    cell = "%%nbpar -n 0 --out y\nx = y = 5\nos.getpid(), world_size, helper(), [x for _ in 'a']"
    assert nb.eval(cell) == [(nb.process.pid, 1, (0, 5), [5])]
    assert nb.eval("x, y, 'rank' in globals()") == ("mine", [5], False)


def test_zero_workers_leaves_real_frames_for_the_debugger(nb):
    nb.fail("%%nbpar -n 0\nclue = 41\ndef f(v): return v / 0\nf(clue + 1)", "ZeroDivisionError")
    nb.run("import traceback; frames = [f for f, _ in traceback.walk_tb(sys.last_traceback)]")
    assert nb.eval("frames[-1].f_locals['v'], frames[-2].f_locals['clue']") == (42, 41)


def test_a_loop_that_ignores_rank_gets_a_hint(nb):
    hint = nb.run("%%nbpar\nfor i in range(3): pass").stderr
    assert hint.count("\n") == 1
    assert "ran the whole loop" in hint
    nb.run("def mine(items): return nbpar.shard(items)")
    for cell in (
        "\nfor i in mine([1]): pass",
        "\nfor i in range(rank): pass",
        "--quiet\nfor i in 'a': pass",
    ):
        assert nb.run(f"%%nbpar {cell}").stderr == ""


def test_a_notebook_variable_called_rank_is_not_hidden_silently(nb):
    nb.run("rank = 'of a matrix'")
    reply = nb.run("%%nbpar\nrank")
    assert reply.result == [0, 1]
    assert "hides the notebook's variable" in reply.stderr


def test_config_sets_and_undoes_defaults(nb):
    assert "--workers       3" in nb.run("%nbpar config --workers 3 --timeout 50").stdout
    assert nb.eval("%%nbpar\nrank") == [0, 1, 2]
    nb.run("%nbpar config --timeout default")
    assert nb.eval("nbpar.configure()['timeout'], nbpar.configure()['workers']") == (None, 3)


@pytest.mark.parametrize(
    ("line", "advice"),
    [("stpo", "%nbpar stop"), ("--workers 2", "two percent signs"), ("config -n x", "--workers 4")],
)
def test_line_magic_misuse(nb, line, advice):
    assert advice in nb.fail(f"%nbpar {line}", "UsageError").message


@pytest.mark.local("Nothing in it depends on where the workers are.")
def test_a_hint_is_a_grey_line_and_not_an_error_stream(nb):
    reply = nb.run("%%nbpar\nfor i in range(3): pass")
    shown = [m["content"] for m in reply.messages if m["msg_type"] in ("stream", "display_data")]
    assert len(shown) == 1
    assert "ran the whole loop" in shown[0]["data"]["text/html"]
