"""The part of a split loop that runs in the kernel."""
