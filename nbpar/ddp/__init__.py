"""`torch.distributed` for the ranks of a run."""

from .group import Group

__all__ = ["Group"]
