"""A fingerprint has a digest of each thing that decides a call's results, apart from its items."""

import contextlib
import itertools
import sys
from collections.abc import Iterable
from typing import Any

from nbpar.errors import TransferError
from nbpar.runtime.common.batches import BatchFunction
from nbpar.runtime.common.tasks import MappedFunction
from nbpar.runtime.run.work import MapCall
from nbpar.runtime.sync.libraries.paths import package_of
from nbpar.transfer.sender import Sender
from . import origins, settings
from .digests import Digester
from .first_digests import FirstDigester, joined
from .folder import Manifest

#: This is the way in which digests are now made. `first_digests` has scheme 1.
SCHEME = 2
#: The strings in this many items are searched for the names of variables.
_READ_ITEMS = 100_000


def _as_text(parts: dict[str, bytes]) -> dict[str, str]:
    return {name: digest[:16].hex() for name, digest in parts.items()}


def named_in_strings(call: MapCall) -> list[str]:
    """Return the variables that the workers would get because a query or a formula names them."""
    sender = Sender(call.task.namespace, None)
    with contextlib.suppress(TransferError):  # The run itself will report it.
        call.task.define(sender)
        if call.feed.sliceable:
            sender.extras.note_items(list(itertools.islice(call.feed.sliced_items(), _READ_ITEMS)))
            sender.pending()
    return sorted(variable for variable in sender.named_in_strings if variable in sender.namespace)


class CallFingerprint:
    """This describes a call of `map`, to compare it with the call that wrote a folder."""

    def __init__(self, function: Any, seed: int | None, named: Iterable[str] = ()) -> None:
        """``named`` are the notebook's variables that the function reaches only through strings."""
        is_wrapped = isinstance(function, MappedFunction)
        self._mapped = function if is_wrapped else MappedFunction(function, {}, star=False)
        self._seed = seed
        digester = Digester(split=True)
        parts = {"the dataset": b""} | self._parts(digester)
        parts["the function"] = joined(parts["the function"], *digester.attributes_in_reach())
        arguments: tuple[Any, ...] = self._mapped.star, list(self._mapped.datasets)
        if isinstance(function, BatchFunction):  # The size of a batch is free to change.
            arguments += ("batches",)
        parts["the arguments"] = digester.digest(arguments)
        for name in named:
            digester.add_variable(vars(sys.modules["__main__"]), name)
        parts["the set-ups"] = digester.digest(settings.set_ups())
        for module, digest in origins.file_digests(digester.imported).items():
            parts[f"the module `{module}`"] = digest
        #: These are the libraries that the function uses.
        self.packages = digester.packages
        # The notebook need not have imported what a function imports, so only some calls have these.
        digester.attributes_in_reach(*map(sys.modules.get, sorted(digester.imported)))
        self.fingerprint = _as_text(parts | digester.parts)
        self.settings = settings.library_settings()

    def _parts(self, digester: FirstDigester) -> dict[str, bytes]:
        parts = {"the function": digester.digest(self._mapped.function)}
        parts["the seed"] = digester.digest(self._seed)
        if datasets := list(self._mapped.datasets.values()):
            parts["the dataset"] = digester.digest(datasets)
        return parts

    def changed_parts(self, before: Manifest) -> list[str]:
        """Name the parts of the fingerprint that differ.

        A variable that only one call uses follows from a change in code, which is named instead.
        """
        old, now = before.fingerprint, self.fingerprint
        if before.scheme == 1:
            digester = FirstDigester(split=True)
            now = _as_text(self._parts(digester) | digester.parts)
        changed = [name for name in now if old.get(name, now[name]) != now[name]]
        return changed or sorted(old.keys() ^ now.keys() if before.scheme == 1 else ())

    def changed_settings(self, before: Manifest, packages: set[str]) -> list[str]:
        """Name the settings that differ, of these libraries and of those that the function uses."""
        differing = before.settings.items() ^ self.settings.items() if before.scheme > 1 else ()
        used = self.packages | packages
        names = sorted(
            {name for name, _ in differing if package_of(name.partition("[")[0]) in used}
        )
        return [f"the setting `{name}`" for name in names]
