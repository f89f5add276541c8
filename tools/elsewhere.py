"""This script runs the tests that need no torch on another Python or system, from Linux.

    python tools/elsewhere.py PLACE [pytest arguments]

It needs `micromamba`, and `wine` for Windows. Each place is set up once, in $NBPAR_ELSEWHERE
(default: ~/.cache/nbpar/elsewhere), and tests a copy of the project as it is when the run starts.
"""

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
LIBRARIES = ["matplotlib", "multiprocess", "numpy", "pandas", "pyarrow", "tqdm"]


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

    def set_up(self):
        stamp, recipe = self.prefix / "recipe", repr((self.version, self.requirements()))
        if not stamp.exists() or stamp.read_text() != recipe:
            print(f"Setting up {self.folder}. This takes a minute or two, once.", flush=True)
            shutil.rmtree(self.prefix, ignore_errors=True)
            self.install()
            stamp.write_text(recipe)

    def conda(self, *args):
        create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge"]
        call(*create, "-p", self.prefix, f"python={self.version}", *args)

    def install(self):
        self.conda("pip")
        call(self.prefix / "bin/python", "-m", "pip", "install", "-q", *self.requirements())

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
        needed = [*self.requirements(), "colorama", "tzdata"]
        target = ["--platform", "win_amd64", "--python-version", self.version]
        target += ["--target", self.site, "--only-binary", ":all:", "--no-compile"]
        call(sys.executable, "-m", "pip", "install", "-q", *target, *needed)
        for data in ("etc", "share"):  # The doctor looks for the widget's front end there.
            shutil.copytree(self.site / data, self.prefix / data, dirs_exist_ok=True)

    def environment(self):
        return super().environment() | {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEPATH": f"Z:{self.prefix};Z:{self.prefix}/Library/bin".replace("/", "\\"),
            "WINEDEBUG": "-all",
            # Wine must not offer to download .NET or a browser, or open a debugger after a crash.
            # It uses Microsoft's C runtime, from conda, since numpy 2 needs more than Wine's has.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=d;ucrtbase=n,b",
        }

    def python(self, *args):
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
            super().test(args)
        finally:
            # This ends the processes of this place's own Wine prefix, and no others.
            subprocess.run(["wineserver", "-k"], env=self.environment())


def relay(fd):
    while data := os.read(fd, 1 << 16):
        os.write(1, data)


PLACES = [
    # Later builds of rpds-py, which nbformat needs, link to a library that Wine 8 lacks.
    Windows("windows", "Windows Python 3.11 under Wine", "3.11", ("rpds-py==0.18.0",)),
    MacOS("macos", "nbpar's macOS code under macOS's limits, Python 3.12", "3.12"),
    Oldest("oldest", "Python 3.10, the oldest dependencies allowed (ipykernel 6)", "3.10"),
    Linux("3.13", "Python 3.13, the last ipykernel 6", "3.13", ("ipykernel<7",)),
    Linux("3.14", "Python 3.14, the newest dependencies (ipykernel 7)", "3.14"),
]


def main():
    name, *args = sys.argv[1:] or [""]
    place = next((place for place in PLACES if place.name == name), None)
    if place is None:
        sys.exit("\n".join([__doc__, *(f"    {p.name:9}{p.about}" for p in PLACES)]))
    if missing := [program for program in place.programs if not shutil.which(program)]:
        sys.exit(f"{name} needs these programs on PATH: {', '.join(missing)}")
    place.set_up()
    place.copy_project()
    place.test(args)


if __name__ == "__main__":
    main()
