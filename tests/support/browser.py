"""This module runs a real Jupyter server with nbpar's wheel, and Chromium in front of it."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat

from support.kernel import wait_until

ROOT = Path(__file__).parents[2]
WIDGET = "application/vnd.jupyter.widget-view+json"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_KERNEL_IS_IDLE = "() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"


def find_chromium():
    return (
        os.environ.get("NBPAR_CHROMIUM")
        or shutil.which("chromium")
        or shutil.which("google-chrome")
    )


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET)
        yield browser
        browser.close()


def install_wheel(folder):
    """Build the wheel and install it in a folder that comes before the checkout on the path."""
    for command in (
        ["build", "--wheel", "--no-isolation", "--outdir", folder / "dist", ROOT],
        [
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--find-links",
            folder / "dist",
            "--target",
            folder / "site",
            "nbpar",
        ],
    ):
        subprocess.run(
            [sys.executable, "-m", *command], check=True, capture_output=True, timeout=90
        )
    return folder / "site"


class Server:
    def __init__(self, folder, python=None, packages=()):
        """Start the server on ``python``, which has nbpar, or on this Python with a new wheel.

        The ``packages`` are installed beside that wheel, and so replace this Python's versions.
        """
        self.folder = folder / "notebooks"
        self.folder.mkdir()
        self.site = "" if python else install_wheel(folder)
        if packages:
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", self.site]
            subprocess.run([*pip, *packages], check=True, capture_output=True, timeout=120)
        self.token = secrets.token_hex(16)
        own = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        env = {**os.environ, **{name: str(folder / name) for name in own}}
        env |= {"PYTHONPATH": str(self.site), "JUPYTER_TOKEN": self.token}
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
            *(
                "--LabApp.expose_app_in_browser=True",
                "--JupyterNotebookApp.expose_app_in_browser=True",
            ),
            *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        self.process = subprocess.Popen(
            [python or sys.executable, "-m", "jupyterlab", *options],
            cwd=self.folder,
            env=env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._runtime = folder / "JUPYTER_RUNTIME_DIR"

    def _port(self):
        with contextlib.suppress(StopIteration, ValueError):
            return json.loads(next(self._runtime.glob("jpserver-*.json")).read_text())["port"]

    def open(self, page, app, name, cells):
        """Write a notebook, open it in "lab" or "notebook", and wait for its kernel."""
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {
            "name": "python3",
            "display_name": "Python 3",
            "language": "python",
        }
        nbformat.write(notebook, self.folder / name)
        route = f"lab/workspaces/{Path(name).stem}/tree" if app == "lab" else "notebooks"
        page.goto(
            f"http://127.0.0.1:{wait_until(self._port, 60)}/{route}/{name}?token={self.token}"
        )
        page.wait_for_function(_KERNEL_IS_IDLE)

    def close(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


def command(page, name, **args):
    """Start one of Jupyter's own commands, without waiting for it to finish."""
    page.evaluate(
        "([name, args]) => void window.jupyterapp.commands.execute(name, args)", [name, args]
    )


class Lab:
    """This is a page of JupyterLab whose notebook has one cell, which tests fill and run."""

    def __init__(self, server, page, name):
        self.page, self.path = page, server.folder / name
        server.open(page, "lab", name, [""])

    def on_notebook(self, body, argument=None):
        """Run JavaScript in which `panel` is the notebook's panel, and `x` is the argument."""
        head = "const panel = window.jupyterapp.shell.currentWidget;"
        return self.page.evaluate(f"async (x) => {{ {head} {body} }}", argument)

    def wait_for_kernel(self):
        self.page.wait_for_function(_KERNEL_IS_IDLE)

    def start(self, code):
        (self.path.parent / "go").unlink(missing_ok=True)
        self.on_notebook(
            """const cell = panel.content.widgets[0].model;
            cell.clearExecution(); cell.sharedModel.setSource(x);""",
            textwrap.dedent(code).strip(),
        )
        command(self.page, "notebook:run-cell")

    def finish(self):
        """Make the file `go`, wait for the cell to end, and return its output's visible lines."""
        (self.path.parent / "go").touch()
        self.page.locator(".jp-InputPrompt", has_text=re.compile(r"\[\d+\]")).wait_for()
        self.wait_for_kernel()
        assert not self.page.locator("[data-mime-type*=stderr]", has_text="Traceback").count()
        return self.lines()

    def run(self, code):
        self.start(code)
        return self.finish()

    def lines(self):
        text = self.page.locator(".jp-OutputArea").first.inner_text()
        return [line for line in text.splitlines() if line.strip()]

    def save(self):
        self.on_notebook("await panel.context.save();")
        return nbformat.read(self.path, 4)
