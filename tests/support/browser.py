"""This module runs a real Jupyter server with nbpar's wheel, and Chromium in front of it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat

from support.kernel import wait_until

ROOT = Path(__file__).parents[2]
WIDGET = "application/vnd.jupyter.widget-view+json"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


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
    def __init__(self, folder, python=None):
        """Start the server on ``python``, which has nbpar, or on this Python with a new wheel."""
        self.folder = folder / "notebooks"
        self.folder.mkdir()
        self.site = "" if python else install_wheel(folder)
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
        page.wait_for_function(
            "() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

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
