"""Objects to bytes plus shared segments, and back. Knows nothing of processes."""

from .changes import Baseline
from .costs import Sent
from .origin import Origin
from .parcel import Parcel
from .replica import Replica
from .stash import Stash

__all__ = ["Baseline", "Origin", "Parcel", "Replica", "Sent", "Stash"]
