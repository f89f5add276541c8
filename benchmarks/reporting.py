"""This benchmark finds what the recording for `%nbpar report` costs, and what a job costs.

A difference of 1% is lost in the noise of two runs' times. So the recording's own functions get their
CPU time measured, in the kernel during real calls and in a loop for a worker's part, and set against the call's time.
"""

from __future__ import annotations

import statistics

from kernels import fresh_kernel
from targets import verdict

SETUP = """
    %load_ext nbpar
    import functools, os, time, timeit, nbpar
    from nbpar.runtime.report.timeline import Timeline
    from nbpar.runtime.run import recording, run
    from nbpar.runtime.worker.item_timer import STEP_SECONDS, ItemTimer

    spent, chunks = [], []
    def timed(function, counts=None):
        def call(*args, **kwargs):
            began = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                spent.append(time.thread_time() - began)
                if counts is not None: counts.append(args[-1].times[2] > 0.002)
        return call
    for name in "__init__ note_variables note_up note_loaded note_unpacked note_ended".split():
        setattr(Timeline, name, timed(getattr(Timeline, name)))
    Timeline.note_chunk = timed(Timeline.note_chunk, chunks)
    recording.note_slowest = timed(recording.note_slowest)
    recording.note_unfinished = timed(recording.note_unfinished)
    run.Run.for_report = timed(run.Run.for_report)

    for _ in range(10_000): timed(int)()
    each_timing = sorted(spent)[5000]

    def one_chunk():
        timer = ItemTimer(); time.process_time(); timer.finished(0); timer.slowest()
    each_chunk = timeit.timeit(one_chunk, number=10_000) / 10_000
    each_long_chunk = timeit.timeit(lambda: (time.process_time(), os.times()), number=10_000) / 10_000
    each_look = timeit.timeit(functools.partial(ItemTimer().finished, 0), number=10_000) / 10_000

    def spin(count):
        return sum(range(count))
    def share(*call):
        spent.clear(); chunks.clear()
        began = time.perf_counter()
        nbpar.map(*call, workers=4, quiet=True)
        seconds = time.perf_counter() - began
        computing = 4 * nbpar.report().time["computing"]
        looks, long_chunks = min(len(call[1]), computing / STEP_SECONDS), sum(chunks)
        in_workers = (len(chunks) * each_chunk + long_chunks * each_long_chunk + looks * each_look) / min(4, nbpar.system.granted_cpus())
        return (sum(spent) - len(spent) * each_timing + in_workers) / seconds

    def seconds(background, count, items):
        began = time.perf_counter()
        found = nbpar.map(spin, [count] * items, workers=4, background=background)
        if background:
            found.result()
        return time.perf_counter() - began
    nbpar.map(time.sleep, [1.2] * 4, workers=4);
"""
CALLS = {
    "4 trivial items": ("abs, range(4)", 100),
    "200,000 trivial items": ("abs, range(200_000)", 5),
    "2,000 items of about 1 ms": ("spin, [60_000] * 2000", 1),
}


def main(start: str, rounds: int) -> None:
    print("\nreport: the time of the recording, as a share of the call's")
    with fresh_kernel(start, SETUP) as kernel:
        for name, (call, repeats) in CALLS.items():
            share = statistics.median(
                kernel.eval(f"[share({call}) for _ in range({repeats * rounds})]")
            )
            print(f"  {name}: {share:.2%}; {verdict('under 1%', share < 0.01)}")
        ratio = "seconds(True, 60_000, 2000) / seconds(False, 60_000, 2000)"
        ratios = [kernel.eval(ratio) for _ in range(rounds)]
    print(f"  the last as a job, against the plain call: {statistics.median(ratios):.2f}x")
