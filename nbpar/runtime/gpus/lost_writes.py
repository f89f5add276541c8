"""This module tells the user why writes to GPU tensors have not reached the notebook.

On a GPU, `share_memory` does nothing and leaves no trace, because torch's own multiprocessing
shares all GPU memory. So nbpar cannot know that a tensor was meant to be shared, and looks for
writes to all of them.
"""

from collections.abc import Iterable

from nbpar.errors import warn
from nbpar.runtime.common.state import STATE
from nbpar.transfer.payload import Payload
from nbpar.transfer.reducers import gpu_tensors

_REASON = (
    "nbpar copies tensors that are on a GPU, even after share_memory(). To share writes, keep them "
    "on the CPU: model.cpu().share_memory()."
)


def with_reason(warning: str, sent: Iterable[Payload]) -> str:
    """Return the warning about a run's lost writes, with the reason if the run has sent GPU data."""
    return f"{warning} {_REASON}" if any(payload.gpu_bytes for payload in sent) else warning


def warn_in_process() -> None:
    """Warn if this `multiprocessing.Process` has written to the GPU data that it was given."""
    assert STATE.run.globals
    if labels := gpu_tensors.written_labels(STATE.run.globals.receiver.gpu_copies):
        names = ", ".join(f"`{label}`" for label in sorted(labels))
        warn(f"This process changed its copy of {names}; the notebook's did not change. {_REASON}")
