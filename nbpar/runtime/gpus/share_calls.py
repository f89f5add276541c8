"""This module has the calls of `share_memory` recorded, from the moment that nbpar is imported.

On a GPU that call does nothing and leaves no trace, because torch's own multiprocessing shares all
GPU memory. nbpar copies it, so it must know which tensors the user expects to be shared.
"""

import sys

from nbpar.adapters import torch_internals
from nbpar.runtime.common.import_hook import ImportHook


def record() -> None:
    if "torch.storage" in sys.modules:
        torch_internals.record_share_calls()
    else:
        ImportHook(("torch.storage",), lambda _: torch_internals.record_share_calls())
