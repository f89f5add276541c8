"""This module defines what `nbpar.report` returns."""

from dataclasses import dataclass

from nbpar.errors import NbparError
from . import picture, text
from .figures import Figures, figures_of
from .limits import limit_of
from .timeline import LAST_RUN


@dataclass(frozen=True, repr=False)
class Report(Figures):
    """This says where a run's time went. A notebook shows it as a picture, and `print` as text."""

    #: This is a short name for what limited the run, and `advice` says it in a sentence.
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
