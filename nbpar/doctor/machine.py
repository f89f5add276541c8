"""This module checks the resources that the machine or container grants."""

import os

import psutil

from nbpar import system, units
from nbpar.runtime.common.options import DEFAULTS
from nbpar.system import usage
from nbpar.system.descriptors import describe_open, raise_limit
from .findings import Finding, ok, problem, warning

#: This leaves room for the notebook's data and a few workers that have imported torch.
_MEMORY_WANTED = 1 << 30
#: A stock DataLoader with 4 workers holds 8 batches there, and 64 ImageNet images take 37 MiB.
_SHM_WANTED = 300 << 20
_DESCRIPTORS_WANTED = 1024


def check_cpus() -> Finding:
    granted, present = system.granted_cpus(), os.cpu_count() or 1
    text = f"{granted} granted"
    if granted < present:
        text += f", of the {present} that os.cpu_count() reports"
    if granted > 1:
        return ok(text)
    return warning(
        text,
        "Everything works, but only code that waits will run faster. "
        "For a speed-up, use a machine or container with more CPUs (docker run --cpus=4).",
    )


def check_memory() -> Finding:
    now = system.memory()
    free = units.size(max(0, now.limit - now.used))
    text = f"{free} free of the {now.source}'s {units.size(now.limit)}"
    if now.reason:
        text += f" ({now.reason})"
    remedy = "Shut down other notebooks' kernels, and close other programs."
    if now.source == "container":
        remedy = "Shut down other notebooks' kernels, or raise the limit (docker run --memory=4g)."
    if now.spare <= 0:
        return problem(text, f"The memory guard will stop any run that grows. {remedy}")
    if now.spare < _MEMORY_WANTED:
        return warning(text, f"That is enough for small data only. {remedy}")
    return ok(text)


def check_dev_shm() -> Finding:
    if (sizes := usage.dev_shm()) is None:
        return ok("not on this system")
    used, total = sizes
    text = f"{units.size(total - used)} free of {units.size(total)}"
    if not os.access("/dev/shm", os.W_OK) or total - used < 1 << 20:
        return warning(
            text if os.access("/dev/shm", os.W_OK) else "not writable",
            "%%nbpar and nbpar.map work, but multiprocessing's locks and queues, and so DataLoader "
            "workers, need a little room there. Remove old files from it, or restart the container "
            "with docker run --shm-size=1g.",
        )
    if total - used < _SHM_WANTED:
        return warning(
            text,
            "That is enough for nbpar, but a stock DataLoader can die with a bus error. "
            "Call nbpar.install() first, or restart the container with docker run --shm-size=1g.",
        )
    return ok(text)


def check_descriptors() -> Finding:
    raise_limit()  # Starting workers would do this too.
    count, limit = usage.descriptors(psutil.Process())
    if limit is None or limit < 0:
        return ok(f"{count:,} open, with no limit")
    text = f"{count:,} open, of {limit:,} allowed"
    remedy = (
        "Raise the hard limit for the shell that starts Jupyter (ulimit -n 4096, which may need an "
        "administrator), or use docker run --ulimit nofile=4096."
    )
    if count > max(limit, _DESCRIPTORS_WANTED) / 2:
        remedy = f"{describe_open()} Restarting the kernel closes them."
    # A worker takes three for as long as it lives, and four more while it starts.
    if limit - count < 16 + 7 * DEFAULTS.options.worker_count:
        return problem(text, f"Too few are left to start workers. {remedy}")
    if limit < _DESCRIPTORS_WANTED or count > limit / 2:
        return warning(text, f'Code may fail with "Too many open files". {remedy}')
    return ok(text)


def check_processes() -> Finding:
    budget, workers = DEFAULTS.options.process_budget, DEFAULTS.options.worker_count
    text = f"{units.count(workers, 'worker')} by default, in a budget of {budget:,}"
    remedy = "Raise the container's limit (docker run --pids-limit=1024), or use fewer workers."
    if DEFAULTS.options.max_procs or DEFAULTS.options.workers is not None:
        remedy = "Undo the settings: %nbpar config --workers default --max-procs default"
    if workers > budget:
        return problem(text, remedy)
    if workers == 0:
        return warning(text, f"Nothing runs in parallel. {remedy}")
    return ok(text)
