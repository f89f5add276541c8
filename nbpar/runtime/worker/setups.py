"""This module runs the user's set-ups in a worker, and holds the variables that they leave."""

from typing import Any

from nbpar.errors import add_note
from nbpar.runtime.common.protocol import Need
from nbpar.runtime.sync import requests, setups
from nbpar.transfer.code import own_variables
from nbpar.transfer.receiver import Receiver

_REMEDY = "Remove it with %nbpar clear-setup or nbpar.setup(clear=True), and run a corrected one."


class WorkerSetups:
    """This runs each set-up once in the life of a worker."""

    def __init__(self) -> None:
        self._done: set[str] = set()
        #: Every run begins with these variables, unless the notebook sends others of their names.
        self.variables: dict[str, Any] = {}

    def due(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key not in self._done]

    def run(self, key: str, namespace: dict[str, Any]) -> None:
        if (answer := requests.ask(Need.SETUP, key)) is None:
            return
        receiver = Receiver(namespace)
        receiver.provide(self.variables)
        (_, title, action), _ = requests.open_supplied(answer.payloads[0], receiver)
        try:
            assigned = setups.run(action, namespace, key)
        except BaseException as error:
            add_note(
                error, f"Raised in a worker by {title}, which worked in the notebook. {_REMEDY}"
            )
            raise
        self._done.add(key)
        self.variables = {name: namespace.pop(name) for name in list(namespace) if name[:2] != "__"}
        for name, value in assigned.items():  # This worker's own workers will run the set-up too.
            own_variables.CHECKS[name] = lambda now, value=value: now is value  # type: ignore[misc]
