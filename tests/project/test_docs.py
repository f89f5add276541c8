"""These tests check that the manual's examples run as written, and that its links lead somewhere."""

import importlib.util
import re
from pathlib import Path

import pytest
from support import docs_pages
from support.kernel import Kernel

import nbpar
from nbpar.notebook import magics

pytestmark = pytest.mark.docs

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, *MANUAL, *ROOT.glob("demo_notebooks/*.md"), *ROOT.glob("binder/*.md")]
#: A new user may start with any of these, so its kernel is given no help.
FROM_SCRATCH = README, *ROOT.glob("docs/guide/*.md")
OPTIONAL = ("torch", "pandas", "sklearn", "joblib", "distributed")
MAGICS = (magics.cell_magic, magics.line_magic)


def name(page):
    return page.relative_to(ROOT).as_posix()


def read(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize(
    "page", [page for page in (README, *MANUAL) if "```py" in read(page)], ids=name
)
def test_the_examples_run(page, tmp_path):
    cells = docs_pages.cells(read(page))
    code = "\n".join(cell.code for cell in cells if cell.runs)
    for library in re.findall(r"^\s*(?:import|from) (\w+)", code, re.MULTILINE):
        if library in OPTIONAL and not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    kernel = Kernel(tmp_path, load=page not in FROM_SCRATCH)
    try:
        if page not in FROM_SCRATCH:
            kernel.run("nbpar.configure(workers=2)")
        for cell in cells:
            docs_pages.check(kernel, cell)
    finally:
        kernel.close()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    assert docs_pages.broken_links(page) == []


def test_the_index_lists_every_page():
    linked = {f"docs/{link}" for link in docs_pages.links(read(ROOT / "docs/index.md"))}
    assert {name(page) for page in MANUAL} == {*linked, "docs/index.md"}


def test_the_guide_is_short():
    assert sum(len(read(page).split()) for page in ROOT.glob("docs/guide/*.md")) < 4000


def test_the_readmes_example_shows_its_result_and_one_line(tmp_path):
    kernel = Kernel(tmp_path, load=False)
    try:
        first, second, *_ = (kernel.run(cell.code) for cell in docs_pages.cells(read(README)))
    finally:
        kernel.close()
    assert (first.stdout, first.stderr, first.value, second.stdout) == ("", "", None, "")
    assert second.value
    assert len(second.stderr.splitlines()) == 1


@pytest.mark.local("Nothing in it depends on where the workers are.")
@pytest.mark.once
@pytest.mark.parametrize(
    "example",
    [
        "```python\n1 / 0\n```",
        "```python\nimport warnings; warnings.warn('mind')\n```",
        "<!-- raises: KeyError -->\n```python\n1\n```",
        "<!-- warns -->\n```python\n1\n```",
        "<!-- not run: a reason -->\n```python\n%%nbpar\n1 +\n```",
        "<!-- skip -->\n```python\n1\n```",
        "- a list\n  ```python\n  1\n  ```",
        "<!-- test\nassert False\n-->",
        "```python\nprint('two apples')\n```\n\n```text\n... pears\n```",
    ],
)
def test_a_wrong_example_is_caught(nb, example):
    with pytest.raises((AssertionError, SyntaxError, ValueError)):
        docs_pages.check(nb, docs_pages.cells(example)[0])


def test_a_wrong_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `%a` b\n[ok](#a-b) [`ok`](page.md#a-b) [x](page.md#b) [y](gone.md)")
    assert docs_pages.broken_links(page) == ["page.md#b", "gone.md"]


def test_the_reference_covers_every_public_name_flag_and_command():
    reference = read(ROOT / "docs/reference/magics.md")
    flags = re.findall(r"--(?!no-)[\w-]+", " ".join(m.parser.format_usage() for m in MAGICS))
    commands = re.findall(r"^ +%nbpar (\w+)", magics.line_magic.__doc__, re.MULTILINE)
    assert "--workers" in flags
    assert "doctor" in commands
    members = re.search(r"members: \[(.*)\]", read(ROOT / "docs/reference/api.md"))[1]
    assert sorted(members.split(", ")) == sorted(nbpar.__all__)
    wanted = [*flags, *commands]
    code = " ".join(re.findall(r"`[^`\n]+`", reference))
    assert [word for word in wanted if not re.search(rf"[` ]{word}\b", code)] == []
