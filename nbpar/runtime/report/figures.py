"""This module adds a timeline up into the figures of a report."""

from dataclasses import dataclass
from typing import NamedTuple

from nbpar import system
from nbpar.transfer.costs import VariableCost
from .timeline import FinishedRun, SlowItem, Span

ACTIVITIES = "starting", "sending", "computing", "returning", "waiting"


class ProfiledFunction(NamedTuple):
    """This is one of the user's functions, added up over the workers.

    ``own_seconds`` has its own lines and the libraries that they call. ``seconds`` also has the
    user's other functions that it calls.
    """

    name: str
    place: str
    calls: int
    seconds: float
    own_seconds: float


@dataclass(frozen=True, repr=False)
class Figures:
    """These are the measurements of one run."""

    title: str
    #: This is "item" or "rank", and `done` counts those that finished.
    noun: str
    done: int
    seconds: float
    was_stopped: bool
    workers: int
    #: The CPUs that the workers had, or None on a cluster.
    cpus: int | None
    #: The seconds that a worker spent on each activity, on average. They add up to `seconds`.
    time: dict[str, float]
    #: The CPU time of the user's code, added up over the workers.
    cpu_seconds: float
    lanes: list[list[Span]]
    slowest: list[SlowItem]
    sent: list[VariableCost]
    item_bytes: int
    result_bytes: int
    #: This is None if the run was not profiled.
    profile: list[ProfiledFunction] | None


def seconds_by_activity(lanes: list[list[Span]], seconds: float) -> dict[str, float]:
    """Return the time that the average worker of these spent on each activity."""
    spans, count = [span for lane in lanes for span in lane], max(1, len(lanes))
    time = {name: sum(getattr(span, name) for span in spans) / count for name in ACTIVITIES[:-1]}
    return time | {"waiting": max(0.0, seconds - sum(time.values()))}


def _profile_of(run: FinishedRun) -> list[ProfiledFunction]:
    rows = []
    for (file, line, name), figures in run.timeline.profile.items():
        place = run.file_label(file)
        if name == "<module>":
            rows.append(ProfiledFunction("(top level)", place, *figures))
        else:
            rows.append(ProfiledFunction(name, f"{place}, line {line}", *figures))
    return sorted(rows, key=lambda row: -row.own_seconds)


def figures_of(run: FinishedRun) -> Figures:
    timeline = run.timeline
    raw = (timeline.lanes.get(n, ()) for n in range(max(timeline.lanes, default=0) + 1))
    began = timeline.began
    lanes = [[Span(span[0] - began, span[1] - began, *span[2:]) for span in lane] for lane in raw]
    return Figures(
        title=run.title,
        noun=run.noun,
        done=run.done,
        seconds=run.seconds,
        was_stopped=run.was_stopped,
        workers=len(lanes),
        cpus=None if run.is_remote else system.granted_cpus(),
        time=seconds_by_activity(lanes, run.seconds),
        cpu_seconds=sum(timeline.cpu_seconds.values()),
        lanes=lanes,
        slowest=sorted(timeline.slowest, reverse=True),
        sent=list(timeline.variables),
        item_bytes=timeline.item_bytes,
        result_bytes=timeline.result_bytes,
        profile=_profile_of(run) if run.was_profiled else None,
    )
