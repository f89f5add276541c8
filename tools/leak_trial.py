"""This script runs harmless jobs and real leaks, and checks which get a "keeps climbing" warning.

Each job of `tests/support/leak_jobs.py` runs in a new Python. With --record, the monitor's
observations are saved, and `tests/unit/test_leaks.py` replays them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from support import recorded_runs  # noqa: E402
from support.leak_jobs import HARMLESS, LEAKS  # noqa: E402

from nbpar.watch.leaks import LeakFinder  # noqa: E402

#: A job is ended after this many seconds of work. No leak takes 2 GiB in that time.
HARMLESS_SECONDS, LEAK_SECONDS = 12, 30

PREAMBLE = """
import os, time, nbpar, numpy as np
MANY, kept = range(100_000), []
def pause(seconds):
    if os.path.exists("over"):
        raise TimeoutError("The trial is over.")
    time.sleep(seconds)
"""


def run_here(name):
    """Run one job in this process, and write its warnings and observations to a file."""
    code = HARMLESS.get(name) or LEAKS[name][1]
    if "nbpar." not in code:
        code += "\nnbpar.map(work, MANY, workers=2)"
    runs, warnings, add, began = {}, [], LeakFinder.add, []

    def add_and_record(finder, seen):
        add(finder, seen)
        if not began and all(worker.is_loading for worker in seen.workers):
            return  # On a busy machine, the workers may take most of the time to start.
        began.append(seen.when)
        row = recorded_runs.to_row(seen._replace(when=seen.when - began[0]))
        runs.setdefault(finder, []).append(row)
        warnings.extend(finder.warnings.values())
        seconds = HARMLESS_SECONDS if name in HARMLESS else LEAK_SECONDS
        # A leak goes on for a while after its warning, so that a stricter rule can be tried on it.
        if seen.when - began[0] > seconds or len(warnings) > 20:
            Path("over").touch()

    LeakFinder.add = add_and_record
    Path("job.py").write_text(PREAMBLE + code)
    try:
        exec(compile(PREAMBLE + code, "job.py", "exec"), {"__name__": "__main__"})
    except TimeoutError:
        assert Path("over").exists()
    Path("outcome.json").write_text(json.dumps([warnings, list(runs.values())]))


def try_job(name):
    """Run one job in a new Python. Return whether it got the right verdict, and its runs."""
    with tempfile.TemporaryDirectory() as folder:
        command, began = [sys.executable, __file__, "--here", name], time.monotonic()
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
        )
        if done.returncode:
            print(f"FAILED  {name}\n{done.stderr[-2000:]}", flush=True)
            return False, []
        warnings, runs = json.loads(Path(folder, "outcome.json").read_text())
    is_right = not warnings if name in HARMLESS else any(LEAKS[name][0] in w for w in warnings)
    verdict, first = "right" if is_right else "WRONG", next(iter(warnings), "no warning")
    print(f"{verdict}   {name} ({time.monotonic() - began:.0f} s): {first}", flush=True)
    return is_right, runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose names have one of these")
    parser.add_argument("--record", action="store_true", help="save the observations")
    parser.add_argument("--at-once", type=int, default=2, help="how many jobs to run together")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        return run_here(args.here)
    every = [*HARMLESS, *LEAKS]
    names = [name for name in every if any(word in name for word in args.words or [""])]
    with ThreadPoolExecutor(args.at_once) as threads:
        outcomes = dict(zip(names, threads.map(try_job, names), strict=True))
    if args.record:
        jobs = recorded_runs.load() if args.words else {}
        jobs |= {name: runs for name, (_, runs) in outcomes.items()}
        recorded_runs.save({name: jobs[name] for name in every if name in jobs})
    right = sum(is_right for is_right, _ in outcomes.values())
    print(f"{right} of {len(names)} jobs got the right verdict.")
    return right < len(names)


if __name__ == "__main__":
    sys.exit(main())
