"""Objects to bytes plus shared segments, and back. Knows nothing of processes."""

from .changes import Baseline
from .parcel import Parcel
from .session import Origin, Replica, Sent
from .stash import Stash

__all__ = ["Baseline", "Origin", "Parcel", "Replica", "Sent", "Stash"]
