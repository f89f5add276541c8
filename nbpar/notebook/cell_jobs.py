"""This module checks the name in `--background NAME`, and lists the jobs for `%nbpar status`."""

import keyword
from collections.abc import Container
from typing import Any

from IPython.core.error import UsageError

from nbpar.runtime.common.options import Options
from nbpar.runtime.jobs.job import Job, all_jobs
from nbpar.transfer.code.code_names import name_in


def check(name: str, namespace: dict[str, Any], outs: Container[str], options: Options) -> None:
    """Raise `UsageError` if a cell cannot become a job of this name."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError("--background takes a name for the job, as in --background job.")
    if name in outs:
        raise UsageError(f"`{name}` cannot be both the job and a name in --out. Choose another.")
    if options.worker_count == 0:
        raise UsageError("--background needs workers, so it cannot take --workers 0.")
    if isinstance(earlier := namespace.get(name), Job) and not earlier.done():
        raise UsageError(
            f"The job `{name}` is still running. Wait with {name}.result(), stop it with "
            f"{name}.cancel(), or give this one another name."
        )


def status_lines(namespace: dict[str, Any]) -> list[str]:
    """Return a line for each job that is running, or that has a name in the notebook."""
    named = [(name_in(namespace, job), job) for job in all_jobs()]
    return [f"{name or '(no name)'} = {job!r}" for name, job in named if name or not job.done()]
