"""This module checks what is installed, and where."""

import contextlib
import importlib
import importlib.metadata
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from .findings import Finding, failure, ok, problem, warning

_LIBRARIES = ("ipykernel", "numpy", "pandas", "torch", "distributed")
#: The browser's half of the widget needs these folders in Jupyter's `labextensions`.
_EXTENSIONS = ("anywidget", "@jupyter-widgets/jupyterlab-manager")
_SERVER = re.compile(r"jupyter-?(lab|notebook|server)|jupyterhub-singleuser|^notebook$")
_AS_TEXT = "Until then, progress shows as text."


def check_python() -> Finding:
    return ok(f"{platform.python_version()} on {platform.system()}, at {sys.executable}")


def check_libraries() -> Finding:
    """Read the libraries' versions from their metadata, because importing them takes seconds."""
    found, absent = [], []
    for name in ("nbpar", *_LIBRARIES):
        try:
            found.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            absent.append(name)
    return ok(", ".join(found) + (f"; no {', '.join(absent)}" if absent else ""))


def check_folder() -> Finding:
    here = Path.cwd()
    taken = {*sys.stdlib_module_names, *_LIBRARIES, "nbpar", "cloudpickle", "psutil"}
    if hiding := sorted(path.name for path in here.glob("*.py") if path.stem in taken):
        return warning(
            f"{here} has {', '.join(hiding)}",
            "A file with a library's name is imported in its place, which can keep workers from "
            "starting. Rename it, and restart Python.",
        )
    try:
        with tempfile.TemporaryFile(dir=here):
            return ok(f"{here} is writable")
    except OSError as error:
        return warning(
            f"{here} is not writable: {error.strerror}",
            "nbpar.map(to=...) cannot store results here. Copy the notebooks to a folder of your own.",
        )


def _jupyter_prefix() -> Path | None:
    """Find the environment of the Jupyter server above this process, which may not be ours."""
    for parent in psutil.Process().parents()[:3]:  # Windows puts launchers in between.
        with contextlib.suppress(psutil.Error, OSError):
            words = parent.cmdline()[:3]
            if not any(_SERVER.search(Path(word).name) for word in words):
                continue
            for word in reversed(words[:2]):  # Try the script, then the Python that runs it.
                program = Path(parent.cwd(), word)
                if not os.path.dirname(word):
                    program = Path(shutil.which(word, path=parent.environ().get("PATH")) or program)
                for prefix in program.parents[:2]:
                    if (prefix / "share/jupyter/lab").is_dir():
                        return prefix
    return None


def check_widget() -> Finding:
    try:
        version = importlib.import_module("anywidget").__version__
        paths = importlib.import_module("jupyter_core.paths")
    except Exception as error:
        return problem(
            failure(error),
            "Runs that take over a second need it in a notebook. Reinstall it:\n"
            f"  {sys.executable} -m pip install --force-reinstall --no-deps anywidget ipywidgets",
        )
    prefix = _jupyter_prefix() or Path(sys.prefix)
    own, theirs = Path(sys.prefix, "share/jupyter"), prefix / "share/jupyter"
    places = {Path(place) for place in paths.jupyter_path()} - {own} | {theirs}
    if all(any((p / "labextensions" / name).is_dir() for p in places) for name in _EXTENSIONS):
        return ok(f"anywidget {version}, and its extension for Jupyter")
    return warning(
        f"the Jupyter in {prefix} lacks the widget's extension",
        f"Run `pip install anywidget` in that environment, and reload the page. {_AS_TEXT}",
    )
