"""The demo and the public surface."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import marks

import nbpar

ROOT = Path(__file__).parents[2]


@marks.torch
@pytest.mark.once
def test_the_demo_gives_the_serial_answer_with_one_copy_of_the_data(start, monkeypatch):
    monkeypatch.setenv("NBPAR_START", start)
    command = [sys.executable, "demo_notebooks/show.py", "demo_notebooks/main_job.ipynb"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=110)
    assert done.returncode == 0, done.stderr
    parallel, serial = map(
        float, re.search(r"([\d.]+) in parallel, ([\d.]+) serial", done.stdout).groups()
    )
    assert abs(parallel - serial) < 2e-6
    assert "[rank 3] samples 24576 to 32767" in done.stdout
    assert re.search(r"shared memory +51[23] MiB", done.stdout)
    assert "Warning" not in done.stdout


def test_the_public_surface():
    functions = "Executor configure get_context imap install load map per_worker shard share shutdown spawn stats uninstall"
    errors = "ForkBombError MemoryLimitError NbparError TaskTimeout TransferError WorkerDied"
    errors += " LoopError"
    assert sorted(nbpar.__all__) == sorted(f"{functions} {errors}".split())
    assert all(issubclass(getattr(nbpar, name), nbpar.NbparError) for name in errors.split())


@marks.linux
def test_only_the_system_package_asks_which_system_it_is_on():
    sources = (ROOT / "nbpar").rglob("*.py")
    asking = [p for p in sources if re.search(r"sys\.platform|os\.name\b", p.read_text("utf-8"))]
    assert {path.relative_to(ROOT).parts[1] for path in asking} == {"system"}


def test_nothing_says_to_fetch_nbpar_by_name():
    """The name on PyPI is another project's. An extra is safe: pip keeps the installed nbpar."""
    files = [*(ROOT / "nbpar").rglob("*.py"), *(ROOT / "docs").glob("*.md"), ROOT / "README.md"]
    by_name = re.compile(r"""pip install( -\S+)* ["']?nbpar(?!\[\w+\]["'])""")
    assert [path.name for path in files if by_name.search(path.read_text("utf-8"))] == []
