"""This module is a worker's side of the joblib backend."""

from dataclasses import dataclass, field
from typing import Any

import joblib

from nbpar.adapters.joblib_internals import JoblibTask
from nbpar.runtime.worker.call_runner import CallRunner


@dataclass
class TaskRunner:
    """This calls a task, and gives any `Parallel` inside it the backend that joblib's rules name."""

    nested_backend: Any
    nested_n_jobs: int | None

    def __call__(self, task: JoblibTask) -> Any:
        function, args, kwargs = task
        with joblib.parallel_config(self.nested_backend, n_jobs=self.nested_n_jobs):
            return function(*args, **kwargs)


@dataclass
class InitializingRunner(CallRunner):
    """This runs an initializer first, as a pool's worker does, and lets the tasks keep state."""

    run_task: TaskRunner = field(kw_only=True)

    def __call__(self, task: Any) -> Any:
        return self.run_task(task)
