"""This module holds the process's cache of segments, which all of its runs and queues use."""

import os

from nbpar.transfer.memory.segment_cache import SegmentCache

SEGMENT_CACHE = SegmentCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(SEGMENT_CACHE).update(vars(SegmentCache())))
