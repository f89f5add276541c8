"""Questions to the workers once the iterations are over."""

from __future__ import annotations

from typing import Any

from nbpar.notebook.loop.messages import LastValuesQuery, LastValuesReply, NoValue
from nbpar.runtime.run.worker_driver import WorkerDriver

#: Seconds to wait for an iteration that ran ahead, beyond the time that one usually takes.
_PATIENCE = 2.0


class LastValueFetcher:
    def __init__(self, driver: WorkerDriver) -> None:
        self._driver = driver
        #: The workers whose results have been received, by process.
        self.heard: set[int] = set()
        self._waited = False

    def _ask(self, questions: dict[int, LastValuesQuery]) -> dict[int, LastValuesReply]:
        """Return the answers of the workers that can still give one."""
        if not self._waited:
            # A serial loop would not have begun the iterations that ran ahead, so they may never end.
            run, self._waited = self._driver.run, True
            usual = run.workers.busy_seconds / max(1, run.done)
            self._driver.cancel_chunks(self.heard, _PATIENCE + 3 * usual)
        return self._driver.ask(questions)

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
