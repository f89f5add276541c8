"""These are the two things that a run's workers can tell its scheduler."""

from typing import NamedTuple

from nbpar.errors import NbparError
from nbpar.runtime.common.protocol import Message
from .chunk import Chunk
from .worker_handle import WorkerHandle


class Reply(NamedTuple):
    """A worker has sent the results of its ``chunk``, or the answer to a question."""

    handle: WorkerHandle
    chunk: Chunk | None
    message: Message


class WorkerLost(NamedTuple):
    """A worker has died or timed out, at this stage of the item whose index is ``item``."""

    handle: WorkerHandle
    chunk: Chunk | None
    error: NbparError
    stage: int
    item: int
    #: Whether it only lacked the memory that other workers had, so that its items are not to blame.
    excused: bool = False
    #: This is a chunk that the worker never came to, because it was still loading the definitions.
    unstarted: Chunk | None = None
