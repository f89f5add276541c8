"""Objects to bytes plus shared segments, and back. Knows nothing of processes."""

from .costs import Sent
from .memory.segment_cache import Stash
from .mutations import Baseline
from .payload import Parcel
from .receiver import Replica
from .sender import Origin

__all__ = ["Baseline", "Origin", "Parcel", "Replica", "Sent", "Stash"]
