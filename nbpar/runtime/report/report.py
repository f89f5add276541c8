"""This module defines what `nbpar.report` returns."""

from dataclasses import dataclass

from nbpar.errors import NbparError
from . import picture, text
from .figures import Figures, figures_of
from .limits import limit_of
from .timeline import LAST_RUN


@dataclass(frozen=True, repr=False)
class Report(Figures):
    """This says where a run's time went. A notebook shows it as a picture, and `print` as text.

    Attributes:
        limit: What limited the run. It is "straggler" (one slow item), "few items", "small items",
            "large variable", "large items", "large results", "notebook" (the workers waited for it),
            "starting", "too many workers", "other run", "too little work", "stopped", or else
            "computing".
        advice: The same as a sentence, with the remedy.
        title: What ran.
        done: How many items or ranks finished. ``noun`` says which.
        seconds: How long the run took. ``was_stopped`` says whether it ended early.
        workers: The number of workers. ``cpus`` has their CPUs, or None on a cluster.
        cpu_seconds: The CPU time of your code.
        time: By activity, the seconds that the average worker spent on it.
        lanes: For each worker, at most 400 stretches of time. Each has ``start``, ``end``,
            ``starting``, ``sending``, ``computing`` and ``returning``.
        slowest: The five slowest items of 2 ms or more, with ``name``, ``position``, ``seconds``,
            ``worker`` and ``was_cut_off``.
        sent: The variables, with ``label`` and their ``shared``, ``already_shared`` and ``copied``
            bytes. ``item_bytes`` and ``result_bytes`` have the sizes of the rest.
        profile: Your functions, with ``name``, ``place``, ``calls``, ``seconds`` and
            ``own_seconds``. It is None if the run was not profiled.
    """

    limit: str
    advice: str

    def __repr__(self) -> str:
        return text.as_text(self, self.advice)

    def _repr_html_(self) -> str:
        return picture.as_html(self, self.advice)


def of_last_run() -> Report:
    if isinstance(run := LAST_RUN.run, str):
        raise NbparError(run)
    limit, advice = limit_of(run, figures := figures_of(run))
    return Report(**vars(figures), limit=limit, advice=advice)
