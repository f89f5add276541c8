"""This script runs the tests on another Python, other versions or another system, from Linux.

    python tools/elsewhere.py PLACE [pytest arguments]

It needs `micromamba`, and `wine` for Windows. Each place is set up once, in $NBPAR_ELSEWHERE
(default: ~/.cache/nbpar/elsewhere), and tests a copy of the project as it is when the run starts.
"""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("NBPAR_ELSEWHERE") or Path.home() / ".cache/nbpar/elsewhere")

TOOLS = ["hypothesis", "nbclient", "pytest", "pytest-timeout", "pytest-xdist"]
LIBRARIES = ["joblib", "matplotlib", "multiprocess", "numpy", "pandas", "pyarrow", "tqdm"]
#: Wine uses Microsoft's builds of these, from conda. With its own, numpy 2 fails and gloo hangs.
MICROSOFT_RUNTIME = "concrt140,msvcp140,msvcp140_atomic_wait,ucrtbase,vcruntime140,vcruntime140_1"
#: These are Colab's versions in August 2026, from pip-freeze.txt in googlecolab/backend-info.
COLAB_PINS = """
    anywidget==0.9.21 cloudpickle==3.1.2 debugpy==1.8.15 dill==0.3.8 ipykernel==6.17.1
    ipython==7.34.0 ipywidgets==7.7.1 jupyter_client==7.4.9 jupyter_core==5.9.1
    jupyterlab_widgets==3.0.16 matplotlib==3.10.0 matplotlib-inline==0.2.2 multiprocess==0.70.16
    nest-asyncio==1.6.0 notebook==6.5.7 numpy==2.1.3 pandas==2.2.3 psutil==5.9.5 psygnal==0.15.1
    pyarrow==18.1.0 pyzmq==26.2.1 setuptools==75.2.0 threadpoolctl==3.6.0 tornado==6.5.7
    tqdm==4.67.3 traitlets==5.7.1 typing_extensions==4.16.0 widgetsnbextension==3.6.10
"""


def dependencies():
    """Return the package's own dependencies, as pyproject.toml states them."""
    text = (ROOT / "pyproject.toml").read_text("utf-8")
    block = re.search(r"^dependencies = \[(.*?)^\]", text, re.MULTILINE | re.DOTALL)[1]
    return re.findall(r'^ *"(.*)",', block, re.MULTILINE)


def call(*command, **options):
    if code := subprocess.run([str(part) for part in command], **options).returncode:
        sys.exit(code)


@dataclass
class Linux:
    name: str
    about: str
    version: str
    pins: tuple[str, ...] = ()
    #: These come from conda-forge, with Python.
    conda_packages: tuple[str, ...] = ()

    programs = ("micromamba",)

    @property
    def folder(self):
        return HOME / self.name

    @property
    def prefix(self):
        return self.folder / "python"

    @property
    def project(self):
        return self.folder / "project"

    @property
    def site(self):
        return self.prefix / f"lib/python{self.version}/site-packages"

    def requirements(self):
        return [*dependencies(), *TOOLS, *LIBRARIES, *self.pins]

    def recipe(self):
        """Return a text that changes when the place has to be set up again."""
        return repr((self.version, self.conda_packages, self.requirements()))

    def set_up(self):
        stamp, recipe = self.prefix / "recipe", self.recipe()
        if not stamp.exists() or stamp.read_text() != recipe:
            print(f"Setting up {self.folder}. This takes a minute or two, once.", flush=True)
            shutil.rmtree(self.prefix, ignore_errors=True)
            self.install()
            stamp.write_text(recipe)

    def conda(self, *args):
        create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge"]
        call(*create, "-p", self.prefix, f"python={self.version}", *args)

    def install(self):
        self.conda("pip", *self.conda_packages)
        # Compiling every module takes longer than compiling the few that the tests import.
        install = ["-m", "pip", "install", "-q", "--no-compile"]
        call(self.prefix / "bin/python", *install, *self.requirements())

    def copy_project(self):
        shutil.rmtree(self.project, ignore_errors=True)
        skipped = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__")
        shutil.copytree(ROOT, self.project, ignore=skipped)
        (self.site / "nbpar.pth").write_text(os.path.relpath(self.project, self.site) + "\n")

    def environment(self):
        return {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def python(self, *args):
        call(self.prefix / "bin/python", *args, cwd=self.project, env=self.environment())

    def test(self, args):
        self.python("-m", "compileall", "-q", "nbpar")
        # The cache outlives the copy, so that --last-failed works.
        cache = f"cache_dir={self.folder}/pytest-cache"
        self.python("-m", "pytest", "-o", cache, "-m", "not browser", *args)


class Oldest(Linux):
    def requirements(self):
        lowest = [line.replace(">=", "==", 1) for line in dependencies()]
        return [*lowest, *super().requirements()]


class Colab(Linux):
    """The packages are installed with no regard to nbpar, which must then fit in with them."""

    def requirements(self):
        return [*COLAB_PINS.split(), *TOOLS, *LIBRARIES]

    def test(self, args):
        report = self.folder / "pip-report.json"
        self.python("-m", "pip", "install", "-q", "--dry-run", "--report", report, ".")
        added = [entry["metadata"] for entry in json.loads(report.read_bytes())["install"]]
        if others := [f"{m['name']} {m['version']}" for m in added if m["name"] != "nbpar"]:
            sys.exit(f"On Colab, installing nbpar would also install {', '.join(others)}.")
        super().test(args)


class MacOS(Linux):
    """The copy believes that it is on macOS, and every Python process has macOS's limits."""

    def copy_project(self):
        super().copy_project()
        shutil.copy(ROOT / "tools/macos_limits.py", self.site / "sitecustomize.py")
        for path in (*self.project.glob("nbpar/**/*.py"), *self.project.glob("tests/**/*.py")):
            text = path.read_text("utf-8")
            path.write_text(re.sub(r"\bsys\.platform\b", 'str("darwin")', text), "utf-8")

    def test(self, args):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))  # NOFILE, in xnu's param.h
        # It is as long as /var/folders/xx/<30 characters>/T, which a socket's name includes.
        with tempfile.TemporaryDirectory(prefix="nbpar-macos-".ljust(35, "x"), dir="/tmp") as temp:
            os.environ["TMPDIR"] = temp
            super().test(args)


