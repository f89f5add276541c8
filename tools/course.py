"""This script runs the course's notebooks in real kernels, and checks what their text claims.

python tools/course.py        all of them
python tools/course.py 2 4    those that start with these numbers
"""

import contextlib
import itertools
import json
import queue
import re
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import meters
from support.kernel import Kernel

COURSE = Path(__file__).resolve().parent.parent / "demo_notebooks"
SECONDS, BYTES = 90, 2_000_000_000
ACCURACY = 95


class Peak(threading.Thread):
    """This thread records the most memory that a kernel and its descendants held, sampled five times a second.

    It is their PSS (RSS where there is none) plus the segments that they hold open. A segment
    that is also mapped counts twice, so the figure errs on the high side.
    """

    def __init__(self, kernel):
        super().__init__(daemon=True)
        self.kernel, self.bytes, self.done = kernel, 0, threading.Event()

    def run(self):
        while not self.done.wait(0.2):
            total, segments = 0, {}
            for process in [self.kernel.process, *self.kernel.descendants()]:
                with contextlib.suppress(psutil.Error, OSError):
                    if sys.platform != "linux":
                        total += process.memory_info().rss
                        continue
                    total += process.memory_full_info().pss
                    for status in meters.segment_descriptors(process.pid, named="/memfd:"):
                        segments[status.st_ino] = 512 * status.st_blocks
            self.bytes = max(self.bytes, total + sum(segments.values()))


def shown(reply):
    """Return all the text that a cell showed, including the widget's text as it was updated."""
    displays = [data.get("text/plain", "") for data in reply.displays]
    return "\n".join([reply.stdout, reply.stderr, reply.value or "", reply.message, *displays])


def has_picture(reply):
    return any("image/png" in data for data in reply.displays)


def press_stop(kernel):
    """Interrupt as the reader is told to: when the widget shows a good part done."""

    def far_enough(reply):
        return any(int(done) >= 100 for done in re.findall(r"(\d+) of 300 items", shown(reply)))

    kernel.listen(until=far_enough)
    kernel.manager.interrupt_kernel()


def first_steps(kernel, cells):
    assert cells["map"].result is True
    assert cells["looped"].result is True
    assert all(f"I am rank {rank} of 4" in cells["hello"].stdout for rank in range(4))
    assert kernel.eval("sum(part, []) == serial and total_steps == sum(map(sum, serial))")
    work = kernel.eval("[sum(map(sum, rows)) for rows in part]")
    assert work[1] + work[2] > 3 * (work[0] + work[3]), work
    assert kernel.eval("max(tiny) < 1 and max(tiny) < min(slow)"), kernel.eval("tiny, slow")
    assert kernel.eval("sum(inside) == sum(row.count(499) for row in serial) > 0")


def stop_and_resume(kernel, cells):
    assert kernel.eval("len({sample.shape for sample in samples})") > 200
    missing = kernel.eval("len(missing)")
    assert 0 < missing <= 200, missing
    assert f"{missing} of 300 results are missing" in cells["progress"].stderr
    assert f"computing the other {missing}." in cells["resumed"].stderr
    assert 'if_changed="resume"' in cells["changed"].message
    assert "computing the other 20." in cells["solution"].stderr
    assert kernel.eval(
        """
        from unittest import mock
        with mock.patch("time.sleep"):
            expected = [find_edges(sample) for sample in more_samples]
        all(np.array_equal(a, b) for a, b in zip(edges, expected, strict=True))
        """
    )


def memory(kernel, cells):
    assert "200 MiB shared" in shown(cells["watch-array"])
    assert "records = nbpar.share(records)" in cells["watch-list"].stderr
    copied, shared = kernel.eval("copied, shared")
    assert min(copied) > 2 * max(shared), (copied, shared)
    assert max(shared) - shared[0] < 0.05 * min(copied), (copied, shared)
    assert "changed their copies of `means`" in cells["lost"].stderr
    assert cells["lost"].value == "array([0., 0., 0., 0., 0., 0., 0., 0.])"
    assert kernel.eval("np.allclose(means, signals[:8].mean(axis=1))")


def pytorch(kernel, cells):
    assert f"at least {ACCURACY}% accuracy" in (COURSE / "4_pytorch.ipynb").read_text("utf-8")
    scores = {
        name: float(re.search(r"([\d.]+)%", cells[name].stdout)[1])
        for name in ("loader", "hogwild-score", "plot", "answer")
    }
    assert min(scores.values()) >= ACCURACY, scores
    assert scores["answer"] == scores["plot"], scores
    assert kernel.eval("len(sum(sampler_parts, [])), sum(shard_parts, [])") == (12, [*range(10)])
    assert kernel.eval("[len(part) for part in even_parts]") == [3, 3, 3]


def breaking_things(kernel, cells):
    assert "more than 10 processes" in cells["bomb"].message
    generations = [int(n or 1) for n in re.findall(r"└ (?:(\d+) x )?", cells["bomb"].message)]
    assert generations[0] == 2, cells["bomb"].message
    assert all(n <= 2 * parents for parents, n in itertools.pairwise(generations)), generations
    assert "helpers of nbpar's own" in cells["bomb"].message
    assert "Memory keeps climbing" in shown(cells["memory"])
    assert "grows with every item" in cells["memory"].message
    assert "last warning was: Descriptors keep climbing" in cells["descriptors"].stderr
    assert "keep climbing" not in shown(cells["solution"])
    sizes, leaking, fixed = kernel.eval("megabytes, leaking, fixed")
    assert 400 < sizes[-1] < 700, sizes
    assert leaking[-1] - leaking[0] > 100, leaking
    assert max(fixed) - min(fixed) < 20, fixed
    assert "on item 7" in cells["crash"].message
    assert "line 3, in decode" in cells["crash"].message
    assert cells["collect"].result == [0, 1, 4, 9, 16, 25, 36, "WorkerDied", 64, 81]
    assert cells["survived"].result == "three hours of results"


