"""The types and helpers that both the kernel and a worker use."""
