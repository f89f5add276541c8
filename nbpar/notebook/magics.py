"""This module defines `%%nbpar` and `%nbpar`. Their docstrings are the user's help."""

import re
import shlex
import sys
from collections.abc import Callable
from typing import Any

from IPython import get_ipython
from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

from nbpar import api, cluster, system, units
from nbpar.adapters.stdlib_internals import flags_of
from nbpar.errors import NbparError
from nbpar.runtime.common.options import DEFAULTS
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.user_frames import hidden_frames
from nbpar.runtime.debugging.failed_items import LAST_FAILURES
from nbpar.runtime.held import pins
from nbpar.runtime.jobs.job import cancel_all
from nbpar.runtime.pool.local import POOL, start_method
from nbpar.runtime.run.lease import Lease
from nbpar.runtime.sync.setups import SETUPS
from . import cell_jobs, debugger, doctor, flags, ranks, setup_cell
from .display import top
from .keeping import KEPT, CellRequest
from .loop.kernel import request as loop_request
from .loop.kernel import resume
from .loop.kernel.cell import LoopCell
from .source import parse_cell

_OUT = "Names to bring back: a,b gives lists by rank, and model@0 gives one rank's value."
_KEEP = "Names that each worker keeps for later cells: a,b."
_PRIVATE = "With --loop: scratch objects that each worker may change, as in model,buffer."
_RESUME = "With --loop: reuse the iterations that had finished when the cell last stopped."
_ERRORS = "With --loop: `collect` leaves out the iterations that fail, and lists them."
_SETUP = "Run the cell in the notebook now, and in each worker before its first work."
_BACKGROUND = "Return at once, and bind NAME to a job. The names in --out are set when it ends."
_PROFILE = "Time your own functions in the workers, for %%nbpar report."
_COMMAND = "status, top, report, debug, doctor, config, install, uninstall, clear-setup or stop"
#: What follows `debug` is a Python expression, which the flags' rules would garble.
_DEBUG = re.compile(r"debug\b\s*\$?(?P<item>[^#]*)(#.*)?")
_TWO_SIGNS = "To run a cell in parallel, start it with two percent signs: %%nbpar"


@no_var_expand
@magic_arguments("%nbpar")
@argument("--out", "-o", action="append", metavar="NAMES", help=_OUT)
@argument("--loop", action="store_true", help="Split the iterations of the cell's loops.")
@flags.option_flags
@argument("--background", nargs="?", const="", metavar="NAME", help=_BACKGROUND)
@argument("--profile", action="store_true", help=_PROFILE)
@argument("--ddp", action="store_true", help="Set up a torch.distributed group for the ranks.")
@argument("--keep", action="append", metavar="NAMES", help=_KEEP)
@argument("--setup", nargs="?", const="", metavar="NAME", help=_SETUP)
@argument("--private", action="append", metavar="NAMES", help=_PRIVATE)
@argument("--resume", action="store_true", help=_RESUME)
@argument("--retries", metavar="N", help="With --loop: give a failed iteration N more tries.")
@argument("--errors", metavar="collect", help=_ERRORS)
def cell_magic(line: str, cell: str) -> Any:
    """Run the cell on every worker, with the notebook's functions and data.

    `rank`, `world_size` and `nbpar` are defined in the cell. Its last expression comes back as a
    list by rank. Apart from the names in --out, nothing in the notebook changes.

        %%nbpar --workers 4 --out total
        total = sum(score(path) for path in nbpar.shard(paths))

    With --loop, the iterations of the cell's `for` loops, comprehensions and `apply` calls are
    split instead, and the notebook ends up as the plain cell would have left it.

    With --background job, the notebook is free at once, and job.result() waits for the cell.

    With --setup, the cell runs in the notebook, and once in every worker, for settings that cannot
    be sent. Running it again after an edit replaces it.

    Flags take $name and {expression}. See also %nbpar? and nbpar.map?.
    """
    with hidden_frames():
        if (words := _words(cell_magic, line)) is None:
            return None
        if words and words[0] in _COMMANDS:
            raise UsageError(f"A command starts with one percent sign: %nbpar {shlex.join(words)}")
        arguments = flags.parse(cell_magic, words, "%%nbpar --workers 4 --out loss")
        with flags.as_usage():
            options = DEFAULTS.options.with_(**flags.options_in(arguments))
            as_job = arguments.background is not None
            options = options.for_one_call(background=as_job, profile=arguments.profile)
            options, backend = cluster.choose_backend(options)
        shell = get_ipython()
        namespace, source = shell.user_global_ns, parse_cell(shell, line, cell)
        if arguments.setup is not None:
            return setup_cell.run(shell, source, arguments)
        if loop_request.is_asked_for(arguments):
            request = loop_request.read(arguments, namespace, source, options, Lease(backend))
            return LoopCell(request).run()
        source.refuse_magics(source.tree)
        keep, outs = flags.names("--keep", arguments.keep), flags.outs(arguments.out, sys.maxsize)
        if as_job:
            cell_jobs.check(arguments.background, namespace, outs, options)
        asked = CellRequest(
            namespace, keep, list(outs), arguments.ddp, arguments.workers is not None
        )
        with KEPT.setup_for(asked, source, options, backend) as setup:
            outs = flags.outs(arguments.out, max(1, setup.options.worker_count))
            value = ranks.RankCell(namespace, source, setup, outs).run()
        if as_job:
            namespace[arguments.background] = value
        return None if as_job else value


