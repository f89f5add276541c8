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
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, *MANUAL, *ROOT.glob("demo_notebooks/*.md"), *ROOT.glob("binder/*.md")]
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
    # A new user has only the README, so it gets no help.
    kernel = Kernel(tmp_path, load=page != README)
    try:
        if page != README:
            kernel.run("nbpar.configure(workers=2)")
        for cell in cells:
            docs_pages.check(kernel, cell)
    finally:
        kernel.close()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    assert docs_pages.broken_links(page) == []


def test_the_readme_lists_every_page():
    linked = {link.partition("#")[0] for link in docs_pages.links(read(README))}
    assert {name(page) for page in MANUAL} <= linked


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
    reference = read(ROOT / "docs/reference.md")
    flags = re.findall(r"--(?!no-)[\w-]+", " ".join(m.parser.format_usage() for m in MAGICS))
    commands = re.findall(r"^ +%nbpar (\w+)", magics.line_magic.__doc__, re.MULTILINE)
    assert "--workers" in flags
    assert "doctor" in commands
    wanted = [*nbpar.__all__, *flags, *commands]
    code = " ".join(re.findall(r"`[^`\n]+`", reference))
    assert [word for word in wanted if not re.search(rf"[` ]{word}\b", code)] == []
