"""This script runs a development task, after setting up `.venv` if that is needed.

python dev.py demo       run the demo notebook and show its output
python dev.py test       run the quick tier of the tests; further arguments go to pytest
python dev.py lint       run ruff, import-linter and mypy
python dev.py bench      run the benchmarks; further arguments choose among them

The slower checks:

python dev.py test --full        run every test; --rest runs only what the quick tier leaves out
python dev.py test --on-cluster  run every test that applies on a Dask cluster

python dev.py libraries  run the tests of libraries that are slow to install
python dev.py docs       run the manual's examples, and build its site
python dev.py course     run the course's notebooks
python dev.py install    install a wheel, an sdist and a git URL into clean environments
python dev.py soak       run cells with random faults, and send a 3 GiB argument
python dev.py hosts      run two hosts of a cluster in namespaces, and kill one
python dev.py elsewhere  run the tests on another Python or system
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

TASKS = {
    "demo": [["demo_notebooks/show.py", "demo_notebooks/main_job.ipynb"]],
    "test": [["-m", "pytest", "-n", "2", "--quick"]],
    "lint": [
        ["-m", "ruff", "check", "."],
        ["-m", "ruff", "format", "--check", "."],
        ["-c", "from importlinter.cli import lint_imports_command as run; run()", "--no-cache"],
        *(["-m", "mypy", "--platform", system] for system in ("linux", "darwin", "win32")),
    ],
    "bench": [["benchmarks/run.py"]],
    "libraries": [["-m", "pytest", "-n", "2", "--libraries"]],
    "docs": [["-m", "pytest", "-n", "2", "tests/project/test_docs.py"], ["-m", "mkdocs", "build"]],
    "course": [["tools/course.py"]],
    "install": [["-m", "pytest", "-n", "2", "tools/install.py"]],
    "soak": [["tools/soak.py"]],
    "hosts": [["tools/two_hosts.py"]],
    "elsewhere": [["tools/elsewhere.py"]],
}


def python(*args: str) -> None:
    if code := subprocess.run([str(PYTHON), *args], cwd=ROOT).returncode:
        sys.exit(code)


def set_up(group: str) -> None:
    """Install one file of requirements, unless it is as it was when it was last installed."""
    requirements = f"requirements-{group}.txt"
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", requirements))
    digest, stamp = hashlib.sha256(recipe).hexdigest(), VENV / f"installed-{group}"
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing {requirements} in .venv. This takes a few minutes, once.", flush=True)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    python("-m", "pip", "install", "--quiet", "--no-compile", "-r", requirements)
    # pip would compile on one core, and the libraries' tests too. A few files are for other
    # versions of Python and cannot be compiled, so the exit status is of no use.
    subprocess.run([PYTHON, "-m", "compileall", "-qq", "-j0", "-x", r"[/\\]tests[/\\]", VENV])
    stamp.write_text(digest)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    set_up("dev")
    if sys.argv[1] == "libraries":
        set_up("libraries")
    # Every kernel and worker imports the package; with no bytecode, each would compile it.
    python("-m", "compileall", "-q", "nbpar")
    for command in TASKS[sys.argv[1]]:
        python(*command, *sys.argv[2:])


if __name__ == "__main__":
    main()
