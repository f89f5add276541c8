"""`%%nbpar` and `%nbpar`."""

from __future__ import annotations

import dataclasses
from typing import Any

from IPython import get_ipython
from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument, magic_arguments

from .. import system, units
from ..runtime.failures import hidden_frames
from ..runtime.pool import POOL, start_method
from . import flags, ranks
from .loop import cell as loop
from .source import Source


@magic_arguments("%nbpar")
@flags.option_flags
@argument(
    "--out",
    "-o",
    action="append",
    metavar="NAMES",
    help="Names to bring back: a,b gives lists by rank, and model@0 gives one rank's value.",
)
@argument("--loop", action="store_true", help="Split the iterations of the cell's loop.")
@argument(
    "--private",
    action="append",
    metavar="NAMES",
    help="With --loop: scratch objects that each worker may change, as in model,buffer.",
)
def cell_magic(line: str, cell: str) -> Any:
    """Run the cell on every worker, with the notebook's functions and data.

    `rank`, `world_size` and `nbpar` are defined in the cell. Its last expression comes back as a
    list by rank. Apart from the names in --out, nothing in the notebook changes.

        %%nbpar --workers 4 --out total
        total = sum(score(path) for path in nbpar.shard(paths))

    With --loop, the iterations of the cell's `for` loop or comprehension are split instead, and
    the notebook ends up as the plain cell would have left it.

    Flags take $name and {expression}. See also %nbpar? and nbpar.map?.
    """
    with hidden_frames():
        arguments = flags.parse(cell_magic, line, "%%nbpar --workers 4 --out loss")
        with flags.as_usage():
            options = POOL.options.with_(**flags.given(arguments))
        outs = flags.outs(arguments.out, max(1, options.worker_count))
        shell = get_ipython()
        if arguments.loop or arguments.private:
            private = loop.private_names(arguments)
            return loop.run(shell.user_global_ns, Source(shell, line, cell), options, private)
        return ranks.run(shell.user_global_ns, Source(shell, line, cell), options, outs)


@magic_arguments("nbpar")
@argument("command", nargs="?", default="status", help="status, config or stop")
@flags.option_flags
@argument("--idle-timeout", metavar="SECONDS", help="Release the workers after this long unused.")
def line_magic(line: str) -> None:
    """Look at or change nbpar's workers.

        %nbpar status                 the workers and the shared memory
        %nbpar config --workers 4     set defaults for later runs; `default` as a value undoes one
        %nbpar stop                   end the workers and free the shared memory

    To run a cell in parallel, see %%nbpar?.
    """
    with hidden_frames():
        arguments = flags.parse(line_magic, line, "%nbpar config --workers 4")
        given = flags.given(arguments, "idle_timeout")
        commands = {"status": _status, "config": _config, "stop": _stop}
        if arguments.command not in commands:
            listed = ", ".join(f"%nbpar {command}" for command in commands)
            raise UsageError(f"{arguments.command!r} is not a command. There are {listed}.")
        if given and arguments.command != "config":
            raise UsageError(
                "To run a cell in parallel, start it with two percent signs: %%nbpar --workers 4. "
                "To set a default: %nbpar config --workers 4."
            )
        with flags.as_usage():
            POOL.configure(POOL.options.changed(**given))
        print(commands[arguments.command]())


def _status() -> str:
    idle, busy, segments = len(POOL.idle), len(POOL.leased), POOL.stash.sizes()
    workers = f"{idle} warm, {busy} busy" if idle or busy else "none running"
    if idle and (left := POOL.seconds_to_release()) is not None:
        workers += f"; released after {units.duration(left)} more without work"
    loaded = f" (preloaded: {', '.join(POOL.preloaded)})" if POOL.preloaded else ""
    return (
        f"workers        {workers}\n"
        f"start method   {start_method()}{loaded}\n"
        f"CPUs granted   {system.granted_cpus()}\n"
        f"shared memory  {units.size(sum(segments))} in {units.count(len(segments), 'segment')}"
    )


def _config() -> str:
    options = POOL.options
    automatic = {
        "workers": f"default ({options.worker_count})",
        "threads": f"default ({options.thread_count})",
    }
    return "\n".join(
        f"{flags.flag(name):<15} {automatic.get(name, 'none') if value is None else value}"
        for name, value in dataclasses.asdict(options).items()
    )


def _stop() -> str:
    count = len(POOL.idle) + len(POOL.leased)
    POOL.shutdown()
    return f"Stopped {units.count(count, 'worker')}."
