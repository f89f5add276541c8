"""These tests put recorded runs and made-up ones through the rule that finds leaks."""

import re

import pytest
from support import recorded_runs
from support.leak_jobs import HARMLESS, LEAKS

from nbpar.watch.leaks import LeakFinder, Observation, ProcessReading

MIB, GIB = 1 << 20, 1 << 30
RECORDED = recorded_runs.load()
ROOMS = 2 * GIB, 16 * GIB


@pytest.mark.parametrize("job", HARMLESS)
def test_a_harmless_job_gets_no_warning(job):
    assert sum(map(len, RECORDED[job])) >= 8
    assert [text for room in ROOMS for text in recorded_runs.replay(RECORDED[job], room)] == []


@pytest.mark.parametrize("job", LEAKS)
def test_a_leak_is_found(job):
    words = LEAKS[job][0]
    for room in ROOMS:
        assert any(words in text for text in recorded_runs.replay(RECORDED[job], room))


def warnings_of(*, worker=0, kernel=0, left=3600, item_seconds=0.2, results=False, **flags):
    """Return the warnings of 30 seconds in which a worker and the kernel grow at these MiB/s."""
    finder, found = LeakFinder(), set()
    for tick in range(150):
        now, room = tick / 5, 8 * GIB
        item = int(now / item_seconds)
        notebook = ProcessReading(1, "the notebook", int(kernel * MIB * now), 9, 9999, item)
        workers = [ProcessReading(2, "worker 0", int(worker * MIB * now), 9, 9999, item, **flags)]
        finder.add(Observation(now, notebook, workers, room, room, left, results))
        found |= {re.split("[:,]", text)[0] for text in finder.warnings.values()}
    return found


@pytest.mark.parametrize(
    ("run", "is_leak"),
    [
        ({}, True),
        ({"left": 60}, False),
        ({"left": None}, True),
        ({"item_seconds": 999}, True),
        ({"is_importing": True}, False),
        ({"is_loading": True}, False),
    ],
)
def test_only_the_users_growth_that_will_matter_is_a_leak(run, is_leak):
    assert warnings_of(worker=30, **run) == (
        {"Memory keeps climbing in worker 0"} if is_leak else set()
    )


def test_results_get_a_warning_of_their_own_only_if_they_will_not_fit():
    assert not warnings_of(kernel=30, results=True, left=200)
    [text] = warnings_of(kernel=30, results=True)
    assert re.match(r"The results take 3[0-3] MiB more a second", text)


def test_the_notebook_may_load_data_beside_a_run_that_is_idle():
    assert not warnings_of(kernel=200, left=None, item_seconds=999)
