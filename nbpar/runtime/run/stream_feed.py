"""This is the feed of an imap, whose input must not hold back the results that have finished.

The driver, the input and the code that takes the results all run in the caller's thread. While the
input waits, as on a queue, no result can be yielded. If the queue is fed from the results, that is
a deadlock. Reading every input in a second thread would break those that belong to the caller's,
such as a sqlite cursor, and those that share a file or a random stream with the caller's code.

So an input gets a thread only if it is seen to reach something that waits, and none of those things
(`input_survey`). That thread reads one item at a time, when it is asked to.

The hole is an input that is slow for another reason. A result that finishes during one of its reads
is yielded when that read ends.
"""

import contextvars
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from nbpar import system
from nbpar.transfer.sender import Sender
from . import input_survey
from .chunk import Chunk
from .feed import Feed, NoItemYet

#: An item that has not come after this many seconds is waited for in the background.
_PROMPT_SECONDS = 0.002
#: A read this long is slow. After one, the workers get a pause in which to finish quick items.
_SLOW_SECONDS, _PAUSE_SECONDS = 0.4, 0.04
#: When the run ends, a read that is under way gets this long, so that the input is free again.
_CLOSE_SECONDS = 0.5


class _ReaderThread(Iterator[Any]):
    """This gives an iterator's items from a thread, and raises `NoItemYet` in place of waiting."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.wakeup = system.WakeupPipe()
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._is_reading = False
        context = contextvars.copy_context()
        self._thread = threading.Thread(
            target=context.run, args=(self._serve, items), name="nbpar-input", daemon=True
        )
        self._thread.start()

    def _serve(self, items: Iterator[Any]) -> None:
        while self._requests.get():
            try:
                self._replies.put((next(items), None))
            except BaseException as error:
                self._replies.put((None, error))
            self.wakeup.wake()

    def __next__(self) -> Any:
        was_reading, self._is_reading = self._is_reading, True
        if not was_reading:
            self._requests.put(True)
        try:
            item, error = self._replies.get(not was_reading, _PROMPT_SECONDS)
        except queue.Empty:
            raise NoItemYet from None
        self._is_reading = False
        if error is not None:
            raise error
        return item

    def close(self) -> None:
        self._requests.put(False)
        self._thread.join(_CLOSE_SECONDS)


class StreamFeed(Feed):
    """This feed returns no chunk, instead of blocking, while its input waits."""

    def __init__(self, inputs: Sequence[Any], batch_size: int | None = None) -> None:
        super().__init__(inputs, batch_size)
        self._reader: _ReaderThread | None = None
        self._needs_survey = not self.runs_no_code
        self._resume_at = 0.0

    def take(self, most: int, sender: Sender) -> Chunk | None:
        if self.exhausted or (began := time.monotonic()) < self._resume_at:
            return None
        if self._needs_survey and input_survey.needs_own_thread(self.items):
            self.items = self._reader = _ReaderThread(self.items)
            self.wakeup = self._reader.wakeup
        chunk = super().take(most, sender)
        self.is_slow = not self._reader and time.monotonic() - began > _SLOW_SECONDS
        # A generator may have opened a socket or a pipe since it was last looked at.
        self._needs_survey = self.is_slow
        if self.is_slow:
            self._resume_at = time.monotonic() + _PAUSE_SECONDS
        return chunk

    def close(self) -> None:
        if self._reader:
            self._reader.close()