@no_var_expand
@magic_arguments("nbpar")
@argument("command", nargs="?", default="status", help=_COMMAND)
@flags.option_flags
@argument("--idle-timeout", metavar="SECONDS", help="Release the workers after this long unused.")
def line_magic(line: str) -> None:
    """Look at or change nbpar's workers.

        %nbpar status                 the workers, the jobs, the shared memory, the pins and the set-ups
        %nbpar top                    a live view of every process below the kernel
        %nbpar report                 where the last run's time went, and what limited it
        %nbpar debug                  run the failed item again here, under the debugger
        %nbpar debug 7                do so for item 7, one of those that errors="collect" kept
        %nbpar doctor                 check this machine and installation, with remedies
        %nbpar config --workers 4     set defaults for later runs; `default` as a value undoes one
        %nbpar install                have multiprocessing and DataLoader start processes with nbpar
        %nbpar uninstall              undo that
        %nbpar clear-setup            forget the --setup cells and nbpar.setup's functions
        %nbpar stop                   cancel the jobs, end the workers and free the shared memory

    To run a cell in parallel, see %%nbpar?.
    """
    with hidden_frames():
        if (debug := _DEBUG.fullmatch(line.strip())) and not flags.asks_for_help(line.split()):
            debugger.run(get_ipython(), debug["item"].strip())
            return
        if (words := _words(line_magic, line)) is None:
            return
        if "--setup" in words:
            raise UsageError("A set-up cell starts with two percent signs: %%nbpar --setup")
        cell_only = {*flags_of(cell_magic.parser)} - {*flags_of(line_magic.parser)}
        if any(word.partition("=")[0] in cell_only for word in words):
            raise UsageError(f"{_TWO_SIGNS} {shlex.join(w for w in words if w not in _COMMANDS)}")
        arguments = flags.parse(line_magic, words, "%nbpar config --workers 4")
        given = flags.options_in(arguments, "idle_timeout")
        if arguments.command not in _COMMANDS:
            listed = ", ".join(f"%nbpar {command}" for command in _COMMANDS)
            raise UsageError(f"{arguments.command!r} is not a command. There are {listed}.")
        if given and arguments.command != "config":
            default = "To set a default: %nbpar config --workers 4."
            raise UsageError(f"{_TWO_SIGNS} --workers 4. {default}")
        with flags.as_usage():
            api.configure(**given)
        if text := _COMMANDS[arguments.command]():
            print(text)


def misplaced_cell_magic(line: str) -> None:
    """`%%nbpar` works only as the first line of a cell. See %%nbpar?."""
    raise UsageError(
        "%%nbpar must be the first line of its cell, above any comment. "
        "Move it up, or move the lines above it to another cell."
    )


