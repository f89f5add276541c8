"""Objects to bytes plus shared segments, and back. Knows nothing of processes."""

from .costs import VariableCost
from .memory.segment_cache import SegmentCache
from .mutations import Baseline
from .payload import Payload
from .receiver import Receiver
from .sender import Sender

__all__ = ["Baseline", "Payload", "Receiver", "SegmentCache", "Sender", "VariableCost"]