class Windows(Linux):
    programs = ("micromamba", "wine", "wineserver")

    @property
    def site(self):
        return self.prefix / "Lib/site-packages"

    def install(self):
        self.conda("--platform", "win-64")
        # pip judges environment markers by the system that it runs on, so it misses these.
        self.pip_install(*self.requirements(), "colorama", "tzdata")
        for data in ("etc", "share"):  # The doctor looks for the widget's front end there.
            shutil.copytree(self.site / data, self.prefix / data, dirs_exist_ok=True)

    def pip_install(self, *args):
        target = ["--platform", "win_amd64", "--python-version", self.version]
        target += ["--target", self.site, "--only-binary", ":all:", "--no-compile"]
        call(sys.executable, "-m", "pip", "install", "-q", *target, *args)

    def environment(self):
        return super().environment() | {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEPATH": f"Z:{self.prefix};Z:{self.prefix}/Library/bin".replace("/", "\\"),
            "WINEDEBUG": "-all",
            "NBPAR_TEST_PATIENCE": os.environ.get("NBPAR_TEST_PATIENCE", "300"),
            # Wine must not offer to download .NET or a browser, or open a debugger after a crash.
            "WINEDLLOVERRIDES": f"mscoree,mshtml,winedbg.exe=d;{MICROSOFT_RUNTIME}=n,b",
        }

    def python(self, *args):
        # psutil finds no parent for the lowest process id, which on Windows is the system's own.
        # Wine reuses its low ids. So its server ends first, and this command keeps the lowest id.
        subprocess.run(["wineserver", "-w"], env=self.environment(), timeout=120)
        self.wine(self.prefix / "python.exe", "-u", *args)

    def wine(self, *command):
        # Python under Wine needs its standard streams to be pipes.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            ["wine", *command], cwd=self.project, env=self.environment(), **pipes
        ) as process:
            threading.Thread(
                target=relay, args=(os.dup(process.stdout.fileno()),), daemon=True
            ).start()
        if process.returncode:
            sys.exit(process.returncode)

    def test(self, args):
        try:
            self.wine("winecfg", "-v", "win10")
            # Wine is several times slower, so the longest tests need more than the usual limit.
            super().test(["--timeout", "1200", *args])
        finally:
            # This ends the processes of this place's own Wine prefix, and no others.
            subprocess.run(["wineserver", "-k"], env=self.environment())


class WindowsTorch(Windows):
    """Each worker takes seconds to import torch, so by default only a few tests run here."""

    tests = "tests/ddp tests/mp/test_torch_processes.py"
    torch = "torch==2.13.0"

    def requirements(self):
        needed_by_torch = ["filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy"]
        return [*super().requirements(), *needed_by_torch]

    def recipe(self):
        return super().recipe() + self.torch

    def install(self):
        super().install()
        # On Linux, pip would also look for torch's CUDA libraries.
        self.pip_install("--no-deps", self.torch)

    def environment(self):
        # With the first one unset, OpenMP asks about the CPUs with a call that Wine lacks.
        return super().environment() | {"KMP_AFFINITY": "disabled"}

    def test(self, args):
        super().test(["-o", f"testpaths={self.tests}", *args])


def relay(fd):
    while data := os.read(fd, 1 << 16):
        os.write(1, data)


#: Later builds of rpds-py, which nbformat needs, link to a library that Wine 8 lacks.
WINE_PINS = ("rpds-py==0.18.0",)
PLACES = [
    Windows("windows", "Windows Python 3.11 under Wine", "3.11", WINE_PINS),
    WindowsTorch("windows-torch", "The same with torch, for DataLoader and DDP", "3.11", WINE_PINS),
    MacOS("macos", "nbpar's macOS code under macOS's limits, Python 3.12", "3.12"),
    Oldest(
        "oldest",
        "Python 3.10, the oldest dependencies allowed, torch 2.4, numpy 1.26 and pandas 2.0",
        "3.10",
        pins=("numpy==1.26.*", "pandas==2.0.*", "joblib==1.3.*"),
        conda_packages=("pytorch=2.4.*=cpu_generic*", "numpy=1.26"),
    ),
    Colab("colab", "Python 3.13 and Colab's versions, none of which pip may replace", "3.13"),
    Linux("3.13", "Python 3.13, the last ipykernel 6", "3.13", ("ipykernel<7",)),
    Linux("3.14", "Python 3.14, the newest dependencies (ipykernel 7)", "3.14"),
]


def main():
    name, *args = sys.argv[1:] or [""]
    place = next((place for place in PLACES if place.name == name), None)
    if place is None:
        sys.exit("\n".join([__doc__, *(f"    {p.name:15}{p.about}" for p in PLACES)]))
    if missing := [program for program in place.programs if not shutil.which(program)]:
        sys.exit(f"{name} needs these programs on PATH: {', '.join(missing)}")
    place.set_up()
    place.copy_project()
    place.test(args)


if __name__ == "__main__":
    main()
