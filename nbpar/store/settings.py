"""This module digests the set-ups, and the settings in libraries that can decide a result.

A job must not count as changed because another cell has imported a library or restyled a plot. So
`resume` compares only the settings of the libraries that a job uses, and those that are about
display are left out. A setting at its known default is left out too, as if nothing were imported.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbpar.runtime.common.quiet import quietly
from nbpar.runtime.sync.libraries.description import label
from nbpar.runtime.sync.libraries.effects import Form
from nbpar.runtime.sync.libraries.paths import MISSING, Access, Path, package_of
from nbpar.runtime.sync.libraries.places import Assigned
from nbpar.runtime.sync.libraries.snapshot import TargetSnapshot
from nbpar.runtime.sync.libraries.tracker import TRACKER
from nbpar.runtime.sync.libraries.verbs import EXTENDS, Verb, words_in
from nbpar.runtime.sync.setups import SETUPS
from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.objects.type_checks import ATOMS, is_code
from .digests import Digester
from .origins import without_docstrings

#: By name, how to read a setting that is often changed by other means, and its default.
_KNOWN: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "decimal.prec": (lambda m: m.getcontext().prec, 28),
    "decimal.rounding": (lambda m: m.getcontext().rounding, "ROUND_HALF_EVEN"),
    "jax.jax_enable_x64": (lambda m: m.config.jax_enable_x64, False),
    "sklearn.transform_output": (lambda m: m.get_config().get("transform_output"), "default"),
    "torch.default_dtype": (lambda m: str(m.get_default_dtype()), "torch.float32"),
    "torch.autocast": (lambda m: m.is_autocast_enabled("cpu") or m.is_autocast_enabled(), False),
}
#: The other settings of these libraries are about display, checks or speed. Only patches count.
_ONLY_PATCHES = {"matplotlib", "numpy", "pandas", "seaborn", *map(package_of, _KNOWN)}
#: A setting with one of these words in its name changes no result.
_NO_RESULT = {"cache", "debug", "display", "key", "log", "logger", "logging", "print", "printing"}
_NO_RESULT |= {"printoptions", "progress", "proxy", "retries", "timeout", "token", "verbose"}
_NO_RESULT |= {"verbosity", "warn", "warning", "warnings"}
#: A variable with one of these words in its name says that a library has been used.
_DONE = frozenset({"initialized", "initialised", "inited", "loaded", "started", "ready", "count"})


def set_ups() -> list[Any]:
    """Return what decides the effect of each set-up."""
    return [(without_docstrings(ast.parse(s.source)), s.inputs) for s in SETUPS.entries]


def library_settings() -> dict[str, str]:
    """Return a digest of each setting, by a name that starts with its package."""
    digester = Digester(split=False)
    with quietly():
        found = dict(_known()) | dict(_made_in_cells())
    return {name: digester.digest(found[name])[:16].hex() for name in sorted(found)}


def _known() -> Iterator[tuple[str, Any]]:
    for name, (read, default) in _KNOWN.items():
        try:
            value = read(sys.modules[package_of(name)])
        except (KeyError, AttributeError):  # It is not imported, or is a module of the user's.
            continue
        if value != default:
            yield name, value


def _made_in_cells() -> Iterator[tuple[str, Any]]:
    TRACKER.update()
    for setting, snapshot, _ in TRACKER.take(())[1].values():
        target = snapshot.target
        name, package = _name_of(target.path), package_of(target.path.module)
        # The user's own modules count by value. A statement in a function is part of its code.
        if not setting.statement or is_users_module(target.path.module):
            continue
        if words_in(name) & _NO_RESULT:
            continue
        if target.form is Form.ASSIGNS:
            if is_code(value := Assigned(target.path).reader()()):
                yield name, value
            elif package not in _ONLY_PATCHES and value is not MISSING:
                yield name, label(value)
        is_setter = target.form is Form.CALLS and target.verb is Verb.SETS
        if is_setter and package not in _ONLY_PATCHES and not words_in(target.name) & EXTENDS:
            yield name, _plain_values(snapshot)


def _name_of(path: Path) -> str:
    forms = {Access.ITEM: "[{!r}]", Access.CALL: "()"}
    return path.module + "".join(forms.get(step, ".{}").format(key) for step, key in path.steps)


def _plain_values(snapshot: TargetSnapshot) -> list[tuple[str, str]]:
    """Return the numbers and texts among the variables that a setter can change."""
    plain = ((label(key), label(value)) for key, value in snapshot.values if type(value) in ATOMS)
    return sorted(pair for pair in plain if not words_in(pair[0]) & (_NO_RESULT | _DONE))
