"""This module watches a worker's CUDA context, which is its connection to the GPUs.

After some errors, such as an index that is out of range, every later CUDA call in the process
fails, and only a new process helps. torch also keeps the GPU memory of freed tensors for reuse,
where no other process can have it.
"""

import contextlib
import gc
import sys
import threading
import time
from typing import Any

from nbpar.runtime.common.status_page import Stage, StatusPage

#: A worker that has waited this many seconds in mid-run, as in a pool, gives its spare memory back.
_IDLE_SECONDS = 1.0


def _started_cuda() -> Any:
    """Return `torch.cuda` if this process has started CUDA through it, or else None."""
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)  # Another thread may be importing it.
    return cuda if is_initialized and is_initialized() else None


def _reserved(cuda: Any) -> dict[int, int]:
    """Return the bytes that torch holds, by the index of each GPU on which it holds any."""
    return {gpu: size for gpu in range(cuda.device_count()) if (size := cuda.memory_reserved(gpu))}


def has_failed() -> bool:
    """Return whether CUDA has had an error that lasts for the life of this process."""
    if not (cuda := _started_cuda()):
        return False
    try:
        # Unlike `synchronize`, this does not wait, which in a stalled collective would be for ever.
        cuda.current_stream().query()
    except RuntimeError:
        return True
    return False


class GpuMemory:
    """This notes a worker's GPU memory in its status page, and gives back what it does not use."""

    def __init__(self, status: StatusPage) -> None:
        self._status = status
        self._lock = threading.Lock()
        #: When the worker was last seen at work. It is None once the memory has been given back.
        self._busy_at: float | None = None

    def sample(self) -> None:
        """Bring the figure up to date. A thread of the worker calls this during a run."""
        if self._status.stage != Stage.IDLE:
            self._busy_at = time.monotonic()
        is_due = self._busy_at is not None and time.monotonic() - self._busy_at > _IDLE_SECONDS
        if is_due:
            self._busy_at = None
        self._update(give_back=is_due)

    def end_run(self) -> None:
        """Give the run's memory back, so that the notebook's next statement can have it."""
        if _started_cuda() and not has_failed():
            gc.collect()  # Models and optimizers are often in reference cycles.
            self._update(give_back=True)

    def _update(self, *, give_back: bool) -> None:
        if not (cuda := _started_cuda()):
            return
        with self._lock, contextlib.suppress(RuntimeError):  # The context may have failed.
            if give_back and (gpus := _reserved(cuda)):
                with cuda.device(min(gpus)):  # On a GPU that is not in use, it may open a context.
                    cuda.empty_cache()
            self._status.gpu_memory = sum(_reserved(cuda).values())
