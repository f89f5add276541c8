"""Questions to the workers once the iterations are over."""

from __future__ import annotations

import time
from typing import Any

from nbpar.notebook.loop.messages import LastValuesQuery, LastValuesReply, NoValue
from nbpar.runtime.common.status_page import CANCEL
from nbpar.runtime.run.chunking import Chunk
from nbpar.runtime.run.run import TICK, Run
from nbpar.runtime.run.worker_handle import State

#: Seconds to wait for an iteration that ran ahead, beyond the time that one usually takes.
_PATIENCE = 2.0


class LastValueFetcher:
    def __init__(self, run: Run) -> None:
        self._run = run
        #: The workers whose results have been received, by process.
        self.heard: set[int] = set()
        self._waited = False

    def _wait(self) -> None:
        """A serial loop would not have begun those iterations, so they may never end."""
        run = self._run
        deadline = time.monotonic() + _PATIENCE + 3 * run.busy / max(1, run.done)
        while not self._waited and time.monotonic() < deadline:
            busy = run.having(State.BUSY)
            for seat in busy:
                seat.worker.status.fields[CANCEL] = 1
            if not any(seat.worker.key in self.heard for seat in busy):
                break
            run.pump(TICK)
        self._waited = True

    def _ask(self, questions: dict[int, LastValuesQuery]) -> dict[int, LastValuesReply]:
        """The answers of the workers that can still give one."""
        self._wait()
        run, answers = self._run, {}
        asked = [seat for seat in run.having(State.IDLE) if seat.worker.key in questions]
        for seat in asked:
            run.send(seat, Chunk(-1, [questions[seat.worker.key]]), keep_going=False)
        while any(seat.state is State.BUSY for seat in asked):
            for event in run.pump(TICK):
                if event.message and event.chunk.start < 0:
                    try:
                        (answer,) = run.sender.unpack(event.message.payloads[0])
                    except Exception:
                        continue  # Its values count as lost.
                    if answer:
                        answers[answer.worker] = answer
        return answers

    def temporaries(self, question: LastValuesQuery) -> dict[str, Any]:
        """The value that each name had after its limit. Those never set are left out."""
        answers = self._ask(dict.fromkeys(self.heard, question))
        everyone = answers.keys() >= self.heard
        values: dict[str, Any] = {}
        earlier: dict[int, dict[str, int]] = {}
        for name, limit in question.limits.items():
            found = ((answer.indices[name], worker) for worker, answer in answers.items())
            index, worker = max(found, default=(-1, 0))
            if index == limit >= 0:
                values[name] = answers[worker].values[name]
            elif index >= 0 or (not everyone and limit >= 0):
                values[name] = NoValue.LOST
                if everyone:
                    earlier.setdefault(worker, {})[name] = index
        again = {worker: question._replace(limits=names) for worker, names in earlier.items()}
        for answer in self._ask(again).values():
            values |= answer.values
        return values
