"""This module knows which of a scikit-learn estimator's attributes the next `fit` will replace.

A worker removes them before each iteration, so that the iteration cannot depend on an earlier fit.
If it does read one, that is an `AttributeError`, and the loop is split in another way.
"""

from typing import Any

from . import objects

#: Code that mentions one of these may use an earlier fit, or ask whether there was one.
CONTINUING = frozenset({"partial_fit", "warm_start"})
ASKING = frozenset({"check_is_fitted", "NotFittedError"})
#: This gives, by class, the attributes that a new estimator has.
_initial_names: dict[type, set[str]] = {}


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


def fitted_names(obj: Any, names: Any = None) -> list[str]:
    """Return those of the ``names``, or else of the object's attributes, that a fit sets."""
    if not fits_afresh(obj):
        return []
    if (kind := type(obj)) not in _initial_names:
        _initial_names[kind] = set(vars(kind(**obj.get_params(deep=False))))
    initial = _initial_names[kind]
    return [
        name
        for name in (vars(obj) if names is None else names)
        if "_" in (name[0], name[-1]) and name not in initial
        if not name.startswith(("_sklearn", "_metadata"))  # `set_output` and the like set these.
    ]
