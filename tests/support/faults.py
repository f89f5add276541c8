"""This module plays faults on a kernel and checks how each ends, for the tests and the soak.

`CASES` is the table of faults inside a call, and `SCENARIOS` lists those that come from outside.
"""

import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

from support import meters

FIRST_CELL = meters.SOURCE + Path(__file__).with_name("fault_cell.py").read_text()
INTERRUPTS_CELL = Path(__file__).with_name("fault_interrupts_cell.py").read_text()
ENTRIES = ("magic", "map", "executor", "pool")
_WINDOWS = sys.platform == "win32"

#: This is what the error says of each fault.
CAUSES = {
    "raise": "bang",
    "sys.exit": "sys.exit(3)",
    "os._exit": "exited with code 3",
    "segfault": "access violation" if _WINDOWS else "SIGSEGV",
    "SIGKILL": "exited with code 9" if _WINDOWS else "SIGKILL",
    "hang": "took more than",
}
#: For each stage in a worker, this has what the error says of an exception there, and of a death.
IN_WORKER = {
    "unpickle data": ("could not be rebuilt in the worker", "while receiving"),
    "unpickle": ("could not be rebuilt in the worker", "while receiving"),
    "run": ("", " on "),
    "pickle result": ("cannot be sent back", "while sending back"),
    "pickle exception": ("", "while sending back"),
}
IN_KERNEL = {
    "pickle data": "cannot be sent to the workers",
    "pickle": "cannot be sent to the workers",
    "unpickle result": "could not be rebuilt in the notebook",
    "unpickle exception": "",
}
TIMEOUT = 0.4


def call(entry, function, items):
    """Return a cell whose value is the list of results. The magic takes one item on each rank."""
    if entry == "magic":
        return f"%%nbpar\n({function})(({items})[rank])"
    return f"by_{entry}({function}, {items})"


class Case(NamedTuple):
    """This is one fault, at one stage of a call through one entry point."""

    entry: str
    stage: str
    fault: str

    @property
    def cells(self):
        """Return a cell that makes the faulty object, and one that uses it for the second item."""
        stage = self.stage.removesuffix(" data")
        setup = f"faulty = Faulty({stage!r}, {self.fault!r})"
        if self.fault == "hang":
            setup += f"\nnbpar.configure(timeout={TIMEOUT});"
        if stage != self.stage:
            return setup, call(self.entry, "lambda item: faulty and item", "[0, 1]")
        if self.entry == "magic":  # A last value that cannot be sent is shown as its repr.
            return setup, "%%nbpar --out got\ngot = work([0, faulty][rank])"
        return setup, call(self.entry, "work", "[0, faulty]")

    @property
    def outcome(self):
        """Return the error's type, and what its traceback must mention."""
        cause = CAUSES[self.fault]
        raised, died = IN_WORKER.get(self.stage) or (IN_KERNEL[self.stage], "")
        if self.fault not in ("raise", "sys.exit"):
            return "TaskTimeout" if self.fault == "hang" else "WorkerDied", [cause, died]
        if self.stage.endswith("exception"):
            return "Boom", [
                "raise Boom(Faulty("
            ]  # The first error matters more than one in sending it.
        if self.fault == "sys.exit":
            return "WorkerDied", [cause]
        return "TransferError" if raised else "Boom", [cause, raised]

    def check(self, reply):
        kind, words = self.outcome
        assert reply.error == kind, f"{self}: {reply.traceback or reply.value}"
        for word in words:
            assert word in reply.traceback, f"{self}: no {word!r} in {reply.traceback}"

    def play(self, kernel):
        setup, cell = self.cells
        kernel.run(setup)
        try:
            self.check(kernel.attempt(cell))
        finally:
            kernel.run("nbpar.configure(timeout=None)\ndel faulty")


CASES = [Case(e, stage, fault) for e in ENTRIES for stage in IN_WORKER for fault in CAUSES]
CASES += [Case(entry, stage, "raise") for entry in ENTRIES for stage in IN_KERNEL]
# The magic has no items: all that it sends is data.
CASES = [c for c in CASES if c.entry != "magic" or c.stage not in ("pickle", "unpickle")]


def expect(kernel, cell, value):
    assert (got := kernel.eval(cell)) == value, f"{cell}\ngave {got!r}"


def kill_the_template(kernel, entry, rng):
    """Check that workers outlive the template, and that one that dies afterwards is replaced."""
    kernel.run(f"{call(entry, 'work', '[1, 2]')};")
    kernel.run("template = identify(POOL.helper_pids()[1])")
    function = "lambda item: [kill(template), item][1]"
    expect(kernel, call(entry, function, "[1, 2]"), [1, 2])
    Case(entry, "run", "os._exit").play(kernel)


def kill_the_template_as_it_starts(kernel, entry, rng):
    kernel.run("nbpar.shutdown()")
    cell = f"""
        def kill_early():
            while not (template := identify(POOL.helper_pids()[1])) and not over: time.sleep(0.001)
            time.sleep({rng.uniform(0, 0.3)})
            kill(template)
        def run():
            try: return by_{entry}(work, [1, 2])
            finally: over.append(True)
        over = []
        in_threads(run, kill_early)[0]
        """
    expect(kernel, cell, [2, 4])


