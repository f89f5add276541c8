"""This module knows which of a scikit-learn estimator's attributes the next `fit` will replace.

A worker removes them before each iteration, so that the iteration cannot depend on an earlier fit.
If it does read one, that is an `AttributeError`, and the loop is split in another way.
"""

import sys
from collections.abc import Iterable
from typing import Any

from . import objects

#: Code that mentions one of these may use an earlier fit, or ask whether there was one.
CONTINUING = frozenset({"partial_fit", "warm_start"})
ASKING = frozenset({"check_is_fitted", "NotFittedError"})
#: This says, by class and attribute, whether an unfitted copy of an estimator has the attribute.
_survives_cloning: dict[type, dict[str, bool]] = {}


def is_estimator(obj: Any) -> bool:
    """Return whether the object has a `fit` method, as the models of many libraries do."""
    return objects.nature(type(obj)) == objects.PLAIN and callable(getattr(type(obj), "fit", None))


def continues(obj: Any) -> bool:
    """Return whether an estimator is set to start each fit from the one before."""
    return is_estimator(obj) and objects.attributes(obj).get("warm_start") is True


def fits_afresh(obj: Any) -> bool:
    """Return whether the object is one of scikit-learn's, which cannot be used before a fit."""
    if not objects.is_one_of(obj, "sklearn.base", "BaseEstimator"):
        return False
    module = type(obj).__module__  # A Gaussian process that was never fitted predicts its prior.
    return module.startswith("sklearn.") and not module.startswith("sklearn.gaussian_process")


def fitted_names(obj: Any, names: Iterable[str] | None = None) -> list[str]:
    """Return those of the ``names``, or else of the object's attributes, that a fit sets."""
    if not fits_afresh(obj):
        return []
    known = _survives_cloning.setdefault(type(obj), {})
    if not known.keys() >= vars(obj).keys():
        try:
            kept = vars(sys.modules["sklearn.base"].clone(obj))
        except Exception:  # One of its parameters cannot be copied.
            return []
        known.update({name: name in kept for name in vars(obj)})
    chosen = vars(obj) if names is None else names
    return [name for name in chosen if "_" in (name[0], name[-1]) and not known.get(name)]
