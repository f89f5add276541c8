"""The part of a split loop that runs in a worker."""
