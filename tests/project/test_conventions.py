"""These tests check the public names, and rules that all of the source and the manual follow."""

import re
import subprocess
import sys
from pathlib import Path

from support import marks

import nbpar

ROOT = Path(__file__).parents[2]


def test_the_public_surface():
    functions = "Executor Job apply configure get_context imap install load map per_worker pin report setup shard share shutdown spawn stats uninstall"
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
    files = [*(ROOT / "nbpar").rglob("*.py"), *(ROOT / "docs").rglob("*.md"), ROOT / "README.md"]
    by_name = re.compile(r"""pip install( -\S+)* ["']?nbpar(?!\[\w+\]["'])""")
    assert [path.name for path in files if by_name.search(path.read_text("utf-8"))] == []


def test_importing_nbpar_imports_no_optional_library():
    optional = {"datasets", "distributed", "joblib", "numpy", "pandas", "polars", "pyarrow"}
    optional |= {"scipy", "sklearn", "torch", "xarray"}
    command = [sys.executable, "-c", "import nbpar, sys; print(*sys.modules)"]
    loaded = subprocess.check_output(command, input="", text=True, timeout=60).split()
    assert "nbpar.frames" in loaded
    assert optional.isdisjoint(loaded)
