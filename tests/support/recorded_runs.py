"""This module stores the monitor's observations of real runs, and replays them through the rule.

The file has a line of JSON for each job, compressed. `tools/leak_trial.py --record` writes it.
"""

import gzip
import json
from pathlib import Path

from nbpar.watch.leaks import LeakFinder, Observation, ProcessReading

PATH = Path(__file__).parents[1] / "watch" / "recorded_runs.jsonl.gz"
#: Sizes are stored in units of 256 KiB.
_SHIFT = 18


def to_row(seen):
    kernel, *workers = (r._replace(memory=r.memory >> _SHIFT) for r in (seen.kernel, *seen.workers))
    rooms = seen.room >> _SHIFT, seen.kernel_room >> _SHIFT
    left = seen.seconds_left and round(seen.seconds_left)
    return [round(seen.when, 2), kernel, workers, *rooms, left, seen.collects_results]


def _from_row(row, most_room):
    when, kernel, workers, room, kernel_room, *rest = row
    readings = (ProcessReading(*fields) for fields in (kernel, *workers))
    kernel, *workers = (r._replace(memory=r.memory << _SHIFT) for r in readings)
    rooms = (min(most_room, size << _SHIFT) for size in (room, kernel_room))
    return Observation(when, kernel, workers, *rooms, *rest)


def save(jobs):
    """Write the jobs, given by name as lists of runs, each of which is a list of rows."""
    lines = (json.dumps(job, separators=(",", ":")) for job in jobs.items())
    PATH.write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))


def load():
    return dict(map(json.loads, gzip.decompress(PATH.read_bytes()).splitlines()))


def replay(runs, most_room):
    """Return every warning that the runs would get on a machine with so many bytes to spare."""
    warnings = []
    for rows in runs:
        finder = LeakFinder()
        for row in rows:
            finder.add(_from_row(row, most_room))
            warnings += finder.warnings.values()
    return warnings
