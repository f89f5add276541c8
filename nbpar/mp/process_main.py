"""This module holds the code that runs inside a `multiprocessing.Process`."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from nbpar import system
from nbpar.adapters import torch_internals
from nbpar.adapters.stdlib_internals import run_exit_handlers
from nbpar.errors import warn
from nbpar.runtime.common.hooks import TaskHooks
from nbpar.runtime.common.protocol import RankInfo
from nbpar.runtime.common.state import STATE
from nbpar.runtime.gpus import lost_writes as gpu_writes
from nbpar.runtime.worker import forwarding
from nbpar.transfer.memory import reusable
from nbpar.transfer.worker_globals import WorkerGlobals


@dataclass
class ProcessMain(TaskHooks):
    """This is the task's function. It runs a process's target, and then ends the worker.

    A DataLoader's workers share one task, which holds their ``common`` arguments. Each one's
    process then comes as the item.
    """

    process: Any
    common: dict[str, Any]
    #: The rank of the code that started the process.
    rank: RankInfo

    warns_of_lost_writes = False

    def start_run(self, notebook: WorkerGlobals) -> None:
        if not self.common:  # A DataLoader's worker is only ever sent indices.
            notebook.remember()

    def __call__(self, item: Any) -> None:
        process = self.process or item
        if self.common:
            process._args, process._kwargs = (), {**process._kwargs, **self.common}
            torch_internals.collate_in(_batch_memory)
        parent = system.Sentinel()  # This is never set, since the process ends with its parent.
        given = _given_tensors([*process._args, *process._kwargs.values()])
        versions = [tensor._version for tensor in given]
        with STATE.acting_as(self.rank):
            process._after_fork = after_fork  # A standard Process would act as if forked.
            code = process._bootstrap(parent.value)
        # A spawned process would run these too. From Python 3.13, they also flush its queues.
        run_exit_handlers()
        if versions != [tensor._version for tensor in given]:
            warn(
                "This process changed its copy of a tensor or model that it was given; the notebook's "
                "did not change. Call .share_memory_() or model.share_memory() first if it should."
            )
        gpu_writes.warn_in_process()
        while STATE.run.after_item:
            STATE.run.after_item.pop()()
        forwarding.flush()
        os._exit(code)


def _batch_memory(nbytes: int) -> memoryview | None:
    is_worthwhile = system.PIPES_CARRY_HANDLES and nbytes >= reusable.LEAST
    return reusable.BATCH_SEGMENTS.allocate(nbytes) if is_worthwhile else None


def after_fork() -> None:
    """Do nothing: nothing was inherited, and the finalizers of what has arrived must stay."""


def _given_tensors(arguments: list[Any]) -> list[Any]:
    """Return the tensors that torch by itself would have shared, and that code may write to.

    A process may change any other argument as it likes, so the general check for lost writes does
    not apply here.
    """
    if (torch := sys.modules.get("torch")) is None:
        return []
    arguments += [part for arg in arguments if isinstance(arg, tuple) for part in arg]
    models = [arg for arg in arguments if isinstance(arg, torch.nn.Module)]
    arguments += [parameter for model in models for parameter in model.parameters()]
    tensors = [arg for arg in arguments if isinstance(arg, torch.Tensor) and not arg.is_inference()]
    return [t for t in tensors if t.layout is torch.strided and t.is_cpu and not t.is_shared()]
