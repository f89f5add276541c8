"""This module reads the flags of a `--loop` cell."""

import argparse
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from nbpar.notebook import flags
from nbpar.notebook.source import Source
from nbpar.runtime.common.options import OptionError, Options, whole_number
from nbpar.runtime.run.lease import Lease

#: Each of these flags means something only with `--loop`.
_LOOP_ONLY = {
    "private": "Without it, every variable is private.",
    "resume": "For a function, nbpar.map(f, items, to=folder) resumes.",
    "retries": "For a function, nbpar.map has retries=.",
    "errors": "For a function, nbpar.map has errors=.",
}


def is_asked_for(arguments: argparse.Namespace) -> bool:
    """Return whether the flags ask for `--loop`. Raise `UsageError` if they do not go together."""
    for name, advice in _LOOP_ONLY.items():
        if getattr(arguments, name) and not arguments.loop:
            raise UsageError(f"--{name} goes with --loop. {advice}")
    if arguments.loop and arguments.out:
        raise UsageError("--loop leaves its variables in the notebook, so it takes no --out.")
    if arguments.loop and (arguments.ddp or arguments.keep):
        raise UsageError("--ddp and --keep are for a cell that every rank runs, so not for --loop.")
    if arguments.loop and arguments.background is not None:
        raise UsageError(
            "--loop cannot run in the background, because a loop changes the notebook's variables "
            "as it goes, while other cells would be using them. Put the loop's body in a function, "
            "and use job = nbpar.map(function, items, background=True)."
        )
    return bool(arguments.loop)


@dataclass
class LoopRequest:
    """This is a cell, and how its loops are to be run."""

    namespace: dict[str, Any]
    source: Source
    options: Options
    lease: Lease
    private: frozenset[str]
    resumes: bool
    retries: int
    collects: bool


def read(
    arguments: argparse.Namespace,
    namespace: dict[str, Any],
    source: Source,
    options: Options,
    lease: Lease,
) -> LoopRequest:
    private = frozenset(flags.names("--private", arguments.private))
    with flags.as_usage():
        retries = whole_number("retries", flags.value_of(arguments.retries or "0"), 0, "2")
        if arguments.errors not in (None, "raise", "collect"):
            raise OptionError("errors", "raise or collect", "collect", arguments.errors)
    if arguments.resume and options.worker_count == 0:
        raise UsageError("--resume needs workers. With --workers 0, every iteration runs again.")
    collects = arguments.errors == "collect"
    return LoopRequest(
        namespace, source, options, lease, private, arguments.resume, retries, collects
    )
