"""This cell interrupts a call at chosen points. It runs after fault_cell.py.

Python runs a signal's handler when a function starts and when a built-in returns. A profile
function sees just those moments, so it can try each in turn, where a timer would need luck.
"""

import inspect
import random
import signal
import sys
import warnings
from multiprocessing.context import get_spawning_popen


def _point(frame, event, called):
    if getattr(called, "__name__", "") == "__enter__":
        return None  # Python 3.14 stops here, where no code can keep a lock from being lost.
    if event == "c_return" or (
        event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
    ):
        return frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno, frame.f_lasti
    return None


def points_of(call):
    """Return each point with the line that it was reached from, in the order of first passing."""
    points = {}

    def note(frame, event, called):
        if point := _point(frame, event, called):
            points[point, frame.f_back.f_lineno] = None

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return list(points)


def interrupt(call, target, again=None):
    """Interrupt at ``target``, and ``again`` points later. Return whether that ended properly."""
    sent, ignored, countdown = [], [], iter(range(again or 0))

    def send():
        sent.append(True)
        signal.getsignal(signal.SIGINT)(signal.SIGINT, None)

    def first(frame, event, called):
        if (
            not sent
            and (point := _point(frame, event, called))
            and (point, frame.f_back.f_lineno) == target
        ):
            if again is not None:
                # A profile function that raises is removed, so a trace function sets the next.
                sys.settrace(lambda *_: sys.settrace(None) or sys.setprofile(second))
            send()

    def second(frame, event, called):
        if frame.f_code is interrupt.__code__:
            sys.setprofile(None)
        elif len(sent) == 1 and _point(frame, event, called) and next(countdown, None) is None:
            send()

    hook, sys.unraisablehook = sys.unraisablehook, lambda event: ignored.append(event.exc_type)
    try:
        sys.setprofile(first)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        sys.setprofile(None)
        sys.unraisablehook = hook
    # nbpar's own hook sends an interrupt again if a finalizer drops it. That has a test of its own,
    # because the second one would land at a point that this sweep has not chosen.
    return not sent or KeyboardInterrupt in ignored


def sample_of(points, most):
    return random.Random(0).sample(points, min(most, len(points)))


def sweep(call, targets, twice):
    """Return the first point at which something went wrong, and what. ``call`` checks its result."""
    for target in targets:
        again = random.Random(target[1]).randrange(100) if twice else None
        try:
            assert interrupt(call, target, again), "the interrupt was lost"
            assert get_spawning_popen() is None, "multiprocessing's own queues would fail"
            assert ("ignore", None, Warning, None, 0) not in warnings.filters, "warnings are hidden"
            call()
            # Another thread would wait for a lock that this one had been left holding.
            assert in_threads(lambda: nbpar.map(abs, [-1])) == [[1]]  # noqa: F821
            # One that lands between opening a descriptor and noting it costs that descriptor.
            left = leftovers(tolerance=4 if twice else 2)  # noqa: F821
            assert not left, left
        except Exception as error:
            return {target: repr(error)}
    return {}
