"""This module holds the process's cache of segments, which all of its runs and queues use."""

from nbpar import system
from nbpar.transfer.memory.segment_cache import SegmentCache

SEGMENT_CACHE = SegmentCache()
system.after_fork(lambda: vars(SEGMENT_CACHE).update(vars(SegmentCache())))