def allow_help_alone(lines: list[str]) -> list[str]:
    """Give ``%%nbpar --help`` a blank line, as IPython refuses a cell magic that has no body."""
    magic, *words = (lines[0].split() if len(lines) == 1 else None) or [""]
    return [*lines, "\n"] if magic == "%%nbpar" and flags.asks_for_help(words) else lines


def _words(magic: Any, line: str) -> list[str] | None:
    """Return the words of a magic's line. If they ask for help, show it and return None."""
    caller = sys._getframe(3)  # The magic, and IPython's method that runs it, lie between.
    if flags.asks_for_help(words := flags.words_in(line, caller.f_locals)):
        print(magic.parser.format_help().removeprefix("::").strip("\n"))
        return None
    return words


def _status() -> str:
    idle, busy, segments = len(POOL.idle), len(POOL.leased), SEGMENT_CACHE.sizes()
    workers = f"{idle} warm, {busy} busy" if idle or busy else "none running"
    if idle and (left := POOL.seconds_to_release()) is not None:
        workers += f"; released after {units.duration(left)} more without work"
    if kept := sorted(KEPT.lease.names):
        workers += f"; {len(KEPT.lease.workers)} workers keep {', '.join(kept)}"
    loaded = f" (preloaded: {', '.join(POOL.preloaded)})" if POOL.preloaded else ""
    return (
        f"workers        {workers}\n"
        f"start method   {start_method()}{loaded}\n"
        f"CPUs granted   {system.granted_cpus()}\n"
        f"shared memory  {units.size(sum(segments))} in {units.count(len(segments), 'segment')}"
        + "".join(
            f"\njob            {line}"
            for line in cell_jobs.status_lines(get_ipython().user_global_ns)
        )
        + "".join(f"\ncluster        {each.status()}" for each in list(cluster.connected))
        + "".join(f"\npinned         {_describe_pin(pin)}" for pin in pins.pinned())
        + "".join(f"\nset up by      {setup.title}" for setup in SETUPS.entries)
    )


def _describe_pin(pin: pins.Pin) -> str:
    holders = units.count(sum(pin.key in worker.held for worker in POOL.workers()), "worker")
    return f"`{pin.label}`, {units.size(pin.nbytes)}, held by {holders} on this machine"


def _config() -> str:
    options = DEFAULTS.options
    shown = options.as_dict()
    shown["max_memory"] = options.max_memory and units.size(options.max_memory)
    automatic = {
        "workers": f"default ({options.worker_count})",
        "threads": f"default ({options.thread_count})",
        "max_procs": f"default ({options.process_budget})",
        "max_memory": f"default ({units.size(max(0, system.memory().spare))} is free to use now)",
    }
    if options.on not in (None, "local"):
        automatic["workers"] = "default (the cluster's slots)"
    return "\n".join(
        f"{flags.flag(name):<15} {automatic.get(name, 'none') if value is None else value}"
        for name, value in shown.items()
    )


def _clear_setup() -> str:
    count = len(SETUPS.entries)
    api.setup(clear=True)
    return f"Removed {units.count(count, 'set-up')}."


def _stop() -> str:
    count = len(POOL.idle) + len(POOL.leased)
    count += sum(each.worker_count() for each in list(cluster.connected))
    jobs = cancel_all()
    top.close()
    resume.forget()
    LAST_FAILURES.forget()
    api.shutdown()
    also = f"{units.count(jobs, 'job')} and " * bool(jobs)
    return f"Stopped {also}{units.count(count, 'worker')}."


def _report() -> None:
    try:
        display(api.report())
    except NbparError as error:
        raise UsageError(str(error)) from None


_COMMANDS: dict[str, Callable[[], str | None]] = {
    "status": _status,
    "top": top.show,
    "report": _report,
    "debug": lambda: debugger.run(get_ipython(), ""),
    "doctor": doctor.show,
    "config": _config,
    "install": api.install,
    "uninstall": api.uninstall,
    "clear-setup": _clear_setup,
    "stop": _stop,
}
