"""These tests install nbpar as users do, with pip, into clean environments outside the checkout.

These need a package index, Git and Chromium, and take minutes, so they run only by name:

    python -m pytest tools/install.py
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import browser, docs_pages
from support.kernel import Kernel, wait_until

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).resolve().parent.parent
TORCH = re.search(r"^torch\b.*", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)[0]

#: Each cell makes 64 MiB of data whose sum is known, in the best form that the environment has.
DATA = {
    "plain": "rows = nbpar.share(bytes([i]) * (1 << 20) for i in range(64))\n"
    "def first(row): return row[0]",
    "numpy": "import numpy as np\nrows = np.arange(64.0)[:, None].repeat(1 << 17, 1)\n"
    "def first(row): return float(row.mean())",
    "torch": "import torch\nrows = torch.arange(64.0)[:, None].repeat(1, 1 << 18)\n"
    "model = torch.nn.AdaptiveMaxPool1d(1)\ndef first(row): return model(row[None]).item()",
}
DATASET = """
import os, time
class Samples:
    def __len__(self): return len(rows)
    def __getitem__(self, i): return first(rows[i])
dataset = Samples()
"""
JOB = """%%nbpar --workers 4 --out total,pid
total, pid = sum(dataset[i] for i in nbpar.shard(range(len(dataset)))), os.getpid()
while not os.path.exists("seen"):
    time.sleep(0.05)
"""


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "env"
        run(sys.executable, "-m", "venv", self.prefix)
        self.python = str(self.prefix / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))

    def install(self, *requirements):
        # Most modules are never imported, and compiling them takes longer than all the rest.
        run(self.python, "-m", "pip", "install", "--no-compile", *requirements, cwd=self.folder)

    def check(self, *libraries):
        """Check the doctor, the job and the widget, with only these of numpy and torch."""
        report = run(self.python, "-m", "nbpar", "doctor", cwd=self.folder)
        assert re.search(r"^ok +widget", report, re.MULTILINE), report
        kernel = Kernel(self.folder, python=self.python)
        try:
            assert Path(kernel.eval("nbpar.__file__")).is_relative_to(self.prefix)
            kernel.run("from importlib.util import find_spec")
            assert kernel.eval("tuple(filter(find_spec, ['numpy', 'torch']))") == libraries
            for kind in libraries or ["plain"]:
                self._check_job(kernel, kind)
        finally:
            kernel.close()

    def _check_job(self, kernel, kind):
        kernel.run(DATA[kind] + DATASET)
        kernel.start(JOB)
        reply = kernel.listen(until=lambda reply: len(running_views(reply)) >= 2)
        (self.folder / "seen").touch()
        kernel.listen()
        (self.folder / "seen").unlink()
        assert reply.error is None, reply.traceback
        assert kernel.eval("sum(total), len({*pid, os.getpid()})") == (sum(range(64)), 5)

        (model,) = (state for state in widget_states(reply) if "_esm" in state)
        assert model["_esm"] == (ROOT / "nbextension/widget.js").read_text("utf-8")
        assert model["_css"] == (ROOT / "nbextension/widget.css").read_text("utf-8")
        if kind != "plain":
            sent = {row["variable"]: row for row in running_views(reply)[-1]["sent"]}
            assert sent["rows"]["once"] == "64 MiB"


def widget_states(reply):
    comms = [m["content"]["data"] for m in reply.messages if m["msg_type"].startswith("comm_")]
    return [data["state"] for data in comms if "state" in data]


def running_views(reply):
    views = [state["view"] for state in widget_states(reply) if "view" in state]
    return [v for v in views if [row["state"] for row in v["rows"]] == ["running"] * 4]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """Build the sdist, and the wheel from it, as for a release."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return folder


@pytest.fixture
def environment(tmp_path, monkeypatch):
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "env")  # pytest would keep it, and it can hold gigabytes


def test_the_wheel_alone_then_with_torch_then_with_numpy_too(dist, environment):
    (wheel,) = dist.glob("*.whl")
    environment.install(wheel)
    environment.check()
    environment.install(f"{wheel}[torch]", TORCH)
    environment.check("torch")
    environment.install("numpy")
    environment.check("numpy", "torch")


def test_the_sdist_alone_then_with_numpy(dist, environment):
    environment.install(*dist.glob("*.tar.gz"))
    environment.check()
    environment.install("numpy")
    environment.check("numpy")


def test_a_git_url_alone_then_the_readme_in_jupyterlab(environment, tmp_path):
    # This repository has the files as they are now, committed or not.
    repository = tmp_path / "nbpar.git"
    run("git", "init", "--bare", repository)
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, *author, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    environment.install(f"git+{repository.as_uri()}")
    environment.check()

    environment.install("jupyterlab", "numpy")
    cells = [cell.code for cell in docs_pages.cells((ROOT / "README.md").read_text("utf-8"))]
    assert browser.find_chromium(), "needs Chromium on PATH"
    server = browser.Server(tmp_path, environment.python)
    try:
        with browser.chromium() as chromium:
            page = chromium.new_page(viewport={"width": 1200, "height": 4000})
            page.set_default_timeout(120_000)
            server.open(page, "lab", "readme.ipynb", [*cells, "%nbpar doctor", "%nbpar top"])
            browser.command(page, "notebook:run-all-cells")
            # Running all cells stops at an error, so the last one's widget vouches for the rest.
            page.locator(".nbpar-title", has_text="nbpar top").wait_for()
            report = page.locator(".jp-OutputArea-output", has_text="round trip")
            wait_until(lambda: re.search(r"ok +browser", report.inner_text()), 60)
            assert "problem" not in report.inner_text()
    finally:
        server.close()