def cluster(kernel, cells):
    assert cells["map"].result is True
    assert kernel.eval("grid[np.argmax(on_cluster)][1]") == 0.001  # where the exercise searches
    assert cells["ranks"].stdout.count("5 pairs for me") == 4
    assert kernel.eval("len(finer) == 6 and bool(finer[0.001] == score((10, 0.001)))")
    assert "6 iterations ran in 4 workers" in shown(cells["solution"])
    addresses = {
        connection.laddr.ip
        for connection in meters.sockets_of((kernel.process, *kernel.descendants()), "tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses == {"127.0.0.1"}, addresses


def tables_and_jobs(kernel, cells):
    assert kernel.eval("depths.equals(wines['color_intensity'] / wines['hue'])")
    assert float(re.search(r"([\d.]+)% right", cells["search"].stdout)[1]) >= ACCURACY
    assert int(cells["peek"].stdout.split()[0]) < 178
    assert cells["result"].result is True
    assert "row 40" in cells["failure"].traceback
    assert "'unknown'" in kernel.type_into("%nbpar debug", 'p wine["hue"]', "q").stdout
    assert "wait for item 20" in shown(cells["report"])
    assert "put it first" in shown(cells["report"])
    assert "put it first" not in shown(cells["solution"])


#: For each notebook, this has its check, and by cell id the errors that it shows on purpose.
LESSONS = {
    "1_first_steps": (first_steps, {"textbook": "BrokenProcessPool"}),
    "2_stop_and_resume": (
        stop_and_resume,
        {"interrupted": "KeyboardInterrupt", "changed": "NbparError"},
    ),
    "3_memory": (memory, {}),
    "4_pytorch": (pytorch, {}),
    "5_breaking_things": (
        breaking_things,
        {"bomb": "ForkBombError", "memory": "MemoryLimitError", "crash": "WorkerDied"},
    ),
    "6_cluster": (cluster, {}),
    "7_tables_and_jobs": (tables_and_jobs, {"failure": "TypeError"}),
}
#: Only these cells may show a warning. Their text explains it.
WARNINGS = {("2_stop_and_resume", "progress"), ("3_memory", "lost")}
WARNINGS |= {("5_breaking_things", "descriptors")}


def code_cells(name, errors):
    """Return each cell's source by its id, after checking the notebook's form."""
    cells = json.loads((COURSE / f"{name}.ipynb").read_text("utf-8"))["cells"]
    for cell in cells:
        for link in re.findall(r"\]\((?!https:)([^)#]+)", "".join(cell["source"])):
            assert (COURSE / link).exists(), f"broken link: {link}"
    code = {cell["id"]: cell for cell in cells if cell["cell_type"] == "code"}
    assert {"exercise", "solution", "stop"} <= code.keys()
    assert not any(cell["outputs"] for cell in code.values()), "clear the outputs before committing"
    # The tag lets Run All go on past an error.
    tagged = {key for key in code if "raises-exception" in code[key]["metadata"].get("tags", ())}
    assert tagged == errors.keys(), tagged
    return {key: "".join(cell["source"]) for key, cell in code.items()}


def follow(name, kernel):
    """Run the notebook from top to bottom, and return the seconds that its own cells took."""
    check, errors = LESSONS[name]
    replies, seconds = {}, 0.0
    for key, source in code_cells(name, errors).items():
        if key == "stop":  # It tidies away what the check looks at.
            check(kernel, replies)
        began = time.monotonic()
        kernel.start(source)
        if errors.get(key) == "KeyboardInterrupt":
            press_stop(kernel)
        try:
            reply = replies[key] = kernel.listen()
        except queue.Empty:
            raise TimeoutError(f"cell {key} did not end:\n{shown(kernel.reply)[-2000:]}") from None
        seconds += time.monotonic() - began
        assert reply.error == errors.get(key), f"cell {key}:\n{reply.traceback}\n{shown(reply)}"
        warned = bool(re.search(r"\wWarning: ", reply.stderr))
        assert warned == ((name, key) in WARNINGS), f"cell {key}:\n{reply.stderr}"
    assert any(map(has_picture, replies.values())), "no picture"
    return seconds


def passes(name):
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(Path(folder), load=False)
        peak = Peak(kernel)
        peak.start()
        try:
            seconds = follow(name, kernel)
        except Exception:
            print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
            return False
        finally:
            peak.done.set()
            peak.join()
            kernel.close(gently=True)
    within = seconds < SECONDS and 0 < peak.bytes < BYTES
    print(
        f"{name:<20}{seconds:4.0f} s of {SECONDS}   {peak.bytes / 1e9:.2f} GB of {BYTES / 1e9:.0f}   "
        + ("ok" if within else "claims hold, but OVER THE LIMIT"),
        flush=True,
    )
    return within


if __name__ == "__main__":
    notebooks = sorted(path.stem for path in COURSE.glob("[0-9]*.ipynb"))
    chosen = [name for name in notebooks if name.startswith(tuple(sys.argv[1:]) or "")]
    if not chosen:
        sys.exit(__doc__)
    failed = [name for name in chosen if not passes(name)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
