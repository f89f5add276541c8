"""These tests drive the scheduling policies with no processes."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_workers import FakeWorkers

from nbpar.errors import WorkerDied
from nbpar.runtime.common.status_page import Stage
from nbpar.runtime.run.feed import Feed
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.runtime.run.range_scheduler import RangeScheduler
from nbpar.runtime.run.scheduler import RankScheduler
from nbpar.runtime.run.worker_handle import Phase


def items(source, size=2, function=lambda item: item * 10, policy=ItemScheduler, **options):
    return FakeWorkers(policy(Feed([source]), **options), size, function)


def with_long_chunk(**options):
    """Return one worker that has finished item 0, and now has items 1 to 8."""
    workers = items(range(1000), 1, **options)
    workers.scheduler.dispatch()
    workers.finish(0)
    workers.scheduler.dispatch()
    assert workers.sent == [range(1), range(1, 9)]
    return workers


@pytest.mark.parametrize("policy", [ItemScheduler, RangeScheduler])
@given(st.integers(0, 300), st.integers(1, 5), st.booleans(), st.integers())
def test_each_item_runs_once_whatever_the_order_and_the_cuts(policy, count, size, lazy, seed):
    workers, rng = items(range(count), size, policy=policy, lazy=lazy), random.Random(seed)

    def finish_any(_):
        handle = rng.choice(workers.having(Phase.BUSY))
        workers.finish(handle.rank, rng.choice([1e-6, 1e-3, 1]), most=rng.randint(1, 20))

    assert workers.run(finish_any) == [item * 10 for item in range(count)]
    assert sorted(workers.called) == list(range(count))


def test_with_ranges_a_worker_keeps_to_its_own_and_then_halves_another():
    workers = items(range(12), 2, policy=RangeScheduler)
    for _ in range(7):
        workers.scheduler.dispatch()
        workers.finish(0, 1)
    assert [chunk.start for chunk in workers.sent] == [0, 6, 1, 2, 3, 4, 5, 10]


def test_the_range_of_a_lost_worker_is_finished():
    workers = items(range(12), 2, policy=RangeScheduler, collect=True)
    workers.scheduler.dispatch()
    workers.die(1, 6)
    results = workers.run()
    assert isinstance(results.pop(6), WorkerDied)
    assert results == [item * 10 for item in range(12) if item != 6]


def test_chunks_grow_to_twenty_milliseconds_then_to_a_hundred_and_shrink_at_the_end():
    workers = items(range(20_000), 1)
    workers.run(lambda rank: workers.finish(rank, 2**-13))
    sizes = [len(chunk) for chunk in workers.sent]
    assert sizes[:5] == [1, 8, 64, 163, 163]
    longest = sizes.index(819)
    assert sizes[: longest + 1] == sorted(sizes[: longest + 1])
    assert sizes[longest:] == sorted(sizes[longest:], reverse=True)
    assert sizes[-1] == 1


def test_one_slow_item_does_not_make_the_chunks_after_it_longer():
    workers = items(range(20_000), 1)
    workers.run(lambda rank: workers.finish(rank, 2**-13 if workers.called else 60))
    assert [len(chunk) for chunk in workers.sent[:6]] == [1, 1, 8, 64, 163, 163]


def test_slow_items_travel_alone_unless_each_chunk_has_a_large_overhead():
    plain, costly = items(range(400), 1), items(range(400), 1)
    plain.run(lambda rank: plain.finish(rank, 2**-4))
    costly.run(lambda rank: costly.finish(rank, 2**-4, overhead=2**-4))
    assert [max(map(len, workers.sent)) for workers in (plain, costly)] == [1, 20]


def test_the_items_behind_a_slow_one_are_taken_back_only_after_the_time_limit():
    workers = with_long_chunk()
    [handle] = workers.handles
    handle.status.stage, handle.status.item = Stage.RUNNING, 3
    for seconds, end in [(0, 9), (0.1, 9), (0.1, 4)]:
        handle.status.copied_at += seconds
        workers.scheduler.handle([])
        assert handle.chunk.end == end
    assert workers.run() == list(range(0, 10_000, 10))
    assert workers.sent[2] == range(4, 9)


def test_an_imap_reads_only_four_items_a_worker_ahead_of_its_reader():
    workers = items(itertools.count(), 2, lazy=True)
    for _ in range(20):
        workers.scheduler.dispatch()
        for handle in workers.having(Phase.BUSY):
            workers.finish(handle.rank)
    assert sorted(workers.called) == list(range(8))


def test_a_crash_fails_its_item_and_the_rest_of_the_chunk_runs_again():
    workers = with_long_chunk(collect=True)
    workers.die(0, 5)
    results = workers.run()
    assert isinstance(results.pop(5), WorkerDied)
    assert results == [item * 10 for item in range(1000) if item != 5]


def test_after_a_crash_while_loading_the_items_go_one_at_a_time():
    workers = with_long_chunk()
    workers.die(0, 1, Stage.LOADING)
    assert len(workers.run()) == 1000
    assert workers.sent[2:10] == [range(index, index + 1) for index in range(1, 9)]


def test_an_item_is_blamed_only_for_the_third_host_that_is_lost_under_it():
    workers = items([7], 1)
    assert workers.run(lambda rank: workers.die(rank, 0, with_host=True)) == []
    assert workers.sent == [range(1)] * 3
    with pytest.raises(WorkerDied):
        workers.scheduler.raise_failure()


def test_retries_are_counted_and_the_last_error_is_collected():
    workers = items([1, 0, 2], 1, lambda item: 2 // item, collect=True, retries=2)
    first, error, last = workers.run()
    assert (first, last, workers.called.count(1)) == (2, 1, 3)
    assert error.__notes__ == ["Raised on item 1 (0), in worker 0.", "The item was tried 3 times."]


def test_a_failure_stops_later_items_and_the_lowest_index_is_raised():
    workers = items(["1", "x", "y", "4", "5"], 3, int)
    workers.scheduler.dispatch()
    workers.finish(1)
    assert [handle.status.cancelled for handle in workers.handles] == [0, 0, 1]
    assert workers.run() == [1]
    assert sorted(workers.called) == [0, 1, 2]
    with pytest.raises(ValueError, match="'x'") as raised:
        workers.scheduler.raise_failure()
    assert raised.value.__notes__[-1] == "Also raised on item 2."


def test_ranks_start_together_and_each_gets_its_own_number():
    workers = FakeWorkers(RankScheduler(3), 3)
    workers.handles[1].enter(Phase.LOADING)
    workers.scheduler.dispatch()
    assert (workers.sent, workers.scheduler.is_over()) == ([], False)
    workers.handles[1].enter(Phase.IDLE)
    workers.scheduler.dispatch()
    assert [handle.chunk.items for handle in workers.handles] == [[0], [1], [2]]
    assert workers.run() == [0, 10, 20]


def test_the_first_rank_to_fail_is_raised_and_no_rank_runs_again():
    workers = FakeWorkers(RankScheduler(3), 3, lambda rank: {1: "fine"}[rank])
    workers.scheduler.dispatch()
    workers.die(2, 2)
    workers.run()
    assert (len(workers.sent), workers.scheduler.finished()) == (3, {1: "fine"})
    with pytest.raises(WorkerDied) as raised:
        workers.scheduler.raise_failure()
    assert raised.value.__notes__ == ["Raised on rank 2.", "On rank 0: KeyError: 0"]
