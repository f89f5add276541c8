"""This test runs the demo notebook as `python dev.py demo` does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import marks

ROOT = Path(__file__).parents[2]


@marks.torch
@pytest.mark.once
@pytest.mark.full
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
