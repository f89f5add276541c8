"""The kernel's worker processes, and the interface that a cluster also implements."""