def kill_the_supervisor(kernel, entry, rng):
    kernel.run("nbpar.spawn(abs)\nsupervisor = identify(POOL.helper_pids()[0])")
    function = "lambda item: kill(supervisor) and time.sleep(3)"
    if kernel.eval("supervisor"):  # Windows has none.
        assert "supervisor" in kernel.fail(call(entry, function, "[1, 2]"), "WorkerDied").message


def kill_a_warm_worker(kernel, entry, rng):
    kernel.run("kill(nbpar.spawn(lambda _: identify(os.getpid()))[0])")
    expect(kernel, call(entry, "work", "[1, 2]"), [2, 4])


def interrupt(kernel, entry, rng, times=1, size=0):
    """Interrupt a stream of calls at random. With ``size`` MiB, most moments are in transfer."""
    folder = Path(kernel.eval("os.getcwd()"))
    items = f"[big({size}), big({size})]" if size else "[1, 2]"
    kernel.start(f"until_interrupted(lambda: by_{entry}(work, {items}))")
    kernel.listen(lambda reply: reply.stdout)
    time.sleep(rng.uniform(0, 0.15))
    for _ in range(times):
        kernel.manager.interrupt_kernel()
        time.sleep(rng.uniform(0, 0.005))
    (folder / "sent").touch()
    reply = kernel.listen(lambda reply: "Exception ignored" in reply.stderr)
    if kernel.busy:  # Python drops an interrupt that lands in a finalizer, and says so.
        time.sleep(0.5)
        kernel.manager.interrupt_kernel()
    assert kernel.listen().error == "KeyboardInterrupt", (reply.error, reply.message, reply.stderr)


def interrupt_twice(kernel, entry, rng):
    interrupt(kernel, entry, rng, times=2)


def interrupt_a_transfer(kernel, entry, rng):
    interrupt(kernel, entry, rng, times=rng.choice([1, 2]), size=16)


def interrupt_a_hang(kernel, entry, rng, stage=None):
    stage = stage or rng.choice(["unpickle", "run", "pickle result"])
    kernel.start(f"by_{entry}(work, [0, Faulty({stage!r}, 'hang')])")
    kernel.listen(lambda reply: "hanging" in reply.stdout)
    kernel.manager.interrupt_kernel()
    assert kernel.listen().error == "KeyboardInterrupt", kernel.reply.traceback


def fail_in_the_input(kernel, entry, rng):
    cells = {
        "magic": "%%nbpar --loop\ngot = [work(item) for item in items_then_error()]",
        "executor": "with nbpar.Executor() as ex: ex.map(work, items_then_error())",
    }
    reply = kernel.fail(cells.get(entry) or call(entry, "work", "items_then_error()"), "Boom")
    assert 'raise Boom("input")' in reply.traceback, reply.traceback
    assert "in worker" not in reply.traceback, reply.traceback


def assert_cut(reply, lines):
    left_out = re.findall(r"([\d,]+) lines were left out", reply.stderr)
    shown = reply.stdout.count("\n")
    assert shown + sum(int(n.replace(",", "")) for n in left_out) == lines, (shown, left_out)
    assert shown < 10_000, shown


def flood(kernel, entry, rng):
    assert_cut(kernel.run(call(entry, "print_lines", "[20_000, 20_000]")), 40_000)


def call_from_threads(kernel, entry, rng):
    """Check that a fault in one thread's call does not reach the other threads' calls."""
    fault = rng.choice(["raise", "os._exit", "segfault"])
    others = rng.choices(["map", "imap", "executor", "pool"], k=2)
    calls = [f"lambda: by_{entry}(work, [0, Faulty('run', {fault!r})])"]
    calls += [f"lambda: [int(a[-1]) for a in by_{e}(work, [data, data])]" for e in others]
    cell = f"data = big(2, 21)\ngot = in_threads({', '.join(calls)})\ndel data\ngot"
    expect(kernel, cell, ["Boom" if fault == "raise" else "WorkerDied", [42, 42], [42, 42]])


SCENARIOS = [
    kill_the_template,
    kill_the_template_as_it_starts,
    kill_the_supervisor,
    kill_a_warm_worker,
    interrupt,
    interrupt_twice,
    interrupt_a_transfer,
    interrupt_a_hang,
    fail_in_the_input,
    flood,
    call_from_threads,
]


def sweep_interrupts(kernel, entry, most, twice):
    """Interrupt one call at up to ``most`` of its points in turn, and return how many it tried."""
    kernel.run(INTERRUPTS_CELL)
    kernel.run(
        f"""
        data = big(1)
        def checked():
            assert [a[-1] for a in by_{entry}(lambda i: data + i, [0, 1])] == [1, 2]
        checked()
        targets = sample_of(points_of(checked), {most})
        """
    )
    count = kernel.eval("len(targets)")
    for start in range(0, count, 20):
        expect(kernel, f"sweep(checked, targets[{start}:{start + 20}], {twice})", {})
    return count


def assert_recovered(kernel, entry):
    """Check that the next cell works, and that nothing is left."""
    expect(kernel, call(entry, "work", "[1, 2]"), [2, 4])
    expect(kernel, "leftovers()", {})
