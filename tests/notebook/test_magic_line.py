"""These tests check what users type on the line of a magic, and the keywords that they get wrong."""

import typing

import pytest

import nbpar

pytestmark = [pytest.mark.once, pytest.mark.local("The line is read before any worker starts.")]

MICRO = "\N{MICRO SIGN}"


@pytest.mark.parametrize(
    ("cell", "flag"),
    [
        ("%%nbpar --help", "--loop"),
        ("%%nbpar -h\n", "--loop"),
        ("%%nbpar --workers --help\nopen('ran', 'w')", "--loop"),
        ("%nbpar --help", "--idle-timeout"),
        ("%nbpar config -h", "--idle-timeout"),
        ("%nbpar help", "--idle-timeout"),
    ],
)
def test_help_is_shown_and_nothing_runs(nb, tmp_path, cell, flag):
    assert flag in nb.run(cell).stdout
    assert not (tmp_path / "ran").exists()


def test_names_are_normalised_as_python_does(nb):
    nb.run(f"%%nbpar --workers 2 --out {MICRO},\N{LATIN SMALL LIGATURE FI}@1\n{MICRO} = fi = rank")
    assert nb.eval(f"{MICRO}, fi") == ([0, 1], 1)
    nb.run(f"%%nbpar --workers 2 --keep {MICRO}2\n{MICRO}2 = rank + 5")
    assert nb.eval(f"%%nbpar\n{MICRO}2") == [5, 6]
    nb.run(f"{MICRO}2, {MICRO} = None, []\ndef use(n): {MICRO}[:] = [n]; return n")
    assert nb.eval(f"%%nbpar --loop --private {MICRO}\n[use(n) for n in range(3)]") == [0, 1, 2]


@pytest.mark.parametrize(
    "line",
    [
        "-n $n  # {not python} costs $5",
        "-n {n}  # an open { and it's fine",
        "-n $n  # {open('ran', 'w')}",
        "-n {len('#')}",
        "--workers\N{NO-BREAK SPACE}1",
        "\N{EM DASH}workers 1",
    ],
)
def test_comments_and_pasted_text(nb, tmp_path, line):
    nb.run("n = 1")
    assert nb.eval(f"%%nbpar {line}\nrank") == [0]
    assert not (tmp_path / "ran").exists()


def test_a_line_magic_in_a_function_sees_its_variables(nb):
    reply = nb.run("def choose(limit):\n    %nbpar config --timeout $limit\nchoose(77)")
    nb.run("%nbpar config --timeout default")
    assert "77" in reply.stdout


MISTAKES = {
    "%%nbpar -out a": "Did you mean --out?",
    "%%nbpar --Workers 2": "Did you mean --workers?",
    "%%nbpar --n-jobs 2": "Did you mean --workers?",
    "%%nbpar -j 2": "Did you mean --workers?",
    "%%nbpar 2": "Did you mean --workers 2?",
    "%%nbpar --workers = 2": "and no `=`",
    "%%nbpar --workers all": "Leave the flag out",
    "%%nbpar --workers os.cpu_count()": "--workers {os.cpu_count()}",
    "%%nbpar --workers {1 // 0}": "ZeroDivisionError",
    "%%nbpar -n {1} --seed $absent": "'absent' is not defined",
    "%%nbpar --on $os": "with no $ or braces",
    "%%nbpar --out a b": "--out a,b",
    "%%nbpar --max-memory 2 GB": "--max-memory 2GB",
    "%%nbpar --loop True": "--loop takes no value",
    "%%nbpar --loop for x in xs:": "starts on the next line",
    "%%nbpar --retries 2": "--retries goes with --loop",
    "%%nbpar --to out": "an option of nbpar.map",
    "%%nbpar --in data": "sent by themselves",
    "%%nbpar status": "one percent sign: %nbpar status",
    "%nbpar --loop -n 2": "two percent signs: %%nbpar --loop -n 2",
    "# A title\n%%nbpar -n 2": "must be the first line",
    "%%nbpar\n%%nbpar --loop": "%%nbpar twice",
    "%%nbpar\n%%time": "Swap the lines, so that %%time comes first",
    "%%nbpar --loop\n\n# Why.\n%%capture out": "Swap the lines, so that %%capture comes first",
    "%%nbpar --setup\n%%bash": "only if %%bash runs its cell as Python",
}


def test_each_mistake_names_its_cause(nb):
    said = {cell: nb.fail(f"{cell}\na = 1", "UsageError").message for cell in MISTAKES}
    assert {cell: text for cell, text in said.items() if MISTAKES[cell] not in text} == {}


def test_the_swapped_lines_work(nb):
    nb.run("n = 2")
    assert "Wall time" in nb.run("%%time\n%%nbpar -n $n --out a\na = rank").stdout
    assert nb.eval("a") == [0, 1]


@pytest.mark.parametrize(
    ("function", "keyword", "advice"),
    [
        (nbpar.spawn, "cleanup", "functools.partial"),
        (nbpar.map, "iterables", "kwargs="),
        (nbpar.map, "iterable", "kwargs="),
        (nbpar.imap, "to", "Only nbpar.map and nbpar.apply write"),
        (nbpar.spawn, "retries", "Only nbpar.map, imap and apply"),
    ],
)
def test_a_wrong_keyword_never_suggests_itself(function, keyword, advice):
    with pytest.raises(TypeError, match=advice):
        function(abs, [1], **{keyword: True})


def test_tools_can_read_the_annotations_of_the_public_functions():
    functions = [name for name in nbpar.__all__ if name.islower()]
    assert all("return" in typing.get_type_hints(getattr(nbpar, name)) for name in functions)
